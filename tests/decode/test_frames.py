"""The memory that workers write frames into, and the guard on noise, without any worker."""

import sys

import pytest
import torch

from splitreel.parallel.decode.frames import open_frames, shared_frames
from splitreel.parallel.decode.noise import given_noise


@pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="other systems send frames in messages")
def test_a_run_of_the_batch_is_written_in_place_and_outlives_its_name():
    with shared_frames((3, 2), torch.float16) as frames:
        open_frames(frames.cut(1, 2).cut(1, 1).address).fill_(7)
    assert frames.tensor.tolist() == [[0, 0], [0, 0], [7, 7]]


@pytest.mark.skipif(sys.platform != "linux", reason="only there are names used again")
def test_a_late_worker_writes_into_nothing_that_has_taken_the_name(tmp_path):
    with shared_frames((3, 2), torch.float32) as given_up:
        pass
    assert open_frames(given_up.address) is None
    with shared_frames((3, 2), torch.float32) as others:
        assert open_frames(given_up.address | {"name": others.address["name"]}) is None
    with open(tmp_path / "video", "wb") as file:
        assert open_frames(given_up.address | {"name": f"/proc/self/fd/{file.fileno()}"}) is None


def test_a_decoder_that_draws_unplanned_noise_is_refused():
    with pytest.raises(RuntimeError, match="drew noise where none was expected"), given_noise([], torch.device("cpu")):
        torch.randn(2)
