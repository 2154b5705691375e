"""Playing tapes against a machine's figures, event by event. It shares no formula with the planner.

Each rank has a host that queues work, and a device that does it in order. A launch takes the longer of its arithmetic
and its memory traffic. An exchange starts once all devices have got to it and the link is free. Weights that do not fit
are uploaded a block ahead, in the time that exchanges leave on the link. A graph costs the host one launch and a little
for each kernel, and the device as much as its launches would.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .machines import COLLECTIVE_SECONDS, GRAPH_NODE_SECONDS, LAUNCH_SECONDS, LOOKUP_SECONDS, SUSTAINED, Machine
from .tape import Event, Exchange, Graph, Launch, Tape, Wait

_SHORTEST_KERNEL_SECONDS = 3e-6
_WIRE_SECONDS = 20e-6

_Link = list[tuple[float, float]]  # when each exchange began and ended


@dataclass
class Player:
    """One rank."""

    rank: int
    tape: Tape  # of a call with one block
    upload_bytes: float  # per block
    host: float = 0.0  # the clocks
    device: float = 0.0


def replay(machine: Machine, players: Sequence[Player], blocks: int) -> float:
    """The seconds of a call. Ranks that do the same on like cards need only one player between them."""
    link: _Link = []
    _play(machine, players, 0, link)
    for _ in range(blocks):
        first, began = len(link), [player.device for player in players]
        _play(machine, players, 1, link)
        for player, start in zip(players, began, strict=True):
            arrival = start + player.upload_bytes / machine.upload_rate(player.rank)
            for begin, end in link[first:] if player.upload_bytes else ():
                arrival += end - begin if begin < arrival else 0.0
            player.device = max(player.device, arrival)
    _play(machine, players, 2, link)
    return max(player.device for player in players)


def _play(machine: Machine, players: Sequence[Player], section: int, link: _Link) -> None:
    """All ranks make the same exchanges and waits in the same order, with launches of their own between."""
    positions = [iter(player.tape.sections[section]) for player in players]
    for player in players:
        player.host += LOOKUP_SECONDS * any(isinstance(event, Graph) for event in player.tape.sections[section])
    while True:
        events: list[Event] = []
        for player, position in zip(players, positions, strict=True):
            for event in position:
                if isinstance(event, Launch):
                    _launch(machine, player, [event], LAUNCH_SECONDS)
                elif isinstance(event, Graph):
                    _launch(machine, player, event.launches, LAUNCH_SECONDS + len(event.launches) * GRAPH_NODE_SECONDS)
                else:
                    events.append(event)
                    break
        if not events:
            return
        if isinstance(events[0], Wait):
            for player in players:
                player.device = max(player.device, link[-1 - events[0].back][1])
                # Without NCCL it is the host that waits.
                player.host = max(player.host, link[-1 - events[0].back][1] * (machine.system == "Windows"))
        else:
            _exchange(machine, players, [event for event in events if isinstance(event, Exchange)], link)


def _launch(machine: Machine, player: Player, launches: Sequence[Launch], host_seconds: float) -> None:
    card = machine.cards[player.rank]
    player.host += host_seconds
    player.device = max(player.device, player.host)
    for launch in launches:
        seconds = max(launch.flops / card.teraflops / 1e12, launch.bytes_moved / card.memory_rate / 1e9) / SUSTAINED
        player.device += max(seconds, _SHORTEST_KERNEL_SECONDS)


def _exchange(machine: Machine, players: Sequence[Player], exchanges: list[Exchange], link: _Link) -> None:
    for player, exchange in zip(players, exchanges, strict=True):
        player.host += COLLECTIVE_SECONDS + exchange.messages * LAUNCH_SECONDS
    begin = max(*(max(player.host, player.device) for player in players), link[-1][1] if link else 0.0)
    most_bytes = max(max(exchange.sent, exchange.received) for exchange in exchanges)
    link.append((begin, begin + _WIRE_SECONDS + most_bytes / machine.link / 1e9))
