"""What lives on a worker, and what it is given for each call."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ...parallel import memory
from ...parallel.attention.chooser import Kernels
from ...parallel.files import FileRef, Stamps, locate
from ...parallel.group import Group
from ...parallel.imports import import_module
from ...parallel.topology import Topology

_PACKAGE = __name__.rsplit(".", 3)[0]


class ModelRunner:
    """A model on one worker. Every rank builds its own from the same source, and runs the same calls.

    A call is `method(ctx, **arguments)` for any public method, under `torch.inference_mode`. Arguments arrive on the
    CPU. Workers can be replaced between any two calls, so a runner keeps only what a call can rebuild.
    """

    lora_files: Stamps | None = None  # that it has mapped beside those which it was built from
    leaves_last = False  # when room is short, its weights stay while other runners have any to give up

    def __init__(self, ctx: WorkerContext, source: Any) -> None:
        pass

    @classmethod
    def import_libraries(cls, ctx: WorkerContext, source: Any) -> None:
        """Runs before the constructor, for large imports that cannot stand at the top of the module."""

    @property
    def held_bytes(self) -> int:
        """What it holds of the device between calls."""
        return 0

    @property
    def missing_bytes(self) -> int:
        """The weights that its next call would bring to the device, given room."""
        return 0

    def offload(self, num_bytes: int | None = None) -> None:
        """Leave so many bytes of the device to others, or all. The next call brings back what it needs.

        This may happen on some ranks only, so whether a call starts a collective must not depend on it.
        """


@dataclass
class WorkerContext:
    """One call on one rank."""

    group: Group
    topology: Topology
    kernels: Kernels
    weights: str = "auto"  # the user's wishes
    layout: str = "auto"
    sharers: int = 1  # workers whose memory comes from this device
    roots: list[str] | None = None  # this host's models folders, when it is not the caller's
    host_settings: Mapping[str, Any] = field(default_factory=dict)  # from this host's own command line
    number: int = 0  # counts the pool's jobs, alike on all ranks
    # Call before every block or tile, equally often on every rank that takes part. A cancel stops all at the same one.
    check_cancelled: Callable[[], None] = lambda: None
    # Send tensors and plain data to the caller at once, ahead of the result.
    emit: Callable[[Any], None] = lambda piece: None
    # Tell the user what was chosen and why: note(topic, text). Rank 0 speaks for the pool.
    note: Callable[[str, str], None] = lambda topic, text: None
    # Offload weights of this worker's other runners, the least recently used first, until so many bytes are free.
    make_room: Callable[[int], object] = lambda num_bytes: None
    # Time the rest of this call, in which this rank is expected to compute for so many seconds.
    start_timing: Callable[[float], None] = lambda expected: None
    located: Stamps = field(default_factory=dict)  # the files that this call has asked for
    idle: bool = False  # the layout left this rank out

    @classmethod
    def alone(cls, device: torch.device | str = "cpu") -> WorkerContext:
        """A job for running a runner in the present process."""
        return cls(Group.alone(device), Topology(1e11, 1e9, 0.0, ("",)), Kernels())

    @property
    def device(self) -> torch.device:
        return self.group.device

    def locate(self, ref: FileRef) -> Path:
        """This host's copy of a model file or folder."""
        path, stamps = locate(ref, self.roots)
        self.located.update(stamps)
        return path

    def room(self, held_bytes: int = 0) -> int:
        """The device memory that this rank may fill, counting the `held_bytes` that it could give up."""
        return (memory.free_bytes(self.device) - memory.reserve_bytes(self.device)) // self.sharers + held_bytes


def on_first_rank(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a runner's method that is not split: rank 0 runs it, and the others return None."""

    @functools.wraps(method)
    def run(self: ModelRunner, ctx: WorkerContext, *args: Any, **kwargs: Any) -> Any:
        ctx.idle = ctx.group.rank > 0
        return None if ctx.idle else method(self, ctx, *args, **kwargs)

    return run


def import_class(name: str, base: type) -> Any:
    """The subclass of `base` that "models.some.module:Class" names. Only this package's classes can be named."""
    match = re.fullmatch(r"(\w+(?:\.\w+)*):(\w+)", name)
    found = getattr(import_module(f"{_PACKAGE}.{match[1]}"), match[2], None) if match else None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(f"{name} is not a model that workers can hold")
    return found
