"""`splitreel check`."""

from __future__ import annotations

import argparse
import dataclasses
import json

from ..prompts.findings import check
from .prompt_files import add_file_argument, opened, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> int:
    with opened(args.file) as (_, prompt):
        findings = check(prompt)
    passed = not any(finding.is_fault for finding in findings)
    if args.json:
        print(json.dumps({"passed": passed, "findings": findings}, indent=2, default=dataclasses.asdict))
        return 0 if passed else 1
    for finding in findings:
        print(f"{finding.verdict:10}", printable(finding.text))
    if not findings:
        print("This prompt has no sampling or decoding that the launcher could split.")
    elif any(finding.verdict == "unlaunched" for finding in findings):
        print("`splitreel convert` adds what is missing.")
    return 0 if passed else 1
