"""A file that changes under us gives the result of the file that was loaded, or an error that names it."""

import os
import shutil
import uuid

import pytest
import torch

from splitreel.models.pipeline import Lora, Settings
from splitreel.models.pipeline_folders import open_pipeline
from splitreel.parallel.files import child, file_ref, locate
from splitreel.parallel.weights.checkpoint import read_header
from splitreel.workers.caller.errors import WorkerError
from support import tiny_pipelines
from support.comfy_server import PromptFailed
from support.graphs import LtxGraph, error, start_sampling
from support.ltx_files import FILES
from support.ltx_folders import write_lora

SMALL = {"width": 64, "height": 64, "frames": 9, "steps": 2}
LAUNCHER = {"devices": "cpu:2", "layout": "ulysses"}


def overwrite(path, data, offset=0):
    """In place, and with the file's time put back, as `cp -p` and `rsync --inplace` do."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_one_byte_between_the_samples_changes_the_reference_and_a_loras_fingerprint(tmp_path):
    file = tmp_path / "a.safetensors"
    file.write_bytes(bytes(8 << 20))
    model, lora = file_ref(file), file_ref(file, "loras/a.safetensors")
    assert locate(lora, [str(tmp_path)])[0] == file
    overwrite(file, b"x", 100_000)
    assert file_ref(file) != model
    with pytest.raises(ValueError, match=r"a\.safetensors has changed since it was loaded"):
        locate(model, None)
    with pytest.raises(ValueError, match="differs from the main host's"):
        locate(lora, [str(tmp_path)])


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    for name in ("model", "first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(name)
    (tmp_path / "first/up").symlink_to(tmp_path)
    (tmp_path / "model/transformer").symlink_to(tmp_path / "first")
    before = file_ref(tmp_path / "model")
    assert list(before["stamps"]) == ["config.json", "transformer/config.json"]
    (tmp_path / "model/transformer").unlink()
    (tmp_path / "model/transformer").symlink_to(tmp_path / "second")
    assert file_ref(tmp_path / "model")["fingerprints"] != before["fingerprints"]
    with pytest.raises(ValueError, match="has changed"):
        locate(child(before, "transformer"), None)


@pytest.fixture
def pipeline(tmp_path, workers):
    pipeline = open_pipeline(file_ref(tiny_pipelines.save_pipeline(tmp_path, "ltx-video"))).on(workers(2))
    return pipeline, pipeline.encode("A fox.")


@pytest.mark.parametrize("change", ["overwrite", "cut", "remove"])
@pytest.mark.parametrize("name", ["transformer", "lora"])
def test_a_pipelines_file_that_changes_between_steps_is_named(pipeline, tmp_path, name, change):
    lora = write_lora(tmp_path / "style.sft", {"transformer.proj_out": (64, 16)})
    file = lora if name == "lora" else next((tmp_path / "transformer").glob("*.safetensors"))

    def after_step(done, _):
        if done == 1:
            {"overwrite": lambda: overwrite(file, b"\1", 1000), "cut": lambda: os.truncate(file, 9)}.get(
                change, file.unlink
            )()

    with pytest.raises(ValueError, match=f"{file.name} has (changed|gone) since it was loaded. Load it again"):
        pipeline[0].sample(pipeline[1], Settings(**SMALL, loras=(Lora(file_ref(lora)),)), after_step)


@pytest.mark.parametrize("is_cut", [False, True])
def test_so_is_one_that_changes_inside_a_call(pipeline, tmp_path, monkeypatch, is_cut):
    pipeline, prompt = pipeline
    expected, file = pipeline.sample(prompt, Settings(**SMALL)).video, next(tmp_path.glob("transformer/*.safetensors"))
    pool, whole = pipeline.components.transformer.handle.executor.pool, file.read_bytes()

    def change_and_submit(*arguments, submit=pool.submit):
        os.truncate(file, 9) if is_cut else overwrite(file, bytes(4096), len(whole) - 4096)
        monkeypatch.undo()
        return submit(*arguments)

    monkeypatch.setattr(pool, "submit", change_and_submit)
    with pytest.raises((ValueError, WorkerError), match=f"{file.name} has changed") as caught:
        pipeline.sample(prompt, Settings(**SMALL), lambda done, _: None if done == 0 else pytest.fail())
    assert "runs out" not in str(caught.value)
    file.write_bytes(whole)
    reloaded = open_pipeline(file_ref(tmp_path)).on(pipeline._parallel_config)
    assert torch.equal(reloaded.sample(prompt, Settings(**SMALL)).video, expected)


@pytest.fixture
def checkpoint(comfy):
    path = shutil.copy(comfy.models / FILES["video"], comfy.models / f"checkpoints/{uuid.uuid4().hex}.safetensors")
    yield path
    path.unlink()


def run_on(comfy, checkpoint, launcher, keep, seed):
    graph = LtxGraph("video", launcher)
    graph.prompt["1"]["inputs"]["ckpt_name"] = checkpoint.name
    graph.keep(graph.decode(graph.sample(graph.empty(64, 64, 9), seed=seed)[0]), keep)
    prompt = comfy.queue(graph.prompt)
    comfy.wait(prompt)
    return comfy.notices(prompt)


@pytest.mark.comfyui
@pytest.mark.parametrize("first", [None, LAUNCHER], ids=["launcher added later", "launcher there"])
@pytest.mark.parametrize("by_rename", [True, False], ids=["renamed", "in place"])
@pytest.mark.release_except("renamed-launcher there")
def test_a_stock_graph_keeps_comfyuis_weights_until_it_loads_the_new_ones(comfy, checkpoint, first, by_rename):
    seed, data = comfy.fresh_seed(), bytearray(checkpoint.read_bytes())
    run_on(comfy, checkpoint, first, "before", seed)
    start = read_header(checkpoint).tensors["model.diffusion_model.proj_out.weight"].offset + 1024
    data[start : start + 2048] = bytes(2048)  # rows that no sample of a weight covers
    (checkpoint.with_suffix(".new") if by_rename else checkpoint).write_bytes(data)
    if by_rename:
        checkpoint.with_suffix(".new").replace(checkpoint)
    comfy.post("/splitreel/stop")
    seed = comfy.fresh_seed()
    notices = run_on(comfy, checkpoint, LAUNCHER, "launched", seed)
    assert len(notices) == 2 and all(f"{checkpoint.name}, which has changed" in notice for notice in notices)
    run_on(comfy, checkpoint, None, "stock", seed)
    assert error(comfy, "launched", "stock") == 0

    comfy.post("/free", {"free_memory": True})
    comfy.call("support.in_server:status", devices="cpu:2")  # ComfyUI frees its cache after a prompt at the latest
    assert run_on(comfy, checkpoint, LAUNCHER, "launched", seed) == []
    assert error(comfy, "launched", "stock") > 1e-2
    run_on(comfy, checkpoint, None, "stock", seed)
    assert error(comfy, "launched", "stock") <= 1e-4


@pytest.mark.comfyui
def test_a_checkpoint_that_is_cut_short_in_mid_run_is_named(comfy, checkpoint, monkeypatch):
    monkeypatch.setitem(FILES, "video", f"checkpoints/{checkpoint.name}")
    prompt, _ = start_sampling(comfy, LAUNCHER | {"weights": "stream"}, name="video")
    os.truncate(checkpoint, 1000)
    with pytest.raises(PromptFailed, match=f"{checkpoint.name} has changed since it was loaded. Load it again"):
        comfy.wait(prompt, 60)
