"""Decoding, orientation, color conversion and size limits of photos."""

import io
import math
import os
import struct
import subprocess
import sys
import threading
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from fieldmark.errors import PhotoError
from fieldmark.media.image import (
    PADDING_COLOR,
    Photo,
    read_geometry,
    read_pixel_count,
    translate_decoder_errors,
)

FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM"]


def make_image(size=(120, 80)):
    """Return an image of 6 x 4 blocks in random colors."""
    colors = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    return Image.fromarray(colors).resize(size, Image.Resampling.NEAREST)


def encode_image(image, image_format="PNG", **options):
    content = io.BytesIO()
    image.save(content, image_format, **options)
    return content.getvalue()


def compute_mae(first, second):
    """Return the mean absolute difference of two images, or of an image and a color."""
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def decode_photo(source):
    return Photo(source).downscale(1000)


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def apply_orientation(image, orientation):
    return ImageOps.exif_transpose(
        Image.open(io.BytesIO(encode_image(image, exif=make_exif(orientation))))
    )


def make_png_chunk(chunk_type, payload=b""):
    checksum = zlib.crc32(chunk_type + payload)
    return len(payload).to_bytes(4) + chunk_type + payload + checksum.to_bytes(4)


def make_png(size, bit_depth, color_type, rows):
    header = make_png_chunk(b"IHDR", struct.pack(">IIBBBBB", *size, bit_depth, color_type, 0, 0, 0))
    compressed_rows = zlib.compress(b"".join(b"\0" + row for row in rows), 1)
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + make_png_chunk(b"IDAT", compressed_rows)
        + make_png_chunk(b"IEND")
    )


def make_tiff(size, bit_depth, photometric, channel_count, content):
    tags = {
        256: size[0],
        257: size[1],
        258: bit_depth,
        262: photometric,
        273: 8,
        277: channel_count,
    }
    tags |= {278: size[1], 279: len(content)}
    table = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = struct.pack("<4sI", b"II*\0", 8 + len(content))
    return header + content + struct.pack("<H", len(tags)) + table + bytes(4)


def encode_with_orientation(image_format, orientation):
    image, exif = make_image((96, 64)), make_exif(orientation)
    xmp = b'<x tiff:Orientation="%d"/>' % orientation
    trailing_chunks = {
        "PNG, trailing EXIF": make_png_chunk(b"eXIf", exif.tobytes()[6:]),
        "PNG, trailing XMP": make_png_chunk(b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + xmp),
    }
    if image_format in trailing_chunks:
        return encode_image(image)[:-12] + trailing_chunks[image_format] + make_png_chunk(b"IEND")
    if image_format == "TIFF, EXIF and XMP":
        exif[700] = xmp
        return encode_image(image, "TIFF", exif=exif, compression="tiff_lzw")
    if image_format == "HEIF":
        return encode_image(image, image_format, exif=exif.tobytes(), quality=95, chroma=444)
    format_options = {"JPEG": {"subsampling": 0}, "AVIF": {"subsampling": "4:4:4", "speed": 10}}
    return encode_image(
        image,
        image_format,
        exif=exif,
        quality=95,
        lossless=True,
        **format_options.get(image_format, {}),
    )


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("image_format", "tolerance"),
    {
        **dict.fromkeys(["PNG", "PNG, trailing EXIF", "PNG, trailing XMP", "WEBP"], 0),
        **dict.fromkeys(["TIFF", "TIFF, EXIF and XMP"], 0),
        **dict.fromkeys(["JPEG", "AVIF", "HEIF"], 2),
    }.items(),
)
def test_exif_orientation_is_applied_once(tmp_path, image_format, tolerance, orientation):
    upright = apply_orientation(make_image((96, 64)), orientation)
    (path := tmp_path / "misnamed.JPG").write_bytes(
        encode_with_orientation(image_format, orientation)
    )

    assert read_geometry(path).size == Photo(path).size == upright.size
    assert compute_mae(decode_photo(path), upright) <= tolerance
    assert compute_mae(decode_photo(Image.open(path)), upright) <= tolerance


@pytest.mark.parametrize("size", [(2400, 1600), (2001, 2002)])
def test_orientation_applies_to_a_jpeg_decoded_at_reduced_scale(size):
    photo = Photo(encode_image(make_image(size), "JPEG", exif=make_exif(6)))
    assert photo.size == size[::-1]
    assert compute_mae(photo.resize(120).resize((80, 120)), apply_orientation(make_image(), 6)) < 8


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0no tags", make_exif(6).tobytes()[:20], make_exif(9)])
def test_corrupt_exif_is_ignored_without_a_warning(image_format, exif):
    content = encode_image(make_image(), image_format, exif=exif)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert Photo(content).size == (120, 80)
    assert not caught


