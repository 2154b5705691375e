"""The released LTX-2.5 in int8, from a sparse file through the real loader and runner, on the meta device.

One rank runs against a counting allocator of its card's size; its peers are only figures. Runs inside ComfyUI.
"""

import functools
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import comfy.sd
import comfy.weight_adapter
import comfy_kitchen
import folder_paths
import torch
from stock import calls
from stock.activations import META, released_call

from splitreel.benchmarks.allocator import CountingAllocator
from splitreel.benchmarks.machines import MACHINES
from splitreel.benchmarks.released_files import write_transformer
from splitreel.comfyui.caller import loras
from splitreel.comfyui.caller.model_proxy import launch_model
from splitreel.comfyui.shared import installation
from splitreel.comfyui.shared.ambient import ambient_state
from splitreel.comfyui.shared.loaders import mapping_model
from splitreel.comfyui.worker import kernels
from splitreel.comfyui.worker.runner import ComfyRunner
from splitreel.parallel import memory
from splitreel.parallel.attention.chooser import Kernels
from splitreel.parallel.files import file_ref
from splitreel.parallel.group import Group
from splitreel.parallel.hooks import replaced
from splitreel.parallel.layout import Layout
from splitreel.parallel.packet import Packet
from splitreel.workers.caller.config import ParallelConfig
from splitreel.workers.caller.input_cache import InputCache
from splitreel.workers.worker.context import WorkerContext
from splitreel.workers.worker.model_cache import ModelCache
from support.lagging_link import LaggingLink


@functools.cache
def int8_source(blocks):
    path = Path(folder_paths.get_temp_directory(), f"released-int8-{blocks}.safetensors")
    write_transformer(path, True, lambda name: False, torch.device("cpu"), num_layers=blocks)
    return source_of(path)


def source_of(path, dtype=torch.bfloat16):
    origin = {
        "comfyui": installation.describe(),
        "loader": "load_diffusion_model",
        "file": file_ref(path),
        "index": None,
    }
    return {
        "adapter": "comfyui.worker.adapter:ComfyAdapter",
        "source": origin | {"options": {}, "dtype": dtype},
    }


def fused_int8_linear(x, weight, *args, **kwargs):
    """Allocates what comfy-kitchen's CUDA kernel does."""
    quantised = torch.empty_like(x, dtype=torch.int8)
    return quantised.new_empty((*x.shape[:-1], len(weight)), dtype=x.dtype)


class Rank:
    """One worker of a profile."""

    def __init__(self, profile, rank, fused=True, blocks=48, source=None):
        self.fused = fused
        self.profile, self.link, self.notes = profile, LaggingLink(), {}
        # What plans leave free is for the allocator's fragments, so no tensor may need it.
        self.allocator = CountingAllocator(profile.capacity(rank) - memory.GPU_RESERVE_BYTES)
        self.cache, self.input_cache = ModelCache(META), InputCache()
        group = Group(self.link, range(len(profile.cards)), rank, META)
        group.share_numbers = self._budgets
        self.ctx = WorkerContext(group, profile.topology, Kernels(check=False), note=self.notes.__setitem__)
        # As on a GPU, compute in bfloat16, with fused attention.
        with replaced(comfy.model_management, "unet_manual_cast", lambda *_: torch.bfloat16):
            self.runner = self.cache._runners["model"] = ComfyRunner(self.ctx, source or int8_source(blocks))
        self.runner.adapter.check_split = lambda ctx: None
        self.network = self.runner.adapter.weights.model
        self.block = sum(weight.nbytes for weight in self.runner.adapter.family.blocks[0].state_dict().values())

    def _budgets(self, free, *sizes):
        mine = self.profile.capacity(self.ctx.group.rank)
        return [[free + self.profile.capacity(rank) - mine, *sizes] for rank in range(self.ctx.group.size)]

    @contextmanager
    def device(self):
        def free_bytes(device):
            return self.allocator.capacity + memory.GPU_RESERVE_BYTES - self.allocator.alive

        with torch.inference_mode(), replaced(memory, "free_bytes", free_bytes), self.allocator, ExitStack() as stack:
            stack.enter_context(replaced(torch, "Generator", lambda device=None, real=torch.Generator: real()))
            if self.fused:
                stack.enter_context(replaced(comfy_kitchen, "int8_linear", fused_int8_linear))
                stack.enter_context(replaced(kernels, "has_fused_int8", lambda device: True))
            yield

    def step(self, size, compute=True, **loras):
        return self.run(released_call(self.network, size), compute, **loras)

    def run(self, call, compute=True, **loras):
        """One call. Unless it is to `compute` or has weights to fetch, it stops once they are placed."""
        call = call | {"transformer_options": {}}
        inputs = {"arguments": call, "backend": "pytorch", "settings": ambient_state(torch.device("cpu"))}
        inputs |= dict.fromkeys(["compile", "patches", "dequantiser"])
        arguments = self.input_cache.prepare({"inputs": inputs, **loras})
        self.ctx, traffic = replace(self.ctx, number=self.ctx.number + 1), self.ctx.group.traffic
        traffic.reset()
        facts, run_shard = {"sent": Packet(arguments.new).size}, self.runner.adapter.run_shard

        def measured(ctx, inputs, mesh):
            facts.update(placed=traffic.uploaded_bytes, held=self.runner.held_bytes)
            facts["estimate"] = self.runner.adapter.activation_bytes(inputs, mesh.layout)
            self.allocator.peak = self.allocator.alive
            # A pass that fetches nothing holds what `counted_activations` has counted, and takes long to count again.
            if compute or self.runner.weights.offloaded or self.runner.weights.sharded_bytes:
                run_shard(ctx, inputs, mesh)

        with self.device(), replaced(self.runner.adapter, "run_shard", measured):
            self.runner.forward(self.ctx, **self.cache.restore_arguments("model", arguments))
            self.link.finish()
        if self.ctx.idle:
            return None
        facts["moved"] = traffic.uploaded_bytes - facts["placed"] + traffic.bytes_sent["weights"]
        return facts | {"peak": self.allocator.peak, "layout": self.notes["layout"].partition(" on ")[0]}


