"""The ONNX backend, compared with `transformers`, and its use without a network."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import Dinov2Model

from fieldmark.backbones import onnx_backend
from fieldmark.backbones.crops import View
from fieldmark.backbones.devices import load_backbone
from fieldmark.backbones.onnx_backend import OnnxBackbone
from fieldmark.backbones.registry import DINOV2_SMALL
from fieldmark.media.image import Photo
from fieldmark.utils.arrays import l2_normalize
from fieldmark.utils.boxes import get_image_box


def compute_mean_cosine(first, second):
    return np.vecdot(l2_normalize(first), l2_normalize(second)).mean()


@pytest.fixture(scope="module")
def encode_reference():
    """A function from pixels to the tokens and class attention of the `transformers` model."""
    model = Dinov2Model.from_pretrained(
        DINOV2_SMALL.repository, revision=DINOV2_SMALL.revision, attn_implementation="eager"
    )

    def encode_pixels(pixels):
        normalized = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        with torch.no_grad():
            batch = torch.tensor(normalized, dtype=torch.float32).permute(2, 0, 1)[None]
            output = model(batch, output_attentions=True)
        return output.last_hidden_state[0].numpy(), output.attentions[-1][0, :, 0].mean(0).numpy()

    return encode_pixels


@pytest.mark.parametrize("grid_size", [10, 16])
def test_tokens_match_the_transformers_reference(encode_reference, finch_photo, grid_size):
    photo = Photo(finch_photo)
    pixels = View(get_image_box(photo.size), grid_size).extract_pixels(photo)
    expected, expected_attention = encode_reference(pixels)

    float_tokens, attention = OnnxBackbone(DINOV2_SMALL, None).encode_pixels(pixels)
    int8_tokens, _ = load_backbone().encode_pixels(pixels)

    np.testing.assert_allclose(float_tokens, expected, atol=5e-3)
    np.testing.assert_allclose(attention, expected_attention, atol=1e-4)
    assert load_backbone().weight_bits is not None
    assert compute_mean_cosine(int8_tokens, expected) > 0.97  # uniform colors are the worst case


@pytest.mark.slow
def test_int8_stays_close_to_the_reference_on_real_photos(encode_reference, ten_species):
    for path in sorted(ten_species.glob("images/*/*.jpg"))[::150]:
        photo = Photo(path)
        pixels = View(get_image_box(photo.size), 16).extract_pixels(photo)
        int8_tokens, expected = (
            load_backbone().encode_pixels(pixels)[0],
            encode_reference(pixels)[0],
        )
        assert compute_mean_cosine(int8_tokens, expected) > 0.985


def test_inaccurate_quantization_falls_back_to_float(monkeypatch):
    monkeypatch.setattr(onnx_backend, "_select_weight_bits", lambda: 3)
    assert onnx_backend.load_onnx_backbone.__wrapped__(DINOV2_SMALL, 1).weight_bits is None


def run_offline(*arguments, **variables):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    command = [sys.executable, "-m", "fieldmark", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_offline_with_empty_caches_fails_with_one_line(finch_guide, finch_photo, tmp_path):
    empty_caches = dict.fromkeys(["FIELDMARK_CACHE", "HF_HUB_CACHE"], str(tmp_path))
    process = run_offline("identify", finch_guide.directory, finch_photo, **empty_caches)
    assert (process.returncode, process.stdout) == (2, "")
    (line,) = process.stderr.splitlines()
    assert "Connect to the internet" in line


def test_offline_with_a_converted_model_needs_no_weights_file(finch_guide, finch_photo, tmp_path):
    process = run_offline(
        "identify", finch_guide.directory, finch_photo, HF_HUB_CACHE=str(tmp_path)
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert "Golden finch" in process.stdout