def test_warnings_are_suppressed_only_in_the_decoding_thread():
    with (
        warnings.catch_warnings(action="error"),
        translate_decoder_errors(),
        ThreadPoolExecutor() as pool,
    ):
        warnings.warn("in the decoding thread", stacklevel=1)
        assert isinstance(pool.submit(warnings.warn, "in another thread").exception(), UserWarning)


def test_every_source_type_gives_the_same_pixels(tmp_path):
    make_image().save(path := tmp_path / "a.png")
    for source in (path, str(path), path.read_bytes(), Image.open(path), np.asarray(make_image())):
        assert compute_mae(Photo(source).resize(120), make_image()) == 0


def test_a_crop_is_padded_outside_the_photo():
    crop = np.asarray(Photo(make_image()).crop(np.array([-20.0, 0, 20, 40]), (40, 40)))
    assert (crop[:, :20] == PADDING_COLOR).all()
    assert compute_mae(crop[:, 20:], np.asarray(make_image())[:40, :20]) == 0


def test_a_small_crop_of_a_large_jpeg_keeps_its_detail():
    stripes = np.zeros((3000, 4000), np.uint8)
    stripes[:, ::2] = 255
    photo = Photo(encode_image(Image.fromarray(stripes), "JPEG", quality=95))
    assert np.asarray(photo.crop(np.array([100.0, 100, 200, 200]), (100, 100))).std() > 100


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("factor", [256, 257])
def test_16_bit_pixels_convert_to_8_bit(image_format, mode, factor):
    image = make_image().convert(mode)
    levels, is_gray = np.asarray(image, np.uint16) * factor, mode == "L"
    if image_format == "PNG":
        content = make_png(image.size, 16, 0 if is_gray else 2, map(bytes, levels.astype(">u2")))
    else:
        content = make_tiff(
            image.size, 16, 1 if is_gray else 2, len(mode), levels.astype("<u2").tobytes()
        )
    assert compute_mae(decode_photo(content), image.convert("RGB")) == 0


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (make_tiff((2, 1), 12, 1, 1, b"\x80\x08\x00"), 128),
        (make_tiff((1, 1), 16, 1, 1, b"\x00\x08"), 8),
        (make_tiff((1, 1), 16, 0, 1, b"\x00\x08"), 247),
        (b"P5 1 1 65535 \x00\xff", 0),
        (encode_image(Image.new("I;16", (1, 1), 300), transparency=300), 255),
    ],
    ids=["12-bit", "dark", "white is zero", "dark PGM", "transparent"],
)
def test_high_bit_depth_gray_uses_the_declared_range(content, expected):
    assert decode_photo(content).getpixel((0, 0)) == (expected,) * 3


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [
        *(("PNG", mode) for mode in ("1", "L", "LA", "P", "RGBA")),
        *(("TIFF", mode) for mode in ("L", "P", "RGBA", "CMYK")),
        ("GIF", "P"),
        ("BMP", "P"),
    ],
)
def test_each_color_mode_converts_to_rgb(image_format, mode):
    image = make_image().convert(mode)
    assert compute_mae(decode_photo(encode_image(image, image_format)), image.convert("RGB")) == 0


def test_adobe_cmyk_is_not_decoded_as_a_negative():
    content = encode_image(make_image().convert("CMYK"), "JPEG", quality=100)
    assert b"Adobe" in content
    assert compute_mae(decode_photo(content), make_image()) < 1


def make_gray_profile():
    """Return an ICC profile that maps every CMYK color with K = 0 to a gray of lightness 50."""
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + (np.eye(3) * 65536).astype(">i4").tobytes()
    table += bytes(range(256)) * 4 + bytes([128, 128, 128, 0, 128, 128]) * 8 + bytes(range(256)) * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("image_format", ["JPEG", "TIFF"])
@pytest.mark.parametrize(
    ("profile", "expected"),
    [(make_gray_profile(), (119, 119, 119)), (b"corrupt", (0, 255, 255))],
    ids=len,
)
def test_a_cmyk_profile_is_applied_unless_corrupt(image_format, profile, expected):
    content = encode_image(
        Image.new("CMYK", (8, 8), (255, 0, 0, 0)), image_format, icc_profile=profile
    )
    assert compute_mae(decode_photo(content), expected) < 2


