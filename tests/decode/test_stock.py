"""The launcher's VAE in a real ComfyUI, against the live stock result. Every limit bounds the worst pixel."""

import json

import pytest

from support.comfy_server import PromptFailed
from support.ltx_files import file_name

pytestmark = pytest.mark.comfyui

EVERYONE = [1, 2, 3, 4]
TILES = {"tile_x": 2, "tile_y": 2, "overlap": 1, "tile_t": 2, "overlap_t": 1}


@pytest.fixture
def call(comfy):
    return lambda function, **arguments: comfy.call(f"decode.stock_vaes:{function}", **arguments)


@pytest.fixture
def same(call):
    """Compares decodes, and returns how the workers said they did each."""

    def compare(name, shape, counts, **options):
        results = call("compare", name=name, shape=shape, counts=counts, **options)
        assert [result for result in results if result["absolute"] > 1e-4 or not result["same_generator"]] == []
        return [result["how"] for result in results]

    return compare


@pytest.mark.parametrize("name", ["video", "2.0", "2.3", "coarse"])
def test_plain_decode_is_seamless_at_odd_sizes(same, name):
    notes = same(name, [1, 2, 3, 5], EVERYONE)
    assert [note.split(",")[0] for note in notes] == ["whole", "seamless", "seamless", "seamless"]


@pytest.mark.parametrize("name", ["2.3", "2.5-video-vae"])
@pytest.mark.release_except("2.3")
def test_shares_of_any_proportion_are_seamless(call, name):
    assert max(call("with_uneven_shares", name=name, shape=[1, 1, 5, 7])) <= 1e-4


@pytest.mark.parametrize("name", ["video", "2.3", "2.5-video-vae"])
def test_plain_decode_of_one_frame(same, name):
    assert all(note.startswith("seamless") for note in same(name, [1, 1, 5, 3], EVERYONE[1:]))


@pytest.mark.parametrize("name", ["2.3", "two-step"])
def test_plain_decode_of_a_batch(same, name):
    same(name, [2, 1, 2, 3], [3])


def test_a_batch_that_draws_noise_from_the_global_generator(call):
    assert call("batch_one_by_one") <= 1e-4


@pytest.mark.parametrize(("name", "shape"), [("2.3", [1, 2, 12, 12]), ("2.5-video-vae", [1, 1, 6, 16])])
@pytest.mark.release_except("2.3")
def test_each_of_two_workers_needs_at_most_65_percent_of_stocks_memory(call, name, shape):
    assert 0.1 < call("memory_share", name=name, shape=shape) <= 0.65


def test_a_volume_smaller_than_the_window_and_the_pool(same):
    assert same("2.5-video-vae", [1, 1, 1, 2], [4]) + same("2.3", [1, 2, 1, 1], [4]) == [
        "seamless, in 1 x 2 shares",
        "whole, on one worker of 4",
    ]


@pytest.mark.parametrize("name", ["2.0", "2.3", "causal"])
def test_unequal_shares_stay_in_step_when_the_decoder_streams_through_time(call, name):
    whole, chunked = (call("compare", name=name, shape=[1, 3, 2, 5], counts=[3], chunk_bytes=n)[0] for n in (0, 30_000))
    assert chunked["borders"] > 2 * whole["borders"]
    assert chunked["absolute"] <= 1e-4


@pytest.mark.parametrize(("count", "short"), [(2, [1]), (3, [0, 1])])
def test_a_known_size_needs_no_roll_call_per_halo_and_still_survives_a_lack_of_memory(call, count, short):
    errors, halos, roll_calls, starts = zip(
        *call("repeated", name="2.3", shape=[1, 3, 2, 5], count=count, short=short), strict=True
    )
    assert max(errors) <= 1e-4 and errors[2] == 0 and len(set(starts)) == 1
    assert halos[0] == halos[1] == halos[3] > 20 and roll_calls[1] == roll_calls[3] == 2


def test_a_narrow_decoder_is_shared_when_the_video_is_large_enough(call):
    assert call("workers_chosen", name="2.3", sizes=[[2, 2, 1], [5, 11, 25]]) == [1, 2]


def test_a_norm_over_the_whole_picture_is_not_split(same):
    assert same("group-norm", [1, 1, 2, 2], [2]) == ["whole, on one worker of 2"]


@pytest.mark.parametrize("name", ["video", "2.0", "2.3", "coarse"])
@pytest.mark.release_except("video", "2.3")
def test_tiled_decode_makes_stocks_tiles(same, name):
    assert all(" tiles" in note for note in same(name, [1, 3, 2, 3], EVERYONE, tiling=TILES))


@pytest.mark.parametrize("name", ["video", "coarse"])
def test_tiled_decode_of_one_frame_in_a_batch_with_remnants(same, name):
    same(name, [2, 1, 6, 4], [3], tiling=TILES | {"tile_x": 3, "tile_y": 3})


@pytest.mark.parametrize("name", ["video", "coarse"])
def test_more_workers_than_tiles(same, name):
    tiling = TILES | {"tile_x": 4, "tile_y": 9}
    assert same(name, [1, 1, 7, 9], [4], tiling=tiling)[0].startswith("2 tiles, each seamless")


def test_the_order_of_arrival_changes_no_bit(call):
    assert call("arrival_orders", tiling=TILES)


