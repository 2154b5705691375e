"""The package as pip installs it, used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from splitreel.models.libraries import OLDEST
from support.ltx_folders import read_mp4

pytestmark = pytest.mark.release

CHECKOUT = Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    """A new virtual environment that borrows this one's libraries, but not its editable Splitreel."""

    def __init__(self, root, requirement):
        venv.create(root, symlinks=os.name != "nt")
        paths = sysconfig.get_paths(vars={"base": root, "platbase": root})
        self.scripts, self.package = Path(paths["scripts"]), Path(paths["purelib"], "splitreel")
        Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        run(self.scripts / "python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement, cwd=root)

    def files(self):
        found = (file for file in self.package.rglob("*") if file.is_file() and file.suffix != ".pyc")
        return {file.relative_to(self.package).as_posix(): file.read_bytes() for file in found}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, because building writes into the source tree."""
    skipped = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "tests", "*.mp4")
    return shutil.copytree(CHECKOUT, tmp_path_factory.mktemp("source") / "ComfyUI-Splitreel", ignore=skipped)


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, shutil.copytree(source, folder / "source"), cwd=folder)
    return Environment(folder / "an environment", next(folder.glob("*.whl")))


def test_the_wheel_holds_every_module_but_no_benchmark_and_no_top_level_nodes(source, from_wheel):
    folders = [folder for folder in source.iterdir() if folder.is_dir() and folder.name not in ("benchmarks", "docs")]
    files = [*source.glob("*.py"), *(file for folder in folders for file in folder.rglob("*") if file.is_file())]
    assert {file.relative_to(source).as_posix() for file in files} | {"py.typed"} == set(from_wheel.files())
    assert {path.name for path in from_wheel.package.parent.iterdir() if not path.suffix} == {"splitreel"}


@pytest.fixture(scope="module")
def from_git(source, tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    tmp_path = tmp_path_factory.mktemp("git")
    clone = shutil.copytree(source, tmp_path / "repository")
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--message", "All"]):
        run("git", *arguments, cwd=clone)
    return Environment(tmp_path / "environment", f"git+{clone.as_uri()}")


def test_a_git_url_installs_the_same_files_and_command(from_wheel, from_git, tmp_path):
    assert from_git.files() == from_wheel.files()
    assert run(from_git.scripts / "splitreel", "--version", cwd=tmp_path).startswith("splitreel 0.")


@pytest.mark.parametrize("origin", ["from_wheel", "from_git"])
def test_the_installed_demo_writes_a_video_with_sound(origin, request, tmp_path):
    installed = request.getfixturevalue(origin)
    location = run(installed.scripts / "python", "-c", "import splitreel; print(splitreel.__path__[0])", cwd=tmp_path)
    assert Path(location.strip()).samefile(installed.package)
    demo = [installed.scripts / "splitreel", "demo", "--devices", "cpu:2", "--output", "out.mp4", "--json"]
    report = json.loads(run(*demo, cwd=tmp_path))
    assert report["passed"] and report["layout"].startswith("ulysses=2")
    assert max(report["picture_difference"], report["sound_difference"]) < 1e-4
    (*_, frames, rate), (seconds, loudest) = read_mp4(tmp_path / "out.mp4")
    assert seconds == pytest.approx(frames / rate, abs=0.08) and loudest > 0.01
    assert [file.name for file in tmp_path.iterdir()] == ["out.mp4"]


def test_the_installed_command_takes_the_benchmarks_from_a_clone(source, from_wheel, tmp_path):
    command = [from_wheel.scripts / "splitreel", "bench", "projection", "--only", "720p, 2 x 3090", "--json"]
    with pytest.raises(AssertionError, match="Run this in a clone"):
        run(*command, cwd=tmp_path)
    assert 1 < json.loads(run(*command, cwd=source))["projection"][0]["speedup"] <= 2


def test_pipelines_also_equal_the_oldest_diffusers_that_we_ask_for(tmp_path):
    """The other tests run on the newest."""
    oldest, first = f"{OLDEST['diffusers']}.0", {"PYTHONPATH": str(tmp_path / "old")}
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target=old", f"diffusers=={oldest}", cwd=tmp_path)
    show = "import diffusers; print(diffusers.__version__)"
    assert run(sys.executable, "-c", show, cwd=tmp_path, **first).strip() == oldest
    tests = ["tests/pipelines/test_whole.py", "-k", "equals_diffusers", f"--basetemp={tmp_path / 'runs'}"]
    run(sys.executable, "-m", "pytest", *tests, cwd=CHECKOUT, **first)
