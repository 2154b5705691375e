"""Which nodes have held a model since it was loaded. Only unknown ones make a close comparison worth its cost."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path

import folder_paths

from ...parallel.packet import map_leaves
from ..shared.known_patches import is_listed
from ..shared.reach import is_foreign
from .culprits import Node

# A link of one of these types gives a node no hold on a model.
_DATA = {"INT", "FLOAT", "STRING", "BOOLEAN", "COMBO", "IMAGE", "MASK", "LATENT", "AUDIO", "VIDEO", "SIGMAS"}
_DATA |= {"CONDITIONING", "UPSCALE_MODEL", "CLIP_VISION", "CLIP_VISION_OUTPUT", "VHS_FILENAMES", "VHS_VIDEOINFO"}
_MODELS = {"MODEL", "VAE", "CLIP"}
_GIVEN_A_MODEL = {"SAMPLER", "GUIDER", "*"}  # as they run
_OWN_PACKAGE = __name__.rsplit(".", 3)[0]


class Provenance:
    """Made as a model is loaded."""

    def __init__(self, loader: Node) -> None:
        self._is_known = _is_listed(loader)
        self._last = _running()  # the latest prompt that may not have been looked at

    def is_known(self, kind: str) -> bool:
        """Whether every node that may have held it is ComfyUI's own or listed. `kind` is "MODEL", "VAE" or "CLIP"."""
        now = _running()
        if self._is_known and now and self._last:
            (count, prompt_id, _), queue = self._last, sys.modules["server"].PromptServer.instance.prompt_queue
            since = queue.get_history(max_items=now[0] - count) if now[0] > count else {}
            is_complete = now[0] == count or next(iter(since), None) == prompt_id  # users can delete their history
            prompts = [now[2], *(entry["prompt"][2] for entry in since.values())]
            self._is_known = is_complete and not any(any(_unknown_holders(prompt, kind)) for prompt in prompts)
            self._last = now
        return self._is_known


def is_surrounded(*options: object) -> bool:
    """Whether another pack's code has led to the present call, or can run between calls as one of these `options`."""
    leaves: list[object] = []
    map_leaves(list(options), leaves.append)
    if any(callable(leaf) and is_foreign(leaf) for leaf in leaves):
        return True
    frame, packs = inspect.currentframe(), folder_paths.get_folder_paths("custom_nodes")
    while frame := frame and frame.f_back:
        is_own = frame.f_globals.get("__name__", "").startswith(_OWN_PACKAGE)
        if not is_own and any(Path(frame.f_code.co_filename).is_relative_to(folder) for folder in packs):
            return True
    return False


def _running() -> tuple[int, str, dict[str, Node]] | None:
    """How many prompts the server has begun, and the id and the nodes of the last."""
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    running = server.prompt_queue.get_current_queue_volatile()[0] if server else []
    return (server.prompt_queue.task_counter, running[0][1], running[0][2]) if server and running else None


def _unknown_holders(prompt: dict[str, Node], kind: str) -> Iterator[Node]:
    harmless = _DATA | (_MODELS - {kind})
    for node in prompt.values():
        if not _is_listed(node):
            links = [value for value in node["inputs"].values() if isinstance(value, list) and len(value) == 2]
            given = {each for source, slot in links for each in _outputs(prompt.get(str(source)))[slot:][:1]}
            if given - harmless or _GIVEN_A_MODEL.intersection(_outputs(node)):
                yield node


def _outputs(node: Node | None) -> list[str]:
    return [str(each) for each in getattr(_class_of(node), "RETURN_TYPES", ())]


def _is_listed(node: Node) -> bool:
    name, home = str(node.get("class_type")), getattr(_class_of(node), "RELATIVE_PYTHON_MODULE", None) or "nodes"
    return not home.startswith("custom_nodes") or is_listed(name) or name.startswith("Splitreel")


def _class_of(node: Node | None) -> type | None:
    return sys.modules["nodes"].NODE_CLASS_MAPPINGS.get(node.get("class_type")) if node else None
