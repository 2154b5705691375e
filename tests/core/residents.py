"""Residents for the tests of the core. They run on the workers."""

import copy
import os
import signal
import sys
import time

import torch

from splitreel.parallel.attention import patterns
from splitreel.parallel.attention.split import SplitAttention
from splitreel.parallel.group import take
from splitreel.parallel.layout import Layout, Mesh
from splitreel.parallel.planner import Machine
from splitreel.parallel.weights.blocks import BlockWeights
from splitreel.parallel.workers import survey
from splitreel.parallel.workers.messages import to_device
from splitreel.parallel.workers.resident import Resident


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
        self.offloads = 0

    def offload(self):
        self.offloads += 1

    def identity(self, job):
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
        return survey.host_links(group, Machine(1.0, 1.0, 0.0, hosts))

    def stray(self, job):
        """Rank 0 sends a message that nobody takes, then every rank raises the same error."""
        if job.group.rank == 0:
            job.group.exchange({1: torch.ones(3)}, {}, "stray")
        raise ValueError("the same everywhere")


def _raise():
    raise RuntimeError("a planted error")


def _deaf_hang():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)


FAULTS = {
    "raise": _raise,
    "oom": lambda: torch.empty(1 << 60, dtype=torch.uint8),
    "exit": lambda: os._exit(3),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "hang": _deaf_hang,
    "slow": lambda: time.sleep(3),
}


class Layers(Resident):
    """A stack of linear layers, served as `weights` says."""

    def __init__(self, job, source):
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(6)))
        self.plain = copy.deepcopy(self.layers)
        self.weights = BlockWeights(job, list(self.layers), job.weights)

    def forward(self, job, x):
        with self.weights.running(job):
            return self.layers(x.to(job.device)), self.plain(x)

    def resident_bytes(self, job):
        return self.weights.resident_bytes

    def offload(self):
        self.weights.offload()
