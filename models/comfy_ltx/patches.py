"""A patcher's weight patches, such as LoRAs, as plain data and back. Adapter types go by name."""

from __future__ import annotations

from typing import Any

import comfy.weight_adapter

from ...parallel.workers.messages import NotPlainData, check_plain, map_leaves

_ADAPTERS = {adapter.__name__: adapter for adapter in comfy.weight_adapter.adapters}


def to_plain(patches: dict[str, list[Any]]) -> dict[str, list[Any]]:
    def plain(leaf: Any) -> Any:
        known = _ADAPTERS.get(type(leaf).__name__) is type(leaf)
        return {"adapter": type(leaf).__name__, "fields": vars(leaf)} if known else leaf

    result = {key: map_leaves(entries, plain) for key, entries in patches.items()}
    for key, entries in result.items():
        try:
            check_plain(entries)
        except NotPlainData as error:
            raise ValueError(
                f"A weight patch on {key} cannot cross to the workers: {error}. Ordinary LoRAs can. "
                "For a merged model, save the merge to a file and load that."
            ) from None
    return result


def from_plain(patches: dict[str, list[Any]]) -> dict[str, list[Any]]:
    def entry(strength: float, patch: Any, *rest: Any) -> tuple[Any, ...]:
        if isinstance(patch, dict):
            adapter = object.__new__(_ADAPTERS[patch["adapter"]])
            vars(adapter).update(patch["fields"])
            patch = adapter
        return (strength, patch, *rest)

    return {key: [entry(*fields) for fields in entries] for key, entries in patches.items()}
