"""Where and how a model runs: what the launcher's inputs come to."""

from __future__ import annotations

from dataclasses import dataclass

from ...parallel import links
from ...parallel.attention.chooser import KERNEL_NAMES
from ...parallel.layout import LAYOUT_NAMES, Layout
from ...parallel.weights.budget import WEIGHT_MODES
from .app_hooks import current_hooks
from .clusters import Cluster, read_cluster
from .devices import Device, cluster_name, hidden_gpus_notice, parse_devices


@dataclass(frozen=True)
class DeviceSet:
    """The workers of one pool: those beside the caller first, then those of a cluster's other hosts."""

    local: tuple[Device, ...]
    cluster: Cluster | None = None

    @property
    def size(self) -> int:
        return len(self.local) + (sum(workers for _, workers in self.cluster.hosts) if self.cluster else 0)

    @property
    def gpus(self) -> list[int]:
        """The caller's GPUs that workers use, once per worker."""
        return [device.gpu for device in self.local if device.gpu is not None]

    def __str__(self) -> str:
        if self.cluster:
            return f"cluster:{self.cluster.name}"
        return ",".join(map(str, self.local)) if self.gpus else f"cpu:{len(self.local)}"


@dataclass(frozen=True)
class ParallelConfig:
    """Checked when it is made, before any process starts."""

    devices: str = "auto"
    weights: str = "auto"
    layout: str = "auto"
    kernel: str = "auto"

    def __post_init__(self) -> None:
        for name, allowed in (("weights", WEIGHT_MODES), ("kernel", KERNEL_NAMES)):
            if getattr(self, name) not in allowed:
                raise ValueError(f'{name} "{getattr(self, name)}" is not known. Use one of {", ".join(allowed)}.')
        exact = None if self.layout in LAYOUT_NAMES else Layout.parse(self.layout)
        size = self.device_set().size
        if exact and (needed := max(exact.workers, len(exact.shares))) > size:
            raise ValueError(
                f'The layout "{self.layout}" is for {needed} workers, but devices "{self.devices}" gives {size}. '
                "Lower its degrees, or use auto."
            )

    def device_set(self) -> DeviceSet:
        """The workers that `devices` asks for, or the first of them alone where torch cannot link them."""
        device_set = self._asked_for()
        needs_gloo = device_set.cluster or links.SHARED not in links.usable_backends()
        if device_set.size == 1 or not needs_gloo or (obstacle := links.why_unlinkable()) is None:
            return device_set
        if device_set.cluster:
            raise ValueError(f"This host cannot join a cluster: {obstacle}. Install another build of torch.")
        return DeviceSet(device_set.local[:1])

    def notice(self) -> str | None:
        """Why there are fewer workers than the user would expect, and the fix."""
        if self.device_set() != self._asked_for():
            return f"Only one worker runs, because {links.why_unlinkable()}. Install another build of torch"
        return hidden_gpus_notice(self.devices)

    def _asked_for(self) -> DeviceSet:
        name = cluster_name(self.devices)
        if name is None:
            return DeviceSet(parse_devices(self.devices))
        cluster = read_cluster(current_hooks().clusters_file(), name)
        return DeviceSet(parse_devices(cluster.devices), cluster)
