"""What a launcher does about work that cannot be split: run it in ComfyUI's process and say why, or stop."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from ...workers.caller import ahead
from . import run_record
from .culprits import Cause, Suspects, pack_of, running_prompt

FALLBACK_MODES = ("unsplit", "error")

logger = logging.getLogger("splitreel")


@dataclass(frozen=True)
class Fallback:
    mode: str = "error"
    launcher_id: str | None = None

    def stop_if_asked(self, work: str, causes: Sequence[Cause]) -> None:
        if self.mode == "error":
            raise ValueError(
                f"{work} cannot be split. {self._explain(work, causes)} Or set the launcher's fallback to unsplit."
            )

    def report(self, work: str, causes: Sequence[Cause]) -> None:
        """Before `work`, such as "Sampling", runs unsplit. The same notice is given once in a prompt."""
        self.stop_if_asked(work, causes)
        notice = f"{work} runs unsplit, on one device. {self._explain(work, causes)}"
        if run_record.add_notice(running_prompt().extra_data, str(self.launcher_id), notice):
            logger.warning("Splitreel: %s", notice)
        if _socket_of(work) == "model":
            ahead.call_off()

    def _explain(self, work: str, causes: Sequence[Cause]) -> str:
        """A sentence for each node. One that patches every block is named once."""
        suspects = Suspects(self.launcher_id, _socket_of(work), run_record.patchers_of)
        by_source: dict[tuple[str, str], list[str]] = {}
        for cause in {cause.what: cause for cause in causes}.values():
            pack = pack_of(cause)
            source = suspects.culprits_of(cause) or (f"the pack {pack}" if pack else "")
            by_source.setdefault((source, cause.fix), []).append(cause.what)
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
