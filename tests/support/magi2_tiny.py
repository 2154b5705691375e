"""A complete tiny MAGI-2 folder, in the released layout."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

DATA = Path(__file__).parents[1] / "data" / "magi2"
VECTORS = DATA / "vectors"
TEXT_WIDTH = 80


def write_magi2(folder):
    """Write every component to `folder` and return it. Sizes are multiples of 16; try 64x32 and 5 frames."""
    folder = write_transformers(Path(folder))
    for name in ("turbo_vae", "stable-audio-open-1.0"):
        shutil.copytree(DATA / name, folder / name, dirs_exist_ok=True)
    _write_text_encoder(folder / "text_encoder")
    _write_wan_vae(folder / "vae")
    return folder


def write_transformers(folder):
    """The preview and the refiner alone, which need no library but torch."""
    for name in ("preview", "refiner"):
        shutil.copytree(DATA / name, folder / name)
        write_index(folder / name)
    _write_configs(folder)
    return folder


def read_vector(path):
    """Its inputs and scalars in one dict, and its expected outputs."""
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        scalars = json.loads(file.metadata()["json"])
    inputs, outputs = (
        {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        for prefix in ("in.", "out.")
    )
    return scalars | inputs, outputs


def write_index(folder):
    files = {}
    for shard in sorted(folder.glob("*.safetensors")):
        with safe_open(shard, "pt") as file:
            files |= dict.fromkeys(file.keys(), shard.name)
    _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def _write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def _write_configs(folder):
    common = {"head_dim": 16, "text_in_channels": TEXT_WIDTH}
    experts = {
        "moe_layers": [1, 2],
        "num_heads": 6,
        "num_experts": 8,
        "top_k": 3,
        "expert_intermediate_size": 48,
        "shared_expert_intermediate_size": 64,
        "modality_specific_expert_intermediate_size": 32,
    }
    preview = {"num_layers": 4, "hidden_size": 192, "num_query_groups": 12, "mm_layers": [0, 3], "moe_config": experts}
    refiner = {"num_layers": 3, "hidden_size": 128, "num_query_groups": 4, "mm_layers": [0, 2]}
    _write_json(folder / "configs" / "magi2_preview.json", {"arch_config": common | preview})
    _write_json(folder / "configs" / "magi2_refiner.json", {"magi2_refiner_arch_config": common | refiner})
    turbo = {
        "latent_channels": 48,
        "decoder_block_out_channels": [8, 12, 16, 24],
        "decoder_layers_per_block": [2, 2, 2, 3, 3],
        "decoder_spatio_temporal_scaling": [False, True, True, True],
        "decoder_spatio_only": [False, True, False, False],
        "first_chunk_size": 7,
        "step_size": 7,
    }
    _write_json(folder / "turbo_vae" / "TurboV3-Wan22-TinyShallow_7_7.json", turbo)
    sound = {"out_channels": 2, "latent_dim": 64, "channels": 2, "c_mults": [1, 2, 3, 4, 6], "strides": [2, 4, 4, 8, 8]}
    _write_json(
        folder / "stable-audio-open-1.0" / "model_config.json",
        {"model": {"pretransform": {"config": {"decoder": {"config": sound}}}}},
    )


def _write_text_encoder(folder):
    """A vision-language checkpoint, as the released one is, with a byte-level tokenizer that has a few merges."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen3_5Config, Qwen3_5TextModel, Qwen3_5Tokenizer

    spell = ByteLevel(add_prefix_space=False, use_regex=False)
    merges = []
    for word in (" kite", " beach", "Figure", "早上"):
        letters = spell.pre_tokenize_str(word)[0][0]
        merges += [(letters[:end], letters[end]) for end in range(1, len(letters))]
    pieces = ["<|endoftext|>", *sorted(ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    Qwen3_5Tokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=merges).save_pretrained(folder)
    text = {
        "vocab_size": len(pieces),
        "hidden_size": TEXT_WIDTH,
        "intermediate_size": 64,
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "initializer_range": 0.2,
    }
    config = Qwen3_5Config(text_config=text)
    config.save_pretrained(folder)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        weights = Qwen3_5TextModel(config.text_config).state_dict()
    weights = {f"model.language_model.{name}": tensor.bfloat16() for name, tensor in weights.items()}
    unused = {"model.visual.pos_embed.weight": torch.zeros(2, 2), "lm_head.weight": torch.zeros(2, 2)}
    save_file(weights | unused, folder / "model-00001-of-00001.safetensors", {"format": "pt"})
    write_index(folder)


def _write_wan_vae(folder):
    """Under Wan's own names, as released."""
    from diffusers import AutoencoderKLWan

    with torch.random.fork_rng():
        torch.manual_seed(0)
        vae = AutoencoderKLWan(base_dim=8, z_dim=48, is_residual=True, in_channels=12, out_channels=12, patch_size=2)
        weights = {name: tensor + 0.02 * torch.randn_like(tensor) for name, tensor in vae.state_dict().items()}
    folder.mkdir()
    torch.save({_wan_name(name): tensor for name, tensor in weights.items()}, folder / "Wan2.2_VAE.pth")


def _wan_name(name):
    if "resnets" in name:
        inner = {"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6"}
        name = ".".join((inner | {"conv_shortcut": "shortcut"}).get(part, part) for part in name.split("."))
    for ours, theirs in {
        "post_quant_conv": "conv2",
        "quant_conv": "conv1",
        "conv_in": "conv1",
        "norm_out": "head.0",
        "conv_out": "head.2",
        "mid_block.resnets.0": "middle.0",
        "mid_block.attentions.0": "middle.1",
        "mid_block.resnets.1": "middle.2",
        "downsampler": "resnets.2",
        "upsampler": "resnets.3",
    }.items():
        name = name.replace(ours, theirs)
    return re.sub(r"(down|up)_blocks\.(\d+)\.resnets", r"\1samples.\2.\1samples", name)
