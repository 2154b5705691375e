"""ComfyUI's LTX-Video and LTX-2: the size of a call, one rank's shard of it, and how the shards join."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, TypedDict

import torch
from comfy.ldm.lightricks.av_model import LTXAVModel
from comfy.ldm.lightricks.model import LTXVModel
from torch import nn

from ....models.costs import Activations, ltx_workload
from ....parallel.attention.chooser import Kernels
from ....parallel.attention.split import SplitAttention
from ....parallel.estimate import Workload
from ....parallel.group import take
from ....parallel.layout import Layout, Mesh
from ....parallel.packet import to_device
from ...family import Arguments, ComfyModel
from ...worker.patches import Patches, unknown_blocks
from . import tiny as ltx_tiny
from .split import Split
from .whole import PartlyWhole

_VIDEO = Activations(14.1, 14.0, 24.0, 17.5, whole=1.3, relay_whole=2, own_per_timestep=6, whole_per_timestep=7)
_AUDIO_VIDEO = Activations(14.1, 11.3, 23.5, 16.6, whole=1.3, relay_whole=3, whole_per_timestep=15)


class LtxShard(TypedDict):
    samples: range
    cells: range  # of the flattened latent
    video: torch.Tensor  # [samples, channels, cells]
    audio: torch.Tensor | None  # from the first of the ranks that share these samples


class Ltx(ComfyModel[LtxShard]):
    @staticmethod
    def serves(network: Any) -> bool:
        return type(network) in (LTXVModel, LTXAVModel)

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        self._with_audio = isinstance(network, LTXAVModel)
        self.blocks, self.widest_layer = list(network.transformer_blocks), network.transformer_blocks[0].ff.net[-1]
        if not network.cross_attention_adaln:  # since LTX-2.3, each step modulates the text anew
            layers = [getattr(block, name, None) for block in self.blocks for name in ("attn2", "audio_attn2")]
            self.text_layers = [linear for layer in layers if layer for linear in (layer.to_k, layer.to_v)]
        self.on_demand = []
        if self._with_audio:  # the text connectors: 4 GB at full size
            for connector in (network.video_embeddings_connector, network.audio_embeddings_connector):
                self.on_demand += [connector, *connector.transformer_1d_blocks]
            projections = (network.caption_projection, network.audio_caption_projection)
            if network.caption_proj_before_connector:
                self.on_demand += [each for each in projections if isinstance(each, nn.Module)]

    def for_sending(self, arguments: Arguments) -> Arguments:
        mask = arguments["attention_mask"]
        hides_nothing = mask is not None and not mask.is_floating_point() and bool(mask.all())
        return arguments | {"attention_mask": None} if hides_nothing else arguments  # it would rule out fast kernels

    def workload(self, arguments: Arguments) -> Workload:
        video, *audio = _streams(arguments["x"])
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

    def run_shard(self, arguments: Arguments, mesh: Mesh, kernels: Kernels, patches: Patches | None = None) -> LtxShard:
        video, cells = _streams(arguments["x"])[0], _kept_cells(arguments)
        attention = SplitAttention(mesh, len(cells), kernels)
        arguments = to_device(arguments, mesh.sequence.device)
        split: Any = PartlyWhole if patches and unknown_blocks(patches.sites) else Split
        with split(self.network, attention, len(video), patches=patches).applied(arguments["transformer_options"]):
            output = self.forward(arguments)
        return self.shard_of(output, arguments, mesh)

    def shard_of(self, output: Any, arguments: Arguments, mesh: Mesh) -> LtxShard:
        video, cells = _streams(arguments["x"])[0], _kept_cells(arguments)
        runs, samples = mesh.token_runs(len(cells)), mesh.samples(len(video))
        # Dropped cells go with the token before them.
        edges = [0, *(cells[run.start] for run in runs[1:]), math.prod(video.shape[2:])]
        rank, (whole, *audio) = mesh.sequence.rank, _streams(output)
        own = range(edges[rank], edges[rank + 1])
        part = take(take(whole, 0, samples).flatten(2), 2, own)
        return LtxShard(samples=samples, cells=own, video=part, audio=audio[0] if audio and rank == 0 else None)

    def merge(self, shards: list[LtxShard], arguments: Arguments) -> Any:
        like = _streams(arguments["x"])[0]
        video = torch.empty(like.shape, dtype=shards[0]["video"].dtype, device=like.device)
        for shard in shards:
            take(take(video, 0, shard["samples"]).flatten(2), 2, shard["cells"]).copy_(shard["video"])
        audio = [shard["audio"] for shard in shards if shard["audio"] is not None]
        return [video, torch.cat(audio).to(like.device)] if audio else video

    def tiny(self, num_ranks: int) -> tuple[nn.Module, Arguments]:
        network = ltx_tiny.transformer("2.5" if self._with_audio else "video", num_layers=1)
        return network, ltx_tiny.guided_call(network, width=max(3, num_ranks))

    def small_call(self, arguments: Arguments, num_ranks: int) -> Arguments:
        video, *audio = _streams(arguments["x"])
        size = (*video.shape[:2], 3, 3, max(3, num_ranks))
        noise = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(video)
        by_token = ("denoise_mask", "keyframe_idxs", "guide_attention_entries")
        return {name: value for name, value in arguments.items() if name not in by_token} | {
            "x": [noise, *audio] if self._with_audio else noise,
            "timestep": arguments["timestep"].reshape(len(video), -1).amax(1),
        }

    def error(self, shard: LtxShard, output: Any) -> float:
        video, *audio = _streams(output)
        differences = [shard["video"] - take(video.flatten(2), 2, shard["cells"])]
        if shard["audio"] is not None:
            differences.append(shard["audio"] - audio[0])
        return max(difference.abs().nan_to_num(1.0).max().item() for difference in differences)


def _streams(x: Any) -> list[torch.Tensor]:
    """The video latent, and the audio latent if there is one."""
    return list(x) if isinstance(x, (list, tuple)) else [x]


def _kept_cells(arguments: Arguments) -> range | list[int]:
    """The latent cells that become tokens. A guide at reduced resolution marks the others with a negative mask."""
    guides = arguments.get("keyframe_idxs")
    if guides is None or guides.shape[2] == 0:
        return range(math.prod(_streams(arguments["x"])[0].shape[2:]))
    return (arguments["denoise_mask"][0].amin(0).flatten() >= 0).nonzero().flatten().tolist()
