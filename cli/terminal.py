"""What the commands share: common options and progress bars. Reports go to stdout, and all else to stderr."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from ..models.pipeline import Progress


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices",
        default="auto",
        metavar="D",
        help='"auto" (every GPU, else the CPU), GPUs such as "0,2", "cpu:N" or "cluster:NAME" (default: auto)',
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    with tqdm(desc=label, total=1, unit="step", dynamic_ncols=True) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show
        bar.update((bar.total or 0) - bar.n)
