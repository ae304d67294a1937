"""Label normalization: spellings of the same class, and values that mean "not labelled"."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fieldmark.datasets.records import Entry
from fieldmark.utils.progress import log

MAX_LISTED_LABELS = 5  # in one message
# What R, pandas, SQL and spreadsheets write for a missing value. `None` and `Na` can be classes.
NULL_LABELS = frozenset(
    {"", "NA", "na", "N/A", "n/a", "N/a", "N.A.", "n.a.", "<NA>", "NaN", "nan", "NAN", "NULL"}
    | {"null", "\\N", "#N/A", "#NA", "#NV", "#N/D", "#N/B", "#REF!", "#VALUE!", "#NAME?"}
    | {"#NULL!", "#NUM!", "#DIV/0!", "#ERROR!", "#SPILL!", "#CALC!"}
)
PLACEHOLDER_LABELS = frozenset({"-", "--", "?", ".", "\N{EN DASH}", "\N{EM DASH}"})
_INVISIBLE = re.compile("[\0\N{SOFT HYPHEN}\N{ZERO WIDTH SPACE}\N{WORD JOINER}\ufeff]")
_WORD = re.compile(r"[^\W\d_]{3}")
_SYMBOL = re.compile(r"\w|(?:([a-z])\1)+", re.IGNORECASE)  # a letter, or a genotype such as AaBb


def find_null_labels(labels: Iterable[str]) -> set[str]:
    """Return the cells of a label column that mean "not labelled".

    `-` and `?` are classes in a column that has other one-character labels, such as `+`.
    """
    distinct = set(labels)
    has_symbols = any(len(label) == 1 for label in distinct - PLACEHOLDER_LABELS)
    return distinct & (NULL_LABELS if has_symbols else NULL_LABELS | PLACEHOLDER_LABELS)


def fold_label(label: str) -> str:
    """Return a key that ignores case, spacing, apostrophe style and Unicode normal form."""
    return unicodedata.normalize("NFC", " ".join(_split_words(label)).casefold())


def is_case_significant(first: str, second: str) -> bool:
    """Return whether two labels differ only in the case of a symbol, as `Aa` and `AA` do.

    A symbol is a whole label without three consecutive letters, or a last word that is a single
    letter or a genotype.
    """
    words, other_words = _split_words(first), _split_words(second)
    if words == other_words or fold_label(first) != fold_label(second):
        return False
    if not _WORD.search(" ".join(words)):
        return True
    return words[:-1] == other_words[:-1] and bool(_SYMBOL.fullmatch(words[-1]))


def choose_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Map each label to the most frequent spelling of its class, as `clean_label` writes it."""
    counts = Counter(labels)
    spellings: dict[str, str] = {}
    for group in _group_spellings(counts):
        totals: Counter[str] = Counter()
        for label in group:
            totals[clean_label(label)] += counts[label]
        # Ties do not depend on row order: mixed case is preferred, then code point order.
        best = min(totals, key=lambda text: (-totals[text], text.isupper(), text.islower(), text))
        spellings |= dict.fromkeys(group, best)
    return spellings


def unify_labels(entries: Sequence[Entry]) -> list[Entry]:
    """Return `entries` with one spelling for each class, and log what changed."""
    spellings = choose_spellings(entry.label for entry in entries)
    spelling_counts = Counter(spellings.values())
    merged = {old: new for old, new in spellings.items() if spelling_counts[new] > 1}
    log_respellings(merged, "Merged labels that differ only in case, spacing or Unicode form")
    classes = defaultdict(list)
    for label in dict.fromkeys(spellings.values()):
        classes[fold_label(label)].append(label)
    if distinct := [group for group in classes.values() if len(group) > 1]:
        log.warning(
            "Kept labels such as %r and %r as separate classes, because case distinguishes "
            "letters and genotypes. If they are one class, spell them identically.",
            *distinct[0][:2],
        )
    return [replace(entry, label=spellings[entry.label]) for entry in entries]


def log_respellings(spellings: dict[str, str], summary: str) -> None:
    """Log the first labels that `spellings` maps to another text, after `summary`."""
    changes = [
        # Spellings that differ only in normal form look the same unless escaped.
        f"{old[:80]!r} as {new[:80]!r}"
        if unicodedata.is_normalized("NFC", old)
        else f"{old[:80]!a} as {new[:80]!r}"
        for old, new in spellings.items()
        if old != new
    ]
    if changes:
        omitted_count = len(changes) - MAX_LISTED_LABELS
        suffix = f", and {omitted_count} more" if omitted_count > 0 else ""
        log.warning("%s: read %s%s.", summary, ", ".join(changes[:MAX_LISTED_LABELS]), suffix)


def clean_label(label: str) -> str:
    """Return `label` in normal form C, with single spaces and no invisible characters."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", label)).split()) or label


def _split_words(label: str) -> list[str]:
    text = clean_label(label).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return re.sub(r"(?<=[^\W_])_(?=[^\W_])", " ", text).split()


def _group_spellings(labels: Iterable[str]) -> list[list[str]]:
    """Return the spellings of each class."""
    by_key = defaultdict(list)
    for label in labels:
        by_key[fold_label(label)].append(label)
    groups: list[list[str]] = []
    for spellings in by_key.values():
        by_case = defaultdict(list)
        for label in spellings:
            by_case[tuple(_split_words(label))].append(label)
        by_prefix = {words[:-1]: group[0] for words, group in by_case.items()}
        is_distinct = any(
            is_case_significant(group[0], other)
            for words, group in by_case.items()
            for other in (spellings[0], by_prefix[words[:-1]])
        )
        groups += by_case.values() if is_distinct else [spellings]
    return groups
