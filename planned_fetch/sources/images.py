"""Encoded images as tensors."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from planned_fetch.sources.collation import WholeList

_MODES = ("RGB", "RGBA", "L")


def decode_image(value: Any, mode: str = "RGB") -> Any:
    """An image as uint8 [channel, height, width], upright by its EXIF orientation. For `column_transforms`.

    A window's images become [time, channel, height, width], or a list if one is None or of another size.
    An image with more than 8 bits of grey, such as a depth map, keeps its values in one int32 or float32 channel.

    Args:
        value: The bytes of an image, a struct with them under "bytes", a list of those, or None.
        mode: "RGB", "RGBA" or "L" for grey. Palette, grey and CMYK images are converted to it.
    """
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, not {mode!r:.40}.")
    if isinstance(value, Mapping) and value.get("bytes") is not None:
        value = value["bytes"]
    if value is None:
        return None
    if isinstance(value, bytes | bytearray | memoryview):
        return _decoded(value, mode)
    if not isinstance(value, list | tuple):
        raise TypeError(f"decode_image takes an image's bytes or a list of them, not {type(value).__name__}.")
    images = [decode_image(each, mode) for each in value]
    kinds = {(image.shape, image.dtype) if isinstance(image, torch.Tensor) else None for image in images}
    if len(kinds) != 1 or None in kinds:
        return WholeList(images)
    return images[0][None] if len(images) == 1 else torch.stack(images)


def _decoded(data: bytes | bytearray | memoryview, mode: str) -> torch.Tensor:
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise ImportError(
            "Decoding images needs Pillow, from the extra `video`: pip install 'planned-fetch[video]'", name="PIL"
        ) from error
    try:
        with Image.open(io.BytesIO(data)) as image:
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith(("I", "F")):
                pixels = np.asarray(image).astype(np.float32 if image.mode == "F" else np.int32)
            else:
                # Pillow can read a palette's transparency only on the way to RGBA.
                colours = image.convert("RGBA") if image.mode == "P" else image
                pixels = np.asarray(colours if colours.mode == mode else colours.convert(mode))
    except (OSError, SyntaxError) as error:
        # Not an OSError, which the loader would try again.
        raise ValueError(f"These {len(data)} bytes are not a whole image: {error}. Repair that row.") from error
    return torch.from_numpy(np.atleast_3d(pixels).transpose(2, 0, 1).copy())
