"""Shares that are uneven, and shares that change from one step to the next."""

import pytest
import torch
from core.toy import ADAPTER, WIDTH, Toy, ToyAdapter
from hypothesis import given, settings
from hypothesis import strategies as st

from splitreel.models.handle import TransformerHandle
from splitreel.parallel.group import split_by_speed, split_evenly
from splitreel.parallel.layout import Layout
from support import rigs

SEEDED = settings(max_examples=25, derandomize=True, deadline=None, database=None)
SPEEDS = st.lists(st.floats(0.01, 100), min_size=1, max_size=8)


def step(model, x, **more):
    """Check one call, and return the tokens of each rank that took part."""
    shards = model.forward({"x": x, **more}, 0)
    torch.testing.assert_close(ToyAdapter.merge(shards, {"x": x}), Toy()(x), atol=1e-4, rtol=0)
    return [len(tokens) for _, tokens, _ in shards]


@settings(SEEDED, max_examples=300)
@given(st.integers(0, 200), SPEEDS, st.integers(0, 1))
def test_runs_cover_everything_once_and_no_other_cut_ends_sooner(total, speeds, least):
    runs = split_by_speed(total, speeds, least)
    assert [index for run in runs for index in run] == list(range(total))
    least = least if total >= len(speeds) else 0
    assert min(map(len, runs)) >= least
    ends = [len(run) / speed for run, speed in zip(runs, speeds, strict=True) if len(run) > least]
    one_more = min((len(run) + 1) / speed for run, speed in zip(runs, speeds, strict=True))
    assert max(ends, default=0) <= one_more * (1 + 1e-9)
    assert split_by_speed(total, [speeds[0]] * len(speeds), least) == split_evenly(total, len(speeds))


@pytest.mark.parametrize("weights", ["auto", "shard"])
@pytest.mark.release_except("shard")
def test_any_shares_give_the_plain_result_though_they_change_at_every_step(workers, weights):
    families = ["ulysses=2", "ulysses=3 chunks=2", "ring=2 chunks=2", "ring=3", "batch=2", ""]

    @SEEDED
    @given(st.sampled_from(families), st.permutations(range(3)), st.integers(3, 40), st.data())
    def check(family, order, tokens, data):
        ranks = order[: Layout.parse(family or "ring=1").workers]
        shares = [data.draw(st.integers(1, 99)) if rank in ranks else 0 for rank in range(3)]
        layout = f"{family} shares={':'.join(map(str, shares))}"
        model = TransformerHandle(workers(3, layout=layout, weights=weights), ADAPTER, None)
        assert len(step(model, torch.randn(2, tokens, WIDTH))) == len(ranks)

    with rigs.rigged(workers(3), strict=True, copies=True):
        check()


def test_a_named_layout_keeps_its_bits_when_a_worker_slows_down(workers):
    x, results = torch.randn(1, 64, WIDTH), []
    for slowdowns in ([1, 1], [1, 5]):
        with rigs.rigged(workers(2, layout="ring"), slowdowns=slowdowns) as parallel_config:
            shards = TransformerHandle(parallel_config, ADAPTER, None).forward({"x": x}, 0)
        results.append(ToyAdapter.merge(shards, {"x": x}))
    assert torch.equal(*results)
