"""The released LTX-2.5's shapes on fake CUDA tensors, over a fake process group. Runs inside ComfyUI."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # sends and receives of fake tensors
from comfy.ldm.modules.attention import attention_pytorch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

from splitreel.comfyui.families.ltx import tiny as ltx_tiny
from splitreel.comfyui.families.ltx.transformer import Ltx
from splitreel.comfyui.worker.splitter import Splitter
from splitreel.parallel.attention.chooser import Kernels
from splitreel.parallel.estimate import estimate
from splitreel.parallel.group import Group
from splitreel.parallel.layout import Layout, Mesh
from splitreel.parallel.links import DeviceLink
from splitreel.parallel.topology import Topology
from support.without_driver import MathAttention, WithoutDriver

CUDA = torch.device("cuda", 0)


def as_on_a_gpu(_default_on_a_cpu, *args, **kwargs):
    return attention_pytorch(*args, **kwargs)


@contextmanager
def fake_rank(rank, size):
    """Yields its group. A fake tensor has no values, so reading one on the host fails."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.inference_mode(False), torch.no_grad(), MathAttention():
            yield Group(DeviceLink(), range(size), rank, CUDA)
    finally:
        dist.destroy_process_group()


def dry_run(layout, rank, blocks):
    """One rank's share of a call at 1920x1088x121."""
    layout = Layout.parse(layout) if layout else Layout()
    with fake_rank(rank, layout.workers) as group, WithoutDriver():
        model = ltx_tiny.empty_transformer("2.5", torch.bfloat16, CUDA, **ltx_tiny.FULL_SIZE | {"num_layers": blocks})
        video, audio, text = (
            torch.empty(shape, dtype=torch.bfloat16, device=CUDA)
            for shape in [(1, 128, 16, 34, 60), (1, 8, 126, 16), (1, 1024, ltx_tiny.text_width(model))]
        )
        sigma = torch.empty(1, device=CUDA)
        inputs = {"x": [video, audio], "timestep": sigma, "a_timestep": sigma, "context": text}
        inputs.update(attention_mask=None, transformer_options={"optimized_attention_override": as_on_a_gpu})
        with FlopCounterMode(display=False) as counter:
            video, _ = Splitter(Ltx(model)).run(inputs, Mesh.of(group, layout), Kernels("torch", check=False))
        topology = Topology(1.0, 1.0, 0.0, ("",) * layout.workers)
        return {
            "parameters": sum(weight.numel() for weight in model.parameters()),
            "output": [list(video.shape), video.device.type],
            "collectives": group.traffic.collectives,
            "bytes": group.traffic.bytes_sent,
            "planned_bytes": estimate(layout, Ltx(model).workload(inputs), topology).bytes_sent,
            "flops": counter.get_total_flops(),
        }
