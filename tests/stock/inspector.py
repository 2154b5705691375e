"""Looking into workers: whether weights lie in a read-only mapping of their file (Linux only), and what has run."""

import gc
import sys
from contextlib import ExitStack

import torch

from splitreel.models.runner import TransformerRunner
from splitreel.parallel.weights.inventory import take_apart
from splitreel.workers.caller import executors
from splitreel.workers.caller.config import ParallelConfig
from splitreel.workers.caller.model_handle import ModelHandle
from splitreel.workers.worker.context import ModelRunner

_settings = []
_updates = ExitStack()
_OF_A_STEP = {"numbers", "gather", "ulysses_in", "ulysses_out"}


def mapped_share(module):
    with open("/proc/self/maps") as maps:
        spans = [
            line.split()[0].split("-")
            for line in maps
            if " r--s " in line and (".safetensors" in line or ".gguf" in line)
        ]
    regions = [range(int(start, 16), int(stop, 16)) for start, stop in spans]
    pieces = [piece for weight in module.parameters() for piece in take_apart(weight)[0]]
    mapped = sum(piece.nbytes for piece in pieces if any(piece.data_ptr() in region for region in regions))
    return mapped / sum(piece.nbytes for piece in pieces)


def last_collectives(devices):
    return executors.executor_for(ParallelConfig(devices).device_set()).recent_costs[-1][0]["collectives"]


def collectives_of_steps(devices):
    """Of the recent calls that ran unknown code, whose ranks compare their course."""
    costs = executors.executor_for(ParallelConfig(devices).device_set()).recent_costs
    return [each for cost in costs if "numbers" in (each := cost[0]["collectives"]) and set(each) <= _OF_A_STEP]


def ask_workers(devices, method, a=None):
    """`a` is the output of a node that must run first."""
    return ModelHandle(ParallelConfig(devices), "tests.stock.inspector:Inspector", None).call(method)


class Inspector(ModelRunner):
    def mix_wan_tokens(self, ctx):
        """As an update of ComfyUI might. Calling it again undoes it."""
        from comfy.ldm.wan.model import WanFeedForward

        from splitreel.comfyui.worker import adapter

        from ..support.updates import updated

        adapter._checked_classes.clear()
        forward = WanFeedForward.forward
        if forward.__name__ == "forward":
            _updates.enter_context(updated(WanFeedForward, "forward", lambda self, x: forward(self, x).roll(1, 1)))
        else:
            _updates.close()

    def compiled_graphs(self, ctx):
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    def files_imported(self, ctx):
        return [str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values())]

    def most_texts_kept(self, ctx):
        runners = [each for each in gc.get_objects() if issubclass(type(each), TransformerRunner)]
        return max(len(runner.adapter._text._texts) for runner in runners)

    def torch_settings(self, ctx):
        """In the last split call since this was first asked."""
        from splitreel.comfyui.worker.splitter import Splitter

        def noting(*args, run=Splitter.run):
            _settings.append(torch.backends.cuda.matmul.allow_fp16_accumulation)
            return run(*args)

        if not _settings:
            Splitter.run = noting
            _settings.append(None)
        return _settings[-1]

    def mapped_shares(self, ctx):
        """Of the blocks of each model on this worker."""
        return [mapped_share(blocks) for blocks in self._blocks()]

    def mapped_gguf_shares(self, ctx):
        return [mapped_share(blocks) for blocks in self._blocks() if hasattr(blocks[0].ff.net[-1], "quantised")]

    def _blocks(self):
        runners = [each for each in gc.get_objects() if issubclass(type(each), TransformerRunner)]
        return [runner.adapter.weights.model.transformer_blocks for runner in runners]
