"""Routed experts, and expert parallelism: each head's vectors go to the ranks that hold its experts, and come back.

Every token goes to every holder of a head, whichever experts it chose, so the sizes of the messages are known
beforehand and the host never waits to learn them. A token's own rank routes it, so two ranks that share a head
cannot disagree on a near tie.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...parallel.group import Group, Pending, split_by_speed, split_evenly
from .activation import activate
from .config import PreviewConfig
from .layers import parameter
from .tokens import piece_length

_EXPERT_WEIGHTS = ("W_gate", "W_up", "W_down")
_MOSTLY_ALL, _ABOVE_MEAN = 0.9, 1.25


def is_expert_weight(name: str) -> bool:
    """Whether each rank holds only its own rows of this parameter."""
    return name.endswith(_EXPERT_WEIGHTS)


def share_experts(config: PreviewConfig, num_ranks: int) -> list[range]:
    """Each rank's rows of the expert tensors (head x experts per head + expert). A cut may fall inside a head."""
    return split_evenly(config.num_experts, num_ranks)


def share_experts_by_speed(config: PreviewConfig, speeds: Sequence[float], rooms: Sequence[float]) -> list[range]:
    """Like `share_experts`, for ranks of these speeds that each have room for such a part of all experts.

    Experts that a rank must fetch cost far more than a slow rank does, so room comes first.
    """
    if sum(rooms) <= 1:
        return share_experts(config, len(speeds))
    full: set[int] = set()
    while True:
        rest = (1 - sum(rooms[rank] for rank in full)) / sum(s for rank, s in enumerate(speeds) if rank not in full)
        parts = [rooms[rank] if rank in full else speed * rest for rank, speed in enumerate(speeds)]
        if not (over := {rank for rank, part in enumerate(parts) if part > rooms[rank]}):
            return split_by_speed(config.num_experts, [max(part, 1e-9) for part in parts])
        full |= over


def heads_of(config: PreviewConfig, share: range) -> range:
    """The expert heads of which `share` holds any expert."""
    if not share:
        return range(0)
    return range(share[0] // config.experts_per_head, share[-1] // config.experts_per_head + 1)


@functools.cache
def has_grouped_kernel(device: torch.device) -> bool:
    """Elsewhere, torch's grouped product is a loop on the host with a launch for every expert."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device)[0] not in (9, 10):
        return False
    ones = torch.ones(2, 16, 16, device=device, dtype=torch.bfloat16)
    try:
        torch._grouped_mm(ones[0], ones, offs=torch.tensor([8, 16], dtype=torch.int32, device=device))
    except (AttributeError, RuntimeError):
        return False
    return True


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

    Sums run in a fixed order with no atomic addition, so a run repeats bit for bit.
    """
    num_experts, top_k = len(gate), chosen.shape[1]
    elsewhere = (chosen < 0) | (chosen >= num_experts)
    experts, order = chosen.masked_fill(elsewhere, num_experts).flatten().sort(stable=True)
    ids = torch.arange(num_experts, dtype=experts.dtype, device=experts.device)
    ends = torch.searchsorted(experts, ids, right=True, out_int32=True)
    inputs = vectors.index_select(0, order // top_k)
    products = _grouped if has_grouped_kernel(vectors.device) else _batched
    # Choices held elsewhere were sorted past the last group, where the products leave arbitrary bits.
    outputs = inputs.index_copy_(0, order, products(inputs, ends, gate, up, down))
    outputs = outputs.unflatten(0, chosen.shape).masked_fill_(elsewhere[..., None], 0)
    return (outputs * weights[..., None]).sum(1)


def _grouped(inputs: Tensor, ends: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Expert e takes the rows of `inputs` up to `ends[e]`. The host never waits for the device here."""
    hidden = activate(torch._grouped_mm(inputs, gate, offs=ends), torch._grouped_mm(inputs, up, offs=ends))
    return torch._grouped_mm(hidden, down, offs=ends)


def _batched(inputs: Tensor, ends: Tensor, *matrices: Tensor) -> Tensor:
    """Like `_grouped`, in a few rounds of batched products.

    In a round, each expert that has rows left takes a little more than such experts have on average, padded where it
    has fewer. So no round is much larger than the input, and the few popular experts finish in later ones.
    """
    stops = ends.cpu().long()
    starts = F.pad(stops[:-1], (1, 0))
    outputs = inputs.new_empty(len(inputs) + 1, inputs.shape[1])  # the last row takes the padding's results
    while len(busy := (starts < stops).nonzero().flatten()):
        length = math.ceil(_ABOVE_MEAN * (stops - starts)[busy].sum().item() / len(busy))
        if len(busy) >= _MOSTLY_ALL * len(stops):  # copying their matrices would cost more than the padding
            busy = torch.arange(len(stops))
        rows = starts[busy, None] + torch.arange(length)
        rows = rows.masked_fill_(rows >= stops[busy, None], len(inputs)).to(inputs.device)
        gate, up, down = matrices if len(busy) == len(stops) else (each[busy.to(each.device)] for each in matrices)
        batch = inputs[rows.clamp(max=len(inputs) - 1)]
        hidden = activate(torch.bmm(batch, gate).flatten(0, 1), torch.bmm(batch, up).flatten(0, 1))
        outputs[rows] = torch.bmm(hidden.unflatten(0, rows.shape), down)
        starts = torch.minimum(starts + length, stops)
    return outputs[:-1]


class ExpertExchange:
    """For one model call, in which rank r of `group` holds `lengths[r]` tokens and the experts `shares[r]`."""

    def __init__(
        self, group: Group, lengths: Sequence[int], config: PreviewConfig, shares: Sequence[range] = ()
    ) -> None:
        self._group, self._lengths = group, list(lengths)
        heads = [heads_of(config, share) for share in shares or share_experts(config, group.size)]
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
