"""Tracing a change in a model back to the nodes of the running prompt that made it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import folder_paths

from ...models.guard import function_in

Node = dict[str, Any]  # as in an API prompt


@dataclass(frozen=True, eq=False)
class Cause:
    """One thing that workers cannot reproduce."""

    what: str  # such as "a hook on decoder.conv_in"
    code: object = None  # the foreign function or object, if there is one
    fix: str = "Remove that node to use all devices"
    loader_of: str | None = None  # the launcher's input, if the cause lies in how that was loaded


class Prompt(NamedTuple):
    nodes: dict[str, Node]
    extra_data: dict[str, Any]


def running_prompt() -> Prompt:
    """Empty outside a server."""
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    running = server.prompt_queue.get_current_queue_volatile()[0] if server else []
    return Prompt(*running[0][2:4]) if running else Prompt({}, {})


def upstream_of(node_id: str | None, input_name: str) -> Iterator[Node]:
    """Every node that feeds one input of a node, the nearest first."""
    nodes = running_prompt().nodes
    links = [nodes[node_id]["inputs"].get(input_name)] if node_id in nodes else []
    seen = set()
    for link in links:
        if isinstance(link, list) and len(link) == 2 and isinstance(link[0], str) and link[0] not in seen:
            seen.add(link[0])
            node = nodes.get(link[0])
            if node is not None:
                links.extend(node["inputs"].values())
                yield node


def culprits_of(cause: Cause, launcher_id: str | None) -> str:
    """The responsible nodes by title and pack; the pack alone if none of its nodes is in the prompt; or nothing."""
    if cause.loader_of:
        return _named([node for node in upstream_of(launcher_id, cause.loader_of) if _loads(node, cause.loader_of)])
    file, name = _definition_of(cause.code)
    if file is None:
        return ""
    pack, nodes = _pack_of(file), [node for node in running_prompt().nodes.values() if _class_of(node)]
    in_file = [node for node in nodes if _file_of(_class_of(node)) == file]
    in_pack = [node for node in nodes if pack and _pack_of(_file_of(_class_of(node))) == pack]
    mentioning = [node for node in in_pack or in_file if name in _source_of(_class_of(node))]
    return _named(mentioning or in_file or in_pack) or (f"the pack {pack}" if pack else "")


def _named(nodes: list[Node]) -> str:
    def describe(node: Node) -> str:
        title = node.get("_meta", {}).get("title") or node["class_type"]
        return f'"{title}" ({_pack_of(_file_of(_class_of(node))) or "ComfyUI"})'

    return " or ".join(dict.fromkeys(map(describe, nodes)))


def _loads(node: Node, input_name: str) -> bool:
    """Whether `node` gives a MODEL or a VAE without being given one."""
    gives = input_name.upper() in map(str, getattr(_class_of(node), "RETURN_TYPES", ()))
    return gives and not isinstance(node["inputs"].get(input_name), list)


def _class_of(node: Node) -> Any:
    return sys.modules["nodes"].NODE_CLASS_MAPPINGS.get(node.get("class_type"))


def _definition_of(code: object) -> tuple[Path | None, str]:
    """The file that defines `code`, and the name at that file's top level."""
    if code is None:
        return None, ""
    if function := function_in(code):
        name = getattr(function.__code__, "co_qualname", function.__code__.co_name)
        return Path(function.__code__.co_filename), name.partition(".")[0]
    kind = code if isinstance(code, type) else type(code)
    return _file_of(kind), kind.__qualname__.partition(".")[0]


def _file_of(kind: type) -> Path | None:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return Path(file) if file else None


def _pack_of(file: Path | None) -> str | None:
    for folder in folder_paths.get_folder_paths("custom_nodes"):
        if file and file.is_relative_to(folder):
            return file.relative_to(folder).parts[0]
    return None


@functools.cache
def _source_of(kind: type) -> str:
    try:
        return inspect.getsource(kind)
    except (OSError, TypeError):
        return kind.__name__
