"""Pipelines on a crowded device, and cancelled in the middle of a step."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from splitreel.models.pipeline import Lora, Settings
from splitreel.models.pipeline_folders import open_pipeline
from splitreel.parallel.files import file_ref
from splitreel.workers.caller import app_hooks
from splitreel.workers.caller.errors import WorkerError
from support import rigs, tiny_pipelines

SMALL = Settings(width=96, height=96, frames=9, steps=2)


def sampled(ltx_folder, parallel_config):
    pipeline = open_pipeline(file_ref(ltx_folder("ltx-2.5"))).on(parallel_config)
    prompt = pipeline.encode("A fox barks.", "")
    return pipeline, prompt, pipeline.sample(prompt, SMALL).video


@pytest.mark.parametrize("weights", ["replicate", "shard"])
def test_the_text_encoder_and_the_transformer_take_turns(ltx_folder, workers, weights):
    parallel_config = workers(2, weights=weights)
    with rigs.rigged(parallel_config):
        pipeline, prompt, expected = sampled(ltx_folder, parallel_config)
        transformer = pipeline.components.transformer.handle
        held = transformer.call("resident_bytes")
        pipeline.encode("There is room for both.", "")
        assert transformer.call("resident_bytes") == held

        rigs.install(parallel_config, fresh=False, capacity=held)
        pipeline.encode("There is no room.", "")
        first, second = transformer.call("resident_bytes")
        assert first < held[0] and second == held[1]  # only the first worker encodes
        rigs.install(parallel_config, fresh=False)
        assert torch.equal(pipeline.sample(prompt, SMALL).video, expected)
        assert transformer.call("resident_bytes") == held


def test_auto_keeps_fewer_weights_for_a_larger_job(tmp_path, workers):
    deep = tiny_pipelines.save_pipeline(tmp_path, "ltx-2.5", tiny_pipelines.Size(layers=8))
    with rigs.rigged(workers(2), strict=True, copies=True) as parallel_config:
        pipeline, prompt, expected = sampled(lambda family: deep, parallel_config)
        transformer = pipeline.components.transformer.handle
        assert transformer.executor.notes["weights"].startswith("replicate")
        held = transformer.call("resident_bytes")
        rigs.install(
            parallel_config, fresh=False, strict=True, copies=True, capacity=[each + 2 * 10**6 for each in held]
        )
        with pytest.raises(WorkerError, match=r"does not fit: rank 0 needs .* MB free"):
            pipeline.sample(prompt, Settings(width=768, height=512, frames=97, steps=1))
        pipeline.sample(prompt, Settings(width=384, height=320, frames=25, steps=1))
        assert transformer.executor.notes["weights"].startswith("partial")
        assert torch.equal(pipeline.sample(prompt, SMALL).video, expected)


@pytest.mark.parametrize("weights", ["replicate", "shard"])
def test_a_lora_change_moves_only_the_lora(ltx_folder, workers, lora_file, weights):
    with rigs.rigged(workers(2, weights=weights), strict=True, copies=True) as parallel_config:
        pipeline, prompt, expected = sampled(ltx_folder, parallel_config)
        factors = sum(tensor.nbytes for tensor in load_file(lora_file).values())

        def uploaded(*loras):
            video = pipeline.sample(prompt, replace(SMALL, steps=1, loras=loras)).video
            assert not torch.equal(video, expected)
            return pipeline.components.transformer.handle.costs[0]["uploaded_bytes"]

        changes = (Lora(file_ref(lora_file)),), (Lora(file_ref(lora_file), 0.5),), ()
        assert [uploaded(*loras) for loras in changes] == [factors, 0, 0]
        assert torch.equal(pipeline.sample(prompt, SMALL).video, expected)


@pytest.mark.parametrize(
    ("layout", "weights"),
    [("ulysses", "auto"), ("ring", "replicate"), ("ring=2 relay", "shard"), ("ulysses", "stream")],
)
def test_a_cancel_keeps_the_workers_and_their_weights(ltx_folder, workers, monkeypatch, request, layout, weights):
    rigs.install(workers(2), strict=True, copies=True)
    request.addfinalizer(lambda: rigs.install(workers(2)))
    pipeline, prompt, expected = sampled(ltx_folder, workers(2, layout=layout, weights=weights))
    executor, steps = pipeline.components.transformer.handle.executor, []
    before = executor.starts, executor.loads

    def cancel_while_working():
        if executor.status()["state"] == "busy":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(app_hooks.current_hooks(), "check_interrupt", cancel_while_working)
        pipeline.sample(prompt, Settings(width=768, height=512, frames=97), lambda done, _: steps.append(done))
    assert steps == [0]
    assert torch.equal(pipeline.sample(prompt, SMALL).video, expected)
    assert (executor.starts, executor.loads) == before
