"""The one place where the pack imports a module by its name.

It does so for an optional kernel or library, for a model family or a command that it finds by its folder, for
ComfyUI's modules in a worker, and for the module that a patch's code came from. No name comes from a workflow.
"""

from __future__ import annotations

from importlib import import_module, metadata, util

__all__ = ["import_module", "installed_version", "is_importable"]


def is_importable(name: str) -> bool:
    return util.find_spec(name) is not None


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
