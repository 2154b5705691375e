"""One machine gives one prompt the same bits: its speeds are measured once, and kept."""

import json
from dataclasses import replace

import pytest
import torch
from core.toy import ADAPTER, WIDTH, ToyAdapter

from splitreel.models.handle import TransformerHandle
from splitreel.models.planning import CallCosts, plan_call
from splitreel.parallel.estimate import Workload
from splitreel.parallel.timings import Paces, Timing
from splitreel.parallel.topology import Topology
from splitreel.parallel.weights.budget import Budget
from splitreel.workers.caller import executors, kept_speeds
from splitreel.workers.caller.config import ParallelConfig
from splitreel.workers.caller.kept_speeds import Speeds

X = torch.randn(1, 1024, WIDTH, generator=torch.Generator().manual_seed(0))
SPEEDS = Speeds(Topology(1e9, 1e9, 0.0, ("a", "a"), speeds=(2e9, 1e9), capacities=(8, 8)), [["cudnn", "torch"]] * 2)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLITREEL_SPEEDS", str(tmp_path / "a folder" / "speeds.json"))
    return tmp_path / "a folder" / "speeds.json"


@pytest.fixture
def model(file):
    """On workers that start afresh, with kept speeds under which splitting the toy pays."""
    model = TransformerHandle(ParallelConfig("cpu:2"), ADAPTER, None)
    model.executor.stop()
    run(model)
    edit(file, speeds=[1e9, 1e9], flops=1e9, bandwidth=1e10, latency=1e-5)
    model.executor.stop()
    yield model
    model.executor.stop()
    model.executor.notes.pop("speeds", None)


def edit(file, **figures):
    content = json.loads(file.read_text())
    (entry,) = content["pools"].values()
    entry["topology"].update(figures)
    file.write_text(json.dumps(content))


def run(model, **more):
    """The result, and the tokens of each rank that took part."""
    shards = model.forward({"x": X, **more}, 0)
    return ToyAdapter.merge(shards, {"x": X}), [len(tokens) for _, tokens, _ in shards]


@pytest.mark.release
def test_shares_follow_the_kept_speeds_through_load_and_restarts_until_they_are_measured_again(model, file):
    """The sleeps are far longer than the arithmetic."""
    first, even = run(model)
    assert even == [512, 512]
    for _ in range(4):
        loaded, tokens = run(model, costs=[4e-4, 3e-3])
        assert tokens == even and torch.equal(loaded, first)
    assert model.executor.status()["notes"]["speeds"].startswith("steps show rank 1 at")

    executors.measure_again()
    assert "speeds" not in model.executor.status()["notes"]
    run(model)
    speeds = model.executor.pool.speeds
    assert speeds.topology.speeds[0] > 1.3 * speeds.topology.speeds[1]
    second, tokens = run(model)
    assert len(tokens) == 1 or tokens[0] > tokens[1]

    kept = file.read_bytes()
    model.executor.stop()
    assert torch.equal(run(model)[0], second)
    assert (model.executor.pool.speeds, file.read_bytes()) == (speeds, kept)


@pytest.mark.release
def test_a_link_that_was_measured_under_load_is_doubted_at_the_next_start(model, file):
    edit(file, bandwidth=1e3)
    assert run(model)[1] == [1024]
    assert model.executor.status()["notes"]["speeds"].startswith("the link is")


def test_free_memory_moves_weights_but_not_the_layout_unless_the_call_would_not_fit():
    topology = Topology(1e14, 1e10, 1e-4, ("a", "a"), upload_rates=(1e9,) * 2, capacities=(24 * 10**9,) * 2)
    work = Workload(1, 12288, 32, 128, 48, 4e8, 2)
    costs = CallCosts(work, lambda layout: layout.held_tokens(work.tokens) * 400_000)

    def plan(second_free):
        budgets = [
            Budget(int(free * 1e9), *[int(n * 1e9) for n in (18, 1, 17, 17, 17)], 48) for free in (24, second_free)
        ]
        return plan_call(costs, budgets, topology, "auto", "replicate")

    usual = plan(24)
    assert usual.choice.layout.workers == 2 and usual.fetch_seconds == 0
    for free in (19, 12, 4):
        assert plan(free).choice == usual.choice and plan(free).fetch_seconds > 0
    assert plan(2).choice.layout != usual.choice.layout and "the last bits may differ" in plan(2).choice.why


def test_each_set_of_workers_keeps_its_own_speeds(file):
    other = SPEEDS._replace(topology=replace(SPEEDS.topology, bandwidth=5.0))
    kept_speeds.keep("one", SPEEDS)
    kept_speeds.keep("other", other)
    file.write_text(file.read_text(), encoding="utf-8-sig")  # as Notepad saves it
    assert [kept_speeds.load(name, SPEEDS) for name in ("one", "other", "new")] == [SPEEDS, other, None]
    assert "Infinity" not in file.read_text() and list(file.parent.iterdir()) == [file]
    with kept_speeds.apart():
        assert kept_speeds.load("one", SPEEDS) is None
        kept_speeds.forget()
    assert kept_speeds.load("one", SPEEDS) == SPEEDS


@pytest.mark.parametrize(
    "damage",
    [
        *(b"", b"\0" * 500, b'{"version": 1, "pools": {"one": {"top', b"[]", b"[" * 10**5, b'{"version": "1"}'),
        b'{"version": 1, "pools": {"one": 3}}',
        *({"flops": value} for value in (0, -1, "fast", None, float("nan"), "unlimited", 10**400)),
        *({"speeds": value} for value in ([1e9], 5, [1e9, [1]])),
    ],
    ids=lambda damage: repr(damage)[:30],
)
def test_a_damaged_file_is_measured_again_and_mended(file, damage, caplog):
    kept_speeds.keep("one", SPEEDS)
    file.write_bytes(damage) if isinstance(damage, bytes) else edit(file, **damage)
    assert kept_speeds.load("one", SPEEDS) is None and "measured again" in caplog.text
    kept_speeds.keep("one", SPEEDS)
    assert kept_speeds.load("one", SPEEDS) == SPEEDS and "one" in json.loads(file.read_text())["pools"]


@pytest.mark.parametrize("obstacle", ["a later version's", "a file in place of the folder"])
def test_where_the_file_cannot_be_written_this_process_keeps_the_speeds_and_says_so(file, obstacle, caplog):
    there = file if "version" in obstacle else file.parent
    there.parent.mkdir(exist_ok=True)
    there.write_text('{"version": 2}')
    kept_speeds.keep("one", SPEEDS)
    assert kept_speeds.load("one", SPEEDS) == SPEEDS and there.read_text() == '{"version": 2}'
    assert "cannot keep this machine's speeds" in caplog.text


def test_only_several_steps_raise_a_doubt_and_it_goes_when_steps_agree_again():
    paces, doubts = Paces(2), []
    usual, uneven, waiting = [Timing(1, 1)] * 2, [Timing(1, 4, waited=3), Timing(1, 4)], [Timing(1, 3, waited=2)] * 2
    for timings in [uneven, uneven, uneven, usual, usual, usual, waiting, waiting, waiting]:
        paces.observe(timings)
        doubts.append((kept_speeds.doubt_from_steps(paces) or "")[:24])
    assert doubts == ["", ""] + ["steps show rank 1 at 25%"] * 3 + [""] * 3 + ["the workers wait so long"]
