"""Adding launchers to a prompt, and mending those that it has."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field

from .findings import unknown_nodes
from .flow import Flow, Use
from .knowledge import LAUNCHER, SOCKETS, Kind
from .reading import Link, Prompt

_DEFAULTS = {"devices": "auto", "weights": "auto", "layout": "auto", "kernel": "auto", "fallback": "unsplit"}


@dataclass(frozen=True)
class Splice:
    """All that `source` feeds, launchers apart, is fed by `launcher` instead, whose socket `slot` takes `source`."""

    source: Link
    launcher: str
    slot: int


@dataclass
class Rewiring:
    added: dict[str, dict[str, str]] = field(default_factory=dict)  # the new launchers' settings, by id
    splices: list[Splice] = field(default_factory=list)
    in_use: list[str] = field(default_factory=list)  # the launchers that work then goes through


def rewire(prompt: Prompt, devices: str | None = None, fixed: Collection[str] = ()) -> Rewiring:
    """Change `prompt` so that all supported sampling and decoding goes through a launcher, and say how.

    New launchers get `devices`, or else the settings of one that is there. `fixed` launchers take on no more work.
    """
    rewirer = _Rewirer(prompt, devices, fixed)
    if not unknown_nodes(rewirer.flow):  # behind those there may be a launcher already, or another model
        for kind in SOCKETS:
            rewirer.use_present_launchers(kind)
            rewirer.launch_the_rest(kind)
    flow, result = rewirer.flow, rewirer.result
    on_paths = {
        source for kind in SOCKETS for source, _ in flow.paths((use.user for use in flow.uses(kind)), kind, True)
    }
    result.in_use = [each for each in flow.launchers if each in on_paths]
    return result


class _Rewirer:
    def __init__(self, prompt: Prompt, devices: str | None, fixed: Collection[str]) -> None:
        self._prompt, self._fixed, self.flow, self.result = prompt, fixed, Flow(prompt), Rewiring()
        present = prompt[self.flow.launchers[0]]["inputs"] if self.flow.launchers and not devices else {}
        self._settings = _DEFAULTS | {name: present[name] for name in _DEFAULTS if isinstance(present.get(name), str)}
        self._settings |= {"devices": devices} if devices else {}
        numbers = [int(part) for node_id in prompt if (part := node_id.rpartition(":")[2][:15]).isdecimal()]
        self._numbers = itertools.count(max(numbers, default=0) + 1)
        self._applied = 0

    def use_present_launchers(self, kind: Kind) -> None:
        """A launcher that has the very model or VAE that other work takes directly."""
        flow = self.flow
        direct = flow.paths((use.user for use in self._unlaunched(kind)), kind, past_launchers=False)
        for launcher in flow.launchers:
            source = flow.links[launcher].get(kind)
            if source in direct and launcher not in self._fixed and not self._needs_what(source, launcher, kind):
                direct.remove(source)
                self.result.splices.append(Splice(source, launcher, SOCKETS.index(kind)))
        self._apply()

    def launch_the_rest(self, kind: Kind) -> None:
        """Right behind each loader, so that every node gets the launched model as it got the loader's."""
        flow, by_source = self.flow, dict[Link, list[Use]]()
        for use in self._unlaunched(kind):
            by_source.setdefault(use.origin.output, []).append(use)
        wired = {source for links in flow.links.values() for source, _ in links.values()}
        spare = [each for each in flow.launchers if each not in wired and not flow.links[each].keys() & set(SOCKETS)]
        taken = {each for each in flow.launchers if kind in flow.links[each]}
        for source, uses in by_source.items():
            launcher = self._models_launcher(source, uses) if kind == "vae" else None
            if launcher is None or launcher in taken:
                launcher = next(
                    (each for each in spare if _scope(each) == _scope(source[0]) and each not in taken), None
                )
            launcher = launcher or self._add(source)
            taken.add(launcher)
            self.result.splices.append(Splice(source, launcher, SOCKETS.index(kind)))
        self._apply()

    def _models_launcher(self, vae: Link, decodes: list[Use]) -> str | None:
        """A VAE shares the launcher of the one model that it serves. Otherwise, it would make ComfyUI load that model
        for the sake of another, and muting that model's branch would break the other."""
        origins = {use.origin for decode in decodes for use in self.flow.samplings_behind(decode.user)}
        launchers = {origin.launcher for origin in origins}
        if len(launchers) != 1 or (launcher := launchers.pop()) is None or _scope(launcher) != _scope(vae[0]):
            return None
        would_loop = vae in self.flow.upstream(launcher) or any(
            each == launcher for each, _ in self.flow.upstream(vae[0])
        )
        return None if would_loop else launcher

    def _needs_what(self, source: Link, launcher: str, kind: Kind) -> bool:
        """Whether another input of the launcher depends on `source`, so that a splice would close a loop."""
        others = (link for name, link in self.flow.links[launcher].items() if name != kind)
        return any(source in self.flow.upstream(other) for other, _ in others)

    def _unlaunched(self, kind: Kind) -> list[Use]:
        return [use for use in self.flow.uses(kind) if use.origin.launcher is None]

    def _add(self, beside: Link) -> str:
        node_id = f"{_scope(beside[0])}{next(self._numbers)}"
        self._prompt[node_id] = {
            "class_type": LAUNCHER,
            "inputs": dict(self._settings),
            "_meta": {"title": "Splitreel Launcher"},
        }
        self.result.added[node_id] = self._settings
        return node_id

    def _apply(self) -> None:
        new = {splice.source: splice for splice in self.result.splices[self._applied :]}
        if not new:
            return
        self._applied, launchers = len(self.result.splices), set(self.flow.launchers)
        for node_id, links in self.flow.links.items():
            for name, link in links.items():
                if link in new and node_id not in launchers:
                    self._prompt[node_id]["inputs"][name] = [new[link].launcher, new[link].slot]
        for splice in new.values():
            self._prompt[splice.launcher]["inputs"][SOCKETS[splice.slot]] = list(splice.source)
        self.flow = Flow(self._prompt)


def _scope(node_id: str) -> str:
    """The subgraph, as the start of its nodes' ids: "12:" for "12:5"."""
    return node_id[: node_id.rfind(":") + 1]
