"""The errors that callers see. Bad input is a plain ValueError."""

from __future__ import annotations


class WorkerError(RuntimeError):
    """A job failed on the workers. The message names the rank, the device, the cause and what to try."""

    def __init__(
        self, where: str, cause: str, advice: str = "", *, out_of_memory: bool = False, trace: str = ""
    ) -> None:
        super().__init__(" ".join(filter(None, [f"Splitreel {where}: {cause.rstrip('.')}.", advice])))
        self.where, self.cause, self.advice = where, cause, advice
        self.out_of_memory = out_of_memory
        self.trace = trace

    def copy(self) -> WorkerError:
        return WorkerError(self.where, self.cause, self.advice, out_of_memory=self.out_of_memory, trace=self.trace)


def stopped() -> WorkerError:
    """For a job whose workers were ended on purpose."""
    return WorkerError("workers", "they were stopped", "Run again to start new ones.")
