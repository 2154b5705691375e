"""Residents that report on themselves. They run on the workers."""

from splitreel.models.magi2.denoisers import PreviewResident
from splitreel.models.magi2.experts import is_expert_weight


class Preview(PreviewResident):
    def expert_weights(self, job):
        """For each expert tensor, its bytes and the file that it is mapped from, if any."""
        with open("/proc/self/maps") as maps:
            regions = [(line.split()[0].split("-"), line.split()[-1]) for line in maps if ".safetensors" in line]
        return [
            (p.nbytes, next((file for (a, b), file in regions if int(a, 16) <= p.data_ptr() < int(b, 16)), None))
            for name, p in self.model.named_parameters()
            if is_expert_weight(name)
        ]

    def leave_device(self, job, ranks):
        if job.group.rank in ranks:
            self.offload()
