"""The `splitreel` command."""

from __future__ import annotations

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence

from .. import __version__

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
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("splitreel", description="Make one video on all of your GPUs.")
    parser.add_argument("--version", action="version", version=f"splitreel {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in argv[:1]:  # importing the others would cost seconds
            module = importlib.import_module(f".{name}", __package__)
            module.add_arguments(command)
            command.add_argument("--verbose", action="store_true", help="log the workers' choices, and tracebacks")
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)

    logging.basicConfig(format="%(message)s")
    logging.getLogger("splitreel").setLevel(logging.INFO if args.verbose else logging.WARNING)
    try:
        return args.run(args)
    except KeyboardInterrupt:
        print("splitreel: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except (ValueError, RuntimeError, OSError) as error:
        if args.verbose:
            raise
        print(f"splitreel: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
