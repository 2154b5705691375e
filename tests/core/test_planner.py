"""The choice of layouts."""

from dataclasses import replace

import pytest

from splitreel.benchmarks import projection
from splitreel.models.costs import ltx_workload
from splitreel.parallel.layout import LAYOUT_NAMES, Layout
from splitreel.parallel.planner import Topology, choose_layout

SIZES = {"heads": 8, "head_dim": 16, "blocks": 2, "text_tokens": 128, "audio_width": 64, "audio_tokens": 126}
LONG, SHORT = (ltx_workload(1, tokens, **SIZES, element_size=4) for tokens in (12288, 32))
FAST = Topology(5e10, 2e9, 1e-4, ("main",) * 2)


def auto(work, topology):
    return choose_layout("auto", work, topology)[0]


def test_a_long_call_gets_every_worker_and_a_short_one_only_one():
    assert auto(LONG, FAST).workers == 2
    assert choose_layout("auto", SHORT, FAST) == (
        Layout(),
        "this call is too small to gain from more workers on this link",
    )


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
    layout, _ = choose_layout(wish, LONG, replace(FAST, hosts=("main",) * workers))
    assert layout.workers == (1 if wish == "single" else workers) and layout.batch == 1


def test_exact_degrees_for_other_hardware_are_refused():
    with pytest.raises(ValueError, match="is for 8 workers, but there are 2"):
        choose_layout("ring=2 ulysses=4", LONG, FAST)


def test_the_projection_is_labelled_and_claims_no_more_than_the_gpus_could_give():
    rows = projection.project()
    assert {(row.link, row.gpus) for row in rows} == {(link, n) for link in ("PCIe", "NVLink") for n in (2, 4, 8)}
    assert all(1 < row.speedup <= row.gpus for row in rows)
    assert projection.as_text(rows).startswith("PROJECTION")


def test_a_fast_kernel_without_log_sum_exp_keeps_ulysses():
    slow_link = replace(FAST, bandwidth=2e7)
    assert auto(LONG, slow_link).ring == 2 and auto(replace(LONG, lse_slowdown=2), slow_link).ulysses == 2