@functools.cache
def counted_activations(size, layout):
    """With every weight resident, the peak beyond them is the activations alone."""
    rank = Rank(MACHINES["8 x H100"], 0, blocks=3)  # each block has the same peak
    rank.ctx.layout = layout
    facts = rank.step(size)
    assert str(Layout.parse(layout) if layout != "single" else Layout()) == facts["layout"]
    return facts["peak"] - facts["held"]


def usual_job(profile):
    """For each card of another size and each stage: what it moved in a step, against what did not fit."""
    profile, reports = MACHINES[profile], []
    for index in {size: index for index, size in reversed(list(enumerate(profile.cards)))}.values():
        rank = Rank(profile, index)
        for size in ("360p", "720p"):
            if facts := rank.step(size, compute=False):
                activations = counted_activations(size, facts["layout"])
                wanted = rank.runner.weights.budget(0).whole + activations
                assert facts["held"] + activations <= rank.allocator.capacity
                misfit = max(wanted - rank.allocator.capacity, 0)
                reports.append(facts | {"activations": activations, "misfit": misfit, "block": rank.block})
    return reports


def without_fused_kernels(profile):
    """The bytes that each stage moves in a step, where comfy-kitchen computes int8 products in plain torch."""
    rank = Rank(MACHINES[profile], 0, fused=False)
    return [rank.step(size)["moved"] for size in ("360p", "720p")]


def lora(network, layers, seed, strength):
    """Patches as Load LoRA makes them, from a fresh reading of the same file."""
    generator, result = torch.Generator().manual_seed(seed), {}
    for index in range(len(network.transformer_blocks)):
        for layer in layers:
            up, down = (torch.randn(shape, generator=generator).bfloat16() for shape in ((4096, 8), (8, 4096)))
            adapter = comfy.weight_adapter.LoRAAdapter(set(), (up, down, None, None, None, None))
            result[f"diffusion_model.transformer_blocks.{index}.{layer}.weight"] = [
                (strength, adapter, 1.0, None, None)
            ]
    return result


def changes():
    """On a card that holds the whole model: the bytes sent and uploaded for each change, in order."""
    rank, alive, report = Rank(MACHINES["2 x 5090"], 0), [], {}

    def step(name, *applied):
        merged = {key: entries for each in applied for key, entries in each.items()}
        alive.append(merged)
        sent = loras.for_sending(merged, False, name)
        facts = rank.step("360p", compute=False, loras=sent, lora_version=name)
        report[name] = [facts["sent"], facts["placed"]]

    style = lora(rank.network, ["attn1.to_q"], 0, 1.0)
    step("first", style)
    step("added", style, lora(rank.network, ["attn2.to_q", "attn2.to_k"], 1, 0.5))
    step("stronger", style, lora(rank.network, ["attn2.to_q", "attn2.to_k"], 1, 1.0))
    step("removed", style)
    report["dtypes"] = sorted({str(block.attn1.to_q.weight._qdata.dtype) for block in rank.network.transformer_blocks})
    with rank.device():
        before = rank.allocator.alive
        rank.cache.make_room(rank.allocator.capacity - before + 2 * 10**9)
        report["freed"] = before - rank.allocator.alive
    step("after the shortage", style)
    return report


def write_sparse(name):
    path = write_transformer(Path(folder_paths.models_dir, name), False, lambda name: False, torch.device("cpu"))
    return path.stat().st_size


def sparse_step(name):
    """One split step. ComfyUI's own copy is mapped too, as it is under dynamic VRAM, which needs a GPU."""
    with mapping_model():
        stock = comfy.sd.load_diffusion_model(str(Path(folder_paths.models_dir, name)), {"dtype": torch.bfloat16})
    stock.add_object_patch("manual_cast_dtype", torch.bfloat16)  # as on a GPU; a CPU would cast every weight
    launched = launch_model(stock, ParallelConfig("cpu:2", layout="ulysses"))
    network = calls.loaded(launched)
    video, _ = calls.run(launched, calls.make_call(network, "two_tokens", batch=1))
    assert video.isfinite().all() and video.std() > 0
    return launched.dispatcher.handle.costs
