"""What `auto` would do on ten machines, by replaying the released model's operations. Nothing here is measured."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ..comfyui.shared import installation
from ..models.planning import plan_call
from ..parallel import graphs
from ..parallel.group import Group
from ..parallel.hooks import replaced
from ..parallel.layout import Layout, Mesh
from ..parallel.memory import GPU_RESERVE_BYTES
from ..parallel.weights.budget import Budget
from . import full_size
from .full_size import SIZES, Subject
from .harness import Settings
from .machines import MACHINES, Machine
from .replay import Player, replay
from .report import table
from .tape import Exchange, Tape

_STEPS = 8  # of the distilled model
_OUTSIDE_BLOCKS_BYTES = 900 * 10**6  # the embedders, which stay in 16 bits


@dataclass(frozen=True)
class Projection:
    model: str
    link: str  # the machine
    gpus: int
    speedup: float  # of auto, over the fastest card alone
    bytes_sent: float  # per GPU and step
    layout: str
    seconds: float
    estimate: float  # the planner's, in seconds
    best_seconds: float  # of all layouts that were tried
    best_layout: str


def run(settings: Settings) -> list[Projection]:
    """With ComfyUI's model where there is one, and otherwise with diffusers'."""
    if found := installation.find_installation():
        installation.start(found.root, torch.device("cpu"), {})
    ltx = full_size.in_comfyui if found else full_size.in_diffusers
    subjects = {f"LTX-2.5 in int8 at {size}": ltx(size) for size in SIZES}
    if found:
        subjects["MiniMax H3 in int8 at 480p"] = full_size.h3_in_comfyui()
    rows = []
    for model, subject in subjects.items():
        tape_of = functools.cache(functools.partial(record, subject))
        for name, machine in MACHINES.items():
            if settings.wants(f"{model}, {name}"):
                rows.append(_project(model, name, machine, subject, tape_of))
    return rows


def record(subject: Subject, layout: Layout, rank: int, with_graphs: bool = False) -> Tape:
    """With graphs, the call's start includes a first block, which also fills the buffers that all blocks read."""
    tape = Tape()
    mesh = Mesh.of(Group(tape, range(max(layout.ranks) + 1), rank, torch.device("meta")), layout)
    assert mesh is not None
    block, run = subject.block, subject.run
    if with_graphs and subject.captured:
        run = subject.captured()
        with replaced(graphs, "recorder_for", lambda _: tape), replaced(graphs, "same_bits", lambda *_: True), tape:
            run(mesh)  # records
            run(mesh)  # compares, but there are no values here
        tape.sections = [[]]
    with block.register_forward_pre_hook(tape.next_section), block.register_forward_hook(tape.next_section), tape:
        run(mesh)
    tape.sections[:-2] = [[event for section in tape.sections[:-2] for event in section]]
    return tape


def as_text(rows: Sequence[Projection]) -> str:
    lines = [["", "machine", "step s", "speed-up", "estimate/replay", "auto/best", "sent GB", "auto's layout"]]
    for row in rows:
        figures = row.seconds, row.speedup, row.estimate / row.seconds, row.seconds / row.best_seconds
        lines.append([row.model, row.link, *(f"{x:.2f}" for x in figures), f"{row.bytes_sent / 1e9:.1f}", row.layout])
    return f"PROJECTION of one step against the fastest card alone: a replay, not a measurement.\n{table(lines)}"


def _project(model: str, name: str, machine: Machine, subject: Subject, tape_of: Callable[..., Tape]) -> Projection:
    size, block_bytes = len(machine.cards), sum(weight.numel() for weight in subject.block.parameters())
    depth = subject.costs.work.blocks
    blocks = depth * block_bytes
    rooms = [machine.capacity(rank) - GPU_RESERVE_BYTES for rank in range(size)]

    def seconds(layout: Layout, with_graphs: bool = False) -> float:
        players = []
        for place, rank in enumerate(layout.ranks if size == 2 else layout.ranks[:1]):
            taped = (replace(layout, shares=()), 0) if layout.is_even else (layout, place)
            tape = tape_of(*taped, False)
            missing = blocks + _OUTSIDE_BLOCKS_BYTES + tape.peak - rooms[rank]
            if missing > blocks - 2 * block_bytes:
                return math.inf
            if with_graphs and missing > 0:
                return seconds(layout)
            players.append(Player(rank, tape_of(*taped, with_graphs), max(missing, 0) / depth))
        return replay(machine, players, depth - with_graphs)

    def warm_seconds(layout: Layout) -> float:
        return seconds(layout, subject.share_saved(layout, subject.costs.work, machine.topology) > 0)

    whole, least = _OUTSIDE_BLOCKS_BYTES + blocks, _OUTSIDE_BLOCKS_BYTES + 2 * block_bytes
    budgets = [Budget(room, whole, least, blocks, blocks, blocks, depth) for room in rooms]
    costs = replace(subject.costs, work=subject.as_planned(subject.costs.work, machine.topology, _STEPS))
    choice = plan_call(costs, budgets, machine.topology, "auto", "auto").choice
    tried = [layout for layout in _layouts(machine) if costs.work.can_relay or not layout.relay]
    auto, times = choice.layout, {layout: warm_seconds(layout) for layout in (*tried, choice.layout)}
    best = min(times, key=times.__getitem__)
    alone = min(seconds(layout) for layout in times if layout.workers == 1)
    events = tape_of(replace(auto, shares=()) if auto.is_even else auto, 0, False).sections[1]
    sent = depth * sum(event.sent for event in events if isinstance(event, Exchange))
    figures = times[auto], choice.seconds, times[best]
    return Projection(model, name, size, alone / times[auto], sent, str(auto), *figures, str(best))


def _layouts(machine: Machine) -> Iterator[Layout]:
    """A grid, drawn up without the planner."""
    size, speeds = len(machine.cards), [card.teraflops for card in machine.cards]
    yield from (Layout(shares=(0,) * rank + (1,)) for rank in range(2))
    fair = 5 * round(20 * speeds[0] / sum(speeds))
    cuts = [(first, 100 - first) for first in (fair - 5, fair, fair + 5)] if len(set(speeds)) > 1 else [()]
    for used in (count for count in (2, 4, 6, 8) if count <= size):
        for chunks in (1, 2, 4, 8) if size == 2 else (1, 2):
            for shares in cuts:
                yield Layout(ring=used, chunks=chunks, relay=True, shares=shares)
                for ring in (count for count in (1, 2, 4, 8) if used % count == 0):
                    yield Layout(ring=ring, ulysses=used // ring, chunks=chunks, shares=shares)
