"""Sequence parallelism for one instance of diffusers' LTX-Video or LTX-2 transformer.

The model's own forward runs on this rank's video tokens, with the whole of the audio and the text. Only two of its
attentions reach across ranks: video on video, and audio on video. Their own processors still run, with projections,
norms, RoPE, gates and STG; only the call to torch's attention in the middle is redirected.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import diffusers
import torch
from diffusers.models.transformers import transformer_ltx, transformer_ltx2
from torch.overrides import TorchFunctionMode

from ...parallel.attention.patterns import Pattern
from ...parallel.attention.split import SplitAttention
from ...parallel.estimate import Workload
from ...parallel.files import FileRef
from ...parallel.group import take
from ...parallel.layout import Layout, Mesh
from ...parallel.packet import to_device
from ...parallel.weights.manager import WeightManager
from ...workers.worker.context import WorkerContext
from ..adapter import ModelAdapter
from . import inputs
from .folder import load_mapped, weights_of
from .inputs import Arguments, activation_bytes, workload
from .lora import apply_loras


class LtxAdapter(ModelAdapter[Arguments, dict[str, Any]]):
    """`source` has the transformer's folder as `part`, and the `dtype` to compute in."""

    def __init__(self, ctx: WorkerContext, source: dict[str, Any]) -> None:
        self._model = load_mapped(ctx.locate(source["part"]))
        self._split = SplitTransformer(self._model)
        self.weights = weights_of(self._model, self._model.transformer_blocks, source["dtype"])

    def workload(self, ctx: WorkerContext, inputs: Arguments) -> Workload:
        return workload(self._model.config, inputs)

    def activation_bytes(self, inputs: Arguments, layout: Layout) -> int:
        return activation_bytes(self._model.config, inputs, layout)

    def run_shard(self, ctx: WorkerContext, inputs: Arguments, mesh: Mesh) -> dict[str, Any]:
        """Shards go straight to the caller, so none crosses the link."""
        batch, tokens, _ = inputs["hidden_states"].shape
        attention = SplitAttention(mesh, tokens, ctx.kernels)
        video, *audio = self._split(to_device(inputs, ctx.device), attention)
        shard = {"samples": mesh.samples(batch), "tokens": attention.own, "video": video}
        return shard | {"audio": audio[0]} if audio and mesh.sequence.rank == 0 else shard

    def set_loras(self, ctx: WorkerContext, loras: Sequence[tuple[FileRef, float]], manager: WeightManager) -> None:
        with manager.editing():
            apply_loras(ctx, self._model, "transformer", loras)


Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_ROTATIONS = {
    None: transformer_ltx.apply_rotary_emb,
    "interleaved": transformer_ltx2.apply_interleaved_rotary_emb,
    "split": transformer_ltx2.apply_split_rotary_emb,
}


@dataclass
class _Call:
    attention: SplitAttention
    pattern: Pattern
    arguments: inputs.Arguments  # this rank's samples, with all their tokens
    rope_tokens: range
    rope_tables: dict[range, Any] = field(default_factory=dict)


class SplitTransformer:
    """Changes `model` in place; afterwards it runs only through this object."""

    _call: _Call

    def __init__(self, model: Any) -> None:
        self.model = model
        self._video_only = isinstance(model, diffusers.LTXVideoTransformer3DModel)
        for block in model.transformer_blocks:
            _wrap(block.attn1, self._video_on_video)
            if not self._video_only:
                _wrap(block.video_to_audio_attn, self._audio_on_video)
        if self._video_only:
            # Its grid cannot be passed in as coordinates without rounding differently.
            whole_grid = model.rope._prepare_video_coords
            model.rope._prepare_video_coords = lambda *a, **k: take(whole_grid(*a, **k), 1, self._call.rope_tokens)

    def __call__(self, arguments: inputs.Arguments, attention: SplitAttention) -> tuple[torch.Tensor, ...]:
        """The video output for this rank's samples and tokens, then for LTX-2 the audio output for its samples.

        The rank must hold a token, as the planner sees to: the model cannot reshape an empty sequence.
        """
        samples = attention.mesh.samples(len(arguments["hidden_states"]))
        arguments = inputs.for_samples(inputs.with_defaults(self.model, arguments), samples)
        self._call = _Call(attention, inputs.pop_pattern(arguments), arguments, attention.own)
        try:
            return self.model(**inputs.for_tokens(arguments, attention.own), return_dict=False)
        finally:
            del self._call

    def _video_on_video(self, layer: Any, forward: Callable, hidden_states: torch.Tensor, **rest: Any) -> torch.Tensor:
        if rest.get("all_perturbed"):  # STG skips the attention itself
            return forward(hidden_states, **rest)
        call = self._call
        relay = call.attention.start_relay(hidden_states, partial(self._keys_and_values, layer))
        attend = partial(call.attention, pattern=call.pattern, relay=relay)
        return _redirected(attend, forward, hidden_states, **rest)

    def _audio_on_video(self, layer: Any, forward: Callable, hidden_states: torch.Tensor, **rest: Any) -> torch.Tensor:
        return _redirected(self._call.attention.replicated, forward, hidden_states, **rest)

    def _keys_and_values(self, layer: Any, hidden: torch.Tensor, tokens: range) -> tuple[torch.Tensor, torch.Tensor]:
        """K and V of another rank's `tokens`, from its relayed input."""
        call = self._call
        if tokens not in call.rope_tables:
            call.rope_tables[tokens] = self._rope_table(tokens)
        k = _ROTATIONS[getattr(layer, "rope_type", None)](layer.norm_k(layer.to_k(hidden)), call.rope_tables[tokens])
        return k.unflatten(2, (layer.heads, -1)), layer.to_v(hidden).unflatten(2, (layer.heads, -1))

    def _rope_table(self, tokens: range) -> Any:
        theirs = inputs.for_tokens(self._call.arguments, tokens)
        if not self._video_only:
            return self.model.rope(theirs["video_coords"])
        self._call.rope_tokens = tokens
        names = ("hidden_states", "num_frames", "height", "width", "rope_interpolation_scale", "video_coords")
        return self.model.rope(**{name: theirs.get(name) for name in names})


def _wrap(layer: Any, wrapper: Callable[..., torch.Tensor]) -> None:
    layer.set_attention_backend("native")  # whatever DIFFUSERS_ATTN_BACKEND says
    layer.forward = partial(wrapper, layer, layer.forward)


class _Redirect(TorchFunctionMode):
    """Sends torch's attention to `attend`, which takes and returns [batch, tokens, heads, dim]."""

    def __init__(self, attend: Attention) -> None:
        super().__init__()
        self._attend = attend
        self.calls = 0

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        self.calls += 1
        return self._attention(*args, **kwargs or {})

    def _attention(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
        if unexpected := [name for name, option in options.items() if torch.is_tensor(option) or option]:
            raise _changed_interface(f"passes {', '.join(unexpected)} to its attention")
        return self._attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)).transpose(1, 2)


def _redirected(attend: Attention, forward: Callable, *args: Any, **kwargs: Any) -> torch.Tensor:
    with _Redirect(attend) as redirect:
        out = forward(*args, **kwargs)
    if redirect.calls != 1:  # it would have attended to this rank's tokens alone
        raise _changed_interface(f"calls torch's attention {redirect.calls} times in a layer, not once")
    return out


def _changed_interface(what: str) -> RuntimeError:
    return RuntimeError(
        f"The LTX model of diffusers {diffusers.__version__} {what}, so it cannot be split. "
        "Update Splitreel, or install diffusers 0.43."
    )
