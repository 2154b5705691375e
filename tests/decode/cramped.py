"""diffusers' decoders on workers with little memory or a slow link."""

import dataclasses

import torch

from splitreel.models.diffusers_ltx.vae import Decoder


class Cramped(Decoder):
    """The allocator of rank 1 fails in the last layer if that is given more than `limit` values.

    The ranks believe their link to have the given `bandwidth`.
    """

    def __init__(self, ctx, source):
        super().__init__(ctx, source)

        def allocate(module, arguments):
            if ctx.group.rank == 1 and arguments[0].numel() > source["limit"]:
                torch.empty(2**60, dtype=torch.uint8, device=ctx.device)

        self.decoder.conv_out.register_forward_pre_hook(allocate)
        self._bandwidth = source["bandwidth"]

    def decode(self, ctx, **arguments):
        ctx.topology = dataclasses.replace(ctx.topology, bandwidth=self._bandwidth)
        super().decode(ctx, **arguments)
