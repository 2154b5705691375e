"""A link that holds memory as NCCL does, for counting on the meta device."""

from dataclasses import dataclass


class LaggingLink:
    """NCCL behind a GPU that moves on only when the host waits for it. Until then, a transfer's memory stays taken."""

    name = "nccl"

    def __init__(self):
        self._held, self._marks, self.passed = [], 0, 0

    def start(self, sends, recvs):
        tensors = [tensor for _, tensor in (*sends, *recvs)]

        def wait():
            self._held.append((self._marks, list(tensors)))
            tensors.clear()

        return wait

    def mark(self):
        self._marks += 1
        return _Mark(self, self._marks)

    def run_to(self, mark):
        self.passed = max(self.passed, mark)
        self._held = [entry for entry in self._held if entry[0] >= self.passed]

    def finish(self):
        self.run_to(self._marks)


@dataclass
class _Mark:
    link: LaggingLink
    number: int

    def query(self):
        return self.link.passed >= self.number

    def synchronize(self):
        self.link.run_to(self.number)

    def elapsed_time(self, end):
        return 0.0
