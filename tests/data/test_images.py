import csv
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from cvfinetune.data import check_images, read_annotations, read_image
from cvfinetune.errors import UserError
from cvfinetune.preprocessing import Preprocessing

PIXELS = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)


def encoded(kind, image=None, **options):
    file = io.BytesIO()
    (image or Image.fromarray(PIXELS)).save(file, kind, **options)
    return file.getvalue()


def read_back(data):
    image = read_image(io.BytesIO(data))
    assert image.mode == "RGB"
    return np.asarray(image)


def billion_pixel_png():
    data = encoded("PNG")
    header = b"IHDR" + struct.pack(">II", 40_000, 25_000) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.fixture
def folder(tmp_path):
    for split in ("train", "val"):
        (tmp_path / split / "a").mkdir(parents=True)
        (tmp_path / split / "a/good.jpg").write_bytes(encoded("JPEG"))
    return tmp_path


# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", STORED)
def test_images_are_turned_upright_once(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / "photo"
    path.write_bytes(encoded(kind, Image.fromarray(STORED[orientation]), exif=exif, lossless=True))
    np.testing.assert_array_equal(read_image(path), PIXELS)
    prepare = Preprocessing(16)
    np.testing.assert_array_equal(prepare(read_image(path)), prepare(PIXELS))
    with Image.open(path) as opened:
        np.testing.assert_array_equal(prepare(opened), prepare(PIXELS))


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("PNG", PIXELS[..., 0]),
        ("PNG", PIXELS[..., 0] * np.uint16(257)),
        ("PPM", PIXELS[..., 0] * np.uint16(257)),
        ("TIFF", (PIXELS[..., 0] * np.uint16(257)).astype(">u2")),
        ("TIFF", PIXELS[..., 0] / np.float32(255)),
    ],
)
def test_grey_of_any_depth(kind, values):
    np.testing.assert_array_equal(
        read_back(encoded(kind, Image.fromarray(values))), PIXELS[..., [0] * 3]
    )


def test_palette_alpha_and_cmyk():
    palette = Image.new("P", (2, 1))
    palette.putpalette([9, 9, 9, 200, 100, 0])
    palette.putpixel((1, 0), 1)
    assert read_back(encoded("GIF", palette, transparency=0)).tolist() == [
        [[255] * 3, [200, 100, 0]]
    ]
    half_clear = Image.new("RGBA", (1, 1), (0, 255, 0, 128))
    assert read_back(encoded("PNG", half_clear)).tolist() == [[[127, 255, 127]]]
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    np.testing.assert_allclose(read_back(encoded("JPEG", red))[0, 0], [255, 0, 0], atol=2)


def test_files_from_cameras_and_editors(shared):
    root = shared / "data/image_formats"
    prepare = Preprocessing(16, "squash", white=255, mean=(0, 0, 0), std=(1, 1, 1))
    small = {}
    for row in csv.DictReader((root / "FILES.csv").read_text().splitlines()):
        image, size = read_image(root / row["file"]), (int(row["width"]), int(row["height"]))
        assert image.mode == "RGB"
        assert image.size == (size[::-1] if int(row["exif_orientation"] or 1) > 4 else size)
        small[row["file"].partition("/")[2]] = prepare(image)

    alike = [(f"Landscape_{n}.jpg", "Landscape_1.jpg") for n in range(2, 9)]
    alike += [(f"hopper.{suffix}", "hopper.png") for suffix in ("avif", "gif", "tif", "webp")]
    alike += [("landscape_grey16.png", "landscape_grey8.png"), ("pil123p.png", "pil123rgba.png")]
    alike += [
        ("transparent.webp", "transparent.png"),
        ("landscape_progressive.jpg", "Landscape_1.jpg"),
    ]
    for one, other in alike:
        assert np.abs(small[one] - small[other]).mean() < 3, one


@pytest.mark.parametrize(("min_side", "size"), [(None, (64, 48)), (25, (64, 48)), (12, (16, 12))])
def test_jpegs_are_reduced_only_as_far_as_allowed(folder, min_side, size):
    assert read_image(folder / "val/a/good.jpg", min_side).size == size


BAD = {
    **{
        f"cut.{kind}": (encoded(kind)[:-400], "")
        for kind in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")
    },
    "page.jpg": (b"<html>Not found</html>", "not an image"),
    "empty.jpg": (b"", "not an image"),
    "huge.png": (billion_pixel_png(), "limit of 178,956,970 pixels"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_when_read_and_before_training(folder, name):
    data, reason = BAD[name]
    (folder / "train/a" / name).write_bytes(data)
    with pytest.raises(UserError, match=f"{name}.*{reason}"):
        read_image(folder / "train/a" / name)
    with pytest.raises(UserError, match=f"1 of 3 images.*{name}.*{reason}.*--skip_bad_images"):
        check_images(read_annotations(folder))


def test_missing_images_are_counted(folder):
    for i in range(100):
        (folder / f"train/a/{i:03}.jpg").symlink_to("gone")
    with pytest.raises(UserError, match=r"100 of 102.*000\.jpg \(no such file.*97 more"):
        check_images(read_annotations(folder))


def test_data_after_the_end_marker_is_no_fault(folder):
    (folder / "train/a/motion.jpg").write_bytes(encoded("JPEG") + b"a phone's video clip")
    annotations = read_annotations(folder)
    assert check_images(annotations) is annotations


def test_skipping_also_finds_damage_in_the_middle_and_reports_it(folder, caplog):
    data = encoded("PNG")
    (folder / "train/a/holed.png").write_bytes(data[:200] + bytes(3000) + data[3200:])
    kept = check_images(read_annotations(folder), skip_bad=True)
    assert kept.uuids == ["train/a/good.jpg", "val/a/good.jpg"]
    assert "1 of 3 images" in caplog.text
    assert "holed.png" in caplog.text


def test_skipping_cannot_empty_a_split(folder):
    (folder / "val/a/good.jpg").write_bytes(b"")
    with pytest.raises(UserError, match="0 validation"):
        check_images(read_annotations(folder), skip_bad=True)
