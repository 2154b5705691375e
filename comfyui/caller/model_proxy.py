"""A MODEL without weights: samplers, guidance and previews run as ever, and calls of the network go to workers."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management as mm
import torch
from comfy.hooks import HookGroup
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP, WrappersMP

from ...models.guard import replaced_methods
from ...workers.caller import executors
from ...workers.caller.config import ParallelConfig
from ..family import Family
from ..shared.installation import interface_changed
from . import causes, gguf_pack
from .culprits import Cause
from .dispatch import Dispatcher, network_of
from .fallback import Fallback
from .hollow_model import hollow_base
from .sources import find_gguf_source, find_source
from .unsplit import Unsplit

logger = logging.getLogger("splitreel")


def launch_model(
    model: ModelPatcher, parallel_config: ParallelConfig, fallback: Fallback | None = None
) -> ModelPatcher:
    """A clone of the patcher `model`, with its LoRAs and options, whose network runs on workers wherever it can."""
    fallback = fallback or Fallback()
    # Another branch's object patches may still be in the network. ComfyUI puts them in again whenever it loads that.
    (model.dispatcher.stock if isinstance(model, RemotePatcher) else model).unpatch_model(unpatch_weights=False)
    if isinstance(model, RemotePatcher):  # a second launcher takes over from the first
        dispatcher = Dispatcher(model.dispatcher.stock, model.dispatcher.source, parallel_config, fallback)
    else:
        network = network_of(model)
        if (family := Family.of(network)) is None:
            what = f"a {type(model.model).__name__} model, which the launcher does not split"
            return _unsplit(model, [Cause(what, fix="Bypass the launcher for it", loader_of="model")], fallback)
        if gguf_pack.pack_of(family.widest_layer):
            source = find_gguf_source(model, network, fallback.launcher_id)
        else:
            source = find_source(model, network, network.dtype, "model", fallback.launcher_id)
        if isinstance(source, Cause):
            return _unsplit(model, [source, *causes.in_patcher(model)], fallback)
        dispatcher = Dispatcher(model, source, parallel_config, fallback)
        if found := list(_bound_to_base(model)):
            return _unsplit(model, [*found, *dispatcher.standing_causes(model)], fallback)
    if fallback.mode == "error" and (found := dispatcher.standing_causes(model)):
        fallback.stop_if_asked("Sampling", found)
    try:
        launched = model.clone(disable_dynamic=True, model_override=(hollow_base(dispatcher), ({}, {}, {}, set())))
    except (TypeError, AttributeError, IndexError) as error:
        raise interface_changed(f"{type(error).__name__}: {error}") from error
    launched.__class__ = RemotePatcher
    # ComfyUI must never take this for the model that it came from, nor reload it from the file.
    launched.parent = launched.cached_patcher_init = None
    launched.clone_base_uuid, launched.hook_backup = uuid.uuid4(), {}
    return launched


def _bound_to_base(model: ModelPatcher) -> Iterator[Cause]:
    """Changes that reach the network through the model's own BaseModel, and so would go past the launched one."""
    yield from causes.in_changes(replaced_methods(model.model, "model"))
    for key, value in model.object_patches.items():
        is_method = "." not in key and callable(value) and not isinstance(value, torch.nn.Module)
        if is_method or key == "diffusion_model":
            yield Cause(f'the object patch "{key}"', value)
    if model.get_additional_models_with_key("multigpu"):
        yield causes.STOCK_MULTI_GPU


def _unsplit(model: ModelPatcher, found: list[Cause], fallback: Fallback) -> ModelPatcher:
    """`model` as it is, but for a notice each time that it samples: the launcher itself does not run once cached."""
    fallback.stop_if_asked("Sampling", found)

    def announce(sample: Callable[..., object], *args: object, **kwargs: object) -> object:
        fallback.report("Sampling", found)
        executors.release_models()
        return sample(*args, **kwargs)

    clone = model.clone()
    clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, "splitreel")
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "splitreel", announce)
    return clone


