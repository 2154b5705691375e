"""One volume decoded by all workers together, with no seams.

Each rank runs the unchanged decoder on the box that it holds: its own share and a halo. A window leaves wrong
values in the halo, because it cannot see past it. So just before each window, the halo is overwritten in place
with the neighbours' values. The share itself never sees a wrong value, and equals that part of the untiled result.

A rank that runs out of memory must not leave the others waiting. The first time that a size is decoded, a roll call
before each exchange sees to that, and the ranks note the exchanges in a script. With a script there are no such roll
calls, so no host waits for its device: a rank that has run out plays the rest of its part with zeros.
"""

from __future__ import annotations

import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from .. import memory
from ..group import Group
from .layers import Layers
from .shares import Box, Shares

# What a rank may say in a roll call. One that is about to exchange gives the number of frames times channels.
_DONE, _IDLE, _OUT_OF_MEMORY = -1, -2, -3

# What moves: halos, the whole picture, or the positions that change their owner as a level begins.
Kind = Literal["border", "gather", "handover"]


class DoesNotFit(RuntimeError):
    """A worker ran out of memory in a decode. The pool and its weights are unharmed."""


class Step(NamedTuple):
    """One exchange."""

    level: int
    depth: int  # values at each position: frames times channels
    dtype: torch.dtype
    kind: Kind


class _Routes(NamedTuple):
    held: Box
    wanted: dict[int, Box]  # by peer
    offered: dict[int, Box]
    is_needed: bool  # by any rank


