"""`splitreel demo`: the set-up check of pipelines, written to an MP4."""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path

from ..models.libraries import require_libraries
from ..models.pipeline_output import check_output, write_mp4
from ..workers.caller.config import ParallelConfig
from .terminal import add_common_arguments, progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser)
    parser.add_argument("--output", type=Path, default=Path("demo.mp4"), metavar="FILE", help="default: demo.mp4")


def run(args: argparse.Namespace) -> int:
    check_output(args.output)
    ParallelConfig(args.devices)  # bad devices are refused before the slow imports
    require_libraries()
    with progress_bar("Checking") as progress:
        from ..models.diffusers_ltx.setup_check import check_setup

        report, video = check_setup(args.devices, progress)
    write_mp4(video, args.output)
    if args.json:
        derived = {"passed": report.passed, "output": str(args.output)}
        print(json.dumps(dataclasses.asdict(report) | derived, indent=2))
    else:
        print(f"{report}\nWrote {args.output}.")
    return 0 if report.passed else 1
