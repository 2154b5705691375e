"""Shares that are uneven, and shares that change from one step to the next."""

import pytest
import torch
from core.toy import ADAPTER, WIDTH, Toy, ToyAdapter
from hypothesis import given, settings
from hypothesis import strategies as st

from splitreel.models.handle import TransformerHandle
from splitreel.parallel.estimate import Workload, estimate
from splitreel.parallel.group import split_by_speed, split_evenly
from splitreel.parallel.layout import Layout
from splitreel.parallel.planner import choose_layout
from splitreel.parallel.timings import Paces, StepTimes, Timing
from splitreel.parallel.topology import Topology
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


def test_auto_moves_work_off_a_worker_that_slows_down_and_back_again(workers):
    """The sleeps are far longer than the arithmetic, and only the direction of each change is checked."""
    x = torch.randn(1, 1024, WIDTH)
    with rigs.rigged(workers(2, layout="auto"), slowdowns=[20, 20]) as parallel_config:
        model = TransformerHandle(parallel_config, ADAPTER, None)
        for slow in (1, 0):
            costs = [3e-3 if rank == slow else 1e-3 for rank in range(2)]
            tokens = [step(model, x, costs=costs) for _ in range(6)][-1]
            assert len(tokens) == 1 or tokens[slow] < tokens[1 - slow]
            assert model.executor.pool.paces.slowdowns[slow] > model.executor.pool.paces.slowdowns[1 - slow]


def test_a_named_layout_keeps_its_bits_when_a_worker_slows_down(workers):
    x, results = torch.randn(1, 64, WIDTH), []
    for slowdowns in ([1, 1], [1, 5]):
        with rigs.rigged(workers(2, layout="ring"), slowdowns=slowdowns) as parallel_config:
            shards = TransformerHandle(parallel_config, ADAPTER, None).forward({"x": x}, 0)
        results.append(ToyAdapter.merge(shards, {"x": x}))
    assert torch.equal(*results)


def test_one_slow_step_is_not_believed_and_a_worker_that_was_left_out_gets_another_chance():
    paces, usual = Paces(2), [Timing(1.0, 1.0), Timing(1.0, 1.0)]
    for timings in (usual, usual, [Timing(1.0, 9.0, waited=8.0), Timing(1.0, 9.0)]):
        paces.observe(timings)
    assert paces.slowdowns == [1, 1]
    for _ in range(3):
        expected = paces.slowdowns[1]
        paces.observe([Timing(1.0, 9.0, waited=8.0), Timing(expected, 9.0)])
    assert paces.slowdowns == [1, 9]
    for _ in range(40):
        paces.observe([Timing(1.0, 1.0), Timing()])
    assert paces.slowdowns == [1, 1]


def test_a_gain_counts_as_measured_only_once_both_ways_have_run():
    times = StepTimes()
    for _ in range(2):
        times.observe([Timing(1.0, 3.0, waited=1.0)] * 2, estimated=1.0)
    assert (times.scale, times.overrun, times.measured_gain) == (2, 1.5, None)
    times.observe([Timing(2.0, 4.5), Timing()], estimated=2.0)
    assert times.measured_gain == 1.5


def workers_chosen(split_seconds):
    """By `auto`, for each of these steps. One worker has taken 1 s, and two would compute for so many seconds."""
    work, topology = Workload(1, 1024, 8, 64, 4, 1e7, 4), Topology(5e10, 1e10, 1e-5, ("host", "host"))
    times, chosen = StepTimes(), []
    for seconds in [None, *split_seconds]:
        choice = choose_layout("auto", work, topology.slowed([times.scale] * 2), overrun=times.overrun)
        layout = choice.layout if seconds else Layout()
        call = estimate(layout, work, topology)
        taken = seconds if layout.workers > 1 else 1.0
        times.observe([Timing(expected, taken) for expected in call.busy_seconds], call.seconds)
        chosen.append(layout.workers)
    return chosen[1:]


def test_auto_stops_a_split_that_it_measured_as_slower_and_tries_again_later():
    chosen = workers_chosen([1.2] * 20 + [0.6] * 40)
    assert chosen[:43] == [2] * 3 + [1] * 40 and chosen[43:] == [2] * 17


def test_auto_keeps_a_split_through_one_slow_step():
    assert workers_chosen([3.0] + [0.6] * 9) == [2] * 10
