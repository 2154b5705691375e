"""What the host does in a warm step of the released LTX-2.5, on fake CUDA tensors. Runs inside ComfyUI."""

from collections import Counter
from contextlib import contextmanager

import torch
from stock.full_size import CUDA, as_on_a_gpu, fake_rank
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from splitreel.comfyui.families.ltx import tiny
from splitreel.comfyui.families.ltx.transformer import Ltx
from splitreel.comfyui.worker.captured import Call, CapturedBlocks
from splitreel.comfyui.worker.splitter import Splitter
from splitreel.parallel import graphs
from splitreel.parallel.attention.chooser import Kernels
from splitreel.parallel.hooks import replaced
from splitreel.parallel.layout import Layout, Mesh


class Host(TorchDispatchMode):
    """Counts launches, and copies between host and device, which wait. Reading a fake tensor's value raises.

    It also records graphs, whose replay is one launch.
    """

    held_bytes = 0
    is_on_device = False  # whatever the tensors say

    def __init__(self):
        super().__init__()
        self.sections = [Counter()]

    def next_section(self, *_):
        self.sections.append(Counter())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if func.namespace in ("prim", "c10d") or func.is_view or "empty" in name or "view" in name:
            return result
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        if self.is_on_device or any(tensor.is_cuda for tensor in tensors):
            crosses = "copy" in name and not self.is_on_device and any(tensor.is_cpu for tensor in tensors)
            self.sections[-1]["syncs" if crosses else "launches"] += 1
        return result

    @contextmanager
    def recording(self, add):
        with replaced(self, "sections", [counts := Counter()]):
            yield
        assert not counts["syncs"]
        if counts["launches"]:
            add(lambda: self.sections[-1].update(["launches"]))

    def borrow(self, tensor):
        return tensor


class Driverless(TorchFunctionMode):
    """A few methods select the tensor's device, which takes a driver. Within one device, they run as on the host."""

    def __init__(self, host):
        super().__init__()
        self._host = host

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in ("__getitem__", "__setitem__", "contiguous", "copy_", "to"):
            return func(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        devices = [getattr(leaf, "device", leaf) for leaf in leaves if isinstance(leaf, (torch.Tensor, torch.device))]
        if any(device.type != "cuda" for device in devices):
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        _label(tensors, torch.device("cpu"))
        with replaced(self._host, "is_on_device", True):
            result = func(*args, **kwargs)
        _label([*tensors, result], CUDA)
        return result


def _label(tensors, device):
    for tensor in tensors:
        if tensor is not None:
            tensor.fake_device = device


def counts(layout, rank, with_graphs=False):
    """At 640x352x121. "block" is the second of two, and "outside" is what comes before and after them."""
    layout, host, captured = Layout.parse(layout) if layout else Layout(), Host(), CapturedBlocks()
    with fake_rank(rank, layout.workers) as group, Driverless(host):
        changes = tiny.FULL_SIZE | {"num_layers": 2, "connector_num_layers": 1}
        family = Ltx(tiny.empty_transformer("2.5", torch.bfloat16, CUDA, **changes))
        splitter, kernels, mesh = Splitter(family), Kernels("torch", check=False), Mesh.of(group, layout)
        shapes = [(1, 128, 16, 11, 20), (1, 8, 126, 16), (1, 1024, tiny.text_width(family.network))]
        video, audio, text = (torch.empty(shape, dtype=torch.bfloat16, device=CUDA) for shape in shapes)
        sigma = torch.empty(1, device=CUDA)
        call = {"x": [video, audio], "timestep": sigma, "a_timestep": sigma, "context": text, "attention_mask": None}
        for block in family.blocks:
            block.register_forward_pre_hook(host.next_section, prepend=True)
        family.blocks[-1].register_forward_hook(host.next_section)
        with replaced(graphs, "recorder_for", lambda _: host), replaced(graphs, "same_bits", lambda *_: True), host:
            for _ in range(4 if with_graphs else 1):
                host.sections = [Counter()]
                group.traffic.reset()
                inputs = call | {"transformer_options": {"optimized_attention_override": as_on_a_gpu}}
                with captured.applied(splitter, Call(CUDA, None, share_saved=float(with_graphs))):
                    splitter.run(inputs, mesh, kernels) if layout.workers > 1 else family.forward(inputs)
        before, _, block, after = host.sections
        exchanges = sum(group.traffic.collectives.values())
        return {"block": block, "outside": before + after, "exchanges": exchanges, "fault": captured.fault}
