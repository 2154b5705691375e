"""Loading LTX's text encoders: T5 for LTX-Video, Gemma for LTX-2."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

import diffusers
import transformers

from .folder import map_tensors


def load_text_pipeline(encoder_part: Path, tokenizer_part: Path) -> tuple[Any, list[Any]]:
    """A diffusers pipeline that can only `encode_prompt`, with its weights mapped, and the encoder's layers."""
    transformers.utils.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(encoder_part, trust_remote_code=False)
    is_t5 = config.model_type == "t5"
    loader = transformers.T5EncoderModel if is_t5 else transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    # Given tensors in the dtype that it is asked for, transformers renames them as it must, and copies none.
    tensors = map_tensors(encoder_part)
    stored_dtype = max(tensors.values(), key=lambda tensor: tensor.numel()).dtype
    encoder, loading = loader.from_pretrained(
        None, config=config, state_dict=tensors, dtype=stored_dtype, output_loading_info=True
    )
    if loading["missing_keys"]:  # transformers would fill them with random numbers
        raise ValueError(f"{encoder_part} lacks the tensor {min(loading['missing_keys'])}. Download it again.")
    if is_t5:
        pipeline, layers = diffusers.LTXPipeline, encoder.encoder.block
    else:
        # Only hidden states are read, so the vision tower, the logits and the K/V cache are left out.
        encoder = encoder.get_decoder()
        encoder.config.use_cache = False
        pipeline, layers = diffusers.LTX2Pipeline, encoder.layers
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_part, trust_remote_code=False)
    absent = dict.fromkeys(inspect.signature(pipeline).parameters)
    return pipeline(**absent | {"text_encoder": encoder, "tokenizer": tokenizer}), list(layers)
