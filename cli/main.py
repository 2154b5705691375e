"""The `splitreel` command."""

from __future__ import annotations

import argparse
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from types import ModuleType

from .. import __version__
from ..parallel.imports import import_module

# Each is a module beside this one, with `add_arguments(parser)` and `run(args) -> int`.
COMMANDS = {
    "demo": "prove the set-up on a tiny random model, with no download",
    "generate": "make a video from a model's folder or Hugging Face id",
    "check": "say whether all sampling and decoding in an API prompt goes through a launcher",
    "convert": "add launchers to an API prompt, or mend those that it has",
    "doctor": "check devices, links, kernels and ComfyUI, and say how to fix what is wrong",
    "bench": "run the benchmarks",
    "worker": "serve a cluster from this host; torchrun starts it",
}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return _say_interrupted()


def _run(argv: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may hold what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser("splitreel", description="Make one video on all of your GPUs.")
    parser.add_argument("--version", action="version", version=f"splitreel {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in argv[:1]:  # importing the others would cost seconds
            module = _import_command(name)
            module.add_arguments(command)
            command.add_argument("--verbose", action="store_true", help="log the workers' choices, and tracebacks")
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)

    logging.basicConfig(format="%(message)s")
    logging.getLogger("splitreel").setLevel(logging.INFO if args.verbose else logging.WARNING)
    try:
        return args.run(args)
    except (ValueError, RuntimeError, OSError) as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # libraries that import lazily wrap it
            return _say_interrupted()
        if args.verbose:
            raise
        print(f"splitreel: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1


def _import_command(name: str) -> ModuleType:
    """Ctrl+C ends the process at once here. As an exception, torch's import would swallow it or crash on it."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGINT, lambda *_: os._exit(_say_interrupted()))
            stack.callback(signal.signal, signal.SIGINT, before)
        return import_module(f".{name}", __package__)


def _say_interrupted() -> int:
    print("splitreel: interrupted", file=sys.stderr, flush=True)
    return _INTERRUPTED
