"""Folders stay in their files, so one that is far larger than this machine's memory makes a clip."""

import json
import shutil
import subprocess
import sys

import diffusers
import pytest
import torch
from stock.inspector import mapped_share

from splitreel.benchmarks.synthetic import write_checkpoint
from splitreel.models.diffusers_ltx.text import load_text_pipeline
from support import tiny_pipelines
from support.ltx_folders import read_mp4
from support.processes import peak_private_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and /proc")


@pytest.mark.parametrize("family", ["ltx-video", "ltx-2.3", "ltx-2.5"])
def test_a_text_encoder_stays_in_its_file(ltx_folder, family):
    pipe, _ = load_text_pipeline(ltx_folder(family) / "text_encoder", ltx_folder(family) / "tokenizer")
    assert mapped_share(pipe.text_encoder) == 1


@pytest.mark.release
def test_a_52_gb_folder_makes_a_clip_in_under_6_gb_of_private_memory(ltx_folder, tmp_path):
    """With the transformer of LTX-Video 13B, in float32."""
    folder = shutil.copytree(ltx_folder("ltx-video"), tmp_path / "model")
    config = tiny_pipelines.build_transformer("ltx-video").config
    sizes = {"num_attention_heads": 32, "attention_head_dim": 128, "cross_attention_dim": 4096, "num_layers": 48}
    with torch.device("meta"):
        transformer = diffusers.LTXVideoTransformer3DModel.from_config(config, **sizes)
    transformer.save_config(folder / "transformer")
    file = folder / "transformer/diffusion_pytorch_model.safetensors"
    size = write_checkpoint(file, transformer.state_dict(), lambda name, like: None).stat().st_size
    assert size > 51.9e9
    schedule = folder / "scheduler/scheduler_config.json"
    schedule.write_text(json.dumps(json.loads(schedule.read_text()) | {"shift_terminal": None}))  # allows one step

    command = [sys.executable, "-m", "splitreel", "generate", folder, "A fox.", "--devices", "cpu:2", "--json"]
    command += ["--layout", "ulysses", "--width", "64", "--height", "64", "--frames", "1", "--steps", "1"]
    with subprocess.Popen([*command, "--guidance", "1"], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            private = peak_private_bytes(lambda: [process.pid], lambda: process.poll() is not None, 550)
        finally:
            process.kill()
        assert process.wait() == 0
        assert json.loads(process.stdout.read())["notes"]["layout"].startswith("ulysses=2")
    file.unlink()
    print(f"{size / 1e9:.0f} GB in {private / 1e9:.1f} GB of private memory")
    assert read_mp4(tmp_path / "video.mp4")[0][:3] == (64, 64, 1) and private < 6e9
