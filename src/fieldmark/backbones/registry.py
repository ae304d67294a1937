"""The registry of pretrained backbones, and the verified download of their weights."""

import errno
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np

from fieldmark.errors import BackboneError, FieldmarkError
from fieldmark.utils.arrays import Array
from fieldmark.utils.progress import log

WEIGHTS_FILENAME = "model.safetensors"
LAYER_NORM_EPSILON = 1e-6
# A failed write has no filename that would distinguish it from a socket error.
WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


@dataclass(frozen=True)
class Checkpoint:
    """Identifies a backbone. Guides store these fields, and cache keys hash them."""

    cache_name: ClassVar[str] = "Checkpoint"

    repository: str
    revision: str
    block_count: int = field(metadata={"alias": "blocks"})
    head_count: int = field(metadata={"alias": "heads"})
    embed_dim: int = field(metadata={"alias": "width"})

    @property
    def spec(self) -> BackboneSpec:
        """This checkpoint's registry entry."""
        return REGISTRY[self]

    @property
    def stem_block_count(self) -> int:
        """The blocks that every patch passes through, before any is pruned."""
        return self.block_count // 4

    @property
    def name(self) -> str:
        """The short name by which users select it."""
        return self.spec.name


@dataclass(frozen=True)
class BackboneSpec:
    """A registry entry: what running a checkpoint requires. The defaults are DINOv2's."""

    name: str
    weights_sha256: str  # as the hub publishes it
    patch_size: int = 14  # pixels
    pretrained_size_px: int = 518  # the input size that the position embeddings are stored for
    pixel_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    pixel_std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    # Whether attention peaks on a few isolated background patches (Darcet et al. 2024).
    has_attention_spikes: bool = False
    # Blocks whose last layer stays in float: a few of its inputs are hundreds of times larger than
    # the rest, which int8 would round to zero.
    outlier_blocks: tuple[int, ...] = ()

    def get_pixel_statistics(self) -> tuple[Array, Array]:
        """Return the mean and standard deviation of pixels from 0 to 255, each of shape (3,)."""
        mean, std = 255 * np.array([self.pixel_mean, self.pixel_std], np.float32)
        return mean, std


DINOV2_SMALL = Checkpoint(
    "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", 12, 6, 384
)
DINOV2_BASE = Checkpoint(
    "facebook/dinov2-base", "f9e44c814b77203eaa57a6bdbbd535f21ede1415", 12, 12, 768
)
DINOV2_LARGE = Checkpoint(
    "facebook/dinov2-large", "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c", 24, 16, 1024
)
REGISTRY = {
    DINOV2_SMALL: BackboneSpec(
        name="small",
        weights_sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    ),
    DINOV2_BASE: BackboneSpec(
        name="base",
        weights_sha256="d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
        has_attention_spikes=True,
        outlier_blocks=(8, 11),
    ),
    DINOV2_LARGE: BackboneSpec(
        name="large",
        weights_sha256="399fba97a95f22c36834418bc69373364a99af3a1153da1c0fb31db567c92e23",
        has_attention_spikes=True,
        outlier_blocks=(17, 18, 19, 23),
    ),
}
CHECKPOINTS = {checkpoint.name: checkpoint for checkpoint in REGISTRY}


def get_checkpoint(name: str) -> Checkpoint:
    """Return the checkpoint with this short name, model name or repository, in any case."""
    for checkpoint in REGISTRY:
        owner, _, model = checkpoint.repository.partition("/")
        if name.lower().removeprefix(f"{owner}/") in (checkpoint.name, model):
            return checkpoint
    raise FieldmarkError(f"There is no backbone {name!r}. Choose from: {', '.join(CHECKPOINTS)}.")


def fetch_weights_file(checkpoint: Checkpoint) -> Path:
    """Return the path of the checkpoint's weights. An intact cached file needs no network.

    Raises:
        BackboneError: The file is missing or corrupt, and downloading it fails.
    """
    path = _download_weights(checkpoint)
    if _compute_sha256(path) == checkpoint.spec.weights_sha256:
        return path
    log.warning("%s is truncated or corrupt. Downloading it again.", path)
    try:
        path = _download_weights(checkpoint, force_download=True)
    except BackboneError as error:
        raise BackboneError(f"{path} is truncated or corrupt. {error}") from error
    if _compute_sha256(path) != checkpoint.spec.weights_sha256:
        raise BackboneError(
            f"{path} does not have the published SHA-256, even after a second download. "
            "Check the disk, and any proxy or HF_ENDPOINT."
        )
    return path


def _compute_sha256(path: Path) -> str:
    """safetensors validates only the header and the length, so corrupt values would load."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BackboneError(
            f"Cannot read {path}: {error.strerror}. "
            "Delete it, or set HF_HUB_CACHE to another directory."
        ) from error


def _download_weights(checkpoint: Checkpoint, *, force_download: bool = False) -> Path:
    # These are slow to import, and needed only until the converted model is cached.
    from unittest.mock import patch

    from huggingface_hub import constants, hf_hub_download

    # The client reads the variable once, at import, which may precede any import of fieldmark.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        # Xet has telemetry of its own, in a process-wide session that may exist already.
        with patch.object(constants, "HF_HUB_DISABLE_XET", True):
            path = hf_hub_download(
                checkpoint.repository,
                WEIGHTS_FILENAME,
                revision=checkpoint.revision,
                token=False,
                force_download=force_download,
            )
    except Exception as error:  # the client's errors share no base class
        cause = _describe_download_error(error)
        raise BackboneError(f"Cannot download {checkpoint.repository}: {cause}") from error
    return Path(path)


def _describe_download_error(error: Exception) -> str:
    """Return the cause and its fix. The client wraps unrelated causes in one error type."""
    import httpx2
    from huggingface_hub import constants
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

    for cause in _iter_causes(error):
        match cause:
            case OfflineModeIsEnabled():
                return "offline mode is on. Connect to the internet and unset HF_HUB_OFFLINE."
            case httpx2.TransportError():
                return (
                    f"{constants.ENDPOINT} is unreachable ({_summarize_error(cause)}). "
                    "Connect to the internet for this run; after it, fieldmark works offline."
                )
            case HfHubHTTPError():
                return (
                    f"{constants.ENDPOINT} answered with HTTP {cause.response.status_code}. "
                    "Try again later, or check any proxy or HF_ENDPOINT."
                )
            case OSError() if cause.filename or cause.errno in WRITE_ERRNOS:
                return (
                    f"the hub cache {constants.HF_HUB_CACHE} is not writable ({cause.strerror}). "
                    "Fix that, or set HF_HUB_CACHE to another directory."
                )
    return _summarize_error(cause)


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _summarize_error(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
