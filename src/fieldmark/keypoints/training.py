"""Trains the keypoint network on cached tokens, and tunes its augmentation. It imports torch."""

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, islice

import numpy as np
import torch
from torch import Tensor

from fieldmark.backbones.crops import make_subject_view
from fieldmark.config import Preset
from fieldmark.datasets.skeleton import Skeleton
from fieldmark.keypoints.dataset import (
    AnnotatedSubject,
    Augmentation,
    TrainingExample,
    encode_examples,
    select_recipe,
)
from fieldmark.keypoints.model import NETWORKS, KeypointNetwork
from fieldmark.keypoints.muon import Muon
from fieldmark.keypoints.predictor import KeypointPredictor
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import get_box_size
from fieldmark.utils.cache import Arrays, compute_digest, load_or_compute
from fieldmark.utils.parallel import get_cpu_count, ordered_map
from fieldmark.utils.progress import log, track_progress

Batch = list[TrainingExample]


@dataclass(frozen=True)
class KeypointTrainingConfig:
    """Chosen on 999 held-out training photos of CUB."""

    batch_size: int = 32
    # On a CPU each thread takes this many views at a time, whose activations fit its cache.
    micro_batch_size: int = 8
    epoch_count: int = 5
    min_step_count: int = 400
    muon_learning_rate: float = 0.008
    muon_weight_decay: float = 0.1
    adamw_learning_rate: float = 0.004
    warmup_fraction: float = 0.04  # of the steps
    checkpoint_interval: int = 100  # steps; a checkpoint takes 6 MB


@dataclass(frozen=True)
class AugmentationSearchConfig:
    # Each budget is a total number of crop sets, and the maximum per subject. A collection with as
    # many subjects as the default total is varied enough without augmentation.
    default_budget: tuple[int, int] = (600, 8)
    overfit_budget: tuple[int, int] = (1200, 16)
    trial_budget: tuple[int, int] = (100, 8)
    trial_step_count: int = 120
    validation_fraction: float = 0.2
    max_scored_subjects: int = 40
    min_split_size: int = 4  # subjects on each side of the split
    small_rotation: float = math.radians(15)
    # Full rotation raises a short trial's error: 1.03 times for a mouse from above, 1.25 for birds.
    max_full_rotation_error_ratio: float = 1.12
    overfit_error_ratio: float = 1.15  # validation over training error, which calls for more crops
    # Mean keypoint distances over the subject's size, below which two frames are duplicates.
    duplicate_location_distance: float = 0.1
    duplicate_pose_distance: float = 0.015


CONFIG = KeypointTrainingConfig()
SEARCH_CONFIG = AugmentationSearchConfig()


def train_network(
    examples: Sequence[TrainingExample],
    preset: Preset,
    step_count: int | None = None,
    seed: int = 0,
    cache_key: str | None = None,
    config: KeypointTrainingConfig = CONFIG,
) -> bytes:
    """Train the network of the preset's recipe, and return it as a serialized ONNX model.

    It trains on the GPU if the examples' backbone runs there. With a `cache_key`, checkpoints are
    cached, so that an interrupted run resumes.
    """
    epoch_steps = round(config.epoch_count * len(examples) / config.batch_size)
    step_count = step_count or max(config.min_step_count, epoch_steps)
    sample_input = _load_tokens(examples[:1], torch.float32, "cpu")
    network_class = NETWORKS[select_recipe(preset).network]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = network_class(sample_input.shape[-1], len(examples[0].target.points))
    trainer = _Trainer(network, step_count, config, examples[0].photo.backbone.device)
    batches = _generate_batches(examples, config.batch_size, np.random.default_rng(seed))
    steps = enumerate(islice(batches, step_count))
    intervals = list(batched(steps, config.checkpoint_interval, strict=False))
    for index, interval in enumerate(track_progress(intervals, "Learning keypoints", unit="round")):
        train = partial(trainer.run_steps, interval)
        if cache_key:
            train = partial(load_or_compute, "training", compute_digest(cache_key, index), train)
        trainer.load_checkpoint(train())
    return _export_onnx(network.cpu().eval(), sample_input)


