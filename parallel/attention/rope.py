"""Rotary position embedding on the leading channels of each head."""

from __future__ import annotations

import torch


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
    """Rotate the first 2n channels of `x` by n angles, and pass the rest through.

    `cos` and `sin` broadcast against [..., n]. Channel j pairs with j + n, or 2j with 2j + 1 when interleaved.
    """
    count = cos.shape[-1]
    if interleaved:
        first, second = x[..., 0 : 2 * count : 2], x[..., 1 : 2 * count : 2]
    else:
        first, second = x[..., :count], x[..., count : 2 * count]
    turned = [first * cos - second * sin, second * cos + first * sin]
    if interleaved:
        turned = [torch.stack(turned, -1).flatten(-2)]
    return torch.cat([*(part.to(x.dtype) for part in turned), x[..., 2 * count :]], -1)
