"""A MODEL without weights: samplers, guidance and previews run as ever, and calls of the network go to workers."""

from __future__ import annotations

import inspect
import logging
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import comfy.model_patcher
import torch
from comfy.patcher_extension import WrappersMP

from ...models.guard import is_compiled, replaced_methods
from ...parallel.hooks import replaced
from ...workers.caller import executors
from ...workers.caller.config import ParallelConfig
from ..family import Family
from ..shared.installation import interface_changed
from . import causes, gguf_pack
from .causes import NETWORK_PREFIX
from .culprits import Cause
from .dispatch import ModelLink, network_of
from .fallback import Fallback
from .sources import find_gguf_source, find_source

logger = logging.getLogger("splitreel")

_LINK_METHODS = {"__call__": "call", "forward": "forward", "preprocess_text_embeds": "read_text"}
# By network and id. Some packs' patches refer to the proxy only weakly, and last as long as the network.
_writing_proxies: weakref.WeakKeyDictionary[Any, dict[int, object]] = weakref.WeakKeyDictionary()


def launch_model(model: Any, parallel_config: ParallelConfig, fallback: Fallback | None = None) -> Any:
    """A clone of the patcher `model`, with its LoRAs and options, whose network runs on workers wherever it can."""
    fallback = fallback or Fallback()
    # Another branch's object patches may still be in the network. ComfyUI puts them in again whenever it loads that.
    (model.link.stock if isinstance(model, RemotePatcher) else model).unpatch_model(unpatch_weights=False)
    if isinstance(model, RemotePatcher):  # a second launcher takes over from the first
        link = ModelLink(model.link.stock, model.link.source, parallel_config, fallback)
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
        link = ModelLink(model, source, parallel_config, fallback)
        if found := list(_bound_to_base(model)):
            return _unsplit(model, [*found, *link.standing_causes(model)], fallback)
    if fallback.mode == "error" and (found := link.standing_causes(model)):
        fallback.stop_if_asked("Sampling", found)
    try:
        launched = model.clone(disable_dynamic=True, model_override=(_hollow_base(link), ({}, {}, {}, set())))
    except (TypeError, AttributeError, IndexError) as error:
        raise interface_changed(f"{type(error).__name__}: {error}") from error
    launched.__class__ = RemotePatcher
    # ComfyUI must never take this for the model that it came from, nor reload it from the file.
    launched.parent = launched.cached_patcher_init = None
    launched.clone_base_uuid, launched.hook_backup = uuid.uuid4(), {}
    return launched


def _bound_to_base(model: Any) -> Iterator[Cause]:
    """Changes that reach the network through the model's own BaseModel, and so would go past the launched one."""
    yield from causes.in_changes(
        replaced_methods(model.model, "model"), {f"model.{k}" for k in model.object_patches_backup}
    )
    for key, value in model.object_patches.items():
        is_method = "." not in key and callable(value) and not isinstance(value, torch.nn.Module)
        if is_method or key == "diffusion_model":
            yield Cause(f'the object patch "{key}"', value)
    if model.get_additional_models_with_key("multigpu"):
        yield causes.STOCK_MULTI_GPU


def _unsplit(model: Any, found: list[Cause], fallback: Fallback) -> Any:
    """`model` as it is, but for a notice each time that it samples: the launcher itself does not run once cached."""
    fallback.stop_if_asked("Sampling", found)

    def announce(sample: Any, *args: Any, **kwargs: Any) -> Any:
        fallback.report("Sampling", found)
        executors.release_models()
        return sample(*args, **kwargs)

    clone = model.clone()
    clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, "splitreel")
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "splitreel", announce)
    return clone


