"""Where each sampler's model and each decoder's VAE come from, and whether they pass a launcher on the way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple, TypeVar

from . import knowledge
from .knowledge import LAUNCHER, SOCKETS, Kind, class_of
from .reading import Link, Prompt, links_into, title_of

T = TypeVar("T")


class Origin(NamedTuple):
    output: Link  # of a loader
    launcher: str | None  # the last one on the way


class Use(NamedTuple):
    """A sampler or a decoder, with one of the loaders that may feed it."""

    user: str
    origin: Origin
    family: str | None  # None if the launcher has nothing to offer it


class Flow:
    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.links = {
            node_id: {name: link for name, link in links_into(node).items() if link[0] in prompt}
            for node_id, node in prompt.items()
        }
        self._order = self._sorted()
        self._carriers: dict[tuple[str, Kind], list[str]] = {}
        self.launchers = [node_id for node_id, node in prompt.items() if class_of(node) == LAUNCHER]
        samplers = {each for each in prompt if knowledge.is_sampler(prompt[each], [*self.links[each]])}
        self._origins = {kind: self._trace(kind) for kind in SOCKETS}
        self._samplers = self._gather("latent", lambda each: each if each in samplers else None, stop=True)
        self._families = self._gather("conditioning", lambda each: knowledge.family_of_conditioning(prompt[each]))

        self.foreign: list[Use] = []  # of a family that the launcher splits, but in types that it cannot take
        self.samplings = [use for each in prompt if each in samplers for use in self._samplings_of(each)]
        self._by_sampler: dict[str, list[Use]] = {}
        for use in self.samplings:
            self._by_sampler.setdefault(use.user, []).append(use)
        decoders = [each for each in prompt if knowledge.is_decoder(prompt[each], [*self.links[each]])]
        self.decodes = [use for each in decoders for use in self._decodes_of(each)]

    def uses(self, kind: Kind) -> list[Use]:
        """Those that belong behind a launcher."""
        return [use for use in (self.samplings if kind == "model" else self.decodes) if use.family]

    def samplings_behind(self, decoder: str) -> list[Use]:
        """Those whose result `decoder` may be given."""
        return [use for sampler in sorted(self._samplers[decoder]) for use in self._by_sampler.get(sampler, ())]

    def paths(self, users: Iterable[str], kind: Kind, past_launchers: bool) -> set[Link]:
        """Every link along which `kind` reaches `users`."""
        found: set[Link] = set()
        waiting, seen = list(users), set()
        while waiting:
            if (node_id := waiting.pop()) not in seen:
                seen.add(node_id)
                links = self._carrying(node_id, kind)
                found.update(links)
                waiting += [
                    source for source, _ in links if past_launchers or class_of(self.prompt[source]) != LAUNCHER
                ]
        return found

    def upstream(self, node_id: str) -> set[Link]:
        """Every output that a node depends on."""
        found, waiting = set[Link](), [node_id]
        while waiting:
            new = set(self.links[waiting.pop()].values()) - found
            found |= new
            waiting += [source for source, _ in new]
        return found

    def _sorted(self) -> list[str]:
        sources = {node_id: [source for source, _ in links.values()] for node_id, links in self.links.items()}
        try:
            return list(TopologicalSorter(sources).static_order())
        except CycleError as error:
            names = " -> ".join(f'"{title_of(self.prompt[each])}" (#{each})' for each in error.args[1][:8])
            raise ValueError(f"Its links form a cycle: {names}. Remove one of those links.") from None

    def _carrier_names(self, node_id: str, kind: Kind) -> list[str]:
        if (node_id, kind) not in self._carriers:
            self._carriers[node_id, kind] = knowledge.carriers([*self.links[node_id]], kind)
        return self._carriers[node_id, kind]

    def _carrying(self, node_id: str, kind: Kind) -> list[Link]:
        return [self.links[node_id][name] for name in self._carrier_names(node_id, kind)]

    def _trace(self, kind: Kind) -> dict[str, frozenset[Origin]]:
        """By node: the origins of what its inputs bring of `kind`."""
        origins: dict[str, frozenset[Origin]] = {}

        def through(name: str, link: Link) -> frozenset[Origin]:
            source = link[0]
            if class_of(self.prompt[source]) == LAUNCHER:
                return frozenset(Origin(origin.output, source) for origin in origins[source])
            if self._carrier_names(source, kind) or knowledge.is_bundle(name, self.prompt[source]):
                return origins[source]
            return frozenset([Origin(link, None)])

        for node_id in self._order:
            links = self.links[node_id]
            origins[node_id] = _union([through(name, links[name]) for name in self._carrier_names(node_id, kind)])
        return origins

    def _gather(self, kind: Kind, mark: Callable[[str], T | None], stop: bool = False) -> dict[str, frozenset[T]]:
        """By node: the marks of the nodes along which `kind` reaches it. With `stop`, only the nearest."""
        found: dict[str, frozenset[T]] = {}
        for node_id in self._order:
            own = mark(node_id)
            parts = [] if stop and own else [found[source] for source, _ in self._carrying(node_id, kind)]
            found[node_id] = _union([*parts, frozenset([own])] if own else parts)
        return found

    def _samplings_of(self, sampler: str) -> Iterator[Use]:
        for origin in sorted(self._origins["model"][sampler], key=str):
            family = knowledge.family_by_name(self.prompt[origin.output[0]]) or min(
                self._families[sampler], default=None
            )
            yield self._use(sampler, origin, family)

    def _decodes_of(self, decoder: str) -> Iterator[Use]:
        sampled = min((use.family for use in self.samplings_behind(decoder) if use.family), default=None)
        for origin in sorted(self._origins["vae"][decoder], key=str):
            loader = self.prompt[origin.output[0]]
            family = (knowledge.family_by_name(loader) or sampled) if knowledge.is_video_vae(loader) else None
            # Several image models use Wan's VAE, and their one frame would gain nothing.
            is_borrowed = family == "Wan" and not sampled and self._samplers[decoder]
            yield self._use(decoder, origin, None if is_borrowed else family)

    def _use(self, user: str, origin: Origin, family: str | None) -> Use:
        if family == "Wan" and knowledge.has_own_types(self.prompt[user], self.prompt[origin.output[0]]):
            self.foreign.append(Use(user, origin, family))
            family = None
        return Use(user, origin, None if family == "other" else family)


def _union(parts: list[frozenset[T]]) -> frozenset[T]:
    return parts[0] if len(parts) == 1 else frozenset[T]().union(*parts)
