"""Adding launchers to a prompt, and mending those that it has."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from .clues import Clues
from .findings import unknown_nodes
from .flow import Flow, Origin
from .graph import Few, few
from .knowledge import LAUNCHER, SOCKETS, Kind, file_names
from .reading import Link, Node, Prompt, links_into

_DEFAULTS = {"devices": "auto", "weights": "auto", "layout": "auto", "kernel": "auto", "fallback": "unsplit"}
_TITLE = "Splitreel Launcher"
_ROLES = {"vae": "VAE", "clip": "text encoder"}
_AUTOMATIC = "splitreel_automatic"  # in the `_meta` of a launcher that the user's graph does not have


@dataclass(frozen=True)
class Splice:
    """All that `source` feeds, launchers apart, is fed by `launcher` instead: by its output `slot`, from `socket`."""

    source: Link
    launcher: str
    slot: int
    socket: Kind


@dataclass
class Rewiring:
    added: dict[str, dict[str, str]] = field(default_factory=dict)  # the new launchers' settings, by id
    splices: list[Splice] = field(default_factory=list)
    in_use: list[str] = field(default_factory=list)  # the launchers that work then goes through


def rewire(
    prompt: Prompt, devices: str | None = None, fixed: Collection[str] = (), clues: Clues | None = None
) -> Rewiring:
    """Change `prompt` so that all supported work goes through a launcher, and say how.

    New launchers get `devices`, or else the settings of one that is there. `fixed` launchers take on no more work.
    """
    rewirer = _Rewirer(prompt, devices, set(fixed), clues)
    if not unknown_nodes(rewirer.flow):  # behind those there may be a launcher already, or another model
        for kind in SOCKETS:
            rewirer.use_present_launchers(kind)
            rewirer.launch_the_rest(kind)
    flow, result = rewirer.flow, rewirer.result
    on_paths = {source for kind in SOCKETS for source, _ in flow.paths((use.user for use in flow.uses(kind)), kind)}
    result.in_use = [each for each in flow.launchers if each in on_paths]
    _give_titles(flow, result.added)
    return result


def add_automatically(prompt: Prompt, devices: str, clues: Clues) -> bool:
    """Give launchers to a prompt that has none, and say whether it gained any. One that has is as its user wants it."""
    if any(node.get("class_type") == LAUNCHER for node in prompt.values()):
        return False
    added = rewire(prompt, devices, clues=clues).added
    for node_id in added:
        prompt[node_id]["_meta"][_AUTOMATIC] = True
    return bool(added)


def is_automatic(node: Node) -> bool:
    meta = node.get("_meta")
    return node.get("class_type") == LAUNCHER and isinstance(meta, dict) and _AUTOMATIC in meta


def without_automatic(prompt: Prompt) -> Prompt:
    """A copy of the prompt as it was before `add_automatically`."""
    added = {node_id for node_id, node in prompt.items() if is_automatic(node)}
    sources = {(each, slot): prompt[each]["inputs"].get(kind) for each in added for slot, kind in enumerate(SOCKETS)}
    stock = {}
    for node_id, node in prompt.items():
        if node_id not in added:
            restored = {name: sources[link] for name, link in links_into(node).items() if link in sources}
            stock[node_id] = node | {"inputs": node["inputs"] | restored}
    return stock


class _Rewirer:
    def __init__(self, prompt: Prompt, devices: str | None, fixed: set[str], clues: Clues | None) -> None:
        self._prompt, self._fixed, self._clues = prompt, fixed, clues
        self.flow, self.result = Flow(prompt, clues), Rewiring()
        present = prompt[self.flow.launchers[0]]["inputs"] if self.flow.launchers and not devices else {}
        self._settings = _DEFAULTS | {name: present[name] for name in _DEFAULTS if isinstance(present.get(name), str)}
        self._settings |= {"devices": devices} if devices else {}
        numbers = [int(part) for node_id in prompt if (part := node_id.rpartition(":")[2][:15]).isdecimal()]
        numbers_after = itertools.count(max(numbers, default=0) + 1)
        self._new_id = lambda scope: next(each for n in numbers_after if (each := f"{scope}{n}") not in prompt)

    def use_present_launchers(self, kind: Kind) -> None:
        """A launcher that has the very model, VAE or text encoder that other work takes directly."""
        flow, splices = self.flow, dict[Link, str]()
        users = [use.user for use in flow.uses(kind) if use.origin.launcher is None]
        direct = flow.paths(users, kind, past_launchers=False) - self._leading_to(flow.launchers)
        for launcher in flow.launchers:
            source = flow.links[launcher].get(kind)
            if source in direct and launcher not in self._fixed:
                splices.setdefault(source, launcher)
        self._apply(splices, kind)

    def launch_the_rest(self, kind: Kind) -> None:
        """Right behind each loader, so that every node gets the launched model as it got the loader's."""
        flow = self.flow
        direct = flow.loaders(flow.users[kind], kind, past_launchers=False)
        sources = [each for each in direct if each in flow.supported[kind]]
        splices = {} if kind == "model" else self._models_launchers(sources, kind)
        wired = {source for links in flow.links.values() for source, _ in links.values()}
        spare: dict[str, list[str]] = {}
        for each in reversed(flow.launchers):
            if each not in wired and not flow.links[each].keys() & set(SOCKETS):
                spare.setdefault(_scope(each), []).append(each)
        for source in sources:
            if source not in splices:
                nearby = spare.get(_scope(source[0]))
                splices[source] = nearby.pop() if nearby else self._add(source)
        self._apply(splices, kind)

    def _models_launchers(self, sources: list[Link], kind: Kind) -> dict[Link, str]:
        """A VAE or a text encoder shares the launcher of the one model that it serves, if it has no rival there.

        Otherwise ComfyUI would load one branch's files for the sake of another, and muting one would break both.
        """
        flow, served, shared = self.flow, self._models_served(kind), {}
        would_loop = self._leading_to([*flow.launchers, *(loader for loader, _ in sources)])
        needed, behind_launchers = flow.surely_needed(), flow.downstream(flow.launchers)
        at_work = {origin.launcher for user, origin in flow.uses("model") if user in needed}
        rivals = Counter(origin.launcher for source in sources for origin in served[source])
        for source in (each for each in sources if each[0] in needed):
            launcher = served[source][0].launcher if len(served[source]) == 1 else None
            if launcher is None or launcher not in at_work or rivals[launcher] > 1 or kind in flow.links[launcher]:
                continue
            if _scope(launcher) == _scope(source[0]) and source not in would_loop and source[0] not in behind_launchers:
                shared[source] = launcher
        return shared

    def _models_served(self, kind: Kind) -> dict[Link, Few[Origin]]:
        """For a VAE, those whose result it decodes; failing that, those that begin with what it has encoded."""
        flow = self.flow
        decoded = flow.backwards(kind, {each: flow.models_behind(each) for each in flow.decoders if kind == "vae"})
        models = flow.origins["model"]
        first = {
            sampler: models[sampler]
            for sampler in flow.users["model"]
            if not any(origin.launcher for origin in flow.models_behind(sampler))
        }
        fed = [*flow.backwards("conditioning", first).items(), *flow.backwards("latent", first).items()]
        by_node: dict[str, Few[Origin]] = {}
        for (node_id, _), origins in fed:
            by_node[node_id] = few(by_node.get(node_id, ()) + origins)
        served = flow.backwards(kind, {each: by_node.get(each, ()) for each in flow.users[kind]})
        served.update((link, origins) for link, origins in decoded.items() if origins)
        return served

    def _leading_to(self, node_ids: Collection[str]) -> set[Link]:
        """The outputs that would close a loop if their users were fed by a launcher instead."""
        flow = self.flow
        before = {*node_ids, *(source for source, _ in flow.upstream(*node_ids))} - set(flow.launchers)
        return {link for node_id in before for link in flow.links[node_id].values()}

    def _add(self, beside: Link) -> str:
        node_id = self._new_id(_scope(beside[0]))
        self._prompt[node_id] = {"class_type": LAUNCHER, "inputs": dict(self._settings), "_meta": {"title": _TITLE}}
        self.result.added[node_id] = self._settings
        return node_id

    def _apply(self, splices: dict[Link, str], kind: Kind) -> None:
        if not splices:
            return
        slot, launchers = SOCKETS.index(kind), set(self.flow.launchers)
        for node_id, links in self.flow.links.items():
            for name, link in links.items():
                if link in splices and node_id not in launchers:
                    self._prompt[node_id]["inputs"][name] = [splices[link], slot]
        for source, launcher in splices.items():
            self._prompt[launcher]["inputs"][kind] = list(source)
            self.result.splices.append(Splice(source, launcher, slot, kind))
        self.flow = Flow(self._prompt, self._clues)


def _give_titles(flow: Flow, added: Iterable[str]) -> None:
    """Tell several launchers apart, by the words in which their models' files differ or by what else they carry."""
    words = {
        each: re.findall(r"[^\W_]+", " ".join(name.rpartition(".")[0] for name in file_names(flow.prompt[loader])))
        for each in flow.launchers
        for (loader, _), _ in flow.origins["model"][each][:1]
    }
    common = set.intersection(*map(set, words.values())) if words else set()
    for number, each in enumerate(added if len(flow.launchers) > 1 else (), 1):
        if each in words:
            own = [word for word in words[each] if word not in common][:3]
            label = " ".join(own) or ("model" if len(words) == 1 else f"model {number}")
        else:
            label = " and ".join(role for kind, role in _ROLES.items() if kind in flow.links[each])
        flow.prompt[each]["_meta"]["title"] = f"{_TITLE} ({label})"


def _scope(node_id: str) -> str:
    """The subgraph, as the start of its nodes' ids: "12:" for "12:5"."""
    return node_id[: node_id.rfind(":") + 1]
