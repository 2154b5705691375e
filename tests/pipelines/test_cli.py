"""The splitreel command. test_install.py runs the demo."""

import dataclasses
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file, save_file

from splitreel.cli import doctor, generate
from splitreel.cli.main import COMMANDS, main
from splitreel.models.diffusers_ltx import setup_check
from splitreel.models.pipeline import Lora, Settings, Video
from splitreel.models.pipeline_folders import open_pipeline
from splitreel.parallel.files import file_ref
from support import hub
from support.ltx_folders import read_mp4
from support.magi2_tiny import write_magi2
from support.processes import hearing_ctrl_c

SMALL = ["--width", "96", "--height", "96", "--frames", "9", "--steps", "2", "--devices", "cpu:2"]


@pytest.fixture
def splitreel(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and returns its exit code, stdout and stderr."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def run(*arguments):
        capsys.readouterr()
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.fixture
def online(monkeypatch):
    def point_at(address):
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        values = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in (values | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)

    return point_at


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: splitreel {command}")


def test_generate_passes_on_every_option(splitreel, ltx_folder, workers, lora_file, monkeypatch):
    folder, videos, write = ltx_folder("ltx-2.3"), [], generate.write_mp4
    pipeline = open_pipeline(file_ref(folder)).on(workers(2))
    monkeypatch.setattr(generate, "write_mp4", lambda video, path: (videos.append(video), write(video, path)))
    PIL.Image.new("RGB", (80, 60), (255, 0, 51)).save("cat.png")
    options = ["--image", "cat.png", "--seed", 4, "--negative", "blur", "--lora", f"{lora_file}:0.5", "--guidance", 1]
    options += ["--frame-rate", 12.5, "--refine-lora", lora_file, "--layout", "ring", "--weights", "stream", "--json"]
    code, out, err = splitreel("generate", folder, "A fox.", *SMALL, *options, "--output", "fox.mp4")
    assert code == 0, err
    report = json.loads(out)
    assert (report["family"], report["width"], report["sound"]) == ("LTX-2.3", 192, True)
    assert list(report["seconds"]) == ["encode", "sample", "refine", "decode"]
    assert report["notes"]["layout"].startswith("ring=2") and report["notes"]["weights"].startswith("stream")
    assert "Sample: 100%" in err
    assert read_mp4("fox.mp4")[0] == (192, 192, 9, 12.5)

    image, lora = torch.tensor([1, 0, 0.2]).expand(60, 80, 3), file_ref(lora_file)
    first = Settings(4, 96, 96, 9, 12.5, 2, 1.0, image=image, loras=(Lora(lora, 0.5),))
    latents = pipeline.refine(pipeline.sample(pipeline.encode("A fox.", "blur"), first), Settings(loras=(Lora(lora),)))
    torch.testing.assert_close(videos[0].frames, pipeline.decode(latents).frames, atol=1e-4, rtol=0)


def test_generate_fetches_only_what_it_needs_and_then_works_offline(splitreel, ltx_folder, workers, online, tmp_path):
    workers(2)
    folder = shutil.copytree(ltx_folder("ltx-2.0"), tmp_path / "repository")
    (folder / "ltx-2-19b-dev.safetensors").write_bytes(b"the same weights again, as one file")
    with hub.serving("someone/LTX-tiny", folder) as (address, downloads):
        online(address)
        code, out, err = splitreel("generate", "someone/LTX-tiny", "A fox.", *SMALL, "--frames", 10)
        assert (code, out) == (2, "") and "Use 9 or 17" in err
        assert all(name.endswith(".json") for name in downloads)
        code, out, err = splitreel("generate", "someone/LTX-tiny", "A fox.", *SMALL)
        assert code == 0 and "Wrote video.mp4: LTX-2.0, 96x96, 9 frames" in out, err
        assert "someone/LTX-tyni is not a folder" in splitreel("generate", "someone/LTX-tyni", "A fox.")[2]
        huggingface_hub.constants.HF_HUB_OFFLINE = True
    parts = {name.partition("/")[0] for name in downloads if name.endswith(".safetensors")}
    assert parts == {"transformer", "text_encoder", "vae", "connectors", "audio_vae", "vocoder"}
    assert splitreel("generate", "someone/LTX-tiny", "A fox.", *SMALL, "--output", "again.mp4")[0] == 0
    assert read_mp4("again.mp4") == read_mp4("video.mp4")


def test_a_magi2_repository_is_fetched_and_recognised(splitreel, online, tmp_path):
    with hub.serving("someone/magi", write_magi2(tmp_path / "magi")) as (address, _):
        online(address)
        code, _, err = splitreel("generate", "someone/magi", "A kite.", "--tier", "4k")
    assert code == 2 and 'MAGI-2 has no tier "4k". Use 272p, 540p, 1080p.' in err


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--output", "video.gif"], "must end in .mp4"),
        (["--output", "nowhere/video.mp4"], "nowhere does not exist"),
        (["--image", "video.mp4"], "The image video.mp4 cannot be read"),
        (["--lora", "absent.safetensors:0.5"], "absent.safetensors does not exist"),
        (["--height", "100"], "Use 96 or 128"),
        (["--tier", "540p"], "Give --width and --height"),
        (["--tier", "540p", "--width", "96"], "--tier sets the size"),
        (["--refine"], "cannot refine"),
        (["--devices", "cpu:0"], "asks for 0 workers"),
        (["--layout", "spiral"], "is not known"),
        (["--layout", "ring=2 ulysses=2", "--devices", "cpu:3"], "is for 4 workers"),
        (["--layout", "ring=2 shares=1:0:1", "--devices", "cpu:2"], "is for 3 workers"),
        (["--layout", "ring=2 ring=1", "--devices", "cpu:2"], "one setting twice"),
        (["--output", "x" * 300 + ".mp4"], "File name too long"),
        (["--width", "16416"], "Use 1 to 16,384"),
        (["--height", "32" + "0" * 400], "Use 1 to 16,384"),
        (["--frames", "10009"], "Use 1 to 10,001"),
        (["--steps", "10001"], "Use 1 to 10,000"),
        (["--frame-rate", "1e-9"], "Use 0.1 to 1,000"),
        (["--frame-rate", "1e9"], "Use 0.1 to 1,000"),
        (["--guidance", "1e30"], "Use 0 to 1,000"),
        (["--width", "16384", "--height", "16384"], "161 frames of 16384x16384 are over the limit"),
        (["--frames", "4001", "--frame-rate", "1"], "over the limit of 3,600 seconds"),
        (["--negative", "blur " * 20_001], "100,005 characters"),
        (["--negative", "caf\udce9"], "not valid UTF-8 at character 4"),
    ],
)
def test_generate_refuses_before_it_starts_workers(splitreel, ltx_folder, monkeypatch, options, complaint):
    monkeypatch.setattr(generate.executors, "running", lambda parallel_config: pytest.fail("workers were started"))
    Path("video.mp4").write_bytes(b"precious")
    code, out, err = splitreel("generate", ltx_folder("ltx-video"), "A fox.", *options)
    assert (code, out) == (2, "")
    assert complaint in err and "Traceback" not in err
    assert Path("video.mp4").read_bytes() == b"precious"


