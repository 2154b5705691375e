"""Choosing a kernel by device and need, and checking it against the reference before its first use."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import torch

from .kernels import KERNELS, Kernel, Need, Reference
from .partial import Partial, nothing_seen

KERNEL_NAMES = ("auto", *(kernel.name for kernel in KERNELS))

logger = logging.getLogger("splitreel")


class Kernels:
    """Runs each call on the first kernel that offers what the call needs.

    An `override` comes first. It must work for plain attention; a call that needs more than it offers (a bias, say)
    goes to the next kernel, and `report` is told. The `measured` names follow, the fastest on this device first.
    """

    def __init__(
        self,
        override: str = "auto",
        candidates: Sequence[Kernel] = KERNELS,
        check: bool = True,
        report: Callable[[str], None] = logger.debug,
        measured: Sequence[str] = (),
    ) -> None:
        self.override, self._check, self.report = override, check, report
        self._measured, places = measured, {name: place for place, name in enumerate(measured)}
        ranked = sorted(candidates, key=lambda kernel: places.get(kernel.name, len(places)))
        self._candidates = sorted(ranked, key=lambda kernel: kernel.name != override)
        self._chosen: dict[Need, tuple[Kernel, str]] = {}

    def preferring(self, kernel: Kernel) -> Kernels:
        """A chooser that tries `kernel` before all but the override, unless it gives way to measured ones."""
        if kernel.is_default and self._measured:
            return self
        return Kernels(self.override, [kernel, *self._candidates], self._check, self.report)

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        lse: bool = False,
        softcap: float | None = None,
    ) -> Partial:
        if q.numel() == 0 or k.numel() == 0:  # kernels disagree here, and torch's CPU operator kills the process
            return nothing_seen(q, lse)
        kernel, why = self.choose(Need(q.device, q.dtype, q.shape[-1], bias is not None, lse, bool(softcap)))
        self.report(why)
        return kernel(q, k, v, bias, lse, softcap or 0.0)

    def choose(self, need: Need) -> tuple[Kernel, str]:
        """The kernel for `need`, and a sentence that says why."""
        if need not in self._chosen:
            self._chosen[need] = self._search(need)
        return self._chosen[need]

    def _search(self, need: Need) -> tuple[Kernel, str]:
        passed_over: dict[str, list[str]] = {}
        for kernel in self._candidates:
            if kernel.name == "reference" != self.override:
                continue
            refusal = self._refusal(kernel, need)
            if refusal is None:
                reasons = [f"not {', '.join(names)}: {reason}" for reason, names in passed_over.items()]
                why = "; ".join(reasons) or self._why_first(kernel)
                return kernel, f"{kernel.name} ({why})"
            plain = Need(need.device, need.dtype, need.head_dim)
            if kernel.name == self.override and (need == plain or self._refusal(kernel, plain)):
                raise ValueError(f"The attention kernel {kernel.name} cannot run here: {refusal}. Set kernel to auto.")
            passed_over.setdefault(refusal, []).append(kernel.name)
        raise RuntimeError(f"No attention kernel works on {need.device}: {passed_over}. Check the driver and torch.")

    def _why_first(self, kernel: Kernel) -> str:
        if kernel.name == self.override:
            return "as asked"
        return f"measured faster than {', '.join(self._measured[1:])}" if self._measured[1:] else "the first choice"

    def _refusal(self, kernel: Kernel, need: Need) -> str | None:
        refusal = kernel.refusal(need)
        if refusal is None and self._check and (refusal := fault_of(kernel, need)):
            logger.warning("The attention kernel %s is passed over: %s", kernel.name, refusal)
        return refusal


def fault_of(kernel: Kernel, need: Need) -> str | None:
    """Run a small case with grouped heads and odd lengths, and say what went wrong."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(need.device, need.dtype)

    q, k, v = draw(2, 37, 4, need.head_dim), draw(2, 53, 2, need.head_dim), draw(2, 53, 2, need.head_dim)
    arguments = (q, k, v, draw(1, 1, 37, 53) if need.bias else None, need.lse, 1.5 if need.softcap else 0.0)
    expected = Reference()(*arguments)
    try:
        pairs = [pair for pair in zip(kernel(*arguments), expected, strict=True) if pair[1] is not None]
        error = torch.stack([(got.float() - want.float()).abs().max() for got, want in pairs]).max().item()  # type: ignore[union-attr]
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        return f"it failed its check ({type(failure).__name__}: {failure})"
    limit = max(kernel.tolerance, 5e-3 if need.dtype == torch.float32 else 6e-2)  # TF32 may be on
    return None if error <= limit else f"it failed its check (off by {error:.2g})"
