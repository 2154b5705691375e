"""Stock graphs on real GPUs. One is enough for most: two workers then share it, through shared memory."""

import pytest
import torch

from splitreel.benchmarks.harness import Settings
from splitreel.benchmarks.launch import run_benchmark

pytestmark = [pytest.mark.gpu, pytest.mark.comfyui]


@pytest.fixture(params=["0,0", "0,1"])
def devices(request):
    if request.param == "0,1" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    return request.param


def test_comfyuis_sampler_gives_stocks_latents(devices):
    rows = run_benchmark("sampling", Settings(devices, repeats=1, only="long"))
    assert len(rows) == 5 and max(row.error for row in rows[1:]) < 0.25  # 16-bit arithmetic, on values up to about 5


def test_stock_vaes_at_their_released_size_equal_comfyui(devices):
    rows = run_benchmark("decode_stock", Settings(devices, repeats=1, only="plain"))
    errors = [row.error for row in rows if row.error is not None]
    assert len(errors) == 2 and max(errors) < 0.1  # the worst pixel of 0..1, in bfloat16
