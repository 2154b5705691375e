"""The preview's residual path: several streams that each branch reads from, writes to and mixes (mHC)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .layers import Norm, parameter
from .tokens import Span, Tokens

_SINKHORN_ROUNDS = 20


class StreamMixer(nn.Module):
    """Base of a preview layer, since the checkpoint keeps the mixing weights on the layer itself."""

    def __init__(self, num_streams: int, width: int, *, modal: bool) -> None:
        super().__init__()
        self.mhc_norm = Norm(num_streams * width, modal=modal)
        shapes = {"pre": (num_streams,), "post": (num_streams,), "res": (num_streams, num_streams)}
        for branch in ("attn", "mlp"):
            setattr(self, f"mhc_phi_fused_{branch}", parameter(num_streams * width, num_streams * (num_streams + 2)))
            for part, shape in shapes.items():
                setattr(self, f"mhc_alpha_{part}_{branch}", parameter(1))
                setattr(self, f"mhc_bias_{part}_{branch}", parameter(*shape))

    def run_branch(self, name: str, branch: Callable[[Tensor], Tensor], streams: Tensor, tokens: Tokens) -> None:
        """Pass `streams` [n, streams, C] through `branch`, in place."""
        read, write, mix = self._coefficients(name, streams, tokens)
        result = branch(torch.bmm(read[:, None], streams)[:, 0])
        for rows, _ in tokens.pieces:
            mixed = torch.bmm(mix[rows], streams[rows])
            torch.addcmul(mixed, write[rows, :, None], result[rows, None], out=streams[rows])

    def _coefficients(self, name: str, streams: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor, Tensor]:
        count, num_streams, width = streams.shape
        phi = getattr(self, f"mhc_phi_fused_{name}")

        def project(rows: slice, span: Span) -> list[Tensor]:
            return [self.mhc_norm.project(streams[rows].flatten(1), phi, span.modality)]

        # Tokens go last, so that the many small reductions below run along contiguous memory.
        logits = (tokens.map(project)[0] * (num_streams * width) ** -0.5).T.contiguous()
        parts = zip(("pre", "post", "res"), logits.split([num_streams, num_streams, num_streams**2]), strict=True)
        pre, post, res = (
            getattr(self, f"mhc_alpha_{part}_{name}") * value + getattr(self, f"mhc_bias_{part}_{name}").view(-1, 1)
            for part, value in parts
        )
        mix = (res - res.amax(0)).exp().view(num_streams, num_streams, count)
        for _ in range(_SINKHORN_ROUNDS):
            mix /= mix.sum(0, keepdim=True).add_(1e-12)
            mix /= mix.sum(1, keepdim=True).add_(1e-12)
        read, write, mix = (
            value.movedim(-1, 0).to(streams.dtype).contiguous() for value in (pre.sigmoid(), 2 * post.sigmoid(), mix)
        )
        return read, write, mix
