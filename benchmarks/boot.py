"""The script that one benchmark runs from, under any interpreter: boot.py NAME SETTINGS_JSON.

The rows are written to rows.json in the settings' folder.
"""

import dataclasses
import importlib.util
import json
import os
import sys
from pathlib import Path


def _main(name: str, fields: str) -> None:
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location("splitreel", here.parent / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["splitreel"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["splitreel"])

    import torch

    values = json.loads(fields)
    settings = importlib.import_module("splitreel.benchmarks.harness").Settings(
        **values | {"folder": Path(values["folder"])}
    )
    torch.set_num_threads(settings.threads)
    os.environ["SPLITREEL_THREADS"] = str(settings.threads)
    os.environ["SPLITREEL_SPEEDS"] = str(settings.folder / "speeds.json")  # it measures its own
    if settings.device.type == "cuda":
        torch.cuda.set_device(settings.device)
    with torch.inference_mode():
        rows = importlib.import_module(f"splitreel.benchmarks.{name}").run(settings)
    (settings.folder / "rows.json").write_text(json.dumps([dataclasses.asdict(row) for row in rows]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
