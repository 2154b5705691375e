"""From prompt to frames and sound, through the pipeline protocol."""

from dataclasses import replace

import pytest
import torch
from PIL import Image

from splitreel.models.magi2 import turbo
from splitreel.models.magi2.clip import audio_length, grid_for, preview_settings, refiner_settings
from splitreel.models.magi2.config import Sampling
from splitreel.models.magi2.image import fit_image
from splitreel.models.magi2.pipeline import Magi2Pipeline
from splitreel.models.pipeline import Lora, Pipeline, Settings
from splitreel.parallel.files import file_ref
from support.magi2_vectors import run_vector

SMALL = Settings(seed=3, width=64, height=32, frames=5, steps=2)
IMAGE = torch.rand(30, 40, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def unplaced(magi2_folder):
    return Magi2Pipeline(file_ref(magi2_folder))


@pytest.fixture(scope="module")
def pipeline(unplaced, workers):
    return unplaced.on(workers(2))


@pytest.fixture(scope="module")
def prompt(pipeline):
    return pipeline.encode("A kite over a beach.")


@pytest.mark.parametrize(
    ("tier", "grid", "frames", "rate"),
    [("272p", (32, 16, 28), 125, 12.5), ("540p", (32, 32, 56), 125, 12.5), ("1080p", (63, 68, 120), 249, 25)],
)
def test_the_tiers_have_the_released_geometry(tier, grid, frames, rate):
    sizes = Magi2Pipeline.tiers[tier]
    settings = preview_settings(Settings(width=sizes.sample[0], height=sizes.sample[1]), Sampling())
    assert (audio_length(settings), settings.steps, settings.guidance, settings.audio_guidance) == (250, 100, 5, 7)
    if sizes.refine:
        settings = refiner_settings(Settings(), settings, Sampling())
        assert (settings.width, settings.height, settings.steps, settings.guidance) == (*sizes.refine, 5, 2)
    assert (grid_for(settings), settings.frames, settings.frame_rate) == (grid, frames, rate)


@pytest.mark.parametrize("image", [None, IMAGE], ids=["text", "image"])
@pytest.mark.release_except("image")
def test_the_stages_are_the_ones_that_the_vectors_check(pipeline, prompt, magi2, image):
    """The pipeline on two workers, against the vector tests' own steps on one."""
    assert isinstance(pipeline, Pipeline)
    sampled = pipeline.sample(prompt, replace(SMALL, image=image))
    refined = pipeline.refine(sampled, Settings(width=96, height=48, steps=2))
    video = pipeline.decode(refined)

    generator, features = torch.Generator().manual_seed(3), prompt.features
    shapes = {"video": (1, 48, 2, 2, 4), "audio": (1, 10, 64), "noise": (1, 48, 3, 3, 6)}
    case = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    case |= {"text": features["text" if image is None else "image_text"][None], "steps": 2}
    case |= {"negative_text": features["negative"][None], "audio_guidance": 7.0}
    if image is not None:
        pixels = fit_image(Image.fromarray((image * 255).round().byte().numpy()), 64, 32)
        assert pixels.shape == (1, 3, 1, 32, 64)
        case |= {"image_latent": magi2(2).encode_image(pixels), "image_token": features["image_marker"][None]}
    first = run_vector(case | {"kind": "preview_sample", "shift": 7.0, "video_guidance": 5.0}, magi2(1))
    torch.testing.assert_close([sampled.video, sampled.audio], [first["video"], first["audio"]], rtol=0, atol=1e-3)
    case |= {"video": sampled.video, "height": 48, "width": 96, "noise_index": 220}
    second = run_vector(case | {"kind": "handoff", "shift": 5.0, "video_guidance": 2.0}, magi2(1))
    torch.testing.assert_close(refined.video, second["video"], rtol=0, atol=1e-4)

    pixels = run_vector({"kind": "turbo_decode", "video": refined.video}, magi2(2))["pixels"][0].permute(1, 2, 3, 0)
    assert torch.equal((video.frames * 255).round(), ((0.5 * pixels + 0.5).clamp(0, 1) * 255).floor())
    assert (video.frames.shape, video.frame_rate) == ((9, 48, 96, 3), 25)
    assert torch.equal(refined.audio, sampled.audio)
    assert (video.audio.shape, video.sample_rate) == ((2, 17640), 44100)  # 0.4 s


@pytest.mark.release
def test_the_seed_the_negative_and_the_image_each_matter(pipeline, prompt):
    def sample(prompt=prompt, **changes):
        return pipeline.sample(prompt, replace(SMALL, steps=1, **changes)).video

    silent = pipeline.encode(prompt.text, "")
    assert torch.equal(sample(), sample())
    for other in (sample(seed=4), sample(silent)):
        assert (other - sample()).abs().max() > 0.01
    assert (sample(image=IMAGE) - sample(image=1 - IMAGE)).abs().max() > 0.01
    unguided = {"guidance": 1.0, "audio_guidance": 1.0}
    torch.testing.assert_close(sample(**unguided), sample(silent, **unguided), rtol=0, atol=1e-3)


@pytest.mark.release
def test_a_cancelled_run_leaves_the_next_one_right(pipeline, prompt):
    def cancel(done, total):
        if done:
            raise KeyboardInterrupt

    settings = replace(SMALL, frames=61)
    sampled = pipeline.sample(prompt, settings)
    frames = pipeline.decode(sampled).frames
    with pytest.raises(KeyboardInterrupt):
        pipeline.decode(sampled, progress=cancel)
    with pytest.raises(KeyboardInterrupt):
        pipeline.sample(prompt, settings, cancel)
    assert torch.equal(pipeline.decode(pipeline.sample(prompt, settings)).frames, frames)


@pytest.mark.parametrize(
    ("settings", "refine", "told"),
    [
        (Settings(width=900), None, "Use 896 or 912"),
        (Settings(frames=124), None, "Use 121 or 125"),
        (Settings(frame_rate=24), None, "frame_rate must be 12.5, not 24"),
        (Settings(loras=(Lora({}),)), None, "takes no LoRAs"),
        (Settings(image=torch.zeros(3, 8, 8)), None, r"must be \[height, width, 3\]"),
        (SMALL, Settings(height=1080), "Use 1072 or 1088"),
        (SMALL, Settings(audio_guidance=3), "leaves the sound as it is"),
        (Settings(width=8192, height=8192, frames=297), None, r"preview at 8192x8192 needs about \d+\.\d GB"),
        (replace(SMALL, frames=125), Settings(width=8192, height=8192), "refiner at 8192x8192 needs about"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_load(pipeline, settings, refine, told):
    with pytest.raises(ValueError, match=told):
        pipeline.check(settings, refine)


def test_stages_refuse_what_is_not_theirs(pipeline, prompt):
    refined = pipeline.refine(pipeline.sample(prompt, SMALL), Settings(steps=1))
    with pytest.raises(ValueError, match="refined already"):
        pipeline.refine(refined, Settings())
    with pytest.raises(ValueError, match='no "diffusion" decoder'):
        pipeline.decode(refined, "diffusion")
    with pytest.raises(ValueError, match="made by LTX-2"):
        pipeline.sample(replace(prompt, family="LTX-2"), SMALL)


@pytest.mark.parametrize("latents", [1, 2, 7, 8, 14, 15, 32, 63])
def test_turbo_windows_cover_every_frame_once(latents):
    windows = turbo.plan_windows(turbo.TurboConfig(), latents)
    frames = [
        frame
        for window in windows
        for frame in range(max(4 * window.latents.start - 3, 0), 4 * window.latents.stop - 3)[window.keep]
    ]
    assert frames == list(range(4 * latents - 3))
    assert len(windows) == -(-latents // 7) and windows[-1].latents.stop == 7 * len(windows)


def test_turbo_convolutions_in_slices_equal_whole_ones(magi2_folder, monkeypatch):
    decoder = turbo.load_turbo(magi2_folder / "turbo_vae")
    latent = torch.randn(1, 48, 3, 1, 2, generator=torch.Generator().manual_seed(0))
    whole = decoder(latent, first_window=True)
    monkeypatch.setattr(turbo, "SLICE_ELEMENTS", 100)
    torch.testing.assert_close(decoder(latent, first_window=True), whole, rtol=0, atol=1e-4)
