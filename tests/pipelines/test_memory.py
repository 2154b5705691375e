"""Pipelines on a crowded device, and cancelled in the middle of a step."""

import pytest
import torch

from splitreel.models.pipeline import Settings
from splitreel.models.pipeline_folders import open_pipeline
from splitreel.parallel.files import file_ref
from splitreel.parallel.workers import crews, host
from splitreel.parallel.workers.remote import Remote

SMALL = Settings(width=96, height=96, frames=9, steps=2)


@pytest.fixture
def pretend_free(workers):
    crews.release_models()
    scarcity = Remote(workers(2), "plugins.pipelines.residents:Scarcity", None)
    yield lambda free: scarcity.call("pretend", {"free": free})
    scarcity.call("pretend", {"free": None})


def sampled(ltx_folder, placement):
    pipeline = open_pipeline(file_ref(ltx_folder("ltx-2.5"))).on(placement)
    prompt = pipeline.encode("A fox barks.", "")
    return pipeline, prompt, pipeline.sample(prompt, SMALL).video


@pytest.mark.parametrize("weights", ["replicate", "shard"])
def test_the_text_encoder_and_the_transformer_take_turns(ltx_folder, workers, pretend_free, weights):
    pipeline, prompt, expected = sampled(ltx_folder, workers(2, weights=weights))
    transformer = pipeline.components.transformer.remote
    held = transformer.call("resident_bytes")
    pipeline.encode("There is room for both.", "")
    assert transformer.call("resident_bytes") == held

    pretend_free(0)
    pipeline.encode("There is no room.", "")
    assert transformer.call("resident_bytes") == [0, held[1]]  # only the first worker encodes
    assert torch.equal(pipeline.sample(prompt, SMALL).video, expected)
    assert transformer.call("resident_bytes") == held


def test_auto_becomes_leaner_when_a_larger_job_would_not_fit(ltx_folder, workers, pretend_free):
    pipeline, prompt, expected = sampled(ltx_folder, workers(2))
    notes = pipeline.components.transformer.remote.crew.notes
    assert notes["weights"].startswith("replicate")
    pretend_free(1000)
    pipeline.sample(prompt, Settings(width=192, height=192, frames=9, steps=1))
    assert notes["weights"].startswith("stream")
    assert torch.equal(pipeline.sample(prompt, SMALL).video, expected)


@pytest.mark.parametrize(("layout", "weights"), [("ulysses", "replicate"), ("ring=2 relay", "shard")])
def test_a_cancel_keeps_the_workers_and_their_weights(ltx_folder, workers, monkeypatch, layout, weights):
    pipeline, prompt, expected = sampled(ltx_folder, workers(2, layout=layout, weights=weights))
    crew, steps = pipeline.components.transformer.remote.crew, []
    before = crew.starts, crew.loads

    def cancel_while_working():
        if crew.status()["state"] == "busy":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(host.current_host(), "check_interrupt", cancel_while_working)
        pipeline.sample(prompt, Settings(width=768, height=512, frames=97), lambda done, _: steps.append(done))
    assert steps == [0]
    assert torch.equal(pipeline.sample(prompt, SMALL).video, expected)
    assert (crew.starts, crew.loads) == before