class RemotePatcher(ModelPatcher):
    """Collects patches like any patcher, but applies none of those that touch the network."""

    @property
    def dispatcher(self) -> Dispatcher:
        dispatcher: Dispatcher = self.model.splitreel_dispatcher
        return dispatcher

    def model_size(self) -> int:
        return 0

    def partially_load(self, *args: object, **kwargs: object) -> int:
        """Become the patcher whose patches the next calls use. ComfyUI calls this just before sampling."""
        if not Unsplit.is_loading:  # loading again in mid-run would drop its hooks
            self.dispatcher.use(self)
            self.patch_model()
            self.load(self.load_device)
        return 0

    def load(self, device_to: torch.device | None = None, *args: object, **kwargs: object) -> None:
        self.model.device = device_to
        for callback in self.get_all_callbacks(CallbacksMP.ON_LOAD):
            callback(self, device_to, 0, False, True)
        self.apply_hooks(self.forced_hooks, force_apply=True)

    def partially_unload(self, *args: object, **kwargs: object) -> int:
        return 0

    def patch_model(self, *args: object, **kwargs: object) -> BaseModel:
        """Only the hollow model gets them, as ComfyUI may unload the stock one at any time."""
        self.dispatcher.object_patches = {key: value for key, value in self.object_patches.items() if "." not in key}
        if "diffusion_model" in self.dispatcher.object_patches:
            self.model.diffusion_model = self.dispatcher.object_patches.pop("diffusion_model")
        return self.model

    def unpatch_model(self, *args: object, **kwargs: object) -> None:
        self.dispatcher.object_patches = {}
        self.current_hooks: HookGroup | None = None

    def pre_run(self) -> None:
        super().pre_run()
        self.dispatcher.begin()

    def cleanup(self) -> None:
        super().cleanup()
        self.dispatcher.finish()

    def prepare_state(self, timestep: torch.Tensor, *model_options: dict[str, Any]) -> None:
        """ComfyUI calls this just before it decides which guidance branches go into one call."""
        super().prepare_state(timestep, *model_options)
        self.dispatcher.choose_batching(model_options[0] if model_options else self.model_options)

    def get_free_memory(self, device: torch.device) -> float:
        """What stock would find beside its model on an otherwise idle card, and so the same on every run."""
        stock = self.dispatcher.stock
        if self.dispatcher.is_unsplit:
            return stock.get_free_memory(device)
        free = mm.get_total_memory(device) - mm.extra_reserved_memory()
        return free if stock.is_dynamic() else max(free - stock.model_size(), mm.minimum_inference_memory())

    def get_model_object(self, name: str) -> object:
        """Only the stock patcher knows what other branches have patched."""
        if name != "diffusion_model" and name not in self.object_patches:
            return Unsplit(self.dispatcher.stock, self).patcher.get_model_object(name)
        return super().get_model_object(name)

    def deepclone_multigpu(self, *args: object, **kwargs: object) -> object:
        """ComfyUI's multi-GPU nodes ask for a copy on another device, but the launcher has chosen the devices."""
        logger.info("Splitreel: the launcher chooses this model's devices, so a multi-GPU node after it does nothing.")
        return self.clone()

    def set_additional_models(self, key: str, models: list[ModelPatcher]) -> None:
        if key != "multigpu":
            super().set_additional_models(key, models)

    def inject_model(self) -> None:
        """Injections act on the network, so they are for the stock patcher that runs it unsplit."""

    def patch_hooks(self, hooks: HookGroup | None) -> None:
        self.current_hooks = hooks
        self.dispatcher.loras.hooks_changed()

    def get_key_patches(self, *args: object, **kwargs: object) -> object:
        return Unsplit(self.dispatcher.stock, self).patcher.get_key_patches(*args, **kwargs)

    def state_dict_for_saving(self, *args: object, **kwargs: object) -> object:
        unsplit = Unsplit(self.dispatcher.stock, self)
        unsplit.load(0)
        return unsplit.patcher.state_dict_for_saving(*args, **kwargs)
