"""A text encoder on the workers. It takes the room that the other models leave, and streams the rest of itself.

ComfyUI can be imported only once `installation.enter` has run, so nothing here imports it at the top.
"""

from __future__ import annotations

import zlib
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import nn

from ...parallel.hooks import replaced
from ...parallel.memory import gigabytes
from ...parallel.weights.budget import plan_weights
from ...parallel.weights.inventory import ModelWeights, scan
from ...parallel.weights.manager import WeightManager
from ...workers.worker.context import ModelRunner, WorkerContext
from ...workers.worker.profile import device_name
from ..shared import installation
from ..shared.ambient import Ambient, ambient_applied
from ..shared.text_placement import may_divide
from .runner import Describing

if TYPE_CHECKING:
    from ..shared.text_encoders import EncoderOrigin
    from ..shared.weight_patches import SentLoras

# So many texts stream for about what it would cost to load the encoder, and afterwards the transformer again.
_TEXTS_STREAMED = 2
_LEAST_GAIN = 1.1  # for which all cards are taken rather than one


class TextEncoder(Describing, ModelRunner):
    @classmethod
    def import_libraries(cls, ctx: WorkerContext, source: EncoderOrigin) -> None:
        installation.enter(ctx, source["comfyui"])

    def __init__(self, ctx: WorkerContext, origin: EncoderOrigin) -> None:
        from ..shared.text_encoders import load
        from .reference import Reference
        from .text_layers import TextLayers

        self._patcher, self._dtypes = load(origin, ctx.locate), origin["dtypes"]
        self.reference = Reference(self._patcher.model, self._dtypes.get, lacking=self._patcher.lacking)
        self._layers = TextLayers(self._patcher.model)
        self._manage(ctx, list(self._layers.ends.values()))
        self._lora_version: object = None

    @property
    def held_bytes(self) -> int:
        return self._weights.held_bytes

    @property
    def missing_bytes(self) -> int:
        return self._whole_bytes - self.held_bytes

    def offload(self, num_bytes: int | None = None) -> None:
        self._weights.evict(num_bytes)

    def encode(
        self,
        ctx: WorkerContext,
        tokens: Any,
        num_tokens: int,
        num_texts: int,
        options: list[dict[str, Any]],
        home: int,
        uses_bf16: bool,
        settings: Ambient,
        loras: SentLoras,
        lora_version: str,
    ) -> Any:
        """The encoder's `encode_token_weights`, from one rank.

        `num_texts` are still to come in this prompt, with this one. `home` is the rank on ComfyUI's own card, and
        `uses_bf16` ComfyUI's answer for that card, which an older one among the workers would not give.
        """
        import comfy.model_management as mm

        self._use_loras(ctx, loras, lora_version)
        working = self._layers.working_bytes(num_tokens, 2 if uses_bf16 else 4)
        divides = self._divides(ctx, num_tokens)
        ranks, sharded_bytes = self._choose_ranks(ctx, working, home, divides)
        self._weights.shard(sharded_bytes)
        ctx.idle = ctx.group.rank not in ranks
        if ctx.idle:
            return None
        may_stay = ctx.weights in ("auto", "replicate")
        needed = self._weights.budget(0).least + sharded_bytes // ctx.group.size
        if num_texts > _TEXTS_STREAMED and may_stay:
            needed = self._whole_bytes
        ctx.make_room(max(needed - self.held_bytes, 0) + working)
        room = ctx.room(self.held_bytes) - working
        self._weights.place(room, keep_blocks=ctx.weights != "stream")
        encoder = self._patcher.model
        encoder.reset_clip_options()
        for each in [*options, {"execution_device": ctx.device}]:
            encoder.set_clip_options(each)
        with ExitStack() as stack:
            stack.enter_context(ambient_applied(settings, ctx.device))
            if room >= self._whole_bytes and may_stay:
                stack.enter_context(self._weights.serving_on_demand(room))
            stack.enter_context(self._weights.running(ctx.check_cancelled))
            stack.enter_context(replaced(mm, "should_use_bf16", lambda *_, **__: uses_bf16))
            if divides:
                stack.enter_context(self._layers.divided(ctx.group, list(map(ctx.topology.speed, sorted(ranks)))))
            output = encoder.encode_token_weights(tokens)
        return output if ctx.group.rank == ranks[0] else None

    def _divides(self, ctx: WorkerContext, tokens: int) -> bool:
        """This changes the result's last bits, so it follows only the call and the kept speeds."""
        topology, size = ctx.topology, ctx.group.size
        if size == 1 or not may_divide(ctx.device, ctx.weights):
            return False
        flops, speeds = self._layers.flops(tokens), list(map(topology.speed, range(size)))
        count, gathered = self._layers.gathers(tokens)
        seconds = flops / sum(speeds) + count * topology.latency + gathered * (1 - 1 / size) / topology.bandwidth
        return ctx.weights == "shard" or _LEAST_GAIN * seconds < flops / max(speeds)

    def _choose_ranks(self, ctx: WorkerContext, working: int, home: int, divides: bool) -> tuple[list[int], int]:
        """Those that take part, the one that answers first, and the bytes to shard between them.

        It is what pushes out least, and of that what fetches least. Only a card like the one at `home` may answer.
        """
        sizes = self._weights.budget(ctx.room(self.held_bytes))
        kind = zlib.crc32(device_name(ctx.device).encode())
        rooms, kinds = zip(*ctx.group.share_numbers(sizes.free, kind), strict=True)
        budgets = [sizes._replace(free=max(int(room), sizes.least + working)) for room in rooms]

        def price(ranks: list[int]) -> tuple[float, float, int]:
            plan = plan_weights(ctx.weights, budgets, dict.fromkeys(ranks, working), ctx.topology)
            return sum(budgets[rank].free - rooms[rank] for rank in ranks), plan.fetch_seconds, plan.sharded_bytes

        everyone = sorted(range(ctx.group.size), key=lambda rank: rank != home)
        alone = [[rank] for rank in everyone if kinds[rank] == kinds[home] and not divides]
        ranks = min([*alone, everyone], key=price)
        sharded_bytes = price(ranks)[2]
        spare = max(min(rooms[rank] for rank in ranks) - working, 0)
        if sharded_bytes:
            how = "its layers spread over them"
        elif spare >= sizes.whole and ctx.weights != "stream":
            how = "resident"
        else:
            how = f"streamed from host memory (it needs {gigabytes(sizes.whole)}, and {gigabytes(spare)} is free)"
        where = f"worker {ranks[0]}" if len(ranks) == 1 else f"{len(ranks)} workers"
        ctx.note("text encoder", f"{'divided between' if divides else 'on'} {where}, {how}")
        return ranks, sharded_bytes

    def _use_loras(self, ctx: WorkerContext, loras: SentLoras, version: str) -> None:
        from .loras import install_loras

        if version == self._lora_version:
            return
        self._lora_version = None  # should the change fail half-way
        edits = install_loras(loras, self._patcher, ctx, prefix="")
        # An encoder may read a table's weight without calling it, so a changed one must be in place throughout.
        edited = {name.rpartition(".")[0] for name in edits}
        on_demand = [module for name, module in self._layers.ends.items() if name not in edited]
        if on_demand != self._on_demand:
            self._weights.evict()
            self._manage(ctx, on_demand)
        self._weights.set_edits(edits)
        self._lora_version = version

    def _manage(self, ctx: WorkerContext, on_demand: list[nn.Module]) -> None:
        encoder, blocks = self._patcher.model, self._layers.blocks
        model = ModelWeights(encoder, blocks, on_demand, lambda name, _: self._dtypes.get(name))
        self._weights, self._on_demand = WeightManager(ctx.group, model), on_demand
        self._whole_bytes = sum(weight.device_bytes for weight in scan(model))
