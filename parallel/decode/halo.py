"""One volume decoded by all workers together, with no seams.

Each rank runs the unchanged decoder on the box that it holds: its own share and a halo. A window leaves wrong
values in the halo, because it cannot see past it. So just before each window, the halo is overwritten in place
with the neighbours' values. The share itself never sees a wrong value, and equals that part of the untiled result.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import memory
from ..group import Group
from .layers import Layers
from .shares import Box, Shares

# What a rank may say in a roll call. One that is about to exchange gives the number of frames times channels.
_DONE, _IDLE, _OUT_OF_MEMORY = -1, -2, -3


class DoesNotFit(RuntimeError):
    """A worker ran out of memory in a decode. The pool and its weights are unharmed."""


class HaloExchange:
    """Every rank of the group must make the same calls, also those that `shares` leaves out."""

    def __init__(self, group: Group, check_cancelled: Callable[[], None], layers: Layers, shares: Shares) -> None:
        self._group, self._check_cancelled = group, check_cancelled
        self._layers, self._shares = layers, shares
        self._rank = group.rank
        self._exchanging = False
        self._deepest_level = 0

    def run(self, decode: Callable[[], torch.Tensor]) -> torch.Tensor | None:
        """This rank's share of `decode()`, which takes its held box to [..., H, W]. None if it has no share.

        A `decode` that has put its share in place itself returns an empty tensor.

        If any rank runs out of memory, all raise DoesNotFit.
        """
        if self._rank >= self._shares.count:
            while self._roll_call(_IDLE) != _DONE:
                pass
            return None
        with self._all_or_none(), self._hooked():
            output = decode()
        self._roll_call(_DONE)
        return self._shares.without_border(self._rank, output) if output.numel() else output

    def repeat(self, decode: Callable[[], torch.Tensor]) -> torch.Tensor:
        """In place of `run` and `gather`: every rank decodes the whole volume, and all or none raise DoesNotFit."""
        with self._all_or_none():
            output = decode()
        self._roll_call(_DONE)
        return output

    def gather(self, share: torch.Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """The whole volume, of `shape` [..., H, W], on every rank, from what `run` returned."""
        group, shares = self._group, self._shares
        with self._all_or_none():
            whole = torch.empty(tuple(shape), dtype=dtype, device=group.device)
            places = {rank: shares.owned_part(rank, whole) for rank in range(shares.count)}
            sends = {} if share is None else dict.fromkeys(range(group.size), share.contiguous())
            self._fill(places, sends, 0, "decode_gather")
        return whole

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for mixer, level in self._layers.mixers.items():
                hooks.enter_context(mixer.register_forward_pre_hook(partial(self._refresh, level)))
            for resampler, level in self._layers.resamplers.items():
                hooks.enter_context(resampler.register_forward_hook(partial(self._refit, level)))
            for module, level in self._layers.unsplit.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._widen, level)))
                hooks.enter_context(module.register_forward_hook(partial(self._narrow, level)))
            yield

    def _widen(self, level: int, module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        volume, shares, dims = arguments[0], self._shares, self._layers.dims
        held, shape = shares.held(self._rank, level), list(volume.shape)
        self._check(module, volume, held)
        shape[dims[0]], shape[dims[1]] = shares.whole(level).shape
        whole, own = volume.new_empty(shape), shares.owned(self._rank, level).cut(volume, held, dims).contiguous()
        places = {rank: shares.owned(rank, level).cut(whole, None, dims) for rank in range(shares.count)}
        places.pop(self._rank).copy_(own)
        self._fill(places, dict.fromkeys(places, own), volume.numel() // held.area, "decode_gather")
        return whole, *arguments[1:]

    def _narrow(self, level: int, _module: nn.Module, _arguments: Any, whole: torch.Tensor) -> torch.Tensor:
        return self._shares.held(self._rank, level).cut(whole, None, self._layers.dims).contiguous()

    def _refresh(self, level: int, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        volume, shares, dims = arguments[0], self._shares, self._layers.dims
        held, owned = shares.held(self._rank, level), shares.owned(self._rank, level)
        self._check(module, volume, held)
        peers = [rank for rank in range(shares.count) if rank != self._rank]
        # A halo may be wider than a neighbour's share, and has corners, so any rank may own a part of it.
        wanted = {peer: box for peer in peers if (box := held & shares.owned(peer, level)).area}
        offered = {peer: box for peer in peers if (box := owned & shares.held(peer, level)).area}
        places = {peer: box.cut(volume, held, dims) for peer, box in wanted.items()}
        sends = {peer: box.cut(volume, held, dims).contiguous() for peer, box in offered.items()}
        self._fill(places, sends, volume.numel() // held.area, "decode_border")

    def _refit(self, level: int, module: nn.Module, _arguments: Any, volume: torch.Tensor | None) -> Any:
        """A resampler scales the halo with the share. Give it the width that the next level needs."""
        if volume is None:  # a decoder that streams through time may have no frame ready yet
            return None
        # The holes that the last level left in the heap are too small for this one's tensors. A decoder that streams
        # through time comes back and fills them again, so a second trim would only cost page faults.
        if volume.is_cpu and level > self._deepest_level:
            self._deepest_level = level
            memory.trim_heap()
        before, after = (self._shares.levels[index].scale for index in (level - 1, level))
        has = self._shares.held(self._rank, level - 1).scaled(after[0] / before[0], after[1] / before[1])
        needs, dims = self._shares.held(self._rank, level), self._layers.dims
        self._check(module, volume, has)
        if has & needs == needs:
            return needs.cut(volume, has, dims)
        shape = list(volume.shape)
        shape[dims[0]], shape[dims[1]] = needs.shape
        wider = volume.new_zeros(shape)
        (has & needs).cut(wider, needs, dims).copy_((has & needs).cut(volume, has, dims))
        return wider

    def _fill(self, places: dict[int, torch.Tensor], sends: dict[int, torch.Tensor], depth: int, name: str) -> None:
        # Allocate before the roll call: after it, this rank has promised to take part.
        recvs = {peer: place.new_empty(place.shape) for peer, place in places.items()}
        self._exchanging = True
        self._roll_call(depth)
        self._group.exchange(sends, recvs, name).wait()
        self._exchanging = False
        for peer, place in places.items():
            place.copy_(recvs[peer])

    def _roll_call(self, state: int) -> int:
        """Agree on the next step, so that a rank without memory stops the others instead of leaving them waiting."""
        self._check_cancelled()
        states = {int(number) for (number,) in self._group.share_numbers(state)} - {_IDLE}
        if _OUT_OF_MEMORY in states:
            raise DoesNotFit
        if len(states) > 1:
            raise RuntimeError("The decoder took different steps on different ranks. Use a tiled decode.")
        return states.pop()

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._exchanging or not memory.is_out_of_memory(error):
                raise
            # The roll call itself needs a little memory, and the frames of this error still hold the activations.
            traceback.clear_frames(error.__traceback__)
            self._roll_call(_OUT_OF_MEMORY)

    def _check(self, module: nn.Module, volume: torch.Tensor, box: Box) -> None:
        found = tuple(volume.shape[dim] for dim in self._layers.dims)
        if found != box.shape:
            raise RuntimeError(
                f"The decoder's {type(module).__name__} works on {found} positions where {box.shape} were expected. "
                "Its code has changed: update Splitreel, or decode without the launcher."
            )
