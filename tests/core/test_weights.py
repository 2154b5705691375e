"""The weight manager on workers whose memory, copies and link are rigged to behave as a GPU's."""

from contextlib import closing

import pytest
import torch
from core.toy import ADAPTER, BLOCKS, WIDTH, Toy, ToyAdapter

from splitreel.models.handle import TransformerHandle
from splitreel.parallel.group import Group
from splitreel.parallel.weights.inventory import ModelWeights, WeightEdit
from splitreel.parallel.weights.manager import WeightManager
from splitreel.workers.caller import executors
from splitreel.workers.caller.errors import WorkerError
from support import rigs

MATRIX = 4 * WIDTH**2
BLOCK = 5 * (MATRIX + 4 * WIDTH)
HEAD = 4 * 8 * (WIDTH + 1)
WHOLE = BLOCKS * BLOCK + HEAD
X = torch.randn(2, 7, WIDTH, generator=torch.Generator().manual_seed(0))
ACTIVATIONS = 8 * X.nbytes
MODES = ["auto", "replicate", "shard", "stream"]


@pytest.fixture
def toy(workers):
    """toy(2, capacity=[...], weights="shard") is the toy on so many rigged workers."""
    rigged = []

    def build(count, capacity=None, upload_rate=1e12, adapter=ADAPTER, **options):
        parallel_config = workers(count, **options)
        rigs.install(parallel_config, strict=True, copies=True, capacity=capacity, upload_rate=upload_rate)
        rigged.append(parallel_config)
        return TransformerHandle(parallel_config, adapter, None)

    yield build
    for parallel_config in rigged:
        rigs.install(parallel_config)


def step(model, x=X):
    """Check one call, and return the bytes of weights that each rank uploaded and sent."""
    output = ToyAdapter.merge(model.forward({"x": x}, 0), {"x": x})
    torch.testing.assert_close(output, Toy()(x), atol=1e-4, rtol=0)
    return [(cost["uploaded_bytes"], cost["bytes_sent"].get("weights", 0)) for cost in model.costs]


