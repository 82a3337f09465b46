"""Images of more than 8 bits, more than three bands, or nothing to see."""

import dataclasses
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from cvdatasets.dataset import ImageWrapperDataset
from cvfinetune.data import (
    ImageDataset,
    check_images,
    check_photos,
    find_value_range,
    point_out_blank,
    read_annotations,
    read_image,
    read_photos,
)
from cvfinetune.errors import UserError
from cvfinetune.preprocessing import Preprocessing

COLOUR = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
GREY = COLOUR[..., 0]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        Path(name).mkdir()


def twelve(pixels):
    return np.rint(pixels * (4095 / 255)).astype(np.uint16)


def kelvin(pixels, dtype=np.float32):
    return (280 + pixels * (40 / 255)).astype(dtype)


def png(values, name="a/1.png"):
    """In 16 bits, which Pillow writes only for grey."""
    height, width, n_bands = np.atleast_3d(values).shape
    header = struct.pack(">IIBB3x", width, height, 16, [0, 4, 2, 6][n_bands - 1])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    Path(name).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return name


def tiff(values, name="a/1.tif", **options):
    tifffile.imwrite(name, values, **options)
    return name


def with_band(values, level):
    return np.dstack([values, np.full(values.shape[:2], level, values.dtype)])


RGB, TURNED = {"photometric": "rgb"}, {"extratags": [(274, "H", 1, 6)]}
DEEP = {
    "grey png": (GREY, lambda: png(twelve(GREY))),
    "grey png with alpha": (GREY, lambda: png(with_band(twelve(GREY), 65535))),
    "colour png": (COLOUR, lambda: png(twelve(COLOUR))),
    "colour png with alpha": (COLOUR, lambda: png(with_band(twelve(COLOUR), 65535))),
    "8 of 16 bits": (GREY, lambda: png(GREY)),
    "signed": (GREY, lambda: tiff(GREY.astype(np.int16) * 8 - 1000)),
    "colour tiff": (COLOUR, lambda: tiff(twelve(COLOUR), **RGB)),
    "big-endian": (COLOUR, lambda: tiff(twelve(COLOUR), byteorder=">", **RGB)),
    "deflated": (COLOUR, lambda: tiff(twelve(COLOUR), compression="zlib", **RGB)),
    "turned": (COLOUR, lambda: tiff(np.rot90(twelve(COLOUR)), **TURNED, **RGB)),
    "planes": (COLOUR, lambda: tiff(twelve(COLOUR).transpose(2, 0, 1), planarconfig=2, **RGB)),
    "unnamed bands": (COLOUR, lambda: tiff(twelve(COLOUR), photometric=1, planarconfig=1)),
    "infrared": (COLOUR, lambda: tiff(with_band(twelve(COLOUR), 100), **RGB)),
    "floats": (GREY, lambda: tiff(kelvin(GREY))),
    "float64": (GREY, lambda: tiff(kelvin(GREY, np.float64), bigtiff=True)),
    "colour floats": (COLOUR, lambda: tiff(np.rot90(kelvin(COLOUR)), **TURNED, **RGB)),
}


@pytest.mark.parametrize("case", DEEP)
def test_any_depth_gives_the_pixels_of_8_bits(case):
    pixels, write = DEEP[case]
    value_range = find_value_range([path := write()])
    expected = Image.fromarray(pixels).convert("RGB")
    np.testing.assert_array_equal(read_image(path, value_range=value_range), expected)


def test_without_a_range_files_are_read_as_released():
    np.testing.assert_array_equal(read_image(png(twelve(COLOUR))), twelve(COLOUR) >> 8)
    np.testing.assert_array_equal(
        read_image(png(twelve(GREY))).getchannel(0), np.rint(twelve(GREY) / 257)
    )
    assert read_image(tiff(kelvin(GREY))).getextrema() == ((255, 255),) * 3


