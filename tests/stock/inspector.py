"""Where weights lie: in a read-only mapping of their file, or in a private copy. Linux only."""

import gc

from splitreel.models.runner import TransformerRunner
from splitreel.parallel.weights.inventory import take_apart
from splitreel.workers.worker.context import ModelRunner


def mapped_share(module):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if " r--s " in line and ".safetensors" in line]
    regions = [range(int(start, 16), int(stop, 16)) for start, stop in spans]
    pieces = [piece for weight in module.parameters() for piece in take_apart(weight)[0]]
    mapped = sum(piece.nbytes for piece in pieces if any(piece.data_ptr() in region for region in regions))
    return mapped / sum(piece.nbytes for piece in pieces)


class Inspector(ModelRunner):
    def mapped_shares(self, ctx):
        """Of the blocks of each model on this worker."""
        runners = [each for each in gc.get_objects() if issubclass(type(each), TransformerRunner)]
        return [mapped_share(runner.adapter.weights.model.transformer_blocks) for runner in runners]
