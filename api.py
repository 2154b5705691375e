"""The Python API: start workers, put a diffusers LTX pipeline on them, and call the pipeline as usual.

with splitreel.Workers("0,1") as workers:
    pipe = workers.put(LTX2Pipeline.from_pretrained(folder, dtype=torch.bfloat16))
    video, audio = pipe(prompt="...", return_dict=False)
"""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from .models.pipeline import Lora
from .parallel.files import file_ref
from .workers.caller import executors
from .workers.caller.config import ParallelConfig
from .workers.caller.errors import WorkerError

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

__all__ = ["WorkerError", "Workers"]

P = TypeVar("P", bound="DiffusionPipeline")

_putting = threading.Lock()  # pipelines may share components, and PEFT patches torch while it loads a LoRA


class Workers:
    """One worker process per device, for the length of a `with` block.

    The arguments are the launcher's inputs. Bad ones raise ValueError here; a job that fails on the workers raises
    `WorkerError`, and the next call starts new workers where that is needed.
    """

    def __init__(
        self, devices: str = "auto", *, weights: str = "auto", layout: str = "auto", kernel: str = "auto"
    ) -> None:
        self._parallel_config = ParallelConfig(devices, weights, layout, kernel)
        self._undo: ExitStack | None = None

    def __enter__(self) -> Workers:
        if self._undo is not None:
            raise RuntimeError("These workers are already running.")
        undo = ExitStack()
        undo.enter_context(executors.running(self._parallel_config))
        self._undo = undo
        return self

    def __exit__(self, *_: object) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()

    def put(self, pipeline: P, *, loras: Mapping[str | Path, float] | None = None) -> P:
        """Run the pipeline's transformer and video decoder on the workers until the block ends, and return it.

        Workers read the transformer from the files that it was loaded from. `loras` maps files to strengths; call `put`
        again to change them. Move the pipeline to a GPU, or enable its offloading, only afterwards.
        """
        if self._undo is None:
            raise RuntimeError("The workers are not running. Use them as `with Workers(...) as workers:`.")
        files = [(Path(os.path.expanduser(name)), strength) for name, strength in (loras or {}).items()]
        chosen = [Lora(file_ref(path, f"loras/{path.name}"), float(strength)) for path, strength in files]
        with _putting:
            from .models.diffusers_ltx.attach import attach

            attach(pipeline, self._parallel_config, chosen, self._undo)
        return pipeline

    def status(self) -> dict[str, Any]:
        """Plain data: each worker's device and memory, the link, and under "notes" what was chosen and why."""
        return executors.executor_for(self._parallel_config.device_set()).status()
