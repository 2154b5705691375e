"""The preview and the refiner on two workers, with nothing but torch, so that any GPU machine can check them."""

import pytest
import torch

from splitreel.models.handle import TransformerHandle
from splitreel.models.magi2.config import read_config
from splitreel.models.magi2.latents import grid_of
from splitreel.models.magi2.split import join_velocities
from splitreel.models.magi2.window import block_order
from splitreel.parallel.files import file_ref
from splitreel.workers.caller.config import ParallelConfig
from support.magi2_tiny import VECTORS, read_vector, write_transformers


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_transformers(tmp_path_factory.mktemp("models") / "magi2")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def model(request, folder, workers):
    def build(adapter, weights):
        gpus = "0,1" if torch.cuda.device_count() > 1 else "0,0"
        parallel_config = (
            workers(2, weights=weights) if request.param == "cpu" else ParallelConfig(gpus, weights, "ulysses")
        )
        source = {"folder": file_ref(folder), "is_even": True} if adapter == "PreviewAdapter" else file_ref(folder)
        return TransformerHandle(parallel_config, f"models.magi2.denoisers:{adapter}", source)

    build.in_bfloat16 = request.param == "gpu"
    return build


def distance(computed, wanted):
    return ((computed.float() - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize("weights", ["auto", "shard", "stream"])
def test_the_preview_gives_the_official_velocities(model, weights):
    case, expected = read_vector(VECTORS / "preview_cfg_pair.safetensors")
    conditioning = {"texts": [case["text"][0], case["negative_text"][0]], "images": [], "markers": []}
    inputs = {"video": case["video"][0], "audio": case["audio"][0], "conditioning": conditioning}
    shards = model("PreviewAdapter", weights).forward(inputs | {"timestep": case["timestep"]}, 0)
    video, _ = join_velocities(shards, 2, grid_of(inputs["video"]))
    # In bfloat16 the official preview is itself 4-15% away from this vector.
    assert distance(video, expected["video_velocity"]) <= (0.2 if model.in_bfloat16 else 1e-4)


def test_the_refiner_gives_the_official_velocities(model, folder):
    case, expected = read_vector(VECTORS / "refiner_window.safetensors")
    video, audio = case["video"][0], case["audio"][0] if "audio" in case else torch.empty(0, 64)
    shards = model("RefinerAdapter", "auto").forward({"video": video, "audio": audio, "texts": [case["text"][0]]}, 0)
    order = block_order(grid_of(video), read_config(folder).refiner.window)
    velocity, _ = join_velocities(shards, 1, grid_of(video), order)
    assert distance(velocity, expected["video_velocity"]) <= (0.02 if model.in_bfloat16 else 1e-4)