def test_one_scale_for_all_photos_in_any_order_despite_outliers():
    spoilt = kelvin(GREY)
    spoilt[0, :3] = 60_000, np.nan, np.inf
    spoilt[1:20] = np.finfo(np.float32).min
    paths = [tiff(spoilt), tiff(kelvin(GREY // 4), "a/dim.tif"), "missing.jpg", "a/plain.png"]
    Image.fromarray(COLOUR).save(paths[-1])
    value_range = find_value_range(paths)
    assert value_range == find_value_range(paths[::-1]) == pytest.approx((280, 320), abs=0.2)
    assert np.max(read_image("a/dim.tif", value_range=value_range)) == 63
    assert find_value_range(paths[2:]) is None
    np.testing.assert_array_equal(read_image(paths[-1], value_range=value_range), COLOUR)


def test_the_range_is_stored_and_holds_for_files_images_and_arrays():
    prepare = Preprocessing(16, value_range=np.float32([280, 320]))
    assert Preprocessing(**json.loads(json.dumps(dataclasses.asdict(prepare)))) == prepare
    expected = Preprocessing(16)(GREY)
    for image in (kelvin(GREY), Image.fromarray(kelvin(GREY)), GREY):
        np.testing.assert_array_equal(prepare(image), expected)
    tiff(kelvin(GREY))
    photos = read_annotations(".")
    np.testing.assert_array_equal(ImageDataset(photos, photos.uuids, prepare)[0][0], expected)
    old = ImageWrapperDataset(uuids=photos.uuids, annotations=photos)
    old.value_range = prepare.value_range
    np.testing.assert_array_equal(old.image_wrapped(0).im_array[..., 0], GREY)


@pytest.mark.parametrize("value_range", [(1, 1), (2, 1), (0, np.inf), (0,), "01"])
def test_a_range_must_ascend(value_range):
    with pytest.raises(UserError, match="value_range must be two numbers"):
        Preprocessing(value_range=value_range)


@pytest.mark.parametrize("value_range", [None, (0, 65535)])
def test_transparency_in_16_bit_grey(value_range):
    Image.fromarray(np.uint16([[0, 32896]])).save("1.png", transparency=0)
    assert np.asarray(read_image("1.png", None, value_range))[0, :, 0].tolist() == [255, 128]


@pytest.mark.parametrize(
    ("values", "value_range", "warning"),
    [
        (twelve(GREY), None, "lose their contrast, as the weights store no value range"),
        (kelvin(GREY), None, "lose their contrast"),
        (kelvin(GREY), (0, 4095), "on the scale from 0 to 4095"),
        (GREY, (0, 4095), "no effect"),
        (np.zeros_like(GREY), None, "come out blank"),
        (kelvin(GREY), (280, 320), ""),
        (GREY * np.uint16(257), None, ""),
        (GREY, None, ""),
    ],
)
def test_lost_contrast_gets_a_warning(values, value_range, warning, caplog):
    point_out_blank([tiff(values, compression="zlib"), "missing.jpg"], value_range)
    assert warning in caplog.text
    assert bool(warning) == bool(caplog.text)


def test_white_strokes_on_a_transparent_ground_get_a_warning(caplog):
    for name, ink in (("black.png", 0), ("white.png", 255)):
        Image.fromarray(np.dstack([np.full_like(COLOUR, ink), GREY])).save(name)
    point_out_blank(["black.png", "white.png"], None)
    assert "transparent becomes white: 1 of 2: white.png" in caplog.text


def test_check_finds_no_duplicates_among_different_floats():
    tiff(kelvin(GREY)), tiff(kelvin(GREY.T), "b/1.tif"), tiff(kelvin(GREY[::-1]), "b/2.tif")
    titles = [finding.title for finding in check_photos([read_photos(".")])]
    assert [title.split(",")[0] for title in titles] == ["Tiny classes"]


@pytest.mark.parametrize("planes", [1, 2])
def test_many_bands_get_one_message(planes, caplog):
    for name in ("a/1.tif", "a/2.tif", "b/1.tif"):
        tiff(np.zeros((13, 13, 13), np.uint16), name, photometric=1, planarconfig=planes)
    with pytest.raises(UserError) as refusal:
        check_images(read_photos("."))
    assert (str(refusal.value).count("13 bands"), caplog.text) == (1, "")


def test_a_fourth_band_is_transparency_only_if_it_is_a_mask(caplog):
    for options in ({}, {"extrasamples": ["unspecified"]}):
        path = tiff(np.dstack([COLOUR, GREY]), **RGB, **options)
        np.testing.assert_array_equal(read_image(path), COLOUR)
        point_out_blank([path], None)
    assert caplog.text.count("4 bands") == 2
    masked = read_image(tiff(np.dstack([COLOUR, (GREY > 99) * np.uint8(255)]), **RGB))
    np.testing.assert_array_equal(masked, np.where(GREY[..., None] > 99, COLOUR, 255))


def test_heic_is_read_upright():
    """The file is ours: red above blue, stored on its side."""
    pixels = np.asarray(read_image(Path(__file__).with_name("formats") / "turned.heic"))
    assert pixels.shape == (64, 96, 3)
    np.testing.assert_allclose(pixels[[8, 56], 48], [[255, 0, 0], [0, 0, 255]], atol=8)


def test_a_table_may_list_images_with_any_suffix():
    for name, kind in (("a/e", "JPEG"), ("b/f.tga", "TGA")):
        Image.fromarray(COLOUR).save(name, kind)
    Path("t.csv").write_text("path,label\na/e,a\nb/f.tga,b\n")
    assert check_images(read_photos("t.csv")).uuids == ["a/e", "b/f.tga"]
