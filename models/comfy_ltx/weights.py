"""An LTX model's weights in a worker: mapped from the file, patched, and placed as the `weights` input says."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import comfy.model_base
import comfy.model_management as mm
import torch
from torch import nn

from ...parallel import memory
from ...parallel.hooks import before_each, replaced
from ...parallel.weights.blocks import BlockWeights
from ...parallel.weights.modes import choose_mode
from ...parallel.workers.resident import Job
from . import patches, source

_CPU = torch.device("cpu")
# The connectors, 4 GB at full size, run once per prompt. Unless all is replicated, they are streamed when needed.
_TEXT_PARTS = (
    "caption_projection",
    "audio_caption_projection",
    "video_embeddings_connector",
    "audio_embeddings_connector",
)


class Weights:
    """One file with one set of patches.

    To change either, or to leave the GPU, make another. That reads the mapped file again, whereas ComfyUI's own
    unloading would leave a private copy in every worker's host memory.
    """

    def __init__(self, job: Job, origin: dict[str, Any], state: dict[str, Any]) -> None:
        self._dtypes: dict[int, torch.dtype] = {}  # by the id of a mapped weight: what the model declared
        with self._mapping_files():
            self._patcher = source.reload(job, origin)
        # ComfyUI's offloading keeps buffers on the GPU, and a layer with them, until its executor says that it is done.
        weakref.finalize(self, getattr(mm, "reset_cast_buffers", lambda: None))
        self._patcher.offload_device = _CPU
        self._patcher.patches = patches.from_plain(state["patches"])
        self._patcher.force_cast_weights = state["force_cast"]
        self.model = self._patcher.model.diffusion_model
        self._names = {module: name for name, module in self._patcher.model.named_modules()}
        self.mode: str | None = None
        self._loaded_for: int | None = None
        self._text = self._served(job, [m for n, m in self.model.named_children() if n in _TEXT_PARTS], "stream")
        self._rest = self._served(job, [self.model], "replicate", ("transformer_blocks", *_TEXT_PARTS))
        self._blocks = self._served(job, list(self.model.transformer_blocks), "stream")

    def choose_mode(self, job: Job, working_bytes: int) -> str:
        """A collective."""
        on_own_gpu = job.device.type == "cuda" and job.sharers == 1
        reserved = int(mm.extra_reserved_memory()) if job.device.type == "cuda" else 0
        others = sum(self._rest.block_bytes) + max(self._text.block_bytes, default=0) + working_bytes + reserved
        mode = choose_mode(job, self._blocks.block_bytes, others, self.resident_bytes()["held"] if self.mode else 0)
        frugal = mm.vram_state in (mm.VRAMState.LOW_VRAM, mm.VRAMState.NO_VRAM)
        # ComfyUI's offloading fills a GPU, so it cannot share one. Hosts may differ in that, and all must agree.
        stock_can = all(own for (own,) in job.group.share_numbers(on_own_gpu))
        if job.weights == "auto" and stock_can and (mode == "stream" or frugal):
            job.note("weights", "replicate, with ComfyUI's offloading (what fits stays on a GPU; the rest streams)")
            return "replicate"
        return mode

    def can_place(self, job: Job, mode: str, working_bytes: int) -> bool:
        """Not in another mode, and not where ComfyUI would make room by copying weights back to the host."""
        if self._loaded_for is not None and working_bytes > self._loaded_for and job.device.type == "cuda":
            job.make_room(needed := working_bytes + int(mm.extra_reserved_memory()))
            if memory.free_bytes(job.device) < needed:
                return False
        return self.mode in (None, mode)

    def place(self, job: Job, mode: str, working_bytes: int) -> None:
        """Before every forward pass, always with the same mode. Needs no other rank."""
        if self.mode is None:
            self.mode = self._blocks.mode = mode
            if mode == "replicate":
                self._cast_to_declared()
        job.make_room(self._missing_bytes(job) + working_bytes)
        if mode != "replicate":
            self._rest.place(job)
            self._blocks.place(job)
        elif working_bytes != self._loaded_for:
            mm.load_models_gpu([self._patcher], memory_required=working_bytes)
            self._loaded_for = working_bytes
            # Another model's load must not make ComfyUI unload this one; the worker decides that.
            self._strike_from_list()

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        with self.reading_text(job), self._blocks_running(job):
            yield

    @contextmanager
    def reading_text(self, job: Job) -> Iterator[None]:
        """Needs no other rank, and no `place`."""
        if self.mode == "replicate":
            yield
        else:
            with self._text.running(job, in_order=False):
                yield

    def idle_pass(self, job: Job) -> None:
        self._blocks.idle_pass(job)

    def resident_bytes(self) -> dict[str, int]:
        """What this rank holds during a pass, beside the sizes that bound it."""
        blocks, outside = self._blocks.block_bytes, sum(self._rest.block_bytes)
        held = self._rest.resident_bytes + self._blocks.resident_bytes + 2 * max(blocks)
        held = self._patcher.loaded_size() if self.mode == "replicate" else held
        return {"held": held, "blocks": sum(blocks), "block": max(blocks), "outside": outside}

    def _missing_bytes(self, job: Job) -> int:
        """What a pass will yet bring to the device."""
        if self.mode == "replicate":
            return int(self._patcher.model_size() - self._patcher.loaded_size())
        blocks = self._blocks.block_bytes
        share = sum(blocks) // job.group.size if self.mode == "shard" else 0
        staying = sum(self._rest.block_bytes) + share - self._rest.resident_bytes - self._blocks.resident_bytes
        return staying + 2 * max(blocks)

    def _strike_from_list(self) -> None:
        mm.current_loaded_models[:] = [entry for entry in mm.current_loaded_models if entry.model is not self._patcher]

    def _blocks_running(self, job: Job) -> AbstractContextManager[Any]:
        if self.mode == "replicate":
            return before_each(self.model.transformer_blocks, job.checkpoint)
        return self._blocks.running(job)

    def _served(self, job: Job, modules: list[nn.Module], mode: str, but: tuple[str, ...] = ()) -> BlockWeights:
        def skip(name: str) -> bool:
            return name.partition(".")[0] in but

        def patch(block: nn.Module) -> None:
            for path, module in block.named_modules():
                if self._patcher.force_cast_weights and hasattr(module, "comfy_cast_weights"):
                    module.comfy_cast_weights = module.comfy_force_cast_weights = True  # type: ignore[assignment]
                for name in module._parameters if not skip(path) else ():
                    if (key := f"{self._names[module]}.{name}") in self._patcher.patches:
                        module._parameters[name] = self._patcher.patch_weight_to_device(
                            key, job.device, return_weight=True
                        )

        return BlockWeights(job, modules, mode, dtype_of=lambda _, w: self._dtypes.get(id(w)), skip=skip, prepare=patch)

    def _cast_to_declared(self) -> None:
        for module in self.model.modules():
            for name, weight in module._parameters.items():
                if id(weight) in self._dtypes:
                    module._parameters[name] = nn.Parameter(weight.to(self._dtypes[id(weight)]), requires_grad=False)
        self._dtypes.clear()

    @contextmanager
    def _mapping_files(self) -> Iterator[None]:
        """Make ComfyUI's loader keep the file's own tensors, on the host, where it would copy and cast them."""
        load = comfy.model_base.BaseModel.load_model_weights
        build_linear = nn.Linear.__init__

        def build_hollow(
            linear: Any, inputs: int, outputs: int, bias: bool = True, device: Any = None, dtype: Any = None
        ) -> None:
            """Windows would commit memory for every weight, in every worker, though the file's take their places."""
            build_linear(linear, inputs, outputs, bias, "meta", dtype)

        def load_mapped(base: Any, weights: dict[str, Any], unet_prefix: str = "", assign: bool = False) -> Any:
            declared = {name: weight.dtype for name, weight in base.diffusion_model.named_parameters()}
            load(base, weights, unet_prefix, assign=True)
            for name, weight in base.diffusion_model.named_parameters():
                if declared.get(name, weight.dtype) != weight.dtype:
                    self._dtypes[id(weight)] = declared[name]
            for module in base.diffusion_model.modules():
                for name, weight in module._parameters.items():
                    if weight is not None and weight.is_meta:  # the file lacks it, and ComfyUI has warned of that
                        module._parameters[name] = nn.Parameter(torch.zeros_like(weight, device=_CPU), False)
            return base

        with (
            replaced(comfy.model_base.BaseModel, "load_model_weights", load_mapped),
            replaced(nn.Linear, "__init__", build_hollow),
            replaced(mm, "unet_inital_load_device", lambda *_: _CPU),
            replaced(mm, "unet_offload_device", lambda: _CPU),
        ):
            yield
