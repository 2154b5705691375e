"""Learning from finished steps. Cards throttle and drive displays, and no estimate fits every kernel."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from .packet import record

_STEPS_KEPT = 5
_STEPS_TO_BELIEVE = 3  # split ones, before a split counts as slower than one worker
_SHORTEST_SECONDS = 0.05  # a shorter step shows the host's hiccups, not the device's speed
_STEPS_TO_FORGET = 40  # after which a worker that was left out gets another chance


@record
class Timing:
    """Of one rank's part of a step. All zero if it had none."""

    expected: float = 0.0  # seconds of computing, by the estimate; 0 where its speed was not what set the pace
    seconds: float = 0.0
    waited: float = 0.0

    @property
    def ratio(self) -> float:
        return (self.seconds - self.waited) / self.expected


class Paces:
    """In the caller: how many times slower each worker has turned out than the profile says, beside the others."""

    def __init__(self, size: int) -> None:
        self._recent = [deque([1.0], _STEPS_KEPT) for _ in range(size)]
        self._idle_steps = [0] * size

    @property
    def slowdowns(self) -> list[float]:
        return [median(recent) for recent in self._recent]

    def observe(self, timings: Sequence[Timing]) -> None:
        """Of a step whose estimates already allowed for the present `slowdowns`."""
        if max(timing.seconds for timing in timings) < _SHORTEST_SECONDS:
            return
        before = self.slowdowns
        ratios = {rank: each.ratio * before[rank] for rank, each in enumerate(timings) if each.expected > 0}
        least = min(ratios.values(), default=0.0)
        for rank, recent in enumerate(self._recent):
            self._idle_steps[rank] = 0 if timings[rank].seconds else self._idle_steps[rank] + 1
            if rank in ratios and len(ratios) > 1 and least > 0:
                recent.append(ratios[rank] / least)
            elif self._idle_steps[rank] == _STEPS_TO_FORGET:
                self._recent[rank] = deque([1.0], _STEPS_KEPT)


class _Step(NamedTuple):
    seconds: float
    ratio: float  # to its estimate


class StepTimes:
    """On every rank alike: what calls of one size have really taken."""

    def __init__(self) -> None:
        self._scales: deque[float] = deque(maxlen=_STEPS_KEPT)
        self._overruns = deque([1.0], _STEPS_KEPT)
        self._single: deque[_Step] = deque(maxlen=_STEPS_KEPT)
        self._split: deque[_Step] = deque(maxlen=_STEPS_KEPT)
        self._steps_since_split = 0

    @property
    def scale(self) -> float:
        """How many times longer than estimated the devices compute."""
        return median(self._scales or [1.0])

    @property
    def overrun(self) -> float:
        """How many times longer than estimated a split call takes, beyond that."""
        overrun, gain = median(self._overruns), self.measured_gain
        if gain is None or gain >= 1 or len(self._split) < _STEPS_TO_BELIEVE:
            return overrun
        # Splitting has lost, perhaps in the computing itself, which `scale` would charge to one worker too.
        return max(overrun, median(step.ratio for step in self._split) / median(step.ratio for step in self._single))

    @property
    def measured_gain(self) -> float | None:
        """Over one worker, if both have run."""
        if not self._single or not self._split:
            return None
        return median(step.seconds for step in self._single) / median(step.seconds for step in self._split)

    def observe(self, timings: Sequence[Timing], estimated: float) -> None:
        """`estimated` is the step's time by the profile and the paces alone."""
        seconds, active = max(each.seconds for each in timings), [each for each in timings if each.seconds]
        if seconds < _SHORTEST_SECONDS:
            return
        ratios = [each.ratio for each in active if each.expected > 0 and each.ratio > 0]
        if ratios:
            self._scales.append(min(ratios))
        (self._single if len(active) == 1 else self._split).append(_Step(seconds, seconds / estimated))
        self._steps_since_split = self._steps_since_split + 1 if len(active) == 1 else 0
        if self._steps_since_split == _STEPS_TO_FORGET:
            self._split.clear()
            self._overruns = deque([1.0], _STEPS_KEPT)
        if len(active) > 1:
            # A rank that was slower than the rest gets a smaller share, so that is no fault of splitting.
            self._overruns.append(seconds / (estimated * max(ratios, default=1.0)))
