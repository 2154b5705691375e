"""The tile engine, with no model: assignment, order, cancelling and running out of memory."""

import itertools
import random
import time
from contextlib import closing

import pytest
import torch

from splitreel.models.decode.runner import in_order, run_tiles
from splitreel.parallel.decode.halo import DoesNotFit
from splitreel.parallel.decode.schedule import assign
from splitreel.workers.caller.model_handle import ModelHandle
from splitreel.workers.worker.context import ModelRunner


class Numbers(ModelRunner):
    """Tile i is [i, rank]."""

    def __init__(self, ctx, source):
        self.computed = 0

    def tiles(self, ctx, costs, seconds=None, too_large=None):
        def compute(index):
            time.sleep(seconds[index] if seconds else 0)
            self.computed += 1
            return (
                torch.empty(2**60, dtype=torch.uint8) if index == too_large else torch.tensor([index, ctx.group.rank])
            )

        self.computed = 0
        run_tiles(ctx, assign(costs, ctx.group.size), compute)

    def count(self, ctx):
        return self.computed


def numbers(parallel_config):
    return ModelHandle(parallel_config, "tests.decode.test_tiles:Numbers", None)


def busiest(costs, owners):
    return max(sum(cost for cost, owner in zip(costs, owners, strict=True) if owner == rank) for rank in owners)


def test_assignment_is_close_to_the_best_possible():
    rng = random.Random(0)
    for _ in range(40):
        count = rng.choice([2, 3])
        costs = [rng.choice([1, 2, 3, 5, 8, 16]) for _ in range(rng.randint(1, 7))]
        best = min(busiest(costs, owners) for owners in itertools.product(range(count), repeat=len(costs)))
        assert busiest(costs, assign(costs, count)) <= 1.1 * best


def test_assignment_corrects_the_greedy_choice_and_deals_equal_tiles_in_turn():
    assert busiest([3, 3, 2, 2, 2], assign([3, 3, 2, 2, 2], 2)) == 6
    assert assign([1] * 7, 3) == [0, 1, 2, 0, 1, 2, 0]


def test_every_order_of_arrival_gives_plan_order():
    for arrival in itertools.permutations(range(4)):
        assert [int(tile) for tile in in_order((0, (i, torch.tensor(i))) for i in arrival)] == [0, 1, 2, 3]


@pytest.mark.parametrize("costs", [[1], [1, 1], [4, 1, 1, 2, 2, 1, 1]])
def test_tiles_come_in_order_from_their_owners_though_the_first_is_slowest(workers, costs):
    handle = numbers(workers(3))
    seconds = [0.1] + [0] * len(costs)
    tiles = [tile.tolist() for tile in in_order(handle.stream("tiles", {"costs": costs, "seconds": seconds}))]
    assert tiles == [[index, owner] for index, owner in enumerate(assign(costs, 3))]
    assert [cost["checkpoints"] for cost in handle.costs] == [len(costs)] * 3


def test_leaving_early_stops_the_workers_and_keeps_them(workers):
    handle = numbers(workers(2))
    with closing(handle.stream("tiles", {"costs": [1] * 400, "seconds": [0.05] * 400})) as stream:
        next(in_order(stream))
    assert 0 < sum(handle.call("count")) < 200


def test_a_tile_that_does_not_fit_keeps_the_workers(workers):
    handle = numbers(workers(2))
    stream = handle.stream("tiles", {"costs": [1] * 4, "too_large": 3})
    with closing(stream), pytest.raises(DoesNotFit, match=r"rank 1 .* smaller tiles"):
        list(in_order(stream))
    assert handle.call("count")[1] == 2
