"""One call of an LTX model on one rank: its size for the planner, this rank's part, and how the parts join."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from ...parallel.attention.chooser import Kernels
from ...parallel.attention.split import SplitAttention
from ...parallel.group import take
from ...parallel.layout import Layout, Mesh
from ...parallel.packet import to_device
from ...parallel.planner import Workload
from ..activations import Activations
from ..ltx_costs import ltx_workload
from .ltx_split import Split

_VIDEO = Activations(14.1, 14.0, 24.0, 17.5, whole=1.3, relay_whole=2, own_per_timestep=6, whole_per_timestep=7)
_AUDIO_VIDEO = Activations(14.1, 11.3, 23.5, 16.6, whole=1.3, relay_whole=3, whole_per_timestep=15)
_AUDIO_VIDEO_MASKED = replace(_AUDIO_VIDEO, before_blocks=8.1)


def workload(model: Any, inputs: dict[str, Any]) -> Workload:
    video, *audio = _streams(inputs["x"])
    return ltx_workload(
        len(video),
        len(_kept_cells(inputs)),
        heads=model.num_attention_heads,
        head_dim=model.attention_head_dim,
        blocks=len(model.transformer_blocks),
        text_tokens=inputs["context"].shape[1],
        audio_width=getattr(model, "audio_inner_dim", 0),
        audio_tokens=audio[0].shape[2] if audio else 0,
        element_size=video.element_size(),
    )


def activation_bytes(model: Any, inputs: dict[str, Any], layout: Layout) -> int:
    """The most device memory that a call takes on one rank, beside the weights."""
    work, mask = workload(model, inputs), inputs.get("denoise_mask")
    if hasattr(model, "audio_inner_dim"):
        counts = _AUDIO_VIDEO if mask is None else _AUDIO_VIDEO_MASKED
        if getattr(model.transformer_blocks[0].ff.net[-1], "quant_format", None) == "int8_tensorwise":
            counts = replace(counts, unsplit=12.6)  # the activation function is fused into the product
        # LTX-2 keeps one timestep per frame, unless the mask varies inside a frame.
        per_token = mask is not None and bool((mask[0, 0] != mask[0, 0, :, :1, :1]).any())
    else:
        counts, per_token = _VIDEO, mask is not None
    total = counts.peak_bytes(work, layout, inputs["context"].shape[1], per_token)
    # A weakened guide has a mask with a row for each of its tokens, of which a ring copies a part.
    guides = inputs.get("guide_attention_entries") or ()
    if any(guide["strength"] != 1 or guide.get("pixel_mask") is not None for guide in guides):
        total += 2 * inputs["keyframe_idxs"].shape[2] * work.tokens * work.element_size
    return total


def run_part(model: Any, inputs: dict[str, Any], mesh: Mesh, kernels: Kernels) -> dict[str, Any]:
    """This rank's part of the output, for `join_parts`. The model's outer `forward` has run in the caller."""
    video, cells = _streams(inputs["x"])[0], _kept_cells(inputs)
    attention, samples = SplitAttention(mesh, len(cells), kernels), mesh.samples(len(video))
    own, last = attention.own, mesh.sequence.rank == mesh.sequence.size - 1
    # Dropped cells go with the token before them.
    run = range(cells[own.start] if own.start else 0, math.prod(video.shape[2:]) if last else cells[own.stop])
    inputs = to_device(inputs, mesh.sequence.device)
    if mesh.layout.workers == 1 and kernels.override == "auto":
        output = model._forward(**inputs)
    else:
        with Split(model, attention, len(video)).applied():
            output = model._forward(**inputs)
    whole, *audio = _streams(output)
    return {
        "samples": samples,
        "cells": run,
        "video": take(take(whole, 0, samples).flatten(2), 2, run),
        "audio": audio[0] if audio and mesh.sequence.rank == 0 else None,
    }


def join_parts(parts: list[dict[str, Any]], x: Any) -> Any:
    """What the model returns for the input `x`, on its device."""
    like = _streams(x)[0]
    video = torch.empty(like.shape, dtype=parts[0]["video"].dtype, device=like.device)
    for part in parts:
        take(take(video, 0, part["samples"]).flatten(2), 2, part["cells"]).copy_(part["video"])
    audio = [part["audio"] for part in parts if part["audio"] is not None]
    return [video, torch.cat(audio).to(like.device)] if audio else video


def _streams(x: Any) -> list[torch.Tensor]:
    return list(x) if isinstance(x, (list, tuple)) else [x]


def _kept_cells(inputs: dict[str, Any]) -> range | list[int]:
    """The latent cells that become tokens. A guide at reduced resolution marks the others with a negative mask."""
    guides = inputs.get("keyframe_idxs")
    if guides is None or guides.shape[2] == 0:
        return range(math.prod(_streams(inputs["x"])[0].shape[2:]))
    return (inputs["denoise_mask"][0].amin(0).flatten() >= 0).nonzero().flatten().tolist()
