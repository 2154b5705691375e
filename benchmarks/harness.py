"""Timing contenders against a baseline in one run, by turns, so that a noisy machine slows all alike."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from ..parallel import memory
from ..parallel.packet import map_leaves
from ..workers.caller import executors
from ..workers.caller.config import ParallelConfig
from ..workers.caller.devices import num_cores
from ..workers.protocol import Cost

_Size = TypeVar("_Size")
_SHORT_ROUNDS = 8  # per repeat: a job of a few milliseconds needs more rounds for a steady median
# Work of the kind that a worker does, because two cores may share their arithmetic units, caches and power budget.
_NEIGHBOUR = """
import os, sys, threading, torch
def listen():
    while order := sys.stdin.buffer.read(1):
        wanted.set() if order == b"+" else wanted.clear()
    os._exit(0)
wanted, q = threading.Event(), torch.randn(1, 2, 2048, 32)
torch.set_num_threads(int(sys.argv[1]))
threading.Thread(target=listen).start()
print(flush=True)
while wanted.wait():
    torch.nn.functional.scaled_dot_product_attention(q, q, q)
"""


@dataclass(frozen=True)
class Settings:
    devices: str = "auto"
    repeats: int = 5
    only: str = ""  # a part of the names of the jobs to run
    throttle: float | None = None  # Mbit/s, where the process has been put on a throttled link
    tiny: bool = False  # for checking that a benchmark runs: sizes whose times mean nothing
    folder: Path = Path()  # for a benchmark's files; removed afterwards

    def parallel_config(self, **options: str) -> ParallelConfig:
        return ParallelConfig(self.devices, **options)

    def one_worker(self, **options: str) -> ParallelConfig:
        return ParallelConfig("cpu:1" if self.device.type == "cpu" else str(self.device), **options)

    @property
    def workers(self) -> int:
        return self.parallel_config().device_set().size

    @property
    def device(self) -> torch.device:
        """Where the baseline runs: on the first worker's device."""
        return torch.device(str(self.parallel_config().device_set().local[0]))

    @property
    def threads(self) -> int:
        """Of each worker, and of the baseline."""
        return max(1, num_cores() // len(self.parallel_config().device_set().local))

    @property
    def divisor(self) -> int:
        """The released models' width over the scale models'."""
        return self.pick(1, 4, 32)

    def pick(self, on_gpus: _Size, on_cpus: _Size, tiny: _Size) -> _Size:
        return tiny if self.tiny else on_gpus if self.device.type == "cuda" else on_cpus

    def wants(self, job: str) -> bool:
        return self.only.lower() in job.lower()


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[], Any]  # returns tensors, in lists or dicts if need be, or None if it cannot be compared
    parallel_config: ParallelConfig | None = (
        None  # of the Splitreel workers that it uses, whose costs are then reported
    )
    processes: int = 1  # that compute at once, where they are not Splitreel's
    warm_up: Callable[[], Any] = lambda: None  # a short run that loads everything, for `one_after_another`


@dataclass(frozen=True)
class Pair:
    """A server's two workers, the second of which is to run at half speed."""

    process_ids: Callable[[], Sequence[int]]  # of the first worker, of the second, and of the servers
    measure_again: Callable[[], None]


@dataclass
class Row:
    job: str
    contender: str
    seconds: float  # the median
    speedup: float  # the median of each round's ratio to the baseline
    spread: tuple[float, float]  # the lowest and the highest such ratio
    error: float | None  # the largest absolute difference from the baseline's result
    # Per worker, for the last round: compute_seconds, wait_seconds, collectives, bytes_sent, weight_bytes, peak_bytes.
    workers: list[dict[str, float]] = field(default_factory=list)
    link_bytes: int | None = None  # that the system counted on a throttled link in the last round
    note: str = ""


def race(
    settings: Settings,
    job: str,
    baseline: Contender,
    *others: Contender,
    short: bool = False,
    unequal: Pair | None = None,
) -> list[Row]:
    """A row for the baseline and one for each other contender. An untimed first round loads and compares.

    On CPUs, the cores that a contender leaves free are kept busy, so the limit for N workers is N. With
    `unequal`, the second of two workers shares its core with that other work, so the limit is 1.5.
    """
    contenders = [baseline, *others]
    with _neighbour(settings, unequal is not None) as keep_busy, ExitStack() as stack:
        if unequal:
            stack.callback(unequal.measure_again)
            stack.enter_context(_on_own_cores(unequal))
            stack.enter_context(keep_busy(True))
            unequal.measure_again()  # as a user would, whom the steps tell that the speeds are off
        expected = baseline.run()
        errors = [None, *(difference(contender.run(), expected) for contender in others)]
        del expected
        times: list[list[float]] = [[] for _ in contenders]
        rows = [Row(job, each.name, 0, 1, (1, 1), error) for each, error in zip(contenders, errors, strict=True)]
        for number in range(settings.repeats * (_SHORT_ROUNDS if short and not settings.tiny else 1)):
            order = range(len(contenders))
            for index in reversed(order) if number % 2 else order:
                contender = contenders[index]
                width = (
                    contender.parallel_config.device_set().size if contender.parallel_config else contender.processes
                )
                with keep_busy(width < settings.workers and not unequal):
                    times[index].append(_time(settings, contender, rows[index])[0])
    for row, own in zip(rows, times, strict=True):
        ratios = [first / mine for first, mine in zip(times[0], own, strict=True)]
        row.seconds, row.speedup = statistics.median(own), statistics.median(ratios)
        row.spread = (min(ratios), max(ratios))
    return rows


