"""The first frame, from every mode that Pillow opens."""

import numpy as np
import PIL.Image
import pytest
import torch

from splitreel.cli.images import read_image
from splitreel.models import limits

GREYS = np.arange(256, dtype=np.uint8).reshape(8, 32)
WIDE = GREYS.astype(np.uint16) * 257


def assert_greys(path, greys=GREYS, levels=0):
    expected = torch.from_numpy(greys.copy())[..., None].expand(-1, -1, 3) / 255
    torch.testing.assert_close(read_image(path), expected, atol=(levels + 0.1) / 255, rtol=0)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("LA", "png"), ("P", "gif"), ("PA", "tiff"), ("RGBA", "png"), ("CMYK", "tiff")],
)
def test_eight_bit_modes(tmp_path, mode, suffix):
    PIL.Image.fromarray(GREYS).convert(mode).save(tmp_path / f"a.{suffix}")
    assert_greys(tmp_path / f"a.{suffix}")


def test_one_bit_and_lab(tmp_path):
    PIL.Image.fromarray(GREYS > 99).save(tmp_path / "a.pbm")
    assert_greys(tmp_path / "a.pbm", (GREYS > 99) * np.uint8(255))
    PIL.Image.fromarray(GREYS).convert("RGB").convert("LAB").save(tmp_path / "a.tiff")
    assert_greys(tmp_path / "a.tiff", levels=2)


@pytest.mark.parametrize(
    ("values", "suffix"),
    [
        (WIDE, "pgm"),
        (WIDE, "png"),
        (WIDE, "tiff"),
        (WIDE.astype(">u2"), "tiff"),
        (WIDE.astype(np.int32), "tiff"),
        (GREYS.astype(np.int32), "tiff"),
        (GREYS.astype(np.float32), "tiff"),
        (GREYS.astype(np.float32) / 255, "tiff"),
        (GREYS.astype(np.float32) / 255, "pfm"),
    ],
    ids=range(9),
)
def test_more_than_eight_bits(tmp_path, values, suffix):
    PIL.Image.fromarray(values).save(tmp_path / f"a.{suffix}")
    assert_greys(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize("white", [1023, 4095, 65535])
def test_a_pgm_is_scaled_by_its_own_white_even_if_it_is_dark(tmp_path, white):
    for greys in (GREYS, GREYS // 255):
        (tmp_path / "a.pgm").write_bytes(
            b"P5 32 8 %d\n" % white + (greys / 255 * white).round().astype(">u2").tobytes()
        )
        assert_greys(tmp_path / "a.pgm", greys)


@pytest.mark.parametrize("values", [GREYS / 100, GREYS - 1.0, GREYS * np.nan], ids=["bright", "negative", "nan"])
def test_values_with_no_clear_white_are_refused(tmp_path, values):
    PIL.Image.fromarray(values.astype(np.float32)).save(tmp_path / "a.tiff")
    with pytest.raises(ValueError, match="not clear which is white"):
        read_image(tmp_path / "a.tiff")


@pytest.mark.parametrize("values", [GREYS, WIDE], ids=["8", "16"])
def test_a_photo_arrives_upright(tmp_path, values):
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    PIL.Image.fromarray(values).save(tmp_path / "a.png", exif=turned)
    assert_greys(tmp_path / "a.png", np.rot90(GREYS, -1))


@pytest.mark.parametrize("side", [11_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "a.pgm").write_bytes(b"P5 %d %d 255\n" % (side, side))
    with pytest.raises(ValueError, match=f"limit of {limits.MOST_IMAGE_PIXELS // 10**6} megapixels"):
        read_image(tmp_path / "a.pgm")
