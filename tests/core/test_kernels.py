"""Each kernel against the definition, and the choice between them."""

import sys
import time
from types import SimpleNamespace

import pytest
import torch

from splitreel.models.magi2.layers import rotate
from splitreel.parallel.attention.chooser import Kernels
from splitreel.parallel.attention.kernels import (
    KERNELS,
    Chunked,
    Cudnn,
    FlashAttention,
    Need,
    Reference,
    Sage,
    TorchFused,
)
from splitreel.workers.worker.profile import fastest_kernels

CPU = torch.device("cpu")


class Careless(TorchFused):
    name = "careless"

    def __call__(self, q, k, v, bias, lse, softcap):
        return super().__call__(q, k, v, None, lse, softcap)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("bias", "softcap"), [(False, 0.0), (True, 0.0), (False, 3.0)])
def test_every_kernel_that_accepts_a_call_equals_the_definition(device, dtype, bias, softcap, monkeypatch):
    monkeypatch.setattr(Chunked, "scores_at_once", 50_000)
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, n, heads, 64, device=device).to(dtype) for n, heads in [(131, 6), (257, 2), (257, 2)])
    arguments = q, k, v, torch.randn(1, 1, 131, 257, device=device).to(dtype) if bias else None, True, softcap
    expected = Reference()(*arguments)
    willing = [k for k in KERNELS[:-1] if k.refusal(Need(q.device, dtype, 64, bias, True, bool(softcap))) is None]
    assert willing
    for kernel in willing:
        limit = 2e-3 if dtype == torch.float32 else 3e-2
        torch.testing.assert_close(kernel(*arguments), expected, atol=limit, rtol=0, msg=kernel.name)


def test_a_kernel_that_lacks_what_a_call_needs_is_never_chosen():
    kernels = Kernels("torch")
    assert kernels.choose(Need(CPU, torch.float32, 16, lse=True))[0].name == "torch"
    kernel, why = kernels.choose(Need(CPU, torch.float32, 16, softcap=True))
    assert kernel.name == "chunked" and "not torch: it has no soft cap" in why


def test_a_kernel_that_fails_its_check_is_passed_over_and_says_so():
    kernels = Kernels(candidates=[Careless(), TorchFused()])
    assert kernels.choose(Need(CPU, torch.float32, 16))[0].name == "careless"
    kernel, why = kernels.choose(Need(CPU, torch.float32, 16, bias=True))
    assert kernel.name == "torch" and "not careless: it failed its check" in why


def test_an_override_that_cannot_run_is_refused():
    with pytest.raises(ValueError, match=r"flash2 cannot run here: it needs a GPU. Set kernel to auto"):
        Kernels("flash2").choose(Need(CPU, torch.float32, 16))


def flash_3(build):
    def result(q, k, v, softcap=0.0):
        out, lse = Reference()(q, k, v, None, True, softcap)
        return out, lse.transpose(1, 2)

    def on_request(q, k, v, softcap=0.0, return_attn_probs=False):
        return result(q, k, v, softcap) if return_attn_probs else result(q, k, v, softcap)[0]

    return {"always": result, "on request": on_request, "never": lambda q, k, v, softcap=0.0: result(q, k, v)[0]}[build]


@pytest.mark.parametrize("build", ["always", "on request", "never"])
def test_every_build_of_flash_attention_3_serves_what_it_can(build):
    kernel = FlashAttention("flash3", ["flash_attn_interface"], "return_attn_probs", range(9, 10))
    kernel._function = flash_3(build)
    q, k, v = torch.randn(3, 1, 9, 2, 16)
    refusal = kernel._why_no_lse(Need(CPU, torch.float32, 16, lse=True))
    assert refusal == ("this build gives no log-sum-exp" if build == "never" else None)
    for lse in {False, refusal is None}:
        torch.testing.assert_close(kernel(q, k, v, None, lse, 0.0), Reference()(q, k, v, None, lse, 0.0))


@pytest.mark.parametrize("module", ["flash_attn_3.flash_attn_interface", "flash_attn_interface"])
def test_flash_attention_3_is_found_under_either_import_path(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(flash_attn_func=len))
    assert FlashAttention("flash3", KERNELS[0]._modules, "", range(0))._function is len


def test_sage_attention_serves_a_ring_from_the_version_that_gives_log_sum_exp():
    def version_2(q, k, v, tensor_layout="HND", return_lse=False, **_):
        assert tensor_layout == "NHD" and return_lse
        out, lse = Reference()(q, k, v, None, True, 0.0)
        return out, lse.transpose(1, 2)

    def chosen(sageattn):
        return Kernels().preferring(Sage(sageattn)).choose(Need(CPU, torch.float32, 16, lse=True))

    assert chosen(version_2)[0].name == "sage"
    assert "not sage: SageAttention gives log-sum-exp from version 2 on" in chosen(lambda q, k, v, **_: q)[1]


class Slow(TorchFused):
    name = "slow"

    def __call__(self, *arguments):
        time.sleep(0.2)
        return super().__call__(*arguments)


class Wrong(TorchFused):
    name = "wrong"

    def __call__(self, q, *_):
        return q, None


def test_the_fastest_kernel_that_is_right_comes_first_but_after_a_users_choice():
    candidates = [Wrong(), Slow(), Cudnn(), TorchFused()]
    measured, need = fastest_kernels(CPU, candidates), Need(CPU, torch.float32, 16)
    assert measured == ["torch", "slow", "wrong"]
    kernels, own = Kernels(candidates=candidates, measured=measured), Careless()
    assert kernels.choose(need)[1] == "torch (measured faster than slow, wrong)"
    assert Kernels("slow", candidates, measured=measured).choose(need)[0].name == "slow"
    assert kernels.preferring(own).choose(need)[0] is own
    own.is_default = True
    assert kernels.preferring(own).choose(need)[0].name == "torch"


def test_cudnn_gives_its_sums_in_our_order(monkeypatch):
    """Shapes only, from torch's own description of the operator. The values are checked on a GPU, above."""
    monkeypatch.setattr("splitreel.parallel.attention.kernels._cudnn_takes", lambda *_: True)
    q, k = (torch.empty(2, n, heads, 64, dtype=torch.bfloat16, device="meta") for n, heads in [(131, 6), (257, 2)])
    out, lse = Cudnn()(q, k, k, None, True, 0.0)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, (2, 131, 6), torch.float32)


@pytest.mark.parametrize("interleaved", [False, True])
def test_partial_rope_is_a_complex_rotation_of_the_leading_channels(interleaved):
    x, angles = torch.randn(5, 2, 10), torch.randn(5, 1, 3)
    real, imaginary = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.polar(torch.ones(()), angles)
    expected = x.clone()
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    torch.testing.assert_close(rotate(x, angles.cos(), angles.sin(), interleaved), expected)
