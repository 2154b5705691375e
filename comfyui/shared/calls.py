"""One call of a network, as it crosses to the workers and back."""

from __future__ import annotations

from typing import TypedDict

from ..family import Arguments, Output
from .ambient import Ambient
from .gguf_files import SentDequantiser
from .patch_sites import Outcome, SentPatches


class CompileOptions(TypedDict):
    backend: str
    mode: str | None
    dynamic: bool | None
    fullgraph: bool


class ComfyInputs(TypedDict):
    arguments: Arguments
    backend: str | None  # the attention function that a node chose by name
    settings: Ambient
    compile: CompileOptions | None
    patches: SentPatches | None
    dequantiser: SentDequantiser | None


class ComfyResult(TypedDict):
    output: Output | None  # for some samples, from the first of the ranks that share them
    outcome: Outcome | None
