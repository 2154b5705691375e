"""The decoder or the encoder of any VAE that has a plan, on a worker.

ComfyUI can be imported only once `installation.enter` has run, so nothing here imports it at the top.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from torch import nn

from ...models.decode.runner import DecoderRunner, DecodeShard, RankPlan
from ...parallel.decode.layers import Layers
from ...workers.worker.context import WorkerContext
from ..shared import installation
from ..shared.ambient import ambient_applied
from ..vae_plan import Coder, plan_of
from .runner import Describing

if TYPE_CHECKING:
    from ..shared.loaders import Origin


class Decoder(Describing, DecoderRunner):
    part: Literal["decoder", "encoder"] = "decoder"

    @classmethod
    def import_libraries(cls, ctx: WorkerContext, source: Origin) -> None:
        installation.enter(ctx, source["comfyui"])

    def __init__(self, ctx: WorkerContext, origin: Origin) -> None:
        from ..shared.loaders import load, mapping_vae
        from .reference import Reference

        with mapping_vae(origin["dtype"]):
            self.model: nn.Module = load(ctx, origin).model
        self.reference = Reference(self.model, lambda _: origin["dtype"])
        self._coder: Coder = getattr(plan_of(self.model), self.part)
        self.hold(ctx, nn.ModuleList(map(self.model.get_submodule, self._coder.modules)), origin["dtype"])

    def decode(self, ctx: WorkerContext, plan: RankPlan, **arguments: Any) -> None:
        with ambient_applied(arguments.pop("settings"), ctx.device):
            super().decode(ctx, plan, **arguments)

    def prepare(self, ctx: WorkerContext, plan: RankPlan, arguments: dict[str, object]) -> tuple[Layers, DecodeShard]:
        return self._coder.layers, self._coder.run


class Encoder(Decoder):
    part = "encoder"
