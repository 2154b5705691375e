"""How the released decoders are divided, on machines that are only described, and on tensors that hold no data."""

import dataclasses
from collections import defaultdict

import pytest
import torch

from splitreel.models.decode.driver import Tile, plan_for
from splitreel.models.diffusers_ltx.vae import EARLY, Decoder, layers_of
from splitreel.parallel.decode.layers import Level
from splitreel.parallel.decode.schedule import Extent, Footprint, Schedule, fastest, worth_gathering
from splitreel.parallel.decode.shares import Shares
from splitreel.parallel.group import Group
from splitreel.parallel.topology import Topology
from splitreel.workers.worker.context import WorkerContext

PCIE = Topology(1e14, 1e10, 5e-5, ("a",) * 8)
GIGABIT = dataclasses.replace(PCIE, hosts=("a",) * 2 + ("b",) * 6, host_bandwidth=1e8, host_latency=3e-4)
FOOTPRINT = Footprint(150_000, 3 * 32 * 32, 2)
VIDEO, TILE = Extent((16, 24), 121), Extent((16, 16), 57)
CLASSES = ["AutoencoderKLLTX2Video", "LTX2VideoDiffusionDecoderModel"]


@pytest.fixture(scope="module", params=CLASSES)
def decoder(request):
    return released(request.param).decoder


def released(name, ctx=None):
    source = {"class": name, "dtype": torch.bfloat16, "folder": None, "config": {}}
    return Decoder(ctx or WorkerContext.alone(), source)


def choice(decoder, extents, topology, room=80e9):
    schedule = fastest(layers_of(decoder), extents, FOOTPRINT, topology, room)
    return schedule.workers, schedule.is_shared


def test_a_video_is_shared_by_all_and_many_tiles_are_dealt_out(decoder):
    assert choice(decoder, [VIDEO], PCIE) == (8, True)
    assert choice(decoder, [TILE] * 24, PCIE) == (8, False)
    assert choice(decoder, [VIDEO] * 2, PCIE) == (8, True)


def test_a_worker_at_half_speed_gets_a_third_of_the_tiles_or_of_the_picture(decoder):
    unequal = dataclasses.replace(PCIE, hosts=("a",) * 2).slowed([1, 2])
    dealt, shared = (fastest(layers_of(decoder), each, FOOTPRINT, unequal, 80e9) for each in ([TILE] * 24, [VIDEO]))
    assert dealt.owners.count(1) == 8 and shared.shares[0].owned(1, 0).area == 16 * 24 / 3


def test_a_slow_workers_share_allows_for_its_halo():
    """With a halo of one cell, 14 + 6 columns end after 15, and 13 + 7 after 15.4."""
    assert Shares([Level(window=(3, 3), flops=1)], (1, 20), (1, 2), (1, 0.52)).owned(1, 0).shape == (1, 6)


def test_an_odd_latent_is_divided_evenly_from_the_second_level_on():
    shares = Shares([Level(), Level((2, 2))], (5, 11), (1, 2))
    assert [shares.owned(rank, level).shape[1] for level in (0, 1) for rank in (0, 1)] == [6, 5, 11, 11]


def test_a_small_picture_stays_on_one_worker(decoder):
    assert choice(decoder, [Extent((8, 8), 1)], PCIE) == (1, False)


def test_hosts_behind_a_slow_link_are_left_out_unless_their_memory_is_needed(decoder):
    assert choice(decoder, [VIDEO], GIGABIT) == (2, True)
    assert choice(decoder, [VIDEO], GIGABIT, room=1e9) == (8, True)


def test_early_stages_are_gathered_only_over_a_link_that_beats_repeating_them():
    layers = layers_of(released(CLASSES[1]).decoder, EARLY)
    shared, features = Schedule.shared(layers, [Extent((34, 60), 69)], 8), Footprint(0, 16 * 512, 2)
    assert [worth_gathering(layers, shared, features, topology) for topology in (PCIE, GIGABIT)] == [True, False]


class Unconnected(Group):
    """Notes the shapes of what would travel."""

    def subgroup(self, ranks):
        return self

    def share_numbers(self, *numbers):
        return [list(numbers)] * self.size

    def exchange(self, sends, recvs, name):
        for peer, tensor in sends.items():
            self.sent[self.rank, peer].append((tensor.shape, tensor.dtype, tensor.device))
        for peer, tensor in recvs.items():
            self.received[peer, self.rank].append((tensor.shape, tensor.dtype, tensor.device))
        return super().exchange({}, {}, name)


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.release
def test_a_released_decoder_on_eight_ranks_sends_what_its_peers_expect(name):
    """On the meta device, which like a GPU refuses tensors that were left on the CPU."""
    runner, meta = released(name), torch.device("meta")
    layers, latent = layers_of(runner.decoder), torch.zeros(1, 128, 16, 17, 30, dtype=torch.bfloat16)
    noise = [torch.zeros((), dtype=torch.bfloat16).expand(1, 3, 121, 544, 960)] if name == CLASSES[1] else []
    pieces = [Tile((17, 30), 121, latent, noise, {"args": (), "kwargs": {}})]
    schedule, pixels = Schedule.shared(layers, pieces, 8), []
    sent, received = defaultdict(list), defaultdict(list)
    for rank in range(8):
        group = Unconnected(None, range(8), rank, meta)
        group.sent, group.received = sent, received
        ctx = dataclasses.replace(
            WorkerContext.alone(), group=group, emit=lambda piece: pixels.append(piece[1].numel())
        )
        plan = plan_for(rank, pieces, schedule, 0)
        with torch.inference_mode():
            runner.decode(ctx, plan, weights=None, whole=None)
    assert sent == received and {device for messages in sent.values() for *_, device in messages} == {meta}
    assert sum(pixels) == 3 * 121 * 544 * 960
    assert schedule.shares[0].load < 0.18
