"""Whole pipelines from saved folders (text, transformer, decoder and sound) against diffusers in one process."""

import functools

import diffusers
import PIL.Image
import pytest
import torch
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES, STAGE_2_DISTILLED_SIGMA_VALUES
from safetensors.torch import load_file, save_file

from splitreel.models.pipeline import Lora, Settings
from splitreel.models.pipeline_folders import open_pipeline
from splitreel.parallel.files import file_ref
from splitreel.workers.caller.errors import WorkerError
from support import tiny_pipelines
from support.ltx_folders import load_plain, write_lora

TEXT, NEGATIVE = "A fox barks.", "blur"
PIXELS = torch.randint(256, (48, 48, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
UNGUIDED = {
    f"{prefix}{name}": off
    for prefix in ("", "audio_")
    for name, off in (("guidance_scale", 1.0), ("stg_scale", 0.0), ("modality_scale", 1.0), ("guidance_rescale", 0.0))
}


def settings(family, **changes):
    """3 x 3 x 3 = 27 tokens. Two steps, but the distilled model takes its own schedule."""
    usual = {"seed": 7, "width": 96, "height": 96, "frames": 17, "steps": None if family == "ltx-2.5" else 2}
    return Settings(**usual | changes)


def run_diffusers(pipe, family, generator=None, **changes):
    arguments = {"width": 96, "height": 96, "num_frames": 17, "num_inference_steps": 2, "output_type": "pt"}
    if family == "ltx-video":
        arguments |= {"decode_timestep": 0.05, "decode_noise_scale": 0.025}
    if family == "ltx-2.0":  # as diffusers documents it for this generation
        arguments |= {"use_cross_timestep": False, "spatio_temporal_guidance_blocks": [29]}
    if family == "ltx-2.5":
        arguments |= {"sigmas": DISTILLED_SIGMA_VALUES, **UNGUIDED}
    generator = generator or torch.Generator().manual_seed(7)
    return pipe(prompt=TEXT, negative_prompt=NEGATIVE, generator=generator, **arguments | changes)


def assert_same(video, frames, audio=None):
    torch.testing.assert_close(video.frames, frames[0].permute(0, 2, 3, 1), atol=1e-4, rtol=0)
    if audio is not None:
        torch.testing.assert_close(video.audio, audio[0], atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def encoded(ltx_folder, workers):
    """A pipeline on so many workers, and its prompt."""

    @functools.cache
    def pair(family, count=2, decoder_steps=1):
        pipeline = open_pipeline(file_ref(ltx_folder(family, decoder_steps))).on(workers(count))
        return pipeline, pipeline.encode(TEXT, NEGATIVE)

    return pair


@pytest.mark.parametrize("family", tiny_pipelines.FAMILIES)
@pytest.mark.parametrize("from_image", [False, True], ids=["text", "image"])
@pytest.mark.release_except("text-ltx-2.5", "image")
def test_equals_diffusers_on_one_to_four_workers(ltx_folder, encoded, family, from_image):
    image = {"image": PIL.Image.fromarray(PIXELS.numpy())} if from_image else {}
    pipe = load_plain(ltx_folder(family), from_image)
    expected = run_diffusers(pipe, family, **image)
    for count in (3,) if from_image else (1, 2, 3, 4):
        pipeline, prompt = encoded(family, count)
        assert pipeline.family.lower() == family
        latents = pipeline.sample(prompt, settings(family, image=PIXELS / 255 if from_image else None))
        video = pipeline.decode(latents, "conv")
        assert_same(video, expected.frames, expected.get("audio"))
        if family == "ltx-video":
            assert (video.audio, video.frame_rate) == (None, 25)
        else:
            assert video.audio.shape[1] / video.sample_rate == pytest.approx(17 / video.frame_rate, abs=0.03)


@pytest.mark.parametrize("decoder_steps", [1, 2], ids=["one step", "two steps"])
@pytest.mark.release
def test_diffusion_decoder_equals_diffusers_on_one_to_four_workers(ltx_folder, encoded, decoder_steps):
    folder, generator = ltx_folder("ltx-2.5", decoder_steps), torch.Generator().manual_seed(7)
    pipe = load_plain(folder)
    latents = run_diffusers(pipe, "ltx-2.5", generator, num_frames=9, output_type="latent")
    decoder = diffusers.LTX2VideoDiffusionDecoderModel.from_pretrained(folder / "diffusion_decoder")
    decode = diffusers.LTX2VideoDiffusionDecodePipeline(decoder, pipe.scheduler)
    with torch.compiler.set_stance("force_eager"):  # compiling its mask would take longer than all the rest
        frames = decode(latents.frames, generator, output_type="pt", denormalize=False).frames
    audio = pipe.vocoder(pipe.audio_vae.decode(latents.audio).sample)
    for count in (1, 2, 3, 4):
        pipeline, prompt = encoded("ltx-2.5", count, decoder_steps)
        assert_same(pipeline.decode(pipeline.sample(prompt, settings("ltx-2.5", frames=9))), frames, audio)


@pytest.mark.parametrize(("family", "from_image"), [("ltx-2.5", False), ("ltx-2.0", True)])
@pytest.mark.release_except("ltx-2.5")
def test_refining_equals_diffusers_second_stage(ltx_folder, encoded, lora_file, family, from_image):
    pipe, generator = load_plain(ltx_folder(family), from_image), torch.Generator().manual_seed(7)
    image = {"image": PIL.Image.fromarray(PIXELS.numpy())} if from_image else {}
    first = run_diffusers(pipe, family, generator, output_type="latent", **image)
    upsampler = diffusers.LTX2LatentUpsamplerModel.from_pretrained(ltx_folder(family) / "latent_upsampler")
    larger = diffusers.LTX2LatentUpsamplePipeline(pipe.vae, upsampler)(latents=first.frames, output_type="latent")
    pipe.load_lora_weights(lora_file)
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    second = {"latents": larger.frames, "audio_latents": first.audio, "width": 192, "height": 192, **UNGUIDED}
    sigmas = STAGE_2_DISTILLED_SIGMA_VALUES
    expected = run_diffusers(pipe, family, generator, sigmas=sigmas, noise_scale=sigmas[0], **second)

    pipeline, prompt = encoded(family)
    latents = pipeline.sample(prompt, settings(family, image=PIXELS / 255 if from_image else None))
    refined = pipeline.refine(latents, Settings(loras=(Lora(file_ref(lora_file)),)))
    assert_same(pipeline.decode(refined, "conv"), expected.frames, expected.audio)


def test_a_lora_on_the_connectors_is_applied(ltx_folder, encoded, tmp_path):
    layers = {"diffusion_model.proj_out": (64, 16), "text_embedding_projection.aggregate_embed": (96, 32)}
    file = write_lora(tmp_path / "both.safetensors", layers)
    pipe = load_plain(ltx_folder("ltx-2.0"))
    pipe.load_lora_weights(file)
    assert pipe.connectors.peft_config
    expected = run_diffusers(pipe, "ltx-2.0")
    pipeline, prompt = encoded("ltx-2.0")
    latents = pipeline.sample(prompt, settings("ltx-2.0", loras=(Lora(file_ref(file)),)))
    assert_same(pipeline.decode(latents), expected.frames, expected.audio)


def test_comfyui_style_loras_scale_by_alpha_and_stack(ltx_folder, encoded, lora_file, tmp_path):
    tensors = load_file(lora_file)
    renamed = {name.replace("lora_A", "lora_down").replace("lora_B", "lora_up"): t for name, t in tensors.items()}
    alphas = {name.replace("lora_A.weight", "alpha"): torch.tensor(2.0) for name in tensors if "lora_A" in name}
    save_file(renamed | alphas, tmp_path / "half.safetensors")
    pipe = load_plain(ltx_folder("ltx-video"))
    pipe.load_lora_weights(lora_file)
    expected = run_diffusers(pipe, "ltx-video")
    pipeline, prompt = encoded("ltx-video")
    halves = Lora(file_ref(tmp_path / "half.safetensors")), Lora(file_ref(lora_file), 0.5)
    assert_same(pipeline.decode(pipeline.sample(prompt, settings("ltx-video", loras=halves))), expected.frames)


@pytest.mark.parametrize(
    ("layer", "complaint"), [("proj_out", "has another size"), ("transformer_blocks.9.attn1.to_q", "does not exist")]
)
def test_a_lora_for_another_model_is_refused_and_the_workers_go_on(encoded, tmp_path, layer, complaint):
    pipeline, prompt = encoded("ltx-video")
    before = pipeline.sample(prompt, settings("ltx-video")).video
    executor = pipeline.components.transformer.handle.executor
    starts, file = executor.starts, write_lora(tmp_path / "other.safetensors", {f"diffusion_model.{layer}": (8, 8)})
    with pytest.raises(WorkerError, match=f"other.safetensors was made for another model.*{complaint}"):
        pipeline.sample(prompt, settings("ltx-video", loras=(Lora(file_ref(file)),)))
    assert torch.equal(pipeline.sample(prompt, settings("ltx-video")).video, before)
    assert executor.starts == starts


@pytest.mark.parametrize(("family", "block"), [("ltx-2.0", 29), ("ltx-2.3", 28)])
def test_stg_skips_the_block_of_the_models_own_generation(encoded, monkeypatch, family, block):
    """The tiny models have neither block, so their videos cannot show it."""
    pipeline, prompt = encoded(family)
    handle, skipped = pipeline.components.transformer.handle, set()
    forward = handle.forward

    def recording(inputs, *args, **kwargs):
        skipped.update(inputs.get("spatio_temporal_guidance_blocks") or ())
        return forward(inputs, *args, **kwargs)

    monkeypatch.setattr(handle, "forward", recording)
    pipeline.sample(prompt, settings(family))
    assert skipped == {block}


def test_another_run_reloads_nothing_and_reports_each_step(encoded):
    pipeline, prompt = encoded("ltx-2.3")
    first = pipeline.decode(pipeline.sample(prompt, settings("ltx-2.3")))
    executor, steps = pipeline.components.transformer.handle.executor, []
    loads = executor.loads
    second = pipeline.decode(pipeline.sample(prompt, settings("ltx-2.3", seed=8), lambda *step: steps.append(step)))
    assert executor.loads == loads
    assert steps == [(0, 2), (1, 2), (2, 2)]
    assert (first.frames - second.frames).abs().max() > 0.1


def test_a_pipeline_without_a_launcher_runs_on_one_worker(ltx_folder, encoded):
    launched, prompt = encoded("ltx-video", 1)
    pipeline = open_pipeline(file_ref(ltx_folder("ltx-video")))
    video = pipeline.sample(prompt, settings("ltx-video")).video
    assert pipeline.components.transformer.handle.size == 1
    assert (video - launched.sample(prompt, settings("ltx-video")).video).norm() < 0.05 * video.norm()


def test_one_frame_falls_back_on_the_conv_decoder_and_says_so(ltx_folder, encoded, caplog):
    expected = run_diffusers(load_plain(ltx_folder("ltx-2.5")), "ltx-2.5", num_frames=1)
    pipeline, prompt = encoded("ltx-2.5")
    video = pipeline.decode(pipeline.sample(prompt, settings("ltx-2.5", frames=1)))
    assert_same(video, expected.frames, expected.audio)
    assert "so the conv decoder is used" in caplog.text


def test_a_run_that_diverges_is_an_error_and_not_a_black_video(encoded, lora_file):
    pipeline, prompt = encoded("ltx-video")
    with pytest.raises(RuntimeError, match="Step 1 gave values that are not finite"):
        pipeline.sample(prompt, settings("ltx-video", loras=(Lora(file_ref(lora_file), 1e38),)))


def test_a_prompt_past_the_limit_gets_a_warning(encoded, caplog):
    encoded("ltx-video")[0].encode("word " * 40, "")
    assert [record.getMessage()[:31] for record in caplog.records] == ["The model reads only 128 tokens"]


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["replicate", "shard", "stream"])
def test_on_gpus(ltx_folder, encoded, weights):
    from splitreel.workers.caller.config import ParallelConfig

    on_cpu, prompt = encoded("ltx-2.5")
    expected = on_cpu.decode(on_cpu.sample(prompt, settings("ltx-2.5")))
    pipeline = on_cpu.on(ParallelConfig("0,1" if torch.cuda.device_count() > 1 else "0,0", weights, "ulysses"))
    video = pipeline.decode(pipeline.sample(pipeline.encode(TEXT, NEGATIVE), settings("ltx-2.5")))
    assert (video.frames - expected.frames).square().mean().sqrt() < 0.1 * expected.frames.std()