class _Trainer:
    """Uses Muon for the hidden matrices, which gains a point of PCK@0.05 over AdamW alone."""

    def __init__(
        self, network: KeypointNetwork, step_count: int, config: KeypointTrainingConfig, device: str
    ) -> None:
        self._network, self._device = network.to(device), device
        self._step_count, self._config = step_count, config
        self._dtype = torch.bfloat16 if device == "cpu" and _has_bfloat16() else torch.float32
        hidden = (*network.blocks.parameters(), network.narrow.weight)
        matrices = [weight for weight in hidden if weight.ndim == 2]
        others = [weight for weight in network.parameters() if weight not in set(matrices)]
        self._optimizers = [
            Muon(matrices, config.muon_learning_rate, config.muon_weight_decay, self._dtype),
            torch.optim.AdamW(
                others, config.adamw_learning_rate, betas=(0.9, 0.95), weight_decay=0.0, fused=True
            ),
        ]

    def run_steps(self, steps: Sequence[tuple[int, Batch]]) -> Arrays:
        """Train on these (step index, batch) pairs, and return a checkpoint."""
        network, config = self._network, self._config
        micro_batch_size = config.micro_batch_size if self._device == "cpu" else config.batch_size
        with _create_thread_pool(config.batch_size // micro_batch_size) as pool:
            for step, batch in steps:
                micro_batches = batched(batch, micro_batch_size, strict=False)
                gradients = zip(*pool.map(self._compute_gradients, micro_batches), strict=True)
                for weight, terms in zip(network.parameters(), gradients, strict=True):
                    weight.grad = torch.stack(terms).mean(dim=0)
                torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
                factor = _get_learning_rate_factor(step / self._step_count, config.warmup_fraction)
                for optimizer in self._optimizers:
                    optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * factor
                    optimizer.step()
        checkpoint = {name: weight.detach() for name, weight in network.named_parameters()}
        for name, state in self._iterate_optimizer_states():
            checkpoint |= {f"{name}:{key}": value for key, value in state.items()}
        return {key: value.cpu().numpy() for key, value in checkpoint.items()}

    def load_checkpoint(self, checkpoint: Arrays) -> None:
        """Restore the weights and the optimizer states."""
        tensors = {key: torch.tensor(array).to(self._device) for key, array in checkpoint.items()}
        for name, weight in self._network.named_parameters():
            weight.data = tensors[name]
        for name, state in self._iterate_optimizer_states():
            for key in (key for key in checkpoint if key.startswith(f"{name}:")):
                state[key.removeprefix(f"{name}:")] = tensors[key]

    def _compute_gradients(self, batch: Sequence[TrainingExample]) -> tuple[Tensor, ...]:
        tokens, network = _load_tokens(batch, self._dtype, self._device), self._network
        with torch.autocast("cpu", torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            outputs = network.compute_head_outputs(tokens)
        loss = network.compute_loss(outputs, [example.target for example in batch])
        return torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)

    def _iterate_optimizer_states(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        names = {weight: name for name, weight in self._network.named_parameters()}
        for optimizer in self._optimizers:
            for weight in optimizer.param_groups[0]["params"]:
                yield names[weight], optimizer.state[weight]


@contextmanager
def _create_thread_pool(task_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool for `task_count` tasks at a time, among which torch divides the CPUs."""
    thread_count, worker_count = torch.get_num_threads(), min(get_cpu_count(), max(task_count, 1))
    torch.set_num_threads(max(thread_count // worker_count, 1))
    try:
        with ThreadPoolExecutor(worker_count, initializer=torch.init_num_threads) as pool:
            yield pool
    finally:
        torch.set_num_threads(thread_count)


def _generate_batches(
    examples: Sequence[TrainingExample], batch_size: int, rng: np.random.Generator
) -> Iterator[Batch]:
    """Yield shuffled batches indefinitely, bucketed by grid size."""
    buckets = defaultdict(list)
    while True:
        for index in rng.permutation(len(examples)).tolist():
            grid_size = examples[index].view.grid_size
            buckets[grid_size].append(examples[index])
            if len(buckets[grid_size]) == batch_size:
                yield buckets.pop(grid_size)


def _load_tokens(batch: Sequence[TrainingExample], dtype: torch.dtype, device: str) -> Tensor:
    """Return dequantized tokens of shape (views, grid_size, grid_size, embed_dim)."""
    entries = [example.load_quantized_tokens() for example in batch]
    quantized, scales = (
        torch.from_numpy(np.stack([entry[key] for entry in entries])) for key in ("grid", "step")
    )
    return quantized.to(device).to(dtype).mul_(scales.to(device, dtype))


def _get_learning_rate_factor(progress: float, warmup_fraction: float) -> float:
    """Return a linear warmup, then a linear decay to 0 at a `progress` of 1."""
    return min((progress + 1e-3) / warmup_fraction, (1 - progress) / (1 - warmup_fraction))


def _has_bfloat16() -> bool:
    """Without these instructions bfloat16 is emulated, and far slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def _export_onnx(network: KeypointNetwork, sample_input: Tensor) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            (sample_input,),
            buffer,  # type: ignore[arg-type]  # this exporter also takes a buffer
            input_names=["grid"],
            output_names=list(network.output_names),
            dynamic_axes={"grid": {1: "side", 2: "side"}},
            opset_version=20,
            dynamo=False,
        )
    return buffer.getvalue()


def select_augmentation(
    subjects: Sequence[AnnotatedSubject], skeleton: Skeleton, preset: Preset
) -> Augmentation:
    """Choose a small collection's rotation and crop count, by two short trial trainings."""
    config = SEARCH_CONFIG
    if len(subjects) >= config.default_budget[0] or not select_recipe(preset).tunes_augmentation:
        return Augmentation(_get_sets_per_subject(config.default_budget, len(subjects)))
    located = [subject for subject in subjects if subject.ground_truth.has_coordinates.any()]
    train, validation = split_train_validation(located)
    if min(len(train), len(validation)) < config.min_split_size:
        return Augmentation(config.overfit_budget[1], config.small_rotation)
    train, grid_size = train[: config.trial_budget[0]], preset.scene_grid_size
    preset = replace(preset, subject_grid_size=grid_size, close_up_grid_size=grid_size)

    def run_trial(max_rotation: float) -> KeypointPredictor:
        set_count = _get_sets_per_subject(config.trial_budget, len(train))
        examples = encode_examples(train, skeleton, preset, Augmentation(set_count, max_rotation))
        return KeypointPredictor(train_network(examples, preset, config.trial_step_count))

    baseline = run_trial(config.small_rotation)
    validation_error = _compute_median_error(baseline, validation, preset)
    train_error = _compute_median_error(baseline, train[: config.max_scored_subjects], preset)
    full_rotation_error = _compute_median_error(run_trial(math.pi), validation, preset)
    rotates_fully = full_rotation_error <= config.max_full_rotation_error_ratio * validation_error
    is_overfit = validation_error > config.overfit_error_ratio * train_error
    budget = config.overfit_budget if is_overfit else config.default_budget
    set_count = _get_sets_per_subject(budget, len(subjects))
    max_rotation = math.pi if rotates_fully else config.small_rotation
    log.info(
        "From %d held-out subjects: %d sets of crops per subject, rotated by up to %.0f degrees.",
        len(validation),
        set_count,
        math.degrees(max_rotation),
    )
    return Augmentation(set_count, max_rotation)


def split_train_validation(
    subjects: Sequence[AnnotatedSubject],
) -> tuple[list[AnnotatedSubject], list[AnnotatedSubject]]:
    """Split the subjects, and drop from training the near-duplicates of validation subjects.

    All frames of a fixed camera have similar embeddings, so duplicates are found by keypoints.
    """
    shuffled = sorted(subjects, key=lambda subject: subject.photo.photo_id)  # ids are hashes
    validation_count = round(SEARCH_CONFIG.validation_fraction * len(subjects))
    validation = shuffled[: min(validation_count, SEARCH_CONFIG.max_scored_subjects)]
    train = [
        subject
        for subject in shuffled[len(validation) :]
        if not any(_is_near_duplicate(subject, held_out) for held_out in validation)
    ]
    return train, validation


def _is_near_duplicate(first: AnnotatedSubject, second: AnnotatedSubject) -> bool:
    """Detect the same photo, an adjacent video frame, or a resized or cropped copy."""
    if first.photo.photo_id == second.photo.photo_id:
        return True
    is_shared = first.ground_truth.has_coordinates & second.ground_truth.has_coordinates
    if not is_shared.any():
        return False
    xy, other_xy = first.ground_truth.points[is_shared], second.ground_truth.points[is_shared]
    size_px, other_size_px = _get_subject_size(first), _get_subject_size(second)
    offsets = (xy - xy.mean(axis=0)) / size_px - (other_xy - other_xy.mean(axis=0)) / other_size_px
    pose_distance = np.linalg.norm(offsets, axis=-1).mean()
    location_distance = np.linalg.norm(xy - other_xy, axis=-1).mean()
    return bool(
        (is_shared.sum() > 2 and pose_distance < SEARCH_CONFIG.duplicate_pose_distance)
        or location_distance < SEARCH_CONFIG.duplicate_location_distance * size_px
    )


def _compute_median_error(
    predictor: KeypointPredictor, subjects: Sequence[AnnotatedSubject], preset: Preset
) -> float:
    """Return the median keypoint error over the subject's size, given the ground-truth box."""

    def compute_errors(subject: AnnotatedSubject) -> Array:
        ground_truth = subject.ground_truth
        view = make_subject_view(ground_truth.clip_box(subject.size), subject.size, preset)
        prediction = predictor.predict_view(replace(subject.photo).encode(view))
        offsets = (prediction.points - ground_truth.points)[ground_truth.has_coordinates]
        return np.linalg.norm(offsets, axis=-1) / _get_subject_size(subject)

    return float(np.median(np.concatenate(list(ordered_map(compute_errors, subjects)))))


def _get_subject_size(subject: AnnotatedSubject) -> float:
    return get_box_size(subject.ground_truth.box).max()


def _get_sets_per_subject(budget: tuple[int, int], subject_count: int) -> int:
    total_count, max_per_subject = budget
    return min(math.ceil(total_count / subject_count), max_per_subject)
