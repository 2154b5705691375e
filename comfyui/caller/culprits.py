"""Tracing a change in a model back to the nodes of the running prompt that made it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import folder_paths
from comfy_execution.utils import get_executing_context

from ...models.guard import function_in
from ...prompts.graph import Graph
from ...prompts.knowledge import LAUNCHER, SOCKETS, unsplit_nodes
from ...prompts.reading import Link, title_of
from ...prompts.reading import Node as Node

REMOVE = "Remove that node to use all devices"
_ANY_TYPE = ("*", "COMFY_MATCHTYPE_V3")


@dataclass(frozen=True, eq=False)
class Cause:
    """One thing that workers cannot reproduce."""

    what: str  # such as "a hook on decoder.conv_in"
    code: object = None  # the foreign function or object, if there is one
    fix: str = REMOVE
    loader_of: str | None = None  # the launcher's input, if the cause lies in how that was loaded
    is_in: Callable[[Any], object] | None = None  # whether a patcher has it; the first node to give one made it

    @property
    def is_a_nodes_doing(self) -> bool:
        """As opposed to lying in a file."""
        return "remove" in self.fix.lower()


class RunningPrompt(NamedTuple):
    nodes: dict[str, Node]
    extra_data: dict[str, Any]


def running_prompt() -> RunningPrompt:
    """Empty outside a server."""
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    running = server.prompt_queue.get_current_queue_volatile()[0] if server else []
    return RunningPrompt(*running[0][2:4]) if running else RunningPrompt({}, {})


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


class Suspects:
    """The nodes that have held what goes into one `socket` of a launcher, from its loader on, in any branch.

    `patchers_of` gives those among a node's outputs, as far as ComfyUI has kept them.
    """

    def __init__(self, launcher_id: str | None, socket: str, patchers_of: Callable[[str], Sequence[Any]]) -> None:
        self._launcher_id, self._socket, self._patchers_of = launcher_id, socket, patchers_of
        self._graph = Graph({key: node for key, node in running_prompt().nodes.items() if _class_of(node)})
        self._holders = self._find_holders()
        context = get_executing_context()
        at_work = context.node_id if context and context.node_id in self._graph.prompt else None
        self._on_the_way = {at_work, *(source for source, _ in self._graph.upstream(*filter(None, [at_work])))}

    @property
    def loaders(self) -> list[str]:
        return [each for each in self._holders if not self._sources(each)]

    def culprits_of(self, cause: Cause) -> list[Node]:
        """Empty if no node of the prompt can be responsible."""
        if cause.loader_of or (cause.code is None and not (cause.is_in or cause.is_a_nodes_doing)):
            socket = cause.loader_of or self._socket
            return [node for node in upstream_of(self._launcher_id, socket) if _loads(node, socket)]
        return self._first_to_give(cause) or self._owners(cause.code) or self._likeliest(cause)

    def _first_to_give(self, cause: Cause) -> list[Node]:
        if (is_in := cause.is_in) is None:
            return []
        giving = {each for each in self._holders if any(map(is_in, self._patchers_of(each)))}
        links = self._graph.links
        first = [each for each in giving if not any(source in giving for source, _ in links[each].values())]
        return self._nearest(sorted(first))

    def _owners(self, code: object) -> list[Node]:
        file, name = _definition_of(code)
        if file is None:
            return []
        pack, nodes = _pack_of(file), list(self._graph.prompt.values())
        in_file = [node for node in nodes if _file_of(_class_of(node)) == file]
        in_pack = [node for node in nodes if pack and pack_of_node(node) == pack]
        mentioning = [node for node in in_pack or in_file if name in _source_of(_class_of(node))]
        holding = [self._graph.prompt[each] for each in self._holders]
        return mentioning or in_file or [node for node in in_pack if node in holding]

    def _likeliest(self, cause: Cause) -> list[Node]:
        """Nodes that are known to keep work from being split; else other packs', and first those that pass it on."""
        if pack_of(cause):  # none of whose nodes is here
            return []
        prompt, known = self._graph.prompt, unsplit_nodes(before_launcher=True)
        others = [each for each in self._holders if not prompt[each]["class_type"].startswith("Splitreel")]
        foreign = [each for each in others if pack_of_node(prompt[each])]
        passing_on = [each for each in foreign if _gives(prompt[each], self._socket)]
        listed = [each for each in prompt if prompt[each]["class_type"] in known and self._socket == "model"]
        return self._nearest(
            [each for each in listed if each in self._on_the_way or each in others] or passing_on or foreign
        )

    def _nearest(self, node_ids: list[str]) -> list[Node]:
        """Those that the node at work depends on, if it depends on any."""
        return [
            self._graph.prompt[each] for each in [each for each in node_ids if each in self._on_the_way] or node_ids
        ]

    def _find_holders(self) -> list[str]:
        graph, launcher = self._graph, self._launcher_id

        found = {launcher} if launcher in graph.prompt else set()
        for node_id in reversed(graph.order):
            if node_id in found:
                found |= self._sources(node_id)
        for node_id in graph.order:
            if found & self._sources(node_id):
                found.add(node_id)
        return [each for each in graph.order if each in found]

    def _sources(self, node_id: str) -> set[str]:
        return {link[0] for link in self._graph.links[node_id].values() if self._may_carry(link)}

    def _may_carry(self, link: Link) -> bool:
        node = self._graph.prompt[link[0]]
        if node["class_type"] == LAUNCHER:
            return SOCKETS[link[1]] == self._socket
        return output_type(node["class_type"], link[1]) in (self._socket.upper(), None)


def output_type(class_type: str, slot: int) -> str | None:
    """As a node's class states it. None for an output of any type, and for a class that is not installed."""
    types = [*map(str, getattr(_class_of({"class_type": class_type}), "RETURN_TYPES", ()))]
    return types[slot] if 0 <= slot < len(types) and types[slot] not in _ANY_TYPE else None


def pack_of(cause: Cause) -> str | None:
    """The pack whose code it is."""
    return _pack_of(_definition_of(cause.code)[0])


def named(nodes: list[Node]) -> str:
    """By title and pack."""
    return " or ".join(dict.fromkeys(f'"{title_of(node)}" ({pack_of_node(node) or "ComfyUI"})' for node in nodes))


def _gives(node: Node, socket: str) -> bool:
    return any(str(each) in (socket.upper(), *_ANY_TYPE) for each in getattr(_class_of(node), "RETURN_TYPES", ()))


def _loads(node: Node, socket: str) -> bool:
    """Whether `node` gives a MODEL, a VAE or a CLIP without being given one."""
    gives = socket.upper() in map(str, getattr(_class_of(node), "RETURN_TYPES", ()))
    return gives and not isinstance(node["inputs"].get(socket), list)


def pack_of_node(node: Node) -> str | None:
    return _pack_of(_file_of(_class_of(node)))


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
