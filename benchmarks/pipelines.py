"""One call of diffusers' LTX-2 transformer: in one process, on our workers, and split by cache-dit."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..models.diffusers_ltx import tiny
from ..models.diffusers_ltx.transformer import RemoteTransformer
from ..parallel.files import file_ref
from ..parallel.packet import to_device
from .harness import Contender, Row, Settings, race

# Name, size, guidance branches and calls. The model is LTX-2.0 and lengths are even, as cache-dit takes nothing else.
_JOBS = [
    ("first stage", (352, 160, 121), 1, 1),
    ("second stage, long", (640, 352, 121), 1, 1),
    ("guided", (352, 160, 121), 2, 1),
    ("short", (128, 128, 9), 1, 6),
]
# The scale model. On a GPU it has the released width, and the jobs have four times the tokens.
_ON_CPU = tiny.Size(heads=32, head_dim=32, layers=3), torch.float32
_ON_GPU = tiny.Size(heads=32, head_dim=128, layers=4), torch.bfloat16
_TEXT_TOKENS = 256
_AUDIO_TOKENS = 32


def run(settings: Settings) -> list[Row]:
    jobs, times = {}, 2 if settings.device.type == "cuda" else 1
    for name, (width, height, frames), batch, calls in _JOBS:
        size = times * width, times * height, frames
        job = f"pipelines, {name}: LTX-2.0 at {'x'.join(map(str, size))}, batch {batch}, {calls} call(s)"
        if settings.wants(job):
            jobs[job] = size, batch, calls
    if not jobs:
        return []
    model_size, dtype = _ON_GPU if settings.device.type == "cuda" else _ON_CPU
    model_size = tiny.Size() if settings.tiny else model_size
    torch.manual_seed(0)
    model = tiny.build_transformer(model_size, **tiny.AS_LTX_2_0 | {"rope_type": "split"})
    part = settings.folder / "transformer"
    model.save_pretrained(part)
    model = type(model).from_pretrained(part, dtype=dtype).to(settings.device)
    configs = {f"{settings.workers} workers, auto": settings.parallel_config(), "1 worker": settings.one_worker()}
    remotes = {
        label: RemoteTransformer(parallel_config, file_ref(part), dtype) for label, parallel_config in configs.items()
    }

    rows = []
    with _cache_dit(settings, part) as peer:
        for job, (size, batch, calls) in jobs.items():
            arguments = _arguments(model.config, size, batch, dtype, times**2)
            contenders = [Contender("diffusers", partial(model, **to_device(arguments, settings.device)))]
            for label, parallel_config in configs.items():
                if label != "1 worker" or calls > 1:  # beside a long call, the way to a worker and back is nothing
                    contenders.append(Contender(label, partial(remotes[label], **arguments), parallel_config))
            contenders += [peer.contender(arguments)] if peer else []
            repeated = [replace(each, run=partial(_repeat, each.run, calls)) for each in contenders]
            rows += race(settings, job, *repeated, short=calls > 1)
    return rows


def _repeat(call: Callable[[], Any], times: int) -> Any:
    return [call() for _ in range(times)][-1]


def _arguments(config: Any, size: tuple[int, int, int], batch: int, dtype: torch.dtype, times: int) -> dict[str, Any]:
    """As diffusers' text-to-video pipeline passes them."""
    grid = {"width": size[0] // 32, "height": size[1] // 32, "num_frames": (size[2] + 7) // 8}
    tokens = grid["width"] * grid["height"] * grid["num_frames"]
    text_tokens, audio_tokens = times * _TEXT_TOKENS, times * _AUDIO_TOKENS
    noise, mask = partial(torch.randn, batch, dtype=dtype), torch.ones(batch, text_tokens, dtype=torch.long)
    return grid | {
        "hidden_states": noise(tokens, config.in_channels),
        "audio_hidden_states": noise(audio_tokens, config.audio_in_channels),
        "encoder_hidden_states": noise(text_tokens, config.caption_channels),
        "audio_encoder_hidden_states": noise(text_tokens, config.caption_channels),
        "encoder_attention_mask": mask,
        "audio_encoder_attention_mask": mask,
        "timestep": torch.full((batch,), 700.0),
        "audio_num_frames": audio_tokens,
        "return_dict": False,
    }


class _Peer:
    """cache-dit's ranks. They hold their inputs and keep their outputs, so only the forward itself is timed."""

    def __init__(self, ranks: list[subprocess.Popen[str]], folder: Path) -> None:
        self._ranks, self._folder = ranks, folder

    def contender(self, arguments: dict[str, Any]) -> Contender:
        torch.save(arguments, self._folder / "arguments.pt")
        self._order("load")
        result = torch.load(self._folder / "result.pt", "cpu", weights_only=True)

        def forward() -> Any:
            self._order("run")
            return result

        name = f"cache-dit {importlib.metadata.version('cache-dit')}, {len(self._ranks)} ranks"
        return Contender(name, forward, processes=len(self._ranks))

    def _order(self, word: str) -> None:
        for rank in self._ranks:
            print(word, file=rank.stdin, flush=True)
        # A rank that waits in vain for another ends by its process group's deadline.
        if not all(rank.stdout and rank.stdout.readline() for rank in self._ranks):
            raise RuntimeError("A rank of cache-dit ended; its output is above.")


@contextmanager
def _cache_dit(settings: Settings, part: Path) -> Iterator[_Peer | None]:
    """In processes of its own, because it patches diffusers' classes."""
    device_set = settings.parallel_config().device_set()
    if importlib.util.find_spec("cache_dit") is None or device_set.cluster or device_set.size not in (2, 4, 8):
        print('cache-dit is left out: it needs `pip install ".[bench]"`, and 2, 4 or 8 local devices.', file=sys.stderr)
        yield None
        return
    environment = os.environ | {"OMP_NUM_THREADS": str(settings.threads)}
    if sys.platform == "linux":
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        ranks = []
        for number, device in enumerate(device_set.local):
            script = Path(__file__).with_name("pipelines_peer.py")
            command = [sys.executable, str(script), str(part), str(number), str(device_set.size), str(device)]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes)))
            stack.callback(ranks[-1].kill)
        yield _Peer(ranks, part.parent)
