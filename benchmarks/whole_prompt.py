"""Whole prompts on the scale models through real servers: stock ComfyUI beside one with the launcher.

Each round has a new text, image and seed. A family is a module beside this one, named in `FAMILIES`, with
`write(models, scale)` for its files, and `build(graph, scale)`, which gives the links to its `images` and `audio`.
`scale` is the released width over the models' own: 1 on GPUs, 4 on CPUs, and more for a check that the job runs.
"""

from __future__ import annotations

import importlib
import statistics
from functools import partial

import numpy as np
import torch
from PIL import Image

from ..comfyui.shared import installation
from .harness import Row, Settings
from .prompt_client import Client, race_servers
from .prompt_server import serving

FAMILIES = {"LTX": "prompt_ltx", "Wan": "prompt_wan", "H3": "prompt_h3"}


def run(settings: Settings) -> list[Row]:
    jobs = {job: name for family, name in FAMILIES.items() if settings.wants(job := f"{family} whole prompt")}
    if not jobs:
        return []
    found = installation.find_installation()
    assert found is not None
    rows = []
    with serving(settings, found.root, False) as stock, serving(settings, found.root, True) as launched:
        installation.start(found.root, torch.device("cpu"), {})
        for number in range(settings.repeats + 2):
            pixels = np.random.default_rng(number).integers(0, 256, (22, 40, 3), np.uint8)
            Image.fromarray(pixels).resize((640, 352)).save(settings.folder / "input" / f"{number}.png")
        for job, name in jobs.items():
            family = importlib.import_module(f"{__package__}.{name}")
            family.write(settings.folder / "models", settings.divisor)
            build = partial(family.build, scale=settings.divisor)
            rows += _race(settings, job, Client(stock, build, None), Client(launched, build, settings.devices))
    return rows


def _race(settings: Settings, job: str, stock: Client, launched: Client) -> list[Row]:
    """Two rows for the whole prompt, and two for each stage."""
    rows = race_servers(settings, job, stock, launched)
    for stage in filter(None, stock.rounds[0]):
        before, after = ([each[stage] for each in client.rounds[1:]] for client in (stock, launched))
        ratios = [first / second for first, second in zip(before, after, strict=True)]
        spread = min(ratios), max(ratios)
        name, share = f"{job}, {stage}", f"{statistics.median(before) / rows[0].seconds:.0%} of the prompt"
        rows += [
            Row(name, rows[0].contender, statistics.median(before), 1, (1, 1), None, note=share),
            Row(name, rows[1].contender, statistics.median(after), statistics.median(ratios), spread, None),
        ]
    return rows
