"""One guided step of MAGI-2's preview and of its refiner, on the workers against one process."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..models.magi2.config import read_config
from ..models.magi2.latents import grid_of
from ..models.magi2.preview import Preview
from ..models.magi2.refiner import Refiner
from ..models.magi2.split import Conditioning, join_velocities
from ..models.magi2.window import block_order
from ..models.magi2.workers import Workers
from ..models.runner import TransformerRunner
from ..parallel.files import FileRef, file_ref
from ..workers.worker.context import WorkerContext
from .harness import Contender, Row, Settings, race

# The released architecture at an eighth of its width. The MLPs keep their proportions, and the window its size.
_TEXT_WIDTH = 640
_COMMON = {"hidden_size": 384, "head_dim": 64, "text_in_channels": _TEXT_WIDTH}
_EXPERTS = {
    "moe_layers": [1, 2, 3],
    "num_heads": 4,
    "num_experts": 32,
    "expert_intermediate_size": 160,
    "shared_expert_intermediate_size": 160,
    "modality_specific_expert_intermediate_size": 160,
}
_PREVIEW = {**_COMMON, "num_layers": 4, "num_query_groups": 6, "mm_layers": [0], "moe_config": _EXPERTS}
_REFINER = {**_COMMON, "num_layers": 3, "num_query_groups": 2, "mm_layers": [0]}
_PREVIEW_GRID, _REFINER_GRID = (8, 16, 28), (8, 24, 40)
_AUDIO_TOKENS, _TEXT_TOKENS, _TIMESTEP = 58, (160, 120), 700
# "auto" gives each guidance branch its own workers where it can. Ulysses is what further workers add to that.
_LAYOUTS = ("auto", "ulysses")


def run(settings: Settings) -> list[Row]:
    generator = torch.Generator().manual_seed(0)
    folder = _write_model(settings.folder / "magi2", generator)
    draw = partial(torch.randn, generator=generator)
    texts = [draw(length, _TEXT_WIDTH) for length in _TEXT_TOKENS]
    rows = []
    if settings.wants(job := "MAGI-2 preview step, 448x256x29"):
        rows += _race_preview(settings, job, folder, draw(48, *_PREVIEW_GRID), draw(_AUDIO_TOKENS, 64), texts)
    if settings.wants(job := "MAGI-2 refiner step, 640x384x29"):
        rows += _race_refiner(settings, job, folder, draw(48, *_REFINER_GRID), texts)
    return rows


def _race_preview(
    settings: Settings, name: str, folder: FileRef, video: Tensor, audio: Tensor, texts: list[Tensor]
) -> list[Row]:
    conditioning: Conditioning = {"texts": texts, "images": [], "markers": []}
    job = WorkerContext.alone(settings.device)
    model = TransformerRunner(
        job, {"adapter": "models.magi2.denoisers:PreviewAdapter", "source": {"folder": folder, "is_even": True}}
    )
    inputs = {"video": video, "audio": audio, "conditioning": conditioning, "timestep": _TIMESTEP}

    def alone() -> list[Tensor]:
        return join_velocities([model.forward(job, inputs)], len(texts), grid_of(video))

    def split(workers: Workers) -> list[Tensor]:
        return workers.predict_preview(conditioning, [video[None], audio[None]], _TIMESTEP)

    return _race(settings, name, folder, alone, split)


def _race_refiner(settings: Settings, name: str, folder: FileRef, video: Tensor, texts: list[Tensor]) -> list[Row]:
    job, grid = WorkerContext.alone(settings.device), grid_of(video)
    model = TransformerRunner(job, {"adapter": "models.magi2.denoisers:RefinerAdapter", "source": folder})
    window = read_config(Path(folder["path"])).refiner.window

    def alone() -> list[Tensor]:
        passes = model.forward(job, {"video": video, "audio": torch.empty(0, 64), "texts": texts})
        order = block_order(grid, window).to(job.device)
        return join_velocities([passes], len(texts), grid, order)[:1]

    return _race(settings, name, folder, alone, lambda workers: workers.predict_refiner(texts, [video[None]]))


def _race(
    settings: Settings,
    name: str,
    folder: FileRef,
    alone: Callable[[], list[Tensor]],
    split: Callable[[Workers], list[Tensor]],
) -> list[Row]:
    config = read_config(Path(folder["path"]))
    contenders = []
    for layout in _LAYOUTS:
        workers = Workers(folder, config, settings.parallel_config(layout=layout))
        contenders.append(Contender(f"Splitreel, {layout}", partial(split, workers), workers.parallel_config))
    return race(settings, name, Contender("one process", alone), *contenders)


def _write_model(folder: Path, generator: torch.Generator) -> FileRef:
    """Both transformers with random weights, in the released layout and dtypes."""
    (folder / "configs").mkdir(parents=True)
    (folder / "configs" / "magi2_preview.json").write_text(json.dumps({"arch_config": _PREVIEW}))
    (folder / "configs" / "magi2_refiner.json").write_text(json.dumps({"magi2_refiner_arch_config": _REFINER}))
    config = read_config(folder)
    with torch.device("meta"):
        models = {"preview": Preview(config.preview), "refiner": Refiner(config.refiner)}
    for name, model in models.items():
        # Small enough to keep values near 1, and the router's biases from sending every token to the same experts.
        tensors = {
            key: torch.randn(weight.shape, generator=generator).mul_(0.03).to(weight.dtype)
            for key, weight in model.state_dict().items()
        }
        (folder / name).mkdir()
        save_file(tensors, folder / name / "model.safetensors")
    return file_ref(folder)
