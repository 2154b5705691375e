"""A text-to-video call of a released model with one block, on the meta device: LTX-2.5 unless it is named."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ..models.planning import CallCosts
from ..parallel.attention.chooser import Kernels
from ..parallel.attention.split import SplitAttention
from ..parallel.estimate import Workload
from ..parallel.layout import Layout, Mesh
from ..parallel.topology import Topology

BLOCKS = 48
SIZES = {"360p": (16, 11, 20), "720p": (16, 22, 40), "1080p": (16, 34, 60)}  # of the latent, for 121 frames
TEXT_TOKENS, AUDIO_TOKENS = 1024, 126
_empty = partial(torch.empty, dtype=torch.bfloat16, device="meta")


@dataclass(frozen=True)
class Subject:
    block: nn.Module
    costs: CallCosts  # of all blocks
    run: Callable[[Mesh], object]
    # Makes a `run` that passes twice through the block, and records and replays it as a worker would.
    captured: Callable[[], Callable[[Mesh], object]] | None = None
    share_saved: Callable[[Layout, Workload, Topology], float] = lambda *_: 0.0  # by that, as a worker reckons it
    as_planned: Callable[[Workload, Topology, int], Workload] = lambda work, *_: work


def in_comfyui(size: str) -> Subject:
    from comfy.ldm.modules.attention import attention_pytorch

    from ..comfyui.families.ltx import tiny as ltx_tiny
    from ..comfyui.families.ltx.transformer import Ltx
    from ..comfyui.worker.captured import Call, CapturedBlocks, as_planned, share_saved
    from ..comfyui.worker.splitter import Splitter

    changes = ltx_tiny.FULL_SIZE | {"num_layers": 1, "connector_num_layers": 1}
    model = Ltx(ltx_tiny.empty_transformer("2.5", torch.bfloat16, "meta", **changes).requires_grad_(False))
    splitter = Splitter(model)
    sigma, text = _empty(1, dtype=torch.float32), _empty(1, TEXT_TOKENS, ltx_tiny.text_width(model.network))
    call = {"x": [_empty(1, 128, *SIZES[size]), _empty(1, 8, AUDIO_TOKENS, 16)], "context": text}
    arguments: dict[str, Any] = call | {"timestep": sigma, "a_timestep": sigma, "attention_mask": None}
    fused = {"optimized_attention_override": lambda _, *args, **kwargs: attention_pytorch(*args, **kwargs)}

    def run(mesh: Mesh) -> object:
        inputs = arguments | {"transformer_options": dict(fused)}
        is_split = mesh.layout.workers > 1
        return splitter.run(inputs, mesh, Kernels("torch", check=False)) if is_split else model.forward(inputs)

    def run_captured(graphs: CapturedBlocks, mesh: Mesh) -> object:
        blocks = model.network.transformer_blocks
        blocks.append(blocks[0])
        try:
            with graphs.applied(splitter, Call(sigma.device, mesh.layout, share_saved=1.0)):
                return run(mesh)
        finally:
            del blocks[1]

    costs = CallCosts(replace(model.workload(arguments), blocks=BLOCKS), partial(model.activation_bytes, arguments))
    return Subject(
        model.blocks[0], costs, run, lambda: partial(run_captured, CapturedBlocks()), share_saved, as_planned
    )


def h3_in_comfyui() -> Subject:
    from comfy.ldm.modules.attention import attention_pytorch

    from ..comfyui.families.h3.transformer import H3
    from ..comfyui.worker.splitter import Splitter
    from . import h3_files

    model = H3(h3_files.empty_transformer(torch.bfloat16, "meta", num_layers=1, **h3_files.CURVES))
    splitter, arguments = Splitter(model), model.for_sending(h3_files.released_call("meta"))
    fused = {"optimized_attention_override": lambda _, *args, **kwargs: attention_pytorch(*args, **kwargs)}

    def run(mesh: Mesh) -> object:
        inputs = arguments | {"transformer_options": dict(fused)}
        is_split = mesh.layout.workers > 1
        return splitter.run(inputs, mesh, Kernels("torch", check=False)) if is_split else model.forward(inputs)

    work = replace(model.workload(arguments), blocks=h3_files.BLOCKS)
    return Subject(model.blocks[0], CallCosts(work, partial(model.activation_bytes, arguments)), run)


def in_diffusers(size: str) -> Subject:
    from ..models.diffusers_ltx import inputs

    split, (frames, height, width) = _diffusers_model(), SIZES[size]
    config, tokens, sigma = split.model.config, frames * height * width, _empty(1, dtype=torch.float32)
    arguments: dict[str, Any] = {
        "hidden_states": _empty(1, tokens, config.in_channels),
        "audio_hidden_states": _empty(1, AUDIO_TOKENS, config.audio_in_channels),
        "encoder_hidden_states": _empty(1, TEXT_TOKENS, config.cross_attention_dim),
        "audio_encoder_hidden_states": _empty(1, TEXT_TOKENS, config.audio_cross_attention_dim),
        **dict.fromkeys(("timestep", "audio_timestep", "sigma"), sigma),
        **{"num_frames": frames, "height": height, "width": width, "audio_num_frames": AUDIO_TOKENS},
    }
    work = replace(inputs.workload(config, arguments), blocks=BLOCKS)
    return Subject(
        split.model.transformer_blocks[0],
        CallCosts(work, partial(inputs.activation_bytes, config, arguments)),
        lambda mesh: split(arguments, SplitAttention(mesh, tokens, Kernels("torch", check=False))),
    )


@functools.cache
def _diffusers_model() -> Any:
    from ..models.diffusers_ltx import tiny
    from ..models.diffusers_ltx.adapter import SplitTransformer

    with torch.device("meta"):
        model = tiny.build_transformer(tiny.Size(heads=32, head_dim=128, layers=1))
    return SplitTransformer(model.bfloat16().requires_grad_(False))
