"""What there is to say about a prompt's launchers, all at once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

from .clues import Clues
from .flow import Flow
from .knowledge import LAUNCHER, SOCKETS, Kind, class_of, unsplit_nodes
from .reading import Prompt, links_into, title_of

# The first three are for information. With any of the others, some sampling or decoding misses its launcher.
Verdict = Literal["launched", "unsplit", "optional", "unlaunched", "broken", "unknown"]


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    node: str  # its id
    text: str

    @property
    def is_fault(self) -> bool:
        return self.verdict not in ("launched", "unsplit", "optional")


def check(prompt: Prompt, clues: Clues | None = None) -> list[Finding]:
    flow = Flow(prompt, clues)
    findings = [Finding("broken", node_id, text) for node_id, _, text in broken_launchers(prompt)]

    @cache
    def named(node_id: str) -> str:
        return f'"{title_of(prompt[node_id])}" (#{node_id[:40]})'

    decoders = set(flow.decoders)
    for kind in SOCKETS:
        for user, (output, launcher) in flow.uses(kind):
            work = "samples" if kind == "model" else "decodes" if kind == "vae" and user in decoders else "encodes"
            what = f"{named(user)} {work} with {named(output[0])}"
            if launcher is None:
                verdict: Verdict = "optional" if work == "encodes" else "unlaunched"
                findings.append(Finding(verdict, user, f"{what} and no launcher."))
            else:
                findings.append(Finding("launched", user, f"{what} through the launcher #{launcher[:40]}."))
    for loader, _ in sorted(flow.foreign):
        text = f"{named(loader)} gives its pack's own type of model, which the launcher cannot take."
        findings.append(Finding("unsplit", loader, f"{text} Use ComfyUI's own loaders and samplers."))
    samplers = flow.users["model"]
    after_launcher = flow.paths(samplers, "model", past_launchers=False)
    reasons_after, reasons_before = unsplit_nodes(before_launcher=False), unsplit_nodes(before_launcher=True)
    for link in sorted(flow.paths(samplers, "model") | flow.paths(samplers, "conditioning")):
        node_id = link[0]
        reasons = reasons_after if link in after_launcher else reasons_before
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
    on_the_way = {source for source, _ in flow.paths(flow.samplers, "model") | flow.paths(flow.decoders, "vae")}
    takes_a_model = {each for each, links in flow.links.items() if "model" in links or "guider" in links}
    return [each for each in prompt if not class_of(prompt[each]) and (each in on_the_way or each in takes_a_model)]


def broken_launchers(prompt: Prompt) -> Iterator[tuple[str, Kind, str]]:
    """Those with an output in use that nothing feeds: the id, the socket, and what to say."""
    used = {link for node in prompt.values() for link in links_into(node).values()}
    for node_id, node in prompt.items():
        for slot, kind in enumerate(SOCKETS if class_of(node) == LAUNCHER else ()):
            if (node_id, slot) in used and links_into(node).get(kind, [None])[0] not in prompt:
                text = f"The launcher #{node_id} has its {kind} output wired but not its {kind} input."
                yield node_id, kind, f"{text} Wire the loader to that input."
