"""Every layout gives one worker's result."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from splitreel.models.magi2.budget import refiner_footprint
from splitreel.models.magi2.config import read_config
from splitreel.models.magi2.costs import preview_workload
from splitreel.models.magi2.latents import grid_of
from splitreel.models.magi2.tokens import audio_span, image_spans, text_span
from splitreel.models.magi2.workers import Workers
from splitreel.models.runner import TransformerRunner
from splitreel.parallel.files import file_ref
from splitreel.parallel.layout import Layout
from splitreel.parallel.packet import Packet
from splitreel.workers.caller import pool
from splitreel.workers.caller.errors import WorkerError
from splitreel.workers.worker.context import WorkerContext
from support import rigs
from support.magi2_dry import step_cost
from support.magi2_tiny import VECTORS, read_vector
from support.magi2_vectors import check_vector, run_vector

PAIR, WINDOW, HANDOFF = (VECTORS / f"{name}.safetensors" for name in ("preview_cfg_pair", "refiner_window", "handoff"))


def collectives(handle):
    return set(handle.costs[0]["collectives"])


@pytest.mark.parametrize(
    ("count", "layout", "exchanges"),
    [
        (2, "batch=2", set()),
        (3, "ring=3 chunks=2", {"ring"}),
        (3, "ulysses=3 chunks=2", {"ulysses_in", "ulysses_out"}),
        (4, "ring=2 ulysses=2", {"ring", "ulysses_in", "ulysses_out"}),
        (4, "batch=2 ring=2", {"ring"}),
        (3, "ulysses=3 shares=50:15:35", {"ulysses_in", "ulysses_out"}),
        (4, "batch=2 ring=2 shares=10:40:30:20", {"ring"}),
    ],
)
@pytest.mark.release_except("2-batch", "chunks=2")
def test_layouts_are_exact_with_sinks_and_the_window(magi2, count, layout, exchanges):
    model = magi2(count, layout=layout)
    check_vector(PAIR, model)
    assert collectives(model.preview) - {"numbers"} == exchanges | {"experts_in", "experts_out"}
    check_vector(HANDOFF if "batch" in layout else WINDOW, model)
    assert collectives(model.refiner) - {"numbers"} == exchanges


def test_a_faster_worker_holds_more_experts_and_the_result_stays(magi2, workers):
    with rigs.rigged(workers(2), slowdowns=[3, 1]):
        model = magi2(2, layout="auto")
        check_vector(PAIR, model)
        slow, fast = model.preview.call("resident_bytes")
    assert slow < fast


@pytest.mark.parametrize(("count", "layout"), [(5, "ulysses"), (5, "ring"), (4, "batch=2 ulysses=2")])
@pytest.mark.parametrize(
    ("grid", "audio", "texts", "images"),
    [((1, 1, 1), 1, (1, 0), []), ((1, 1, 2), 0, (1,), []), ((2, 1, 3), 9, (23, 2), [(1, 1), (3, 2)])],
    ids=["fewer tokens than ranks", "no audio", "two images"],
)
@pytest.mark.release_except("batch=2")
def test_odd_shapes_match_one_worker(magi2, count, layout, grid, audio, texts, images):
    generator = torch.Generator().manual_seed(1)

    def draw(*shape):
        return torch.randn(shape, generator=generator)

    latents = [draw(1, 48, *grid), draw(1, audio, 64)]
    conditioning = {
        "texts": [draw(length, 80) for length in texts],
        "images": [draw(48, 1, *size) for size in images],
        "markers": [draw(80) for _ in images],
    }
    results = [
        [*model.predict_preview(conditioning, latents, 321), *model.predict_refiner(conditioning["texts"], latents)]
        for model in (magi2(1), magi2(count, layout=layout))
    ]
    assert [t.shape for t in results[0]] == [(len(texts), *latent.shape[1:]) for latent in latents] * 2
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


def test_positions_that_the_vectors_do_not_reach():
    assert text_span(torch.zeros(1, 80)).positions.tolist() == [[-1, 0, 0]]
    assert audio_span(torch.zeros(1, 64)).positions.tolist() == [[0, 0, 0]]
    spans = image_spans([torch.zeros(48, 1, 1, 1), torch.zeros(48, 1, 1, 2)], torch.zeros(2, 80), num_frames=3)
    positions = [[[5, -1, -1]], [[5, 0, 0]], [[6, -1, -1.5]], [[6, 0, -0.5], [6, 0, 0.5]]]
    assert [span.positions.tolist() for span in spans] == positions


@pytest.mark.release
def test_auto_splits_the_tokens_where_a_faster_layout_would_not_fit(magi2_folder, config, workers):
    model = Workers(file_ref(magi2_folder), config, workers(2, layout="auto"))
    case, expected = read_vector(WINDOW)
    guided = case | {"negative_text": case["text"]}
    with rigs.rigged(model.parallel_config, capacity=[1] * 2), pytest.raises(WorkerError, match="does not fit"):
        run_vector(guided, model)
    # Room for the leanest weights, and for more than half of one branch's activations but not for all of them.
    grid, others = grid_of(case["video"][0]), len(case["text"][0]) + (case["audio"].shape[1] if "audio" in case else 0)
    split, whole = (
        refiner_footprint(config.refiner, grid, others, layout, torch.device("cpu"))
        for layout in (Layout(ulysses=2), Layout(batch=2))
    )
    source = {"adapter": "models.magi2.denoisers:RefinerAdapter", "source": file_ref(magi2_folder)}
    leanest = TransformerRunner(WorkerContext.alone(), source).weights.budget(0).least
    with rigs.rigged(model.parallel_config, capacity=[leanest + (split.working + whole.working) // 2] * 2):
        both = run_vector(guided, model)["video_velocity"]
    torch.testing.assert_close(both, expected["video_velocity"].expand_as(both), rtol=0, atol=case["atol"])
    assert "would not fit in memory" in model.refiner.executor.status()["notes"]["layout"]
    assert "ulysses_in" in collectives(model.refiner)


def test_traffic_follows_the_formula_and_every_layer_can_be_cancelled(magi2, config):
    model = magi2(4, layout="ulysses=4")
    case, _ = read_vector(PAIR)
    run_vector(case | {"negative_text": case["text"]}, model)
    cost = step_cost(preview_workload(config.preview, 60 + 21 + 11, element_size=4), Layout(ulysses=4), config.preview)
    for rank in model.preview.costs:
        sent = rank["bytes_sent"]
        assert sent["experts_in"] + sent["experts_out"] == cost.expert_bytes
        assert sent["ulysses_in"] + sent["ulysses_out"] == cost.attention_bytes
        assert rank["checkpoints"] == config.preview.num_layers


def test_conditioning_crosses_once_a_run(magi2, monkeypatch):
    sizes = []

    class Measured(Packet):
        def __init__(self, message):
            super().__init__(message)
            if getattr(getattr(message, "request", None), "method", None) == "forward":
                sizes.append(self.size)

    monkeypatch.setattr(pool, "Packet", Measured)
    case, _ = read_vector(VECTORS / "preview_sample_i2v.safetensors")
    fresh = {name: case[name] + 0.5 for name in ("text", "negative_text", "image_latent", "image_token")}
    run_vector(case | fresh, magi2(2))
    latents = case["video"].nbytes + case["audio"].nbytes
    assert sizes == [latents + sum(tensor.nbytes for tensor in fresh.values()), latents, latents]


def test_a_config_with_a_soft_cap_and_two_sinks(magi2_folder, workers, tmp_path):
    """Two sinks that each weigh half are the released one sink. A cap far above the scores changes nothing."""
    case, expected = read_vector(PAIR)
    for name in ("preview", "configs"):
        shutil.copytree(magi2_folder / name, tmp_path / name)
    for shard in (magi2_folder / "preview").glob("*.safetensors"):
        tensors = load_file(shard)
        halved = {key: sink.repeat(2, 1) - math.log(2) for key, sink in tensors.items() if key.endswith("sinks")}
        save_file(tensors | halved, tmp_path / "preview" / shard.name)

    def velocity(cap, count, layout="ulysses"):
        path = tmp_path / "configs/magi2_preview.json"
        sizes = json.loads(path.read_text())["arch_config"]
        path.write_text(json.dumps({"arch_config": sizes | {"attn_softcap": cap, "attn_sinks": {"sink_token_num": 2}}}))
        model = Workers(file_ref(tmp_path), read_config(tmp_path), workers(count, layout))
        return run_vector(case, model)["video_velocity"]

    torch.testing.assert_close(velocity(1e5, 2), expected["video_velocity"], rtol=0, atol=1e-4)
    capped = velocity(1.0, 1)
    assert (capped - expected["video_velocity"]).abs().max() > 0.01
    torch.testing.assert_close(velocity(1.0, 4, "ring=2 ulysses=2"), capped, rtol=0, atol=1e-4)
