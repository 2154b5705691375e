"""A MODEL without weights: samplers, guidance and previews run as ever, and calls of the network go to workers."""

from __future__ import annotations

import inspect
import uuid
import weakref
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch

from ..models.comfyui import loaders, loras
from ..models.comfyui.adapter import ComfyModel
from ..models.comfyui.host import interface_changed
from ..models.handle import TransformerHandle
from ..parallel.layout import Layout
from ..parallel.packet import map_leaves
from ..workers.caller.config import ParallelConfig
from ..workers.caller.input_cache import Reused
from . import refusals

_RUNNER = "models.comfyui.runner:ComfyRunner"
_ADAPTER = "models.comfyui.adapter:ComfyAdapter"
_CHANGING = ("x", "timestep", "transformer_options")  # the other arguments of a network tend to repeat


def launch_model(model: Any, parallel_config: ParallelConfig) -> RemotePatcher:
    """A clone of the patcher `model`, with its LoRAs and options, whose network lives on workers."""
    base = getattr(model, "model", None)
    network: Any = getattr(base, "diffusion_model", None)
    if isinstance(network, _RemoteNetwork):  # a second launcher takes over from the first
        link = network.link
        stock, origin = link.stock, link.origin
    else:
        if ComfyModel.of(network) is None:
            name = type(model if base is None else base).__name__
            raise ValueError(f"The launcher runs LTX models, and this is {name}. Bypass the launcher for this model.")
        stock, origin = model, loaders.describe(model, "model", network.dtype)
        refusals.check_network(network, model.object_patches_backup)
    refusals.check_patcher(model)
    refusals.plain_options(model.model_options.get("transformer_options", {}))
    loras.check_can_cross(model.patches)
    try:
        hollow = _hollow_base(base)
        hollow.diffusion_model = _RemoteNetwork.standing_for(_Link(stock, origin, parallel_config))
        launched = model.clone(disable_dynamic=True, model_override=(hollow, ({}, {}, {}, set())))
    except (TypeError, AttributeError, IndexError) as error:
        raise interface_changed(f"{type(error).__name__}: {error}") from error
    launched.__class__ = RemotePatcher
    # ComfyUI must never take this for the model that it came from, nor reload it from the file.
    launched.parent = launched.cached_patcher_init = None
    launched.clone_base_uuid = uuid.uuid4()
    return launched


class RemotePatcher(comfy.model_patcher.ModelPatcher):
    """Collects patches like any patcher, but applies none of those that touch the network."""

    @property
    def launched_from(self) -> Any:
        """The patcher that went into the first launcher."""
        return self.model.diffusion_model.link.stock

    def model_size(self) -> int:
        return 0

    def partially_load(self, *args: Any, **kwargs: Any) -> Any:
        """Become the patcher whose patches the next calls use. ComfyUI calls this just before sampling."""
        refusals.check_patcher(self)
        refusals.check_layer_attention(self.model.diffusion_model.link.network, self.model_options)
        self.model.diffusion_model.link.patcher = weakref.ref(self)
        return super().partially_load(*args, **kwargs)

    def patch_hooks(self, hooks: Any) -> None:
        if hooks is not None and self.get_combined_hook_patches(hooks=hooks):
            raise refusals.cannot_cross("A LoRA hook on the conditioning", "Apply it with Load LoRA instead")
        self.current_hooks = hooks

    def model_state_dict_for_saving(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("A launched model has no weights to save. Connect the saving node before the launcher.")


class _Link:
    """What a proxy knows: the real network (for its sizes and key names), the workers, and the patcher in use."""

    def __init__(self, stock: Any, origin: loaders.Origin, parallel_config: ParallelConfig) -> None:
        self.stock, self.origin = stock, origin
        network = self.network = stock.model.diffusion_model
        self.patched_by_others = stock.object_patches_backup
        self.handle = TransformerHandle(parallel_config, _ADAPTER, origin, stock.model_size(), _RUNNER)
        model = ComfyModel.of(network)
        assert model is not None
        self.model, self.signature = model, inspect.signature(network._forward)
        self.patcher: Any = lambda: None
        self._loras: dict[str, Any] = {"lora_version": object()}

    def loras(self) -> dict[str, Any]:
        """The arguments that give a call the weight patches of the patcher in use."""
        patcher = self.patcher()
        if patcher is None:
            raise ValueError("A node called the model without loading it through ComfyUI. Wire it before the launcher.")
        plain = not patcher.patches and not patcher.force_cast_weights
        version = None if plain else f"{patcher.patches_uuid} {patcher.force_cast_weights}"
        if version != self._loras["lora_version"]:
            sent = loras.for_sending(patcher.patches, patcher.force_cast_weights, str(version))
            self._loras = {"loras": sent, "lora_version": version}
        return self._loras


class _RemoteNetwork(torch.nn.Module):
    """Mixed into the network's own class, so that its `forward` still runs whole-model wrappers such as EasyCache."""

    link: _Link

    @classmethod
    def standing_for(cls, link: _Link) -> _RemoteNetwork:
        real = type(link.network)
        methods = {"preprocess_text_embeds": cls._read_text} if hasattr(real, "preprocess_text_embeds") else {}
        proxy: _RemoteNetwork = object.__new__(type(real.__name__, (cls, real), methods))
        torch.nn.Module.__init__(proxy)
        proxy.link = link
        return proxy

    def __getattr__(self, name: str) -> Any:
        if name == "link" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.link.network, name)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """LoRA loaders match their keys against this."""
        return self.link.network.state_dict(*args, **kwargs)

    @torch.compiler.disable
    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        link = self.link
        arguments = dict(link.signature.bind(*args, **kwargs).arguments)
        arguments.update(arguments.pop("kwargs", {}))
        arguments["transformer_options"], backend = refusals.plain_options(arguments.get("transformer_options") or {})
        refusals.check_inputs(arguments)
        arguments = link.model.for_sending(arguments)
        sent = {name: value if name in _CHANGING else map_leaves(value, _reused) for name, value in arguments.items()}
        working = link.model.activation_bytes(arguments, Layout())  # one worker may get all the work
        shards = link.handle.forward({"arguments": sent, "backend": backend}, working, **link.loras())
        return link.model.merge(shards, arguments)

    def _read_text(self, context: torch.Tensor, **options: Any) -> torch.Tensor:
        # A layer of a text connector, with room to patch it.
        room = 8 * comfy.model_management.module_size(self.link.model.widest_layer)
        arguments = {"context": Reused(context), "options": options, "working_bytes": room, **self.link.loras()}
        return self.link.handle.call("read_text", arguments, working_bytes=room)[0].to(context.device)


def _reused(leaf: object) -> object:
    return Reused(leaf) if isinstance(leaf, torch.Tensor) else leaf


def _hollow_base(base: Any) -> Any:
    """A BaseModel like `base`, with no network."""
    config = object.__new__(type(base.model_config))  # copy.copy of one recurses without end
    vars(config).update(vars(base.model_config))
    config.unet_config = {**config.unet_config, "disable_unet_model_creation": True}
    hollow = type(base)(config, model_type=base.model_type, device=torch.device("cpu"))
    hollow.memory_required = lambda *args, **kwargs: 0
    return hollow
