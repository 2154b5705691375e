"""Residents for the tests of the core. They run on the workers."""

import os
import signal
import sys
import time
from types import SimpleNamespace

import torch

from splitreel.models.runner import ModelRunner
from splitreel.parallel import memory
from splitreel.parallel.attention import patterns
from splitreel.parallel.attention.split import SplitAttention
from splitreel.parallel.group import Group, Pending, Traffic, take
from splitreel.parallel.layout import Layout, Mesh
from splitreel.parallel.links import open_links
from splitreel.parallel.packet import to_device
from splitreel.parallel.planner import Machine
from splitreel.workers.worker import profile
from splitreel.workers.worker.context import Resident

from .toy import ADAPTER, ToyAdapter


class Attention(Resident):
    def self_attention(self, job, layout, q, k, v, lengths=None, bias=None, sinks=None, softcap=None):
        mesh = Mesh.of(job.group, Layout.parse(layout))
        if mesh is None:
            return None
        q, k, v, bias, sinks = to_device((q, k, v, bias, sinks), job.device)
        attention = SplitAttention(mesh, q.shape[1], job.kernels)
        q, k, v = (take(take(t, 0, mesh.samples(len(t))), 1, attention.own) for t in (q, k, v))
        pattern = patterns.packed(lengths) if lengths else patterns.full
        if bias is not None:  # the first rows share one bias, and the others have their own
            everything, cut = range(bias.shape[3]), bias.shape[3] - bias.shape[2] + 1
            first = patterns.Band(everything[:cut], everything, bias[:, :, :1])
            pattern = patterns.Bands([first, patterns.Band(everything[cut:], everything, bias[:, :, 1:])])
        relay = attention.start_relay(
            torch.stack([k, v], -1), lambda payload, _: [t.contiguous() for t in payload.unbind(-1)]
        )
        return attention.gather(attention(q, k, v, pattern, sinks=sinks, softcap=softcap, relay=relay))

    def replicated(self, job, q, k, v):
        q, k, v = to_device((q, k, v), job.device)
        attention = SplitAttention(Mesh.of(job.group, Layout(ulysses=job.group.size)), k.shape[1], job.kernels)
        return attention.replicated(q, take(k, 1, attention.own), take(v, 1, attention.own))


class Probe(Resident):
    """Sums over ranks in several rounds, and misbehaves on request."""

    def __init__(self, job, source):
        self.ballast = torch.ones(source.get("ballast", 0), dtype=torch.uint8)
        self.born = time.time_ns()
        self.offloads = self._missing = 0

    @property
    def held_bytes(self):
        return 100 - self._missing

    @property
    def missing_bytes(self):
        return self._missing

    def offload(self, num_bytes=None):
        self.offloads += 1
        self._missing = 100

    def identity(self, job):
        self._missing = 0
        return {"pid": os.getpid(), "born": self.born, "offloads": self.offloads, "threads": torch.get_num_threads()}

    def crowd_out(self, job, ranks):
        if job.group.rank in ranks:
            job.make_room(1 << 60)

    def whereabouts(self, job):
        return sys.executable, os.path.dirname(sys.modules["splitreel"].__file__), sys.flags.isolated

    def echo(self, job, value):
        return value

    def total(self, job, value, rounds=3, pause=0.0, fault=None, ranks=(), at=1):
        value = value.to(job.device)
        for number in range(rounds):
            job.checkpoint()
            job.emit(number)
            time.sleep(pause)
            if number == at and job.group.rank in ranks:
                if fault == "leave":
                    return None
                FAULTS[fault]()
            gathered = job.group.all_gather(value[None] + job.group.rank)
        return gathered.sum(0)

    def host_links(self, job, hosts, slow):
        """The survey, as if the ranks were on these hosts, and every message of the `slow` one came late."""
        group = job.group.subgroup(range(job.group.size))

        def exchange(sends, recvs, name):
            time.sleep(0.04 * (hosts[group.rank] == slow and name == "survey" and bool(sends)))
            return job.group.exchange(sends, recvs, name)

        group.exchange = exchange
        return profile.host_links(group, Machine(1.0, 1.0, 0.0, hosts))

    def stray(self, job):
        """Rank 0 sends a message that nobody takes, then every rank raises the same error."""
        if job.group.rank == 0:
            job.group.exchange({1: torch.ones(3)}, {}, "stray")
        raise ValueError("the same everywhere")


