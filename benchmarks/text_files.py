"""Small random text encoders, in files that ComfyUI's stock loader accepts.

ComfyUI tells an encoder by a few of its tensors, and then takes the released sizes unless the loader's options give
others. So these files hold those tensors as decoys, and their own sizes as metadata for `prompt_nodes.load_clip`.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import comfy.ops
import torch
from comfy.text_encoders import llama, lt, minimax, t5

from ..comfyui.families.ltx.tiny import randomise
from .ltx_files import Tensors, save, weights_of
from .synthetic import write_checkpoint

_FOLDER = Path(t5.__file__).parent
_VOCABULARY = 32128  # that of the one SentencePiece model among ComfyUI's files


def write_umt5(path: Path, width: int, layers: int) -> None:
    """Wan's. The released one has a `width` of 4096, and 24 layers."""
    sizes = {"d_model": width, "d_ff": width * 5 // 2, "num_heads": width // 16, "d_kv": 16, "num_layers": layers}
    sizes["vocab_size"] = _VOCABULARY
    config = json.loads((_FOLDER / "umt5_config_xxl.json").read_text()) | sizes
    weights = weights_of(randomise(t5.T5(config, torch.float32, "cpu", comfy.ops.manual_cast)), "")
    for name in weights:
        if name.endswith(".q.weight"):  # T5's attention does not scale its scores
            weights[name] /= 4
    weights["encoder.block.23.layer.1.DenseReluDense.wi_1.weight"] = torch.zeros(10240, 1)
    _save(path, weights, "WAN", {"umt5xxl_model_config": sizes})


def write_gemma(path: Path, projection_path: Path, width: int, layers: int, outputs: tuple[int, int]) -> None:
    """LTX-2's, and its projection for video and audio. The released one has a `width` of 3840, and 48 layers."""
    heads = max(width // 480, 1)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 2 * heads, "num_key_value_heads": heads, "vocab_size": _VOCABULARY}
    model = llama.Llama2_(llama.Gemma3_12B_Config(**sizes), "cpu", torch.float32, comfy.ops.manual_cast)
    decoys = {f"model.layers.{name}.weight": torch.zeros(1) for name in ("47.self_attn.q_norm", "5.self_attn.v_proj")}
    _save(path, decoys | weights_of(randomise(model), "model."), "LTXV", {"_model_config": sizes})
    projection = lt.DualLinearProjection(width * (layers + 1), *outputs, operations=comfy.ops.manual_cast)
    save(projection_path, weights_of(randomise(projection), "text_embedding_projection."), {})


def write_qwen(path: Path, width: int, layers: int) -> None:
    """H3's. The released one has a `width` of 5120, and 50 layers.

    No option sizes its vision tower. All but the first of that tower's blocks are holes, and pass their input on.
    """
    heads = max(width // 640, 1)
    sizes = {"hidden_size": width, "intermediate_size": 5 * width, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": min(8 * heads, width // 32), "num_key_value_heads": heads}
    layout = minimax.MiniMaxQwen3VL(sizes, torch.bfloat16, "meta", comfy.ops.manual_cast).state_dict()
    layout.setdefault("model.layers.49.self_attn.q_proj.weight", torch.zeros(1))
    generator = torch.Generator().manual_seed(0)

    def values(name: str, like: torch.Tensor) -> torch.Tensor | None:
        if name.startswith("visual.blocks.") and not name.startswith("visual.blocks.0."):
            return None
        noise = torch.randn(like.shape, generator=generator)
        return noise * like[0].numel() ** -0.5 if like.ndim > 1 else noise * 0.1 + name.endswith("weight")

    config = {"type": "MINIMAX", "options": {"qwen3vl_32b_model_config": sizes}}
    write_checkpoint(path, layout, values, {"config": json.dumps(config)})


def _save(path: Path, weights: Tensors, clip_type: str, options: dict[str, Any]) -> None:
    vocabulary = bytearray((_FOLDER / "t5_pile_tokenizer/tokenizer.model").read_bytes())
    weights = weights | {"spiece_model": torch.frombuffer(vocabulary, dtype=torch.uint8)}
    save(path, weights, {"type": clip_type, "options": options})
