"""Wan 14B at 480p and 81 frames on a scale model, with and without the launcher.

On a CPU it has a quarter of the width, the tokens and the text, which keeps the released model's proportions. On GPUs
it has the released width and size, with a few blocks.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..comfyui.shared import installation
from .harness import Contender, Row, Settings, race

_BLOCKS = 2


def run(settings: Settings) -> list[Row]:
    found = installation.find_installation()
    assert found is not None
    installation.start(found.root, settings.device, {"use_pytorch_cross_attention": True})
    import comfy.sample
    import comfy.samplers
    import comfy.sd

    from ..comfyui.caller.model_proxy import launch_model
    from ..comfyui.caller.vae_proxy import launch_vae
    from . import ltx_files, wan_files

    side = 1 if settings.device.type == "cuda" else 2
    sizes = {name: wan_files.FULL_SIZE[name] // side**2 for name in ("dim", "ffn_dim", "text_dim")}
    sizes = wan_files.TINY if settings.tiny else wan_files.FULL_SIZE | sizes | {"num_layers": _BLOCKS}
    model_file, vae_file = settings.folder / "wan.safetensors", settings.folder / "wan-vae.safetensors"
    wan_files.write_transformer(model_file, **sizes)
    wan_files.write_vae(vae_file, width=8 if settings.tiny else 96 // side**2)
    stock, stock_vae = comfy.sd.load_diffusion_model(str(model_file)), ltx_files.load_vae(vae_file)
    parallel_config = settings.parallel_config()
    launched, launched_vae = launch_model(stock, parallel_config), launch_vae(stock_vae, parallel_config)
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    noise = draw(1, 16, *((2, 4, 6) if settings.tiny else (21, 60 // side, 104 // side)))
    text = [[draw(1, 512 // side**2, sizes["text_dim"]), {}]]

    def sample(model: Any, _vae: Any) -> Any:
        sampler, sigmas = comfy.samplers.sampler_object("euler"), torch.tensor([1.0, 0.0])
        return comfy.sample.sample_custom(model, noise, 1.0, sampler, sigmas, text, text, 0 * noise, disable_pbar=True)

    jobs: dict[str, Callable[[Any, Any], Any]] = {"a sampling step": sample, "decode": lambda _, vae: vae.decode(noise)}
    rows = []
    for name, work in jobs.items():
        if settings.wants(name := f"Wan scale model, {name}"):
            ours = Contender(f"{settings.workers} workers", partial(work, launched, launched_vae), parallel_config)
            rows += race(settings, name, Contender("stock ComfyUI", partial(work, stock, stock_vae)), ours)
    return rows
