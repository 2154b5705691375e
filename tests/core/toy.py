"""A whole model in one file: a toy transformer and its adapter. It needs only torch."""

import time

import torch
from torch import nn

from splitreel.models.adapter import ModelAdapter
from splitreel.parallel.attention.split import SplitAttention
from splitreel.parallel.estimate import Workload
from splitreel.parallel.group import take
from splitreel.parallel.weights.inventory import ModelWeights

ADAPTER = "tests.core.toy:ToyAdapter"
WIDTH, HEADS, BLOCKS = 128, 4, 12


def plain_attention(q, k, v):
    return nn.functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v))).transpose(1, 2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out, self.feed = (nn.Linear(WIDTH, WIDTH) for _ in range(5))

    def forward(self, x, attend):
        q, k, v = (layer(x).unflatten(2, (HEADS, -1)) for layer in (self.q, self.k, self.v))
        x = x + self.out(attend(q, k, v).flatten(2))
        return x + self.feed(x).tanh()


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
            self.head = nn.Linear(WIDTH, 8)
        self.requires_grad_(False)

    def forward(self, x, attend=plain_attention):
        for block in self.blocks:
            x = block(x, attend)
        return self.head(x)


class ToyAdapter(ModelAdapter):
    """Inputs are `x` [batch, tokens, WIDTH] and, to leave time for a cancel, a `pause` in each attention.

    With `costs`, each rank takes so many seconds for each of its tokens, as a device of that speed would.
    """

    def __init__(self, ctx, source):
        self.model = Toy()
        self.weights = ModelWeights(self.model, list(self.model.blocks))

    def workload(self, ctx, inputs):
        batch, tokens, _ = inputs["x"].shape
        return Workload(batch, tokens, HEADS, WIDTH // HEADS, BLOCKS, 10 * WIDTH**2, 4)

    def activation_bytes(self, inputs, layout):
        return 8 * inputs["x"].nbytes // layout.workers

    def run_shard(self, ctx, inputs, mesh):
        x = inputs["x"].to(ctx.device)
        attention, samples = SplitAttention(mesh, x.shape[1], ctx.kernels), mesh.samples(len(x))

        if "costs" in inputs:
            time.sleep(inputs["costs"][ctx.group.rank] * len(samples) * len(attention.own))

        def attend(q, k, v):
            if "pause" in inputs:
                ctx.emit(None)
                time.sleep(inputs["pause"])
            return attention(q, k, v)

        return samples, attention.own, self.model(take(take(x, 0, samples), 1, attention.own), attend)

    @staticmethod
    def merge(shards, inputs):
        output = torch.empty(*inputs["x"].shape[:2], 8)
        for samples, tokens, shard in shards:
            take(take(output, 0, samples), 1, tokens).copy_(shard)
        return output