@pytest.mark.parametrize("image_format", ["MPO", "GIF", "PNG", "WEBP", "TIFF", "AVIF"])
def test_only_the_first_frame_is_decoded(image_format):
    content = encode_image(
        make_image(), image_format, save_all=True, append_images=[ImageOps.invert(make_image())]
    )
    assert Image.open(io.BytesIO(content)).n_frames == 2
    assert compute_mae(decode_photo(content), make_image()) < 10


def test_a_raw_file_that_starts_with_a_preview_is_rejected():
    with pytest.raises(PhotoError, match="RAW"):
        Photo(encode_image(make_image(), "TIFF", tiffinfo={254: 1}))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_becomes_white(mode):
    content = encode_image(Image.new(mode, (8, 8)), **({"transparency": 0} if mode == "P" else {}))
    assert decode_photo(content).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "empty"),
        (b"plain text", "not a photo"),
        (encode_image(make_image(), "JPEG")[:900], "truncated"),
        (encode_image(make_image(), "EPS"), "not a photo"),
        ("absent.jpg", "No such file"),
        (np.zeros((4, 4, 3)), "uint8"),
    ],
    ids=["empty", "text", "truncated", "postscript", "missing", "floats"],
)
def test_an_unreadable_photo_names_the_cause(source, cause):
    with pytest.raises(PhotoError, match=cause):
        Photo(source)


@pytest.mark.parametrize(
    ("dtype", "level"), [(np.float32, 0.502), (np.int32, 128), (np.int32, 0x8080)]
)
def test_32_bit_gray_is_scaled_to_its_range(dtype, level):
    image = Image.fromarray(np.full((8, 8), level, dtype))
    assert Photo(encode_image(image, "TIFF")).resize(8).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize("image_format", [*FORMATS, "compressed TIFF", "progressive JPEG"])
@pytest.mark.parametrize("fraction", [0.03, 0.1, 0.5, 0.9])
def test_a_truncated_photo_raises_and_prints_nothing(capfd, image_format, fraction):
    options = {"compressed": {"compression": "tiff_lzw"}, "progressive": {"progressive": True}}
    variant, _, name = image_format.rpartition(" ")
    content = encode_image(make_image(), name, **options.get(variant, {}))
    with pytest.raises(PhotoError, match=r"^the file is truncated.*; copy"):
        Photo(content[: max(16, int(len(content) * fraction))])
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("read", [Photo, read_geometry])
def test_special_and_empty_files_are_rejected_without_blocking(tmp_path, read):
    os.mkfifo(tmp_path / "pipe.jpg")
    (tmp_path / "device.jpg").symlink_to(os.devnull)
    (tmp_path / "dangling.jpg").symlink_to("missing.jpg")
    (tmp_path / "loop.jpg").symlink_to("loop.jpg")
    (tmp_path / "directory.jpg").mkdir()
    (tmp_path / "empty.jpg").touch()
    for path in tmp_path.iterdir():
        with pytest.raises(
            PhotoError, match={"dangling": "link", "loop": "link"}.get(path.stem, path.stem)
        ):
            read(path)


def open_with_memory_limit(path, megabytes):
    """Return the output of a process that opens `path` with `megabytes` of spare address space."""
    script = f"""
import resource, sys
from PIL import Image
from fieldmark.errors import PhotoError
from fieldmark.media.image import Photo
Image.init()
used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + ({megabytes} << 20),) * 2)
try:
    print(Photo(sys.argv[1]).size)
except PhotoError as error:
    print(error)
"""
    process = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    return process.stdout + process.stderr


