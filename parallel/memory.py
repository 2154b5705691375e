"""How much memory a device has, handing unused memory back, and telling a device's errors apart."""

from __future__ import annotations

import ctypes
import gc
import re
import sys

import psutil
import torch

from . import nvml

# Of a GPU, for what torch's allocator does not count or cannot use: libraries' workspaces, and fragments.
GPU_RESERVE_BYTES = 500 * 10**6

_asked_reserve = 0

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can(?:'t|not) allocate memory|not enough memory|paging file is too small|_alloc_failed", re.I
)
_DEVICE_FAULT = re.compile(
    r"\b(?:cuda|hip|cudnn|nccl) error|(?:cudnn|cublas|hipblas|miopen)_?status|\[(?:cuda|hip)]", re.I
)


def reads_host_memory(device: torch.device) -> bool:
    """Whether `device` computes on host tensors where they lie. Otherwise weights and messages are copied."""
    return device.type == "cpu"


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate on `device`, beside what other processes hold."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    from .graphs import pooled_bytes  # which imports this module

    free = torch.cuda.mem_get_info(device)[0]
    if sys.platform == "win32":  # there, CUDA's figure leaves out other processes
        on_card = nvml.free_bytes(str(torch.cuda.get_device_properties(device).uuid))
        free = free if on_card is None else min(free, on_card)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free + cached - pooled_bytes()


def reserve_bytes(device: torch.device) -> int:
    """What plans leave free on `device`."""
    return _asked_reserve + (0 if device.type == "cpu" else GPU_RESERVE_BYTES)


def leave_free(num_bytes: int) -> None:
    """From now on, this process's plans leave so much more of their device to other programs."""
    global _asked_reserve
    _asked_reserve = num_bytes


def total_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().total)
    return int(torch.cuda.get_device_properties(device).total_memory)


def used_bytes(device: torch.device) -> int:
    """What this process holds on `device`."""
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else int(psutil.Process().memory_info().rss)


def peak_bytes(device: torch.device) -> int:
    """The most that this process has held on `device` since `reset_peak`; on a CPU outside Linux, what it holds."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":
        with open("/proc/self/status") as status:
            for line in status:
                if line.startswith("VmHWM:"):
                    return int(line.split()[1]) * 1024
    return used_bytes(device)


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        try:
            with open("/proc/self/clear_refs", "w") as control:
                control.write("5")
        except OSError:  # some containers forbid it; the peak then covers the process's whole life
            pass


def give_back(device: torch.device) -> None:
    """Return freed memory to the system, where other processes can use it."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    trim_heap()


def trim_heap() -> None:
    """Return the host's freed memory to the system, without the pause of a garbage collection."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, (RuntimeError, OSError)) and _OUT_OF_MEMORY.search(str(error)) is not None


def is_device_fault(error: BaseException) -> bool:
    """Whether the error came from inside a GPU's driver or libraries, after which the process cannot be trusted."""
    return isinstance(error, RuntimeError) and _DEVICE_FAULT.search(str(error)) is not None


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"
