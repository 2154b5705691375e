"""Reading the first frame from an image file of any mode."""

from __future__ import annotations

import warnings
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch

from ..models.limits import MOST_IMAGE_PIXELS, check_image_size

_BITS_PER_SAMPLE = 258  # a TIFF tag


def read_image(path: Path) -> torch.Tensor:
    """[height, width, 3] in 0..1, upright, and with 8 bits of precision. Transparency is ignored, as ComfyUI does."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)
            with PIL.Image.open(path) as image:
                check_image_size(*image.size)
                upright = PIL.ImageOps.exif_transpose(image)
                if image.mode == "F" or image.mode.startswith("I"):  # convert() would clip these at 255
                    values = np.array(upright, np.float32)
                    upright = PIL.Image.fromarray((values * (255 / _white(image, values))).round().astype(np.uint8))
                return torch.from_numpy(np.array(upright.convert("RGB"))) / 255
    except PIL.Image.DecompressionBombError:
        limit = f"the limit of {MOST_IMAGE_PIXELS // 10**6} megapixels"
        raise ValueError(f"The image {path} is over {limit}. Scale it down.") from None
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(f"The image {path} cannot be read ({error}). Give a PNG, JPEG or WebP file.") from None


def _white(image: PIL.Image.Image, values: np.ndarray) -> int:
    """The value of white in a grey image of more than 8 bits. Files of 32 bits do not say it."""
    if image.mode.startswith("I;16"):
        return int(2 ** getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))[0] - 1)
    if image.mode == "I" and image.format in ("PPM", "PNG"):  # Pillow has scaled these to 16 bits
        return 65535
    low, high = values.min(), values.max()
    if low >= 0 and high <= 1 and image.mode == "F":
        return 1
    if low >= 0 and high <= 65535 and (values == values.round()).all():
        return 255 if high <= 255 else 65535
    raise ValueError(
        f"The image's values run from {low:g} to {high:g}, so it is not clear which is white. Save it with 16 bits."
    )
