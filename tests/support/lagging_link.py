"""NCCL's habits, for counting on the meta device."""


class LaggingLink:
    """NCCL behind a GPU that never catches up: its marks cannot be waited for.

    It holds the messages of its last two waits. `DeviceLink` should hold none, but no GPU has shown that yet, so
    estimates of memory leave that much room.
    """

    name = "nccl"

    def __init__(self):
        self._held = []

    def start(self, sends, recvs):
        del self._held[:-2]
        tensors = [*sends, *recvs]

        def wait():
            self._held.append(list(tensors))
            tensors.clear()

        return wait

    def finish(self):
        self._held.clear()

    def mark(self):
        return _Mark()


class _Mark:
    def query(self):
        return False
