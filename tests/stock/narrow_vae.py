"""ComfyUI builds Wan 2.2's VAE with 700M weights, whatever the file holds. This makes it narrow, in one process."""

import functools

from splitreel.comfyui.shared import installation
from splitreel.workers.worker.context import ModelRunner


@functools.cache
def narrow():
    from comfy.ldm.wan.vae2_2 import WanVAE

    build = WanVAE.__init__
    WanVAE.__init__ = lambda self, **sizes: build(self, **sizes | {"dim": 8, "dec_dim": 8})


class NarrowVae(ModelRunner):
    def install(self, ctx, comfyui):
        installation.enter(ctx, comfyui)
        narrow()
