"""One stage at a time on the scale models, as a prompt through real servers: stock ComfyUI beside the launcher.

A round is timed from posting the prompt to its end. It has a new seed, and the text of the round before.
"""

from __future__ import annotations

import sys

import torch

from ..comfyui.shared import installation
from .decode import on_gpu
from .harness import Pair, Row, Settings
from .prompt_client import Client, race_servers
from .prompt_server import serving

_HALF_SPEED = ("LTX first stage", "LTX second stage", "LTX seamless decode", "LTX tiled decode")


def run(settings: Settings) -> list[Row]:
    found = installation.find_installation()
    assert found is not None
    rows = []
    with serving(settings, found.root, False) as stock, serving(settings, found.root, True) as launched:
        installation.start(found.root, torch.device("cpu"), {})
        from .stage_jobs import JOBS

        pair = Pair(lambda: [*launched.worker_ids(), launched.process.pid, stock.process.pid], launched.measure_again)
        races: list[tuple[str, str, Pair | None]] = [(name, name, None) for name in JOBS]
        if sys.platform == "linux" and not on_gpu(settings) and settings.workers == 2 and not settings.throttle:
            races += [(f"{name}, one worker at half speed", name, pair) for name in _HALF_SPEED]
        for title, name, unequal in races:
            if settings.wants(title):
                build = JOBS[name](settings)
                clients = Client(stock, build, None), Client(launched, build, settings.devices)
                rows += race_servers(settings, title, *clients, unequal)
    return rows
