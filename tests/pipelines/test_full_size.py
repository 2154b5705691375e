"""LTX-2.5's released width at 1280x704x121, on the meta device, where reading a value on the host would fail."""

import diffusers
import pytest
import torch
from torch.overrides import TorchFunctionMode

from splitreel.benchmarks.allocator import CountingAllocator
from splitreel.models.diffusers_ltx import inputs
from splitreel.models.diffusers_ltx.adapter import SplitTransformer
from splitreel.parallel.attention.chooser import Kernels
from splitreel.parallel.attention.partial import nothing_seen
from splitreel.parallel.attention.split import SplitAttention
from splitreel.parallel.group import Group
from splitreel.parallel.layout import Layout, Mesh
from support import tiny_pipelines
from support.lagging_link import LaggingLink
from support.magi2_dry import Meter, lone_rank

BLOCKS, WIDTH, TOKENS = 2, 4096, 16 * 22 * 40
RELEASED = {"num_attention_heads": 32, "attention_head_dim": 128, "cross_attention_dim": WIDTH, "num_layers": BLOCKS}
RELEASED |= {"audio_num_attention_heads": 32, "audio_attention_head_dim": 64, "audio_cross_attention_dim": 2048}


class Fused(TorchFunctionMode):
    """Attention that holds no scores, as on a GPU. On the meta device torch would."""

    flops = 0

    def kernel(self, q, k, v, bias=None, *, lse=False, softcap=None):
        self.flops += 4 * q.numel() * k.shape[1]
        return nothing_seen(q, lse)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.nn.functional.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        return self.kernel(*(kwargs[name].transpose(1, 2) for name in ("query", "key", "value"))).out.transpose(1, 2)


def released_call(from_image=False):
    config = tiny_pipelines.build_transformer("ltx-2.5").config
    with torch.device("meta"):
        model = diffusers.LTX2VideoTransformer3DModel.from_config(config, **RELEASED).bfloat16().requires_grad_(False)
        shapes = {
            "hidden_states": (TOKENS, config.in_channels),
            "audio_hidden_states": (126, config.audio_in_channels),
            "encoder_hidden_states": (1024, WIDTH),
            "audio_encoder_hidden_states": (1024, 2048),
        }
        arguments = {name: torch.empty(1, *shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
        sigma = torch.empty(1)
        arguments |= {"timestep": torch.empty(1, TOKENS) if from_image else sigma, "audio_timestep": sigma}
    arguments |= {"sigma": sigma, "num_frames": 16, "height": 22, "width": 40, "audio_num_frames": 126}
    arguments["use_cross_timestep"] = True
    return model, arguments


def first_rank(layout):
    """What it computed, and what it sent."""
    (model, arguments), group = released_call(), lone_rank(layout.workers, "meta")
    with Meter("meta") as meter, Fused() as fused:
        SplitTransformer(model)(arguments, SplitAttention(Mesh.of(group, layout), TOKENS, fused.kernel))
    meter.flops += fused.flops
    return meter, group.traffic.bytes_sent


def test_little_is_repeated_on_eight_ranks():
    whole, (share, sent) = first_rank(Layout())[0], first_rank(Layout(ulysses=8))
    assert whole.flops / share.flops > 7.4
    video = sum(sent.values()) - sent["replicated"]
    assert video == BLOCKS * 4 * (TOKENS // 8) * (WIDTH * 7 // 8) * 2  # Q, K, V and the result, in two bytes


@pytest.mark.parametrize("from_image", [False, True], ids=["text", "image"])
@pytest.mark.parametrize(
    "layout", [Layout(), Layout(ulysses=8), Layout(ring=2, ulysses=4), Layout(ring=2, relay=True)], ids=str
)
def test_the_memory_that_is_set_aside_is_enough(layout, from_image):
    model, arguments = released_call(from_image)
    mesh = Mesh.of(Group(LaggingLink(), range(layout.workers), 0, torch.device("meta")), layout)
    with torch.inference_mode(), CountingAllocator() as allocator:
        SplitTransformer(model)(arguments, SplitAttention(mesh, TOKENS, Kernels(check=False)))
    assert allocator.peak <= inputs.activation_bytes(model.config, arguments, layout) <= 1.25 * allocator.peak
