"""`splitreel convert`."""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from ..prompts.findings import check
from ..prompts.rewiring import rewire
from ..prompts.signs import family_names
from .prompt_files import NOTHING_FOUND, add_prompt_arguments, opened, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_prompt_arguments(parser)
    parser.add_argument(
        "--devices", metavar="D", help="for all launchers (default: as they are, and auto for new ones)"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="where to write the prompt (default: stdout)")


def run(args: argparse.Namespace) -> int:
    if args.devices is not None:
        _check_form(args.devices)
    with opened(args) as (document, prompt, clues):
        rewiring = rewire(prompt, args.devices, clues=clues)
        for launcher in rewiring.in_use if args.devices else ():
            prompt[launcher]["inputs"]["devices"] = args.devices
        findings = check(prompt, clues)
    text = json.dumps(document, indent=2) + "\n"
    if args.output:
        _write(args.output, text, args.file)
    else:
        sys.stdout.write(text)
    for finding in findings:
        if finding.verdict != "launched":
            print(f"splitreel: {printable(finding.text)}", file=sys.stderr)
    if not findings:
        print(f"splitreel: {NOTHING_FOUND.format(family_names())}", file=sys.stderr)
    return 1 if any(finding.is_fault for finding in findings) else 0


def _check_form(devices: str) -> None:
    """The prompt may run on another machine, so this one's GPUs say nothing."""
    from ..workers.caller.devices import MAX_WORKERS, cluster_name, parse_devices  # imports torch, which takes seconds

    if cluster_name(devices) is None:
        parse_devices(devices, MAX_WORKERS)


def _write(path: Path, text: str, original: Path) -> None:
    """A file keeps its mode and its owner, and a new one is as private as the `original`: prompts can hold keys."""
    try:
        is_stream = path.exists() and not path.is_file()  # such as a pipe
        if is_stream or not _replace(path.resolve(), text, original):
            path.write_text(text, encoding="ascii")
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error.strerror}. Choose another --output.") from None


def _replace(path: Path, text: str, original: Path) -> bool:
    """All at once, because `path` may be the only copy of the input. False if it would lose its owner or a name."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        new = Path(folder, "prompt")
        new.write_text(text, encoding="ascii")
        fresh = new.stat()
        if not path.exists():
            new.chmod(fresh.st_mode & (original.stat().st_mode | 0o600))
        elif ((old := path.stat()).st_nlink, old.st_uid, old.st_gid) == (1, fresh.st_uid, fresh.st_gid):
            shutil.copymode(path, new)
        else:
            return False
        new.replace(path)
    return True
