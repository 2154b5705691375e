"""What is split in LTX. Only video tokens are: audio and text stay whole.

Samples are cut once timesteps are prepared and guide tokens dropped, because those steps look across samples.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from comfy.ldm.lightricks.av_model import CompressedTimestep
from comfy.ldm.lightricks.model import GuideAttentionMask, LTXVModel
from comfy.ldm.modules import attention as comfy_attention
from torch import Tensor

from ....parallel.attention.patterns import Band, Bands
from ....parallel.group import take
from ....parallel.hooks import replaced
from ....parallel.packet import map_leaves
from ...family import Arguments, Output, Part, SplitPlan, Wrapper, streams
from ...shared.installation import interface_changed
from ...shared.patch_sites import PatchFailed
from ...step import Forward, Step

# Embed one timestep per token, of which nearly all are equal.
_PER_TOKEN_EMBEDDERS = ("adaln_single", "av_ca_video_scale_shift_adaln_single", "av_ca_a2v_gate_adaln_single")


def plan_of(network: LTXVModel) -> SplitPlan:
    own = Step.own
    timesteps = ("timestep", "v_timestep", "v_cross_scale_shift_timestep", "v_cross_gate_timestep")
    followers = dict.fromkeys(timesteps, _own_timesteps) | dict.fromkeys(("pe", "v_pe", "v_cross_pe"), own)
    block = Part("x", followers, is_block=True, works_in_place=True, accepts=_has_usual_masks)
    layers = {
        "ff": Part(),
        "attn1": Part("x", {"pe": own}, _self_attention, accepts=_is_self_attention),
        "attn2": Part(accepts=partial(_is_given, {"x", "context"})),
        "audio_to_video_attn": Part("x", {"pe": own}, accepts=partial(_is_given, {"x", "context", "pe", "k_pe"})),
        "video_to_audio_attn": Part(
            "context",
            {"k_pe": own},
            Step.replicated_attention,
            outputs=(),
            accepts=lambda step, call: (
                call.get("mask") is None and _is_given({"x", "context", "pe", "k_pe"}, step, call)
            ),
        ),
    }
    blocks = network.transformer_blocks
    parts = {getattr(each, name): part for each in blocks for name, part in layers.items() if hasattr(each, name)}
    wrappers: list[tuple[Any, str, Wrapper]] = [
        (network, "_prepare_positional_embeddings", _positions),
        (network, "_process_transformer_blocks", _blocks),
        (network, "_process_output", _output),
        (network.proj_out, "forward", lambda step, project, x: step.gather(project(x))),
        *(
            (getattr(network, name), "forward", _once_per_value)
            for name in _PER_TOKEN_EMBEDDERS
            if hasattr(network, name)
        ),
    ]
    return SplitPlan(parts | dict.fromkeys(blocks, block), wrappers)


def _positions(step: Step, prepare: Callable[..., Any], coordinates: Output, *args: object, **kwargs: object) -> object:
    """Rotary tables for this rank's tokens alone, unless a relay or unknown code needs the others' too."""
    video, *audio = streams(step.own_samples(coordinates))
    step.count(video.shape[2])
    if not (step.mesh.layout.relay or step.whole_blocks):
        video = take(video, 2, step.attention.own)
    tables = prepare([video, *audio] if audio else video, *args, **kwargs)
    step.notes["positions"] = tables[0][0] if audio else tables
    return tables


def _blocks(step: Step, run: Callable[..., object], *args: object, **kwargs: Any) -> object:
    """`args` are the tokens, the text, its mask, the timesteps and the rotary tables."""
    mask = step.notes["guide mask"] = kwargs.get("self_attention_mask")
    if mask is not None:
        step.pattern = _guide_pattern(mask, step.num_tokens)
    kwargs["prompt_timestep"] = step.own_samples(kwargs.get("prompt_timestep"))
    return run(*_own_samples(step, args[:4]), *args[4:], **kwargs)


def _output(
    step: Step, run: Callable[..., object], x: Output, timesteps: object, *args: object, **kwargs: Any
) -> object:
    video, *audio = streams(x)
    timestep, *audio_timestep = _own_samples(step, timesteps if audio else [timesteps])
    video, timestep = step.own(video), _own_timesteps(step, timestep)
    if "orig_patchified_shape" in kwargs:
        kwargs["orig_patchified_shape"] = [len(video), *kwargs["orig_patchified_shape"][1:]]
    return run(*(([video, *audio], [timestep, *audio_timestep]) if audio else (video, timestep)), *args, **kwargs)


def _self_attention(step: Step, forward: partial[Tensor], x: Tensor, mask: object = None, **kwargs: Any) -> Tensor:
    options = kwargs.get("transformer_options", {})
    if step.kernel_forwards and forward.args[0] in step.kernel_forwards:
        # The patch calls its kernel directly, so neither kind of STG reaches this layer without the launcher.
        kwargs["transformer_options"] = options | {"stg_skip_self_attn": False}
        with replaced(comfy_attention, "optimized_attention", step.stock_attention):
            return step.self_attention(forward, x, is_masked=mask is not None, **kwargs)
    if options.get("stg_skip_self_attn"):
        return forward(x, **kwargs)
    if mask is not None and step.is_attention_swapped:
        raise PatchFailed("it counts attention calls, of which a weakened guide makes more")
    if step.mesh.layout.relay:
        step.relay = step.attention.start_relay(x, partial(_keys_and_values, step, forward))
    return step.self_attention(forward, x, is_masked=mask is not None, **kwargs)


def _keys_and_values(step: Step, forward: Forward, inputs: Tensor, tokens: range) -> tuple[Tensor, Tensor]:
    """The layer's own K and V for other ranks' tokens, by letting one query attend to them."""
    seen: list[Tensor] = []

    def look(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        seen.extend((k, v))
        return q

    table, is_split = step.notes["positions"]
    tables = {"pe": (take(table, 1, tokens[:1]), is_split), "k_pe": (take(table, 1, tokens), is_split)}
    step.attending(look, forward, (inputs[:, :1],), {"context": inputs, **tables})
    return seen[0], seen[1]


def _has_usual_masks(step: Step, call: Arguments) -> bool:
    return _is_guide_mask(step, call.get("self_attention_mask")) and _is_one_row(call.get("attention_mask"))


def _is_self_attention(step: Step, call: Arguments) -> bool:
    return call.get("context") is None and call.get("k_pe") is None and _is_guide_mask(step, call.get("mask"))


def _is_given(names: set[str], _step: Step, call: Arguments) -> bool:
    given = {name for name, value in call.items() if value is not None}
    return given - {"mask", "transformer_options"} == names and _is_one_row(call.get("mask"))


def _is_guide_mask(step: Step, mask: object) -> bool:
    return mask is None or mask is step.notes.get("guide mask")


def _is_one_row(mask: object) -> bool:
    """Whether a mask on the text is the same for every video token."""
    return mask is None or (isinstance(mask, Tensor) and mask.ndim > 1 and mask.shape[-2] == 1)


def _own_samples(step: Step, value: Any) -> Any:
    def cut(leaf: object) -> object:
        if isinstance(leaf, CompressedTimestep):
            return CompressedTimestep(step.own_samples(leaf.data), leaf.patches_per_frame, per_frame=True)
        return step.own_samples(leaf)

    return map_leaves(value, cut) if step.mesh.batch.size > 1 else value


def _own_timesteps(step: Step, timesteps: Tensor | CompressedTimestep) -> object:
    if not isinstance(timesteps, CompressedTimestep):
        return step.own(timesteps)
    if timesteps.patches_per_frame == 1:
        return CompressedTimestep(step.own(timesteps.data), None)
    return _OwnFrames(timesteps.data, timesteps.patches_per_frame, step.attention.own)


class _OwnFrames(CompressedTimestep):
    """Per-frame timesteps for a run of tokens that may start and end inside a frame."""

    def __init__(self, per_frame: Tensor, frame_size: int, tokens: range) -> None:
        first, last = tokens.start // frame_size, (tokens.stop - 1) // frame_size
        super().__init__(per_frame[:, first : last + 1], frame_size, per_frame=True)
        self._tokens = slice(tokens.start - first * frame_size, tokens.stop - first * frame_size)

    def expand(self) -> Tensor:
        return super().expand()[:, self._tokens]

    def expand_for_computation(self, *args: object, **kwargs: object) -> tuple[Tensor, ...]:
        return tuple(value[:, self._tokens] for value in super().expand_for_computation(*args, **kwargs))


def _once_per_value(
    step: Step, embed: Callable[..., Any], timesteps: Tensor, *args: object, **kwargs: object
) -> object:
    examples, places = step.notes["distinct timesteps"] or (None, None)
    if places is None or len(places) != len(timesteps):
        return embed(timesteps, *args, **kwargs)
    return tuple(rows[places] for rows in embed(timesteps[examples], *args, **kwargs))


def _guide_pattern(mask: object, num_tokens: int) -> Bands:
    if not isinstance(mask, GuideAttentionMask):
        raise interface_changed(f"video self-attention has a mask of the type {type(mask).__name__}")
    tokens, start, stop = range(num_tokens), mask.guide_start, mask.guide_start + mask.tracked_count
    noisy, guides = Band(tokens[:start], tokens, mask.noisy_mask), Band(tokens[start:stop], tokens, mask.tracked_mask)
    return Bands([noisy, guides, Band(tokens[stop:], tokens)])
