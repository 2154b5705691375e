"""Damaged folders and impossible settings are refused by name, before any worker is asked."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from splitreel.models import pipeline_output
from splitreel.models.diffusers_ltx.folder import files_to_download
from splitreel.models.pipeline import Lora, Prompt, Settings, Video
from splitreel.models.pipeline_folders import find_pipelines, open_pipeline
from splitreel.models.pipeline_output import write_mp4
from splitreel.parallel.files import file_ref
from splitreel.workers.caller.errors import WorkerError
from support import tiny_pipelines
from support.ltx_folders import read_mp4

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def folder(ltx_folder, tmp_path):
    return shutil.copytree(ltx_folder("ltx-2.5"), tmp_path / "my model")


def opened(folder):
    return open_pipeline(file_ref(folder))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("damage", ["is missing", "is cut off"])
def test_a_bad_shard_is_named(folder, damage):
    shutil.rmtree(folder / "transformer")
    tiny_pipelines.build_transformer("ltx-2.5").save_pretrained(folder / "transformer", max_shard_size="400KB")
    assert opened(folder).family == "LTX-2.5"
    shard = sorted((folder / "transformer").glob("*.safetensors"))[1]
    shard.unlink() if damage == "is missing" else shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{shard.name} {damage}.*Download it again"):
        opened(folder)


@pytest.mark.parametrize(
    "name",
    [
        "text_encoder/model.safetensors",
        f"vocoder/{WEIGHTS}",
        f"diffusion_decoder/{WEIGHTS}",
        "model_index.json",
        "vae/config.json",
        "scheduler/scheduler_config.json",
        "tokenizer/tokenizer.json",
    ],
)
@pytest.mark.parametrize("kept", [None, 0, 0.5], ids=["missing", "empty", "half"])
def test_every_file_that_a_run_needs_is_checked(folder, name, kept):
    file = folder / name
    file.unlink() if kept is None else file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(ValueError, match=f"{name.partition('/')[0]}.*Download"):
        opened(folder)


def test_a_git_lfs_pointer_is_recognised(folder):
    (folder / "vae" / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        opened(folder)


def test_configs_saved_by_a_windows_editor_read_the_same(folder):
    for file in (folder / "model_index.json", folder / "scheduler/scheduler_config.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert opened(folder).family == "LTX-2.5"


def test_a_folder_of_the_wrong_kind(folder, tmp_path):
    for wrong in (folder / "transformer", folder.parent):
        with pytest.raises(ValueError, match=r"is not a pipeline.*Did you mean .*my model\?"):
            opened(wrong)
    with pytest.raises(ValueError, match=r"is a file.*ComfyUI's own loaders"):
        opened(folder / "vae" / WEIGHTS)
    edit_json(folder / "transformer/config.json", quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(ValueError, match="transformer is quantised"):
        opened(folder)
    for entry in (["diffusers", "WanTransformer3DModel"], None, 3):
        edit_json(folder / "model_index.json", _class_name="WanPipeline", transformer=entry)
        with pytest.raises(ValueError, match="holds a WanPipeline, which has no LTX transformer"):
            opened(folder)


def test_a_scheduler_that_diffusers_lacks_is_not_replaced(folder):
    edit_json(folder / "scheduler/scheduler_config.json", _class_name="FutureScheduler")
    with pytest.raises(ValueError, match=r"FutureScheduler.*Upgrade diffusers"):
        opened(folder)


def test_weights_that_do_not_fit_their_config(folder, workers):
    tensors = load_file(folder / "text_encoder/model.safetensors")
    del tensors[next(name for name in sorted(tensors) if "mlp.up_proj" in name)]
    save_file(tensors, folder / "text_encoder/model.safetensors")
    with pytest.raises(WorkerError, match=r"text_encoder lacks the tensor .*up_proj"):
        opened(folder).on(workers(2)).encode("A fox.")


def test_of_two_sets_of_text_encoder_shards_the_one_that_transformers_reads_is_fetched(folder):
    """Lightricks/LTX-2 has both."""
    for stem in ("diffusion_pytorch_model", "model"):
        index = {"weight_map": {"weight": f"{stem}-00001-of-00001.safetensors"}}
        (folder / f"text_encoder/{stem}.safetensors.index.json").write_text(json.dumps(index))
    fetched = [name for name in files_to_download(folder, False) if name.startswith("text_encoder/")]
    assert fetched == ["text_encoder/model-00001-of-00001.safetensors"]


def test_only_pipelines_are_listed(folder, tmp_path):
    for name in ("owner/magi/preview", ".cache/hidden/preview", "stray/vae"):
        (tmp_path / name).mkdir(parents=True)
    assert find_pipelines(tmp_path) == ["my model", "owner/magi"]
    assert find_pipelines(tmp_path / "absent") == []


@pytest.mark.parametrize(
    ("family", "numbers", "message"),
    [
        ("ltx-2.5", {"width": 1280, "height": 720}, "height is 720, but must be a multiple of 32. Use 704 or 736."),
        ("ltx-2.5", {"width": 16}, "Use 32."),
        ("ltx-video", {"frames": 120}, "frames is 120, but must be a multiple of 8, plus 1. Use 113 or 121."),
        ("ltx-video", {"audio_guidance": 2}, "LTX-Video makes no sound"),
        ("ltx-2.0", {"guidance": 0.5}, "must be at least 1"),
        ("ltx-2.0", {"steps": -1}, "steps is -1, but must be above 0"),
        ("ltx-2.0", {"frame_rate": float("nan")}, "frame_rate is nan"),
        ("ltx-2.0", {"seed": -1}, "seed is -1"),
        ("ltx-2.0", {"frames": 1, "frame_rate": 60}, "too short to have sound. Use 9 frames"),
        ("ltx-2.0", {"steps": 1}, "Use 2 or more"),
    ],
)
def test_settings_that_the_model_cannot_take(ltx_folder, family, numbers, message):
    pipeline = opened(ltx_folder(family))
    for attempt in (pipeline.check, lambda settings: pipeline.sample(Prompt(pipeline.family, "", "", {}), settings)):
        with pytest.raises(ValueError, match=message):
            attempt(Settings(**numbers))


def test_stages_that_the_folder_lacks(ltx_folder):
    with pytest.raises(ValueError, match="cannot refine"):
        opened(ltx_folder("ltx-video")).check(Settings(), Settings())
    with pytest.raises(ValueError, match=r"twice the size\. Use 1536"):
        opened(ltx_folder("ltx-2.3")).check(Settings(), Settings(width=1920))
    with pytest.raises(ValueError, match='has no "diffusion" decoder'):
        opened(ltx_folder("ltx-2.3")).check(Settings(), decoder="diffusion")
    for small in (Settings(width=64), Settings(frames=1)):
        with pytest.raises(ValueError, match="at least 96x96 pixels and 9 frames"):
            opened(ltx_folder("ltx-2.5")).check(small, decoder="diffusion")
    with pytest.raises(ValueError, match=r"made by LTX-2\.3, not LTX-2\.5"):
        opened(ltx_folder("ltx-2.5")).sample(Prompt("LTX-2.3", "", "", {}), Settings())


def test_a_file_that_is_no_lora(ltx_folder, tmp_path):
    save_file({"lora_unet_down_blocks_0.lora_up.weight": torch.zeros(2, 2)}, tmp_path / "sd.safetensors")
    (tmp_path / "pickled.ckpt").write_bytes(b"PK\x03\x04" * 8)
    for name, complaint in (("sd.safetensors", "is not an LTX LoRA"), ("pickled.ckpt", "is not a .safetensors file")):
        with pytest.raises(ValueError, match=f"{name} {complaint}"):
            opened(ltx_folder("ltx-2.5")).check(Settings(loras=(Lora(file_ref(tmp_path / name)),)))


def clip():
    return Video(torch.rand(25, 32, 48, 3), 12.5, torch.sin(torch.arange(88200) / 9).expand(2, -1) / 2, 44100)


def test_an_mp4_keeps_its_frame_rate_and_sound(tmp_path):
    write_mp4(clip(), tmp_path / "é b: c.MP4")
    picture, sound = read_mp4(tmp_path / "é b: c.MP4")
    assert picture == (48, 32, 25, 12.5)
    assert sound == pytest.approx((2, 0.5), abs=0.08)


def test_a_video_that_cannot_take_its_name_is_kept(tmp_path):
    (tmp_path / "taken.mp4").mkdir()
    with pytest.raises(OSError, match="The video is in") as caught:
        write_mp4(clip(), tmp_path / "taken.mp4")
    assert read_mp4(str(caught.value).rpartition(" is in ")[2][:-1])[0] == (48, 32, 25, 12.5)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_an_existing_output_survives_a_failed_write(tmp_path, monkeypatch, failure):
    def encode_then_fail(*arguments, encode=pipeline_output._encode):
        encode(*arguments)
        raise failure

    (tmp_path / "old.mp4").write_bytes(b"precious")
    monkeypatch.setattr(pipeline_output, "_encode", encode_then_fail)
    with pytest.raises(failure):
        write_mp4(clip(), tmp_path / "old.mp4")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"old.mp4": b"precious"}
