"""One rank's share of a step of LTX-2.5 for 2, 4 and 8 ranks, on a single card, eager and from graphs, beside stock.

Nothing travels: what a rank would receive is zeros. So these are the times of a rank whose link costs nothing. Four
blocks with random weights are passed through twelve times, which fits a small card and launches what 48 would.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..comfyui.shared import installation
from ..parallel.attention.chooser import Kernels
from ..parallel.graphs import same_bits
from ..parallel.group import Group
from ..parallel.layout import Layout, Mesh
from ..parallel.links import Transfers
from .full_size import AUDIO_TOKENS, BLOCKS, SIZES, TEXT_TOKENS
from .harness import Settings
from .report import table

_DISTINCT_BLOCKS = 4


@dataclass(frozen=True)
class Share:
    size: str
    ranks: int  # 1 is stock
    eager_seconds: float
    replayed_seconds: float
    graph_bytes: int
    fault: str | None


class _SilentLink:
    name = "silent"

    def start(self, sends: Transfers, recvs: Transfers) -> Callable[[], None]:
        for _, target in recvs:
            target.zero_()
        return lambda: None

    def mark(self) -> None:
        return None


def run(settings: Settings) -> list[Share]:
    found, device = installation.find_installation(), settings.device
    assert found is not None
    installation.start(found.root, device, {"use_pytorch_cross_attention": True})
    from ..comfyui.families.ltx import tiny
    from ..comfyui.families.ltx.transformer import Ltx
    from ..comfyui.worker.captured import Call, CapturedBlocks
    from ..comfyui.worker.splitter import Splitter

    is_full = device.type == "cuda"
    dtype = torch.bfloat16 if is_full else torch.float32
    changes = tiny.FULL_SIZE | {"num_layers": _DISTINCT_BLOCKS, "connector_num_layers": 1} if is_full else {}
    network = tiny.empty_transformer("2.5", dtype, device, **changes).requires_grad_(False)
    for weight in network.parameters():
        weight.normal_(std=0.01)
    family, noise = Ltx(network), partial(torch.randn, dtype=dtype, device=device)
    splitter, kernels, sigma = Splitter(family), Kernels(), torch.tensor([0.5], device=device)
    network.transformer_blocks.extend(family.blocks * (BLOCKS // _DISTINCT_BLOCKS - 1) * is_full)

    def share(size: str, ranks: int, arguments: dict[str, Any]) -> Share:
        mesh, graphs = Mesh.of(Group(_SilentLink(), range(ranks), 0, device), Layout(ulysses=ranks)), CapturedBlocks()

        def eager() -> Any:
            inputs: dict[str, Any] = arguments | {"transformer_options": {}}
            return splitter.run(inputs, mesh, kernels) if mesh and ranks > 1 else family.forward(inputs)

        def replayed() -> Any:
            with graphs.applied(splitter, Call(device, size, share_saved=1.0)):
                return eager()

        seconds = [_warm_seconds(step, device, settings.repeats) for step in (eager, replayed)]
        fault = graphs.fault or (None if same_bits(eager(), replayed()) else "the step has other bits")
        return Share(size, ranks, seconds[0], seconds[1], graphs.held_bytes, fault)

    rows = []
    for size, latent in ({name: SIZES[name] for name in ("360p", "720p")} if is_full else {"tiny": (2, 3, 4)}).items():
        text = noise(1, TEXT_TOKENS if is_full else 8, tiny.text_width(network))
        call = {"x": [noise(1, 128, *latent), noise(1, 8, AUDIO_TOKENS, 16)], "context": text, "attention_mask": None}
        rows += [share(size, ranks, call | {"timestep": sigma, "a_timestep": sigma}) for ranks in (1, 2, 4, 8)]
    return rows


def as_text(rows: Sequence[Share]) -> str:
    stock = {row.size: row.eager_seconds for row in rows if row.ranks == 1}
    lines = [["", "ranks", "eager ms", "graphs ms", "stock/eager", "stock/graphs", "graphs' MB", "fault"]]
    for row in rows:
        times = row.eager_seconds, row.replayed_seconds
        figures = [*(f"{1000 * each:.1f}" for each in times), *(f"{stock[row.size] / each:.2f}" for each in times)]
        lines.append([row.size, str(row.ranks), *figures, f"{row.graph_bytes / 1e6:.0f}", row.fault or ""])
    return f"One rank's share of a step, without its transfers. One rank, eager, is stock.\n{table(lines)}"


def _warm_seconds(step: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median, after the calls that choose kernels, record and compare."""
    times = []
    for _ in range(3 + repeats):
        start = time.perf_counter()
        step()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])
