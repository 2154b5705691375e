"""The scale model's first stage behind a text encoder that takes 15 s, from a cold start, launched and stock.

.venv/bin/python tests/bench_first_prompt.py
"""

import tempfile
from pathlib import Path

from splitreel.benchmarks.harness import Contender, Settings, race
from splitreel.benchmarks.launch import KEEP_FREED_MEMORY
from support.comfy_server import ComfyServer
from support.graphs import LtxGraph, error

SETTINGS = {"OMP_NUM_THREADS": "1", "SPLITREEL_THREADS": "1"} | KEEP_FREED_MEMORY


def first_prompt(server, name, launcher):
    """The encoder runs before the model is even loaded, and keeps a core busy."""
    server.post("/splitreel/stop")
    graph = LtxGraph("2.5")
    graph.positive = graph.negative = graph.make("stock.scale:slow_text", seconds=15)
    graph.model = graph.make("stock.scale:load_after", graph.positive)
    graph.model = graph.SplitreelLauncher(model=graph.model, **launcher) if launcher else graph.model
    graph.keep(graph.sample(graph.empty(352, 160, 121), steps=8, cfg=1.0)[0], name)
    server.run(graph.prompt)


def main():
    flags = ["--use-pytorch-cross-attention", "--cache-none"]
    with tempfile.TemporaryDirectory() as base, ComfyServer(Path(base), flags, SETTINGS) as server:
        server.call("stock.scale:write")
        baseline = Contender("stock", lambda: first_prompt(server, "stock", None))
        launched = Contender("launched", lambda: first_prompt(server, "launched", {"devices": "cpu:2"}), processes=2)
        stock, ours = race(Settings("cpu:2", repeats=3), "first prompt", baseline, launched)
        speed = f"{ours.speedup:.2f}x ({ours.spread[0]:.2f}-{ours.spread[1]:.2f})"
        difference = error(server, "launched", "stock")
        print(f"stock {stock.seconds:.1f} s, launched {ours.seconds:.1f} s: {speed}, error {difference:.0e}")


if __name__ == "__main__":
    main()
