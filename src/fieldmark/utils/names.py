"""Tolerant lookup of class and region names, and validation of new ones."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, lru_cache

from fieldmark.errors import FieldmarkError
from fieldmark.utils.progress import escape_control_characters

# With this length, no two species of the eBird taxonomy are one typo apart.
MIN_TYPO_WORD_LENGTH = 5
MAX_QUALIFIERS = 2  # a subspecies group, and the scientific name that eBird may append
_QUALIFIER = re.compile(r"\([^()]*\)$")
_NOT_A_SPECIES = re.compile(r"\bhybrid\b|\bspp?\.", re.IGNORECASE)
_BINOMIAL = re.compile(r"[A-Z][a-z]+ [a-z]+(?= (?!x ))")


def resolve_name(text: str, names: Collection[str], noun: str, *, whole_name: bool = False) -> str:
    """Return the one name that matches `text`, or raise `FieldmarkError` with a suggestion.

    Args:
        text: The user's input.
        names: The valid names.
        noun: What they name, such as "class", for error messages.
        whole_name: Do not fall back on the names that contain the words of `text`.
    """
    if text in names:
        return text
    matches = find_matching_names(text, names)
    if not matches and not whole_name:
        matches = [name for name in names if f" {_normalize(text)} " in f" {_normalize(name)} "]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise FieldmarkError(
            f"{text!r} could be {len(matches)} {noun} names, "
            f"such as {matches[0]!r} and {matches[1]!r}. Give the full name."
        )
    names_by_key = {_normalize_unnumbered(name): name for name in names}
    keys = difflib.get_close_matches(_normalize_unnumbered(text), names_by_key, 1)
    hint = f"Did you mean {names_by_key[keys[0]]!r}?" if keys else "`fieldmark info` lists them."
    raise FieldmarkError(f"The guide has no {noun} {text!r}. {hint}")


def find_matching_names(text: str, names: Collection[str]) -> list[str]:
    """Return the names equivalent to `text` or else those that only add a leading number."""
    equivalent = find_equivalent_names(text, names)
    return equivalent or [name for name in names if _normalize_unnumbered(name) == _normalize(text)]


def find_equivalent_names(text: str, names: Collection[str]) -> list[str]:
    """Return the names that differ from `text` at most in case, spacing or punctuation."""
    return [name for name in names if _normalize(name) == _normalize(text)]


def validate_name(text: str, noun: str, max_length: int) -> str:
    """Return `text` stripped. Raise `FieldmarkError` if it is empty, too long or unprintable."""
    name = text.strip()
    if not 0 < len(name) <= max_length or escape_control_characters(name) != name:
        raise FieldmarkError(
            f"{name[:max_length]!r} cannot name a {noun}. "
            f"Use 1 to {max_length} characters on one line."
        )
    return name


def normalize_path_name(name: str) -> str:
    """Return `name` in NFC with slashes: macOS decomposes accents, Windows uses backslashes."""
    return unicodedata.normalize("NFC", name).replace("\\", "/")


@lru_cache(maxsize=1 << 16)
def _normalize(text: str) -> str:
    """Make "Lincoln's Sparrow" equal `Lincoln_Sparrow`. Symbols are kept: A+ is not A-."""
    folded = re.sub(r"['\u2019](s\b)?", "", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(re.sub(r"[_.,;:()/]|(?<=\w)[-\u2010-\u2014](?=\w)", " ", folded).split())


def _normalize_unnumbered(text: str) -> str:
    return re.sub(r"^\d+ ", "", _normalize(text))


class ClassNameIndex:
    """Looks up classes by name, ignoring case, punctuation and a class's leading number.

    Lookups use hash tables, so matching a checklist takes time linear in its length.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = labels
        self._exact = {label: [index] for index, label in enumerate(labels)}
        self._normalized: dict[str, list[int]] = {}
        self._unnumbered: dict[str, list[int]] = {}
        for index, label in enumerate(labels):
            self._normalized.setdefault(_normalize(label), []).append(index)
            self._unnumbered.setdefault(_normalize_unnumbered(label), []).append(index)
        self._max_key_length = max(map(len, self._unnumbered), default=0)

    def find_classes(self, name: str) -> list[int]:
        """Return the indices of the classes whose whole name is `name`."""
        key = _normalize(name)
        return self._exact.get(name) or self._normalized.get(key) or self._unnumbered.get(key, [])

    def match_taxon(self, name: str, scientific_name: str = "") -> list[int]:
        """Return the classes of a listed taxon or, failing that, those of its species."""
        matches = map(self.find_classes, _iter_taxon_names(name, scientific_name))
        return next(filter(None, matches), [])

    def suggest_label(self, name: str) -> str | None:
        """Return the only label that `name` is one typo away from, if there is one."""
        key = _normalize_unnumbered(name)
        indices = {
            index
            for pattern in _iter_typo_patterns(key, self._max_key_length + 1)
            for index in self._typo_patterns.get(pattern, ())
        }
        return self.labels[indices.pop()] if len(indices) == 1 else None

    @cached_property
    def _typo_patterns(self) -> dict[str, list[int]]:
        patterns: dict[str, list[int]] = {}
        for key, indices in self._unnumbered.items():
            for pattern in _iter_typo_patterns(key, len(key), is_label=True):
                patterns.setdefault(pattern, []).extend(indices)
        return patterns


def _iter_taxon_names(name: str, scientific_name: str) -> Iterator[str]:
    """Yield the names under which a taxon counts, the most specific first.

    "Dark-eyed Junco (Oregon)" also counts as "Dark-eyed Junco". A hybrid or a "sp." counts only
    under its full name. So does a slash such as "Western/Clark's Grebe", which is never split.
    """
    yield from filter(None, (name, scientific_name))
    if _NOT_A_SPECIES.search(name):
        return
    species = name
    for _ in range(MAX_QUALIFIERS):
        if qualifier := _QUALIFIER.search(species):
            yield (species := species[: qualifier.start()].rstrip())
    if species != name and (binomial := _BINOMIAL.match(scientific_name)):
        yield binomial[0]


def _iter_typo_patterns(key: str, max_length: int, is_label: bool = False) -> Iterator[str]:
    """Yield strings that a label and a name share if a letter is dropped, added or transposed.

    A pattern starts with "+" if the name has the extra letter, and otherwise with "-". A changed
    letter or digit is not a typo here, because it may name another class.
    """
    if len(key) > max_length:
        return
    full_prefix, shortened_prefix = ("+", "-") if is_label else ("-", "+")
    yield full_prefix + key
    for word in re.finditer(rf"[^\W\d]{{{MIN_TYPO_WORD_LENGTH},}}", key):
        for index in range(word.start() + 1, word.end()):
            head, letter, tail = key[:index], key[index], key[index + 1 :]
            yield shortened_prefix + head + tail
            if is_label and index + 1 < word.end():
                yield f"-{head}{tail[0]}{letter}{tail[1:]}"
