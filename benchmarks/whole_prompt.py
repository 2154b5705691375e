"""Whole prompts on the scale models through real servers: stock ComfyUI beside one with the launcher.

Each round has a new text, image and seed. A family is a module beside this one, named in `FAMILIES`, with
`write(models, scale)` for its files, and `build(graph, scale)`, which gives the links to its `images` and `audio`.
`scale` is the released width over the models' own: 1 on GPUs, 4 on CPUs, and more for a check that the job runs.
"""

from __future__ import annotations

import importlib
import statistics
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..comfyui.shared import installation
from .harness import Contender, Row, Settings, race
from .prompt_graph import Graph
from .prompt_server import Server, serving

FAMILIES = {"LTX": "prompt_ltx", "Wan": "prompt_wan", "H3": "prompt_h3"}
_TINY_SCALE = 32


def run(settings: Settings) -> list[Row]:
    jobs = {job: name for family, name in FAMILIES.items() if settings.wants(job := f"{family} whole prompt")}
    if not jobs:
        return []
    found = installation.find_installation()
    assert found is not None
    scale = _TINY_SCALE if settings.tiny else 1 if settings.device.type == "cuda" else 4
    rows = []
    with serving(settings, found.root, False) as stock, serving(settings, found.root, True) as launched:
        installation.start(found.root, torch.device("cpu"), {})
        for number in range(settings.repeats + 2):
            pixels = np.random.default_rng(number).integers(0, 256, (22, 40, 3), np.uint8)
            Image.fromarray(pixels).resize((640, 352)).save(settings.folder / "input" / f"{number}.png")
        for job, name in jobs.items():
            family = importlib.import_module(f"{__package__}.{name}")
            family.write(settings.folder / "models", scale)
            build = partial(family.build, scale=scale)
            rows += _race(settings, job, _Client(stock, build, None), _Client(launched, build, settings.devices))
    return rows


class _Client:
    """Runs one round after another, and keeps each one's seconds by stage."""

    def __init__(self, server: Server, build: Callable[[Graph], dict[str, Any]], devices: str | None) -> None:
        self._server, self._build, self._devices = server, build, devices
        self.rounds: list[Counter[str]] = []
        self.notices: list[str] = []

    def warm_up(self) -> None:
        """A small video. While the workers start, ComfyUI's process encodes the text, so this round is not compared."""
        self._server.wait_until_up()
        self._run(Graph(0, self._devices, is_small=True), keep=False)

    def run(self) -> Any:
        is_compared = not self.rounds
        self.rounds.append(self._run(Graph(len(self.rounds) + 1, self._devices, is_small=False), is_compared))
        return torch.load(self._server.folder / "result.pt", weights_only=True) if is_compared else None

    def _run(self, graph: Graph, keep: bool) -> Counter[str]:
        results = self._build(graph)
        graph.stage = ""
        graph.BenchResult(**results, keep=keep)
        by_node, self.notices = self._server.run(graph.prompt)
        by_stage: Any = Counter(dict.fromkeys(graph.stages.values(), 0))
        for node_id, seconds in by_node.items():
            by_stage[graph.stages.get(node_id, "")] += seconds
        return Counter(by_stage)


def _race(settings: Settings, job: str, stock: _Client, launched: _Client) -> list[Row]:
    """Two rows for the whole prompt, and two for each stage."""
    launched.warm_up()
    stock.warm_up()
    ours = Contender(f"{settings.workers} workers", launched.run, processes=settings.workers)
    rows = race(settings, job, Contender("stock ComfyUI", stock.run), ours)
    rows[1].note = " ".join(launched.notices)
    for stage in filter(None, stock.rounds[0]):
        before, after = ([each[stage] for each in client.rounds[1:]] for client in (stock, launched))
        ratios = [first / second for first, second in zip(before, after, strict=True)]
        name, share = f"{job}, {stage}", f"{statistics.median(before) / rows[0].seconds:.0%} of the prompt"
        rows += [
            Row(name, rows[0].contender, statistics.median(before), 1, (1, 1), None, note=share),
            Row(name, ours.name, statistics.median(after), statistics.median(ratios), (min(ratios), max(ratios)), None),
        ]
    return rows
