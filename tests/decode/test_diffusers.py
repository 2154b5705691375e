"""diffusers' three LTX decoders on the workers, against the same models in this process."""

import logging

import diffusers
import pytest
import torch

from splitreel.models.diffusers_ltx import decode as decode_module
from splitreel.models.diffusers_ltx.decode import decode_on_workers
from splitreel.models.diffusers_ltx.vae import use_neighbourhood_kernel
from splitreel.parallel.decode.halo import DoesNotFit
from splitreel.parallel.files import file_ref
from splitreel.parallel.topology import Topology
from splitreel.workers.caller.model_handle import ModelHandle
from support.tiny_pipelines import LATENT_CHANNELS, build_diffusion_decoder, build_vae

CONV_TILES = {
    "tile_sample_min_height": 128,
    "tile_sample_min_width": 128,
    "tile_sample_stride_height": 96,
    "tile_sample_stride_width": 96,
}
# The diffusion decoder below has 4 x 4 pixels and 2 frames to a cell of its tiling grid.
DIFFUSION_TILES = {
    "tile_sample_min_height": 24,
    "tile_sample_min_width": 24,
    "tile_sample_min_num_frames": 12,
    "tile_sample_stride_height": 16,
    "tile_sample_stride_width": 16,
    "tile_sample_stride_num_frames": 8,
}


def build(kind):
    torch.manual_seed(0)
    if kind in ("ltx-video", "ltx-2.0", "ltx-2.3"):
        return build_vae(kind)
    if kind == "noisy":  # like LTX-Video 0.9.1, and with a block that changes width
        config = {
            "decoder_inject_noise": (True, False, True, True),
            "decoder_block_out_channels": (8, 8, 16),
            "upsample_factor": (1, 1, 1),
            "timestep_conditioning": False,
        }
        model = diffusers.AutoencoderKLLTXVideo.from_config({**build_vae("ltx-video").config, **config}).eval()
        for name, scale in model.named_parameters():
            if "per_channel_scale" in name:
                scale.data.fill_(0.5)
        return model
    # Few pixels to a latent cell keep attention cheap. Windows of 5 and 7 reach past a neighbour's share.
    config = {
        "patch_size": 2,
        "spatial_compression_ratio": 8,
        "decoder_upsample_strides": ((2, 1, 1), (2, 1, 1), (1, 2, 2), (2, 2, 2)),
        "decoder_stage_depths": (2, 1, 1, 1, 2),
        "decoder_stage_kernels": ((3, 3, 3), (3, 3, 3), (3, 3, 3), (3, 5, 5)),
        "decoder_stage5_kernel": (3, 7, 7),
    }
    base = build_diffusion_decoder(steps=1 if kind == "one-step" else 2).config
    model = diffusers.LTX2VideoDiffusionDecoderModel.from_config({**base, **config, "_use_default_values": []}).eval()
    use_neighbourhood_kernel(model)
    return model


