"""ComfyUI's MiniMax H3. Text, keyframes, references, audio and video are one packed sequence, whose rows are split."""

from __future__ import annotations

import math
from contextlib import nullcontext
from functools import partial

import comfy.ops
import torch
from comfy.ldm.minimax import model as h3
from torch import Tensor, nn

from ....models.costs import Activations
from ....parallel.estimate import Workload
from ....parallel.layout import Layout
from ...family import Arguments, Cut, Family, Output, Part, SplitPlan, randomise
from ...step import Step
from . import split
from .modulation import Modulation

_COUNTS = Activations(9.1, 10.6, 24.0, 24.0, whole=1.55, before_blocks=2.5)
_PASSES, _LAUNCHES = 28, 45  # of a block: the vectors that norms and modulation move per token, and the launches
_MASKS = ("denoise_mask", "audio_denoise_mask")
_PLAIN_TIMESTEPS = 4  # of video and audio, generated and given. A mask adds one for each of its values.


class H3(Family):
    @staticmethod
    def serves(network: object) -> bool:
        return type(network) is h3.MiniMaxH3Model

    def __init__(self, network: h3.MiniMaxH3Model) -> None:
        super().__init__(network)
        self.blocks = list(network.blocks)
        self.widest_layer = network.blocks[0].mlp.fc2
        self.on_demand = [network.condition_proj, network.token_refiner, *network.token_refiner.blocks]
        self._modulation = None if network.use_adaln_curves else Modulation(network)
        if self._modulation:
            self.on_demand += [block.adaln_proj.linear for block in network.blocks]

    def plan(self) -> SplitPlan:
        rope: dict[str, Cut] = {"rope_freqs": split.own_rope}
        followers = rope | {"mod_segments": split.own_segments}
        parts = {
            h3.DiTBlock: Part("x", followers, is_block=True, works_in_place=True, accepts=split.is_stock_call),
            h3.Attention: Part("x", rope, split.attention, accepts=split.is_stock_call),
            h3.MLP: Part(),
        }
        modules = [each for block in self.blocks for each in (block, *block.children()) if type(each) in parts]
        wrappers = [(self.network.final_layer, "forward", split.final_layer)]
        return SplitPlan({each: parts[type(each)] for each in modules}, wrappers, token_axis=0)

    def for_sending(self, arguments: Arguments) -> Arguments:
        payload = dict(arguments.get("minimax_payload") or {})
        if type(payload.get("layout")) is h3.PackedLayout:
            payload["layout"] = dict(vars(payload["layout"]))
        levels = sum(len(arguments[name].unique()) for name in _MASKS if arguments.get(name) is not None)
        return arguments | {"minimax_payload": payload, "mask_levels": levels}

    def forward(self, arguments: Arguments, step: Step | None = None) -> Output:
        payload = arguments["minimax_payload"] | {"layout": _packed_layout(arguments)}
        arguments = {name: value for name, value in arguments.items() if name != "mask_levels"}
        modulation = None if self.has_unknown_code else self._modulation
        with modulation.applied(arguments, step) if modulation else nullcontext():
            return self.network._forward(**arguments | {"minimax_payload": payload})

    def drop_caches(self) -> None:
        if self._modulation:
            self._modulation.clear()

    def workload(self, arguments: Arguments) -> Workload:
        attention, hidden = self.network.blocks[0].attn, self.network.hidden_size
        return Workload(
            1,
            _packed_layout(arguments).seq_len,
            attention.heads,
            attention.head_dim,
            len(self.blocks),
            hidden * (8 * attention.heads * attention.head_dim + 6 * self.widest_layer.in_features),
            arguments["context"].element_size(),
            token_passes=_PASSES,
            launches=_LAUNCHES,
        )

    def activation_bytes(self, arguments: Arguments, layout: Layout) -> int:
        work, levels = self.workload(arguments), arguments["mask_levels"]
        needed = _COUNTS.peak_bytes(work, layout, 0, False)
        table, making = self._modulation.device_bytes(_PLAIN_TIMESTEPS + levels, work) if self._modulation else (0, 0)
        return table + max(needed, making)

    def tiny(self, num_ranks: int) -> tuple[nn.Module, Arguments]:
        sizes: Arguments = {"hidden_size": 48, "num_layers": 2, "num_attention_heads": 3, "ffn_hidden_size": 64}
        sizes |= {"token_refiner_num_layers": 1, "text_dim": 8, "time_embed_hidden_size": 16, "time_embed_dim": 16}
        sizes |= {} if self._modulation else {"adaln_curve_grid": 9}
        network = randomise(h3.MiniMaxH3Model(**sizes, dtype=torch.float32, operations=comfy.ops.disable_weight_init))
        noise, size = _small_noise(num_ranks)
        keyframe = noise(1, 24, 1, *size[1:])
        payload = {"keyframes": [{"resolved_frame_index": 0, "latent": keyframe}], "cond_video_latents": [keyframe]}
        call = {"x": [noise(1, 24, *size), noise(1, 32, 2, 3)], "timestep": torch.tensor([600.0])}
        mask = torch.tensor([0, 0.5, 1]).view(1, 1, 3, 1, 1).repeat(1, 1, 1, *size[1:])
        call |= {"context": noise(1, 5, 48), "minimax_payload": payload, "denoise_mask": mask}
        return network, call | {"transformer_options": {}}

    def small_call(self, arguments: Arguments, num_ranks: int) -> Arguments:
        (video, audio), (noise, size) = arguments["x"], _small_noise(num_ranks)
        call = {name: arguments[name] for name in ("timestep", "transformer_options")}
        call["x"] = [noise(*video.shape[:2], *size).to(video), noise(*audio.shape[:3], 3).to(audio)]
        return self.for_sending(call | {"context": arguments["context"][:, :8]})


def _packed_layout(arguments: Arguments) -> h3.PackedLayout:
    """The one that was sent, unless a wrapper has changed the call's size since it was made."""
    (video, audio), payload = arguments["x"], arguments["minimax_payload"]
    height, width = (2 * math.ceil(side / 2) for side in video.shape[3:])
    signature = arguments["context"].shape[1], video.shape[2], height, width, audio.shape[-1]
    if not payload.get("layout") or payload["layout"]["signature"] != signature:
        return h3.PackedLayout(*signature, keyframes=payload.get("keyframes"), refs=payload.get("refs"))
    layout = object.__new__(h3.PackedLayout)
    vars(layout).update(payload["layout"])
    return layout


def _small_noise(num_ranks: int) -> tuple[partial[Tensor], tuple[int, int, int]]:
    """A source of noise, and a latent's size with some tokens for every rank."""
    return partial(torch.randn, generator=torch.Generator().manual_seed(0)), (3, 6, 2 * max(3, num_ranks))
