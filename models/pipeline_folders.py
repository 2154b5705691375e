"""Finding pipeline folders and telling their families apart."""

from __future__ import annotations

import os
from pathlib import Path

from ..parallel.files import FileRef
from .libraries import require_libraries
from .magi2.latents import FRAMES_PER_LATENT
from .pipeline import Pipeline, Settings, require_grid

# Enough for "owner/name" and for a Hugging Face cache, without walking a whole disk that is linked in.
_DEPTH = 4
_LTX_FRAMES_PER_LATENT = 8


def open_pipeline(folder: FileRef) -> Pipeline:
    """Detect the family and check that the folder is whole. No weights are read."""
    path = Path(folder["path"])
    if not path.is_dir():
        raise ValueError(
            f"{path} is a file, not a pipeline's folder. "
            "For a single-file checkpoint use ComfyUI's own loaders, followed by the Splitreel Launcher."
        )
    require_libraries()
    if _is_magi2(path):
        from .magi2.pipeline import Magi2Pipeline

        return Magi2Pipeline(folder)
    if _is_diffusers(path):
        from .diffusers_ltx.pipeline import LtxPipeline

        return LtxPipeline(folder)
    nearby = [path.parent] if _is_pipeline(path.parent) else [path / name for name in find_pipelines(path)]
    raise ValueError(
        f"{path} is not a pipeline: it has neither model_index.json (LTX in diffusers format) nor preview/ (MAGI-2). "
        + (f"Did you mean {nearby[0]}?" if nearby else "Download the whole repository into it.")
    )


def check_frames(path: Path, frames: int) -> None:
    """Refuse a length that the pipeline in this folder cannot make, without the seconds that opening it takes."""
    require_grid("frames", frames, FRAMES_PER_LATENT if _is_magi2(path) else _LTX_FRAMES_PER_LATENT, 1)


def download_pipeline(repository: str, settings: Settings, refining: bool) -> Path:
    """Fetch what a run needs of a Hugging Face repository into the hub's cache, or find it there.

    The configs come first, so that `settings` which the model cannot take are refused before its weights are fetched.
    """
    require_libraries()
    import huggingface_hub

    try:
        folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=["*.json"]))
        if _is_diffusers(folder):
            from .diffusers_ltx import recipe
            from .diffusers_ltx.folder import detect_family, files_to_download, read_schedule

            recipe.for_model(detect_family(folder), read_schedule(folder / "scheduler")).resolve(settings)
            patterns = files_to_download(folder, refining)
        elif _is_magi2(folder):
            from .magi2.clip import preview_settings
            from .magi2.config import Sampling

            preview_settings(settings, Sampling())
            patterns = None
        else:
            raise ValueError(
                f"{repository} is neither LTX in diffusers format (it has no model_index.json) nor MAGI-2."
            )
        # A snapshot's folder is named after its commit.
        return Path(huggingface_hub.snapshot_download(repository, revision=folder.name, allow_patterns=patterns))
    except (OSError, huggingface_hub.errors.HFValidationError) as error:
        raise ValueError(
            f"{repository} is not a folder, and could not be fetched from Hugging Face ({str(error).splitlines()[0]}). "
            "Check the name and the network; a gated repository needs `hf auth login`."
        ) from error


def find_pipelines(root: Path) -> list[str]:
    """The pipeline folders below `root`, as relative names with forward slashes."""
    found = []
    for parent, children, _ in os.walk(root, followlinks=True):
        name = Path(parent).relative_to(root)
        if is_pipeline := bool(name.parts) and _is_pipeline(Path(parent)):
            found.append(name.as_posix())
        children[:] = [] if is_pipeline or len(name.parts) >= _DEPTH else [c for c in children if c[0] != "."]
    return sorted(found)


def _is_magi2(path: Path) -> bool:
    return os.path.isdir(path / "preview") and not _is_diffusers(path)


def _is_diffusers(path: Path) -> bool:
    return os.path.isfile(path / "model_index.json")


def _is_pipeline(path: Path) -> bool:
    return _is_magi2(path) or _is_diffusers(path)
