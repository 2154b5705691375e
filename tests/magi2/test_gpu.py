"""MAGI-2 in bfloat16 on real GPUs."""

import pytest
import torch

from splitreel.models.magi2.pipeline import Magi2Pipeline
from splitreel.models.magi2.workers import Workers
from splitreel.models.pipeline import Settings
from splitreel.parallel.files import file_ref
from splitreel.workers.caller.config import ParallelConfig
from support.magi2_tiny import VECTORS, read_vector
from support.magi2_vectors import run_vector

pytestmark = pytest.mark.gpu


def on_gpus(**options):
    """Two workers share a lone GPU, so that the split code runs there too."""
    return ParallelConfig("auto" if torch.cuda.device_count() > 1 else "0,0", **{"layout": "ulysses"} | options)


def distance(computed, wanted):
    return ((computed.float() - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize("options", [{"weights": "replicate"}, {"layout": "ring"}, {"layout": "batch"}], ids=str)
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("preview_i2v", 0.2), ("refiner_window", 0.02), ("handoff", 0.03), ("turbo_decode", 0.04), ("audio_decode", 0.01)],
)
def test_gpus_are_as_close_as_bfloat16_allows(magi2_folder, config, options, name, tolerance):
    """In bfloat16 the official preview, refiner and decoder are 4-15%, under 1% and 2% away from these vectors."""
    case, expected = read_vector(VECTORS / f"{name}.safetensors")
    computed = run_vector(case, Workers(file_ref(magi2_folder), config, on_gpus(**options)))
    for key, wanted in expected.items():
        assert distance(computed[key], wanted) <= tolerance, key


@pytest.mark.parametrize("weights", ["replicate", "shard", "stream"])
@pytest.mark.parametrize("name", ["preview_sample_i2v", "handoff"])
def test_gpus_repeat_bit_for_bit_wherever_the_weights_are(magi2_folder, config, weights, name):
    case, _ = read_vector(VECTORS / f"{name}.safetensors")
    models = [Workers(file_ref(magi2_folder), config, on_gpus(weights=mode)) for mode in (weights, "replicate")]
    torch.testing.assert_close(*(run_vector(case, model) for model in models), rtol=0, atol=0)


def test_the_encoders_on_a_gpu_are_close_to_the_cpus(magi2_folder, config, magi2):
    models = Workers(file_ref(magi2_folder), config, on_gpus()), magi2(1)
    assert distance(*(model.encode_texts(["A kite over a beach."])[0]["features"] for model in models)) < 0.05
    pixels = torch.rand(1, 3, 1, 32, 64, generator=torch.Generator().manual_seed(0)) * 2 - 1
    assert distance(*(model.encode_image(pixels) for model in models)) < 0.01


def test_image_to_refined_video_on_gpus(magi2_folder):
    pipeline = Magi2Pipeline(file_ref(magi2_folder)).on(on_gpus())
    settings = Settings(width=64, height=32, frames=5, steps=2, image=torch.full((32, 64, 3), 0.3))
    sampled = pipeline.sample(pipeline.encode("A kite over a beach."), settings)
    video = pipeline.decode(pipeline.refine(sampled, Settings(width=96, height=48)))
    assert (video.frames.shape, video.audio.shape) == ((9, 48, 96, 3), (2, 17640))
    assert video.frames.std() > 0.01 and video.audio.std() > 0
