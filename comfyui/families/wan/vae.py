"""ComfyUI's two Wan VAEs: where their decoders look sideways."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ....parallel.decode.layers import Layers

_KNOWN = {"AttentionBlock", "CausalConv3d", "Decoder3d", "DupUp3D", "RMS_norm", "Resample", "ResidualBlock"}
_KNOWN |= {"Up_ResidualBlock"}


def is_wan(model: Any) -> bool:
    return type(model).__name__ == "WanVAE" and type(model).__module__.startswith("comfy.ldm.wan.")


class WanDecoder(nn.Module):
    """All of the VAE's own `decode`, which feeds its decoder a few frames at a time."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.conv2, self.decoder, self._decode = model.conv2, model.decoder, model.decode

    def forward(self, latent: torch.Tensor) -> torch.Tensor:
        return self._decode(latent)

    def layers(self) -> Layers:
        modules: list[Any] = list(self.decoder.modules())
        strides = {each.time_conv: (2, 1, 1) for each in modules if getattr(each, "mode", "") == "upsample3d"}
        layers = Layers.of([self.decoder], (-2, -1), _KNOWN, strides)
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
