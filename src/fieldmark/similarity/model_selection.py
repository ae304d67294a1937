"""Fits each type of space to a part's judgments, and selects a model on held-out grids."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fieldmark.similarity.fitting import fit_class_positions, fit_photo_offsets
from fieldmark.similarity.objective import FITTING_RESPONSE, GridObjective, Grids
from fieldmark.similarity.space import FeatureBatch, FitMethod, PerceptualSpace, SimilarityModel
from fieldmark.similarity.triplet_embedding import fit_pooled_space
from fieldmark.utils.arrays import Array

HEAVY_TAILED_BY_METHOD: dict[FitMethod, bool] = {"STE": False, "t-STE": True}


@dataclass(frozen=True)
class ModelSelectionConfig:
    """Sizes of the validation set and of the test set, and the margin for replacing a model."""

    target_grid_count: int = 600  # over all parts, if `fraction_range` allows it
    fraction_range: tuple[float, float] = (0.05, 0.12)
    min_grid_count: int = 5  # of one part in each set, below which it is not fitted
    min_gain: float = 1e-4  # of mean log-likelihood, beyond its standard error


CONFIG = ModelSelectionConfig()


@dataclass(frozen=True)
class GridSplit:
    """One part's grids. `validation` tunes and ranks the models, and `test` confirms the best."""

    train: Grids
    validation: Grids
    test: Grids

    @property
    def has_enough_grids(self) -> bool:
        """Whether each set is large enough for model selection."""
        return min(len(self.train), len(self.validation), len(self.test)) >= CONFIG.min_grid_count


@dataclass(frozen=True)
class ScoredModel:
    """A model and its scores on held-out grids."""

    model: SimilarityModel
    validation_log_likelihood: float
    test_log_likelihoods: Array  # (test_grid_count,)
    agreement: float  # over both sets, because it is the noisier metric

    def outperforms(self, other: ScoredModel) -> bool:
        """Whether the test log-likelihood gains over one standard error, at no lower agreement."""
        gains = self.test_log_likelihoods - other.test_log_likelihoods
        is_significant = gains.mean() > gains.std() / np.sqrt(len(gains)) + CONFIG.min_gain
        return bool(is_significant) and self.agreement >= other.agreement


@dataclass(frozen=True)
class ModelSelection:
    """The outcome of model selection for one part."""

    held_out_count: int
    previous: ScoredModel
    candidates: list[ScoredModel]
    selected: ScoredModel


def split_grids(grids: Grids, hashes: Array, total_count: int) -> GridSplit:
    """Split `grids` by their fixed `hashes` in [0, 1). `total_count` is over all parts.

    The held-out fractions only shrink as judgments arrive, so no earlier model was trained on a
    test grid.
    """
    fraction = np.clip(CONFIG.target_grid_count / total_count, *CONFIG.fraction_range)
    is_test, is_validation = hashes < fraction, hashes > 1 - fraction
    return GridSplit(grids[~is_test & ~is_validation], grids[is_validation], grids[is_test])


def select_models(
    features: FeatureBatch,
    gallery_size: int,
    class_indices: Array,
    splits: Mapping[str, GridSplit],
    initial_spaces: Mapping[str, PerceptualSpace],
    current_models: Mapping[str, SimilarityModel],
) -> Iterator[tuple[str, ModelSelection]]:
    """Yield each part of `splits` and its selection, in which a new fit must beat the current one.

    The first `gallery_size` photos of `features` are the guide's. `class_indices` has shape
    (photo_count,), with -1 for an out-of-distribution external photo.
    """
    class_spaces = fit_class_positions(
        initial_spaces,
        {part: split.train.map_points(class_indices) for part, split in splits.items()},
        {part: split.validation.map_points(class_indices) for part, split in splits.items()},
    )
    for part, split in splits.items():
        score_model = partial(_score_model, features, part, split)
        space = fit_photo_offsets(class_spaces[part], features, part, split.train, split.validation)
        candidates = [score_model(SimilarityModel("features", space, FITTING_RESPONSE))]
        eligible = candidates.copy()
        for method, heavy_tailed in HEAVY_TAILED_BY_METHOD.items():
            space, covers_all_classes = fit_pooled_space(
                initial_spaces[part], features, gallery_size, split.train, heavy_tailed
            )
            candidates.append(score_model(SimilarityModel(method, space, FITTING_RESPONSE)))
            if covers_all_classes:
                eligible.append(candidates[-1])
        best = max(eligible, key=lambda scored: scored.validation_log_likelihood)
        previous = score_model(current_models[part], refit=False)
        # A new space must also beat the current one with a refitted response.
        refitted = score_model(current_models[part])
        if best.outperforms(previous) and best.outperforms(refitted):
            selected = best
        else:
            selected = refitted if refitted.outperforms(previous) else previous
        held_out_count = len(split.validation) + len(split.test)
        yield part, ModelSelection(held_out_count, previous, candidates, selected)


def _score_model(
    features: FeatureBatch, part: str, split: GridSplit, model: SimilarityModel, refit: bool = True
) -> ScoredModel:
    """Score `model` on held-out grids. `refit` first fits its response to the validation grids."""
    points = model.space.embed(features, part)
    validation = GridObjective(split.validation, features.class_indices).predict(points)
    test = GridObjective(split.test, features.class_indices).predict(points)
    if refit:
        model = replace(model, response=validation.fit_response())
    agreement = np.concatenate([validation.compute_agreement(), test.compute_agreement()]).mean()
    log_likelihood = validation.compute_log_likelihoods(model.response).sum()
    return ScoredModel(
        model, log_likelihood, test.compute_log_likelihoods(model.response), agreement
    )
