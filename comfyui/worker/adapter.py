"""The adapter for every model of ComfyUI's. What is particular to one is a `Family`."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from comfy.ldm.modules.attention import attention_pytorch

from ...models.adapter import ModelAdapter
from ...parallel.attention.chooser import Kernels
from ...parallel.estimate import Workload
from ...parallel.hooks import replaced
from ...parallel.layout import Layout, Mesh
from ...parallel.packet import to_device
from ...parallel.weights.inventory import ModelWeights
from ...parallel.weights.manager import WeightManager
from ...workers.worker.context import WorkerContext
from ..family import Arguments, Family, Output, streams
from ..shared.ambient import ambient_applied
from ..shared.calls import ComfyInputs, ComfyResult
from ..shared.installation import interface_changed
from ..shared.loaders import GGUF, Origin, load, mapping_model
from ..shared.patch_sites import OUTSIDE_BLOCKS, PatchFailed, Site, unknown_blocks
from ..shared.weight_patches import SentLoras
from . import gguf_layers
from .captured import Call, CapturedBlocks, can_capture, for_planner, has_closed_blocks
from .kernels import ComfyKernel, linear_scratch_bytes
from .loras import install_loras
from .patches import CodePatches, blaming_patches
from .reference import Reference
from .splitter import Splitter
from .text_projections import TextProjections

_GATHERS_PER_WHOLE_BLOCK = 4  # one after each layer that splits again
_checked_classes: set[type] = set()


class ComfyAdapter(ModelAdapter[ComfyInputs, ComfyResult]):
    def __init__(self, ctx: WorkerContext, origin: Origin) -> None:
        with mapping_model() as dtypes:
            self._patcher = gguf_layers.load(ctx, origin, dtypes) if origin["loader"] == GGUF else load(ctx, origin)
        network = self._patcher.model.diffusion_model
        family = Family.of(network)
        assert family is not None, "the caller sends only what it knows how to split"
        self.family = family
        self.weights = ModelWeights(network, family.all_blocks, family.on_demand, lambda name, _: dtypes.get(name))
        self.reference = Reference(network, dtypes.get, __package__ if origin["loader"] == GGUF else None)
        self._splitter = Splitter(family)
        self._text = TextProjections(family)
        self.graphs, self._has_closed_blocks = CapturedBlocks(), has_closed_blocks(family)
        self._modules = dict(network.named_modules())
        self._kernels: dict[tuple[Kernels, str], tuple[ComfyKernel, Kernels]] = {}
        self._compared: set[frozenset[str]] = set()  # the known patches that have shared a block

    def workload(self, ctx: WorkerContext, inputs: ComfyInputs) -> Workload:
        sites, work = _sites(inputs), self.family.workload(inputs["arguments"])
        work = for_planner(ctx, inputs, work) if self._can_capture(ctx, inputs) else work
        whole, limits = unknown_blocks(sites), [site["limits"] or {} for site in sites]
        kernel = ComfyKernel(inputs["backend"], _attention_patch(sites))
        return replace(
            work,
            lse_slowdown=kernel.lead if ctx.kernels.override == "auto" else 1.0,
            can_split_batch=work.can_split_batch and not whole and not any(each.get("whole_batch") for each in limits),
            can_relay=work.can_relay and not (whole or _has_block_patch(sites) or inputs["compile"]),
            calls_each_block_once=work.calls_each_block_once and not whole and not _has_block_patch(sites),
            gathers=work.gathers + _GATHERS_PER_WHOLE_BLOCK * len(whole) + work.blocks * (OUTSIDE_BLOCKS in whole),
        )

    def activation_bytes(self, inputs: ComfyInputs, layout: Layout) -> int:
        needed = self.family.activation_bytes(inputs["arguments"], layout)
        if layout.workers > 1 and unknown_blocks(_sites(inputs)):
            needed += self.family.activation_bytes(inputs["arguments"], Layout())
        return needed

    def scratch_bytes(self, ctx: WorkerContext, inputs: ComfyInputs, layout: Layout) -> int:
        work = self.family.workload(inputs["arguments"])
        return linear_scratch_bytes(self.family.widest_layer, work.own_tokens(layout), work.element_size, ctx.device)

    def run_shard(self, ctx: WorkerContext, inputs: ComfyInputs, mesh: Mesh) -> ComfyResult:
        arguments, options, sites = inputs["arguments"], inputs["compile"], _sites(inputs)
        is_plain = mesh.layout.workers == 1 and ctx.kernels.override == "auto"
        with ExitStack() as stack:
            is_captured = stack.enter_context(self.graphs.applied(self._splitter, self._call(ctx, inputs, mesh.layout)))
            if options:
                options = options | {"fullgraph": options["fullgraph"] and not sites}
                stack.enter_context(replaced(self._splitter, "compile", partial(_compile, **options)))
            elif not unknown_blocks(sites) and not (is_captured and self.family.is_text_constant):
                spare = None if sites else partial(self._spare_bytes, ctx, inputs, mesh.layout)
                stack.enter_context(
                    self._text.applied(arguments["context"], inputs["settings"], mesh, ctx.topology, spare)
                )
            output, patches = self._run(ctx, inputs, arguments, None if is_plain else mesh)
        outcome = patches.outcome if patches and mesh.is_first else None
        return ComfyResult(output=output if mesh.sequence.rank == 0 else None, outcome=outcome)

    def _can_capture(self, ctx: WorkerContext, inputs: ComfyInputs) -> bool:
        return self._has_closed_blocks and can_capture(ctx, inputs)

    def _call(self, ctx: WorkerContext, inputs: ComfyInputs, layout: Layout) -> Call:
        work = self.family.workload(inputs["arguments"]) if self._can_capture(ctx, inputs) else None
        needed, spare = partial(self.activation_bytes, inputs, layout), partial(self._spare_bytes, ctx, inputs, layout)
        return Call.of(ctx, inputs, layout, work, needed, spare)

    def drop_caches(self) -> None:
        self.drop_device_caches()
        self.family.drop_caches()

    def drop_device_caches(self) -> None:
        self._text.clear()

    def _spare_bytes(self, ctx: WorkerContext, inputs: ComfyInputs, layout: Layout) -> int:
        """Half of what weights and this call leave, so that a cache never pushes a weight off the device."""
        return (ctx.room() - self.activation_bytes(inputs, layout) - self.scratch_bytes(ctx, inputs, layout)) // 2

    def first_use_check(self, ctx: WorkerContext, inputs: ComfyInputs) -> Callable[[], None] | None:
        """Known patches run on a few tokens, split and unsplit, in one block for each set of them."""
        sites, by_block = _sites(inputs), defaultdict[int | None, set[str]](set)
        for site in sites:
            by_block[site["block"]].update(site["active"])
        split_blocks = sorted(set(range(len(self.family.blocks) if sites else 0)) - unknown_blocks(sites))
        by_patches = {frozenset(by_block[index] | by_block[None]): index for index in split_blocks}
        by_patches = {names: index for names, index in by_patches.items() if names and names not in self._compared}
        if not by_patches:
            return None

        def compare() -> None:
            small = self.family.small_call(inputs["arguments"], ctx.group.size)
            for names, index in by_patches.items():
                worst = max(number for (number,) in ctx.group.share_numbers(self._error(ctx, inputs, small, index)))
                if worst > (1e-3 if self._is_exact(ctx, inputs) else 5e-2):
                    raise PatchFailed(f"split, it gives a result that differs by {worst:.2%}")
                self._compared.add(names)

        return compare

    def _error(self, ctx: WorkerContext, inputs: ComfyInputs, small: Arguments, block: int) -> float:
        """Of one block's split result, relative to the largest value of its unsplit one."""
        assert inputs["patches"] is not None
        inputs = inputs | {"patches": inputs["patches"] | {"only_block": block}}
        skipped = {("double_block", index): _skip for index in range(len(self.family.blocks)) if index != block}
        small = small | {"transformer_options": small["transformer_options"] | {"patches_replace": {"dit": skipped}}}
        whole, _ = self._run(ctx, inputs, small, None)
        split, _ = self._run(ctx, inputs, small, Mesh.of(ctx.group, Layout(ulysses=ctx.group.size)))
        return _difference(split, whole) / (max(each.abs().max().item() for each in streams(whole)) or 1.0)

    def _is_exact(self, ctx: WorkerContext, inputs: ComfyInputs) -> bool:
        """Whether results agree to float32's precision: no TF32, no 16 bits, nothing quantised."""
        is_quantised = getattr(self.family.widest_layer, "layout_type", None) is not None
        is_float32 = ctx.device.type == "cpu" and self._patcher.model.get_dtype_inference() == torch.float32
        is_float32 = is_float32 and not inputs["settings"]["autocast"]
        return is_float32 and not is_quantised and _attention_patch(_sites(inputs)) is None

    def _run(
        self, ctx: WorkerContext, inputs: ComfyInputs, arguments: Arguments, mesh: Mesh | None
    ) -> tuple[Output, CodePatches | None]:
        """The output for this rank's samples or, without a `mesh`, as stock computes it."""
        arguments, sent = to_device(arguments, ctx.device), inputs["patches"]
        self.family.has_unknown_code = bool(unknown_blocks(_sites(inputs)))
        gguf_layers.use_dequantiser(inputs["dequantiser"])
        with ambient_applied(inputs["settings"], ctx.device), blaming_patches() if sent else nullcontext():
            patches = (
                CodePatches(sent, self._modules, ctx.device, mesh is not None, bool(inputs["compile"]))
                if sent
                else None
            )
            kernel, kernels = self._kernels_for(ctx, inputs)
            if inputs["backend"]:
                _use_attention(arguments, ComfyKernel(inputs["backend"]).function)
            if mesh is not None:
                with replaced(kernel, "function", (patches and patches.attention) or kernel.function):
                    return self._splitter.run(arguments, mesh, kernels, patches), patches
            ctx.kernels.report(f"{kernel.name} (as without the launcher)")
            with patches.applied(arguments["transformer_options"]) if patches else nullcontext():
                return self.family.forward(arguments), patches

    def _kernels_for(self, ctx: WorkerContext, inputs: ComfyInputs) -> tuple[ComfyKernel, Kernels]:
        """ComfyUI's kernel, and a chooser that prefers it. Each is kept, because a chooser tests what it chooses."""
        kernel = ComfyKernel(inputs["backend"], _attention_patch(_sites(inputs)))
        key = (ctx.kernels, kernel.name)
        if key not in self._kernels:
            self._kernels[key] = kernel, ctx.kernels.preferring(kernel)
        return self._kernels[key]

    def set_loras(self, ctx: WorkerContext, loras: SentLoras, manager: WeightManager) -> None:
        self.graphs.clear()
        manager.set_edits(install_loras(loras, self._patcher, ctx))

    def check_split(self, ctx: WorkerContext) -> None:
        """Split a tiny network of the same class, once per process, and compare with its unsplit result.

        An update of ComfyUI can change what a block does without changing any signature. This turns that into an error.
        """
        kind, size = type(self.family.network), ctx.group.size
        if size == 1 or kind in _checked_classes:
            return
        refusal: Callable[[str], Exception] = PatchFailed if self.family.is_variant else interface_changed
        try:
            network, arguments = self.family.tiny(size)
            tiny = type(self.family)(network.to(ctx.device))
            _use_attention(arguments, attention_pytorch)
            arguments = to_device(tiny.for_sending(arguments), ctx.device)
            whole = tiny.forward(arguments)
            ring, splitter = Layout(ring=size, relay=tiny.workload(arguments).can_relay), Splitter(tiny)
            meshes = [Mesh.of(ctx.group, layout) for layout in (Layout(ulysses=size), ring)]
            errors = [_difference(splitter.run(arguments, mesh, Kernels("torch")), whole) for mesh in meshes if mesh]
        except (TypeError, AttributeError, KeyError, IndexError, AssertionError) as failure:
            raise refusal(f"{type(failure).__name__}: {failure}") from failure
        worst = max(number for (number,) in ctx.group.share_numbers(max(errors)))
        if worst > (2e-2 if ctx.device.type == "cuda" else 1e-3):  # TF32 may be on
            raise refusal(f"a split {kind.__name__} differs from the whole one by {worst:.2g}")
        _checked_classes.add(kind)


@functools.cache
def _compile(forward: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return torch.compile(forward, **options)


def _difference(first: Output, second: Output) -> float:
    pairs = zip(streams(first), streams(second), strict=True)
    return max((one - other).abs().nan_to_num(1.0).max().item() for one, other in pairs)


def _sites(inputs: ComfyInputs) -> list[Site]:
    return inputs["patches"]["sites"] if inputs["patches"] else []


def _has_block_patch(sites: list[Site]) -> bool:
    return any(site["place"] == "block" for site in sites)


def _attention_patch(sites: list[Site]) -> str | None:
    """The name of the patch that chooses self-attention's kernel, if one does."""
    choosing = (site for site in sites if site["place"] == "attention" or (site["limits"] or {}).get("kernel"))
    return next((site["active"][0].rpartition(".")[2] for site in choosing), None)


def _skip(arguments: Arguments, _extras: object) -> Arguments:
    return arguments


def _use_attention(arguments: Arguments, function: Any) -> None:
    arguments["transformer_options"]["optimized_attention_override"] = lambda _, *args, **more: function(*args, **more)
