"""MiniMax H3 at its released size, on tensors without values. Runs inside ComfyUI."""

import functools
import json
from pathlib import Path

import folder_paths
import torch
from stock import full_size, released
from stock.activations import AS_ON_A_GPU, META
from torch.utils.flop_counter import FlopCounterMode

from splitreel.benchmarks import h3_files
from splitreel.benchmarks.allocator import CountingAllocator
from splitreel.benchmarks.machines import MACHINES
from splitreel.benchmarks.synthetic import write_checkpoint
from splitreel.comfyui.families.h3.transformer import H3
from splitreel.comfyui.worker.splitter import Splitter
from splitreel.parallel.attention.chooser import Kernels
from splitreel.parallel.estimate import estimate
from splitreel.parallel.group import Group
from splitreel.parallel.layout import Layout, Mesh
from splitreel.parallel.packet import map_leaves
from splitreel.parallel.topology import Topology
from support.lagging_link import LaggingLink
from support.without_driver import WithoutDriver


def released_model(device, **changes):
    return H3(h3_files.empty_transformer(torch.bfloat16, device, **h3_files.CURVES | changes))


def count(layout):
    """The counted peak of the activations and their estimate, in bytes."""
    layout, model = Layout.parse(layout) if layout else Layout(), released_model(META, num_layers=3)
    call = model.for_sending(h3_files.released_call(META) | {"transformer_options": dict(AS_ON_A_GPU)})
    mesh = Mesh.of(Group(LaggingLink(), range(layout.workers), 0, META), layout)
    with torch.inference_mode(), CountingAllocator() as allocator:
        if layout.workers == 1:
            model.forward(call)
        else:
            Splitter(model).run(call, mesh, Kernels("torch", check=False))
    return allocator.peak, model.activation_bytes(call, layout.for_rank(0))


def dry_run(layout, rank, blocks):
    """One rank's share of the templates' job, on fake CUDA tensors."""
    layout = Layout.parse(layout) if layout else Layout()
    call = h3_files.released_call("cpu")

    def fake(leaf):
        return torch.empty(leaf.shape, dtype=leaf.dtype, device=full_size.CUDA) if torch.is_tensor(leaf) else leaf

    with full_size.fake_rank(rank, layout.workers) as group, WithoutDriver():
        model = released_model(group.device, num_layers=blocks)
        call = map_leaves(model.for_sending(call), fake)
        call |= {"timestep": torch.tensor([500.0]), "transformer_options": dict(AS_ON_A_GPU)}  # one that has a value
        with FlopCounterMode(display=False) as counter:
            video, audio = Splitter(model).run(call, Mesh.of(group, layout), Kernels("torch", check=False))
        topology = Topology(1.0, 1.0, 0.0, ("",) * layout.workers)
        return {
            "parameters": sum(weight.numel() for weight in model.network.parameters()),
            "output": [list(video.shape), list(audio.shape), video.device.type],
            "collectives": group.traffic.collectives,
            "bytes": group.traffic.bytes_sent,
            "planned_bytes": estimate(layout, model.workload(call), topology).bytes_sent,
            "flops": counter.get_total_flops(),
        }


@functools.cache
def int8_source():
    """A sparse file with the blocks' wide matrices in int8, as the templates' file has them."""
    layout = h3_files.empty_transformer(torch.bfloat16, META, **h3_files.CURVES).state_dict()
    format = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256})
    added = {}
    for name, like in layout.items():
        if name.startswith("blocks.") and like.ndim == 2 and like.shape[1] > 256:
            layout[name], added[f"{name}_scale"] = like.to(torch.int8), torch.ones(len(like), 1)
            added[name.removesuffix("weight") + "comfy_quant"] = torch.tensor(list(format.encode()), dtype=torch.uint8)
    path = Path(folder_paths.get_temp_directory(), "h3-int8.safetensors")
    return released.source_of(write_checkpoint(path, layout | added, lambda name, _: added.get(name)))


def steps(profile):
    """Through the real loader and runner: a step on each size of card. The allocator raises if it does not fit."""
    machine, reports = MACHINES[profile], []
    for index in {card.gibibytes: index for index, card in reversed(list(enumerate(machine.cards)))}.values():
        rank = released.Rank(machine, index, source=int8_source())
        forward = rank.network._forward  # it reads the timestep's value, and a meta tensor has none
        rank.network._forward = lambda forward=forward, **call: forward(**call | {"timestep": torch.tensor([500.0])})
        if facts := rank.run(rank.runner.adapter.family.for_sending(h3_files.released_call("cpu"))):
            reports.append(facts | {"whole": rank.runner.weights.budget(0).whole, "capacity": rank.allocator.capacity})
    return reports
