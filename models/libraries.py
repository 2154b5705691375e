"""The libraries that pipelines need. Stock graphs work without them, so a ComfyUI may well lack them."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from packaging.version import Version

from ..parallel.imports import installed_version

OLDEST = {"diffusers": "0.43", "transformers": "5", "accelerate": "1.0", "peft": "0.17"}
_OLDEST_PYTHON = (3, 11)  # diffusers' own limit


def installed_versions() -> dict[str, str | None]:
    return {name: installed_version(name) for name in OLDEST}


def shortfall(versions: Mapping[str, str | None]) -> tuple[str, str] | None:
    """What pipelines lack with these versions installed, and the fix."""
    lacking = [name for name in OLDEST if Version(versions[name] or "0").release < Version(OLDEST[name]).release]
    if not lacking:
        return None
    states = [f"{name} is {versions[name] or 'missing'}" for name in lacking]
    what = f"Pipelines need a library that is missing or too old: {', '.join(states)}. Stock graphs do not."
    if sys.version_info < _OLDEST_PYTHON:
        return what, "Those libraries need Python 3.11 or later, so use a newer Python."
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    requirements = [f'"{name}>={OLDEST[name]}"' for name in lacking]
    command = " ".join([python, *["-s"] * sys.flags.no_user_site, "-m pip install", *requirements])
    return what, f"Run this, which may upgrade libraries that other packs use, and then restart:\n{command}"


def require_libraries() -> None:
    if found := shortfall(installed_versions()):
        raise RuntimeError(" ".join(found))
