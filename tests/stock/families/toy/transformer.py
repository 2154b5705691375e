"""A whole family in one file: ComfyUI's Kandinsky 5, without other packs' patches."""

import comfy.ops
import torch
from comfy.ldm.kandinsky5.model import Kandinsky5

from splitreel.comfyui.family import Family, Part, SplitPlan, randomise
from splitreel.comfyui.step import Step
from splitreel.parallel.estimate import Workload


class Toy(Family):
    @staticmethod
    def serves(network):
        return type(network) is Kandinsky5

    def __init__(self, network):
        super().__init__(network)
        self.blocks = list(network.visual_transformer_blocks)
        self.widest_layer = self.blocks[0].feed_forward.out_layer

    def plan(self):
        parts = dict.fromkeys(self.blocks, Part("visual_embed", {"freqs": Step.own}, is_block=True))
        parts |= {block.self_attention: Part("x", {"freqs": Step.own}, Step.self_attention) for block in self.blocks}
        gather = (self.blocks[-1], "forward", lambda step, block, *args, **kwargs: step.gather(block(*args, **kwargs)))
        return SplitPlan(parts, [gather])

    def workload(self, arguments):
        x, width = arguments["x"], self.network.model_dim
        return Workload(len(x), x[0, 0].numel() // 4, width // 64, 64, len(self.blocks), 24 * width**2, 4)

    def activation_bytes(self, arguments, layout):
        return 16 * 4 * self.network.model_dim * self.workload(arguments).own_tokens(layout)

    def tiny(self, num_ranks):
        return tiny_network(), self.small_call({}, num_ranks)

    def small_call(self, arguments, num_ranks):
        generator = torch.Generator().manual_seed(0)
        shapes = {"x": (2, 33, 3, 2, 2 * num_ranks + 2), "context": (2, 5, 3584), "y": (2, 768), "timestep": (2,)}
        call = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
        return call | {"transformer_options": {}}


def tiny_network():
    sizes = {"model_dim": 128, "ff_dim": 64, "time_dim": 32, "num_text_blocks": 1, "num_visual_blocks": 2}
    return randomise(Kandinsky5(**sizes, dtype=torch.float32, operations=comfy.ops.disable_weight_init))
