"""What is split in ComfyUI's LTX models, applied from outside to one instance for one call.

Video tokens are split once timesteps are prepared and guide tokens dropped, because those steps look across tokens
and samples. Audio and text stay whole. Nothing is gathered: each rank returns its own part to the caller.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from comfy.ldm.lightricks.av_model import CompressedTimestep
from comfy.ldm.lightricks.model import GuideAttentionMask
from comfy.ldm.modules import attention as comfy_attention

from ....parallel.attention.patterns import Band, Bands, Pattern, full
from ....parallel.attention.split import SplitAttention
from ....parallel.group import take
from ....parallel.hooks import replaced
from ....parallel.packet import map_leaves
from ...shared.installation import interface_changed
from ...worker.patches import Patches, PatchFailed
from ...worker.splitting import attending, wrapped

# Embed one timestep per token, of which nearly all are equal.
_PER_TOKEN_EMBEDDERS = ("adaln_single", "av_ca_video_scale_shift_adaln_single", "av_ca_a2v_gate_adaln_single")


class Split:
    def __init__(
        self, model: Any, attention: SplitAttention, batch_size: int, *, patches: Patches | None = None
    ) -> None:
        self._model, self._attention, self._batch_size, self._patches = model, attention, batch_size, patches
        self._stock_blocks = list(model.transformer_blocks)
        self._with_audio = hasattr(model, "audio_patchify_proj")
        self._samples, self._own = attention.mesh.samples(batch_size), attention.own
        self._num_tokens = attention.runs[-1].stop
        self._pattern: Pattern = full
        self._whole_pe: Any = None
        self._stock_attention = comfy_attention.optimized_attention
        self.is_whole = False  # the layers are being given all tokens

    @contextmanager
    def applied(self, options: dict[str, Any]) -> Iterator[None]:
        """Around a forward pass with these transformer `options`."""
        with self._wrapping_layers(), ExitStack() as stack:
            if self._patches:
                stack.enter_context(self._patches.applied(options))
                for block in self._stock_blocks if self._patches.mask_options else ():
                    stack.enter_context(wrapped(block.attn2, "forward", self._own_mask_rows))
            yield

    @contextmanager
    def _wrapping_layers(self) -> Iterator[None]:
        model = self._model
        wraps: list[tuple[Any, str, Callable[..., Any]]] = [
            (model, "_prepare_positional_embeddings", self._positions),
            (model, "_process_transformer_blocks", self._blocks),
            (model, "_process_output", self._output),
            (model.proj_out, "forward", self._spread),
        ]
        wraps += [(getattr(model, n), "forward", _once_per_value) for n in _PER_TOKEN_EMBEDDERS if hasattr(model, n)]
        for block in self._stock_blocks:
            wraps.append((block.attn1, "forward", partial(self._self_attention, block.attn1)))
            if self._with_audio:
                wraps.append((block.video_to_audio_attn, "forward", self._audio_on_video))
        with ExitStack() as stack:
            for wrap in wraps:
                stack.enter_context(wrapped(*wrap))
            yield

    def _positions(self, prepare: Callable[..., Any], coordinates: Any, *args: Any, **kwargs: Any) -> Any:
        """Rotary tables for this rank's tokens alone; a relay needs the visitors' too."""
        video, *audio = self._of_samples(coordinates if self._with_audio else [coordinates])
        if video.shape[2] != self._num_tokens:
            raise interface_changed(f"the model made {video.shape[2]} video tokens where {self._num_tokens} were due")
        relay = self._attention.mesh.layout.relay
        video = video if relay else take(video, 2, self._own)
        pe = prepare([video, *audio] if self._with_audio else video, *args, **kwargs)
        if not relay:
            return pe
        self._whole_pe = pe[0][0] if self._with_audio else pe
        return [tokens_of(pe[0], self._own), pe[1]] if self._with_audio else tokens_of(pe, self._own)

    def _blocks(
        self, run: Callable[..., Any], x: Any, context: Any, mask: Any, timestep: Any, pe: Any, **kwargs: Any
    ) -> Any:
        self._take_guide_mask(kwargs.pop("self_attention_mask", None))
        kwargs["prompt_timestep"] = self._of_samples(kwargs.get("prompt_timestep"))
        if self._with_audio:
            x = [self._of_video(x[0]).contiguous(), self._of_samples(x[1])]
            timestep = self._of_samples(timestep)  # the video's entries are the compressed ones
        else:
            x, timestep = self._of_video(x).contiguous(), self._of_video(timestep)
        return run(x, self._of_samples(context), self._of_samples(mask), timestep, pe, **kwargs)

    def _output(self, run: Callable[..., Any], x: Any, embedded: Any, *args: Any, **kwargs: Any) -> Any:
        return run(x, self._of_samples(embedded) if self._with_audio else self._of_video(embedded), *args, **kwargs)

    def _spread(self, project: Callable[..., Any], x: torch.Tensor) -> torch.Tensor:
        """This rank's output among zeros, so that the model's own code can put the tokens back in their places."""
        part = project(x)
        whole = part.new_zeros(self._batch_size, self._num_tokens, part.shape[-1])
        take(take(whole, 0, self._samples), 1, self._own).copy_(part)
        return whole

    def _take_guide_mask(self, mask: Any) -> Any:
        self._pattern = _guide_pattern(mask, self._num_tokens)
        return mask

    def _self_attention(self, layer: Any, forward: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        theirs, options = self._patches and self._patches.kernel_forwards.get(layer), kwargs["transformer_options"]
        if self.is_whole or (options.get("stg_skip_self_attn") and not theirs):
            return (theirs or forward)(x, *args, **kwargs)
        if self._is_attention_swapped and self._pattern is not full:
            raise PatchFailed("it counts attention calls, of which a weakened guide makes more")
        if not theirs:
            return self._across_ranks(forward, x, **kwargs)
        # The patch calls its kernel directly, so neither kind of STG reaches this layer without the launcher.
        kwargs["transformer_options"] = options | {"stg_skip_self_attn": False}
        with replaced(comfy_attention, "optimized_attention", self._stock_attention):
            return self._across_ranks(forward, x, **kwargs)

    def _across_ranks(self, forward: Any, x: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        def project(inputs: torch.Tensor, tokens: range) -> tuple[torch.Tensor, torch.Tensor]:
            """The layer's own K and V for other tokens, by letting one query attend to them."""
            seen: list[torch.Tensor] = []

            def look(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
                seen.extend((k, v))
                return q

            tables = {"pe": tokens_of(self._whole_pe, tokens[:1]), "k_pe": tokens_of(self._whole_pe, tokens)}
            self._attending(look, forward, inputs[:, :1], context=inputs, transformer_options={}, **tables)
            return seen[0], seen[1]

        relay = self._attention.start_relay(x, project)
        return self._attending(partial(self._attention, pattern=self._pattern, relay=relay), forward, x, **kwargs)

    def _audio_on_video(self, forward: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.is_whole:
            return forward(x, *args, **kwargs)
        return self._attending(self._attention.replicated, forward, x, **kwargs)

    def _attending(self, attend: Callable[..., Any], forward: Any, x: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        return attending(attend, forward, x, may_skip=self._is_attention_swapped, **kwargs)

    @property
    def _is_attention_swapped(self) -> bool:
        """Lightricks' guiders swap ComfyUI's attention function, count its calls, and answer some with the values."""
        return comfy_attention.optimized_attention is not self._stock_attention

    def _own_mask_rows(self, forward: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """For patches that mask the text by token position: they ask for all rows, and get this rank's."""

        def own_rows(make_mask: Callable[..., Any], _num_queries: int, *args: Any) -> Any:
            mask = make_mask(self._num_tokens, *args)
            return None if mask is None else take(mask, -2, self._own)

        if not self.is_whole and self._patches:
            options = kwargs["transformer_options"]
            names = [name for name in self._patches.mask_options if options.get(name)]
            kwargs["transformer_options"] = options | {name: partial(own_rows, options[name]) for name in names}
        return forward(*args, **kwargs)

    def _of_samples(self, value: Any) -> Any:
        def cut(leaf: Any) -> Any:
            if isinstance(leaf, CompressedTimestep):
                if leaf.patches_per_frame == 1:
                    return CompressedTimestep(self._of_video(leaf.data), None)
                return _OwnFrames(cut(leaf.data), leaf.patches_per_frame, self._own)
            is_batch = isinstance(leaf, torch.Tensor) and leaf.ndim and len(leaf) == self._batch_size
            return take(leaf, 0, self._samples) if is_batch else leaf

        return map_leaves(value, cut)

    def _of_video(self, tensor: torch.Tensor) -> torch.Tensor:
        """[batch, tokens or 1, channels], cut to this rank's samples and tokens."""
        tensor = self._of_samples(tensor)
        return take(tensor, 1, self._own) if tensor.shape[1] > 1 else tensor


class _OwnFrames(CompressedTimestep):
    """Per-frame timesteps for a run of tokens that may start and end inside a frame."""

    def __init__(self, per_frame: torch.Tensor, frame_size: int, tokens: range) -> None:
        first, last = tokens.start // frame_size, (tokens.stop - 1) // frame_size
        super().__init__(per_frame[:, first : last + 1], frame_size, per_frame=True)
        self._tokens = range(tokens.start - first * frame_size, tokens.stop - first * frame_size)

    def expand(self) -> torch.Tensor:
        return take(super().expand(), 1, self._tokens)

    def expand_for_computation(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        return tuple(take(value, 1, self._tokens) for value in super().expand_for_computation(*args, **kwargs))


def _once_per_value(embed: Callable[..., Any], timesteps: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if timesteps.numel() < 16:
        return embed(timesteps, *args, **kwargs)
    values, places = torch.unique(timesteps, return_inverse=True)
    return tuple(rows[places] for rows in embed(values, *args, **kwargs))


def tokens_of(tables: Any, run: range) -> Any:
    return map_leaves(tables, lambda leaf: take(leaf, 1, run) if isinstance(leaf, torch.Tensor) else leaf)


def _guide_pattern(mask: Any, num_tokens: int) -> Pattern:
    if mask is None:
        return full
    if not isinstance(mask, GuideAttentionMask):
        raise interface_changed(f"video self-attention has a mask of the type {type(mask).__name__}")
    tokens, start, stop = range(num_tokens), mask.guide_start, mask.guide_start + mask.tracked_count
    noisy, guides = Band(tokens[:start], tokens, mask.noisy_mask), Band(tokens[start:stop], tokens, mask.tracked_mask)
    return Bands([noisy, guides, Band(tokens[stop:], tokens)])
