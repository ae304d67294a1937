"""Selects a backend for the requested hardware, and loads each backbone once."""

import os
import shutil
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from threading import Lock

from fieldmark.backbones.base import Backbone
from fieldmark.backbones.onnx_backend import load_onnx_backbone
from fieldmark.backbones.registry import DINOV2_SMALL, Checkpoint
from fieldmark.errors import BackboneError, FieldmarkError
from fieldmark.utils.extras import require_extra
from fieldmark.utils.progress import log

DEVICES = ("auto", "cpu", "cuda")
MAX_INTRA_OP_THREADS = 4  # the matrices of one view are too small to use more

_load_lock = Lock()


@dataclass(frozen=True)
class Hardware:
    """Where the backbone runs."""

    device: str = "cpu"
    ray_address: str | None = None  # a cluster whose CPUs process batches of photos

    def __post_init__(self) -> None:
        if self.device not in DEVICES:
            raise FieldmarkError(
                f"`device` must be one of {', '.join(DEVICES)}, got {self.device!r}."
            )
        if self.ray_address and self.device == "cuda":
            raise FieldmarkError('Ray workers run on CPUs. Omit `device="cuda"` or `ray`.')


CPU_HARDWARE = Hardware()


def load_backbone(
    checkpoint: Checkpoint = DINOV2_SMALL,
    hardware: Hardware = CPU_HARDWARE,
    single_photo: bool = False,
) -> Backbone:
    """Return the backbone on `hardware`.

    With `single_photo`, one view uses several CPUs, and neither Ray nor the GPU of the device
    "auto" is started, because that takes longer than the photo.
    """
    with _load_lock:
        if hardware.ray_address and not single_photo:
            from fieldmark.backbones.ray_backend import RayBackbone

            return RayBackbone(load_onnx_backbone(checkpoint, 1), hardware.ray_address)
        if hardware.device == "cuda":
            return _load_gpu_backbone(checkpoint)
        if single_photo:
            thread_count = min(os.process_cpu_count() or 1, MAX_INTRA_OP_THREADS)
            return load_onnx_backbone(checkpoint, thread_count)
        if hardware.device == "auto" and (backbone := _try_load_gpu_backbone(checkpoint)):
            return backbone
        return load_onnx_backbone(checkpoint, 1)


@cache
def _load_gpu_backbone(checkpoint: Checkpoint) -> Backbone:
    require_extra("gpu", '`device="cuda"`')
    if not _has_cuda():
        raise BackboneError(f'{_describe_missing_cuda()}, or pass `device="cpu"`.')
    from fieldmark.backbones.torch_backend import TorchBackbone

    try:
        return TorchBackbone(checkpoint, "cuda")
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise BackboneError(f'Cannot initialize the GPU ({cause}). Pass `device="cpu"`.') from error


@cache
def _try_load_gpu_backbone(checkpoint: Checkpoint) -> Backbone | None:
    try:
        return _load_gpu_backbone(checkpoint) if _has_gpu() else None
    except BackboneError as error:
        log.warning("Using the CPU. %s", error)
        return None


@cache
def _has_gpu() -> bool:
    """Importing torch takes seconds, so it is queried only if NVIDIA's driver is installed."""
    if not (find_spec("torch") and shutil.which("nvidia-smi")):
        return False
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # the user has hidden every GPU
        return False
    if not (has_cuda := _has_cuda()):
        log.warning(
            "Using the CPU, although NVIDIA's driver is installed. %s.", _describe_missing_cuda()
        )
    return has_cuda


def _describe_missing_cuda() -> str:
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build of torch"
    return (
        f"torch {torch.__version__} finds no CUDA device. "
        f"Check that `nvidia-smi` lists a GPU and supports CUDA {torch.version.cuda}"
    )


def _has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()
