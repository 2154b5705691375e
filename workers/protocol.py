"""All that crosses between the caller and a worker: the messages, and the deadlines that both ends keep to.

The caller sends each worker one `Job` at a time, and gets one `Reply` for it. `Beat`, `Note` and `Piece` may come
before that. A job is cancelled by `Cancel`, which every worker answers with `Held`, and then `StopAt`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

import torch

from .. import __version__
from ..parallel.packet import record
from ..parallel.timings import Timing
from ..parallel.topology import Topology
from ..parallel.variables import variables

# In a call's arguments, text that starts with this names a value that the worker has kept.
KEPT_PREFIX = "\0kept:"

State = Literal["starting", "idle", "loading", "busy", "waiting"]


class Hello(TypedDict, total=False):
    """A worker's first message. It is a plain dictionary, so that any version can read it and name a mismatch."""

    token: str  # this and the rank come from a worker that the caller started
    rank: int
    host: str  # these come from a worker on a further host
    index: int
    workers: int
    device: str
    versions: dict[str, str]


@record
class Admission:
    refusal: str | None = None


@record
class Join:
    """A pool's first job: link up with the other ranks, and profile the device. Its result is `WorkerFacts`."""

    rank: int
    hosts: list[str]  # by rank
    backend: str
    store: tuple[str, int] | None  # where the ranks meet, for NCCL and gloo
    region: str  # names the shared memory, for that backend
    address: str | None  # to listen on; None for the one that reaches the caller
    sharers: int  # workers on this device


@record
class OnPipe:
    """Stands for an argument of type bytes, which follows on the worker's standard input.

    So a pickle passes only from a process to its own children, and never through a socket.
    """

    size: int


@record
class Arguments:
    values: dict[str, Any]  # by name; what a worker keeps stands here as its name
    new: dict[str, Any]  # values to keep from now on
    kept: list[str]  # the names of all that are still needed


@record
class Call:
    """Run a method of the runner `key`, which the class `factory` builds from `source` if the worker lacks it."""

    key: str
    factory: str
    source: Any  # None for a runner that the workers have
    method: str
    arguments: Arguments
    drop: list[str]  # runners to release first
    weights: str  # the user's wishes
    layout: str
    kernel: str
    reserve_bytes: int  # of each device, for other programs


@record
class Profile:
    """Measure the devices, the links and the attention kernels, to keep the figures. Its result is `WorkerFacts`."""

    tells_alike_apart: bool  # by a longer test; otherwise a host's devices of one kind count as equally fast


@record
class UseSpeeds:
    """Plan with these kept figures from now on. Its result is `WorkerFacts`."""

    topology: Topology
    kernels: list[str]


@record
class Import:
    """Import the libraries of a runner that is soon to be built."""

    factory: str
    source: Any


@record
class Offload:
    gpu: int | None  # of the caller's; None for every worker
    num_bytes: int | None  # that should be free afterwards; None for as many as can be


@record
class Drop:
    keys: list[str]


Request = Join | Profile | UseSpeeds | Import | Call | Offload | Drop


@record
class Job:
    number: int
    request: Request


@record
class Cancel:
    job: int


@record
class StopAt:
    checkpoint: int


@record
class Ping:
    """Tells a further host that the caller is alive."""


@record
class Beat:
    job: int = -1
    state: State = "starting"
    progress: int = 0  # grows as the job goes on
    wait_seconds: float = 0.0
    memory: int = 0


@record
class Note:
    topic: str
    text: str


@record
class Piece:
    job: int
    value: Any


@record
class Held:
    job: int
    passed: int  # checkpoints


@record
class Failure:
    kind: str
    text: str
    trace: str
    out_of_memory: bool
    device_fault: bool


class Cost(TypedDict):
    """Of one job on one rank. The two dictionaries go by kind of collective."""

    seconds: float
    wait_seconds: float
    collectives: dict[str, int]
    bytes_sent: dict[str, int]
    uploaded_bytes: int
    checkpoints: int
    peak_bytes: int


@record
class Reply:
    job: int
    result: Any
    failure: Failure | None
    idle: bool  # the job left this rank out
    sent: dict[int, int]  # messages, by peer
    received: dict[int, int]
    missing_bytes: dict[str, int]  # for every runner: its weights that are not on the device
    kernels: list[str]  # that ran, and why
    cost: Cost
    timing: Timing


FromWorker = Beat | Note | Piece | Held | Reply


@record
class WorkerFacts:
    link: str
    topology: Topology
    host_links: dict[str, float]  # bytes per second from each further host
    kernels: list[str]  # the exact ones that run on the device; once they are measured, the fastest first
    kernel: str  # the first choice, and why
    name: str  # of the device
    total_memory: int


def versions() -> dict[str, str]:
    """What must agree between hosts."""
    return {"Splitreel": __version__, "torch": torch.__version__.partition("+")[0]}


def _seconds(name: str, default: float) -> Any:
    def read() -> float:
        variable = f"SPLITREEL_{name}_SECONDS"
        try:
            value = float(variables.get(variable) or default)
        except ValueError:
            value = math.nan
        if not 0 < value < math.inf:
            raise ValueError(f"{variable} must be a positive number of seconds, not {variables[variable]}.")
        return value

    return field(default_factory=read)


@dataclass
class Deadlines:
    start: float = _seconds("START", 180)  # for local workers to import torch and report
    hosts: float = _seconds("HOSTS", 30)  # for a cluster's other hosts to report
    link: float = _seconds("LINK", 120)  # for the start-up check, and while every working rank waits for another
    silence: float = _seconds("SILENCE", 20)  # for any sign of life from a worker
    progress: float = _seconds("PROGRESS", 1800)  # for any rank to finish a block, a tile or a load
    grace: float = _seconds("GRACE", 8)  # after one rank's error, for the others to raise the same
