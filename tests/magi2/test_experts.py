"""How experts are shared out, and the grouped products against a loop over experts."""

from dataclasses import replace

import pytest
import torch

from splitreel.models.magi2.activation import choose_activation, plain_activation
from splitreel.models.magi2.config import PreviewConfig
from splitreel.models.magi2.experts import Experts, heads_of, is_expert_weight, share_experts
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
def test_the_shares_add_up_to_a_loop_over_experts(ranks, dtype, tolerance, device):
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


def test_operator_calls_do_not_depend_on_the_number_of_experts():
    calls = []
    for count in (4, 256):
        experts, vectors = random_experts(replace(SMALL, experts_per_head=count))
        with Meter() as meter:
            experts(0, vectors[:, 0], experts.route(vectors)[:, 0])
        calls.append(meter.calls)
    assert calls[0] == calls[1]
    assert calls[0]["_grouped_mm"] == 3 and "_local_scalar_dense" not in calls[0]


@pytest.mark.gpu
def test_a_gpu_gets_the_fused_activation():
    assert choose_activation(torch.device("cuda", 0), torch.bfloat16) is not plain_activation
