"""Benchmark rows as a table and as a plot, and the hardware that they were measured on."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import psutil
import torch

from ..workers.caller.devices import num_cores
from .harness import Row, Settings

_WORKER_HEADINGS = ("compute s", "wait s", "collectives", "sent MB", "weights MB", "peak MB")


def hardware(settings: Settings) -> str:
    processor = platform.processor() or platform.machine()
    if Path("/proc/cpuinfo").exists():
        names = (line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
        processor = next(names, f":{processor}").partition(":")[2].strip()
    gpus = [torch.cuda.get_device_name(gpu) for gpu in settings.parallel_config().device_set().gpus]
    workers = ", ".join(gpus) or f"{settings.threads} CPU thread(s) each"
    link = f", link throttled to {settings.throttle:g} Mbit/s" if settings.throttle else ""
    host = f"{processor}, {num_cores()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}"
    return f"{host}; {settings.workers} workers ({workers}){link}"


def table(lines: Sequence[Sequence[str]]) -> str:
    """The first and the last column are flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:-1], widths[1:]), line[-1]]).rstrip()
        for line in lines
    )


def as_text(rows: Sequence[Row]) -> str:
    blocks = []
    for job, its_rows in groupby(rows, lambda row: row.job):
        lines = [["", "seconds", "speed-up", "range", "error", *_WORKER_HEADINGS, ""]]
        for row in its_rows:
            error = "" if row.error is None else f"{row.error:.0e}"
            crossed = f"{row.link_bytes / 1e6:.1f} MB crossed the link" if row.link_bytes else ""
            lines.append(
                [
                    *(row.contender, f"{row.seconds:.3f}", f"{row.speedup:.2f}x"),
                    *(f"{row.spread[0]:.2f}-{row.spread[1]:.2f}", error),
                    *(_per_worker(row, name, ".2f") for name in ("compute_seconds", "wait_seconds")),
                    *(_per_worker(row, "collectives", ".0f"), _per_worker(row, "bytes_sent", ".1f", 1e6)),
                    _per_worker(row, "weight_bytes", ".0f", 1e6),
                    *(_per_worker(row, "peak_bytes", ".0f", 1e6), "; ".join(filter(None, [row.note, crossed]))),
                ]
            )
        blocks.append(f"{job}\n{table(lines)}")
    return "\n\n".join(blocks)


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    """Left, each contender's speed-up and its range. Right, where its slowest worker's time went."""
    from matplotlib.figure import Figure

    jobs = [list(its_rows) for _, its_rows in groupby(rows, lambda row: row.job)]
    figure = Figure(figsize=(11, 0.8 + sum(0.9 + 0.28 * len(job) for job in jobs)), layout="constrained")
    figure.suptitle(title, fontsize=9)
    grid = figure.subplots(len(jobs), 2, squeeze=False, sharey="row", height_ratios=[len(job) for job in jobs])
    for (left, right), job in zip(grid, jobs, strict=True):
        names, speedups = [row.contender for row in job], [row.speedup for row in job]
        ranges = [[row.speedup - row.spread[0] for row in job], [row.spread[1] - row.speedup for row in job]]
        left.bar_label(left.barh(names, speedups, xerr=ranges, color="#7fb2e5"), fmt="%.2fx", label_type="center")
        left.set_title(job[0].job, loc="left", fontsize=9)
        left.invert_yaxis()
        waits = [max((worker["wait_seconds"] for worker in row.workers), default=0) for row in job]
        works = [max(row.seconds - wait, 0) for row, wait in zip(job, waits, strict=True)]
        right.barh(names, works, color="#7fb2e5", label="computing")
        right.barh(names, waits, left=works, color="#f0a35e", label="waiting")
        right.set_xlim(0, 1.05 * max(row.seconds for row in job))
    grid[0][1].legend(fontsize=8)
    grid[-1][0].set_xlabel("speed-up")
    grid[-1][1].set_xlabel("seconds")
    figure.savefig(path, dpi=110)


def _per_worker(row: Row, name: str, form: str, unit: float = 1) -> str:
    return "/".join(format(worker[name] / unit, form) for worker in row.workers)
