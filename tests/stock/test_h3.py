"""ComfyUI's MiniMax H3 behind the launcher, against the same ComfyUI without it."""

import pytest

pytestmark = pytest.mark.comfyui

TWO = {"devices": "cpu:2", "layout": "ulysses"}


def compare(comfy, name, config=TWO, **options):
    return comfy.call("stock.h3_calls:compare", name=name, parallel_config=config, **options)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.release)


@pytest.mark.parametrize("name", ["full", "curves"])
@pytest.mark.parametrize(
    ("count", "layout", "weights"),
    [
        (2, "ulysses=2", "auto"),
        (2, "ring=2 chunks=2", "stream"),
        (3, "ulysses=3 chunks=2", "shard"),
        (3, "ulysses=2 shares=15:0:85", "replicate"),
        slow(4, "ring=2 ulysses=2", "shard"),
    ],
)
def test_every_kind_of_call_in_every_layout_and_weights_mode(comfy, name, count, layout, weights):
    result = compare(comfy, name, {"devices": f"cpu:{count}", "layout": layout, "weights": weights})
    assert result["absolute"] <= 1e-4 and result["layout"].startswith(layout)


@pytest.mark.parametrize(("name", "more"), [("curves", {}), ("full", {"modulation": 1})])
def test_a_block_takes_two_collectives(comfy, name, more):
    collectives = compare(comfy, name, kinds=["references"])["collectives"]
    assert collectives == {"ulysses_in": 2, "ulysses_out": 2, "gather": 1} | more
