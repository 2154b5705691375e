"""What a launcher does about work that cannot be split: run it in ComfyUI's process and say why, or stop."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from .culprits import Cause, culprits_of, running_prompt

FALLBACK_MODES = ("unsplit", "error")
_HISTORY_KEY = "splitreel_notices"

logger = logging.getLogger("splitreel")


@dataclass(frozen=True)
class Fallback:
    mode: str = "error"
    launcher_id: str | None = None

    def stop_if_asked(self, work: str, causes: Sequence[Cause]) -> None:
        if self.mode == "error":
            raise ValueError(
                f"{work} cannot be split. {self._explain(causes)} Or set the launcher's fallback to unsplit."
            )

    def report(self, work: str, causes: Sequence[Cause]) -> None:
        """Before `work`, such as "Sampling", runs unsplit. The same notice is given once in a prompt."""
        self.stop_if_asked(work, causes)
        notice = f"{work} runs unsplit, on one device. {self._explain(causes)}"
        # ComfyUI keeps a prompt's extra data in its history.
        by_launcher = running_prompt().extra_data.setdefault(_HISTORY_KEY, {})
        notices = by_launcher.setdefault(str(self.launcher_id), [])
        if notice not in notices:
            notices.append(notice)
            logger.warning("Splitreel: %s", notice)

    def _explain(self, causes: Sequence[Cause]) -> str:
        """A sentence for each node. One that patches every block is named once."""
        by_source: dict[tuple[str, str], list[str]] = {}
        for cause in {cause.what: cause for cause in causes}.values():
            by_source.setdefault((culprits_of(cause, self.launcher_id), cause.fix), []).append(cause.what)
        sentences = []
        for (source, fix), found in by_source.items():
            more = f" and {len(found) - 1} more" if len(found) > 1 else ""
            origin = f", from {source}" if source else ""
            sentences.append(f"Workers cannot take {found[0]}{more}{origin}. {fix}.")
        return " ".join(sentences)


def notices_of(launcher_id: str) -> list[str]:
    """Of the running prompt."""
    return list(running_prompt().extra_data.get(_HISTORY_KEY, {}).get(launcher_id, ()))
