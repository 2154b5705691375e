"""The sparse block window against the dense mask that it stands for."""

import math
from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from splitreel.models.magi2 import window as window_module
from splitreel.models.magi2.config import Window
from splitreel.models.magi2.refiner import Refiner
from splitreel.models.magi2.split import run_refiner
from splitreel.models.magi2.window import BlockWindow, block_order, count_pairs
from splitreel.parallel.attention.chooser import Kernels
from splitreel.parallel.group import Group
from splitreel.parallel.layout import Layout, Mesh
from support.magi2_dry import Meter

KERNELS = Kernels()
FRACTIONS = st.tuples(st.floats(0, 1), st.floats(0, 1))


def dense_mask(grid, window, others):
    cells = torch.cartesian_prod(*map(torch.arange, grid))[block_order(grid, window)]
    blocks = cells // torch.tensor([window.block_frames, window.block_side, window.block_side])
    radii = torch.tensor([window.frame_radius, window.row_radius, window.column_radius])
    mask = torch.ones(len(cells) + others, len(cells) + others, dtype=torch.bool)
    mask[: len(cells), : len(cells)] = ((blocks[:, None] - blocks).abs() <= radii).all(-1)
    return mask


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    grid=st.tuples(st.integers(1, 5), st.integers(1, 7), st.integers(1, 15)),
    window=st.builds(Window, st.integers(1, 3), st.integers(1, 3), *[st.integers(0, 2)] * 3),
    others=st.integers(0, 3),
    cuts=st.just(((0, 1), (0, 1))) | st.tuples(FRACTIONS, FRACTIONS),
    limit=st.sampled_from([1, 1 << 20]),
)
@example(grid=(5, 7, 15), window=Window(2, 2, 1, 1, 2), others=2, cuts=((0.2, 0.7), (0.45, 1)), limit=1 << 20)
def test_any_runs_of_queries_and_keys_match_the_dense_mask(grid, window, others, cuts, limit):
    cells = math.prod(grid)
    mask = dense_mask(grid, window, others)
    assert count_pairs(grid, window) == mask[:cells, :cells].sum()
    queries, keys = (range(*sorted(round(cut * len(mask)) for cut in pair)) for pair in cuts)
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(2, len(queries), 4, 8, generator=generator)
    k, v = torch.randn(2, 2, len(keys), 2, 8, generator=generator)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(window_module, "gather_limit", lambda device: limit)
        out, lse = BlockWindow(grid, window)(partial(KERNELS, lse=False), q, k, v, queries, keys)

    scores = torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(2, 2)) / math.sqrt(8)
    scores = scores.masked_fill(~mask[queries.start : queries.stop, keys.start : keys.stop], -torch.inf)
    expected = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).nan_to_num(), v.repeat_interleave(2, 2))
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(lse, scores.logsumexp(-1).transpose(1, 2), rtol=0, atol=1e-5)


def test_refiner_memory_grows_linearly_to_ten_times_the_tokens(config):
    model = Refiner(config.refiner, torch.float32).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    del model.layers[1:]
    per_token = []
    for factor in (1, 3, 10):
        video = torch.zeros(48, 8, 8, 32 * factor)
        with Meter() as meter:
            run_refiner(
                model, video, torch.zeros(0, 64), [torch.zeros(9, 80)], Mesh.of(Group.alone(), Layout()), KERNELS
            )
        per_token.append(meter.peak / video[0].numel())
    # A boolean mask alone would add 2048 bytes a token to the first figure, and 20,480 to the last.
    assert max(per_token) <= 1.15 * per_token[0] < 6000
