"""`splitreel convert`."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from pathlib import Path

from ..prompts.findings import check
from ..prompts.rewiring import rewire
from .prompt_files import add_file_argument, opened, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_argument(parser)
    parser.add_argument(
        "--devices", metavar="D", help="for all launchers (default: as they are, and auto for new ones)"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="where to write the prompt (default: stdout)")


def run(args: argparse.Namespace) -> int:
    if args.devices is not None:
        _check_form(args.devices)
    with opened(args.file) as (document, prompt):
        rewiring = rewire(prompt, args.devices)
        for launcher in rewiring.in_use if args.devices else ():
            prompt[launcher]["inputs"]["devices"] = args.devices
        findings = check(prompt)
    text = json.dumps(document, indent=2) + "\n"
    if args.output:
        _replace(args.output, text)
    else:
        sys.stdout.write(text)
    for finding in findings:
        if finding.verdict != "launched":
            print(f"splitreel: {printable(finding.text)}", file=sys.stderr)
    return 1 if any(finding.is_fault for finding in findings) else 0


def _check_form(devices: str) -> None:
    """The prompt may run on another machine, so this one's GPUs say nothing."""
    from ..workers.caller.devices import MAX_WORKERS, cluster_name, parse_devices  # imports torch, which takes seconds

    if cluster_name(devices) is None:
        parse_devices(devices, MAX_WORKERS)


def _replace(path: Path, text: str) -> None:
    """All at once, because `path` may be the only copy of the input."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, "prompt").write_text(text, encoding="ascii")
            Path(folder, "prompt").replace(path)
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error.strerror}. Choose another --output.") from None
