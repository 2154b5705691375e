"""What `splitreel bench` does."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import sys

import torch
from tqdm import tqdm

from ..comfyui.shared.installation import find_installation
from . import projection, report
from .harness import Row, Settings
from .launch import BENCHMARKS, run_benchmark, run_projection

_NAMES = (*BENCHMARKS, "projection")
_ONLY_BY_NAME = "released"  # it writes a checkpoint of 42 GB


def run(args: argparse.Namespace) -> int:
    _check(args)
    devices = args.devices or ("auto" if torch.cuda.is_available() else "cpu:2")
    settings = Settings(devices, args.repeats, args.only, args.throttle)
    hardware = report.hardware(settings)
    names = args.names or [name for name in _NAMES if name != _ONLY_BY_NAME]
    if not args.names and find_installation() is None:
        names = [name for name in names if not BENCHMARKS.get(name)]
        print("No ComfyUI was found, so the benchmarks of stock graphs are left out.", file=sys.stderr)
    rows: list[Row] = []
    for name in tqdm([name for name in names if name in BENCHMARKS], "benchmarks", disable=None, leave=False):
        rows += run_benchmark(name, settings)
    projected = run_projection(settings) if "projection" in names else []
    if not rows and not projected:
        raise ValueError(f'No job has "{args.only}" in its name. Leave out --only to see them all.')
    if args.json:
        results = {"rows": rows, "projection": projected}
        print(json.dumps({"hardware": hardware, **results}, indent=2, default=dataclasses.asdict))
    else:
        parts = [hardware, report.as_text(rows)] if rows else []
        print("\n\n".join(parts + [projection.as_text(projected)] * bool(projected)))
    if args.plot and rows:
        report.plot(rows, hardware, args.plot)
    return 0


def _check(args: argparse.Namespace) -> None:
    """Everything that could spoil a long run."""
    if unknown := [name for name in args.names if name not in _NAMES]:
        raise ValueError(f'There is no benchmark "{unknown[0]}". Use any of {", ".join(_NAMES)}.')
    if args.repeats < 1 or not (args.throttle is None or args.throttle > 0):
        raise ValueError("--repeats and --throttle must be positive.")
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError('--plot needs matplotlib. Run `pip install ".[bench]"` in this pack\'s folder.')
    if args.plot and (args.plot.suffix.lower() not in (".png", ".svg", ".pdf") or not args.plot.parent.is_dir()):
        raise ValueError(f"--plot needs a .png, .svg or .pdf file in a folder that exists, not {args.plot}.")
