"""Racing one graph in two real servers: stock ComfyUI, and one with the launcher."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from .harness import Contender, Pair, Row, Settings, race
from .prompt_graph import Graph
from .prompt_server import Server

Build = Callable[[Graph], dict[str, Any]]  # gives the inputs of `BenchResult`


class Client:
    """Runs one round after another, and keeps each one's seconds by stage."""

    def __init__(self, server: Server, build: Build, devices: str | None) -> None:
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


def race_servers(settings: Settings, job: str, stock: Client, launched: Client, pair: Pair | None = None) -> list[Row]:
    launched.warm_up()
    stock.warm_up()
    ours = Contender(f"{settings.workers} workers", launched.run, processes=settings.workers)
    rows = race(settings, job, Contender("stock ComfyUI", stock.run), ours, unequal=pair)
    rows[1].note = " ".join(launched.notices)
    return rows
