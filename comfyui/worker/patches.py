"""On a worker: putting one call's patches into the network, and taking out every trace of them afterwards."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType, ModuleType
from typing import Any

import torch
from comfy.ldm.modules import attention
from torch import nn

from ...models.guard import function_in
from ...parallel import memory
from ..shared import pickling, state
from ..shared.known_patches import closure_of
from ..shared.patch_sites import Code, Outcome, PatchFailed, SentPatches, Site, unknown_blocks
from ..shared.pickling import Unsendable
from ..shared.reach import identities_at, reach_of_copy

# Options that hold the patches themselves, or our own code around them.
_PATCH_OPTIONS = ("patches_replace", "optimized_attention_override")


@contextmanager
def blaming_patches() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if memory.is_out_of_memory(error) or memory.is_device_fault(error):
            raise
        own_words = isinstance(error, (PatchFailed, Unsendable))
        raise PatchFailed(str(error) if own_words else f"{type(error).__name__} on a worker: {error}") from error


class CodePatches:
    """A fresh copy of the code, for one pass through the network. `modules` are the network's, by path."""

    def __init__(
        self,
        sent: SentPatches,
        modules: Mapping[str, nn.Module],
        device: torch.device,
        is_split: bool,
        is_compiled: bool,
    ) -> None:
        self._sent = sent
        self._modules = modules
        self._device = device
        self._is_compiled = is_compiled
        self._forwards: dict[str, Callable[..., Any]] = {}  # that the code wraps, by path
        self._code: Code
        self._code, self._objects = pickling.loads(sent["code"], self._resolve)
        self._patches = [
            (site, code)
            for site, code in zip(sent["sites"], self._code["patches"], strict=True)
            if sent["only_block"] is None or site["block"] in (None, sent["only_block"])
        ]
        self.sites = [site for site, _ in self._patches]
        self.unknown_blocks = unknown_blocks(self.sites)
        self.outcome: Outcome | None = None
        # In the form of ComfyUI's attention functions, if a patch chooses one for self-attention.
        self.attention: Callable[..., torch.Tensor] | None = None
        # The layers whose forward a patch replaces only to call that function. Split, their stock forward stands in.
        self.kernel_forwards: dict[nn.Module, Callable[..., torch.Tensor]] = {}
        self.mask_options = {  # by layer
            modules[site["path"].removesuffix(".forward")]: name
            for site in self.sites
            if (name := (site["limits"] or {}).get("mask_option"))
        }
        if is_split:
            self._take_plain_paths()

    def unknown_modules(self) -> set[nn.Module]:
        """The modules that have unknown code in one of their parts."""
        found = set()
        for site in self.sites:
            if site["limits"] is None and site["place"] == "object":
                parts = site["path"].removesuffix(".forward").split(".")
                found |= {self._modules[".".join(parts[:depth])] for depth in range(1, len(parts))}
        return found

    @contextmanager
    def applied(self, options: dict[str, Any]) -> Iterator[None]:
        """Around a forward pass with these transformer `options`. Patches wrap the forwards that are in place now."""
        self._forwards = {path: self._modules[path].forward for path in self._forwards}
        attributes = self._code["attributes"]
        watched = self._modules if self.unknown_blocks or attributes else self._patched_modules()
        options.update(self._code["options"])
        with ExitStack() as undo:
            for module in watched.values():
                undo.callback(_restore, vars(module), dict(vars(module)))
            for site, code in self._patches:
                self._install(site, code, options, undo)
            stock = {path: dict(vars(module)) for path, module in watched.items()} if self.unknown_blocks else {}
            for path, values in attributes.items():
                vars(self._modules[path]).update(values)
            if self.unknown_blocks:
                undo.enter_context(self._keeping_libraries())
                undo.enter_context(self._keeping_state(options, stock))
            yield

    def _resolve(self, kind: str, *which: Any) -> Any:
        if kind == "module":
            return self._modules[which[0]]
        if kind == "forward":
            self._forwards[which[0]] = self._modules[which[0]].forward
            return partial(self._call_forward, which[0])
        if kind == "tensor":  # a copy, because the next call may be given the same one
            return self._sent["tensors"][which[0]].to(self._device if which[1] else "cpu", copy=True)
        return self._device

    def _call_forward(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._forwards[path](*args, **kwargs)

    def _take_plain_paths(self) -> None:
        kept = []
        for site, code in self._patches:
            limits, function = site["limits"] or {}, function_in(code)
            if "fused_flag" in limits:
                setattr(closure_of(function)["self"], limits["fused_flag"], False)
            if "kernel" in limits and function:
                if limits["kernel"]:
                    self.attention = partial(_attend_with, function.__globals__[limits["kernel"]])
                self.kernel_forwards[self._modules[site["path"].removesuffix(".forward")]] = code
                continue
            if site["place"] == "attention" and self.attention is None:
                self.attention = partial(code, attention.optimized_attention)
            kept.append((site, code))
        self._patches = kept

    def _patched_modules(self) -> dict[str, nn.Module]:
        owners = (site["path"].rpartition(".")[0] for site in self.sites if site["place"] == "object")
        return {path: self._modules[path] for path in owners}

    def _install(self, site: Site, code: Any, options: dict[str, Any], undo: ExitStack) -> None:
        if site["place"] == "attention":
            options["optimized_attention_override"] = code
        elif site["place"] == "block":
            options.setdefault("patches_replace", {}).setdefault("dit", {})["double_block", site["block"]] = code
        else:
            path, _, name = site["path"].rpartition(".")
            owner = self._modules[path]
            if name in owner._modules:
                undo.callback(owner._modules.update, {name: owner._modules[name]})
                owner._modules[name] = code
            elif self._is_compiled and name == "forward":
                vars(owner).update(forward=MethodType(_call_patch, owner), splitreel_patch=code)
            else:
                vars(owner)[name] = code

    @contextmanager
    def _keeping_libraries(self) -> Iterator[None]:
        """Unknown code must find in them what it would find in ComfyUI's process, and leave them as they are."""
        expected = self._sent["reached"]
        for key, identity in identities_at(expected, {}).items():
            if identity != expected[key]:
                raise Unsendable(f"it uses {key.replace(':', '.')}, which a pack has set")
        reach = reach_of_copy(self._objects.values())
        before = [
            (vars(each), {name: vars(each)[name] for name in reach.names & vars(each).keys()}) for each in reach.modules
        ]
        written = []
        try:
            yield
        finally:
            for table, values in before:
                for name in reach.names & table.keys():
                    if table[name] is not values.get(name) and not isinstance(table[name], ModuleType):
                        written.append(f"{table['__name__']}.{name}")
                        del table[name]
                table.update(values)
        if written:
            raise Unsendable(f"it keeps its state in {written[0]}")

    @contextmanager
    def _keeping_state(self, options: dict[str, Any], stock: dict[str, dict[str, object]]) -> Iterator[None]:
        attributes = self._code["attributes"]
        snapshot, device_generator = state.Snapshot(self._objects), self._device_generator()
        state.set_generator_states(self._sent["generators"] or [])
        yield
        if not torch.equal(device_generator, self._device_generator()):  # unlike cards draw unlike numbers
            raise Unsendable("it draws random numbers on the GPU")
        for path, module in self._modules.items():
            now, before = vars(module), stock[path]
            if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
                attributes.get(path, {}).clear()
                continue
            changed = {name: value for name, value in now.items() if name not in before or value is not before[name]}
            if any(name in before and not callable(before[name]) for name in changed):
                raise Unsendable(f"it changes {path or 'the network'}.{next(iter(changed), '')}")
            _restore(attributes.setdefault(path, {}), changed)
        self._code["options"].update({key: value for key, value in options.items() if key not in _PATCH_OPTIONS})
        self.outcome = Outcome(changes=snapshot.changes(), generators=state.generator_states())

    def _device_generator(self) -> torch.Tensor:
        return torch.cuda.get_rng_state(self._device) if self._device.type == "cuda" else torch.empty(0)


@torch.compiler.disable
def _call_patch(layer: nn.Module, /, *args: object, **kwargs: object) -> object:
    """A patch is made anew for each call, so a compiler that saw it would compile again."""
    return vars(layer)["splitreel_patch"](*args, **kwargs)


def _attend_with(kernel: Any, q: Any, k: Any, v: Any, heads: int, mask: Any = None, **options: Any) -> torch.Tensor:
    if mask is not None:
        return attention.optimized_attention(q, k, v, heads, mask=mask, **options)
    return kernel([tensor.unflatten(2, (heads, -1)) for tensor in (q, k, v)], q.dtype).flatten(2)


def _restore(entries: dict[str, Any], saved: dict[str, Any]) -> None:
    entries.clear()
    entries.update(saved)
