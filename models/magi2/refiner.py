"""The refiner: a dense transformer with windowed attention and no timestep input."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ...parallel.attention.patterns import Pattern, full
from .config import RefinerConfig
from .layers import Attention, DenseMlp, InputAdapter, OutputAdapter, Rope
from .tokens import Tokens


class RefinerLayer(nn.Module):
    def __init__(self, config: RefinerConfig, index: int, dtype: torch.dtype) -> None:
        super().__init__()
        modal = index in config.modal_layers
        self.windowed = index in config.window_layers and index not in config.window.full_layers
        self.attention = Attention(config, dtype, modal=modal)
        self.mlp = DenseMlp(config.width, config.mlp_width, dtype, modal=modal)

    def forward(self, x: Tensor, tokens: Tokens, rope: Rope, attend: Callable[..., Tensor], window: Pattern) -> None:
        """Update the float32 residual `x` [n, C] in place."""
        x += self.attention(x, tokens, rope, partial(attend, pattern=window if self.windowed else full))
        for rows, span in tokens.pieces:
            x[rows] += self.mlp(x[rows], span.modality)


class Refiner(nn.Module):
    """Matrix products are in `dtype`."""

    def __init__(self, config: RefinerConfig, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        self.config, self.dtype = config, dtype
        self.pre_adapter = InputAdapter(config, config.width)
        self.layers = [RefinerLayer(config, index, dtype) for index in range(config.num_layers)]
        self.block = nn.ModuleDict({"layers": nn.ModuleList(self.layers)})
        self.post_adapter = OutputAdapter(config, config.width)

    def forward(self, tokens: Tokens, attend: Callable[..., Tensor], window: Pattern) -> list[Tensor]:
        """The video and the audio velocities of this rank's tokens."""
        x = tokens.map(lambda _, span: [self.pre_adapter(span, tokens.device)])[0]
        rope = self.pre_adapter.angles(tokens)
        for layer in self.layers:
            layer(x, tokens, rope, attend, window)
        return self.post_adapter(x, tokens)
