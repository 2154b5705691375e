"""Stock decoders on workers that are short of memory or out of step. These run in ComfyUI's environment."""

import time

import torch

from ...comfyui.worker.decoder import Decoder, Encoder
from .peaks import peak_of_tensors


class Strained(Decoder):
    """`source` may also give a `limit` for rank 1, a `slow_rank`, `chunk_bytes`, a rank `afar`, and `measure`."""

    def __init__(self, ctx, source):
        super().__init__(ctx, source)
        self._source, self._short = source, ()

        def strain(module, arguments):
            time.sleep(0.05 * (ctx.group.rank == source.get("slow_rank")))
            if ctx.group.rank in self._short or (
                ctx.group.rank == 1 and arguments[0].numel() > source.get("limit", 2**60)
            ):
                torch.empty(2**60, dtype=torch.uint8)

        getattr(self.model, self.part).conv_out.register_forward_pre_hook(strain)

    def run_short(self, ctx, ranks):
        """From now on these ranks run out of memory, at any size."""
        self._short = ranks

    def decode(self, ctx, plan, **arguments):
        if ctx.group.rank == self._source.get("afar"):
            ctx.roots = []
        for shard in plan["shards"] if self._source.get("chunk_bytes") else ():
            shard["options"]["chunk_bytes"] = self._source["chunk_bytes"]
        if not self._source.get("measure"):
            return super().decode(ctx, plan, **arguments)
        with peak_of_tensors() as peak:
            super().decode(ctx, plan, **arguments)
        return peak[0]


class StrainedEncoder(Strained, Encoder):
    pass
