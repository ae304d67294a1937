"""Builds a guide's `Checklist` from the `only` and `prior` arguments."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from fieldmark.classification.priors import Checklist
from fieldmark.datasets.checklists import ChecklistEntry, read_checklist
from fieldmark.errors import FieldmarkError
from fieldmark.utils.arrays import Array
from fieldmark.utils.files import AnyPath
from fieldmark.utils.names import ClassNameIndex
from fieldmark.utils.progress import log

OnlyArgument = AnyPath | Iterable[AnyPath]
PriorArgument = AnyPath | Mapping[str, float]

LIST_SUFFIXES = (".txt", ".csv", ".tsv")
MAX_REPORTED_NAMES, MAX_REPORTED_LENGTH = 10, 60  # in one message


def load_checklist(
    labels: Sequence[str], only: OnlyArgument | None, prior: PriorArgument | None
) -> Checklist | None:
    """Return the checklist, and log unmatched names. `prior` weights the classes of `only`."""
    items = [only] if isinstance(only, str | os.PathLike) else list(only or ())
    if not items and prior is None:
        return None
    index = ClassNameIndex(labels)
    listed = [entry for item in items for entry in _read_only_item(index, item)] if items else None
    checklist = build_checklist(labels, listed, None if prior is None else _read_prior(prior))
    if checklist.unmatched:
        log.warning(
            "The checklist matches %d of the guide's %d classes. Ignoring %s",
            len(checklist.listed),
            len(labels),
            _describe_unmatched(checklist.unmatched, checklist.suggestions),
        )
    return checklist


def resolve_class_weights(labels: Sequence[str], prior: PriorArgument) -> Array:
    """Return (class_count,) weights, with 0 for a class that `prior` omits."""
    checklist = load_checklist(labels, None, prior)
    assert checklist
    return checklist.weights


def build_checklist(
    labels: Sequence[str],
    listed: Sequence[ChecklistEntry] | None,
    weighted: Sequence[ChecklistEntry] | None,
) -> Checklist:
    """Match entries to `labels`, and keep the classes that both lists have.

    Args:
        labels: Every class of the guide.
        listed: Entries that count once if their weight is above 0, or None for every class.
        weighted: Entries whose weights add up for each class, or None for equal weights.

    Raises:
        FieldmarkError: If a weight is invalid, or no class is left.
    """
    index, weights = ClassNameIndex(labels), np.ones(len(labels))
    unmatched: dict[str, str] = {}
    for entries, is_weighted in ((listed, False), (weighted, True)):
        if entries is None:
            continue
        totals, names = _sum_weights(index, entries)
        if not totals.any():
            raise FieldmarkError(_describe_no_match(index, entries, names))
        weights *= totals if is_weighted else totals > 0
        unmatched |= {key: name for key, name in names.items() if key not in unmatched}
    if not weights.any():
        raise FieldmarkError(
            "No class is both listed and given a weight. Extend `only` or `prior`."
        )
    ignored = tuple(unmatched.values())
    return Checklist(
        tuple(labels), weights / weights.sum(), ignored, _suggest_labels(index, ignored)
    )


def _read_only_item(index: ClassNameIndex, item: AnyPath) -> list[ChecklistEntry]:
    """An item is a label, a file, or names with commas between them."""
    if not isinstance(item, str):
        return read_checklist(Path(item), weighted=False)
    is_file = os.path.isfile(item) or item.lower().endswith(LIST_SUFFIXES)
    if is_file and item not in index.labels:
        return read_checklist(Path(item), weighted=False)
    names = [item] if index.find_classes(item) else item.split(",")
    return [ChecklistEntry(name.strip()) for name in names if name.strip()]


def _read_prior(prior: PriorArgument) -> list[ChecklistEntry]:
    if not isinstance(prior, Mapping):
        return read_checklist(Path(prior))
    for name, weight in prior.items():
        if not (math.isfinite(weight) and weight >= 0):
            raise FieldmarkError(
                f"The weight of {name!r} must be finite and 0 or more, got {weight}."
            )
    return [ChecklistEntry(name, weight) for name, weight in prior.items()]


def _sum_weights(
    index: ClassNameIndex, entries: Sequence[ChecklistEntry]
) -> tuple[Array, dict[str, str]]:
    """Return each class's relative weight, and the unmatched names by their case-folded form."""
    scale = max((entry.weight for entry in entries), default=0) or 1  # sums cannot overflow
    totals = np.zeros(len(index.labels))
    unmatched: dict[str, str] = {}
    for entry in entries:
        matches = index.match_taxon(entry.name, entry.scientific_name)
        for match in matches:
            totals[match] += entry.weight / scale
        if not matches:
            unmatched.setdefault(entry.name.casefold(), entry.name)
    return totals, unmatched


def _suggest_labels(index: ClassNameIndex, names: Iterable[str]) -> dict[str, str]:
    return {name: label for name in names if (label := index.suggest_label(name))}


def _describe_no_match(
    index: ClassNameIndex, entries: Sequence[ChecklistEntry], unmatched: Mapping[str, str]
) -> str:
    if not entries or any(entry.name.casefold() not in unmatched for entry in entries):
        return "No class has a weight above 0. List one, or give it a weight."
    names = list(unmatched.values())
    return (
        "The checklist matches no class. It has "
        f"{_describe_unmatched(names, _suggest_labels(index, names))} "
        "Give whole class names, which `fieldmark info` lists."
    )


def _describe_unmatched(names: Sequence[str], suggestions: Mapping[str, str]) -> str:
    """Probable typos come first, because a long list would hide them."""
    shown = list(dict.fromkeys(chain(suggestions, names)))[:MAX_REPORTED_NAMES]
    text = ", ".join(
        repr(name[:MAX_REPORTED_LENGTH])
        + (f" (did you mean {suggestions[name]!r}?)" if name in suggestions else "")
        for name in shown
    )
    more = f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
    return f"{len(names):,} name{'s' * (len(names) > 1)} that the guide lacks: {text}{more}."
