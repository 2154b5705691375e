"""The operations and the traffic of one sampling step, from the shapes alone."""

import math

from ...parallel.estimate import Workload
from .config import PreviewConfig, RefinerConfig
from .experts import heads_of, share_experts
from .latents import Grid
from .window import count_pairs


def preview_workload(config: PreviewConfig, tokens: int, branches: int = 2, element_size: int = 2) -> Workload:
    """For `tokens` in each guidance branch."""
    width, streams = config.width, config.num_streams
    inner = config.shared_width + config.modal_width + config.top_k * config.expert_width
    expert_mlp = width * (4 * width + 2 * config.experts_per_head + 6 * inner)
    sparse = _count(config.expert_layers, config) / config.num_layers
    mlp = sparse * expert_mlp + (1 - sparse) * 6 * width * config.mlp_width
    mixing = 4 * streams * width * (streams * (streams + 2) + streams + 1)
    flops = _projections(config) + mlp + mixing
    sizes = config.num_heads, config.head_dim, config.num_layers
    return Workload(branches, tokens, *sizes, flops, element_size, config.num_kv_heads, needs_all=True)


def refiner_workload(
    config: RefinerConfig, grid: Grid, other_tokens: int, branches: int = 2, element_size: int = 2
) -> Workload:
    """For the cells of `grid` and `other_tokens` of text or audio in each guidance branch."""
    cells = math.prod(grid)
    tokens = cells + other_tokens
    windowed = _count(tuple(set(config.window_layers) - set(config.window.full_layers)), config) / config.num_layers
    pairs = tokens**2 - windowed * (cells**2 - count_pairs(grid, config.window))
    flops = _projections(config) + 6 * config.width * config.mlp_width
    sizes = config.num_heads, config.head_dim, config.num_layers
    return Workload(branches, tokens, *sizes, flops, element_size, config.num_kv_heads, keys=round(pairs / tokens))


def expert_bytes(config: PreviewConfig, work: Workload, ranks: int) -> float:
    """What the busiest rank sends to experts and back in one call."""
    own = work.batch * work.tokens / ranks
    vector, route = config.expert_head_dim * work.element_size, 2 * config.top_k * 4
    served = [len(heads_of(config, share)) for share in share_experts(config, ranks)]
    sent = max(own * ((sum(served) - heads) * (vector + route) + (ranks - 1) * heads * vector) for heads in served)
    return sent * _count(config.expert_layers, config)


def _projections(config: PreviewConfig | RefinerConfig) -> int:
    return 2 * config.width * (2 * config.width + 2 * config.num_kv_heads * config.head_dim + config.num_heads)


def _count(layers: tuple[int, ...], config: PreviewConfig | RefinerConfig) -> int:
    return sum(index in layers for index in range(config.num_layers))
