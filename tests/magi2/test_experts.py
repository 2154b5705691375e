"""How experts are shared out, and the grouped products against a loop over experts."""

from dataclasses import replace

import pytest
import torch

from splitreel.models.magi2.activation import choose_activation, plain_activation
from splitreel.models.magi2.config import PreviewConfig
from splitreel.models.magi2.experts import Experts, heads_of, is_expert_weight, share_experts, share_experts_by_speed
from splitreel.models.magi2.preview import ExpertMlp
from support.magi2_dry import Meter

SMALL = PreviewConfig(width=48, num_expert_heads=3, experts_per_head=10, top_k=3, expert_width=24)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def random_experts(config, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    experts = Experts(config, range(config.num_experts), dtype)
    for parameter in experts.parameters():
        parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.3)
    return experts, torch.randn(37, config.num_expert_heads, config.expert_head_dim, generator=generator).to(dtype)


def looped(experts, vectors, routes):
    result = torch.zeros(vectors.shape)
    for token, head, choice in torch.ones(*vectors.shape[:2], routes.shape[3]).nonzero().tolist():
        index, weight = routes[token, head, :, choice].tolist()
        row, vector = head * experts.config.experts_per_head + int(index), vectors[token, head].float()
        hidden = plain_activation(vector @ experts.W_gate[row].float(), vector @ experts.W_up[row].float())
        result[token, head] += weight * hidden @ experts.W_down[row].float()
    return result


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5, 6, 7, 8, 12, 16])
def test_released_expert_bytes_are_within_five_percent_of_an_even_share(ranks):
    shares = share_experts(PreviewConfig(), ranks)
    assert [row for share in shares for row in share] == list(range(12 * 256))
    for share in shares:
        with torch.device("meta"):
            layer = ExpertMlp(PreviewConfig(), share, torch.bfloat16)
        held = sum(p.nbytes for name, p in layer.named_parameters() if is_expert_weight(name))
        assert held == pytest.approx(6.04e9 / ranks, rel=0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("ranks", [1, 4, 31])
@pytest.mark.parametrize("grouped", [False, True], ids=["batched", "grouped"])
def test_the_shares_add_up_to_a_loop_over_experts(ranks, dtype, tolerance, device, grouped, monkeypatch):
    monkeypatch.setattr("splitreel.models.magi2.experts.has_grouped_kernel", lambda device: grouped)
    whole, vectors = random_experts(SMALL, dtype)
    routes = whole.route(vectors)
    total = torch.zeros(vectors.shape)
    for share in share_experts(SMALL, ranks):
        part = Experts(SMALL, share, dtype).to(device)
        state = whole.state_dict()
        part.load_state_dict({k: t[share.start : share.stop] if is_expert_weight(k) else t for k, t in state.items()})
        for head in heads_of(SMALL, share):
            inputs = head, vectors[:, head].to(device), routes[:, head].to(device)
            assert torch.equal(part(*inputs), part(*inputs))
            total[:, head] += part(*inputs).cpu()
    expected = looped(whole, vectors, routes)
    assert (total - expected).norm() <= tolerance * expected.norm()


def launches(config, tokens):
    experts, _ = random_experts(config)
    vectors = torch.randn(tokens, config.num_expert_heads, config.expert_head_dim)
    routes = experts.route(vectors)
    with Meter() as meter:
        experts(0, vectors[:, 0], routes[:, 0])
    return meter.calls


def test_a_grouped_kernel_takes_the_same_calls_for_any_number_of_experts(monkeypatch):
    monkeypatch.setattr("splitreel.models.magi2.experts.has_grouped_kernel", lambda device: True)
    few, many = (launches(replace(SMALL, experts_per_head=count), 37) for count in (4, 256))
    assert few == many and few["_grouped_mm"] == 3 and "_local_scalar_dense" not in few


def test_without_one_a_layer_takes_a_tenth_of_the_products_of_a_loop():
    """At the released number of heads and experts, with a router that is far less balanced than a trained one."""
    config = replace(SMALL, width=192, num_expert_heads=12, experts_per_head=256, top_k=6)
    calls = launches(config, 1000)
    assert "_grouped_mm" not in calls and 0 < 12 * calls["bmm"] <= 3 * config.num_experts / 10


@pytest.mark.parametrize(
    ("speeds", "rooms", "counts"),
    [
        ([1, 1, 1], [1, 1, 1], [10, 10, 10]),
        ([2, 1], [1, 1], [20, 10]),
        ([2, 1], [0.5, 1], [15, 15]),
        ([3, 2, 1], [0.2, 0.5, 1], [6, 15, 9]),
        ([2, 1], [0.1, 0.3], [15, 15]),  # they must be streamed in any case
    ],
)
def test_experts_follow_speed_as_far_as_memory_allows(speeds, rooms, counts):
    assert [len(share) for share in share_experts_by_speed(SMALL, speeds, rooms)] == counts


@pytest.mark.gpu
def test_a_gpu_gets_the_fused_activation():
    assert choose_activation(torch.device("cuda", 0), torch.bfloat16) is not plain_activation
