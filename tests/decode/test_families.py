"""Encodes of every family, and MiniMax H3's decodes, in a real ComfyUI against the live stock result."""

import pytest

pytestmark = pytest.mark.comfyui


@pytest.fixture
def call(comfy):
    return lambda function, **arguments: comfy.call(f"decode.round_trips:{function}", **arguments)


@pytest.fixture
def same(call):
    """Compares, and returns how the workers said they did each."""

    def compare(name, method, shape, counts, limit=1e-4, **more):
        results = call("compare", name=name, method=method, shape=shape, counts=counts, **more)
        assert max(error for error, _ in results) <= limit, results
        return [how for _, how in results]

    return compare


def test_h3_decodes_its_own_tiles_on_one_to_four_workers(same):
    notes = same("h3", "decode", [1, 12, 6, 9], [1, 2, 3, 4])
    assert notes == ["12 tiles on one worker", *(f"12 tiles on {count} workers" for count in (2, 3, 4))]


@pytest.mark.parametrize(
    ("method", "shape"), [("decode", [2, 1, 5, 3]), ("decode", [1, 2, 1, 1]), ("decode_tiled", [2, 9, 2, 5])]
)
def test_h3_decodes_images_batches_and_odd_lengths(same, method, shape):
    assert "here" not in same("h3", method, shape, [3])


@pytest.mark.parametrize("name", ["h3-half", "h3-int8"])
def test_h3_in_its_released_formats_gives_stocks_bits(same, name):
    assert same(name, "decode", [1, 2, 3, 6], [2], limit=0) == ["2 tiles on 2 workers"]


@pytest.mark.parametrize(("method", "shape"), [("encode", [22, 32, 80]), ("encode_tiled", [2, 3, 80, 32])])
def test_h3_encodes_its_own_tiles(same, method, shape):
    assert same("h3", method, shape, [3]) == ["4 tiles on 3 workers"]


@pytest.mark.release_except("2.3", "wan 2.2")
@pytest.mark.parametrize(
    ("name", "cell"), [("video", 32), ("2.3", 32), ("2.5-video-vae", 32), ("wan 2.1", 8), ("wan 2.2", 16)]
)
def test_an_encode_is_seamless_at_odd_sizes(same, name, cell):
    notes = same(name, "encode", [18, 3 * cell, 5 * cell], [1, 2, 3, 4])
    assert [note.split(",")[0] for note in notes] == ["whole", "seamless", "seamless", "seamless"]


@pytest.mark.parametrize("name", ["video", "2.3"])
def test_unequal_shares_stay_in_step_when_the_encoder_streams_through_time(same, name):
    assert same(name, "encode", [17, 64, 160], [3], chunk_bytes=20_000)[0].startswith("seamless")


def test_a_batch_of_videos_is_dealt_out(same):
    assert same("2.3", "encode", [2, 17, 64, 160], [3], chunk_bytes=20_000) == ["2 tiles on 2 workers of 3"]


@pytest.mark.parametrize(("name", "cell"), [("2.3", 32), ("wan 2.1", 8), ("wan 2.2", 16)])
@pytest.mark.release_except("2.3")
def test_a_tiled_encode_makes_stocks_tiles(same, name, cell):
    options = {"tile_x": 3 * cell, "tile_y": 3 * cell, "overlap": cell, "tile_t": 16, "overlap_t": 8}
    assert " tiles on 2 workers" in same(name, "encode_tiled", [25, 4 * cell, 5 * cell], [2], options=options)[0]


def test_one_image_is_encoded_in_comfyuis_process(same):
    assert same("2.3", "encode", [1, 64, 96], [2], limit=0) == ["here"]


@pytest.mark.parametrize(
    ("method", "options", "calls"),
    [("encode", {}, 1), ("encode_tiled", {"tile_x": 96, "tile_y": 96, "overlap": 32}, 2)],
)
def test_a_nodes_own_process_input_is_used_as_stock_uses_it(call, method, options, calls):
    error, ours, stocks = call("own_process_input", method=method, options=options)
    assert error <= 1e-4 and ours == stocks == calls


def test_tiles_that_cut_through_latent_cells_are_encoded_unsplit(comfy, call):
    assert call("odd_tiles")
    assert "Encoding runs unsplit, on one device. Workers cannot take this size" in comfy.log_tail()


@pytest.mark.parametrize(("name", "count"), [("2.3", 2), ("2.3", 3), ("coarse", 3), ("wan 2.1", 2)])
def test_the_video_is_the_memory_that_the_workers_wrote(call, name, count):
    file, pieces = call("frames_in_place", name=name, count=count)
    assert file.startswith("/memfd:splitreel-frames") and set(pieces) == {0}


def test_the_share_of_another_host_comes_in_a_message(same, call):
    assert same("2.3", "decode", [1, 2, 2, 4], [2], afar=1) == ["seamless, in 1 x 2 shares"]
    assert sorted(call("frames_in_place", name="2.3", count=2, afar=1)[1]) == [0, 3 * 64 * 96]


@pytest.mark.release
def test_a_worker_writes_little_memory_while_it_builds_h3s_released_vae(call):
    written, weights = call("memory_of_released_h3")
    assert written < weights / 4 and weights > 5e9
