"""The caller's side of `runner.TransformerRunner`."""

from __future__ import annotations

from typing import Any

from ..parallel.memory import gigabytes
from ..workers.caller import ahead
from ..workers.caller.config import ParallelConfig
from ..workers.caller.errors import WorkerError
from ..workers.caller.model_handle import ModelHandle

_LEAST_EXTRA_BYTES = 10**9
_EARLY_FILL = 0.8  # of a device's free memory, before the size of a call is known
_FILL_STEPS = 16


class TransformerHandle(ModelHandle):
    """A weightless handle on the transformer that `adapter`, named as "models.some.module:Class", builds."""

    def __init__(
        self,
        parallel_config: ParallelConfig,
        adapter: str,
        source: Any,
        weight_bytes: int | None = None,
        runner: str = "models.runner:TransformerRunner",
    ) -> None:
        super().__init__(parallel_config, runner, {"adapter": adapter, "source": source}, weight_bytes)
        self._extra_bytes = 0

    def load_ahead(self, busy_gpus: list[int]) -> None:
        """Build the model in the background, and bring it to every device but these, until a call wants the workers."""

        def load() -> None:
            for step in range(1, _FILL_STEPS + 1):
                arguments = {"part": _EARLY_FILL * step / _FILL_STEPS, "busy_gpus": busy_gpus}
                if self.executor.num_waiting or all(self.call("warm_up", arguments)):
                    break

        if not self.is_loaded:
            ahead.run(self.executor, load, busy_gpus)

    def forward(self, inputs: Any, working_bytes: int, loras: Any = None, lora_version: object = None) -> list[Any]:
        """The shards of the output, from the ranks that took part.

        Estimates cannot see the scratch memory of every GPU's kernels. So after running out of memory once, the
        workers keep fewer weights and try again.
        """
        arguments = {"inputs": inputs, "loras": loras, "lora_version": lora_version}
        while True:
            try:
                arguments["extra_bytes"] = self._extra_bytes
                shards = self.call("forward", arguments, working_bytes=working_bytes + self._extra_bytes)
                return [shard for shard in shards if shard is not None]
            except WorkerError as error:
                if not error.out_of_memory or self._extra_bytes:
                    raise
            self._extra_bytes = max(2 * working_bytes, _LEAST_EXTRA_BYTES)
            self.executor.forget_error()
            self.executor.note(
                "memory", f"a worker ran out, so each now leaves {gigabytes(self._extra_bytes)} more free"
            )