def one_after_another(
    settings: Settings, job: str, contenders: Sequence[Contender], rounds: int, release: Callable[[], None]
) -> list[Row]:
    """Like `race`, for models too large to be loaded side by side. The first contender is the baseline."""
    rows, results, times = [], [], []
    for contender in contenders:
        contender.warm_up()
        row = Row(job, contender.name, 0, 1, (1, 1), None)
        timed = [_time(settings, contender, row) for _ in range(rounds)]
        if contender.parallel_config:
            row.note += f"; {executors.executor_for(contender.parallel_config.device_set()).notes['weights']}"
        else:
            row.note = f"peak {memory.peak_bytes(settings.device) / 1e6:.0f} MB"
        rows.append(row)
        times.append([seconds for seconds, _ in timed])
        results.append(timed[-1][1])
        release()
    for row, own, result in zip(rows, times, results, strict=True):
        row.seconds = statistics.median(own)
        if row is not rows[0]:
            row.speedup, row.error = rows[0].seconds / row.seconds, difference(result, results[0])
            row.spread = (min(times[0]) / max(own), max(times[0]) / min(own))
    return rows


def difference(result: Any, expected: Any) -> float | None:
    if result is None or expected is None:
        return None
    pairs = zip(_tensors(result), _tensors(expected), strict=True)
    return max((a.cpu().float() - b.cpu().float()).abs().nan_to_num(torch.inf).max().item() for a, b in pairs)


def _tensors(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_leaves(value, lambda leaf: found.append(leaf) if isinstance(leaf, torch.Tensor) else None)
    return found


def _time(settings: Settings, contender: Contender, row: Row) -> tuple[float, Any]:
    """The seconds and the result of one round. Its costs go into `row`."""
    executor = executors.executor_for(contender.parallel_config.device_set()) if contender.parallel_config else None
    if executor:
        executor.recent_costs.clear()
    memory.reset_peak(settings.device)
    sent, start = _loopback_bytes(), time.perf_counter()
    result = contender.run()
    if settings.device.type == "cuda":
        torch.cuda.synchronize(settings.device)
    seconds = time.perf_counter() - start
    row.link_bytes = _loopback_bytes() - sent if settings.throttle else None
    if executor:
        row.workers = [_total(calls) for calls in zip(*executor.recent_costs, strict=True)]
        row.note = executor.notes.get("layout", "")
    return seconds, result


def _total(calls: Sequence[Cost]) -> dict[str, float]:
    waited = sum(call["wait_seconds"] for call in calls)
    return {
        "compute_seconds": sum(call["seconds"] for call in calls) - waited,
        "wait_seconds": waited,
        "collectives": sum(sum(call["collectives"].values()) for call in calls),
        "bytes_sent": sum(sum(call["bytes_sent"].values()) for call in calls),
        "weight_bytes": sum(call["uploaded_bytes"] + call["bytes_sent"].get("weights", 0) for call in calls),
        "peak_bytes": max(call["peak_bytes"] for call in calls),
    }


def _loopback_bytes() -> int:
    counters = psutil.net_io_counters(pernic=True).get("lo")
    return counters.bytes_sent if counters else 0


@contextmanager
def _on_own_cores(pair: Pair) -> Iterator[None]:
    """Pin the second worker to one half of the cores, and the first worker and the servers to the other."""
    cores, process_ids = os.sched_getaffinity(0), pair.process_ids()
    try:
        for number, process_id in enumerate(process_ids):
            _pin(process_id, _half_of(cores, int(number == 1)))
        yield
    finally:
        for process_id in process_ids:
            _pin(process_id, cores)


def _half_of(cores: set[int], half: int) -> set[int]:
    return set(sorted(cores)[half * (len(cores) // 2) :][: len(cores) // 2 or 1]) or cores


def _pin(process_id: int, cores: set[int]) -> None:
    for thread in psutil.Process(process_id).threads():
        os.sched_setaffinity(thread.id, cores)


@contextmanager
def _neighbour(settings: Settings, is_pinned: bool) -> Iterator[Callable[[bool], Any]]:
    spare = num_cores() - settings.threads if settings.device.type == "cpu" else 0
    process = None
    if spare:
        process = subprocess.Popen(
            [sys.executable, "-c", _NEIGHBOUR, str(spare)], 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert process.stdout is not None
        if not process.stdout.readline():
            raise RuntimeError("The process that keeps the other cores busy did not start.")
        if is_pinned:
            _pin(process.pid, _half_of(os.sched_getaffinity(0), 1))

    @contextmanager
    def keep_busy(wanted: bool) -> Iterator[None]:
        orders = process.stdin if process and wanted else None
        if orders:
            orders.write(b"+")
        try:
            yield
        finally:
            if orders:
                orders.write(b"-")
                time.sleep(0.05)  # for its last piece of work

    try:
        yield keep_busy
    finally:
        if process:
            process.kill()
            process.communicate(timeout=10)
