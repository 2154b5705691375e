"""Changes that stay after their node has left the graph, because ComfyUI keeps the models that it has loaded.

One in a loaded model goes when that is loaded afresh. One in a class or a module stays until ComfyUI restarts.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import comfy.samplers
import comfy.sd
from comfy.model_patcher import ModelPatcher

from ...prompts.reading import Prompt

logger = logging.getLogger("splitreel")

Look = Callable[[ModelPatcher], Iterable[object]]  # a bound method that gives the causes in a patcher

_HOLDERS = {"model": (ModelPatcher, comfy.samplers.CFGGuider), "vae": (comfy.sd.VAE,), "clip": (comfy.sd.CLIP,)}
_NEXT_RUN = "No node of this graph does that: an earlier run has left it. The next run loads the {} afresh"
_RESTART = (
    "No node of this graph does that, and loading the {} afresh has not cleared it. Restart ComfyUI. "
    "If it stays, a pack does it as ComfyUI starts: disable that pack"
)


class _Suspicion(NamedTuple):
    classes: frozenset[str]  # of the nodes that a notice has named
    look: weakref.WeakMethod[Look]


_suspicions: weakref.WeakKeyDictionary[ModelPatcher, _Suspicion] = weakref.WeakKeyDictionary()  # as loaders gave them
_due: set[str] = set()  # the launcher's sockets whose models the next run loads afresh
_lasting: set[str] = set()  # causes that were found in a fresh model


def suspect(classes: Collection[str], loaded: Iterable[ModelPatcher], look: Look) -> None:
    """Nodes of these classes keep a model from being split, and may have changed what its loader has `loaded`."""
    for patcher in loaded:
        _suspicions[patcher] = _Suspicion(frozenset(classes), weakref.WeakMethod(look))


def fix_for(what: str, socket: str, is_fresh: bool) -> str:
    """For a cause that no node of the prompt explains. `is_fresh` if the running prompt has loaded the model."""
    if is_fresh:
        _lasting.add(what)
    elif what not in _lasting:
        _due.add(socket)
    return (_RESTART if what in _lasting else _NEXT_RUN).format("text encoder" if socket == "clip" else socket)


def clear(prompt: Prompt, outputs: Any) -> None:
    """As a prompt begins: drop the models that a node has spoilt before it left. `outputs` is ComfyUI's cache."""
    classes = {node["class_type"] for node in prompt.values()}
    for patcher, (suspects, weak_look) in list(_suspicions.items()):
        if not suspects <= classes:
            del _suspicions[patcher]
            if (look := weak_look()) is None or any(look(patcher)):
                _due.add("model")
    kinds = tuple(kind for socket in _due for kind in _HOLDERS[socket])
    _due.clear()
    cache = getattr(outputs, "cache", {}) if kinds else {}  # there is none with --cache-none
    if spoilt := [key for key, entry in cache.items() if _holds(entry.outputs, kinds)]:
        logger.info("Splitreel: a node that has left the graph had changed a loaded model, so models load afresh.")
    for key in spoilt:
        del cache[key]


def _holds(value: object, kinds: tuple[type, ...], depth: int = 4) -> bool:
    """Also inside another pack's bundle."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return isinstance(value, kinds) or (depth > 0 and any(_holds(item, kinds, depth - 1) for item in items))
