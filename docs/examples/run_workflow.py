"""Post a workflow in API format to a running ComfyUI, wait for it, and fetch its videos into the present folder.

It needs only Python's standard library.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workflow", type=Path, help="a file such as those in workflows/api")
    parser.add_argument("--server", default="http://127.0.0.1:8188", help="default: %(default)s")
    parser.add_argument("--devices", help='replaces the devices in the workflow: "auto", "0,2", "cpu:2", ...')
    parser.add_argument("--timeout", type=float, default=6 * 3600, help="seconds to wait (default: six hours)")
    options = parser.parse_args()
    server = options.server.rstrip("/")

    prompt = read_prompt(options.workflow)
    for node in prompt.values():
        if options.devices and node["class_type"] in ("SplitreelLauncher", "SplitreelSetupCheck"):
            node["inputs"]["devices"] = options.devices

    for output in wait_for(server, queue(server, prompt), options.timeout).values():
        for text in output.get("text", []):
            print(text)
        for file in output.get("images", []):  # Save Video lists its files here too
            target = Path(Path(file["filename"]).name)
            target.write_bytes(fetch(f"{server}/view?{urlencode(file)}"))
            print(f"Saved {target}")


def read_prompt(path: Path) -> dict[str, Any]:
    try:
        prompt = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"{path} cannot be read as JSON: {error}")
    if not isinstance(prompt, dict) or not all(isinstance(n, dict) and "class_type" in n for n in prompt.values()):
        sys.exit(f"{path} is not in API format. Open it in ComfyUI and choose File > Export (API).")
    return prompt


def queue(server: str, prompt: dict[str, Any]) -> str:
    body = json.dumps({"prompt": prompt}).encode()
    answer = json.loads(fetch(Request(f"{server}/prompt", body, {"Content-Type": "application/json"})))
    if answer["node_errors"]:  # ComfyUI still runs the outputs that are valid
        print(f"Part of the workflow is left out: {json.dumps(answer['node_errors'], indent=2)}", file=sys.stderr)
    return answer["prompt_id"]


def wait_for(server: str, prompt_id: str, seconds: float) -> dict[str, Any]:
    """The prompt's outputs, by node id."""
    deadline = time.monotonic() + seconds
    while not (history := json.loads(fetch(f"{server}/history/{prompt_id}"))):
        if time.monotonic() > deadline:
            sys.exit(f"The prompt {prompt_id} has not ended after {seconds:g} s. It is left in ComfyUI's queue.")
        time.sleep(0.5)
    if run := history[prompt_id]["prompt"][3].get("splitreel_run"):
        show(run)
    for event, details in history[prompt_id]["status"]["messages"]:
        if event == "execution_error":
            sys.exit(f"{details['node_type']} failed: {details['exception_message'].strip()}")
        if event == "execution_interrupted":
            sys.exit("The prompt was cancelled.")
    return history[prompt_id]["outputs"]


def show(run: dict[str, Any]) -> None:
    """Splitreel's record of the run."""
    launchers = [report for report in run["nodes"].values() if report["source"]]
    for line in dict.fromkeys(line for report in launchers for line in (*report["notices"], report["line"])):
        print(line, file=sys.stderr)
    print(f"Split: {'yes' if run['split'] else 'no'}. {run['times']}", file=sys.stderr)


def fetch(request: str | Request) -> bytes:
    try:
        with urlopen(request, timeout=60) as response:
            return response.read()
    except HTTPError as error:
        sys.exit(f"ComfyUI refused the request ({error.code}): {error.read().decode(errors='replace')}")
    except OSError as error:
        sys.exit(f"ComfyUI does not answer ({error}). Start it, or give its address with --server.")


if __name__ == "__main__":
    main()