def _raise(text="a planted error"):
    raise RuntimeError(text)


def _deaf_hang():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)


FAULTS = {
    "raise": _raise,
    "hip": lambda: _raise("HIP error: invalid device function"),
    "cudnn": lambda: _raise("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
    "oom": lambda: torch.empty(1 << 60, dtype=torch.uint8),
    "exit": lambda: os._exit(3),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "hang": _deaf_hang,
    "slow": lambda: time.sleep(3),
}


class Greedy(ToyAdapter):
    """Needs far more than it says, so it runs out of memory while any block is kept on the device."""

    def __init__(self, job, source):
        super().__init__(job, source)
        self._stored = self.model.blocks[0].q.weight

    def run_shard(self, job, inputs, mesh):
        if self.model.blocks[0].q.weight is not self._stored:
            FAULTS["oom"]()
        return super().run_shard(job, inputs, mesh)


class Squeezed(ModelRunner):
    """Fills its GPU until half of the toy model has no room."""

    def forward(self, job, inputs, **options):
        if not hasattr(self, "_ballast"):
            self.adapter.model.to(job.device)(inputs["x"].to(job.device))  # libraries take their workspaces now
            super().__init__(job, {"adapter": ADAPTER, "source": None})
            wanted = self.missing_bytes // 2 + self.adapter.activation_bytes(inputs, Layout())
            self._ballast = torch.empty(job.room() - 10**8, dtype=torch.uint8, device=job.device)
            # The allocator rounds large tensors to 2 MB, so the last stretch is declared and not filled.
            memory.GPU_RESERVE_BYTES += job.room() - wanted
        return super().forward(job, inputs, **options)


class Transfers(Resident):
    def nccl_with_itself(self, job):
        links, traffic = open_links("nccl", torch.distributed.HashStore(), 0, 1, "127.0.0.1", job.device), Traffic()
        intact = []
        for link in [*links] * 4:
            sent = torch.randint(256, (1 << 24,), dtype=torch.uint8, device=job.device)
            received = torch.empty_like(sent)
            Pending(traffic, link, [(0, sent)], [(0, received)]).wait()
            intact.append((sent == received).all())
        torch.cuda.synchronize()
        traffic.settle()
        torch.distributed.destroy_process_group()
        return {"names": [link.name for link in links], "intact": all(intact), "waits_left": len(traffic.stream_waits)}

    def prefixes(self, job, lengths):
        """Rank 0 sends each rank so much of the front of one tensor."""
        whole, mine = torch.arange(max(lengths)), torch.zeros(lengths[job.group.rank], dtype=torch.long)
        sends = {rank: whole[:length] for rank, length in enumerate(lengths) if rank and job.group.rank == 0}
        job.group.exchange(sends, {0: mine} if job.group.rank else {}, "prefixes").wait()
        return mine

    def overlap_for_ever(self, job):
        while True:
            peer = 1 - job.group.rank
            pending = job.group.exchange({peer: torch.ones(5)}, {peer: torch.empty(5)}, "overlap")
            job.checkpoint()
            job.emit(None)
            pending.wait()

    def misbehave(self, job):
        peer, sent, received = 1 - job.group.rank, torch.ones(4), torch.zeros(4)
        pending = job.group.exchange({peer: sent}, {peer: received}, "careless")
        time.sleep(0.1)
        read_early = received.clone()
        sent += 1
        pending.wait()
        return read_early, received

    def stick_on_the_stream(self, job):
        """As under NCCL, the wait returns at once, and the host blocks later, on a GPU that never gets past it."""
        marks = iter([True, False])
        link = SimpleNamespace(start=lambda sends, recvs: lambda: None)
        link.mark = lambda: SimpleNamespace(query=lambda passed=next(marks): passed)  # noqa: B008
        group = Group(link, range(2), job.group.rank, job.device, job.group.traffic)
        group.all_gather(torch.ones(1))
        time.sleep(600)
