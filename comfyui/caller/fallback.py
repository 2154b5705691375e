"""What a launcher does about work that cannot be split: run it in ComfyUI's process and say why, or stop."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from ...workers.caller import ahead
from . import leftovers, run_record
from .culprits import Cause, Suspects, named, pack_of, pack_of_node, running_prompt

FALLBACK_MODES = ("unsplit", "error")

logger = logging.getLogger("splitreel")


@dataclass(frozen=True)
class Fallback:
    mode: str = "error"
    launcher_id: str | None = None

    def stop_if_asked(self, work: str, causes: Sequence[Cause]) -> None:
        if self.mode == "error":
            self.report(work, causes)

    def report(self, work: str, causes: Sequence[Cause], look: leftovers.Look | None = None) -> None:
        """Before `work`, such as "Sampling", runs unsplit. The same notice is given once in a prompt.

        With `look`, a model in which a node leaves its change is loaded afresh as soon as that node is removed.
        """
        explanation = self._explain(work, causes, look)
        if self.mode == "error":
            raise ValueError(f"{work} cannot be split. {explanation} Or set the launcher's fallback to unsplit.")
        notice = f"{work} runs unsplit, on one device. {explanation}"
        if run_record.add_notice(running_prompt().extra_data, str(self.launcher_id), notice):
            logger.warning("Splitreel: %s", notice)
        if _socket_of(work) == "model":
            ahead.call_off()

    def _explain(self, work: str, causes: Sequence[Cause], look: leftovers.Look | None) -> str:
        """A sentence for each node. One that patches every block is named once."""
        socket, run = _socket_of(work), run_record.running()
        suspects, foreign = Suspects(self.launcher_id, socket, run_record.patchers_of), set()
        by_source: dict[tuple[str, str], list[str]] = {}
        for cause in {cause.what: cause for cause in causes}.values():
            culprits, pack, fix = suspects.culprits_of(cause), pack_of(cause), cause.fix
            foreign |= {node["class_type"] for node in culprits if pack_of_node(node)}
            if run and not culprits and cause.is_a_nodes_doing:
                fix = leftovers.fix_for(cause.what, socket, is_fresh=run.cached.isdisjoint(suspects.loaders))
            by_source.setdefault((named(culprits) or (f"the pack {pack}" if pack else ""), fix), []).append(cause.what)
        if look and foreign:
            leftovers.suspect(
                foreign, (each for node in suspects.loaders for each in run_record.patchers_of(node)), look
            )
        sentences = []
        for (source, fix), found in by_source.items():
            more = f" and {len(found) - 1} more" if len(found) > 1 else ""
            origin = f", from {source}" if source else ""
            sentences.append(f"Workers cannot take {found[0]}{more}{origin}. {fix}.")
        return " ".join(sentences)


def notices_of(launcher_id: str) -> list[str]:
    """Of the running prompt."""
    return list(running_prompt().extra_data.get(run_record.NOTICES_KEY, {}).get(launcher_id, ()))


def _socket_of(work: str) -> str:
    """The launcher's input that does this work."""
    return "model" if work == "Sampling" else "clip" if "text" in work.lower() else "vae"
