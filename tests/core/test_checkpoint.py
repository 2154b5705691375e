"""Mapping checkpoints: read-only, once, and at any size."""

import errno
import mmap
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from splitreel.benchmarks.synthetic import write_checkpoint
from splitreel.parallel import memory
from splitreel.parallel.weights.checkpoint import map_pickle, map_safetensors

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
TENSORS = {
    "matrix": torch.randn(3, 5).bfloat16(),
    "bytes": torch.arange(3, dtype=torch.int8),
    "fp8": torch.randn(4).to(torch.float8_e4m3fn),
    "scalar": torch.tensor(2.5),
    "empty": torch.zeros(0, 2),
}


def permissions(path):
    """Of each of this process's mappings of the file."""
    with open("/proc/self/maps") as maps:
        return [line.split()[1] for line in maps if line.rstrip().endswith(str(path))]


def test_tensors_equal_those_of_the_formats_own_reader_and_writer(tmp_path):
    save_file(TENSORS, tmp_path / "theirs.safetensors")
    torch.testing.assert_close(map_safetensors(tmp_path / "theirs.safetensors"), TENSORS, atol=0, rtol=0)
    ours = write_checkpoint(tmp_path / "ours.safetensors", TENSORS, lambda name, like: like)
    torch.testing.assert_close(load_file(ours), TENSORS, atol=0, rtol=0)


@linux
def test_a_file_larger_than_memory_is_mapped_once_and_read_only(tmp_path):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    layout = {"huge": torch.empty(size, dtype=torch.uint8, device="meta"), "small": torch.ones(2)}
    path = write_checkpoint(tmp_path / "sparse.safetensors", layout, lambda name, like: None if like.is_meta else like)
    first, second = map_safetensors(path), map_safetensors(path)
    assert (first["huge"][-1].item(), second["small"].tolist()) == (0, [1, 1])
    assert permissions(path) == ["r--s"]
    del first, second
    assert permissions(path) == []


@linux
def test_a_pickles_tensors_are_mapped_read_only_too(tmp_path):
    base = torch.randn(6, 4)
    content = {"state": {"view": base.T[1:], "half": base.half()}, "step": 3}
    torch.save(content, tmp_path / "model.pth")
    mapped = map_pickle(tmp_path / "model.pth")
    torch.testing.assert_close(mapped, content, atol=0, rtol=0)
    assert permissions(tmp_path / "model.pth") == ["r--s"]


@pytest.mark.parametrize("read", [map_safetensors, map_pickle])
def test_a_failed_allocation_does_not_blame_the_file(tmp_path, monkeypatch, read):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    (save_file if read is map_safetensors else torch.save)({"weight": torch.ones(2)}, tmp_path / "model")
    monkeypatch.setattr(mmap, "mmap", refuse)
    with pytest.raises(MemoryError) as caught:
        read(tmp_path / "model")
    assert memory.is_out_of_memory(caught.value) and "download" not in str(caught.value).lower()