class HaloExchange:
    """Every rank of the group must make the same calls, also those that `shares` leaves out."""

    def __init__(self, group: Group, check_cancelled: Callable[[], None], layers: Layers, shares: Shares) -> None:
        self._group, self._check_cancelled = group, check_cancelled
        self._layers, self._shares = layers, shares
        self._rank = group.rank
        self._exchanging = False
        self._routes: dict[tuple[int, Kind], _Routes] = {}
        self._ahead: deque[Step] = deque()  # what is left of the script
        self.steps: list[Step] = []  # so far

    def run(
        self,
        decode: Callable[[], torch.Tensor],
        script: Sequence[Step] = (),
        on_no_room: Callable[[], None] = lambda: None,
    ) -> torch.Tensor | None:
        """This rank's share of `decode()`, which takes its held box to [..., H, W]. None if it has no share.

        A `decode` that has put its share in place itself returns an empty tensor. `script` is the `steps` of an earlier
        run of this size. If any rank runs out of memory, it calls `on_no_room`, and all raise DoesNotFit.
        """
        if self._rank >= self._shares.count:
            while self._roll_call(_IDLE) != _DONE:
                pass
            return None
        # A rank without a share has no script, and only roll calls keep it at the others' checkpoints.
        if self._shares.count == self._group.size and all(has for (has,) in self._group.share_numbers(len(script))):
            self._ahead.extend(script)
        with self._all_or_none(on_no_room), self._hooked():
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
            self._fill(places, sends, Step(0, 0, dtype, "gather"))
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
        (held, wanted, offered, _), shape = self._routes_of(level, "gather"), list(volume.shape)
        self._check(module, volume, held)
        shape[dims[0]], shape[dims[1]] = shares.whole(level).shape
        whole, owned = volume.new_empty(shape), shares.owned(self._rank, level)
        own = owned.cut(volume, held, dims).contiguous()
        owned.cut(whole, None, dims).copy_(own)
        places = {peer: box.cut(whole, None, dims) for peer, box in wanted.items()}
        self._fill(
            places, dict.fromkeys(offered, own), Step(level, volume.numel() // held.area, volume.dtype, "gather")
        )
        return whole, *arguments[1:]

    def _narrow(self, level: int, _module: nn.Module, _arguments: Any, whole: torch.Tensor) -> torch.Tensor:
        return self._shares.held(self._rank, level).cut(whole, None, self._layers.dims).contiguous()

    def _refresh(self, level: int, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        volume, dims = arguments[0], self._layers.dims
        held, wanted, offered, _ = self._routes_of(level, "border")
        self._check(module, volume, held)
        places = {peer: box.cut(volume, held, dims) for peer, box in wanted.items()}
        sends = {peer: box.cut(volume, held, dims).contiguous() for peer, box in offered.items()}
        self._fill(places, sends, Step(level, volume.numel() // held.area, volume.dtype, "border"))

    def _routes_of(self, level: int, kind: Kind) -> _Routes:
        """A halo may be wider than a neighbour's share, and has corners, so any rank may own a part of it."""
        if (level, kind) not in self._routes:
            shares, rank, ranks = self._shares, self._rank, range(self._shares.count)
            owned = [shares.owned(each, level) for each in ranks]
            has, needs = (
                owned,
                [shares.held(each, level) if kind == "border" else shares.whole(level) for each in ranks],
            )
            if kind == "handover":
                has, needs = [self._rescaled(shares.owned(each, level - 1), level) for each in ranks], owned
            peers = [each for each in ranks if each != rank]
            wanted = {peer: box for peer in peers if (box := needs[rank] & has[peer]).area}
            offered = {peer: box for peer in peers if (box := needs[peer] & has[rank]).area}
            self._routes[level, kind] = _Routes(shares.held(rank, level), wanted, offered, has != needs)
        return self._routes[level, kind]

    def _rescaled(self, box: Box, level: int) -> Box:
        """A box of the level before."""
        before, after = (self._shares.levels[index].scale for index in (level - 1, level))
        return box.scaled(after[0] / before[0], after[1] / before[1])

    def _refit(self, level: int, module: nn.Module, _arguments: Any, volume: torch.Tensor | None) -> Any:
        """A resampler scales the halo with the share. Make of them the share and the halo of the next level."""
        if volume is None:  # a decoder that streams through time may have no frame ready yet
            return None
        has, dims = self._rescaled(self._shares.held(self._rank, level - 1), level), self._layers.dims
        needs, wanted, offered, is_needed = self._routes_of(level, "handover")
        self._check(module, volume, has)
        if has & needs == needs:
            fitted = needs.cut(volume, has, dims)
        else:
            shape = list(volume.shape)
            shape[dims[0]], shape[dims[1]] = needs.shape
            fitted = volume.new_zeros(shape)
            if (kept := has & needs).area:
                kept.cut(fitted, needs, dims).copy_(kept.cut(volume, has, dims))
        if is_needed:
            places = {peer: box.cut(fitted, needs, dims) for peer, box in wanted.items()}
            sends = {peer: box.cut(volume, has, dims).contiguous() for peer, box in offered.items()}
            self._fill(places, sends, Step(level, volume.numel() // has.area, volume.dtype, "handover"))
        return fitted

    def _fill(self, places: dict[int, torch.Tensor], sends: dict[int, torch.Tensor], step: Step) -> None:
        # Allocate first: from the checkpoint on, this rank has promised to take part.
        recvs = {peer: place.new_empty(place.shape) for peer, place in places.items()}
        self._exchanging = True
        if self._ahead and self._ahead.popleft() == step:
            self._check_cancelled()
        else:
            self._ahead.clear()
            self._roll_call(step.depth)
        self._group.exchange(sends, recvs, f"decode_{step.kind}").wait()
        self._exchanging = False
        self.steps.append(step)
        for peer, place in places.items():
            place.copy_(recvs[peer])

    def _play_out(self) -> None:
        """Make the script's remaining exchanges, with zeros."""
        while self._ahead:
            step = self._ahead[0]
            _, wanted, offered, _ = self._routes_of(step.level, step.kind)
            zeros = partial(torch.zeros, step.depth, dtype=step.dtype, device=self._group.device)
            places, sends = (
                {peer: zeros().repeat(box.area) for peer, box in each.items()} for each in (wanted, offered)
            )
            self._fill(places, sends, step)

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
    def _all_or_none(self, on_no_room: Callable[[], None] = lambda: None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._exchanging or not memory.is_out_of_memory(error):
                raise
            # The roll call itself needs a little memory, and the frames of this error still hold the activations.
            traceback.clear_frames(error.__traceback__)
            on_no_room()
            self._play_out()
            self._roll_call(_OUT_OF_MEMORY)

    def _check(self, module: nn.Module, volume: torch.Tensor, box: Box) -> None:
        found = tuple(volume.shape[dim] for dim in self._layers.dims)
        if found != box.shape:
            raise RuntimeError(
                f"The decoder's {type(module).__name__} works on {found} positions where {box.shape} were expected. "
                "Its code has changed: update Splitreel, or decode without the launcher."
            )
