"""Expert parallelism: each head's vectors go to the ranks that hold its experts, and the results come back.

Every token goes to every holder of a head, whichever experts it chose, so the sizes of the messages are known
beforehand and the host never waits to learn them. A token's own rank routes it, so two ranks that share a head
cannot disagree on a near tie.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...parallel.group import Group, Pending
from .config import PreviewConfig
from .experts import Experts, heads_of, share_experts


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
