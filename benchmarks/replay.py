"""The speed-up of the released models on GPUs, projected from their shapes and stated speeds. Nothing is measured."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..models.costs import ltx_workload
from ..models.magi2 import costs
from ..models.magi2.config import PreviewConfig, RefinerConfig
from ..parallel.layout import Layout
from ..parallel.planner import Topology, Workload, choose_layout, estimate
from .report import table

# Sustained operations per second, bytes per second that each GPU sends while all do, and seconds per collective.
_MACHINES = {"PCIe": (150e12, 10e9, 50e-6), "NVLink": (500e12, 250e9, 25e-6)}


@dataclass(frozen=True)
class Projection:
    model: str
    link: str
    gpus: int
    speedup: float  # over one GPU that holds all the weights
    bytes_sent: float  # per GPU and step
    layout: str


def project() -> list[Projection]:
    rows = []
    for model, (work, experts) in _models().items():
        for link, speeds in _MACHINES.items():
            for gpus in (2, 4, 8):
                topology = Topology(*speeds, hosts=("",) * gpus)
                layout, _ = choose_layout("auto", work, topology)
                step = estimate(layout, work, topology)
                routed = costs.expert_bytes(experts, work, layout.workers) if experts else 0.0
                seconds = step.seconds + routed / topology.bandwidth  # none of the experts' traffic counts as hidden
                speedup = estimate(Layout(), work, topology).seconds / seconds
                rows.append(Projection(model, link, gpus, speedup, step.bytes_sent + routed, str(layout)))
    return rows


def as_text(rows: Sequence[Projection]) -> str:
    assumed = "; ".join(
        f"{link}: {flops / 1e12:g} TFLOP/s, {bandwidth / 1e9:g} GB/s, {latency * 1e6:g} us"
        for link, (flops, bandwidth, latency) in _MACHINES.items()
    )
    lines = [["", "link", "GPUs", "speed-up", "sent GB", "layout"]]
    lines += [[r.model, r.link, str(r.gpus), f"{r.speedup:.1f}x", f"{r.bytes_sent / 1e9:.1f}", r.layout] for r in rows]
    return f"PROJECTION of one sampling step, not a measurement. Assumed per GPU: {assumed}.\n{table(lines)}"


def _models() -> dict[str, tuple[Workload, PreviewConfig | None]]:
    sizes = {"heads": 32, "head_dim": 128, "blocks": 48, "audio_width": 2048, "element_size": 2}
    ltx = ltx_workload(1, 16 * 34 * 60, text_tokens=1024, audio_tokens=126, **sizes)
    preview, text_tokens, audio_tokens = PreviewConfig(), 1000, 250
    preview_tokens = math.prod((32, 32, 56)) + text_tokens + audio_tokens
    return {
        "LTX-2.5 1920x1088x121, CFG 1": (ltx, None),
        "MAGI-2 preview 540p": (costs.preview_workload(preview, preview_tokens), preview),
        "MAGI-2 refiner 1080p": (costs.refiner_workload(RefinerConfig(), (63, 68, 120), text_tokens), None),
    }
