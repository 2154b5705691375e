"""What users type in `devices`, and the environment that puts a worker on its device."""

from __future__ import annotations

import os
import re
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ...parallel import nvml
from ...parallel.variables import variables

MAX_WORKERS = 64
# Each worker costs a few hundred megabytes before it holds any weights, so sharing has a limit.
_MAX_PER_GPU = 4
_MIN_CPU_LIMIT = 8
_SHOW_ALL_ON_WINDOWS = "On Windows, ComfyUI sees every GPU only with --cuda-device all --disable-pinned-memory"
_FORMS = 'Use "auto", a list of GPUs such as "0,2", "cpu:N" or "cluster:NAME".'


@dataclass(frozen=True)
class Device:
    gpu: int | None  # among the GPUs that the caller sees; None is the CPU

    def __str__(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


def cluster_name(text: str) -> str | None:
    """The NAME of "cluster:NAME"."""
    match = re.fullmatch(r"cluster:(.*?),?", _tidy(text))
    return match[1] if match else None


def parse_devices(text: str, num_gpus: int | None = None) -> tuple[Device, ...]:
    """One device per worker."""
    num_gpus = torch.cuda.device_count() if num_gpus is None else num_gpus
    tidy = _tidy(text).removesuffix(",")
    if tidy in ("auto", ""):
        return tuple(Device(gpu) for gpu in range(num_gpus)) or (Device(None),)
    if match := re.fullmatch(r"cpu(?::(-?\d{1,18}))?", tidy):
        count, most = int(match[1] or 1), min(MAX_WORKERS, max(_MIN_CPU_LIMIT, num_cores()))
        if not 1 <= count <= most:
            raise ValueError(f'devices "{text}" asks for {count} workers on {num_cores()} cores. Use 1 to {most}.')
        return (Device(None),) * count
    entries = [re.fullmatch(r"(?:cuda:|gpu:)?(\d{1,9})", entry) for entry in re.split("[, ]", tidy)]
    if not all(entries):
        raise ValueError(f'devices "{text}" is not understood. {_FORMS}')
    gpus = [int(entry[1]) for entry in entries if entry]
    if max(gpus) >= num_gpus:
        raise ValueError(f'devices "{text}" names GPU {max(gpus)}, but {_visible_gpus(num_gpus)}')
    if len(gpus) > MAX_WORKERS or max(map(gpus.count, gpus)) > _MAX_PER_GPU:
        raise ValueError(f'devices "{text}" asks for too many workers. List a GPU at most {_MAX_PER_GPU} times.')
    return tuple(Device(gpu) for gpu in gpus)


def hidden_gpus_notice(text: str) -> str | None:
    """What to say when "auto" gets one GPU of several, because ComfyUI hides the others on Windows."""
    if sys.platform != "win32" or _tidy(text).removesuffix(",") not in ("auto", "") or torch.cuda.device_count() != 1:
        return None
    installed = nvml.num_gpus() or 1
    return f"Only 1 of {installed} GPUs is visible. {_SHOW_ALL_ON_WINDOWS}" if installed > 1 else None


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_environment(devices: Sequence[Device], inherited: Mapping[str, str]) -> dict[str, str]:
    """The caller's environment, adjusted for workers.

    The lists of visible GPUs pass unchanged, whether narrowed, reordered or made of UUIDs, so that "cuda:1" is the
    same card in the caller and in every worker.
    """
    environment = dict(inherited)
    threads = environment.get("SPLITREEL_THREADS") or str(max(1, num_cores() // len(devices)))
    environment.update(OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads, TOKENIZERS_PARALLELISM="false")
    if all(device.gpu is None for device in devices):
        environment.update(CUDA_VISIBLE_DEVICES="-1", HIP_VISIBLE_DEVICES="-1")
    # ComfyUI may have chosen the cudaMallocAsync allocator, whose memory NCCL cannot always share between processes.
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        settings = [s for s in environment.pop(name, "").split(",") if s and "cudaMallocAsync" not in s]
        if settings:
            environment[name] = ",".join(settings)
    return environment


def _tidy(text: str) -> str:
    """Lower case, plain punctuation and no needless spaces."""
    plain = " ".join(unicodedata.normalize("NFKC", text).lower().split())
    return re.sub(r" ?([,:]) ?", r"\1", plain)


def _visible_gpus(count: int) -> str:
    if count == 0:
        return 'no GPU is visible. Use "auto", or "cpu:2" for two CPU workers.'
    advice = f'only {"GPU 0 is" if count == 1 else f"GPUs 0 to {count - 1} are"} visible. Use "auto" or those numbers.'
    if sys.platform == "win32":
        return f"{advice} {_SHOW_ALL_ON_WINDOWS}."
    if "CUDA_VISIBLE_DEVICES" in variables:
        return f"{advice} CUDA_VISIBLE_DEVICES, which --cuda-device sets, is {variables['CUDA_VISIBLE_DEVICES']}."
    return advice