def latent(*shape, batch=1):
    return torch.randn(batch, LATENT_CHANNELS, *shape, generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def run(model, z, seeds=None):
    """The video, and the state in which the decode leaves the generators."""
    torch.manual_seed(2)
    if not hasattr(model.decoder, "diff_blocks"):
        timestep = torch.full((len(z),), 0.05, dtype=z.dtype) if model.config.timestep_conditioning else None
        return model.decode(z, timestep).sample, [torch.get_rng_state()]
    generators = [torch.Generator().manual_seed(seed) for seed in seeds or []]
    (video,) = model.decode(z, generators[0] if len(generators) == 1 else generators or None, return_dict=False)
    return video, [torch.get_rng_state(), *(generator.get_state() for generator in generators)]


def compare(model, z, configs, seeds=(3,), folder=None, tolerance=1e-4):
    """Returns what the workers said of each decode."""
    expected, expected_states = run(model, z, seeds)
    notes = []
    for parallel_config in configs:
        decoding = decode_on_workers(model, parallel_config, folder)
        video, states = run(model, z, seeds)
        notes.append(decoding.handle.executor.notes["decode"])
        decoding.close()
        torch.testing.assert_close(video, expected, atol=tolerance, rtol=0)
        torch.testing.assert_close(states, expected_states, atol=0, rtol=0)
    return notes


@pytest.fixture
def everyone(workers):
    return [workers(count) for count in (1, 2, 3, 4)]


@pytest.mark.parametrize("kind", ["ltx-video", "ltx-2.0", "ltx-2.3", "noisy", "one-step", "two-step"])
@pytest.mark.release_except("ltx-2.3", "one-step")
def test_a_plain_decode_is_seamless(everyone, kind):
    notes = compare(build(kind), latent(2, 3, 5), everyone)
    assert [note.split(",")[0] for note in notes] == ["whole", "seamless", "seamless", "seamless"]


@pytest.mark.parametrize("shape", [(1, 5, 3), (1, 2, 2)])
def test_one_frame_and_more_workers_than_cells_across(everyone, shape):
    compare(build("ltx-2.0"), latent(*shape, batch=2), everyone[1:])


def test_workers_without_a_share_wait_and_stay_in_step(workers):
    assert compare(build("ltx-2.3"), latent(2, 1, 2), [workers(4)] * 2) == ["seamless, in 1 x 2 shares"] * 2


@pytest.mark.parametrize(("kind", "counts"), [("ltx-video", [2, 3]), ("ltx-2.0", [2, 1, 4]), ("noisy", [2])])
def test_convolutional_tiles_in_space_and_time(workers, kind, counts):
    model = build(kind)
    model.enable_tiling(**CONV_TILES)
    model.use_framewise_decoding = True
    notes = compare(model, latent(3, 5, 5), map(workers, counts))
    assert notes[0] == "12 tiles on 2 workers"


@pytest.mark.parametrize(("kind", "counts"), [("one-step", [1, 2, 3, 4]), ("two-step", [3, 4])])
@pytest.mark.release_except("one-step")
def test_diffusion_tiles_with_remnants_that_join_their_neighbours(workers, kind, counts):
    model = build(kind)
    model.enable_tiling(**DIFFUSION_TILES)
    # 9 x 10 x 12 cells: the last 1, 2 and 4 of them are too few for a window.
    notes = compare(model, latent(3, 5, 6), map(workers, counts))
    assert notes[-1] == "8 tiles on 4 workers"


def test_the_early_stages_of_a_tiled_diffusion_decode_are_shared(workers):
    model = build("one-step")
    model.enable_tiling(**DIFFUSION_TILES)
    decoding = decode_on_workers(model, workers(2))
    run(model, latent(2, 3, 9))
    assert decoding.handle.executor.notes["decode"] == "4 tiles on 2 workers"
    counts = [cost["collectives"] for cost in decoding.handle.costs]
    assert [(count["decode_border"], count["decode_gather"]) for count in counts] == [(4, 1)] * 2


@pytest.mark.parametrize("layout", ["auto", "single"])
def test_a_tiny_decode_or_the_single_layout_uses_one_worker_and_no_collective(workers, layout):
    parallel_config = workers(3, layout=layout)
    assert compare(build("ltx-2.3"), latent(1, 2, 2), [parallel_config]) == ["whole, on one worker of 3"]
    costs = ModelHandle(parallel_config, "", None).executor.recent_costs[-1]
    assert not any(cost["collectives"] for cost in costs)
    assert costs[0]["checkpoints"] > 10  # a cancel need not wait for the whole decode


def test_ranks_that_repeat_the_early_stages_give_the_same_video(workers, monkeypatch):
    model = build("one-step")
    model.enable_tiling(**DIFFUSION_TILES)
    monkeypatch.setattr("splitreel.models.decode.driver._measured", lambda _: (Topology(1, 1e9, 0, ("",) * 2), 2**40))
    cramp(monkeypatch, 2**60, bandwidth=1)
    parallel_config = workers(2, layout="auto")
    assert compare(model, latent(2, 3, 9), [parallel_config]) == ["4 tiles on 2 workers"]
    assert set(ModelHandle(parallel_config, "", None).executor.recent_costs[-1][0]["collectives"]) == {"numbers"}


@pytest.mark.parametrize("kind", ["ltx-2.3", "one-step", "two-step"])
def test_with_more_workers_than_tiles_each_tile_is_shared(workers, kind):
    model = build(kind)
    cell = model.spatial_compression_ratio
    model.enable_tiling(4 * cell, 4 * cell, 80, 4 * cell, 3 * cell, 80)
    assert compare(model, latent(2, 4, 6), [workers(4)])[0].startswith("2 tiles, each seamless")


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("seeds", [(), (3, 4)])
def test_the_global_generator_and_a_list_of_generators(workers, seeds, tiled):
    model = build("one-step")
    if tiled:
        model.enable_tiling(**DIFFUSION_TILES)
    compare(model, latent(2, 3, 5, batch=2), [workers(2)], seeds)


@pytest.mark.release
def test_the_kernel_equals_diffusers_own_masked_attention(workers):
    model = build_diffusion_decoder()  # with diffusers' default processor
    compare(model, latent(2, 3, 3), [workers(2)])


@pytest.mark.parametrize("kind", ["ltx-2.0", "one-step"])
def test_bfloat16_from_a_folder(workers, tmp_path, kind):
    model = build(kind)
    model.save_pretrained(tmp_path)
    z = latent(2, 3, 4)
    # Rounding may differ from one process, by no more than bfloat16 itself differs from float32.
    scale = run(model, z, (3,))[0].abs().max().item()
    compare(model.bfloat16(), z.bfloat16(), [workers(1), workers(3)], folder=file_ref(tmp_path), tolerance=0.04 * scale)


def test_weights_cross_once_and_again_when_edited(workers):
    model, z = build("ltx-2.3"), latent(1, 2, 2)
    decoding = decode_on_workers(model, workers(2))
    before = run(model, z)[0]
    loads = decoding.handle.executor.loads
    decoding.handle.executor.offload()
    torch.testing.assert_close(run(model, z)[0], before, atol=0, rtol=0)
    with torch.no_grad():
        model.decoder.conv_out.conv.bias += 1
    torch.testing.assert_close(run(model, z)[0], before + 1)
    assert decoding.handle.executor.loads == loads


def test_a_layer_that_may_look_sideways_is_never_split(workers, monkeypatch, caplog):
    monkeypatch.setattr("splitreel.models.diffusers_ltx.vae._KNOWN", set())
    assert compare(build("ltx-2.3"), latent(1, 3, 3), [workers(2)]) == ["whole, on one worker of 2"]
    assert "LTX2VideoUpsampler3d" in caplog.text


@pytest.mark.parametrize("tiled", [False, True])
def test_a_cancel_keeps_the_workers_and_the_next_decode_is_right(workers, monkeypatch, tiled):
    model, z, parallel_config = build("ltx-2.3"), latent(2, 8, 8), workers(2)
    if tiled:
        model.enable_tiling(**CONV_TILES)
    decoding = decode_on_workers(model, parallel_config)
    run(model, z)
    starts = decoding.handle.executor.starts
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("splitreel.workers.caller.app_hooks.AppHooks.check_interrupt", interrupt)
        run(model, z)
    assert decoding.handle.executor.starts == starts
    decoding.close()
    compare(model, z, [parallel_config])


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("kind", "z", "message"),
    [
        ("ltx-2.0", torch.zeros(1, 4, 8, 8), r"video latent \[batch, 16,"),
        ("ltx-2.0", latent(2, 1, 4), "at least 2 latent cells"),
        ("ltx-2.0", latent(2, 2, 2).half(), "Convert the latent"),
        ("one-step", latent(1, 3, 3), "at least 24 x 24 with 9 frames"),
        ("one-step", latent(2, 3, 2), "at least 24 x 24 with 9 frames"),
    ],
)
def test_bad_input_is_refused_before_it_reaches_a_worker(workers, kind, z, message):
    model = build(kind)
    decoding = decode_on_workers(model, workers(2))
    with pytest.raises(ValueError, match=message):
        run(model, z)
    assert decoding.handle is None or not decoding.handle.costs


