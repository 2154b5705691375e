"""A real ComfyUI server, driven over HTTP."""

import importlib.metadata
import itertools
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
import uuid
from pathlib import Path

from splitreel.comfyui.shared.installation import find_installation

NO_COMFYUI = "no ComfyUI found: set COMFYUI_DIR and COMFYUI_PYTHON, or install it in comfy-cli's default folder"
PACK = Path(__file__).parents[2]
# What pipelines and the in-server checks add to ComfyUI's environment. All are pure Python.
LENT = ("diffusers", "accelerate", "peft", "importlib_metadata", "zipp")


class PromptFailed(AssertionError):
    """`str()` is the message that the user sees."""

    def __init__(self, message, details=""):
        super().__init__(message)
        if hasattr(self, "add_note"):
            self.add_note(details)


class ComfyServer:
    """Everything that ComfyUI writes goes below `base`, which also holds its `models`, `input` and `output`."""

    def __init__(
        self,
        base,
        flags=(),
        environment=None,
        prefix=(),
        models_from=None,
        packs=(),
        lent=LENT,
        python=None,
        on_gpu=False,
    ):
        self.base, self.models, self.output = base, base / "models", base / "output"
        self.flags, self.environment, self.prefix, self.models_from = flags, environment or {}, prefix, models_from
        self.packs, self.lent, self.python, self.on_gpu = packs, lent, python, on_gpu
        self.client_id = uuid.uuid4().hex
        self.fresh_seed = itertools.count(1000).__next__  # so that ComfyUI's cache cannot answer a prompt

    def __enter__(self):
        installation = find_installation()
        for folder in ("custom_nodes", "input", "user", "lent", "tmp"):
            (self.base / folder).mkdir(parents=True, exist_ok=True)
        (self.base / "custom_nodes/ComfyUI-Splitreel").symlink_to(PACK)
        (self.base / "custom_nodes/probe_pack").symlink_to(Path(__file__).parent / "probe_pack")
        for pack in self.packs:
            (self.base / "custom_nodes" / pack.name).symlink_to(pack)
        lend_packages(self.base / "lent", self.lent)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{self.port}", self.base / "comfyui.log"
        command = [*self.prefix, self.python or installation.python, installation.root / "main.py"]
        command += ["--disable-api-nodes", *([] if self.on_gpu else ["--cpu"])]
        command += ["--listen", "127.0.0.1", "--port", str(self.port), "--base-directory", self.base]
        command += ["--database-url", "sqlite:///:memory:", *self.flags]
        environment = {**os.environ, "PYTHONPATH": str(self.base / "lent"), "TMPDIR": str(self.base / "tmp")}
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                command, cwd=self.base, env=environment | self.environment, stdout=log, stderr=subprocess.STDOUT
            )
        try:
            self._wait_until_up()
            if self.models_from:
                shutil.copytree(self.models_from, self.models, dirs_exist_ok=True)
            else:
                self.call("support.in_server:write_models")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait(30)

    def get(self, path):
        with urllib.request.urlopen(self.url + path, timeout=60) as response:
            body = response.read()
            return json.loads(body) if response.headers.get_content_type() == "application/json" else body

    def post(self, path, body=None):
        data = json.dumps(body or {}).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            with urllib.request.urlopen(request, timeout=60) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise PromptFailed(error.read().decode()) from None

    def queue(self, prompt):
        answer = self.post("/prompt", {"prompt": prompt, "client_id": self.client_id})
        if answer["node_errors"]:
            raise PromptFailed(json.dumps(answer["node_errors"]))
        return answer["prompt_id"]

    def wait(self, prompt_id, seconds=300):
        """The prompt's outputs by node id."""
        deadline = time.monotonic() + seconds
        while not (history := self.get(f"/history/{prompt_id}")):
            assert time.monotonic() < deadline, f"the prompt did not end within {seconds} s\n{self.log_tail()}"
            time.sleep(0.04)
        for event, details in history[prompt_id]["status"]["messages"]:
            if event == "execution_error":
                raise PromptFailed(details["exception_message"].strip(), self.log_tail())
            if event == "execution_interrupted":
                raise PromptFailed("interrupted")
        return history[prompt_id]["outputs"]

    def run(self, prompt, seconds=300):
        return self.wait(self.queue(prompt), seconds)

    def call(self, function, **arguments):
        """Run "folder.module:function" of tests/ inside the server, as a prompt. JSON goes in and comes out.

        There, `import splitreel` gives the copy that ComfyUI loaded. Such modules must not import pytest.
        """
        inputs = {"function": function, "arguments": json.dumps(arguments), "nonce": uuid.uuid4().hex}
        return json.loads(self.run({"1": {"class_type": "TestCall", "inputs": inputs}})["1"]["text"][0])

    def notices(self, prompt_id):
        """What the launchers of a finished prompt said of work that ran unsplit."""
        extra_data = self.get(f"/history/{prompt_id}")[prompt_id]["prompt"][3]
        return [notice for notices in extra_data.get("splitreel_notices", {}).values() for notice in notices]

    def pool(self, devices):
        """A pool's status, even while a prompt runs."""
        return self.get(f"/test/pool?devices={urllib.parse.quote(devices)}")

    def log_tail(self):
        lines = self.log.read_text(errors="replace").rpartition("got prompt")[2].splitlines()
        return "\n".join([line[:200] for line in lines if line.strip(" ^~") and "site-packages" not in line][-60:])

    def _wait_until_up(self):
        deadline = time.monotonic() + 180
        while True:
            assert self.process.poll() is None and time.monotonic() < deadline, self.log_tail()
            try:
                assert self.get("/object_info/SplitreelLauncher"), self.log_tail()
                return
            except OSError:
                time.sleep(0.2)


def lend_packages(folder, names):
    """Link installed packages into `folder`: so as to leave ComfyUI's environment alone."""
    tops = {}  # packages can share a folder, as NVIDIA's do
    for name in names:
        try:
            distribution = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            continue
        tops |= {file.parts[0]: distribution.locate_file(file.parts[0]) for file in distribution.files}
    for top in tops.keys() - {"..", "__pycache__"}:
        (folder / top).symlink_to(tops[top])
