"""The torch backend and device selection. Runs on a GPU if there is one, otherwise on the CPU."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Event

import numpy as np
import pytest
import torch
from servers import wait_until

import fieldmark
from fieldmark.backbones import devices
from fieldmark.backbones.batching import DynamicBatcher
from fieldmark.backbones.crops import View
from fieldmark.backbones.onnx_backend import OnnxBackbone
from fieldmark.backbones.registry import DINOV2_BASE, DINOV2_SMALL
from fieldmark.backbones.torch_backend import TorchBackbone
from fieldmark.errors import BackboneError
from fieldmark.media.image import Photo
from fieldmark.utils import parallel
from fieldmark.utils.arrays import l2_normalize
from fieldmark.utils.boxes import get_image_box

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def backbone():
    return TorchBackbone(DINOV2_SMALL, DEVICE)


def test_half_precision_tokens_match_the_float_onnx_graph(backbone, finch_photo):
    photo = Photo(finch_photo)
    view = View(get_image_box(photo.size), 6)
    actual = backbone.encode(photo, view)
    expected = OnnxBackbone(DINOV2_SMALL, None).encode(photo, view)
    cosines = np.vecdot(l2_normalize(actual.patch_tokens), l2_normalize(expected.patch_tokens))
    assert cosines.mean() > 0.999
    assert l2_normalize(actual.cls_token) @ l2_normalize(expected.cls_token) > 0.999
    np.testing.assert_allclose(actual.attention, expected.attention, atol=3e-3)


def test_padding_a_batch_of_pruned_views_changes_no_token(backbone, finch_photo):
    photo = Photo(finch_photo)
    hidden = backbone.run_stem(View(get_image_box(photo.size), 4).extract_pixels(photo))
    sequences = [hidden[:5], hidden, hidden[::2]]
    outputs = backbone._run_trunk_batch(sequences)
    for sequence, (tokens, attention) in zip(sequences, outputs, strict=True):
        expected_tokens, expected_attention = backbone.run_trunk(sequence)
        assert np.vecdot(l2_normalize(tokens), l2_normalize(expected_tokens)).min() > 0.999
        np.testing.assert_allclose(attention, expected_attention, atol=5e-3)


def test_worker_processes_share_the_backbone_and_get_its_errors(backbone, monkeypatch):
    def encode_level(level):
        return os.getpid(), backbone.encode_pixels(np.full((14, 14, 3), level, np.uint8))[0]

    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(parallel, "THREADED_ITEM_COUNT", 2)
    monkeypatch.setattr(parallel, "ITEMS_PER_CHUNK", 2)
    levels = range(0, 256, 40)
    process_ids, outputs = zip(*backbone.map(encode_level, levels), strict=True)
    assert [process_id == os.getpid() for process_id in process_ids] == [True] * 2 + [False] * 5
    for level, tokens in zip(levels, outputs, strict=True):
        np.testing.assert_allclose(tokens, encode_level(level)[1], atol=0.2)

    monkeypatch.setattr(parallel, "THREADED_ITEM_COUNT", 0)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", raise_out_of_memory)
    with pytest.raises(BackboneError, match="out of memory"):
        list(backbone.map(encode_level, levels))


def test_out_of_memory_suggests_the_cpu_and_leaves_the_backbone_usable(backbone, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError

    crop = np.zeros((28, 28, 3), np.uint8)
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", raise_out_of_memory)
        with pytest.raises(BackboneError, match=r'out of memory.*device="cpu"'):
            backbone.encode_pixels(crop)
    assert backbone.encode_pixels(crop)[0].shape == (5, DINOV2_SMALL.embed_dim)


def test_both_backends_predict_the_same_labels(finch_guide, finches, monkeypatch):
    if DEVICE == "cpu":  # most CPUs only emulate half precision
        backbone = TorchBackbone(DINOV2_SMALL, DEVICE, torch.float32)
        monkeypatch.setattr(devices, "_load_gpu_backbone", lambda checkpoint: backbone)
    monkeypatch.setattr(parallel, "THREADED_ITEM_COUNT", 4)  # the others go to worker processes
    photos = sorted(finches.glob("test/*/*.jpg"))
    torch_guide = fieldmark.Guide.open(finch_guide.directory, device="cuda")
    expected, actual = (
        [result.subjects[0].candidates[0] for result in guide.identify_all(photos)]
        for guide in (finch_guide, torch_guide)
    )
    assert [top.label for top in expected] == [top.label for top in actual]
    assert expected != actual  # the probabilities differ if the other backend ran


def test_missing_cuda_suggests_the_cpu_device(finch_guide, finch_photo, run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    devices._load_gpu_backbone.cache_clear()
    status, _, errors = run("identify", finch_guide.directory, finch_photo, "--device", "cuda")
    assert status == 2
    assert errors.endswith(", or pass --device cpu.\n")


@pytest.mark.parametrize(
    ("has_driver", "visible_devices", "cuda_version", "expected_cause"),
    [
        (True, "0", None, "is built without CUDA. Install a CUDA build of torch."),
        (True, "0", "13.0", "lists a GPU and supports CUDA 13.0."),
        (True, "", None, None),
        (False, "0", None, None),
    ],
)
def test_auto_warns_once_when_torch_cannot_use_the_gpu(
    has_driver, visible_devices, cuda_version, expected_cause, tmp_path, monkeypatch, caplog
):
    if has_driver:
        (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    monkeypatch.setattr(devices, "load_onnx_backbone", lambda *_: "cpu backbone")
    monkeypatch.setattr(
        devices, "_try_load_gpu_backbone", cache(devices._try_load_gpu_backbone.__wrapped__)
    )
    devices._has_gpu.cache_clear()

    for checkpoint in (DINOV2_SMALL, DINOV2_SMALL, DINOV2_BASE):
        assert devices.load_backbone(checkpoint, devices.Hardware("auto")) == "cpu backbone"
    devices._has_gpu.cache_clear()

    if expected_cause is None:
        assert caplog.messages == []
    else:
        (message,) = caplog.messages
        assert message.startswith("Using the CPU")
        assert message.endswith(expected_cause)


def test_a_failing_gpu_falls_back_to_the_cpu_unless_cuda_was_requested(
    finch_guide, finch_photo, run, monkeypatch
):
    def raise_kernel_error(*_):
        raise torch.AcceleratorError("CUDA error: no kernel image\nCompile with another flag")

    monkeypatch.setattr(TorchBackbone, "__init__", raise_kernel_error)
    for name in ("_has_gpu", "_has_cuda"):
        monkeypatch.setattr(devices, name, lambda: True)
    for name in ("_load_gpu_backbone", "_try_load_gpu_backbone"):
        monkeypatch.setattr(devices, name, getattr(devices, name).__wrapped__)
    arguments = "identify", finch_guide.directory, finch_photo.parent

    status, output, errors = run(*arguments)
    assert (status, len(output.splitlines())) == (0, 4)
    assert "no kernel image" in errors
    status, output, errors = run(*arguments, "--device", "cuda")
    assert (status, output) == (2, "")
    assert "no kernel image" in errors


def test_cuda_and_ray_are_mutually_exclusive(finch_guide, finch_photo, run):
    status, _, errors = run(
        "identify", finch_guide.directory, finch_photo, "--device", "cuda", "--ray"
    )
    assert (status, errors) == (2, "Ray workers run on CPUs. Omit --device cuda or --ray.\n")


def test_queued_arrays_are_batched_by_shape_and_get_their_own_outputs():
    started, may_finish, batch_sizes = Event(), Event(), []

    def double_arrays(arrays):
        started.set()
        may_finish.wait()
        batch_sizes.append(len(arrays))
        if arrays[0].ndim == 2:
            raise ValueError("no matrices")
        return [2 * array for array in arrays]

    batcher = DynamicBatcher(double_arrays, np.shape, 100)
    with ThreadPoolExecutor(8) as pool:
        pool.submit(batcher, np.zeros(1))
        started.wait()
        futures = [pool.submit(batcher, np.full(3, number)) for number in range(5)]
        failing_future = pool.submit(batcher, np.zeros((2, 2)))
        wait_until(lambda: batcher._queue.qsize() == 6)
        may_finish.set()
        assert [future.result()[0] for future in futures] == [0, 2, 4, 6, 8]
        assert "no matrices" in str(failing_future.exception())
    assert sorted(batch_sizes) == [1, 1, 5]
