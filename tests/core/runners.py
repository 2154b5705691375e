"""Runners for the tests of the core. They run on the workers."""

import os
import signal
import sys
import time
from types import SimpleNamespace

import torch

from splitreel.models.runner import TransformerRunner
from splitreel.parallel import memory
from splitreel.parallel.attention import patterns
from splitreel.parallel.attention.split import SplitAttention
from splitreel.parallel.group import Group, Pending, Traffic, take
from splitreel.parallel.hooks import replaced
from splitreel.parallel.layout import Layout, Mesh
from splitreel.parallel.links import open_links
from splitreel.parallel.packet import to_device
from splitreel.parallel.topology import Topology
from splitreel.workers.worker import profile
from splitreel.workers.worker.context import ModelRunner

from .toy import ADAPTER, ToyAdapter


class Attention(ModelRunner):
    def self_attention(self, ctx, layout, q, k, v, lengths=None, bias=None, sinks=None, softcap=None):
        mesh = Mesh.of(ctx.group, Layout.parse(layout))
        if mesh is None:
            return None
        q, k, v, bias, sinks = to_device((q, k, v, bias, sinks), ctx.device)
        attention = SplitAttention(mesh, q.shape[1], ctx.kernels)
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

    def replicated(self, ctx, q, k, v):
        q, k, v = to_device((q, k, v), ctx.device)
        attention = SplitAttention(Mesh.of(ctx.group, Layout(ulysses=ctx.group.size)), k.shape[1], ctx.kernels)
        return attention.replicated(q, take(k, 1, attention.own), take(v, 1, attention.own))


class Probe(ModelRunner):
    """Sums over ranks in several rounds, and misbehaves on request."""

    def __init__(self, ctx, source):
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

    def identity(self, ctx):
        self._missing = 0
        return {"pid": os.getpid(), "born": self.born, "offloads": self.offloads, "threads": torch.get_num_threads()}

    def crowd_out(self, ctx, ranks, beyond_free=1 << 60):
        if ctx.group.rank in ranks:
            ctx.make_room(ctx.room() + beyond_free)

    def weights_mode(self, ctx):
        return ctx.weights

    def reserve(self, ctx):
        with replaced(memory, "free_bytes", lambda device: 0):
            return -ctx.room() * ctx.sharers

    def whereabouts(self, ctx):
        return sys.executable, os.path.dirname(sys.modules["splitreel"].__file__), sys.flags.isolated

    def lengths(self, ctx, values):
        return [len(value) for value in values]

    def echo(self, ctx, value):
        return value

    def total(self, ctx, value, rounds=3, pause=0.0, fault=None, ranks=(), at=1):
        value = value.to(ctx.device)
        for number in range(rounds):
            ctx.check_cancelled()
            ctx.emit(number)
            time.sleep(pause)
            if number == at and ctx.group.rank in ranks:
                if fault == "leave":
                    return None
                FAULTS[fault]()
            gathered = ctx.group.all_gather(value[None] + ctx.group.rank)
        return gathered.sum(0)

    def host_links(self, ctx, hosts, slow):
        """The profile, as if the ranks were on these hosts, and every message of the `slow` one came late."""
        group = ctx.group.subgroup(range(ctx.group.size))

        def exchange(sends, recvs, name):
            time.sleep(0.04 * (hosts[group.rank] == slow and name == "profile" and bool(sends)))
            return ctx.group.exchange(sends, recvs, name)

        group.exchange = exchange
        return profile.host_links(group, Topology(1.0, 1.0, 0.0, hosts))

    def stray(self, ctx):
        """Rank 0 sends a message that nobody takes, then every rank raises the same error."""
        if ctx.group.rank == 0:
            ctx.group.exchange({1: torch.ones(3)}, {}, "stray")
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

    def __init__(self, ctx, source):
        super().__init__(ctx, source)
        self._stored = self.model.blocks[0].q.weight

    def run_shard(self, ctx, inputs, mesh):
        if self.model.blocks[0].q.weight is not self._stored:
            FAULTS["oom"]()
        return super().run_shard(ctx, inputs, mesh)


class Squeezed(TransformerRunner):
    """Fills its GPU until half of the toy model has no room."""

    def forward(self, ctx, inputs, **options):
        if not hasattr(self, "_ballast"):
            self.adapter.model.to(ctx.device)(inputs["x"].to(ctx.device))  # libraries take their workspaces now
            super().__init__(ctx, {"adapter": ADAPTER, "source": None})
            wanted = self.missing_bytes // 2 + self.adapter.activation_bytes(inputs, Layout())
            self._ballast = torch.empty(ctx.room() - 10**8, dtype=torch.uint8, device=ctx.device)
            # The allocator rounds large tensors to 2 MB, so the last stretch is declared and not filled.
            memory.GPU_RESERVE_BYTES += ctx.room() - wanted
        return super().forward(ctx, inputs, **options)


class Transfers(ModelRunner):
    def nccl_with_itself(self, ctx):
        links, traffic = open_links("nccl", torch.distributed.HashStore(), 0, 1, "127.0.0.1", ctx.device), Traffic()
        intact = []
        for link in [*links] * 4:
            sent = torch.randint(256, (1 << 24,), dtype=torch.uint8, device=ctx.device)
            received = torch.empty_like(sent)
            Pending(traffic, link, [(0, sent)], [(0, received)]).wait()
            intact.append((sent == received).all())
        torch.cuda.synchronize()
        traffic.settle()
        torch.distributed.destroy_process_group()
        return {"names": [link.name for link in links], "intact": all(intact), "waits_left": len(traffic.stream_waits)}

    def prefixes(self, ctx, lengths):
        """Rank 0 sends each rank so much of the front of one tensor."""
        whole, mine = torch.arange(max(lengths)), torch.zeros(lengths[ctx.group.rank], dtype=torch.long)
        sends = {rank: whole[:length] for rank, length in enumerate(lengths) if rank and ctx.group.rank == 0}
        ctx.group.exchange(sends, {0: mine} if ctx.group.rank else {}, "prefixes").wait()
        return mine

    def overlap_for_ever(self, ctx):
        while True:
            peer = 1 - ctx.group.rank
            pending = ctx.group.exchange({peer: torch.ones(5)}, {peer: torch.empty(5)}, "overlap")
            ctx.check_cancelled()
            ctx.emit(None)
            pending.wait()

    def misbehave(self, ctx):
        peer, sent, received = 1 - ctx.group.rank, torch.ones(4), torch.zeros(4)
        pending = ctx.group.exchange({peer: sent}, {peer: received}, "careless")
        time.sleep(0.1)
        read_early = received.clone()
        sent += 1
        pending.wait()
        return read_early, received

    def stick_on_the_stream(self, ctx):
        """As under NCCL, the wait returns at once, and the host blocks later, on a GPU that never gets past it."""
        marks = iter([True, False])
        link = SimpleNamespace(start=lambda sends, recvs: lambda: None)
        link.mark = lambda: SimpleNamespace(query=lambda passed=next(marks): passed)  # noqa: B008
        group = Group(link, range(2), ctx.group.rank, ctx.device, ctx.group.traffic)
        group.all_gather(torch.ones(1))
        time.sleep(600)
