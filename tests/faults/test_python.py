"""Ctrl+C at the worst moments, and threads."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import splitreel
from splitreel.models.hollow import HollowLayers
from support import tiny_pipelines
from support.ltx_folders import load_plain
from support.processes import hearing_ctrl_c


def generate(pipe):
    size = {"width": 64, "height": 64, "num_frames": 9, "num_inference_steps": 2}
    return pipe("A fox.", **size, generator=torch.Generator().manual_seed(0), output_type="pt").frames


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_pipelines.save_pipeline(tmp_path_factory.mktemp("ltx"), "ltx-video")


def throw():
    raise KeyboardInterrupt


@pytest.mark.timeout(100)
@pytest.mark.parametrize("interrupt", [lambda: signal.raise_signal(signal.SIGINT), throw], ids=["signal", "raised"])
def test_ctrl_c_between_the_sends_to_two_ranks(folder, workers, monkeypatch, interrupt):
    workers(2)
    expected = generate(load_plain(folder))
    with hearing_ctrl_c(), splitreel.Workers("cpu:2", layout="ulysses") as two:
        pipe = two.put(load_plain(folder))
        generate(pipe)
        executor = pipe.transformer.handle.executor
        starts, channel = executor.starts, executor.pool.workers[1].channel

        def interrupted_send(message, send=channel.send):
            monkeypatch.undo()
            interrupt()
            send(message)

        monkeypatch.setattr(channel, "send", interrupted_send)
        with pytest.raises(KeyboardInterrupt):
            generate(pipe)
        torch.testing.assert_close(generate(pipe), expected, atol=1e-4, rtol=0)
        assert executor.starts == starts + (interrupt is throw)


def test_put_from_many_threads_leaves_torch_as_it_was(folder, workers):
    workers(2)
    pipes, register = [load_plain(folder) for _ in range(4)], torch.nn.Module.register_parameter
    expected = generate(pipes[0])
    with splitreel.Workers("cpu:2", layout="ulysses") as two, ThreadPoolExecutor(4) as threads:
        placed = threads.map(two.put, pipes * 4)
        assert not any(torch.nn.Linear(1, 1).weight.is_meta for _ in range(5000))
        torch.testing.assert_close(generate([*placed][-1]), expected, atol=1e-4, rtol=0)
    assert torch.nn.Module.register_parameter is register


def test_hollow_layers_are_hollow_in_their_own_thread_alone():
    built = []
    with HollowLayers():
        other = threading.Thread(target=lambda: built.append(torch.nn.Linear(1, 1)))
        other.start()
        other.join()
        assert torch.nn.Linear(1, 1).weight.is_meta and not built[0].weight.is_meta
