"""What there is to say about a prompt's launchers, all at once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from .flow import Flow
from .knowledge import LAUNCHER, SOCKETS, UNSPLIT_BEFORE_LAUNCHER, UNSPLIT_NODES, class_of
from .reading import Prompt, links_into, title_of

# The first two are for information. With any of the others, some supported work does not go through a launcher.
Verdict = Literal["launched", "unsplit", "unlaunched", "broken", "unknown"]


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    node: str  # its id
    text: str

    @property
    def is_fault(self) -> bool:
        return self.verdict not in ("launched", "unsplit")


def check(prompt: Prompt) -> list[Finding]:
    flow, findings = Flow(prompt), list(broken_launchers(prompt))

    def named(node_id: str) -> str:
        return f'"{title_of(prompt[node_id])}" (#{node_id})'

    for kind, work in zip(SOCKETS, ("samples", "decodes"), strict=True):
        for user, (output, launcher), _ in flow.uses(kind):
            what = f"{named(user)} {work} with {named(output[0])}"
            if launcher is None:
                findings.append(Finding("unlaunched", user, f"{what} and no launcher."))
            else:
                findings.append(Finding("launched", user, f"{what} through the launcher #{launcher}."))
    for user, (output, _), _ in flow.foreign:
        text = f"{named(user)} runs on one device: {named(output[0])} gives its pack's own type of model"
        findings.append(Finding("unsplit", user, f"{text}, which the launcher cannot take. Use ComfyUI's Wan nodes."))
    samplers = [use.user for use in flow.uses("model")]
    after_launcher = flow.paths(samplers, "model", past_launchers=False)
    reasons_before = UNSPLIT_NODES | UNSPLIT_BEFORE_LAUNCHER
    for link in sorted(flow.paths(samplers, "model", True) | flow.paths(samplers, "conditioning", True)):
        node_id = link[0]
        reasons = UNSPLIT_NODES if link in after_launcher else reasons_before
        if reason := reasons.get(class_of(prompt[node_id])):
            text = f"Sampling behind {named(node_id)} runs on one device, because {reason}."
            findings.append(Finding("unsplit", node_id, text))
    for node_id in unknown_nodes(flow):
        text = f"{named(node_id)} is not installed, so the graph cannot be followed there. Install its pack first."
        findings.append(Finding("unknown", node_id, text))
    return list(dict.fromkeys(findings))


def unknown_nodes(flow: Flow) -> list[str]:
    """Those without a class that are on a model's or a VAE's way, or may be a sampler themselves."""
    prompt = flow.prompt
    users = [use.user for use in (*flow.samplings, *flow.decodes)]
    on_the_way = {source for kind in SOCKETS for source, _ in flow.paths(users, kind, past_launchers=True)}
    takes_a_model = {each for each, links in flow.links.items() if {"model", "guider"} & links.keys()}
    return [each for each in prompt if not class_of(prompt[each]) and (each in on_the_way or each in takes_a_model)]


def broken_launchers(prompt: Prompt) -> Iterator[Finding]:
    """Those with an output in use that nothing feeds."""
    used = {link for node in prompt.values() for link in links_into(node).values()}
    for node_id, node in prompt.items():
        for slot, kind in enumerate(SOCKETS if class_of(node) == LAUNCHER else ()):
            if (node_id, slot) in used and links_into(node).get(kind, [None])[0] not in prompt:
                text = f"The launcher #{node_id} has its {kind} output wired but not its {kind} input."
                yield Finding("broken", node_id, f"{text} Wire the loader to that input.")
