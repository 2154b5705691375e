"""The official two-stage job on LTX-2.5 at its full width and depth, through ComfyUI's loader and sampler.

On GPUs the weights are random. On a CPU the file is sparse, with one real block, and the job is cut to a few tokens and
a step per stage: that shows the memory and the traffic, but its time is that of reading the file. torch's int8 product
is so slow on a CPU that int8 runs there only when it is asked for by name.
"""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..comfyui.shared import installation
from ..parallel import memory
from ..workers.caller import executors
from .harness import Contender, Row, Settings, one_after_another

_FILE_BYTES = {"int8": 24 * 10**9, "bfloat16": 43 * 10**9}


@dataclass(frozen=True)
class _Job:
    size: tuple[int, int, int]  # of the first stage; the second has twice the width and height
    steps: tuple[int, int]
    text_tokens: int


_ON_GPU = _Job((640, 352, 121), (8, 3), 1024)
_ON_CPU = _Job((64, 64, 1), (1, 1), 8)


def run(settings: Settings) -> list[Row]:
    found = installation.find_installation()
    assert found is not None
    installation.start(
        found.root, settings.device, {"use_pytorch_cross_attention": True, "disable_pinned_memory": True}
    )
    from .released_files import write_transformer

    changes = {"num_layers": 1, "connector_num_layers": 1} if settings.tiny else {}
    on_gpu = settings.device.type == "cuda"
    job, rows = _ON_GPU if on_gpu else _ON_CPU, []
    for precision, file_bytes in _FILE_BYTES.items():
        name = (
            f"released, {precision}: LTX-2.5 from {'x'.join(map(str, job.size))}, {job.steps[0]} + {job.steps[1]} steps"
        )
        if not settings.wants(name) or (precision == "int8" and not on_gpu and not settings.only):
            continue
        if on_gpu and shutil.disk_usage(settings.folder).free < file_bytes:
            needs = f"{memory.gigabytes(file_bytes)} free in {settings.folder.parent}"
            raise ValueError(f"The {precision} checkpoint needs {needs}. Set TMPDIR to a larger disk.")
        path = settings.folder / f"ltx-2.5-{precision}.safetensors"
        is_filled = (lambda _: True) if on_gpu else _is_filled_on_cpu
        write_transformer(path, precision == "int8", is_filled, settings.device, **changes)
        rows += _compare(settings, name, path, job)
        path.unlink()
    return rows


def _is_filled_on_cpu(name: str) -> bool:
    """Enough for a wrong split to show in the result."""
    return name.startswith("transformer_blocks.0.") or not ("_blocks." in name or "adaln" in name)


def _compare(settings: Settings, name: str, path: Path, job: _Job) -> list[Row]:
    import comfy.model_management

    from ..comfyui.caller.model_proxy import launch_model

    def release() -> None:
        comfy.model_management.unload_all_models()
        executors.release_models()
        models.clear()
        memory.give_back(settings.device)

    def two_stages(launched: bool, warm_up: bool = False) -> list[torch.Tensor]:
        if not models:
            models.append(launch_model(_load(path), parallel_config) if launched else _load(path))
        return [] if warm_up and job is _ON_CPU else _two_stages(models[0], job, warm_up)  # a CPU has nothing to load

    models: list[Any] = []
    # "auto" would give the few tokens of the CPU's job to one worker.
    parallel_config = settings.parallel_config(layout="auto" if settings.device.type == "cuda" else "ulysses")
    contenders = [
        Contender("stock ComfyUI", partial(two_stages, False), warm_up=partial(two_stages, False, True)),
        Contender(
            f"{settings.workers} workers",
            partial(two_stages, True),
            parallel_config,
            warm_up=partial(two_stages, True, True),
        ),
    ]
    rounds = settings.repeats if settings.device.type == "cuda" else 1
    return one_after_another(settings, name, contenders, rounds, release)


def _load(path: Path) -> Any:
    """Mapped, as under ComfyUI's dynamic VRAM, which only its own main.py can set up."""
    import comfy.sd

    from ..comfyui.shared.loaders import mapping_model

    with mapping_model():
        model = comfy.sd.load_diffusion_model(str(path), {"dtype": torch.bfloat16})
    if model.load_device.type == "cpu" and model.model.model_config.quant_config is None:
        model.add_object_patch("manual_cast_dtype", torch.bfloat16)  # casting to float32 would take most of the time
    return model


def _two_stages(model: Any, job: _Job, warm_up: bool) -> list[torch.Tensor]:
    """The latent upscaler does not run on the workers, so plain interpolation stands in for it."""
    from .ltx_sampling import sample

    first = sample(model, job.size, 1.0, 1 if warm_up else job.steps[0], job.text_tokens)
    if warm_up:
        return first
    larger = torch.nn.functional.interpolate(first[0], scale_factor=(1, 2, 2))
    return sample(model, job.size, 1.0, job.steps[1], job.text_tokens, start=[larger, first[1]])
