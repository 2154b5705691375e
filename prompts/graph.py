"""A prompt as a directed graph. Every walk takes time in proportion to the prompt's size."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from . import knowledge
from .knowledge import LAUNCHER, Kind, class_of
from .reading import Link, Prompt, links_into, title_of

T = TypeVar("T")
Few = tuple[T, ...]

# What a node remembers of all that reaches it. Were it everything, merged loaders would cost their count squared.
MOST = 4


def few(items: Iterable[T]) -> Few[T]:
    return tuple(itertools.islice(dict.fromkeys(items), MOST))


class Graph:
    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.links = {
            node_id: {name: link for name, link in links_into(node).items() if link[0] in prompt}
            for node_id, node in prompt.items()
        }
        self.order = self._sorted()  # sources first
        self.launchers = [node_id for node_id, node in prompt.items() if class_of(node) == LAUNCHER]
        self._carriers: dict[tuple[str, Kind], dict[str, Link]] = {}

    def carrying(self, node_id: str, kind: Kind) -> dict[str, Link]:
        """The node's inputs through which `kind` comes."""
        if (node_id, kind) not in self._carriers:
            links = self.links[node_id]
            self._carriers[node_id, kind] = {name: links[name] for name in knowledge.carriers(links, kind)}
        return self._carriers[node_id, kind]

    def loaded(self, node_id: str, kind: Kind) -> list[Link]:
        """Those of `carrying` that come straight from a loader."""
        return [link for name, link in self.carrying(node_id, kind).items() if self.is_loader(name, link[0], kind)]

    def is_loader(self, input_name: str, source: str, kind: Kind) -> bool:
        node = self.prompt[source]
        return not (class_of(node) == LAUNCHER or self.carrying(source, kind) or knowledge.is_bundle(input_name, node))

    def paths(self, users: Iterable[str], kind: Kind, past_launchers: bool = True) -> set[Link]:
        """Every link along which `kind` reaches `users`."""

        def sources(node_id: str) -> Iterable[Link]:
            is_end = not past_launchers and class_of(self.prompt[node_id]) == LAUNCHER
            return () if is_end else self.carrying(node_id, kind).values()

        return _walk(users, sources)

    def upstream(self, *node_ids: str) -> set[Link]:
        """Every output that these nodes depend on."""
        return _walk(node_ids, lambda node_id: self.links[node_id].values())

    def downstream(self, node_ids: Iterable[str]) -> set[str]:
        """These nodes, and all that depend on them."""
        found = set(node_ids)
        for node_id in self.order:
            if any(source in found for source, _ in self.links[node_id].values()):
                found.add(node_id)
        return found

    def surely_needed(self) -> set[str]:
        """The nodes that run whichever way the switches are set, of which ComfyUI runs only the chosen side."""
        fed = {source for links in self.links.values() for source, _ in links.values()}
        ends = [node_id for node_id in self.order if node_id not in fed]
        sure = _walk(ends, lambda each: () if knowledge.is_switch(self.prompt[each]) else self.links[each].values())
        return {*ends, *(source for source, _ in sure)}

    def forwards(self, kind: Kind, marks: Mapping[str, Few[T]], nearest: bool = False) -> dict[str, Few[T]]:
        """By node: its marks, and those of the nodes from which `kind` reaches it. With `nearest`, marks hide those."""
        found: dict[str, Few[T]] = {}
        for node_id in self.order:
            own = marks.get(node_id, ())
            sources = () if nearest and own else self.carrying(node_id, kind).values()
            found[node_id] = few([*own, *(mark for source, _ in sources for mark in found[source])])
        return found

    def backwards(self, kind: Kind, marks: Mapping[str, Few[T]]) -> defaultdict[Link, Few[T]]:
        """By output: the marks of the nodes that it brings `kind` to."""
        by_node, by_output = defaultdict[str, Few[T]](tuple, marks), defaultdict[Link, Few[T]](tuple)
        for node_id in reversed(self.order):
            for link in self.carrying(node_id, kind).values() if by_node[node_id] else ():
                by_output[link] = few(by_output[link] + by_node[node_id])
                by_node[link[0]] = few(by_node[link[0]] + by_node[node_id])
        return by_output

    def _sorted(self) -> list[str]:
        sources = {node_id: [source for source, _ in links.values()] for node_id, links in self.links.items()}
        try:
            return list(TopologicalSorter(sources).static_order())
        except CycleError as error:
            names = " -> ".join(f'"{title_of(self.prompt[each])}" (#{each})' for each in error.args[1][:8])
            raise ValueError(f"Its links form a cycle: {names}. Remove one of those links.") from None


def _walk(starts: Iterable[str], sources: Callable[[str], Iterable[Link]]) -> set[Link]:
    found: set[Link] = set()
    waiting, seen = list(starts), set()
    while waiting:
        if (node_id := waiting.pop()) not in seen:
            seen.add(node_id)
            found.update(links := list(sources(node_id)))
            waiting += [source for source, _ in links]
    return found