class RemotePatcher(comfy.model_patcher.ModelPatcher):
    """Collects patches like any patcher, but applies none of those that touch the network."""

    @property
    def link(self) -> ModelLink:
        link: ModelLink = self.model.splitreel_link
        return link

    def model_size(self) -> int:
        return 0

    def partially_load(self, *args: Any, **kwargs: Any) -> Any:
        """Become the patcher whose patches the next calls use. ComfyUI calls this just before sampling."""
        if self.link.is_loading:  # loading again in mid-run would drop its hooks
            return 0
        self.link.use(self)
        return super().partially_load(*args, **kwargs)

    def pre_run(self) -> None:
        super().pre_run()
        self.link.runs_split()

    def cleanup(self) -> None:
        super().cleanup()
        self.link.finish()

    def patch_model(self, *args: Any, **kwargs: Any) -> Any:
        outer = {key: value for key, value in self.object_patches.items() if not key.startswith(NETWORK_PREFIX)}
        with replaced(self, "object_patches", outer):
            return super().patch_model(*args, **kwargs)

    def get_model_object(self, name: str) -> Any:
        """Only the stock patcher knows what other branches have patched in the network."""
        if name.startswith(NETWORK_PREFIX) and name not in self.object_patches:
            return self.link.stock_patcher(self).get_model_object(name)
        return super().get_model_object(name)

    def deepclone_multigpu(self, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI's multi-GPU nodes ask for a copy on another device, but the launcher has chosen the devices."""
        logger.info("Splitreel: the launcher chooses this model's devices, so a multi-GPU node after it does nothing.")
        return self.clone()

    def set_additional_models(self, key: str, models: list[Any]) -> None:
        if key != "multigpu":
            super().set_additional_models(key, models)

    def inject_model(self) -> None:
        """Injections act on the network, so they are for the stock patcher that runs it unsplit."""

    def patch_hooks(self, hooks: Any) -> None:
        self.current_hooks = hooks
        self.link.hooks_changed()

    def get_key_patches(self, *args: Any, **kwargs: Any) -> Any:
        return self.link.stock_patcher(self).get_key_patches(*args, **kwargs)

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> Any:
        stock = self.link.stock_patcher(self)
        self.link.load_here(stock, 0)
        return stock.state_dict_for_saving(*args, **kwargs)


def _hollow_base(link: ModelLink) -> Any:
    """A BaseModel like the stock one. Its network is no submodule, so ComfyUI finds nothing in it to load."""
    base, proxy = link.stock.model, _network_proxy(link)

    class Hollow(type(base)):  # type: ignore[misc]
        splitreel_link = link

        def __setattr__(self, name: str, value: Any) -> None:
            if name != "diffusion_model":
                super().__setattr__(name, value)
            elif value is proxy or (is_compiled(value) and any(value._orig_mod is n for n in (proxy, link.network))):
                self.__dict__[name] = proxy  # the workers compile their own blocks
            else:
                self.__dict__[name] = value
                link.add_cause(Cause(f"a {type(value).__name__} in place of the network", value))

        def memory_required(self, *args: Any, **kwargs: Any) -> Any:
            return base.memory_required(*args, **kwargs) if link.is_unsplit else 0

        def state_dict(self, *args: Any, **kwargs: Any) -> Any:
            """LoRA loaders match their keys against this."""
            return super().state_dict(*args, **kwargs) | link.network.state_dict(prefix=NETWORK_PREFIX)

    Hollow.__name__ = Hollow.__qualname__ = type(base).__name__
    config = object.__new__(type(base.model_config))  # copy.copy of one recurses without end
    vars(config).update(vars(base.model_config))
    config.unet_config = {**config.unet_config, "disable_unet_model_creation": True}
    names = list(inspect.signature(type(base).__init__).parameters)[2:]
    settings = {name: vars(base)[name] for name in names if name in vars(base)}  # such as Wan's image_to_video
    hollow = Hollow(config, **settings | {"device": torch.device("cpu")})
    hollow.diffusion_model = proxy
    return hollow


def _network_proxy(link: ModelLink) -> Any:
    """The real network in all but being called. Whatever a node reads or changes, it reads or changes there.

    A patch that is bound to the proxy stays in the network after the launcher is gone. The proxy then stands for the
    plain network, and so it keeps neither that nor the link alive.
    """
    kind, find_link, find_network = type(link.network), weakref.ref(link), weakref.ref(link.network)

    class ProxyType(type):
        def __getattr__(cls, name: str) -> Any:
            return getattr(kind, name)

        def __setattr__(cls, name: str, value: Any) -> None:
            setattr(kind, name, value)

    def entry(name: str) -> Any:
        """The link's method in place of the network's, if it has one."""
        return getattr(find_link(), _LINK_METHODS[name], None) if name in _LINK_METHODS else None

    def get(_: object, name: str) -> Any:
        network = find_network()
        value = getattr(network, name)
        return value if name in vars(network) else entry(name) or value

    def put(proxy: object, name: str, value: Any) -> None:
        network = find_network()
        if entry(name) and value == entry(name):  # a node puts back what it took
            vars(network).pop(name, None)
        else:
            setattr(network, name, value)
            _writing_proxies.setdefault(network, {})[id(proxy)] = proxy

    methods = {
        "__getattribute__": get,
        "__setattr__": put,
        "__delattr__": lambda _, name: delattr(find_network(), name),
        "__call__": lambda proxy, *args, **kwargs: get(proxy, "__call__")(*args, **kwargs),
    }
    return ProxyType(kind.__name__, (), methods)()