def make_uniform_jpeg(size):
    """Return a uniform JPEG. With optimized Huffman tables, a repeated block is two zero bits."""
    single_block = encode_image(Image.new("L", (8, 8), 128), "JPEG", optimize=True)
    resized = single_block.replace(b"\x08\0\x08\0\x08\x01", struct.pack(">BHHB", 8, *size[::-1], 1))
    return resized[:-3] + bytes(math.prod(size) // 250) + single_block[-2:]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
@pytest.mark.parametrize(
    ("content", "padding", "expected"),
    [
        (make_png((30_000, 20_000), 8, 2, [b""]), 0, "the photo has over 500 megapixels"),
        (make_png((30_000, 20_000), 8, 2, [b""]), 200 << 20, "the photo has over 500 megapixels"),
        (make_png((20_000, 20_000), 8, 2, [b""]), 0, "there is not enough memory"),
        (make_uniform_jpeg((23_264, 17_448)), 0, "(23264, 17448)\n"),
    ],
    ids=["too large", "too large in a large file", "out of memory", "pixel shift"],
)
def test_a_huge_photo_loads_or_fails_cleanly_under_a_memory_limit(
    tmp_path, content, padding, expected
):
    (path := tmp_path / "huge").write_bytes(content)
    os.truncate(path, len(content) + padding)
    output = open_with_memory_limit(path, 100)
    assert output.startswith(expected)
    assert output.count("\n") == 1


@pytest.mark.parametrize("pillow_limit", [Image.MAX_IMAGE_PIXELS, None, 1000])
def test_the_size_limit_is_independent_of_the_pillow_limit(monkeypatch, pillow_limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    sizes = [(25_000, 20_000), (25_000, 20_001), (1, 300_000)]
    counts = [read_pixel_count(make_png(size, 8, 2, [b""])) for size in sizes]
    assert counts == [500_000_000, math.inf, math.inf]
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("image_format", FORMATS)
def test_every_format_is_decoded_above_the_pillow_limit(monkeypatch, image_format):
    content = encode_image(make_image((96, 64)), image_format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert compute_mae(decode_photo(content), make_image((96, 64))) < 10
    assert Image.MAX_IMAGE_PIXELS == 1000


@pytest.mark.parametrize("item_type", [b"Exif", b"application/rdf"])
def test_a_heic_is_decoded_despite_a_non_utf8_item_type(item_type):
    content = encode_image(make_image(), "HEIF", exif=make_exif(1).tobytes(), xmp=b"<x/>")
    corrupted = content.replace(item_type, b"\xa2" + item_type[1:], 1)
    assert corrupted != content
    assert compute_mae(decode_photo(corrupted), decode_photo(content)) == 0


def test_a_heic_thumbnail_never_replaces_the_primary_image(monkeypatch):
    primary = make_image((384, 256))
    inverted = ImageOps.invert(primary)
    content = encode_image(
        primary, "HEIF", save_all=True, append_images=[inverted], thumbnails=[192]
    )
    # Items 2 and 4 are the thumbnails of items 1 and 3. Swap the two references.
    for old, new in [(b"\2\0\1\0\1", b"\2\0\1\0\3"), (b"\4\0\1\0\3", b"\4\0\1\0\1")]:
        content = content.replace(b"thmb\0" + old, b"thmb\0" + new)
    thumbnail = Image.open(io.BytesIO(content))
    thumbnail.draft(None, (96, 64))
    assert compute_mae(thumbnail, inverted.reduce(2)) < 10

    monkeypatch.setattr("fieldmark.media.image.INITIAL_DECODE_SIZE_PX", 96)
    photo = Photo(content)
    assert photo.size == (384, 256)
    assert compute_mae(photo.downscale(96), primary.reduce(4)) < 10
    assert compute_mae(photo.downscale(384), primary) < 10


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_a_huge_photo_is_kept_at_half_resolution(monkeypatch, image_format):
    monkeypatch.setattr("fieldmark.media.image.MAX_FULL_RESOLUTION_PIXELS", 1000)
    stripes = np.zeros((81, 121), np.uint8)
    stripes[:, 60::2] = 200
    photo = Photo(encode_image(Image.fromarray(stripes), image_format, quality=100))
    assert photo.size == (121, 81)
    assert compute_mae(photo.crop(np.array([0.0, 0, 50, 50]), (50, 50)), 0) < 2
    assert compute_mae(photo.crop(np.array([65.0, 0, 115, 50]), (50, 50)), 100) < 15


@pytest.mark.parametrize(("max_pixels", "is_concurrent"), [(10_000, True), (1000, False)])
def test_only_large_photos_are_decoded_serially(monkeypatch, max_pixels, is_concurrent):
    content, barrier = encode_image(make_image()), threading.Barrier(2)

    def wait_at_barrier(_):
        with suppress(threading.BrokenBarrierError):
            barrier.wait(60 if is_concurrent else 0.2)

    monkeypatch.setattr("fieldmark.media.image.MAX_CONCURRENT_DECODE_PIXELS", max_pixels)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load_end", wait_at_barrier)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(Photo, [content, content]))
    assert barrier.broken is not is_concurrent
