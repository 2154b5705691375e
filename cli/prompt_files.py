"""What `convert` and `check` share."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..prompts.reading import Prompt, prompt_in, read_document


def add_file_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="an API prompt, from File > Export (API)")


@contextmanager
def opened(path: Path) -> Iterator[tuple[Any, Prompt]]:
    """The file's whole content, and the prompt in it. Any complaint about either names the file."""
    try:
        with path.open("rb") as file:
            document = read_document(file)
        yield document, prompt_in(document)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}. Check the name.") from None
    except ValueError as error:
        raise ValueError(f"{path} cannot be used. {printable(str(error))}") from None


def printable(text: str) -> str:
    """Titles are a stranger's text, and may hold a terminal's control codes."""
    return "".join(each if each.isprintable() else " " for each in text)
