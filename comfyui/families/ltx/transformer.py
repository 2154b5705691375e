"""ComfyUI's LTX-Video and LTX-2: their blocks, and what a call costs."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from comfy.ldm.lightricks.av_model import LTXAVModel
from comfy.ldm.lightricks.model import LTXVModel
from torch import nn

from ....models.costs import Activations, ltx_workload
from ....parallel.estimate import Workload
from ....parallel.layout import Layout
from ...family import Arguments, Family, Output, SplitPlan, streams
from ...step import Step
from . import tiny
from .split import plan_of

_VIDEO = Activations(14.1, 14.0, 24.0, 17.5, whole=1.3, relay_whole=2, own_per_timestep=6, whole_per_timestep=7)
_AUDIO_VIDEO = Activations(14.1, 11.3, 23.5, 16.6, whole=1.3, relay_whole=3, whole_per_timestep=15)


class Ltx(Family):
    @staticmethod
    def serves(network: object) -> bool:
        return type(network) in (LTXVModel, LTXAVModel)

    def __init__(self, network: LTXVModel) -> None:
        super().__init__(network)
        self._with_audio = isinstance(network, LTXAVModel)
        self.blocks = list(network.transformer_blocks)
        self.widest_layer = network.transformer_blocks[0].ff.net[-1]
        layers = [getattr(block, name, None) for block in self.blocks for name in ("attn2", "audio_attn2")]
        self.text_layers = [(layer.to_k, layer.to_v) for layer in layers if layer]
        self.is_text_constant = not network.cross_attention_adaln  # since LTX-2.3, each step modulates it anew
        if self._with_audio:  # the text connectors: 4 GB at full size
            connectors = [network.video_embeddings_connector, network.audio_embeddings_connector]
            self.on_demand = [module for each in connectors for module in (each, *each.transformer_1d_blocks)]
            projections = (network.caption_projection, network.audio_caption_projection)
            if network.caption_proj_before_connector:
                self.on_demand += [each for each in projections if isinstance(each, nn.Module)]

    def plan(self) -> SplitPlan:
        return plan_of(self.network)

    def for_sending(self, arguments: Arguments) -> Arguments:
        mask, timesteps = arguments["attention_mask"], arguments["timestep"]
        if mask is not None and not mask.is_floating_point() and mask.all():
            arguments = arguments | {"attention_mask": None}  # it would rule out fast kernels
        if timesteps.ndim == 1:
            return arguments
        # Found here, as a worker would have to wait for its device: a token for each value, and each token's value.
        cells = _kept_cells(arguments)
        kept = timesteps[:, cells] if isinstance(cells, list) else timesteps
        values, places = torch.unique(kept.flatten().cpu(), return_inverse=True)
        examples = places.new_empty(len(values)).scatter_(0, places, torch.arange(len(places)))
        return arguments | {"distinct_timesteps": (examples, places)}

    def forward(self, arguments: Arguments, step: Step | None = None) -> Output:
        arguments = dict(arguments)
        distinct = arguments.pop("distinct_timesteps", None)
        if step:
            step.notes["distinct timesteps"] = distinct
        return self.network._forward(**arguments)

    def workload(self, arguments: Arguments) -> Workload:
        video, *audio = streams(arguments["x"])
        return ltx_workload(
            len(video),
            len(_kept_cells(arguments)),
            heads=self.network.num_attention_heads,
            head_dim=self.network.attention_head_dim,
            blocks=len(self.blocks),
            text_tokens=arguments["context"].shape[1],
            audio_width=self.network.audio_inner_dim if self._with_audio else 0,
            audio_tokens=audio[0].shape[2] if audio else 0,
            element_size=video.element_size(),
        )

    def activation_bytes(self, arguments: Arguments, layout: Layout) -> int:
        work, mask = self.workload(arguments), arguments.get("denoise_mask")
        counts, per_token = _AUDIO_VIDEO if self._with_audio else _VIDEO, mask is not None
        if self._with_audio and mask is not None:
            counts = replace(counts, before_blocks=8.1)
            # LTX-2 keeps one timestep per frame, unless the mask varies inside a frame.
            per_token = bool((mask[0, 0] != mask[0, 0, :, :1, :1]).any())
        if self._with_audio and getattr(self.widest_layer, "quant_format", None) == "int8_tensorwise":
            counts = replace(counts, unsplit=12.6)  # the activation function is fused into the product
        total = counts.peak_bytes(work, layout, arguments["context"].shape[1], per_token)
        # A weakened guide has a mask with a row for each of its tokens, of which a ring copies a part.
        guides = arguments.get("guide_attention_entries") or ()
        if any(guide["strength"] != 1 or guide.get("pixel_mask") is not None for guide in guides):
            total += 2 * arguments["keyframe_idxs"].shape[2] * work.tokens * work.element_size
        return total

    def tiny(self, num_ranks: int) -> tuple[nn.Module, Arguments]:
        network = tiny.transformer("2.5" if self._with_audio else "video", num_layers=1)
        return network, tiny.guided_call(network, width=max(3, num_ranks))

    def small_call(self, arguments: Arguments, num_ranks: int) -> Arguments:
        video, *audio = streams(arguments["x"])
        size = (*video.shape[:2], 3, 3, max(3, num_ranks))
        noise = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(video)
        by_token = ("denoise_mask", "keyframe_idxs", "guide_attention_entries", "distinct_timesteps")
        return {name: value for name, value in arguments.items() if name not in by_token} | {
            "x": [noise, *audio] if self._with_audio else noise,
            "timestep": arguments["timestep"].reshape(len(video), -1).amax(1),
        }


def _kept_cells(arguments: Arguments) -> range | list[int]:
    """The latent cells that become tokens. A guide at reduced resolution marks the others with a negative mask."""
    guides = arguments.get("keyframe_idxs")
    if guides is None or guides.shape[2] == 0:
        return range(math.prod(streams(arguments["x"])[0].shape[2:]))
    return (arguments["denoise_mask"][0].amin(0).flatten() >= 0).nonzero().flatten().tolist()
