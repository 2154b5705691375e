"""What `splitreel bench` reports. Nothing here depends on how fast anything ran."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import blake3
import gpu_check
import psutil
import pytest
import torch
from packaging.requirements import Requirement

from splitreel.benchmarks import command as bench
from splitreel.benchmarks import report
from splitreel.benchmarks.harness import Contender, Settings, race
from splitreel.benchmarks.launch import run_benchmark
from splitreel.cli.main import main
from splitreel.workers.caller.model_handle import ModelHandle
from support.comfy_server import lend_packages


@pytest.fixture(scope="module")
def rows(workers):
    handle, value = ModelHandle(workers(2), "tests.core.runners:Probe", {}), torch.ones(250)
    twice = Contender(
        "workers", lambda: [handle.call("total", {"value": value})[0] for _ in "ab"][1], handle.parallel_config
    )
    return race(Settings("cpu:2", repeats=2), "sums", Contender("alone", lambda: 2 * value + 1.5), twice)


@pytest.mark.release
def test_a_row_has_the_error_and_each_workers_counts_over_all_calls(rows):
    assert [(row.contender, row.error) for row in rows] == [("alone", None), ("workers", 0.5)]
    assert [(worker["collectives"], worker["bytes_sent"]) for worker in rows[1].workers] == [(6, 6000)] * 2
    assert "6/6" in report.as_text(rows)


@pytest.mark.release
def test_bench_prints_json_with_the_hardware_and_draws_a_plot(rows, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(bench, "run_benchmark", lambda name, settings: rows)
    monkeypatch.setenv("COMFYUI_DIR", str(tmp_path))  # without ComfyUI, diffusers' model is replayed
    words = ["bench", "pipelines", "projection", "--only", "720p, 2 x 3090", "--json", "--plot"]
    assert main([*words, str(tmp_path / "plot.png")]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert "cores" in printed["hardware"] and 1 < printed["projection"][0]["speedup"] <= 2
    assert [row["contender"] for row in printed["rows"]] == ["alone", "workers"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bench everything", "Use any of scale, wan, sampling"),
        ("bench --repeats 0", "must be positive"),
        ("bench --plot missing/plot.png", "a folder that exists"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(words, message, capsys):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "only"),
    [
        pytest.param("scale", "first stage", marks=pytest.mark.comfyui),
        pytest.param("wan", "", marks=pytest.mark.comfyui),
        pytest.param("sampling", "short", marks=pytest.mark.comfyui),
        pytest.param("stages", "", marks=pytest.mark.comfyui),
        pytest.param("decode_stock", "small conv", marks=pytest.mark.comfyui),
        pytest.param("released", "", marks=pytest.mark.comfyui),
        ("pipelines", "short"),
        ("decode_pipelines", "small conv"),
        ("magi2", "refiner"),
    ],
)
def test_each_benchmark_runs_and_its_contenders_agree(name, only):
    rows = run_benchmark(name, Settings("cpu:2", repeats=1, only=only, tiny=True))
    errors = [row.error for row in rows if row.error is not None]
    assert errors and max(errors) <= (5e-2 if name == "released" else 1e-4)  # that one is in bfloat16


def test_gpu_check_has_a_part_for_every_gpu_test():
    tests = Path(gpu_check.__file__).parent
    marked = {
        path.relative_to(tests).as_posix() for path in tests.rglob("test_*.py") if "mark." + "gpu" in path.read_text()
    }
    assert marked <= {file for part in gpu_check.PARTS.values() for file in part.files}


def with_dependencies(*names):
    """The names of all that `pip install` brings for these."""
    pending, seen = [Requirement(name) for name in names], set()
    while pending:
        wanted = pending.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        for needed in map(Requirement, metadata.requires(wanted.name) or ()):
            if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras)):
                pending.append(needed)
    return {each.name for each in seen}


@pytest.mark.release
@pytest.mark.skipif(os.name == "nt", reason="symbolic links need privileges on Windows")
def test_gpu_check_needs_only_torch_safetensors_and_pytest(tmp_path):
    root = tmp_path / "bare"
    venv.create(root, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": root}))
    lend_packages(site, with_dependencies("torch", "safetensors", "pytest"))
    command = [root / "bin/python", gpu_check.__file__, "--report", tmp_path / "report.md", "core", "pipelines"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST"))}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "core: passed" in done.stdout and "pipelines: left out: needs diffusers" in done.stdout


def test_gpu_checks_stand_ins_give_way_to_the_real_packages(tmp_path, monkeypatch):
    """ComfyUI's own Python has them even where the one that runs the check does not."""
    with monkeypatch.context() as bare:
        bare.setattr(sys, "path", [])
        bare.delitem(sys.modules, "blake3")
        bare.delitem(sys.modules, "psutil")
        environment = gpu_check.lend_modules(tmp_path)
    program = "import blake3, psutil; print(blake3.__file__, psutil.__file__, sep='\\n')"
    files = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True, timeout=60)
    assert files.splitlines() == [blake3.__file__, psutil.__file__]
