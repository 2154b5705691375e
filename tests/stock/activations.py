"""The activations of one rank's part of a call, counted and estimated. Runs inside ComfyUI."""

import functools

import torch
from comfy.ldm.modules.attention import attention_pytorch

from splitreel.benchmarks.allocator import CountingAllocator
from splitreel.comfyui.families.ltx import tiny as ltx_tiny
from splitreel.comfyui.families.ltx import transformer as ltx
from splitreel.comfyui.worker.splitter import Splitter
from splitreel.parallel.attention.chooser import Kernels
from splitreel.parallel.group import Group
from splitreel.parallel.layout import Layout, Mesh
from splitreel.parallel.packet import to_device
from support.lagging_link import LaggingLink

META = torch.device("meta")
AS_ON_A_GPU = {"optimized_attention_override": lambda _, *args, **kwargs: attention_pytorch(*args, **kwargs)}
SIZES = {"360p": (16, 11, 20), "720p": (16, 22, 40), "1080p": (16, 34, 60)}


@functools.cache
def released_network(family):
    changes = ltx_tiny.FULL_SIZE | {"num_layers": 2, "connector_num_layers": 1, "caption_channels": 3840}
    if family == "video":
        changes = {name: changes[name] for name in changes.keys() & ltx_tiny.CONFIGS["video"].keys()}
    return ltx_tiny.empty_transformer(family, torch.bfloat16, META, **changes).requires_grad_(False)


@functools.cache
def splitter_of(family):
    return Splitter(ltx.Ltx(released_network(family)))


def released_call(network, size, kind="text", batch=1):
    """`kind` is "text", "image" (the first frame is given) or "inpaint" (a part of each frame is)."""
    video, audio = torch.zeros(batch, 128, *SIZES[size]).bfloat16(), torch.zeros(batch, 8, 126, 16).bfloat16()
    sigma, with_audio = torch.full((batch,), 0.5), hasattr(network, "audio_inner_dim")
    call = {"x": [video, audio] if with_audio else video, "timestep": sigma, "a_timestep": sigma}
    call["context"] = torch.zeros(batch, 1024 if with_audio else 256, ltx_tiny.text_width(network)).bfloat16()
    if kind != "text":
        mask = call["denoise_mask"] = torch.ones(batch, 1, *SIZES[size])
        mask[(..., 0) if kind == "inpaint" else (slice(None), 0, 0)] = 0
        call["timestep"] = 0.5 * mask.flatten(1).unsqueeze(-1)
    return call | {"attention_mask": None, "transformer_options": dict(AS_ON_A_GPU)}


def count(family, size, kind, batch, layout):
    """The counted peak and the estimate, in bytes."""
    network, layout = released_network(family), Layout.parse(layout) if layout else Layout()
    call = released_call(network, size, kind, batch)
    mesh = Mesh.of(Group(LaggingLink(), range(layout.workers), 0, META), layout)
    splitter = splitter_of(family)
    call = splitter.family.for_sending(call)
    with torch.inference_mode(), CountingAllocator() as allocator:
        # The model reads the mask's values, and meta tensors have none.
        inputs = to_device(call, META) | {name: call[name] for name in call.keys() & {"denoise_mask"}}
        if layout.workers == 1:
            splitter.family.forward(inputs)
        else:
            splitter.run(inputs, mesh, Kernels("torch", check=False))
    return allocator.peak, splitter.family.activation_bytes(call, layout.for_rank(0))
