"""Lets fake CUDA tensors be indexed and copied where torch has no CUDA, or the machine no driver."""

from contextlib import ExitStack

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


class WithoutDriver(TorchFunctionMode):
    """Some of a tensor's methods ask the driver for the present device. For those, fake tensors pass as the host's."""

    GUARDED = ("__getitem__", "__setitem__", "__invert__", "contiguous", "copy_", "to")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") not in self.GUARDED:
            return func(*args, **kwargs)
        on_device = [leaf for leaf in tree_leaves(args) if isinstance(leaf, FakeTensor) and leaf.is_cuda]
        if not on_device or on_device[0] is not args[0]:
            return func(*args, **kwargs)
        with ExitStack() as stack:
            for tensor in on_device:
                tensor.fake_device = CPU
                stack.callback(setattr, tensor, "fake_device", CUDA)
            result = func(*tree_map_only(torch.device, lambda _: CPU, args), **kwargs)
        if result is not None:
            result.fake_device = CUDA
        return result


class MathAttention(TorchFunctionMode):
    """A CUDA build of torch asks the driver which attention kernel suits. A CPU build takes this one."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.scaled_dot_product_attention and args[0].is_cuda:
            return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs or {})[0]
        return func(*args, **kwargs or {})