@pytest.mark.parametrize(
    "name", ["a:b.mp4", "pipe:1.mp4", "%d.mp4", ".mp4", "x" * 251 + ".mp4", "caf\udce9.mp4"], ids=range(6)
)
def test_any_name_that_the_file_system_takes_is_written(splitreel, ltx_folder, workers, name):
    workers(2)
    code, out, err = splitreel("generate", ltx_folder("ltx-video"), "A fox.", *SMALL, f"--output={name}")
    assert code == 0 and "Wrote" in out, err
    assert os.listdir() == [name]
    assert read_mp4(Path(name).rename("plain.mp4"))[0][:3] == (96, 96, 9)


def spoil(folder):
    """Put one NaN into the weights of a component."""
    for file in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for name, tensor in tensors.items():
            if name.endswith("weight"):
                tensor.view(-1)[0] = torch.nan
        save_file(tensors, file, {"format": "pt"})


@pytest.mark.parametrize(
    ("part", "stage"),
    [
        ("text_encoder", "Encoding the prompt"),
        ("connectors", "Encoding the prompt"),
        ("transformer", "Step 1"),
        ("latent_upsampler", "Upsampling"),
        ("vae", "Decoding"),
        ("vae", "Encoding the image"),
    ],
)
def test_the_first_stage_that_gives_nan_stops_the_job(splitreel, ltx_folder, workers, tmp_path, part, stage):
    workers(2)
    folder = shutil.copytree(ltx_folder("ltx-2.3"), tmp_path / "damaged")
    spoil(folder / part)
    PIL.Image.new("RGB", (96, 96)).save(tmp_path / "first.png")
    image = ["--image", tmp_path / "first.png"] * ("image" in stage)
    code, _, err = splitreel("generate", folder, "A fox.", *SMALL, "--guidance", 1, "--refine", *image)
    assert code == 1 and f"{stage} gave values that are not finite" in err and f"{part}/" in err
    assert os.listdir() == []


