"""The choice of layouts."""

import math
from dataclasses import replace

import pytest

from splitreel.models.costs import ltx_workload
from splitreel.parallel.layout import LAYOUT_NAMES, Layout
from splitreel.parallel.planner import choose_layout
from splitreel.parallel.topology import Topology

SIZES = {"heads": 8, "head_dim": 16, "blocks": 2, "text_tokens": 128, "audio_width": 64, "audio_tokens": 126}
LONG, SHORT = (ltx_workload(1, tokens, **SIZES, element_size=4) for tokens in (12288, 32))
FAST = Topology(5e10, 2e9, 1e-4, ("main",) * 2, launch_seconds=1e-5)


def auto(work, topology):
    return choose_layout("auto", work, topology).layout


def test_a_long_call_gets_every_worker_and_a_short_one_only_one():
    assert auto(LONG, FAST).workers == 2
    choice = choose_layout("auto", SHORT, replace(FAST, latency=1.5e-3))  # as under gloo
    assert (choice.layout, choice.why) == (Layout(), "this call is too small to gain from more workers on this link")


def test_the_slower_the_link_the_less_is_sent():
    assert auto(LONG, replace(FAST, bandwidth=6e6)).relay
    assert auto(LONG, replace(FAST, bandwidth=1e5)) == Layout()


def test_two_guidance_branches_get_a_worker_each_on_any_link():
    assert {auto(replace(LONG, batch=2), replace(FAST, bandwidth=speed)) for speed in (1e5, 2e9)} == {Layout(batch=2)}


def test_ulysses_stays_inside_a_host():
    hosts = Topology(5e10, 2e9, 1e-4, ("main", "main", "attic", "attic"), 1e8, 3e-4)
    assert (auto(LONG, hosts).ring, auto(LONG, hosts).ulysses) in [(2, 2), (4, 1)]
    assert auto(replace(LONG, batch=2), hosts).batch == 2
    assert auto(LONG, replace(hosts, hosts=("main", "attic", "attic"), host_bandwidth=2e9)).ring == 3


@pytest.mark.parametrize("wish", LAYOUT_NAMES)
@pytest.mark.parametrize("workers", [1, 2, 3, 8])
def test_a_named_layout_runs_on_any_number_of_workers(wish, workers):
    layout = choose_layout(wish, LONG, replace(FAST, hosts=("main",) * workers)).layout
    assert layout.workers == (1 if wish == "single" else workers) and layout.batch == 1


def test_exact_degrees_for_other_hardware_are_refused():
    with pytest.raises(ValueError, match="is for 8 workers, but there are 2"):
        choose_layout("ring=2 ulysses=4", LONG, FAST)


@pytest.mark.parametrize("wish", LAYOUT_NAMES[1:4])
def test_no_measurement_changes_a_named_layout(wish):
    four = replace(FAST, hosts=("main",) * 4)
    machines = [four, replace(four, bandwidth=1e5), four.slowed([1, 3, 1, 2]), replace(four, latency=0.1)]
    assert len({choose_layout(wish, LONG, machine).layout for machine in machines}) == 1


@pytest.mark.parametrize("slow", [0, 1])
def test_a_slower_worker_gets_less_and_a_hopeless_one_is_left_out_by_name(slow):
    shares = auto(LONG, FAST.slowed([1 + (rank == slow) for rank in (0, 1)])).shares
    assert 0.28 < shares[slow] / sum(shares) < 0.38
    choice = choose_layout("auto", LONG, FAST.slowed([50 if rank == slow else 1 for rank in (0, 1)]))
    assert choice.layout.ranks == [1 - slow] and choice.why.startswith(f"rank {slow} runs at 2% of the fastest")


def test_a_worker_with_little_memory_gets_a_share_that_fits():
    def fetch_seconds(layout):
        is_too_much = any(layout.for_rank(rank).held_tokens(100) > (90, 30)[rank] for rank in layout.ranks)
        return math.inf if is_too_much else 0.0

    choice = choose_layout("auto", LONG, FAST, fetch_seconds, rooms=[90, 30])
    assert choice.layout.workers == 2 and fetch_seconds(choice.layout) == 0


def test_shares_that_start_by_memory_may_end_up_even():
    layouts = [choose_layout("auto", LONG, FAST, rooms=[room, 100 - room]).layout for room in range(53, 70)]
    assert all(layout.workers == 2 and layout.is_even for layout in layouts)


def test_a_link_that_hides_nothing_and_slow_launches_both_count():
    slow_link = replace(FAST, bandwidth=3e6)
    assert auto(LONG, slow_link).workers == 2 and auto(LONG, replace(slow_link, overlaps=False)).workers == 1
    assert auto(LONG, replace(FAST, launch_seconds=0.1, queues=True)).workers == 1


def test_a_fast_kernel_without_log_sum_exp_keeps_ulysses():
    slow_link = replace(FAST, bandwidth=2e7)
    assert auto(LONG, slow_link).ring == 2 and auto(replace(LONG, lse_slowdown=2), slow_link).ulysses == 2
