"""Where the weights are: shared out, sharded, streamed, offloaded, and on another host."""

import sys
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from splitreel.models.handle import TransformerHandle
from splitreel.models.magi2.budget import preview_footprint
from splitreel.models.magi2.coders import CodersRunner
from splitreel.models.magi2.workers import Workers
from splitreel.models.runner import TransformerRunner
from splitreel.parallel import memory
from splitreel.parallel.files import file_ref
from splitreel.parallel.layout import Layout
from splitreel.workers.worker.context import WorkerContext
from support import rigs
from support.magi2_tiny import VECTORS, read_vector
from support.magi2_vectors import check_vector, run_vector

PAIR, HANDOFF = (VECTORS / f"{name}.safetensors" for name in ("preview_cfg_pair", "handoff"))
PREVIEW, REFINER = (f"models.magi2.denoisers:{name}Adapter" for name in ("Preview", "Refiner"))
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def evenly(folder):
    return {"folder": folder, "is_even": True}


@pytest.fixture
def reporting(magi2_folder, config, workers):
    def build(count, **options):
        model = Workers(file_ref(magi2_folder), config, workers(count, **options))
        model.preview = TransformerHandle(
            model.parallel_config, PREVIEW, evenly(file_ref(magi2_folder)), runner="tests.magi2.runners:Reporting"
        )
        return model

    return build


def experts_on_device(model):
    """By rank. Those that are not are still views of the files."""
    return [all(file is None for _, file in held) for held in model.preview.call("expert_weights")]


def runner(ctx, adapter, source):
    return TransformerRunner(ctx, {"adapter": adapter, "source": source})


def preview_arguments():
    case, _ = read_vector(PAIR)
    conditioning = {"texts": [case["text"][0]], "images": [], "markers": []}
    return {"video": case["video"][0], "audio": case["audio"][0], "conditioning": conditioning, "timestep": 700}


@pytest.mark.parametrize(("weights", "layout"), [("stream", "ulysses"), ("shard", "ulysses"), ("shard", "ulysses=2")])
@pytest.mark.release_except("ulysses=2")
def test_streamed_and_sharded_weights_equal_resident_ones_bit_for_bit(magi2, weights, layout):
    # The last layout leaves a rank idle, which only the refiner allows.
    for path in (HANDOFF,) if "=" in layout else (PAIR, HANDOFF):
        case, _ = read_vector(path)
        model, runner = magi2(3, layout=layout, weights=weights), magi2(3, layout=layout, weights="replicate")
        torch.testing.assert_close(run_vector(case, model), run_vector(case, runner), rtol=0, atol=0)
    assert ("weights" in model.refiner.costs[0]["collectives"]) == (weights == "shard")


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
    assert experts_on_device(model) == [True, False]
    check_vector(PAIR, model)


def test_a_shard_is_a_quarter_of_the_layers_and_the_parts_outside_them(reporting, config):
    model = reporting(4, weights="shard")
    check_vector(PAIR, model)
    whole = preview_footprint(config.preview, 1, Layout(), torch.device("cpu"))
    for runner in model.preview.call("resident_bytes"):
        assert runner - whole.outside == pytest.approx((sum(whole.dense) + sum(whole.experts)) / 4, rel=0.01)


@linux
@pytest.mark.parametrize(
    "stage",
    [lambda model: check_vector(HANDOFF, model), lambda model: model.encode_texts(["A"])],
    ids=["refiner", "text"],
)
def test_stages_take_turns_on_a_full_device(reporting, stage):
    model = reporting(2, weights="auto")
    check_vector(PAIR, model)
    held = model.preview.call("resident_bytes")
    with rigs.rigged(model.parallel_config, copies=True, capacity=[int(1.15 * each) for each in held]):
        check_vector(PAIR, model)
        before = model.preview.call("resident_bytes")[0]
        stage(model)
        assert model.preview.call("resident_bytes")[0] < before
        check_vector(PAIR, model)
        assert model.preview.call("resident_bytes")[0] == before


@pytest.mark.parametrize("weights", ["auto", "replicate", "shard", "stream"])
def test_every_mode_gives_the_official_result_and_survives_a_cancel_on_the_rigs(reporting, weights):
    model = reporting(2, weights=weights)
    with rigs.rigged(
        model.parallel_config, strict=True, copies=True, capacity=None if weights == "shard" else [13 * 10**6] * 2
    ):
        check_vector(PAIR, model)
        starts = model.preview.executor.starts
        with closing(model.preview.stream("predict_slowly", preview_arguments())) as layers:
            next(layers)
        check_vector(PAIR, model)
        assert model.preview.executor.starts == starts
        assert model.preview.costs[0]["uploaded_bytes"] or weights == "shard"


@pytest.mark.parametrize("weights", ["replicate", "shard", "stream"])
def test_a_cancel_between_layers_keeps_the_workers_and_the_model(reporting, weights):
    model = reporting(2, weights=weights)
    check_vector(PAIR, model)
    executor = model.preview.executor
    before = executor.starts, executor.loads
    with closing(model.preview.stream("predict_slowly", preview_arguments())) as layers:
        next(layers)
    assert model.preview.call("has_finished_slowly") == [False, False]
    check_vector(PAIR, model)
    assert (executor.starts, executor.loads) == before


@pytest.mark.parametrize(("ram", "warned"), [(7 * 10**6, True), (10 * 10**6, False)])
def test_streaming_more_than_the_hosts_ram_gets_a_warning(magi2_folder, monkeypatch, caplog, ram, warned):
    monkeypatch.setattr(memory, "total_bytes", lambda device: ram)
    ctx = replace(WorkerContext.alone(), weights="stream")
    with torch.inference_mode():
        runner(ctx, PREVIEW, evenly(file_ref(magi2_folder))).forward(ctx, preview_arguments())
    assert ("MB of weights on this host, which has 7.0 MB" in caplog.text) == warned == bool(caplog.text)


def test_a_worker_on_another_host_reads_only_its_own_copy(magi2_folder):
    here = file_ref(magi2_folder, f"diffusers/{magi2_folder.name}")
    away = here | {"path": str(magi2_folder.with_name("a folder of the main host"))}
    arguments = preview_arguments()
    video, audio, texts = arguments["video"][:, :1, :1], arguments["audio"][:2], arguments["conditioning"]["texts"]

    @torch.inference_mode()
    def every_part(ctx, source):
        pixels, coders = [], CodersRunner(ctx, source)
        coders.decode_video(replace(ctx, emit=pixels.append), video[None, ..., :1])
        return [
            runner(ctx, PREVIEW, evenly(source)).forward(ctx, arguments),
            runner(ctx, REFINER, source).forward(ctx, {"video": video, "audio": audio, "texts": texts}),
            coders.encode_texts(ctx, ["A kite."]),
            coders.encode_image(ctx, torch.ones(1, 3, 1, 32, 32)),
            coders.decode_audio(ctx, audio[None]),
            pixels,
        ]

    other_host = replace(WorkerContext.alone(), roots=[str(magi2_folder.parent)])
    torch.testing.assert_close(every_part(other_host, away), every_part(WorkerContext.alone(), here), rtol=0, atol=0)
