"""ComfyUI's Wan 2.1 and 2.2, and the variants that keep their self-attention."""

from __future__ import annotations

import math
from functools import partial

import comfy.ops
import torch
from comfy.ldm.wan import model as wan
from torch import Tensor, nn

from ....models.costs import Activations
from ....parallel.estimate import Workload
from ....parallel.layout import Layout
from ...family import Arguments, Cut, Family, Part, SplitPlan, randomise
from ...step import Forward, Step

# These work on each token alone between their blocks. Any other class is a variant, and gets all tokens there.
_BY_TOKEN = ("WanModel", "VaceWanModel", "CameraWanModel", "SCAILWanModel", "SCAIL2WanModel")
_COUNTS = Activations(9.6, 9.1, 23.2, 23.2, whole=1.1, before_blocks=3.2, own_per_timestep=14)
_PASSES, _LAUNCHES = 40, 45  # of a block: the vectors that norms and modulation move per token, and the launches


class Wan(Family):
    replaceable = ("forward_orig", "rope_embedder")  # as step caches and RIFLEx do
    is_text_constant = True

    @staticmethod
    def serves(network: object) -> bool:
        if not (isinstance(network, wan.WanModel) and type(network).__module__.startswith("comfy.")):
            return False
        return type(network.blocks[0].self_attn) is wan.WanSelfAttention

    def __init__(self, network: wan.WanModel) -> None:
        super().__init__(network)
        self.blocks = list(network.blocks)
        self.widest_layer = network.blocks[0].ffn[-1]
        self.is_variant = type(network).__name__ not in _BY_TOKEN
        self._vace = {after: network.vace_blocks[i] for after, i in getattr(network, "vace_layers_mapping", {}).items()}
        if not self.is_variant:  # a variant may mix other inputs into the text
            layers = [block.cross_attn for block in (*network.blocks, *self._vace.values())]
            self.text_layers = [[each] for each in network.text_embedding[::2]] + [[each.k, each.v] for each in layers]

    def plan(self) -> SplitPlan:
        followers: dict[str, Cut] = {"e": partial(_own_timesteps, 4), "freqs": Step.own}
        parts = {
            wan.WanAttentionBlock: Part("x", followers, is_block=True, accepts=_has_all_positions),
            wan.VaceWanAttentionBlock: Part("c", followers | {"x": Step.own}, outputs=(0, 1), is_block=True),
            wan.WanSelfAttention: Part("x", {"freqs": Step.own}, Step.self_attention, accepts=_has_all_positions),
            wan.WanT2VCrossAttention: Part(),
            wan.WanI2VCrossAttention: Part(),
            wan.WanFeedForward: Part(),
        }
        modules = [each for block in self.all_blocks for each in (block, *block.children()) if type(each) in parts]
        return SplitPlan({each: parts[type(each)] for each in modules}, [(self.network.head, "forward", _head)])

    @property
    def all_blocks(self) -> list[nn.Module]:
        return [each for index, block in enumerate(self.blocks) for each in (block, self._vace.get(index)) if each]

    def workload(self, arguments: Arguments) -> Workload:
        network, x, controls = self.network, arguments["x"], _controls(arguments)
        text = sum(arguments[name].shape[1] for name in ("context", "clip_fea") if arguments.get(name) is not None)
        return Workload(
            len(x),
            self._num_tokens(arguments),
            network.num_heads,
            network.dim // network.num_heads,
            len(self.blocks) + controls * len(self._vace),
            network.dim * (12 * network.dim + 4 * network.ffn_dim + 4 * text),
            x.element_size(),
            replicated_flops=4 * text * network.dim**2,
            token_passes=_PASSES,
            launches=_LAUNCHES,
            can_split_batch=not self.is_variant,
            calls_each_block_once=controls <= 1 and not self.is_variant,
            gathers=len(self.blocks) if self.is_variant else 0,
        )

    def _num_tokens(self, arguments: Arguments) -> int:
        """Of the video, and of the latents that the network puts beside it."""
        names = ["x", "time_dim_concat", "reference_latent", "context_latents"]
        names += ["pose_latents"] * hasattr(self.network, "patch_embedding_pose")
        values = [arguments[name] for name in names if arguments.get(name) is not None]
        shapes = [each.shape for value in values for each in (value if isinstance(value, list) else [value])]
        return sum(math.prod(shape[2:-2]) * math.ceil(shape[-2] / 2) * math.ceil(shape[-1] / 2) for shape in shapes)

    def activation_bytes(self, arguments: Arguments, layout: Layout) -> int:
        work, controls = self.workload(arguments), _controls(arguments)
        by_frame = arguments["timestep"].numel() > work.batch or self.is_variant
        whole, own = (controls, 2.3 + controls) if controls else (6 * self.is_variant, 0)
        vectors = whole * work.batch * work.tokens + own * work.own_tokens(layout)
        beside = vectors * self.network.dim * work.element_size
        return beside + _COUNTS.peak_bytes(work, layout, arguments["context"].shape[1], by_frame and layout.workers > 1)

    def tiny(self, num_ranks: int) -> tuple[nn.Module, Arguments]:
        sizes: Arguments = {"dim": 48, "ffn_dim": 64, "num_heads": 3, "num_layers": 2, "in_dim": 16, "text_dim": 8}
        sizes |= {"vace_layers": 2, "vace_in_dim": 8} if self._vace else {}
        sizes |= {"model_type": self.network.model_type} if type(self.network) is wan.WanModel else {}
        network = randomise(type(self.network)(**sizes, dtype=torch.float32, operations=comfy.ops.disable_weight_init))
        noise, size = _small_noise(num_ranks)
        call: Arguments = {"x": noise(2, 16, *size), "timestep": torch.tensor([900, 600.0]), "context": noise(2, 7, 8)}
        if self._vace:
            call |= {"vace_context": noise(2, 1, 8, *size), "vace_strength": [0.7]}
        elif type(network) is wan.WanModel:
            call["timestep"] = call["timestep"][:, None] * torch.tensor([0, 0.5, 1])
        return network, call | {"transformer_options": {}}

    def small_call(self, arguments: Arguments, num_ranks: int) -> Arguments:
        x, (noise, size) = arguments["x"], _small_noise(num_ranks)
        call = {name: arguments.get(name) for name in ("context", "clip_fea", "transformer_options")}
        call |= {"x": noise(*x.shape[:2], *size).to(x), "timestep": arguments["timestep"].reshape(len(x), -1).amax(1)}
        if self._vace:
            control = noise(len(x), 1, self.network.vace_in_dim, *size).to(x)
            call |= {"vace_context": control, "vace_strength": [1.0]}
        return call


def _has_all_positions(_step: Step, call: Arguments) -> bool:
    return call["x"].shape[1] == call["freqs"].shape[1]


def _head(step: Step, forward: Forward, x: Tensor, e: Tensor) -> Tensor:
    return step.gather(forward(step.own(x), _own_timesteps(3, step, e)))


def _own_timesteps(ndim_by_frame: int, step: Step, e: Tensor) -> Tensor:
    """The model spreads a timestep for each frame over all tokens, which a part of them cannot do for itself."""
    if e.ndim < ndim_by_frame or e.shape[1] == 1:
        return e
    frames = torch.arange(e.shape[1], device=e.device)[None]
    return e[:, step.own(wan.repeat_e(frames, e.new_empty(0, step.num_tokens)))[0]]


def _small_noise(num_ranks: int) -> tuple[partial[torch.Tensor], tuple[int, int, int]]:
    """A source of noise, and a latent's size with some tokens for every rank."""
    return partial(torch.randn, generator=torch.Generator().manual_seed(0)), (3, 6, 2 * max(3, num_ranks))


def _controls(arguments: Arguments) -> int:
    """How many times each of VACE's blocks runs."""
    return arguments["vace_context"].shape[1] if "vace_context" in arguments else 0
