"""Runners that report on themselves. They run on the workers."""

import time

from splitreel.models.magi2.experts import is_expert_weight
from splitreel.models.runner import TransformerRunner


class Reporting(TransformerRunner):
    finished_slowly = False

    def expert_weights(self, ctx):
        """For each expert tensor, its bytes and the file that it is mapped from, if any."""
        with open("/proc/self/maps") as maps:
            regions = [(line.split()[0].split("-"), line.split()[-1]) for line in maps if ".safetensors" in line]
        return [
            (p.nbytes, next((file for (a, b), file in regions if int(a, 16) <= p.data_ptr() < int(b, 16)), None))
            for name, p in self.adapter.model.named_parameters()
            if is_expert_weight(name)
        ]

    def leave_device(self, ctx, ranks):
        if ctx.group.rank in ranks:
            self.offload()

    def predict_slowly(self, ctx, **arguments):
        """Says when it has reached a layer, and lingers there so that a cancel finds it."""
        checkpoint = ctx.check_cancelled

        def linger():
            checkpoint()
            ctx.emit(None)
            time.sleep(0.3)

        ctx.check_cancelled = linger
        self.forward(ctx, arguments)
        self.finished_slowly = True

    def has_finished_slowly(self, ctx):
        return self.finished_slowly
