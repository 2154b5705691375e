"""One update, as each trainer saves it, against diffusers with that update added to its weights."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import splitreel
from splitreel.models.pipeline import Lora, Settings
from splitreel.models.pipeline_folders import open_pipeline
from splitreel.parallel.files import file_ref
from support.ltx_folders import load_plain, write_lora

# Lightricks' name for each layer, by diffusers'.
NAMES = {
    "transformer.transformer_blocks.0.attn1.to_k": "transformer_blocks.0.attn1.to_k",
    "transformer.transformer_blocks.1.audio_attn2.to_out.0": "transformer_blocks.1.audio_attn2.to_out.0",
    "transformer.proj_in": "patchify_proj",
    "transformer.audio_proj_in": "audio_patchify_proj",
    "transformer.time_embed.linear": "adaln_single.linear",
    "transformer.av_cross_attn_video_a2v_gate.linear": "av_ca_a2v_gate_adaln_single.linear",
    "connectors.video_connector.transformer_blocks.0.attn1.to_v": (
        "video_embeddings_connector.transformer_1d_blocks.0.attn1.to_v"
    ),
    "connectors.audio_connector.transformer_blocks.0.ff.net.2": (
        "audio_embeddings_connector.transformer_1d_blocks.0.ff.net.2"
    ),
}
PEFT, KOHYA = (".lora_A.weight", ".lora_B.weight"), (".lora_down.weight", ".lora_up.weight")
# The name of a layer, from diffusers' and Lightricks'; the factors' endings; alpha; the dtype.
STYLES = {
    "diffusers": (lambda d, _: d, PEFT, None, torch.float32),
    "lightricks": (lambda _, n: f"diffusion_model.{n}", PEFT, None, torch.bfloat16),
    "mixed": (lambda d, n: d if "audio" in d else f"diffusion_model.{n}", PEFT, None, torch.float32),
    "kohya": (lambda _, n: "lora_unet_" + n.replace(".", "_"), KOHYA, 1.0, torch.float16),
    "onetrainer": (lambda d, _: "lora_" + d.replace(".", "_"), KOHYA, 1.0, torch.float32),
    "lycoris": (lambda d, _: "lycoris_" + d.partition(".")[2].replace(".", "_"), KOHYA, 1.0, torch.float32),
    "diffsynth": (lambda _, n: n, (".lora_A.default.weight", ".lora_B.default.weight"), None, torch.float32),
    "peft": (lambda d, _: "base_model.model." + d.partition(".")[2], PEFT, None, torch.float32),
    "checkpoint": (
        lambda _, n: f"model.diffusion_model.{n}",
        (".lora.down.weight", ".lora.up.weight"),
        None,
        torch.float32,
    ),
    "fp8": (lambda _, n: f"diffusion_model.{n}", KOHYA, 1.0, torch.float8_e4m3fn),
    "metadata": (lambda d, _: d, PEFT, 1.0, torch.float32),
}
SIZE = {"width": 64, "height": 64}


def sample_plain(pipe):
    generator = torch.Generator().manual_seed(0)
    return pipe(
        "A fox.", "blur", **SIZE, num_frames=9, num_inference_steps=2, generator=generator, output_type="latent"
    )[0]


@pytest.fixture(scope="module")
def update(ltx_folder):
    """Factors of unequal ranks whose values fp8 holds exactly, and diffusers' latents with and without them."""
    pipe, generator, factors = load_plain(ltx_folder("ltx-2.3")), torch.Generator().manual_seed(0), {}
    before = sample_plain(pipe)
    for name, rank in zip(NAMES, [2, 4, 4, 8, 2, 4, 4, 2], strict=True):
        part, _, path = name.partition(".")
        weight = getattr(pipe, part).get_submodule(path).weight
        shapes = (rank, weight.shape[1]), (len(weight), rank)
        down, up = factors[name] = [torch.randint(-2, 3, shape, generator=generator) / 8 for shape in shapes]
        weight.data = weight.data + up @ down
    after = sample_plain(pipe)
    assert (after - before).abs().max() > 0.1
    return factors, before, after


def save_as(style, factors, path):
    rename, endings, alpha, dtype = STYLES[style]
    tensors, metadata = {}, None
    for name, (down, up) in factors.items():
        stem = rename(name, NAMES[name])
        tensors |= {stem + endings[0]: down.to(dtype), stem + endings[1]: (up * len(down) if alpha else up).to(dtype)}
        if style == "metadata":
            metadata = {"lora_adapter_metadata": json.dumps({"transformer.lora_alpha": 1, "connectors.lora_alpha": 1})}
        elif alpha:
            tensors[f"{stem}.alpha"] = torch.tensor(alpha).to(dtype)
    save_file(tensors, path, metadata)
    return path


@pytest.fixture(scope="module")
def sample(ltx_folder, workers):
    pipeline = open_pipeline(file_ref(ltx_folder("ltx-2.3"))).on(workers(2))
    prompt = pipeline.encode("A fox.", "blur")
    return lambda file: (
        pipeline.sample(prompt, Settings(**SIZE, frames=9, steps=2, loras=(Lora(file_ref(file)),))).video
    )


assert_close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.release_except("diffusers", "lightricks", "kohya")
def test_each_trainers_file_gives_the_same_video(update, sample, tmp_path, style):
    assert_close(sample(save_as(style, update[0], tmp_path / "a.safetensors")), update[2])


def test_the_python_api_applies_all_of_it_and_takes_it_off_again(update, ltx_folder, workers, tmp_path):
    workers(2)
    factors, before, after = update
    pipe = load_plain(ltx_folder("ltx-2.3"))
    with splitreel.Workers("cpu:2", layout="ulysses") as two:
        for style in ("kohya", "fp8"):
            assert_close(
                sample_plain(two.put(pipe, loras={save_as(style, factors, tmp_path / f"{style}.sft"): 1})), after
            )
    assert_close(sample_plain(pipe), before)


def test_a_layer_that_is_named_twice_is_refused(sample, tmp_path):
    layers = {"transformer.proj_in": (16, 64), "diffusion_model.patchify_proj": (16, 64)}
    with pytest.raises(ValueError, match="changes one layer twice"):
        sample(write_lora(tmp_path / "a.safetensors", layers))


def test_ltx_video_refuses_connector_keys(ltx_folder, tmp_path):
    file = write_lora(tmp_path / "a.safetensors", {"text_embedding_projection.aggregate_embed": (96, 32)})
    with pytest.raises(ValueError, match="was made for LTX-2"):
        open_pipeline(file_ref(ltx_folder("ltx-video"))).check(Settings(loras=(Lora(file_ref(file)),)))


def test_a_lora_that_is_saved_again_is_read_again(update, sample, tmp_path):
    factors, before, after = update
    idle = save_as("diffusers", {name: (down, up * 0) for name, (down, up) in factors.items()}, tmp_path / "0.sft")
    file = save_as("diffusers", factors, tmp_path / "a.safetensors")
    assert_close(sample(file), after)
    shutil.copyfile(idle, file)
    assert_close(sample(file), before)
