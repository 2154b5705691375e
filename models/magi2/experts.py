"""Routed experts, and expert parallelism: each head's vectors go to the ranks that hold its experts, and come back.

Every token goes to every holder of a head, whichever experts it chose, so the sizes of the messages are known
beforehand and the host never waits to learn them. A token's own rank routes it, so two ranks that share a head
cannot disagree on a near tie.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...parallel.group import Group, Pending, split_evenly
from .activation import activate
from .config import PreviewConfig
from .layers import parameter
from .tokens import piece_length

_EXPERT_WEIGHTS = ("W_gate", "W_up", "W_down")


def is_expert_weight(name: str) -> bool:
    """Whether each rank holds only its own rows of this parameter."""
    return name.endswith(_EXPERT_WEIGHTS)


def share_experts(config: PreviewConfig, num_ranks: int) -> list[range]:
    """Each rank's rows of the expert tensors (head x experts per head + expert). A cut may fall inside a head."""
    return split_evenly(config.num_experts, num_ranks)


def heads_of(config: PreviewConfig, share: range) -> range:
    """The expert heads of which `share` holds any expert."""
    if not share:
        return range(0)
    return range(share[0] // config.experts_per_head, share[-1] // config.experts_per_head + 1)


@functools.cache
def require_grouped_products(device: torch.device, dtype: torch.dtype) -> None:
    """Fail before a long load if this PyTorch has no grouped product for the device."""
    ones = torch.ones(2, 16, 16, device=device, dtype=dtype)
    try:
        torch._grouped_mm(ones[0], ones, offs=torch.tensor([8, 16], dtype=torch.int32, device=device))
    except RuntimeError as error:
        raise ValueError(
            f"MAGI-2's experts need grouped matrix products, which PyTorch {torch.__version__} does not offer for "
            f"{dtype} on {device} ({error}). Install PyTorch 2.13 or newer."
        ) from error


class Experts(nn.Module):
    """The whole router, and the weights of the experts in `share`."""

    def __init__(self, config: PreviewConfig, share: range, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.share = config, share
        dim, inner = config.expert_head_dim, config.expert_width
        self.gate = parameter(config.num_experts, dim)
        self.W_gate = parameter(len(share), dim, inner, dtype=dtype)
        self.W_up = parameter(len(share), dim, inner, dtype=dtype)
        self.W_down = parameter(len(share), inner, dim, dtype=dtype)
        # The checkpoint stores both biases; only the moving average takes part in inference.
        self.router = nn.ParameterDict(
            {name: parameter(config.num_experts) for name in ("expert_bias", "expert_bias_ema")}
        )

    def route(self, vectors: Tensor) -> Tensor:
        """Vectors [n, heads, dim] to float32 routes [n, heads, 2, top_k]: experts within the head, then weights."""
        heads = (self.config.num_expert_heads, self.config.experts_per_head)
        scores = torch.einsum("nhd,hed->nhe", vectors.float(), self.gate.unflatten(0, heads)).sigmoid()
        chosen = (scores + self.router["expert_bias_ema"].view(heads)).topk(self.config.top_k).indices
        weights = scores.gather(-1, chosen)
        weights *= self.config.route_scale / weights.sum(-1, keepdim=True).clamp(min=1e-12)
        return torch.stack([chosen.float(), weights], dim=2)

    def forward(self, head: int, vectors: Tensor, routes: Tensor) -> Tensor:
        """What this share's experts of `head` add for vectors [n, dim] with routes [n, 2, top_k].

        One head at a time, because PyTorch's CUDA kernel takes fewer than 1024 groups.
        """
        head_start = head * self.config.experts_per_head
        first = max(self.share.start, head_start)
        last = min(self.share.stop, head_start + self.config.experts_per_head)
        held = slice(first - self.share.start, last - self.share.start)
        matrices = [getattr(self, name)[held] for name in _EXPERT_WEIGHTS]
        # Longer than other pieces: each expert gets only top_k / experts_per_head of the tokens.
        length = 2 * piece_length(vectors.device)
        result = torch.empty_like(vectors)
        for start in range(0, len(vectors), length):
            rows = slice(start, start + length)
            chosen = routes[rows, 0].int() + (head_start - first)
            result[rows] = _mix(vectors[rows], chosen, routes[rows, 1], *matrices)
        return result


def _mix(vectors: Tensor, chosen: Tensor, weights: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The weighted sum of the chosen experts that are among the matrices; other ranks supply the rest.

    Shapes do not depend on the routing, so the host never waits for the device, and sums run in a fixed order
    with no atomic addition, so a run repeats bit for bit.
    """
    num_experts, top_k = len(gate), chosen.shape[1]
    elsewhere = (chosen < 0) | (chosen >= num_experts)
    experts, order = chosen.masked_fill(elsewhere, num_experts).flatten().sort(stable=True)
    ids = torch.arange(num_experts, dtype=experts.dtype, device=experts.device)
    ends = torch.searchsorted(experts, ids, right=True, out_int32=True)
    inputs = vectors.index_select(0, order // top_k)
    hidden = activate(torch._grouped_mm(inputs, gate, offs=ends), torch._grouped_mm(inputs, up, offs=ends))
    outputs = torch._grouped_mm(hidden, down, offs=ends)
    # Choices held elsewhere were sorted past the last group, where the products leave arbitrary bits.
    outputs = inputs.index_copy_(0, order, outputs).unflatten(0, chosen.shape).masked_fill_(elsewhere[..., None], 0)
    return (outputs * weights[..., None]).sum(1)


class ExpertExchange:
    """For one model call, in which rank r of `group` holds `lengths[r]` tokens."""

    def __init__(self, group: Group, lengths: Sequence[int], config: PreviewConfig) -> None:
        self._group, self._lengths = group, list(lengths)
        heads = [heads_of(config, share) for share in share_experts(config, group.size)]
        # In round i each rank serves its i-th head, while the next round's tokens and the last one's results travel.
        self._rounds = [
            {rank: held[index] for rank, held in enumerate(heads) if index < len(held)}
            for index in range(max(map(len, heads)))
        ]

    def start(self, experts: Experts, vectors: Tensor, routes: Tensor) -> Callable[[], Tensor]:
        """Start sending `vectors` [n, heads, dim], and return the function that finishes the job.

        That function runs this rank's experts, and returns the sum over all experts for this rank's tokens.
        """
        if self._group.size == 1:
            heads = range(vectors.shape[1])
            return lambda: torch.stack([experts(head, vectors[:, head], routes[:, head]) for head in heads], dim=1)
        first = self._send(self._rounds[0], vectors, routes)

        def finish() -> Tensor:
            arriving, returning = first, []
            for index, served in enumerate(self._rounds):
                current = arriving
                if index + 1 < len(self._rounds):
                    arriving = self._send(self._rounds[index + 1], vectors, routes)
                for pending, _ in current:
                    pending.wait()
                sends = {}
                if self._group.rank in served:
                    result = experts(served[self._group.rank], *(whole for _, whole in current))
                    sends = dict(enumerate(result.split(self._lengths)))
                recvs = {rank: vectors.new_empty(len(vectors), vectors.shape[2]) for rank in served}
                returning.append((self._group.exchange(sends, recvs, "experts_out"), served, recvs))
            total = torch.zeros_like(vectors)
            for pending, served, recvs in returning:
                pending.wait()
                for rank, head in served.items():
                    total[:, head] += recvs[rank]
            return total

        return finish

    def _send(self, served: dict[int, int], *tensors: Tensor) -> list[tuple[Pending, Tensor]]:
        """For each tensor [n, heads, ...], all ranks' tokens of the head that this rank serves."""
        transfers = []
        serving = self._group.rank in served
        for tensor in tensors:
            whole = tensor.new_empty(sum(self._lengths) if serving else 0, *tensor.shape[2:])
            sends = {rank: tensor[:, head] for rank, head in served.items()}
            recvs = dict(enumerate(whole.split(self._lengths))) if serving else {}
            transfers.append((self._group.exchange(sends, recvs, "experts_in"), whole))
        return transfers
