"""The layers that the preview and the refiner share. Attribute names are the checkpoint's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from .activation import activate
from .config import PreviewConfig, RefinerConfig
from .tokens import Modality, Span, Tokens

_NORM_EPS = 1e-6


def parameter(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


class _Weighted(nn.Module):
    """A weight for all tokens or, if `modal`, one per modality, stacked along dim 0."""

    def __init__(self, rows: int, *columns: int, modal: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.modal = modal
        self.weight = parameter(rows * (len(Modality) if modal else 1), *columns, dtype=dtype)

    def block(self, modality: Modality) -> Tensor:
        return self.weight.chunk(len(Modality))[modality] if self.modal else self.weight


class Linear(_Weighted):
    def __init__(self, inputs: int, outputs: int, dtype: torch.dtype, *, modal: bool = False) -> None:
        super().__init__(outputs, inputs, modal=modal, dtype=dtype)

    def forward(self, x: Tensor, modality: Modality) -> Tensor:
        return functional.linear(x, self.block(modality))


class Norm(_Weighted):
    """RMS norm whose gain is 1 + weight. The result is float32."""

    def __init__(self, width: int, *, modal: bool = False) -> None:
        super().__init__(width, modal=modal, dtype=torch.float32)

    def forward(self, x: Tensor, modality: Modality) -> Tensor:
        return (x * self._scale(x)).mul_(self.block(modality) + 1)

    def project(self, x: Tensor, matrix: Tensor, modality: Modality) -> Tensor:
        """`forward(x) @ matrix` for a narrow matrix, without writing the wide normalised `x`."""
        return x.float() @ ((self.block(modality) + 1)[:, None] * matrix) * self._scale(x)

    @staticmethod
    def _scale(x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        return length.square_().div_(x.shape[-1]).add_(_NORM_EPS).rsqrt_()


def feed_forward(x: Tensor, expand: Linear, contract: Linear, modality: Modality) -> Tensor:
    """The outputs of `expand` alternate between gate and value."""
    both = expand(x, modality)
    return contract(activate(both[:, 0::2], both[:, 1::2]), modality)


class DenseMlp(nn.Module):
    def __init__(self, width: int, inner: int, dtype: torch.dtype, *, modal: bool) -> None:
        super().__init__()
        self.dtype = dtype
        self.pre_norm = Norm(width, modal=modal)
        self.up_gate_proj = Linear(width, 2 * inner, dtype, modal=modal)
        self.down_proj = Linear(inner, width, dtype, modal=modal)

    def forward(self, x: Tensor, modality: Modality) -> Tensor:
        return feed_forward(self.pre_norm(x, modality).to(self.dtype), self.up_gate_proj, self.down_proj, modality)


@dataclass(frozen=True)
class Rope:
    """Of one rank's tokens: [n, 1, 3 x bands]."""

    cos: Tensor
    sin: Tensor


class Attention(nn.Module):
    """The token-wise parts of gated self-attention. The caller supplies the part that joins tokens."""

    def __init__(self, config: PreviewConfig | RefinerConfig, dtype: torch.dtype, *, modal: bool) -> None:
        super().__init__()
        self.dtype, self.head_dim = dtype, config.head_dim
        self.heads = [config.num_heads, config.num_kv_heads, config.num_kv_heads]
        self.pre_norm = Norm(config.width, modal=modal)
        self.linear_qkv = Linear(config.width, sum(self.heads) * config.head_dim, dtype, modal=modal)
        self.linear_g = Linear(config.width, config.num_heads, dtype, modal=modal)
        self.linear_proj = Linear(config.width, config.width, dtype, modal=modal)
        self.q_norm = Norm(config.head_dim, modal=modal)
        self.k_norm = Norm(config.head_dim, modal=modal)

    def forward(self, x: Tensor, tokens: Tokens, rope: Rope, attend: Callable[..., Tensor]) -> Tensor:
        """`x` is [n, C]. `attend(q, k, v)` takes and returns [1, n, heads, dim]."""

        def project(rows: slice, span: Span) -> list[Tensor]:
            normed = self.pre_norm(x[rows], span.modality).to(self.dtype)
            q, k, v = self.linear_qkv(normed, span.modality).unflatten(1, (-1, self.head_dim)).split(self.heads, 1)
            q, k = (
                rotate(norm(heads, span.modality), rope.cos[rows], rope.sin[rows]).to(self.dtype)
                for norm, heads in ((self.q_norm, q), (self.k_norm, k))
            )
            return [q, k, v, self.linear_g(normed, span.modality).sigmoid()]

        def finish(rows: slice, span: Span) -> list[Tensor]:
            return [self.linear_proj((attended[rows] * gate[rows, :, None]).flatten(1), span.modality)]

        q, k, v, gate = tokens.map(project)
        attended = attend(q[None], k[None], v[None])[0]
        del q, k, v
        return tokens.map(finish)[0]


class InputAdapter(nn.Module):
    """Embeds each modality to `width` channels, in float32, and turns positions into angles."""

    def __init__(self, config: PreviewConfig | RefinerConfig, width: int) -> None:
        super().__init__()
        self.video_embedder = nn.Linear(config.video_channels, width)
        self.audio_embedder = nn.Linear(config.audio_channels, width)
        self.text_embedder = nn.Linear(config.text_channels, width)
        self.rope = nn.ParameterDict({"bands": parameter(config.head_dim // 8)})

    def forward(self, span: Span, device: torch.device) -> Tensor:
        embedder = (self.video_embedder, self.audio_embedder, self.text_embedder)[span.modality]
        return embedder(span.features.to(device).float())

    def angles(self, tokens: Tokens) -> Rope:
        positions = torch.cat([span.positions for _, span in tokens.pieces]).to(tokens.device)
        angles = (positions[:, :, None] * self.rope["bands"]).flatten(1)[:, None]
        return Rope(angles.cos(), angles.sin())


class OutputAdapter(nn.Module):
    def __init__(self, config: PreviewConfig | RefinerConfig, width: int) -> None:
        super().__init__()
        self.final_norm_video, self.final_norm_audio = Norm(width), Norm(width)
        self.final_linear_video = Linear(width, config.video_channels, torch.float32)
        self.final_linear_audio = Linear(width, config.audio_channels, torch.float32)

    def forward(self, x: Tensor, tokens: Tokens) -> list[Tensor]:
        """The velocities [n, channels] of the generated video tokens, and those of the audio tokens."""
        heads = {
            Modality.VIDEO: (self.final_norm_video, self.final_linear_video),
            Modality.AUDIO: (self.final_norm_audio, self.final_linear_audio),
        }
        velocities = []
        for modality, (norm, linear) in heads.items():
            wanted = [rows for rows, span in tokens.pieces if span.generated and span.modality == modality]
            parts = [norm.project(x[rows], linear.weight.T, modality) for rows in wanted or [slice(0, 0)]]
            velocities.append(torch.cat(parts))
        return velocities


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
    """Rotate the first 2n channels of `x` by n angles, and pass the rest through.

    `cos` and `sin` broadcast against [..., n]. Channel j pairs with j + n, or 2j with 2j + 1 when interleaved.
    """
    count = cos.shape[-1]
    if interleaved:
        first, second = x[..., 0 : 2 * count : 2], x[..., 1 : 2 * count : 2]
    else:
        first, second = x[..., :count], x[..., count : 2 * count]
    turned = [first * cos - second * sin, second * cos + first * sin]
    if interleaved:
        turned = [torch.stack(turned, -1).flatten(-2)]
    return torch.cat([*(part.to(x.dtype) for part in turned), x[..., 2 * count :]], -1)
