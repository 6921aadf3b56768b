import io
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from planned_fetch.sources.collation import WholeList
from planned_fetch.sources.images import decode_image
from tests.sources.comparing import assert_same

PIXELS = np.arange(2 * 4 * 3, dtype=np.uint8).reshape(2, 4, 3) * 10
EXPECTED = torch.from_numpy(PIXELS).permute(2, 0, 1)
ORIENTATION = 0x0112


def encoded(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("orientation", "upright"),
    [(1, EXPECTED), (2, EXPECTED.flip(2)), (3, EXPECTED.flip(1, 2)), (6, EXPECTED.rot90(-1, (1, 2)))],
)
def test_an_image_is_upright_with_channels_first(orientation, upright):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    assert_same(decode_image(encoded(Image.fromarray(PIXELS), exif=exif)), upright)


def test_a_palette_gives_colours_and_transparency():
    image = Image.frombytes("P", (4, 2), bytes(range(8)))
    image.putpalette(PIXELS.tobytes())
    data = encoded(image, transparency=bytes([0, 128]))
    assert_same(decode_image(data), EXPECTED)
    assert decode_image(data, "RGBA")[3].tolist() == [[0, 128, 255, 255], [255] * 4]


def test_grey_fills_three_channels_unless_it_is_deeper_than_a_byte():
    grey = encoded(Image.fromarray(PIXELS[..., 0]))
    assert_same(decode_image(grey), EXPECTED[[0, 0, 0]])
    assert_same(decode_image(grey, "L"), EXPECTED[:1])
    depth = encoded(Image.fromarray(np.array([[1, 65535]], np.uint16)))
    assert_same(decode_image(depth), torch.tensor([[[1, 65535]]], dtype=torch.int32))


def test_a_window_is_stacked_if_it_is_regular():
    whole, part = encoded(Image.fromarray(PIXELS)), encoded(Image.fromarray(PIXELS[:1]))
    assert_same(decode_image([whole]), EXPECTED[None])
    assert_same(decode_image([whole, whole]), torch.stack([EXPECTED] * 2))
    assert_same(decode_image([whole, part]), WholeList([EXPECTED, EXPECTED[:, :1]]))
    assert_same(decode_image([whole, None]), WholeList([EXPECTED, None]))


def test_what_is_no_image(monkeypatch):
    jpeg = encoded(Image.effect_noise((64, 64), 50), "JPEG")
    for data in (b"", b"text", jpeg[:-500]):
        with pytest.raises(ValueError, match=f"These {len(data)} bytes are not a whole image"):
            decode_image(data)
    with pytest.raises(TypeError, match="not str"):
        decode_image("image.png")
    with pytest.raises(ValueError, match="mode must be one of"):
        decode_image(jpeg, "BGR")
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ImportError, match=r"planned-fetch\[video\]"):
        decode_image(jpeg)


def test_an_image_may_be_a_struct_of_bytes_and_path():
    cell = {"bytes": encoded(Image.fromarray(PIXELS)), "path": "0.png"}
    assert torch.equal(decode_image([cell, cell]), torch.stack([EXPECTED, EXPECTED]))
