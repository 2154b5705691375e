"""The full-size LTX-2.5 for 8 ranks, without a GPU: devices, shapes, traffic and replicated work."""

import pytest

pytestmark = pytest.mark.comfyui

VIDEO = [1, 128, 16, 34, 60]


@pytest.mark.release
def test_all_48_blocks_run_on_fake_cuda_tensors(comfy):
    run = comfy.call("stock.full_size:dry_run", layout="ulysses=8", rank=3, blocks=48)
    assert run["parameters"] > 20e9 and run["output"] == [VIDEO, "cuda"]
    assert run["collectives"] == {"ulysses_in": 48, "ulysses_out": 48, "replicated": 48, "gather": 1}


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [("ulysses=8 chunks=2", range(8)), ("ring=2 ulysses=4", [0, 7]), ("ring=8", [7]), ("ring=8 relay", [7])],
)
@pytest.mark.release
def test_each_rank_sends_what_the_planner_and_the_projection_assume(comfy, layout, ranks):
    for rank in ranks:
        run = comfy.call("stock.full_size:dry_run", layout=layout, rank=rank, blocks=1)
        assert run["output"] == [VIDEO, "cuda"]
        assert (
            sum(size for name, size in run["bytes"].items() if name not in ("replicated", "gather"))
            == run["planned_bytes"]
        )


@pytest.mark.release
def test_little_work_is_done_again_on_every_rank(comfy):
    whole, share = (comfy.call("stock.full_size:dry_run", layout=text, rank=0, blocks=2) for text in ("", "ulysses=8"))
    print(f"8 ranks do {8 * share['flops'] / whole['flops']:.3f} times the operations of one")
    assert 1 <= 8 * share["flops"] / whole["flops"] < 1.04
