"""The planner against a replay of the released model's operations, on every machine. Nothing here is timed."""

import pytest
import torch

from splitreel.benchmarks import full_size, projection
from splitreel.benchmarks.harness import Settings
from splitreel.benchmarks.launch import run_projection
from splitreel.benchmarks.machines import MACHINES, Card, Machine
from splitreel.benchmarks.replay import Player, replay
from splitreel.benchmarks.tape import Exchange, Graph, Launch, Tape, Wait
from splitreel.parallel.layout import Layout


@pytest.fixture(scope="module")
def rows():
    return run_projection(Settings())


@pytest.mark.comfyui
@pytest.mark.release
def test_auto_is_never_slower_than_one_card_and_is_near_the_best_layout(rows):
    assert len(rows) == 4 * len(MACHINES) and projection.as_text(rows).startswith("PROJECTION")
    assert [row for row in rows if not 0.97 <= row.speedup <= row.gpus * 1.5] == []  # more cards also hold more weights
    assert [row for row in rows if row.seconds > 1.1 * row.best_seconds] == []


@pytest.mark.comfyui
@pytest.mark.release
def test_the_planners_estimate_is_within_a_fifth_of_the_replay(rows):
    assert [row for row in rows if abs(row.estimate / row.seconds - 1) > 0.2] == []


@pytest.mark.comfyui
@pytest.mark.release
def test_a_3090_helps_a_4090(rows):
    (row,) = [row for row in rows if row.link == "4090 + 3090, Linux" and "720p" in row.model]
    assert row.speedup >= 1.25 and "shares" in row.layout


def test_a_replay_hides_a_transfer_behind_work_and_waits_for_the_slower_card():
    """Cards that sustain 3 and 1.5 TFLOP/s, and a link of 1 GB/s."""
    machine, tape = Machine((Card(8, 4, 1000), Card(8, 2, 1000)), 1, "Linux", (2, 2)), Tape()
    players = [Player(0, tape, 0), Player(1, tape, 0)]
    work, transfer = Launch(3e12, 0), Exchange(2, 10**9, 10**9)
    for events, seconds in [([work, transfer, Wait(0)], 3), ([transfer, work, Wait(0)], 2)]:
        tape.sections = [[], events, []]
        assert replay(machine, [Player(each.rank, tape, 0) for each in players], 10) == pytest.approx(
            10 * seconds, 0.01
        )
    assert replay(machine, [Player(0, tape, 8e9)], 10) == pytest.approx(10 * (4 + 1), 0.01)


def test_splitting_adds_few_launches_to_a_block_and_merging_takes_the_same_few_at_any_size():
    subject = full_size.in_diffusers("720p")
    with torch.inference_mode():
        blocks = {n: projection.record(subject, Layout(ulysses=n), 0).sections[1] for n in (1, 2, 8)}
    launches = {n: sum(isinstance(event, Launch) for event in events) for n, events in blocks.items()}
    assert launches[8] <= launches[1] + 32
    after_the_last_wait = [[type(event) for event in reversed(blocks[n])].index(Wait) for n in (2, 8)]
    assert after_the_last_wait[0] == after_the_last_wait[1]


def test_a_graph_saves_the_hosts_time_and_none_of_the_devices():
    machine, tape = Machine((Card(8, 4, 1000),), 1, "Linux"), Tape()
    for flops, eager, replayed in [(0, 15e-3, 3e-3), (3e8, 0.1, 0.1)]:  # of a kernel; then seconds for a thousand
        launches = (Launch(flops, 0),) * 1000
        for events, seconds in [(launches, eager), ([Graph(launches)], replayed)]:
            tape.sections = [[], events, []]
            assert replay(machine, [Player(0, tape, 0)], 20) == pytest.approx(20 * seconds, 0.01)


@pytest.mark.comfyui
@pytest.mark.release
def test_graphs_let_eight_fast_cards_share_a_small_video(rows):
    (row,) = [row for row in rows if row.link == "8 x H100" and "360p" in row.model]
    assert row.speedup >= 3
