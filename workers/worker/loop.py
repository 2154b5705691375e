"""The worker loop. It is the same beside the caller and on another host.

The main thread runs jobs one at a time. A listener takes cancels while it is busy, and a heartbeat reports on it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import platform
import queue
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ...parallel import memory
from ...parallel.attention.chooser import Kernels
from ...parallel.attention.kernels import Need
from ...parallel.channel import Address, Channel, connect
from ...parallel.group import Group
from ...parallel.links import open_links
from ...parallel.packet import Packet
from ...parallel.planner import Topology
from ..protocol import Deadlines
from . import profile
from .cancel import Cancelled, CancelToken
from .context import WorkerContext
from .model_cache import ModelCache

_BEAT_SECONDS = 0.25


def serve_locally(address: Address, token: str, rank: int, gpu: int | None) -> None:
    channel = connect(address, Deadlines().start)
    channel.send({"token": token, "rank": rank})
    Worker(channel, torch.device("cpu") if gpu is None else torch.device("cuda", gpu), lambda: os._exit(0)).serve()


class Worker:
    def __init__(
        self,
        channel: Channel,
        device: torch.device,
        leave: Callable[[], Any],
        roots: list[str] | None = None,
        host_settings: Mapping[str, Any] | None = None,
    ) -> None:
        """`leave` ends or replaces this process. It is called from another thread once the caller is gone."""
        self._channel, self._device, self._leave = channel, device, leave
        self._roots, self._host_settings = roots, host_settings or {}
        self._inbox: queue.SimpleQueue[tuple[dict[str, Any], CancelToken]] = queue.SimpleQueue()
        self._token = CancelToken()
        self._group = Group.alone(device)
        self._topology: Topology | None = None
        self._sharers = 1
        self._models = ModelCache(device)
        self._kernels: dict[str, Kernels] = {}
        self._kernels_used: dict[str, None] = {}
        self._state, self._job_id = "starting", -1
        _open_plugins()

    def serve(self) -> NoReturn:
        threading.Thread(target=self._listen, name="splitreel-listen", daemon=True).start()
        threading.Thread(target=self._beat, name="splitreel-beat", daemon=True).start()
        while True:
            self._channel.send(self._answer(*self._inbox.get()))
            self._state = "idle"
            # After an error that all ranks shared, transfers may still be in flight. If it was not shared, the caller
            # ends this process; until then a lost peer is no news.
            try:
                self._group.traffic.drain()
            except RuntimeError:
                time.sleep(Deadlines().silence)
                self._leave()
            if self._device.type == "cuda" and self._inbox.empty():
                self._tidy_when_idle()

    def _tidy_when_idle(self) -> None:
        """Between sampling steps the cached memory is about to be used again; afterwards others need it."""
        until = time.monotonic() + 1.0
        while self._inbox.empty() and time.monotonic() < until:
            time.sleep(0.001)
        if self._inbox.empty():
            torch.cuda.empty_cache()

    def _listen(self) -> None:
        token = CancelToken()
        try:
            while True:
                message = self._channel.receive()
                if message["op"] == "cancel":
                    self._channel.send({"op": "held", "job": message["job"], "passed": token.hold()})
                elif message["op"] == "stop_at":
                    token.stop_at(message["checkpoint"])
                elif message["op"] != "ping":
                    token = CancelToken()
                    self._inbox.put((message, token))
                del message
        except OSError:
            pass
        except Exception:
            traceback.print_exc()
        self._leave()

    def _beat(self) -> None:
        heard, heard_at = 0, time.monotonic()
        while True:
            traffic, now = self._group.traffic, time.monotonic()
            with contextlib.suppress(RuntimeError):  # the job reports an error inside CUDA
                traffic.settle()
            since = traffic.waiting_since
            self._channel.send(
                {
                    "op": "beat",
                    "job": self._job_id,
                    "state": "waiting" if since is not None or traffic.stream_is_waiting else self._state,
                    "progress": [self._job_id, self._token.passed, sum(list(traffic.collectives.values()))],
                    "wait_seconds": traffic.wait_seconds + (now - since if since is not None else 0.0),
                    "memory": memory.used_bytes(self._device) if self._topology else 0,
                }
            )
            if self._channel.bytes_received != heard:
                heard, heard_at = self._channel.bytes_received, now
            elif self._roots is not None and now - heard_at > Deadlines().silence:  # a cut link closes no socket
                self._leave()
            time.sleep(_BEAT_SECONDS)

    def _answer(self, message: dict[str, Any], token: CancelToken) -> Packet:
        self._token, self._job_id, self._state = token, message["job"], "busy"
        self._group.traffic.reset()
        self._kernels_used.clear()
        reply: dict[str, Any] = {"op": "reply", "job": message["job"], "idle": False}
        start = time.monotonic()
        try:
            with torch.inference_mode():
                result = getattr(self, f"_do_{message['op']}")(message, reply)
            self._group.traffic.drain()
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
                self._group.traffic.settle()
            return Packet({**reply, "result": result, **self._account(start)})
        except Cancelled:
            reply["cancelled"] = True
        except (Exception, SystemExit) as error:
            reply["error"] = {
                "kind": type(error).__name__,
                "text": str(error),
                "trace": traceback.format_exc(),
                "out_of_memory": memory.is_out_of_memory(error),
                "device_fault": memory.is_device_fault(error),
            }
        with contextlib.suppress(RuntimeError):  # after an error inside CUDA; the reply must still tell of it
            memory.give_back(self._device)
        return Packet({**reply, **self._account(start)})

    def _account(self, start: float) -> dict[str, Any]:
        traffic = self._group.traffic
        return {
            "sent": traffic.sent,
            "received": traffic.received,
            "residents": self._models.keys(),
            "missing_bytes": self._models.missing_bytes(),
            "kernels": list(self._kernels_used),
            "cost": {
                "seconds": time.monotonic() - start,
                "wait_seconds": traffic.wait_seconds,
                "collectives": traffic.collectives,
                "bytes_sent": traffic.bytes_sent,
                "uploaded_bytes": traffic.uploaded_bytes,
                "checkpoints": self._token.passed,
                "peak_bytes": memory.peak_bytes(self._device) if self._topology else 0,
            },
        }

    def _do_join(self, message: dict[str, Any], _reply: dict[str, Any]) -> dict[str, Any]:
        self._state = "starting"
        rank, hosts, device = message["rank"], message["hosts"], self._device
        logging.basicConfig(level=logging.WARNING, format=f"[Splitreel rank {rank}] %(message)s", force=True)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if len(hosts) > 1:
            host, port = message["store"]
            store = dist.TCPStore(host, port, timeout=timedelta(seconds=Deadlines().start), use_libuv=False)
            address = message["address"] or self._channel.socket.getsockname()[0]
            link, weights_link = open_links(message["backend"], store, rank, len(hosts), address, device)
            self._group = Group(link, range(len(hosts)), rank, device, weights_link=weights_link)
            profile.check_exchange(self._group)
            profile.check_exchange(self._group.for_weights())
        self._sharers = message["sharers"]
        self._topology = profile.measure(self._group, hosts)
        dtype = torch.float16 if device.type == "cuda" else torch.float32
        return {
            "link": self._group.link.name if self._group.link else "none",
            "machine": dataclasses.asdict(self._topology),
            "host_links": profile.host_links(self._group, self._topology),
            "kernel": self._chooser("auto").choose(Need(device, dtype, 128, lse=True))[1],
            "name": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
            "total_memory": memory.total_bytes(device),
            "threads": torch.get_num_threads(),
        }

    def _do_call(self, message: dict[str, Any], reply: dict[str, Any]) -> Any:
        assert self._topology is not None
        key, method = message["key"], message["method"]
        arguments = self._models.restore_arguments(key, message)
        if message["drop"]:
            self._models.drop(message["drop"])

        def tell(op: str, **fields: Any) -> None:
            self._channel.send({"op": op, "job": message["job"], **fields})

        ctx = WorkerContext(
            self._group,
            self._topology,
            self._chooser(message["kernel"]),
            message["weights"],
            message["layout"],
            self._sharers,
            self._roots,
            self._host_settings,
            number=message["job"],
            check_cancelled=self._token.check_cancelled,
            emit=lambda piece: tell("piece", piece=piece),
            note=lambda topic, text: tell("note", topic=topic, text=text) if self._group.rank == 0 else None,
            make_room=lambda num_bytes: self._models.make_room(num_bytes * self._sharers, but=key),
        )
        if method.startswith("_"):
            raise ValueError(f"{method} is not a public method")
        self._state = "busy" if key in self._models.keys() else "loading"  # noqa: SIM118
        runner = self._models.get(key, ctx, message["factory"], message["source"])
        self._state = "busy"
        memory.reset_peak(self._device)
        try:
            return getattr(runner, method)(ctx, **arguments)
        finally:
            reply["idle"] = ctx.idle

    def _do_offload(self, message: dict[str, Any], _reply: dict[str, Any]) -> None:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        if message["gpu"] is None or (self._roots is None and message["gpu"] == self._device.index):
            self._models.make_room(message["bytes"])

    def _do_drop(self, message: dict[str, Any], _reply: dict[str, Any]) -> None:
        self._models.drop(message["keys"])

    def _chooser(self, override: str) -> Kernels:
        if override not in self._kernels:
            self._kernels[override] = Kernels(override, report=self._kernels_used.setdefault)
        return self._kernels[override]


def _open_plugins() -> None:
    """Runners in the folders of SPLITREEL_WORKER_PLUGINS can be named "plugins.module:Class". Tests use this."""
    plugins = types.ModuleType(f"{__name__.rsplit('.', 3)[0]}.plugins")
    plugins.__path__ = list(filter(None, os.environ.get("SPLITREEL_WORKER_PLUGINS", "").split(os.pathsep)))
    sys.modules[plugins.__name__] = plugins
