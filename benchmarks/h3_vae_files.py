"""Small random video VAEs of MiniMax H3, on ComfyUI's own classes.

ComfyUI builds this VAE with 2.6 billion weights, whatever the file holds. So these files state the arguments of its
constructors, and `fit` makes ComfyUI's loader pass them on. Workers import this file before ComfyUI.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..comfyui.shared import installation
from ..parallel.hooks import replaced
from ..workers.caller.config import ParallelConfig
from ..workers.caller.model_handle import ModelHandle
from ..workers.worker.context import ModelRunner, WorkerContext

Sizes = dict[str, dict[str, Any]]  # by class

_ENCODER = {"ch": 32, "ch_mult": [1] * 6, "num_res_blocks": 1}  # its norms have 32 groups
TINY: Sizes = {
    "MiniMaxH3VideoVAE": _ENCODER | {"tile_size": 64, "tile_overlap_min": 16},
    "ViT3DDecoder": {"num_layers": 2, "heads": 2, "dim_head": 16},
}
# The released tiles and heads, with a quarter of the decoder's width and a ninth of its depth.
SCALE: Sizes = {"MiniMaxH3VideoVAE": _ENCODER, "ViT3DDecoder": {"num_layers": 4, "heads": 8}}
RELEASED: Sizes = {}


def write_vae(path: Path, sizes: Sizes = TINY) -> None:
    from comfy.ldm.minimax import vae

    from ..comfyui.families.ltx.tiny import randomise
    from .ltx_files import save, weights_of

    with _sized(sizes):
        model = vae.MiniMaxH3VideoVAE()
    statistics = {name: buffer.clone() for name, buffer in model.state_dict().items() if name.startswith("latents_")}
    weights = weights_of(randomise(model), "")
    weights |= {name: weight + 1 for name, weight in weights.items() if name.endswith(("scale1", "scale2"))}
    save(path, weights | statistics, {}, sizes=json.dumps(sizes))


def fit(*parallel_configs: ParallelConfig) -> None:
    """Before such a file is loaded: in this process, and in the present workers of `parallel_configs`."""
    _fit_here()
    for parallel_config in parallel_configs:
        ModelHandle(parallel_config, "benchmarks.h3_vae_files:Fit", None, 0).call(
            "fit", {"comfyui": installation.describe()}
        )


class Fit(ModelRunner):
    def fit(self, ctx: WorkerContext, comfyui: installation.Description) -> None:
        installation.enter(ctx, comfyui)
        _fit_here()


@functools.cache
def _fit_here() -> None:
    import comfy.sd

    build = comfy.sd.VAE.__init__

    @functools.wraps(build)
    def build_to_fit(vae: object, *args: object, **kwargs: Any) -> None:
        with _sized(json.loads((kwargs.get("metadata") or {}).get("sizes", "{}"))):
            build(vae, *args, **kwargs)

    comfy.sd.VAE.__init__ = build_to_fit


@contextmanager
def _sized(sizes: Sizes) -> Iterator[None]:
    from comfy.ldm.minimax import vae

    whole, decoder = (
        functools.partial(getattr(vae, name), **sizes.get(name, {})) for name in ("MiniMaxH3VideoVAE", "ViT3DDecoder")
    )
    with replaced(vae, "MiniMaxH3VideoVAE", whole), replaced(vae, "ViT3DDecoder", decoder):
        yield
