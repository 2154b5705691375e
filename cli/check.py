"""`splitreel check`."""

from __future__ import annotations

import argparse
import dataclasses
import json

from ..prompts.findings import check
from ..prompts.signs import family_names
from .prompt_files import NOTHING_FOUND, add_prompt_arguments, opened, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_prompt_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> int:
    with opened(args) as (_, prompt, clues):
        findings = check(prompt, clues)
    passed = not any(finding.is_fault for finding in findings)
    if args.json:
        print(json.dumps({"passed": passed, "findings": findings}, indent=2, default=dataclasses.asdict))
        return 0 if passed else 1
    for finding in findings:
        print(f"{finding.verdict:10}", printable(finding.text))
    if not findings:
        print(NOTHING_FOUND.format(family_names()))
    elif any(finding.verdict in ("unlaunched", "optional") for finding in findings):
        print("`splitreel convert` adds what is missing.")
    return 0 if passed else 1