def test_a_lora_that_holds_nan_is_named(splitreel, ltx_folder, workers, lora_file, tmp_path):
    workers(2)
    shutil.copy(lora_file, tmp_path)
    spoil(tmp_path)
    loras = ["--lora", lora_file, "--lora", shutil.move(tmp_path / lora_file.name, tmp_path / "burnt.safetensors")]
    code, _, err = splitreel("generate", ltx_folder("ltx-video"), "A fox.", *SMALL, *loras)
    assert code == 1 and "the LoRA burnt.safetensors holds NaN" in err


@pytest.mark.parametrize("part", ["audio_vae", "vocoder"])
def test_where_only_the_sound_is_bad_the_picture_is_kept(splitreel, ltx_folder, workers, tmp_path, caplog, part):
    workers(2)
    folder = shutil.copytree(ltx_folder("ltx-2.3"), tmp_path / "damaged")
    spoil(folder / part)
    code, out, _ = splitreel("generate", folder, "A fox.", *SMALL, "--json")
    assert code == 0 and json.loads(out)["sound"] is False and "so the video has no sound" in caplog.text
    assert read_mp4("video.mp4") == ((96, 96, 9, 24.0), None)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("library", ["libtorch_cpu", "_imaging"])
@pytest.mark.release_except("libtorch")
def test_ctrl_c_during_imports_prints_one_line(library):
    command = [sys.executable, "-m", "splitreel", "generate", "nowhere", "A fox."]
    with hearing_ctrl_c():
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while library not in Path(f"/proc/{process.pid}/maps").read_text():
        assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=60)[1], process.returncode) == ("splitreel: interrupted\n", 130)


def test_a_mistyped_folder_is_not_looked_up_on_the_hub(splitreel):
    Path("models").mkdir()
    assert "lxt does not exist" in splitreel("generate", "models/lxt", "A fox.")[2]


@pytest.mark.parametrize(("difference", "code", "verdict"), [(1e-6, 0, "PASSED"), (1e-3, 1, "FAILED")])
def test_the_demo_judges_and_says_that_it_is_noise(splitreel, monkeypatch, difference, code, verdict):
    report = setup_check.Report("cpu:2", 2, "float32", "gloo", "torch", "ulysses=2", 0.0, difference, 0.0)
    monkeypatch.setattr(setup_check, "check_setup", lambda *_: (report, Video(torch.rand(2, 32, 32, 3), 24)))
    got, out, _ = splitreel("demo")
    assert got == code and out.startswith(verdict)
    assert "Speed-up" not in out and "noise" in out and Path("demo.mp4").exists()
    assert not dataclasses.replace(report, dtype="bfloat16", relative_error=0.2).passed