def test_planned_tiles_have_weights_that_sum_to_one_and_no_ghosts_at_joins(call):
    results = call("planned_blends")
    assert all(planned == made > 1 and error < 1e-6 for planned, made, error in results), results


@pytest.mark.parametrize("tiling", [None, TILES])
@pytest.mark.parametrize("name", ["2.0", "coarse"])
def test_bfloat16_differs_from_stock_by_no_more_than_its_own_rounding(call, name, tiling):
    alone, shared = call("compare", name=name, shape=[1, 2, 2, 3], counts=[1, 3], tiling=tiling, dtype="bfloat16")
    assert shared["rounding"] > 0 and max(alone["relative"], shared["relative"]) <= shared["rounding"]


def test_out_of_memory_retries_with_stocks_tiles_and_keeps_the_workers(call):
    result = call("fall_back", name="2.0", shape=[1, 1, 8, 26], limit=20_000)
    assert " tiles" in result["how"] and result["untiled"] > 1e-3
    assert max(result["absolute"], result["afterwards"]) <= 1e-4 and result["restarts"] == 0


def test_tiles_that_do_not_fit_either_leave_the_decode_to_comfyui(comfy, call):
    assert call("fall_back", name="2.0", shape=[1, 1, 8, 26], limit=5_000)["untiled"] == 0
    assert "Decoding runs unsplit, on one device. Workers cannot take these tiles" in comfy.log_tail()


@pytest.mark.parametrize("tiling", [None, TILES])
def test_a_nodes_own_process_output_is_used_as_stock_uses_it(call, tiling):
    error, seen = call("own_processing", name="2.3", tiling=tiling)
    assert error <= 1e-4 and seen == [[2, 3, 1, 96, 96]] * 2


def test_videos_share_noise_in_the_batches_that_stock_makes_on_the_first_card(call):
    ours, one_by_one = call("batches", name="coarse")
    assert ours <= 1e-4 < 1e-2 < one_by_one


@pytest.mark.parametrize("name", ["video", "2.5-video-vae"])
def test_statistics_and_weights_are_stocks(call, name):
    assert call("other_uses", name=name) == [True] * 3


def test_noise_settings_made_after_the_launcher_apply(call):
    to_stock, to_default = call("decoder_noise_settings")
    assert to_stock <= 1e-4 < 1e-2 < to_default


def test_a_repeat_loads_nothing_and_unloading_releases_the_decoder(call):
    kept, released = {"held": True, "loads": 0, "same": True}, {"held": False, "loads": 1, "same": True}
    assert call("offload_and_release") == [kept, kept, released]


@pytest.mark.parametrize(("name", "said"), [("2.5-audio-vae", "is an audio VAE"), ("0.9.1", "draws noise inside")])
def test_a_vae_that_gains_nothing_stays_stock_and_says_so(comfy, call, name, said):
    assert call("passes_through", name=name)
    assert said in comfy.log_tail()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("image", "a PixelspaceConversionVAE, which is not a video VAE that they know"),
        ("unrecorded", "a vae that no stock loader gives"),
        ("tiles itself", "interface has changed"),
        ("patched later", "a patch on decoder.conv_in.conv.bias"),
        ("hooked", "a hook on decoder.conv_in"),
        ("audio latent", r"not one of shape \[1, 8, 4, 16\]"),
        ("thin", "at least 2 latent cells"),
    ],
)
def test_refusals_name_the_cause(call, case, message):
    with pytest.raises(PromptFailed, match=message):
        call("refused", case=case)


@pytest.mark.parametrize(
    "node",
    [
        {"class_type": "VAEDecode", "inputs": {}},
        {
            "class_type": "VAEDecodeTiled",
            "inputs": {"tile_size": 128, "overlap": 32, "temporal_size": 16, "temporal_overlap": 8},
        },
    ],
)
def test_stock_nodes_decode_through_the_launcher(comfy, node):
    make = {"function": "decode.stock_vaes:latent_output", "arguments": '{"shape": [1, 3, 3, 6]}'}
    compare = {"function": "support.in_server:difference", "arguments": "{}", "a": ["ours", 0], "b": ["stock", 0]}
    prompt = {
        "load": {"class_type": "CheckpointLoaderSimple", "inputs": {"ckpt_name": file_name("2.3")}},
        "launch": {
            "class_type": "SplitreelLauncher",
            "inputs": {"model": ["load", 0], "vae": ["load", 2], "devices": "cpu:2", "layout": "ulysses"},
        },
        "latent": {"class_type": "TestMake", "inputs": make},
        "stock": {**node, "inputs": node["inputs"] | {"samples": ["latent", 0], "vae": ["load", 2]}},
        "ours": {**node, "inputs": node["inputs"] | {"samples": ["latent", 0], "vae": ["launch", 1]}},
        "compare": {"class_type": "TestCall", "inputs": compare},
    }
    assert json.loads(comfy.run(prompt)["compare"]["text"][0])["absolute"] <= 1e-4
    note = comfy.call("support.in_server:status", devices="cpu:2")["notes"]["decode"]
    assert note == ("seamless, in 1 x 2 shares" if node["class_type"] == "VAEDecode" else "4 tiles on 2 workers")
