"""Other packs' code patches as they cross to the workers, and what comes back of them."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

from .known_patches import Limits
from .state import Changes

Place = Literal["object", "block", "attention"]  # an object patch, a block patch or an attention override
OUTSIDE_BLOCKS = -1  # in place of a block's number


class PatchFailed(Exception):
    """The patches cannot run on a worker. Nothing has changed in the caller, which then makes the call itself."""


class Site(TypedDict):
    """What a worker knows of a patch before it reads the code."""

    place: Place
    path: str
    block: int | None
    limits: Limits | None  # None for unknown code
    active: list[str]  # the names of the known patches that act in this call


class SentPatches(TypedDict):
    sites: list[Site]
    code: bytes  # a pickled `Code`
    tensors: list[Any]
    generators: list[object] | None  # for unknown code
    reached: dict[str, str]  # what unknown code finds in libraries, as `identities_at` gives it
    only_block: int | None  # for a comparison: the patches of other blocks stay out


class Code(TypedDict):
    patches: list[object]  # by site
    options: dict[str, object]  # transformer options beyond the plain ones
    attributes: dict[str, dict[str, object]]  # that nodes have put on the network's modules, by path


class Outcome(TypedDict):
    """What unknown code has changed during a call."""

    changes: Changes
    generators: list[object]


def unknown_blocks(sites: list[Site]) -> set[int]:
    return {site["block"] for site in sites if site["limits"] is None and site["block"] is not None}
