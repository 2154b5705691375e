"""The plan of Wan's two VAEs."""

from __future__ import annotations

from dataclasses import replace

import torch
from comfy.ldm.wan.vae import WanVAE
from torch import nn

from ....models.decode.driver import Tile
from ....parallel.decode.layers import Layers
from ...vae_plan import Coder, VaePlan, is_class

_KNOWN = {"AttentionBlock", "CausalConv3d", "Decoder3d", "DupUp3D", "RMS_norm", "Resample", "ResidualBlock"}
_KNOWN |= {"Up_ResidualBlock"}


def plan(model: nn.Module) -> VaePlan | None:
    return VaePlan(Decoder(model)) if is_class(model, "comfy.ldm.wan", "WanVAE") else None


class Decoder(Coder[WanVAE]):
    """All of the VAE's own `decode`, which feeds its decoder a few frames at a time."""

    modules, method = ("conv2", "decoder"), "decode"

    def layers(self) -> Layers:
        modules = list(self.model.decoder.modules())
        strides = {each.time_conv: (2, 1, 1) for each in modules if getattr(each, "mode", "") == "upsample3d"}
        layers = Layers.of([self.model.decoder], (-2, -1), _KNOWN, strides)
        mixers, upsamplers, unsplit = dict(layers.mixers), dict(layers.upsamplers), {}
        for module in modules:
            if isinstance(module, nn.Sequential):
                # A block copies a convolution's input for the next frames, so the halo must be right before that.
                activation = None
                for layer in module:
                    activation = layer if isinstance(layer, nn.SiLU) else activation
                    if activation and layer in mixers:
                        mixers[activation] = mixers.pop(layer)
            elif getattr(module, "avg_shortcut", None):
                upsamplers[module.avg_shortcut] = layers.level_of(module)
            elif type(module).__name__ == "AttentionBlock":  # over a whole frame, and a hundredth of the work
                unsplit[module] = 0
        return replace(layers, mixers=mixers, upsamplers=upsamplers, unsplit=unsplit)

    def tiles(self, volume: torch.Tensor, device: torch.device) -> list[Tile]:
        *_, length, height, width = volume.shape
        return [Tile((height, width), 4 * length - 3, sample) for sample in volume.cpu().split(1)]
