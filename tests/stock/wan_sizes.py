"""Wan 14B at its released size, on tensors without values. Runs inside ComfyUI."""

import functools
from pathlib import Path

import folder_paths
import torch
from stock import full_size, released
from stock.activations import AS_ON_A_GPU, META
from stock.wan_calls import MODELS
from torch.utils.flop_counter import FlopCounterMode

from splitreel.benchmarks import wan_files
from splitreel.benchmarks.allocator import CountingAllocator
from splitreel.benchmarks.machines import MACHINES
from splitreel.benchmarks.synthetic import write_checkpoint
from splitreel.comfyui.families.wan.transformer import Wan
from splitreel.comfyui.worker.splitter import Splitter
from splitreel.parallel.attention.chooser import Kernels
from splitreel.parallel.estimate import estimate
from splitreel.parallel.group import Group
from splitreel.parallel.layout import Layout, Mesh
from splitreel.parallel.packet import to_device
from splitreel.parallel.topology import Topology
from support.lagging_link import LaggingLink
from support.without_driver import WithoutDriver

SIZES = {"480p": (21, 60, 104), "720p": (21, 90, 160)}  # of 81 frames


def released_network(name, device, **changes):
    sizes = wan_files.FULL_SIZE | MODELS[name] | changes
    return wan_files.empty_transformer(dtype=torch.bfloat16, device=device, **sizes).requires_grad_(False)


def released_call(name, size, device, batch=1):
    empty = functools.partial(torch.empty, batch, dtype=torch.bfloat16, device=device)
    call = {"x": empty(MODELS[name].get("in_dim", 16), *SIZES[size]), "context": empty(512, 4096)}
    call["timestep"] = empty(*SIZES[size][:1] if name == "5b" else ()).float()
    more = {
        "i2v": {"clip_fea": empty(257, 1280)},
        "vace": {"vace_context": empty(1, 96, *SIZES[size]), "vace_strength": [1.0]},
    }
    return call | more.get(name, {}) | {"transformer_options": dict(AS_ON_A_GPU)}


def dry_run(layout, rank, blocks):
    """One rank's share of a call at 720p."""
    layout = Layout.parse(layout) if layout else Layout()
    with full_size.fake_rank(rank, layout.workers) as group, WithoutDriver():
        model = Wan(released_network("t2v", group.device, num_layers=blocks))
        call = released_call("t2v", "720p", group.device)
        with FlopCounterMode(display=False) as counter:
            video = Splitter(model).run(call, Mesh.of(group, layout), Kernels("torch", check=False))
        topology = Topology(1.0, 1.0, 0.0, ("",) * layout.workers)
        return {
            "parameters": sum(weight.numel() for weight in model.network.parameters()),
            "output": [list(video.shape), video.device.type],
            "collectives": group.traffic.collectives,
            "bytes": group.traffic.bytes_sent,
            "planned_bytes": estimate(layout, model.workload(call), topology).bytes_sent,
            "flops": counter.get_total_flops(),
        }


def count(name, layout, batch=1):
    """The counted peak of the activations and their estimate, in bytes."""
    layout = Layout.parse(layout) if layout else Layout()
    model = Wan(released_network(name, META, num_layers=4))
    call = released_call(name, "480p", "cpu", batch)
    mesh = Mesh.of(Group(LaggingLink(), range(layout.workers), 0, META), layout)
    with torch.inference_mode(), CountingAllocator() as allocator:
        if layout.workers == 1:
            model.forward(to_device(call, META))
        else:
            Splitter(model).run(to_device(call, META), mesh, Kernels("torch", check=False))
    return allocator.peak, model.activation_bytes(call, layout.for_rank(0))


def fp8_steps(profile):
    """From a sparse file through the real loader and runner: a step at each size on the first card of `profile`."""
    weights = released_network("t2v", META).state_dict()
    layout = {name: weight.to(torch.float8_e4m3fn) for name, weight in weights.items()}
    path = write_checkpoint(Path(folder_paths.get_temp_directory(), "wan-14b.safetensors"), layout, lambda *_: None)
    rank = released.Rank(MACHINES[profile], 0, source=released.source_of(path, torch.float8_e4m3fn))
    return [rank.run(released_call("t2v", size, "cpu")) for size in SIZES]