@pytest.mark.parametrize("weights", MODES)
@pytest.mark.parametrize("layout", ["ulysses=3 chunks=2", "ring=3", "batch=2"])
@pytest.mark.release_except("ulysses=3")
def test_every_mode_gives_the_plain_result_and_survives_a_cancel(toy, weights, layout):
    model = toy(3, capacity=[WHOLE * 3 // 4] * 3, weights=weights, layout=layout)
    step(model)
    before = model.executor.starts, model.executor.loads
    for blocks in (1, 5):
        with closing(model.stream("forward", {"inputs": {"x": X, "pause": 0.01}})) as pieces:
            for _ in range(blocks):
                next(pieces)
        step(model)
    assert (model.executor.starts, model.executor.loads) == before


@pytest.mark.parametrize(("weights", "share"), [("auto", 1), ("replicate", 1), ("shard", 0.5), ("stream", 0)])
def test_weights_leave_the_device_when_asked_and_come_back(toy, weights, share):
    model = toy(2, weights=weights)
    for _ in range(2):
        step(model)
        assert model.call("resident_bytes") == [share * BLOCKS * BLOCK + HEAD] * 2
        with executors.turn_of(model.executor):
            model.executor.offload()
        assert model.call("resident_bytes") == [0, 0]


@pytest.mark.parametrize("missing", [1, BLOCK, 5 * BLOCK + 7])
def test_each_rank_fetches_only_what_it_cannot_keep(toy, missing):
    needed = WHOLE + ACTIVATIONS // 2
    model = toy(2, capacity=[needed, needed - missing])
    step(model)
    (roomy, _), (tight, sent) = step(model)
    assert roomy == sent == 0 and missing <= tight <= missing + 2 * BLOCK
    assert model.executor.notes["weights"].startswith("partial, the rest fetched from host memory")


def test_weights_come_from_peers_where_their_link_is_faster_than_the_hosts(toy):
    model = toy(2, capacity=[WHOLE + ACTIVATIONS // 2 - 2 * BLOCK] * 2, upload_rate=1e3)
    step(model)
    for uploaded, sent in step(model):
        assert 2 * BLOCK <= sent + uploaded <= 4 * BLOCK and uploaded < sent / 2
    assert "from the other workers" in model.executor.notes["weights"]


def test_a_shortage_evicts_only_as_much_as_it_needs(toy):
    model = toy(2, capacity=[2 * WHOLE] * 2)
    step(model)
    with executors.turn_of(model.executor):
        model.executor.offload(None, WHOLE + 3 * BLOCK)
    assert 3 * BLOCK <= model.executor.missing_bytes(model._key, None) / 2 < 3 * BLOCK + MATRIX
    assert all(3 * BLOCK <= uploaded < 3 * BLOCK + MATRIX for uploaded, _ in step(model))
    assert step(model) == [(0, 0)] * 2


def test_auto_leaves_out_a_worker_that_would_wait_for_its_weights(toy):
    x = torch.randn(2, 1024, WIDTH)
    room = WHOLE + 8 * x.nbytes
    model = toy(2, capacity=[room, room], upload_rate=1e4, layout="auto")
    step(model, x)
    assert model.executor.notes["layout"].startswith("batch=2")
    model = toy(2, capacity=[room, 4 * x.nbytes + WHOLE // 2], upload_rate=1e4, layout="auto")
    step(model, x)
    assert model.executor.notes["layout"].startswith("single") and "moving weights" in model.executor.notes["layout"]


def test_auto_splits_a_small_call_that_one_worker_cannot_hold(toy):
    x = torch.randn(1, 400, WIDTH)
    model = toy(2, capacity=[6 * x.nbytes + 2 * BLOCK] * 2, layout="auto")
    step(model, x)
    assert "on 2 of 2 workers" in model.executor.notes["layout"]


def test_a_job_that_fits_no_way_is_refused_before_any_weight_moves(toy):
    model = toy(2, capacity=[WHOLE, BLOCK])
    starts = model.executor.starts
    with pytest.raises(WorkerError, match=r"does not fit: rank 1 needs 0\.7 MB .* has 0\.3 MB free\. You can"):
        step(model)
    assert model.call("resident_bytes") == [0, 0] and model.executor.starts == starts


def test_after_running_out_of_memory_the_workers_keep_less_and_try_again(toy):
    model = toy(2, capacity=[2 * WHOLE] * 2, adapter="tests.core.runners:Greedy")
    assert all(uploaded >= BLOCKS * BLOCK for uploaded, _ in step(model))
    assert "ran out" in model.executor.notes["memory"] and not model.executor.last_error


class RecordingLink:
    name = "recording"

    def __init__(self):
        self.transfers = []

    def start(self, sends, recvs):
        self.transfers += [tensor for _, tensor in (*sends, *recvs)]
        return lambda: None

    def mark(self):
        return None


def odd_model():
    return torch.nn.Sequential(*(torch.nn.Linear(33, 33) for _ in range(4))).requires_grad_(False)


def test_shards_are_aligned_and_keep_off_the_link_that_attention_uses():
    model, for_attention, for_weights = odd_model(), RecordingLink(), RecordingLink()
    group = Group(for_attention, range(7), 2, torch.device("cpu"), weights_link=for_weights)
    manager = WeightManager(group, ModelWeights(model, list(model)))
    manager.shard(10**9)
    manager.idle_pass(lambda: None)
    assert for_weights.transfers and not for_attention.transfers
    assert {(tensor.storage_offset() % 256, tensor.numel() % 256) for tensor in for_weights.transfers} == {(0, 0)}


@pytest.mark.parametrize("sharded", [0, 10**9])
def test_a_patch_reloads_only_its_weight_and_leaves_the_stored_one_alone(sharded):
    model, plain, group, x = odd_model(), odd_model(), Group.alone(), torch.randn(33)
    plain.load_state_dict(model.state_dict())
    manager = WeightManager(group, ModelWeights(model, list(model)))

    def run(patches):
        group.traffic.reset()
        manager.set_edits(patches)
        manager.shard(sharded)
        with rigs.forced_copies():
            manager.place(10**9)
            with manager.running(lambda: None):
                return model(x), group.traffic.uploaded_bytes

    base, everything = run({})
    doubled, moved = run({"2.weight": WeightEdit("double", lambda: model[2].weight * 2)})
    assert (everything, moved) == (4 * 34 * 33 * 4, 33 * 33 * 4)
    assert run({"2.weight": WeightEdit("double", lambda: model[2].weight * 2)})[1] == 0
    assert torch.equal(run({})[0], base)
    plain[2].weight *= 2
    torch.testing.assert_close(doubled, plain(x))


def test_a_skipped_block_leaves_the_next_ones_their_own_weights():
    model, x = odd_model(), torch.randn(33)
    expected = model[3](model[0](x))
    manager = WeightManager(Group.alone(), ModelWeights(model, list(model)))
    manager.shard(33 * 33 * 4 * 2)
    with rigs.forced_copies():
        manager.place(0, keep_blocks=False)
        with manager.running(lambda: None):
            torch.testing.assert_close(model[3](model[0](x)), expected)
