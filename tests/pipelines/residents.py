from splitreel.parallel import memory
from splitreel.parallel.workers.resident import Resident


class Scarcity(Resident):
    """Makes its worker believe that so many bytes of its device are free."""

    real = staticmethod(memory.free_bytes)

    def pretend(self, job, free):
        memory.free_bytes = self.real if free is None else lambda device: free
