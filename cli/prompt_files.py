"""What `convert` and `check` share."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..prompts.clues import Clues
from ..prompts.flow import Flow
from ..prompts.reading import Prompt, prompt_in, read_document

NOTHING_FOUND = (
    "No {} model is seen in this prompt. If it has one, give its folder with --models or its node with --loader."
)
_PACK = Path(__file__).parents[1]


def add_prompt_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="an API prompt, from File > Export (API)")
    parser.add_argument(
        "--models",
        type=Path,
        metavar="FOLDER",
        help="ComfyUI's models folder, to know a model by its file's header (default: that of the ComfyUI around this)",
    )
    parser.add_argument(
        "--loader",
        action="append",
        default=[],
        metavar="ID",
        help="a node that loads a model which the launcher splits, where nothing else shows it; may be repeated",
    )


@contextmanager
def opened(args: argparse.Namespace) -> Iterator[tuple[Any, Prompt, Clues]]:
    """The file's whole content, the prompt in it, and what else is known. Any complaint about these names the file."""
    if args.models and not args.models.is_dir():
        raise ValueError(f"--models {args.models} is not a folder. Give ComfyUI's models folder.")
    roots = [args.models] if args.models else [_PACK.parents[1] / "models"] * (_PACK.parent.name == "custom_nodes")
    clues = Clues(lambda name: [root / name for root in roots], loaders={each.lstrip("#") for each in args.loader})
    try:
        with args.file.open("rb") as file:
            document = read_document(file)
        prompt = prompt_in(document)
        if clues.loaders:
            _require_loaders(Flow(prompt), set(clues.loaders))
        yield document, prompt, clues
    except OSError as error:
        raise ValueError(f"{args.file} cannot be read: {error.strerror}. Check the name.") from None
    except ValueError as error:
        raise ValueError(f"{args.file} cannot be used. {printable(str(error))}") from None


def printable(text: str) -> str:
    """Titles are a stranger's text, and may hold a terminal's control codes."""
    return text if text.isprintable() else "".join(each if each.isprintable() else " " for each in text)


def _require_loaders(flow: Flow, named: set[str]) -> None:
    loaders = [loader for loader, _ in flow.loaders(flow.samplers, "model")]
    if wrong := named - set(loaders):
        choice = f"Use {' or '.join(loaders[:8])}" if loaders else "It has no sampler"
        raise ValueError(f"--loader {min(wrong)} is not a node that loads a sampler's model. {choice}.")
