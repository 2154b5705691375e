"""Every layout and every weights mode gives one worker's result."""

import sys

import pytest
import torch

from splitreel.models.magi2.costs import preview_workload, step_cost
from splitreel.models.magi2.tokens import audio_span, image_spans, text_span
from splitreel.models.magi2.workers import Workers
from splitreel.parallel.files import file_ref
from splitreel.parallel.layout import Layout
from splitreel.parallel.workers import pool
from splitreel.parallel.workers.messages import Packet
from splitreel.parallel.workers.placement import Placement
from splitreel.parallel.workers.remote import Remote
from support.magi2_vectors import VECTORS, check_vector, read_vector, run_vector

PAIR, WINDOW, HANDOFF = (VECTORS / f"{name}.safetensors" for name in ("preview_cfg_pair", "refiner_window", "handoff"))
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def reporting(magi2_folder, config, workers):
    def build(count, **options):
        model = Workers(file_ref(magi2_folder), config, workers(count, **options))
        model.preview = Remote(model.placement, "plugins.magi2.residents:Preview", file_ref(magi2_folder))
        return model

    return build


def collectives(remote):
    return set(remote.costs[0]["collectives"])


@pytest.mark.parametrize(
    ("count", "layout", "exchanges"),
    [
        (2, "batch=2", set()),
        (3, "ring=3 chunks=2", {"ring"}),
        (3, "ulysses=3 chunks=2", {"ulysses_in", "ulysses_out"}),
        (4, "ring=2 ulysses=2", {"ring", "ulysses_in", "ulysses_out"}),
        (4, "batch=2 ring=2", {"ring"}),
    ],
)
def test_layouts_are_exact_with_sinks_and_the_window(magi2, count, layout, exchanges):
    model = magi2(count, layout=layout)
    check_vector(PAIR, model)
    assert collectives(model.preview) == exchanges | {"experts_in", "experts_out", "numbers"}
    check_vector(HANDOFF if "batch" in layout else WINDOW, model)
    assert collectives(model.refiner) == exchanges | {"numbers"}


@pytest.mark.parametrize(("count", "layout"), [(5, "ulysses"), (5, "ring"), (4, "batch=2 ulysses=2")])
@pytest.mark.parametrize(
    ("grid", "audio", "texts", "images"),
    [((1, 1, 1), 1, (1, 0), []), ((1, 1, 2), 0, (1,), []), ((2, 1, 3), 9, (23, 2), [(1, 1), (3, 2)])],
    ids=["fewer tokens than ranks", "no audio", "two images"],
)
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


@pytest.mark.parametrize(("weights", "layout"), [("stream", "ulysses"), ("shard", "ulysses"), ("shard", "ulysses=2")])
def test_streamed_and_sharded_weights_equal_resident_ones_bit_for_bit(magi2, weights, layout):
    # The last layout leaves a rank idle, which only the refiner allows.
    for path in (HANDOFF,) if "=" in layout else (PAIR, HANDOFF):
        case, _ = read_vector(path)
        model, resident = magi2(3, layout=layout, weights=weights), magi2(3, layout=layout, weights="replicate")
        torch.testing.assert_close(run_vector(case, model), run_vector(case, resident), rtol=0, atol=0)
    assert ("weights" in collectives(model.refiner)) == (weights == "shard")


@linux
@pytest.mark.parametrize("weights", ["replicate", "shard", "stream"])
def test_each_worker_holds_an_even_share_of_the_experts(reporting, weights):
    model = reporting(4, weights=weights)  # six heads over four ranks
    check_vector(PAIR, model)
    streamed = weights == "stream"
    whole = 2 * 3 * 48 * 32 * 48 * (2 if streamed else 4)
    for held in model.preview.call("expert_weights"):
        assert sum(num_bytes for num_bytes, _ in held) == pytest.approx(whole / 4, rel=0.05)
        assert {file is not None for _, file in held} == {streamed}


@linux
def test_weights_that_left_one_device_come_back(reporting):
    model = reporting(2, weights="auto")
    check_vector(PAIR, model)
    model.preview.call("leave_device", {"ranks": [1]})
    assert [{file is None for _, file in held} for held in model.preview.call("expert_weights")] == [{True}, {False}]
    check_vector(PAIR, model)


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
            if message.get("method") == "predict":
                sizes.append(self.size)

    monkeypatch.setattr(pool, "Packet", Measured)
    case, _ = read_vector(VECTORS / "preview_sample_i2v.safetensors")
    fresh = {name: case[name] + 0.5 for name in ("text", "negative_text", "image_latent", "image_token")}
    run_vector(case | fresh, magi2(2))
    latents = case["video"].nbytes + case["audio"].nbytes
    assert sizes == [latents + sum(tensor.nbytes for tensor in fresh.values()), latents, latents]


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["replicate", "shard", "stream"])
@pytest.mark.parametrize(
    ("name", "tolerance"), [("preview_i2v", 0.2), ("refiner_window", 0.02), ("turbo_decode", 0.04)]
)
def test_gpus_are_as_close_as_bfloat16_allows(magi2_folder, config, weights, name, tolerance):
    """In bfloat16 the official code is itself 4-15%, under 1% and 2% away from these vectors."""
    devices = "auto" if torch.cuda.device_count() > 1 else "0,0"
    model = Workers(file_ref(magi2_folder), config, Placement(devices, weights, "ulysses"))
    case, expected = read_vector(VECTORS / f"{name}.safetensors")
    computed = run_vector(case, model)
    for key, wanted in expected.items():
        assert (computed[key].float() - wanted).norm() <= tolerance * wanted.norm()
