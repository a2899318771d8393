"""Image files as people save them, and those that are refused."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image
from structlog.testing import capture_logs

from engine.api.common import images
from engine.api.common.images import ImageReader
from engine.base_model import pictures
from engine.base_model.vision import read_vision
from engine.records.errors import UserError
from engine.records.images import VisionInfo
from engine.records.launch import ModelInfo
from tests.photos import photo, picture, saved

VISION = VisionInfo(token_id=7, token_side=4, min_pixels=64, max_pixels=4096, mean=(0, 0, 0), std=(1, 1, 1))
MODEL = ModelInfo(name="m", source="m", architecture="qwen3_5", vocab_size=9, context_length=500, vision=VISION)
UPRIGHT = picture(0, 32, 48)
GREY = UPRIGHT.convert("L")
HOLE = (0, 0, 24, 16)


def turned(orientation, method, kind="JPEG"):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return saved(UPRIGHT.transpose(method), kind, exif=exif, quality=95)


def with_hole(image, colour):
    image = image.copy()
    image.paste(colour, HOLE)
    return image


def claiming(width, height):
    """A small PNG whose header says otherwise."""
    file, header = photo(0, 8, 8), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


ON_WHITE = with_hole(UPRIGHT, "white")
SAVED = {
    "portrait from a phone": (turned(6, Image.Transpose.ROTATE_90), UPRIGHT),
    "upside down": (turned(3, Image.Transpose.ROTATE_180), UPRIGHT),
    "mirrored and turned": (turned(5, Image.Transpose.TRANSPOSE), UPRIGHT),
    "turned PNG": (turned(8, Image.Transpose.ROTATE_270, "PNG"), UPRIGHT),
    "CMYK": (saved(UPRIGHT.convert("CMYK"), "JPEG", quality=95), UPRIGHT),
    "progressive": (saved(UPRIGHT, "JPEG", quality=95, progressive=True), UPRIGHT),
    "two frames, from a camera": (saved(UPRIGHT, "MPO", quality=95, save_all=True, append_images=[GREY]), UPRIGHT),
    "transparent": (saved(with_hole(UPRIGHT.convert("RGBA"), (9, 9, 9, 0))), ON_WHITE),
    "transparent WebP": (saved(with_hole(UPRIGHT.convert("RGBA"), (9, 9, 9, 0)), "WEBP", lossless=True), ON_WHITE),
    "transparent GIF": (saved(with_hole(UPRIGHT.quantize(255), 255), "GIF", transparency=255), ON_WHITE),
    "grey with alpha": (saved(with_hole(GREY.convert("LA"), (9, 0))), with_hole(GREY, 255)),
    "16-bit grey": (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
}


@pytest.mark.parametrize("kind", SAVED)
def test_the_model_sees_what_a_viewer_shows(kind):
    (content, shown), reader = SAVED[kind], ImageReader(MODEL)

    assert reader.add(content, "image", 0, expected_tokens=96) == [7] * 96

    [span] = reader.images.spans
    assert (span.image.rows, span.image.columns) == (8, 12)
    assert np.abs(pictures.pixels(content, 32, 48) - np.asarray(shown.convert("RGB"), float)).mean() < 4


REFUSED = {
    "is damaged, or in none of the formats JPEG, PNG": b"<html>Not found</html>",
    "is damaged, or in none": b"",
    "damaged image: .*truncated": saved(picture(0, 200, 200), "JPEG")[:-300],
    "is a damaged image": photo(0, 64, 64)[:-200],
    "has 12000 by 11000 pixels, and an image may have 128,000,000": claiming(12000, 11000),
    "has over 128,000,000 pixels": claiming(60000, 60000),
    "has 402 by 2 pixels, but one side may be at most 200 times": photo(0, 2, 402),
    r"expected_tokens is 5, but this image has 96 tokens \(8 rows of 12\)": saved(UPRIGHT),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_wrong_is_named(cause):
    with pytest.raises(UserError, match=rf"^chunk\[2\].*{cause}"):
        ImageReader(MODEL).add(REFUSED[cause], "chunk[2]", 0, expected_tokens=5)


def test_an_image_must_fit_the_context():
    assert len(ImageReader(MODEL).add(saved(UPRIGHT), "image", 404)) == 96
    with pytest.raises(UserError, match=r"96 tokens from position 405 on, .* context length is 500"):
        ImageReader(MODEL).add(saved(UPRIGHT), "image", 405)


@pytest.mark.parametrize(("limit", "value"), [("MAX_REQUEST_PIXELS", 128), ("MAX_FILES", 2)])
def test_a_requests_limits_count_a_repeated_image_once(monkeypatch, limit, value):
    monkeypatch.setattr(images, limit, value)
    reader = ImageReader(MODEL)
    for seed in (0, 1, 0):
        reader.add(photo(seed, 8, 8), "image", 0)
    with pytest.raises(UserError, match=f"may be at most {value}"):
        reader.add(photo(2, 8, 8), "image", 0)


@pytest.mark.slow
def test_tokens_are_counted_as_by_transformers_at_the_published_sizes():
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    vision = VISION.model_copy(update={"token_side": 32, "min_pixels": 65536, "max_pixels": 16777216})
    sizes = np.exp(np.random.default_rng(0).uniform(np.log(50), np.log(10000), (5000, 2))).astype(int).tolist()
    for size in sizes:
        assert tuple(32 * count for count in vision.grid(*size)) == smart_resize(*size, 32, 65536, 16777216)


def test_the_image_processors_settings_are_found_in_either_file(tmp_path):
    config = {
        "model_type": "qwen3_vl",
        "image_token_id": 7,
        "vision_config": {"patch_size": 16, "spatial_merge_size": 2},
    }

    def read():
        return read_vision(str(tmp_path), None, config)

    assert read() is None
    (tmp_path / "preprocessor_config.json").write_text('{"max_pixels": 5000}')
    assert (read().token_side, read().min_pixels, read().max_pixels) == (32, 3136, 5000)
    (tmp_path / "processor_config.json").write_text(
        '{"image_processor": {"size": {"shortest_edge": 1, "longest_edge": 2}}}'
    )
    assert (read().min_pixels, read().max_pixels) == (1, 2)
    (tmp_path / "processor_config.json").write_text("{")
    with capture_logs() as logged:
        assert read() is None
    assert "image processor's settings" in logged[0]["event"]
