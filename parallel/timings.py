"""What finished steps show of a machine's kept speeds. They change no plan: that would change the result's bits."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from statistics import median

from .packet import record

_STEPS_KEPT = 5
_STEPS_TO_BELIEVE = 3
_SHORTEST_SECONDS = 0.05  # a shorter step shows the host's hiccups, not the device's speed
_FAR_OFF = 1.3


@record
class Timing:
    """Of one rank's part of a step. All zero if it had none."""

    expected: float = 0.0  # seconds of computing, by the estimate; 0 where its speed was not what set the pace
    seconds: float = 0.0
    waited: float = 0.0

    @property
    def computed(self) -> float:
        return self.seconds - self.waited


class Paces:
    """In the caller: the latest split steps of a pool."""

    def __init__(self, size: int) -> None:
        self._slowdowns = [deque[float](maxlen=_STEPS_KEPT) for _ in range(size)]
        self._gains = deque[float](maxlen=_STEPS_KEPT)

    def observe(self, timings: Sequence[Timing]) -> None:
        seconds = max(each.seconds for each in timings)
        if seconds < _SHORTEST_SECONDS or sum(each.seconds > 0 for each in timings) < 2:
            return
        self._gains.append(sum(each.computed for each in timings) / seconds)
        ratios = {rank: each.computed / each.expected for rank, each in enumerate(timings) if each.expected > 0}
        if len(ratios) > 1 and (least := min(ratios.values())) > 0:
            for rank, ratio in ratios.items():
                self._slowdowns[rank].append(ratio / least)

    @property
    def slowdowns(self) -> list[float] | None:
        """By rank: how many times slower it ran than planned, beside the others. None if no rank is far off."""
        slowdowns = [_believed(recent) for recent in self._slowdowns]
        return slowdowns if max(slowdowns) > _FAR_OFF else None

    @property
    def is_split_in_vain(self) -> bool:
        """Whether steps take longer than all ranks' computing put end to end."""
        return _believed(self._gains) < 1


def _believed(recent: Sequence[float]) -> float:
    return median(recent) if len(recent) >= _STEPS_TO_BELIEVE else 1.0
