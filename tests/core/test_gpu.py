"""The core on real GPUs, with nothing but torch. One GPU is enough for most: two workers then share it.

Each test also runs on CPU workers with forced copies, so that it is known to work before it meets a GPU.
"""

from contextlib import closing

import pytest
import torch
import torch.nn.functional as F
from core.toy import ADAPTER, WIDTH, Toy, ToyAdapter

from splitreel.models.handle import TransformerHandle
from splitreel.workers.caller import executors
from splitreel.workers.caller.config import ParallelConfig
from splitreel.workers.caller.model_handle import ModelHandle
from support import rigs

X = torch.randn(2, 37, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.fixture(
    scope="module", params=["cpu:2", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("0,0", "0,1"))]
)
def devices(request, workers):
    if request.param == "0,1" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    on_cpu = request.param == "cpu:2"
    with rigs.rigged(workers(2), copies=True) if on_cpu else executors.running(ParallelConfig(request.param)):
        yield request.param


def check_toy(model):
    output = ToyAdapter.merge(model.forward({"x": X}, 0), {"x": X})
    torch.testing.assert_close(output, Toy()(X), atol=2e-2, rtol=0)  # TF32 may be on


def test_the_backend_suits_the_devices(devices):
    link = executors.executor_for(ParallelConfig(devices).device_set()).status()["link"]
    on_nccl = devices == "0,1" and torch.distributed.is_nccl_available()
    assert link == ("nccl" if on_nccl else "shared memory")


@pytest.mark.parametrize("layout", ["ulysses=2", "ulysses=2 chunks=3", "ring=2 chunks=2", "ring=2 relay"])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2e-3), (torch.bfloat16, 3e-2)])
def test_exchanges_equal_plain_attention(devices, layout, dtype, limit):
    q, k, v = torch.randn(3, 2, 331, 7, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    handle = ModelHandle(ParallelConfig(devices), "tests.core.runners:Attention", {})
    got = handle.call("self_attention", {"layout": layout, "q": q, "k": k, "v": v})[1]
    expected = F.scaled_dot_product_attention(*(t.transpose(1, 2).float() for t in (q, k, v))).transpose(1, 2)
    torch.testing.assert_close(got.float(), expected, atol=limit, rtol=0)


@pytest.mark.parametrize("weights", ["auto", "shard", "stream"])
def test_weights_reach_the_device_survive_a_cancel_and_leave_when_asked(devices, weights):
    model = TransformerHandle(ParallelConfig(devices, weights, "ulysses"), ADAPTER, None)
    check_toy(model)
    starts = model.executor.starts
    with closing(model.stream("forward", {"inputs": {"x": X, "pause": 0.01}})) as pieces:
        next(pieces)
    check_toy(model)
    with executors.turn_of(model.executor):
        model.executor.offload()
    assert model.call("resident_bytes") == [0, 0]
    check_toy(model)
    assert model.executor.starts == starts


@pytest.mark.gpu
def test_a_nearly_full_gpu_keeps_what_fits_and_fetches_the_rest():
    parallel_config = ParallelConfig("0")
    with executors.running(parallel_config):
        model = TransformerHandle(parallel_config, ADAPTER, None, runner="tests.core.runners:Squeezed")
        check_toy(model)
        check_toy(model)
        assert 0 < model.costs[0]["uploaded_bytes"] < sum(weight.nbytes for weight in Toy().parameters())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="this torch has no NCCL")
def test_nccl_starts_moves_data_and_shuts_down_in_a_group_of_one():
    parallel_config = ParallelConfig("0")
    with executors.running(parallel_config):
        (report,) = ModelHandle(parallel_config, "tests.core.runners:Transfers", None).call("nccl_with_itself")
    assert report == {"names": ["nccl", "nccl"], "intact": True, "waits_left": 0}
