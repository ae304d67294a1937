"""The server's default checklist and those of its clients, rebuilt when the classes change."""

import csv
import io
from functools import lru_cache
from threading import Lock

from cachetools import LRUCache

from fieldmark.classification.priors import Checklist
from fieldmark.datasets.checklists import parse_checklist
from fieldmark.errors import FieldmarkError
from fieldmark.guide.guide import Guide
from fieldmark.inference.checklists import build_checklist
from fieldmark.server.errors import ConflictError
from fieldmark.utils.cache import compute_digest
from fieldmark.utils.names import ClassNameIndex
from fieldmark.utils.text import decode_text

MAX_CHECKLISTS = 200  # the least recently used is evicted
MAX_CHECKLIST_LINES = 20_000
NO_CHECKLIST_KEY = "none"  # disables the default too
SOURCE_NAME = "The checklist"  # in error messages


class ChecklistStore:
    """The default checklist, and an LRU cache of the checklists that clients have sent."""

    def __init__(self) -> None:
        self._default_weights: dict[str, float] | None = None  # by class id, which a rename keeps
        self._texts: LRUCache[str, str] = LRUCache(MAX_CHECKLISTS)
        self._lock = Lock()

    def set_default(self, guide: Guide, checklist: Checklist) -> None:
        """Use `checklist` for requests that name none."""
        class_ids = (entry.id for entry in guide.manifest.classes)
        self._default_weights = dict(zip(class_ids, checklist.weights.tolist(), strict=True))

    def get_default_weights(self, guide: Guide) -> dict[str, float] | None:
        """Return the default's weights by label, for the listed classes that `guide` still has."""
        if (weights := self._default_weights) is None:
            return None
        classes = guide.manifest.classes
        return {entry.name: weights[entry.id] for entry in classes if weights.get(entry.id)}

    def add_text(self, guide: Guide, text: str) -> tuple[str, Checklist]:
        """Parse and cache a checklist. Return its key for `resolve_key`, and the checklist."""
        key, checklist = compute_digest(text), _build_from_text(tuple(guide.info.classes), text)
        with self._lock:
            self._texts[key] = text
        return key, checklist

    def resolve_key(self, guide: Guide, key: str | None) -> Checklist | None:
        """Return the checklist with `key`, or the default if `key` is None."""
        if key is None:
            if (weights := self.get_default_weights(guide)) == {}:
                raise ConflictError("No class of the checklist is left. Turn it off.")
            return guide.checklist(prior=weights)
        if key == NO_CHECKLIST_KEY:
            return None
        with self._lock:
            text = self._texts.get(key)
        if text is None:
            raise ConflictError("The server no longer has that checklist. Send it again.")
        try:
            return _build_from_text(tuple(guide.info.classes), text)
        except FieldmarkError as error:
            raise ConflictError(str(error)) from error


def convert_file_to_text(guide: Guide, content: bytes) -> str:
    """Return a checklist file as text with one line for each name, and its weight if it has one.

    An export's other columns, such as locations and dates, are dropped. A taxon that matches only
    by its scientific name is written as its class's label.
    """
    index = ClassNameIndex(list(guide.info.classes))
    weights: dict[str, float] = {}
    entries = parse_checklist(decode_text(content, SOURCE_NAME), SOURCE_NAME, weighted=None)
    for entry in entries:
        name = entry.name
        if not index.match_taxon(name) and (
            matches := index.match_taxon(name, entry.scientific_name)
        ):
            name = index.labels[matches[0]]
        weights[name] = weights.get(name, 0) + entry.weight
    writer = csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n")
    if any(entry.weight != 1 for entry in entries):
        # Mixed with integers, 1.234 would be ambiguous.
        to_number = int if all(weight.is_integer() for weight in weights.values()) else float
        writer.writerow(["name", "weight"])
        writer.writerows([name, to_number(weight)] for name, weight in weights.items())
    else:
        writer.writerows([name] for name in weights)
    return text.getvalue()


@lru_cache(MAX_CHECKLISTS)
def _build_from_text(labels: tuple[str, ...], text: str) -> Checklist:
    if len(text.splitlines()) > MAX_CHECKLIST_LINES:
        raise FieldmarkError(f"{SOURCE_NAME} has over {MAX_CHECKLIST_LINES} lines. Shorten it.")
    text = text.encode(errors="replace").decode()  # JSON can contain lone surrogates
    entries = parse_checklist(text, SOURCE_NAME, weighted=None)
    # Weights are summed, but a name that is merely listed twice is no more likely.
    if any(entry.weight != 1 for entry in entries):
        return build_checklist(list(labels), None, entries)
    return build_checklist(list(labels), entries, None)
