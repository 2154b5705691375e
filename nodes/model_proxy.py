"""A MODEL without weights: samplers, guidance and previews run as ever, and calls of the network go to workers."""

from __future__ import annotations

import uuid
import weakref
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch
from comfy.ldm.lightricks.av_model import LTXAVModel
from comfy.ldm.lightricks.model import LTXVModel

from ..models.comfyui import loaders, loras
from ..models.comfyui.host import interface_changed
from ..models.comfyui.ltx_forward import activation_bytes, join_parts
from ..models.handle import TransformerHandle
from ..parallel.layout import Layout
from ..parallel.packet import map_leaves
from ..workers.caller.config import ParallelConfig
from ..workers.caller.input_cache import Reused
from . import refusals

_RUNNER = "models.comfyui.runner:ComfyRunner"
_ADAPTER = "models.comfyui.adapter:LtxAdapter"


def launch_model(model: Any, parallel_config: ParallelConfig) -> RemotePatcher:
    """A clone of the patcher `model`, with its LoRAs and options, whose network lives on workers."""
    base = getattr(model, "model", None)
    network: Any = getattr(base, "diffusion_model", None)
    if isinstance(network, _RemoteNetwork):  # a second launcher takes over from the first
        link = network.link
        stock, origin = link.stock, link.origin
    else:
        if type(network) not in (LTXVModel, LTXAVModel):
            name = type(model if base is None else base).__name__
            raise ValueError(f"The launcher runs LTX models, and this is {name}. Bypass the launcher for this model.")
        origin = loaders.describe(model, "model")
        # Workers may be on other kinds of device, which would choose another dtype for themselves.
        origin["options"]["model_options"] = {**origin["options"].get("model_options", {}), "dtype": network.dtype}
        stock = model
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
        """ComfyUI calls this on the patcher that is about to be used."""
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

    def __init__(self, stock: Any, origin: dict[str, Any], parallel_config: ParallelConfig) -> None:
        self.stock, self.origin = stock, origin
        network = self.network = stock.model.diffusion_model
        self.patched_by_others = stock.object_patches_backup
        self.handle = TransformerHandle(parallel_config, _ADAPTER, origin, stock.model_size(), _RUNNER)
        # A layer of a text connector may have to be fetched, and patched there.
        layers = getattr(getattr(network, "video_embeddings_connector", None), "transformer_1d_blocks", [])
        self.text_bytes = 4 * max(map(comfy.model_management.module_size, layers), default=0)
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
            sent = loras.for_sending(patcher.patches, str(version))
            self._loras = {"loras": {**sent, "force_cast": patcher.force_cast_weights}, "lora_version": version}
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
    def _forward(
        self,
        x: Any,
        timestep: Any,
        context: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        frame_rate: float = 25,
        transformer_options: dict[str, Any] | None = None,
        keyframe_idxs: torch.Tensor | None = None,
        **extra: Any,
    ) -> Any:
        options, backend = refusals.plain_options(transformer_options or {})
        refusals.check_inputs(extra)
        if attention_mask is not None and not attention_mask.is_floating_point() and bool(attention_mask.all()):
            attention_mask = None  # it hides nothing, and would only rule out the fastest kernels
        steady = {"context": context, "attention_mask": attention_mask, "keyframe_idxs": keyframe_idxs, **extra}
        changing = {"x": x, "timestep": timestep, "frame_rate": frame_rate, "transformer_options": options}
        # The workers may leave all the work to one of them.
        working = activation_bytes(self.link.network, steady | changing, Layout())
        reused = map_leaves(steady, lambda leaf: Reused(leaf) if isinstance(leaf, torch.Tensor) else leaf)
        inputs = {"arguments": reused | changing, "backend": backend}
        return join_parts(self.link.handle.forward(inputs, working, **self.link.loras()), x)

    def _read_text(self, context: torch.Tensor, **options: Any) -> torch.Tensor:
        room = self.link.text_bytes
        arguments = {"context": Reused(context), "options": options, "working_bytes": room, **self.link.loras()}
        return self.link.handle.call("read_text", arguments, working_bytes=room)[0].to(context.device)


def _hollow_base(base: Any) -> Any:
    """A BaseModel like `base`, with no network. copy.copy of a model config recurses without end."""
    config = object.__new__(type(base.model_config))
    vars(config).update(vars(base.model_config))
    config.unet_config = {**config.unet_config, "disable_unet_model_creation": True}
    hollow = type(base)(config, model_type=base.model_type, device=torch.device("cpu"))
    hollow.memory_required = lambda *args, **kwargs: 0
    return hollow
