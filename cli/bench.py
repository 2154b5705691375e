"""`splitreel bench`. The benchmarks are in the repository alone, so an installed package takes them from a clone."""

from __future__ import annotations

import argparse
from pathlib import Path

from .. import __path__ as package_folders


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="as in docs/performance.md (default: all but released)"
    )
    parser.add_argument("--devices", help="as on the launcher (default: all GPUs, else cpu:2)")
    parser.add_argument("--repeats", type=int, default=5, help="timed rounds (default: 5)")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the jobs whose names contain this")
    parser.add_argument("--throttle", type=float, metavar="MBIT", help="limit the link between workers (Linux)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the results, as PNG, SVG or PDF")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(args: argparse.Namespace) -> int:
    if not _is_clone(Path(package_folders[0])):
        if not _is_clone(Path.cwd()):
            raise ValueError("The benchmarks are not installed with the package. Run this in a clone of Splitreel.")
        package_folders.append(str(Path.cwd()))
    from ..benchmarks import command

    return command.run(args)


def _is_clone(folder: Path) -> bool:
    return (folder / "benchmarks/command.py").is_file() and (folder / "workers/worker/boot.py").is_file()
