"""Text features from Qwen3.5, through transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, pre_tokenizers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...parallel.weights.checkpoint import assign_weights, map_shards, read_json
from ..hollow import HollowLayers
from .prompts import IMAGE_MARKER

MAX_TOKENS = 7000
_UNUSED_LAYERS = 2
# Characters that become a pre-token of their own: the CJK ranges, and "0" to "U". The official pattern is meant to
# hold only the former, but the tokenizer's regex engine reads its `\U00020000-\U0002FFFF` as including that range,
# and so that is the text which the released model is given.
_SPLIT_OFF = "[0-U\u1100-\u11ff\u2e80-\ua4cf\ua840-\ud7af\uf900-\ufaff\ufe30-\ufe4f\uff65-\uffdc\U00020000-\U0002ffff]"


def require_tokenizer(folder: Path) -> None:
    """Without its files transformers builds an empty tokenizer, and says nothing."""
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        raise ValueError(f"{folder / 'tokenizer.json'} is missing. Download it again from the MAGI-2 release.")


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    require_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    backend = tokenizer.backend_tokenizer
    split = pre_tokenizers.Split(Regex(_SPLIT_OFF), behavior="isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, backend.pre_tokenizer])
    return tokenizer


def tokenize(tokenizer: Any, text: str) -> tuple[Tensor, list[int], int]:
    """The ids that fit, which of them overlap the first image marker, and how many there were before the cut."""
    tokens = tokenizer(text, return_offsets_mapping=True, verbose=False)
    start = text.find(IMAGE_MARKER)
    stop = start + len(IMAGE_MARKER) if start >= 0 else 0
    offsets = tokens["offset_mapping"][:MAX_TOKENS]
    marked = [index for index, (first, last) in enumerate(offsets) if max(first, start) < min(last, stop)]
    return torch.tensor(tokens["input_ids"][:MAX_TOKENS], dtype=torch.long), marked, len(tokens["input_ids"])


def load_text_model(folder: Path, width: int) -> Any:
    """The language model up to the layer that MAGI-2 reads, checked, with its weights still mapped from the files.

    `from_pretrained` would fill a missing tensor with random numbers, and may copy all 54 GB into memory.
    """
    from transformers import Qwen3_5TextConfig, Qwen3_5TextModel

    values = read_json(folder / "config.json")
    config = Qwen3_5TextConfig.from_dict(values.get("text_config", values))
    if config.hidden_size != width:
        raise ValueError(
            f"{folder} holds a text encoder of width {config.hidden_size}, but this MAGI-2 takes {width}. "
            "Use the text_encoder folder of the same release."
        )
    config.num_hidden_layers -= _UNUSED_LAYERS
    config.layer_types = config.layer_types[: config.num_hidden_layers]
    with HollowLayers():
        model = Qwen3_5TextModel(config)
    model.norm = nn.Identity()
    # A vision-language checkpoint has more than the language model in it.
    stored = map_shards(folder, "model")
    tensors = {name.removeprefix("model.").removeprefix("language_model."): tensor for name, tensor in stored.items()}
    return assign_weights(model, tensors, folder)


def encode_tokens(model: Any, texts: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Features [n, C] for each text's ids. The embedding table stays in its file; the layers must run on `device`.

    One batch, so that the weights cross to the device once. The model is causal: padding at the end needs no mask.
    """
    ids = pad_sequence([*texts, torch.zeros(1, dtype=torch.long)], batch_first=True)[:-1]  # never of length zero
    model.rotary_emb.to(device)
    features = model(inputs_embeds=model.embed_tokens.weight[ids].to(device, dtype), use_cache=False).last_hidden_state
    return [rows[: len(text)] for rows, text in zip(features, texts, strict=True)]
