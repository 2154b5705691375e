"""Decoding on real GPUs. One is enough for most: two workers then share it, through shared memory."""

import pytest
import torch
from decode.test_diffusers import CONV_TILES, DIFFUSION_TILES, build, cramp, latent

from splitreel.models.diffusers_ltx.decode import decode_on_workers
from splitreel.workers.caller import executors
from splitreel.workers.caller.config import ParallelConfig

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=["0,0", "0,1"])
def parallel_config(request):
    if request.param == "0,1" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    parallel_config = ParallelConfig(request.param, layout="ulysses")
    with executors.running(parallel_config):
        yield parallel_config


@torch.no_grad()
def decode(model, z):
    torch.manual_seed(2)
    return model.decode(z).sample, torch.cuda.get_rng_state()


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("kind", ["ltx-2.0", "noisy", "one-step", "two-step"])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 5e-3), (torch.bfloat16, 4e-2)])  # cuDNN uses TF32
def test_workers_equal_one_gpu_and_leave_its_generator_alike(parallel_config, kind, tiled, dtype, limit):
    model, z = build(kind).to("cuda", dtype), latent(3, 5, 5).to("cuda", dtype)
    if tiled:
        model.enable_tiling(**DIFFUSION_TILES if "step" in kind else CONV_TILES)
    expected, expected_state = decode(model, z)
    decode_on_workers(model, parallel_config)
    video, state = decode(model, z)
    torch.testing.assert_close(video, expected, atol=limit * expected.abs().max().item(), rtol=0)
    assert torch.equal(state, expected_state)


def test_the_decoder_leaves_the_gpu_when_asked_and_comes_back(parallel_config):
    model, z = build("ltx-2.3").cuda(), latent(2, 4, 4).cuda()
    decoding = decode_on_workers(model, parallel_config)
    before = decode(model, z)[0]
    executors.free_gpu(0, None)
    assert decoding.handle.executor.missing_bytes(decoding.handle._key, 0) > 0
    torch.testing.assert_close(decode(model, z)[0], before)


def test_a_gpu_that_runs_out_of_memory_falls_back_to_tiles(parallel_config, monkeypatch, caplog):
    model, z = build("ltx-2.0").cuda(), latent(2, 6, 16).cuda()
    model.enable_tiling(160, 192, 80, 96, 128, 80)
    expected = decode(model, z)[0]
    model.disable_tiling()
    cramp(monkeypatch, 150_000)
    decode_on_workers(model, parallel_config)
    torch.testing.assert_close(decode(model, z)[0], expected, atol=5e-3 * expected.abs().max().item(), rtol=0)
    assert "retrying with 1 x 2 x 4 tiles" in caplog.text
