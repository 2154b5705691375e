"""The preview transformer: a mixture of experts that denoises video and audio together."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from .config import PreviewConfig
from .experts import ExpertExchange, Experts
from .layers import Attention, DenseMlp, InputAdapter, Linear, Norm, OutputAdapter, Rope, feed_forward, parameter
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


class ExpertMlp(nn.Module):
    """Routed experts, plus one expert for all tokens and one for each modality."""

    def __init__(self, config: PreviewConfig, share: range, dtype: torch.dtype) -> None:
        super().__init__()
        width = config.width
        self.pre_norm = Norm(width, modal=True)
        self.split_linear, self.merge_linear = Linear(width, width, dtype), Linear(width, width, dtype)
        self.moe_mlp = Experts(config, share, dtype)
        self.shared_expert_fc1 = Linear(width, 2 * config.shared_width, dtype)
        self.shared_expert_fc2 = Linear(config.shared_width, width, dtype)
        self.modality_specific_shared_expert_fc1 = Linear(width, 2 * config.modal_width, dtype, modal=True)
        self.modality_specific_shared_expert_fc2 = Linear(config.modal_width, width, dtype, modal=True)

    def forward(self, x: Tensor, tokens: Tokens, exchange: ExpertExchange) -> Tensor:
        def route(rows: slice, span: Span) -> list[Tensor]:
            normed = self.pre_norm(x[rows], span.modality).to(x.dtype)
            vectors = self.split_linear(normed, span.modality).unflatten(1, (self.moe_mlp.config.num_expert_heads, -1))
            return [normed, vectors, self.moe_mlp.route(vectors)]

        def unrouted(rows: slice, span: Span) -> list[Tensor]:
            modal = self.modality_specific_shared_expert_fc1, self.modality_specific_shared_expert_fc2
            shared = feed_forward(normed[rows], self.shared_expert_fc1, self.shared_expert_fc2, span.modality)
            return [shared.add_(feed_forward(normed[rows], *modal, span.modality))]

        normed, vectors, routes = tokens.map(route)
        finish = exchange.start(self.moe_mlp, vectors, routes)
        result = tokens.map(unrouted)[0]  # while the first head travels
        routed = finish().flatten(1)
        for rows, span in tokens.pieces:
            result[rows] += self.merge_linear(routed[rows], span.modality)
        return result


class PreviewLayer(StreamMixer):
    def __init__(self, config: PreviewConfig, index: int, share: range, dtype: torch.dtype) -> None:
        modal = index in config.modal_layers
        super().__init__(config.num_streams, config.width, modal=modal)
        self.soft_cap = config.soft_cap if config.soft_cap > 0 else None
        self.attention = Attention(config, dtype, modal=modal)
        self.attention.sinks = parameter(config.num_sinks, config.num_heads)
        self.mlp: ExpertMlp | DenseMlp = (
            ExpertMlp(config, share, dtype)
            if index in config.expert_layers
            else DenseMlp(config.width, config.mlp_width, dtype, modal=modal)
        )

    def forward(
        self, streams: Tensor, tokens: Tokens, rope: Rope, attend: Callable[..., Tensor], exchange: ExpertExchange
    ) -> None:
        """Update `streams` [n, streams, C] in place."""

        def mlp(x: Tensor) -> Tensor:
            if isinstance(self.mlp, ExpertMlp):
                return self.mlp(x, tokens, exchange)
            return tokens.map(lambda rows, span: [self.mlp(x[rows], span.modality)])[0]

        attend = partial(attend, sinks=self.attention.sinks, softcap=self.soft_cap)
        self.run_branch("attn", lambda x: self.attention(x, tokens, rope, attend), streams, tokens)
        self.run_branch("mlp", mlp, streams, tokens)


class Preview(nn.Module):
    """With the experts in `share`, or all of them. Matrix products and the streams are in `dtype`."""

    def __init__(self, config: PreviewConfig, dtype: torch.dtype = torch.bfloat16, share: range | None = None) -> None:
        super().__init__()
        self.config, self.dtype = config, dtype
        share = range(config.num_experts) if share is None else share
        self.pre_adapter = InputAdapter(config, config.num_streams * config.width)
        self.layers = [PreviewLayer(config, index, share, dtype) for index in range(config.num_layers)]
        self.block = nn.ModuleDict({"layers": nn.ModuleList(self.layers)})
        self.post_adapter = OutputAdapter(config, config.num_streams * config.width)

    def forward(
        self,
        tokens: Tokens,
        timestep: int,
        attend: Callable[..., Tensor],
        exchange: ExpertExchange,
    ) -> list[Tensor]:
        """The video and the audio velocities of this rank's tokens."""
        half = self.config.time_channels // 2
        frequencies = 10000 ** (-torch.arange(half, dtype=torch.float32, device=tokens.device) / half)

        def embed(rows: slice, span: Span) -> list[Tensor]:
            x = self.pre_adapter(span, tokens.device)
            angles = frequencies * (timestep if span.generated else 0)
            x[:, : 2 * half] = torch.cat([angles.cos(), angles.sin()])
            return [x.to(self.dtype)]

        streams = tokens.map(embed)[0].unflatten(1, (self.config.num_streams, self.config.width))
        rope = self.pre_adapter.angles(tokens)
        for layer in self.layers:
            layer(streams, tokens, rope, attend, exchange)
        return self.post_adapter(streams.flatten(1), tokens)
