"""Before a pool splits a model, it splits a tiny one of the same class and compares with the unsplit result.

An update of ComfyUI can change what a block does without changing any signature. This turns that into an error.
"""

from __future__ import annotations

from typing import Any

from comfy.ldm.modules.attention import attention_pytorch

from ...parallel.attention.chooser import Kernels
from ...parallel.group import take
from ...parallel.layout import Layout, Mesh
from ...parallel.packet import to_device
from ...workers.worker.context import WorkerContext
from . import ltx_tiny
from .host import interface_changed
from .ltx_forward import run_part

_passed: set[type] = set()


def check_split(ctx: WorkerContext, model: Any) -> None:
    """A collective. It runs once per class in a process."""
    if ctx.group.size == 1 or type(model) in _passed:
        return
    with_audio, size = hasattr(model, "audio_patchify_proj"), ctx.group.size
    try:
        small = ltx_tiny.transformer("2.5" if with_audio else "video", num_layers=1).to(ctx.device)
        inputs = ltx_tiny.guided_call(small, width=max(3, size))
        inputs["transformer_options"] = {"optimized_attention_override": lambda _, *a, **k: attention_pytorch(*a, **k)}
        output = small._forward(**to_device(inputs, ctx.device))
        video, audio = output if with_audio else (output, None)
        error = 0.0
        for layout in (Layout(ulysses=size), Layout(ring=size, relay=True)):
            mesh = Mesh.of(ctx.group, layout)
            assert mesh is not None
            part = run_part(small, inputs, mesh, Kernels("torch"))
            pairs = [(part["video"], take(video.flatten(2), 2, part["cells"])), (part["audio"], audio)]
            error = max(error, *((a - b).abs().nan_to_num(1.0).max().item() for a, b in pairs if a is not None))
    except (TypeError, AttributeError, KeyError, IndexError) as failure:
        raise interface_changed(f"{type(failure).__name__}: {failure}") from failure
    worst = max(number for (number,) in ctx.group.share_numbers(error))
    if worst > (2e-2 if ctx.device.type == "cuda" else 1e-3):  # TF32 may be on
        raise interface_changed(f"a split {type(model).__name__} differs from the whole one by {worst:.2g}")
    _passed.add(type(model))
