"""Stand-ins for a loaded BaseModel and its network. Nodes read and change the real ones through them."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from torch import nn

from ...models.guard import is_compiled
from .culprits import Cause

if TYPE_CHECKING:
    from .dispatch import Dispatcher

_ENTRIES = {"__call__": "call", "forward": "forward", "preprocess_text_embeds": "read_text"}
# By network and id. Some packs' patches refer to the proxy only weakly, and last as long as the network.
_writing_proxies: weakref.WeakKeyDictionary[Any, dict[int, object]] = weakref.WeakKeyDictionary()


def hollow_base(dispatcher: Dispatcher) -> BaseModel:
    """Of its own it has only the network's proxy, a patcher's notes, and the object patches of a sampling."""
    base, proxy, cpu = dispatcher.stock.model, _network_proxy(dispatcher), torch.device("cpu")
    notes = vars(ModelPatcher(nn.Module(), cpu, cpu).model)
    own = {name: notes[name] for name in notes.keys() - vars(nn.Module()).keys()}
    own |= {"current_patcher": None, "diffusion_model": proxy}

    class Hollow(type(base)):  # type: ignore[misc]
        splitreel_dispatcher = dispatcher

        def __getattribute__(self, name: str) -> Any:
            if name == "__dict__":
                return vars(base)
            table = next((each for each in (dispatcher.object_patches, own, vars(base)) if name in each), None)
            return object.__getattribute__(self, name) if table is None else table[name]

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "diffusion_model":
                if is_compiled(value) and any(value._orig_mod is each for each in (proxy, dispatcher.network)):
                    value = proxy  # the workers compile their own blocks
                if value is not proxy:
                    dispatcher.add_cause(Cause(f"a {type(value).__name__} in place of the network", value))
            if name in own or name in dispatcher.object_patches:
                (own if name in own else dispatcher.object_patches)[name] = value
            else:
                setattr(base, name, value)
                dispatcher.written_through[name] = value

        def __delattr__(self, name: str) -> None:
            delattr(base, name)

        def memory_required(self, *args: object, **kwargs: object) -> float:
            return base.memory_required(*args, **kwargs) if dispatcher.batches_as_stock else 0

    Hollow.__name__ = Hollow.__qualname__ = type(base).__name__
    return object.__new__(Hollow)


def _network_proxy(dispatcher: Dispatcher) -> Any:
    """The real network in all but being called. Whatever a node reads or changes, it reads or changes there.

    A patch that is bound to the proxy stays in the network after the launcher is gone. The proxy then stands for the
    plain network, and so it keeps neither that nor the dispatcher alive.
    """
    kind, find_dispatcher, find_network = (
        type(dispatcher.network),
        weakref.ref(dispatcher),
        weakref.ref(dispatcher.network),
    )

    class ProxyType(type):
        def __getattr__(cls, name: str) -> Any:
            return getattr(kind, name)

        def __setattr__(cls, name: str, value: Any) -> None:
            setattr(kind, name, value)

    def entry(name: str) -> Any:
        """The dispatcher's method in place of the network's, if it has one."""
        return getattr(find_dispatcher(), _ENTRIES[name], None) if name in _ENTRIES else None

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