def test_doctor_reports_workers_and_a_fix_for_each_problem(splitreel, workers, monkeypatch, tmp_path):
    workers(2)
    (tmp_path / "comfy").mkdir()
    (tmp_path / "main.py").touch()
    (tmp_path / "comfyui_version.py").write_text('__version__ = "0.9.2"')
    monkeypatch.setenv("COMFYUI_DIR", str(tmp_path))
    code, out, _ = splitreel("doctor", "--devices", "cpu:2", "--json")
    report = json.loads(out)
    assert [worker["device"] for worker in report["pool"]["workers"]] == ["cpu", "cpu"]
    assert report["pool"]["link"] == "shared memory" and report["pool"]["bandwidth"] > 0
    assert code == 1
    assert {"what": "ComfyUI 0.9.2 is older than 0.33.", "fix": "Update ComfyUI.", "fatal": True} in report["problems"]

    (tmp_path / "comfyui_version.py").write_text('__version__ = "0.33.0"')
    code, out, _ = splitreel("doctor", "--devices", "cpu:2")
    assert code == 0
    assert all(f"\n{label} " in out for label in ("Host memory", "Worker 1", "Backend", "Kernel", "Link", "ComfyUI"))
    assert "has no Splitreel in custom_nodes" in out


def test_doctor_shows_each_host_of_a_cluster_and_names_an_absent_one(splitreel, monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    cluster = {"address": "127.0.0.1", "port": port, "devices": "cpu:1", "hosts": {"attic": 1}}
    (tmp_path / "clusters.json").write_text(json.dumps({"version": 1, "clusters": {"home": cluster}}))
    monkeypatch.setenv("SPLITREEL_CLUSTERS", str(tmp_path / "clusters.json"))
    command = [sys.executable, "-m", "splitreel", "worker", "--name", "attic", "--main", f"127.0.0.1:{port}"]
    seat = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}  # as torchrun sets them
    with subprocess.Popen([*command, "--models", tmp_path, "--devices", "cpu"], env=os.environ | seat) as attic:
        try:
            out = splitreel("doctor", "--devices", "cluster:home")[1]
        finally:
            attic.kill()
    hosts = [line.split(maxsplit=1)[1] for line in out.splitlines() if line.startswith("Host  ")]
    assert [host.partition(", ")[0] for host in hosts] == ["main: 1 worker(s)", "attic: 1 worker(s)"]
    assert hosts[1].endswith("B/s from each to the main host")

    monkeypatch.setenv("SPLITREEL_HOSTS_SECONDS", "0.5")
    code, out, _ = splitreel("doctor", "--devices", "cluster:home")
    assert code == 1 and "attic" in out.partition("\nProblem")[2]


@pytest.mark.parametrize(
    ("changes", "fix"),
    [
        ({}, None),
        ({"link": "gloo, staged through host memory"}, "NCCL|SPLITREEL_BACKEND"),
        ({"notes": {"backend": "NCCL failed its start-up check"}}, "NCCL_P2P_DISABLE"),
        ({"bandwidth": 4e8}, "x1 slot"),
        ({"host_bandwidth": 1e8}, "faster network"),
        ({"second": {"name": "GTX 1080"}}, None),
        ({"link": "shared memory"}, None),
        ({"second": {"device": "cuda:0"}}, "each GPU once"),
    ],
)
def test_what_doctor_says_of_gpus(changes, fix):
    gpu = {"host": "main", "device": "cuda:0", "name": "RTX 4090"}
    pool = {"link": "nccl", "notes": {}, "bandwidth": 12e9, "host_bandwidth": None} | changes
    problems = doctor.pool_problems(pool | {"workers": [gpu, gpu | {"device": "cuda:1"} | pool.get("second", {})]})
    assert len(problems) == bool(fix)
    assert all(any(word in problem.fix for word in fix.split("|")) for problem in problems)


def test_doctor_compares_versions_as_numbers():
    versions = {"torch": "2.13.0+cpu", "diffusers": "0.9.0", "transformers": "5.0.0", "accelerate": "1.0", "peft": None}
    (problem,) = doctor.library_problems(versions)
    assert "diffusers is 0.9.0, peft is missing" in problem.what and not problem.fatal
    assert shlex.split(problem.fix.splitlines()[-1]) == [
        sys.executable,
        "-m",
        "pip",
        "install",
        "diffusers>=0.43",
        "peft>=0.17",
    ]
    assert doctor.library_problems(versions | {"torch": "2.7.1"})[1].fatal