def test_another_model_is_refused_by_name(workers):
    with pytest.raises(ValueError, match="Linear is not an LTX video decoder"):
        decode_on_workers(torch.nn.Linear(1, 1), workers(1))


def cramp(monkeypatch, limit, bandwidth=1e9):
    def handle(parallel_config, factory, source, size):
        source = source | {"limit": limit, "bandwidth": bandwidth}
        return ModelHandle(parallel_config, "tests.decode.cramped:Cramped", source, size)

    monkeypatch.setattr(decode_module, "ModelHandle", handle)


@pytest.mark.parametrize(("kind", "limit"), [("ltx-2.0", 150_000), ("one-step", 75_000)])
@pytest.mark.release_except("ltx-2.0")
def test_a_share_that_does_not_fit_falls_back_to_tiles_and_says_so(workers, monkeypatch, caplog, kind, limit):
    model, z = build(kind), latent(2, 6, 16)
    cramp(monkeypatch, limit)
    decoding = decode_on_workers(model, workers(2))
    starts = ModelHandle(workers(2), "", None).executor.starts
    with caplog.at_level(logging.WARNING, "splitreel"):
        video, states = run(model, z, (3,))
    assert decoding.handle.executor.starts == starts
    assert "retrying with 1 x 2 x 4 tiles on 2 workers" in caplog.messages[-1]
    assert not model.use_tiling
    decoding.close()
    cell = model.spatial_compression_ratio
    model.enable_tiling(5 * cell, 6 * cell, 80, 3 * cell, 4 * cell, 80)
    torch.testing.assert_close((video, states), run(model, z, (3,)), atol=1e-4, rtol=0)


def test_no_room_even_for_the_smallest_tiles_is_an_error_with_advice(workers, monkeypatch):
    model = build("ltx-2.3")
    cramp(monkeypatch, 0)
    decode_on_workers(model, workers(2))
    with pytest.raises(DoesNotFit, match="even in the smallest tiles"):
        run(model, latent(1, 6, 6))
    monkeypatch.undo()
    compare(build("ltx-2.3"), latent(1, 2, 2), [workers(2)])
