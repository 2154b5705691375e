"""`make gpu-check`: every `gpu` test and the benchmark at released size, the most valuable first, with one report.

It installs nothing and needs no network. With only torch, safetensors and pytest it runs the first part; the others
run where what they need is present. Without a GPU it runs the same tests' CPU cases.

    python tests/gpu_check.py [--report FILE] [PART ...]
"""

import argparse
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PART_SECONDS = 570
PYTEST = [sys.executable, "-c", "import sys; del sys.path[0]; import pytest; sys.exit(pytest.main())"]
PYTEST += ["-q", "--tb=short", "-p", "no:cacheprovider"]
SPLITREEL = [sys.executable, "-c", "import sys; del sys.path[0]; from splitreel.cli.main import main; sys.exit(main())"]
# Stands in for an installed Splitreel.
LOADER = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("splitreel", {path!r})
sys.modules["splitreel"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["splitreel"])
"""


@dataclass(frozen=True)
class Part:
    summary: str
    needs: tuple  # modules, or "ComfyUI"
    files: tuple = ()  # of tests
    marks: str = ""
    benchmark: str = ""  # the name of a job of `splitreel bench released`
    seconds: int = PART_SECONDS


PIPELINE_LIBRARIES = ("diffusers", "transformers", "accelerate", "peft", "av", "scipy", "comfy_kitchen")
PARTS = {
    "core": Part(
        "kernels, exchanges, staging, weights, NCCL in a group of one, and MAGI-2's transformers",
        (),
        (
            *("core/test_kernels.py", "core/test_gpu.py", "core/test_recording.py"),
            *("magi2/test_experts.py", "magi2/test_transformers.py"),
        ),
        "not comfyui",
    ),
    "int8": Part("the released LTX-2.5 in int8", ("ComfyUI", "tqdm"), benchmark="int8"),
    "official": Part(
        "ComfyUI's LTX-2.5 template at released size, with a LoRA on int8, in a server with default flags",
        ("ComfyUI",),
        ("stock/test_default_comfyui.py",),
        "gpu",
        seconds=3600,
    ),
    "stock": Part("ComfyUI's sampler and VAEs", ("ComfyUI",), ("stock/test_gpu.py",), "gpu"),
    "graphs": Part(
        "CUDA graphs beside stock, and one rank's share of a step for 2, 4 and 8 ranks",
        ("ComfyUI",),
        ("stock/test_step_share.py",),
        "gpu",
    ),
    "bfloat16": Part("the released LTX-2.5 in bfloat16", ("ComfyUI", "tqdm"), benchmark="bfloat16"),
    "pipelines": Part(
        "LTX pipelines and their decoders",
        PIPELINE_LIBRARIES,
        ("pipelines/test_whole.py", "pipelines/test_api.py", "decode/test_gpu.py"),
        "gpu",
    ),
    "magi2": Part("MAGI-2 from prompt to video", PIPELINE_LIBRARIES, ("magi2/test_gpu.py",), "gpu"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}")
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    with tempfile.TemporaryDirectory(prefix="splitreel-gpu-check-") as shims:
        environment = lend_modules(Path(shims))
        hardware, num_gpus = describe_machine()
        verdicts, sections = [], []
        for name in args.parts or PARTS:
            print(f"{name}: {PARTS[name].summary} ...", flush=True)
            start = time.monotonic()
            verdict, output = run_part(PARTS[name], num_gpus, environment)
            print(f"{name}: {verdict}", flush=True)
            verdicts.append(f"| {name} | {PARTS[name].summary} | {verdict} | {time.monotonic() - start:.0f} |")
            sections += [f"## {name}\n\n```\n{output.strip()}\n```"] * bool(output)
            table = "\n".join(["| Part | Checks | Result | Seconds |", "|---|---|---|---|", *verdicts])
            args.report.write_text("\n\n".join(["# GPU check", hardware, table, *sections]) + "\n", encoding="utf-8")
    print(f"The report is in {args.report}.")
    return any("| FAILED" in verdict for verdict in verdicts)


def lend_modules(folder):
    """The environment for the parts, in which this checkout, psutil and blake3 can be imported."""
    (folder / "splitreel.py").write_text(LOADER.format(path=str(ROOT / "__init__.py")), encoding="utf-8")
    # Each Python looks for stand-ins last, since ComfyUI's may have the packages that this one lacks.
    stand_ins = folder / "stand_ins"
    stand_ins.mkdir()
    shutil.copy(ROOT / "tests/support/psutil_stand_in.py", stand_ins / "psutil.py")
    any_hash = "from hashlib import shake_128 as blake3\n"  # serves for the fingerprints of files
    (stand_ins / "blake3.py").write_text(any_hash, encoding="utf-8")
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.path.append({str(stand_ins)!r})\n", encoding="utf-8")
    sys.path[:] = [str(folder), *sys.path, str(stand_ins)]
    importlib.invalidate_caches()
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}


def describe_machine():
    import torch

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    cards = ", ".join(gpus) or "**No GPU was found, so only CPU cases ran**"
    return f"{cards}. torch {torch.__version__}, Python {platform.python_version()}, {platform.platform()}.", len(gpus)


def is_present(need):
    if need != "ComfyUI":
        return importlib.util.find_spec(need) is not None
    from splitreel.comfyui.shared.installation import find_installation

    return find_installation() is not None


def run_part(part, num_gpus, environment):
    """Its verdict and its output."""
    if missing := [need for need in part.needs if not is_present(need)]:
        return f"left out: needs {', '.join(missing)}", ""
    if not num_gpus and (part.marks == "gpu" or part.benchmark == "int8"):
        return "left out: needs a GPU", ""
    if part.benchmark:
        devices = {0: "cpu:2", 1: "0,0"}.get(num_gpus, "auto")  # two workers on one card test the split code
        command = [*SPLITREEL, "bench", "released", "--only", part.benchmark, "--repeats", "1", "--devices", devices]
    else:
        command = [*PYTEST, "-m", part.marks, *(str(ROOT / "tests" / file) for file in part.files)]
    with tempfile.TemporaryDirectory(prefix="splitreel-gpu-check-", ignore_cleanup_errors=True) as scratch:
        return run_command(command, environment | {"TMPDIR": scratch}, part.seconds)


def run_command(command, environment, seconds):
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            verdict = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = f"FAILED: not done within {seconds} s"
        finally:
            if process.poll() is None:  # its workers end with it
                os.killpg(process.pid, 9) if hasattr(os, "killpg") else process.kill()
                process.wait(30)
        log.seek(0)
        return verdict, log.read()[-30_000:]


if __name__ == "__main__":
    sys.exit(main())
