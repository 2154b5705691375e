"""The core on real GPUs. One GPU is enough for most: two workers then share it, over staged gloo."""

import pytest
import torch
import torch.nn.functional as F

from splitreel.benchmarks.harness import Settings
from splitreel.benchmarks.launch import run_benchmark
from splitreel.parallel.workers import crews
from splitreel.parallel.workers.placement import Placement
from splitreel.parallel.workers.remote import Remote

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=["0,0", "0,1"])
def devices(request):
    if request.param == "0,1" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    with crews.running(Placement(request.param)):
        yield request.param


def test_the_backend_suits_the_devices(devices):
    link = crews.crew_for(Placement(devices).team()).status()["link"]
    on_nccl = devices == "0,1" and torch.distributed.is_nccl_available()
    assert link == ("nccl" if on_nccl else "gloo, staged through host memory")


@pytest.mark.parametrize("layout", ["ulysses=2", "ulysses=2 chunks=3", "ring=2 chunks=2", "ring=2 relay"])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2e-3), (torch.bfloat16, 3e-2)])
def test_exchanges_equal_plain_attention(devices, layout, dtype, limit):
    q, k, v = torch.randn(3, 2, 1031, 7, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    remote = Remote(Placement(devices), "plugins.core.residents:Attention", {})
    got = remote.call("self_attention", {"layout": layout, "q": q, "k": k, "v": v})[1]
    expected = F.scaled_dot_product_attention(*(t.transpose(1, 2).float() for t in (q, k, v))).transpose(1, 2)
    torch.testing.assert_close(got.float(), expected, atol=limit, rtol=0)


@pytest.mark.parametrize("weights", ["replicate", "shard", "stream"])
def test_weights_reach_the_gpu_and_leave_it_when_asked(devices, weights):
    remote, x = Remote(Placement(devices, weights), "plugins.core.residents:Layers", {}), torch.randn(4, 1024)
    for _ in range(2):
        got, expected = remote.call("forward", {"x": x})[0]
        torch.testing.assert_close(got, expected, atol=1e-2, rtol=0)
        crews.free_gpu(0, None)
        assert remote.call("resident_bytes")[0] == 0


@pytest.mark.comfyui
def test_comfyuis_sampler_gives_stocks_latents(devices):
    rows = run_benchmark("sampling", Settings(devices, repeats=1, only="long"))
    assert len(rows) == 5 and max(row.error for row in rows[1:]) < 0.25  # 16-bit arithmetic, on values up to about 5
