"""Every exchange against attention written out in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from splitreel.parallel.layout import Layout
from splitreel.workers.caller.model_handle import ModelHandle

SEEDED = settings(max_examples=40, derandomize=True, deadline=None, database=None)
LAYOUTS = [
    "ulysses=2",
    "ulysses=3 chunks=2",
    "ulysses=4",
    "ulysses=4 chunks=3",
    "ring=2",
    "ring=4 chunks=3",
    "ring=3 chunks=2 relay",
    "ring=2 ulysses=2 chunks=2",
    "batch=2 ulysses=2",
]
TOKENS = st.sampled_from([1, 2, 3, 5, 7, 13, 16, 31, 97])
HEADS = st.sampled_from([(1, 1), (2, 2), (3, 1), (5, 5), (6, 2), (8, 4), (12, 3)])


def plain_attention(q, k, v, bias=None, sinks=None, softcap=None):
    k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], 2).double() for t in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k) / q.shape[-1] ** 0.5
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if bias is not None:
        scores = scores + bias
    if sinks is not None:
        scores = torch.cat([scores, sinks.T[None, :, None].expand(*scores.shape[:3], -1)], -1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., : k.shape[1]], v).float()


def draw_qkv(queries, keys, heads, seed, batch=2):
    torch.manual_seed(seed)
    return [torch.randn(batch, n, h, 8) for n, h in [(queries, heads[0]), (keys, heads[1]), (keys, heads[1])]]


@pytest.fixture
def attention(workers):
    return lambda count, kernel="auto": ModelHandle(workers(count, kernel=kernel), "tests.core.runners:Attention", {})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.release_except("chunks=2")
def test_self_attention_equals_plain_attention_with_any_shares(attention, layout):
    @SEEDED
    @given(TOKENS, HEADS, st.sampled_from(["full", "packed", "bias"]), st.integers(0, 2), st.booleans(), st.data())
    def check(tokens, heads, pattern, num_sinks, capped, data):
        q, k, v = draw_qkv(tokens, tokens, heads, data.draw(st.integers(0, 99)))
        options = {"sinks": torch.randn(num_sinks, heads[0]) if num_sinks else None, "softcap": 2.0 if capped else None}
        arguments, dense, cut = {}, None, data.draw(st.integers(1, tokens))
        if pattern == "packed":
            arguments["lengths"] = [cut, 0, tokens - cut]
            sample = torch.arange(tokens) >= cut
            dense = torch.where(sample[:, None] == sample, 0.0, -torch.inf)
        elif pattern == "bias":
            bias = arguments["bias"] = torch.randn(1, 1, tokens - cut + 1, tokens)
            bias[..., : tokens // 2] = torch.finfo(torch.float32).min  # whole ranks' keys are hidden
            dense = torch.cat([bias[:, :, :1].expand(1, 1, cut, tokens), bias[:, :, 1:]], 2)
        size = Layout.parse(layout).workers
        shares = data.draw(st.lists(st.sampled_from([1, 1, 2, 7, 90]), min_size=size, max_size=size))
        uneven = f"{layout} shares={':'.join(map(str, shares))}"
        kernel = data.draw(st.sampled_from(["auto", "torch", "chunked", "reference"]))
        results = attention(4, kernel).call(
            "self_attention", {"layout": uneven, "q": q, "k": k, "v": v, **arguments, **options}
        )
        got = torch.cat(results[::2]) if "batch" in layout else results[0]
        torch.testing.assert_close(got, plain_attention(q, k, v, dense, **options), atol=1e-5, rtol=0)

    check()


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_replicated_queries_equal_plain_attention_and_are_identical_on_all_ranks(attention, count):
    @SEEDED
    @given(TOKENS, TOKENS, HEADS, st.integers(0, 99))
    def check(queries, keys, heads, seed):
        q, k, v = draw_qkv(queries, keys, heads, seed)
        results = attention(count).call("replicated", {"q": q, "k": k, "v": v})
        torch.testing.assert_close(results[0], plain_attention(q, k, v), atol=1e-5, rtol=0)
        assert all(torch.equal(result, results[0]) for result in results)

    check()


@pytest.mark.parametrize("layout", ["ulysses=3", "ring=3"])
def test_bfloat16(attention, layout):
    q, k, v = (t.bfloat16() for t in draw_qkv(31, 31, (8, 4), 0))
    got = attention(3).call("self_attention", {"layout": layout, "q": q, "k": k, "v": v})[0]
    assert got.dtype == torch.bfloat16
    torch.testing.assert_close(got.float(), plain_attention(q, k, v), atol=3e-2, rtol=0)


def test_ulysses_takes_two_collectives_and_the_bytes_of_the_formula(attention):
    q, k, v = draw_qkv(32, 32, (8, 4), 0, batch=1)
    handle = attention(4)
    handle.call("self_attention", {"layout": "ulysses=4", "q": q, "k": k, "v": v})
    one_head = 8 * 8 * 4  # a rank's tokens x channels x bytes
    for cost in handle.costs:
        assert cost["collectives"] == {"ulysses_in": 1, "ulysses_out": 1, "gather": 1}
        assert cost["bytes_sent"]["ulysses_in"] == 3 * (2 + 1 + 1) * one_head
        assert cost["bytes_sent"]["ulysses_out"] == 3 * 2 * one_head
