"""A batch of edits to a guide's classes and photos, and the editor that applies it in memory."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import count
from pathlib import Path

from pydantic import Field

from fieldmark.errors import FieldmarkError
from fieldmark.results import PixelBox, Record
from fieldmark.storage.manifest import GuideClass, GuidePhoto, derive_id
from fieldmark.utils.names import (
    find_equivalent_names,
    find_matching_names,
    normalize_path_name,
    resolve_name,
    validate_name,
)
from fieldmark.utils.progress import log

MAX_LABEL_LENGTH = 255  # the limit for a directory name
MIN_TYPO_RATIO = 0.9  # difflib's ratio from which a new label may be a typo of an existing label


class Addition(Record):
    """A photo to add to a guide."""

    path: Path
    label: str
    name: str | None = None  # in the guide; by default the label and the file's name
    box: PixelBox | None = None  # of its subject, if the photo has several


class Revision(Record):
    """Edits to apply in one step. Labels are those before the edits. A photo is a name or an id."""

    add: list[Addition] = Field(default_factory=list)
    relabel: dict[str, str] = Field(default_factory=dict)  # a label per photo, which may be new
    remove_photos: list[str] = Field(default_factory=list)
    remove: list[str] = Field(default_factory=list)  # classes
    rename: dict[str, str] = Field(default_factory=dict)
    merge: dict[str, str] = Field(default_factory=dict)  # the target class of each source class
    confirm: list[str] = Field(default_factory=list)  # photos whose label `audit` is to accept
    distinct: list[tuple[str, str]] = Field(default_factory=list)  # pairs that are no duplicates


@dataclass(frozen=True)
class AdditionPolicy:
    """How added photos relate to the guide's earlier edits. See `Guide.add`."""

    former_names: str | None  # "join", "new", or None to reject a former class name
    restore_removed: bool

    def __post_init__(self) -> None:
        if self.former_names not in (None, "join", "new"):
            raise FieldmarkError(
                f"`former_names` must be 'join' or 'new', got {self.former_names!r}."
            )


class LabelEditor:
    """Tracks a guide's classes and the class of each subject during a revision.

    Attributes:
        photos: The current subjects by id, in the order of their feature rows.
    """

    def __init__(self, classes: Sequence[GuideClass], photos: Sequence[GuidePhoto]) -> None:
        self.photos = {photo.id: photo for photo in photos}
        self._photo_id_by_name = {normalize_path_name(photo.name): photo.id for photo in photos}
        self._classes = {guide_class.id: guide_class for guide_class in classes}
        # A rename does not update this, since a revision uses the earlier labels.
        self._class_id_by_label = {guide_class.name: guide_class.id for guide_class in classes}

    def resolve_added_labels(
        self, labels: Iterable[str], former_names: str | None
    ) -> dict[str, str]:
        """Return the class id for each label of added photos, creating classes as needed.

        `former_names` is that of `AdditionPolicy`.
        """
        existing = list(self._classes.values())
        return {label: self._resolve_added_label(label, existing, former_names) for label in labels}

    def add_photo(self, photo: GuidePhoto, class_id: str) -> None:
        """Add a subject. A name that is in use gets the id appended, since judgments use names."""
        is_name_used = normalize_path_name(photo.name) in self._photo_id_by_name
        name = f"{photo.name}#{photo.id}" if is_name_used else photo.name
        self._photo_id_by_name[normalize_path_name(name)] = photo.id
        self.photos[photo.id] = photo.model_copy(update={"name": name, "class_id": class_id})

    def apply_revision(self, revision: Revision) -> None:
        """Apply all of `revision` except `add`, which needs feature extraction."""
        for name in revision.confirm:
            self._update_photo(name, confirmed=True)
        for first, second in revision.distinct:
            distinct_ids = {*self._get_photo(first).distinct_from, self._get_photo(second).id}
            self._update_photo(first, distinct_from=sorted(distinct_ids))
        for name, label in revision.relabel.items():
            self._update_photo(name, class_id=self._get_or_create_class_id(label), confirmed=True)
        removed_photo_ids = {self._get_photo(name).id for name in revision.remove_photos}
        removed = {self._get_class_id(label) for label in revision.remove}
        merges = {
            self._get_class_id(source): self._get_class_id(target)
            for source, target in revision.merge.items()
        }
        sources, targets = set(merges), set(merges.values())
        if conflicts := (targets & (removed | sources)) | (sources & removed):
            raise FieldmarkError(
                f"{self._classes[min(conflicts)].name!r} cannot both take part in a merge and be "
                "removed or merged away. Make one change at a time."
            )
        self.photos = {
            photo.id: photo.model_copy(
                update={"class_id": merges.get(photo.class_id, photo.class_id)}
            )
            for photo in self.photos.values()
            if photo.id not in removed_photo_ids and photo.class_id not in removed
        }
        for source_id, target_id in merges.items():
            self._record_former_names(source_id, target_id, self._classes[target_id].name)
        for label, name in revision.rename.items():
            class_id = self._get_class_id(label)
            new_name = validate_name(name, "class", MAX_LABEL_LENGTH)
            self._record_former_names(class_id, class_id, new_name)

    def get_classes(self) -> list[GuideClass]:
        """Return the classes that have subjects: the original ones in order, then the new ones."""
        used_ids = {photo.class_id for photo in self.photos.values()}
        classes = [record for record in self._classes.values() if record.id in used_ids]
        name_counts = Counter(normalize_path_name(guide_class.name) for guide_class in classes)
        if duplicates := [name for name, name_count in name_counts.items() if name_count > 1]:
            raise FieldmarkError(
                f"The name {duplicates[0]!r} is in use. Choose another, or merge the two classes."
            )
        return classes

    def _resolve_added_label(
        self, label: str, existing: Sequence[GuideClass], former_names: str | None
    ) -> str:
        if class_id := self._find_class_id(label):
            return class_id
        equivalent = find_equivalent_names(label, [guide_class.name for guide_class in existing])
        if len(equivalent) == 1:
            return self._class_id_by_label[equivalent[0]]
        successors = [
            record for record in existing if find_equivalent_names(label, record.former_names)
        ]
        if not successors:
            return self._get_or_create_class_id(label)
        names = " and ".join(repr(successor.name) for successor in successors)
        if former_names == "new":
            log.warning("%r is a new class, separate from %s, which had that name.", label, names)
            return self._get_or_create_class_id(label)
        if former_names == "join" and len(successors) == 1:
            log.info("Photos labelled %r join %s, which had that name.", label, names)
            return successors[0].id
        setting = "`label` to a current name" if successors[1:] else "`former_names` to 'join'"
        raise FieldmarkError(
            f"The label {label!r} is a former name of {names}. Set {setting} to add its photos "
            "there, or `former_names` to 'new' to create a class."
        )

    def _record_former_names(self, source_id: str, target_id: str, name: str) -> None:
        """Name the target class `name`, and add every name of the source to its former names."""
        source, target = self._classes[source_id], self._classes[target_id]
        names = {*target.former_names, *source.former_names, normalize_path_name(source.name)}
        changes = {"name": name, "former_names": sorted(names - {normalize_path_name(name)})}
        self._classes[target_id] = target.model_copy(update=changes)

    def _find_class_id(self, label: str) -> str | None:
        """Return the id of the class named `label`, exactly or else after normalization."""
        class_ids, normalized = self._class_id_by_label, normalize_path_name(label)
        matches = (class_ids[name] for name in class_ids if normalize_path_name(name) == normalized)
        return class_ids.get(label) or next(matches, None)

    def _get_class_id(self, label: str) -> str:
        class_ids = self._class_id_by_label
        return class_ids[resolve_name(label, class_ids, "class", whole_name=True)]

    def _get_or_create_class_id(self, label: str) -> str:
        if class_id := self._find_class_id(label):
            return class_id
        if (stripped := validate_name(label, "class", MAX_LABEL_LENGTH)) != label:
            return self._get_or_create_class_id(stripped)
        labels = list(self._class_id_by_label)
        similar = find_matching_names(label, labels)
        if similar := similar or get_close_matches(label, labels, 1, MIN_TYPO_RATIO):
            log.warning("%r is a new class. If it is %r, merge the two.", label, similar[0])
        # A renamed class keeps the id of its first name, so the label's own id may be in use.
        candidates = (derive_id(label + " " * attempt) for attempt in count())
        class_id = next(candidate for candidate in candidates if candidate not in self._classes)
        self._classes[class_id] = GuideClass(id=class_id, name=label)
        self._class_id_by_label[label] = class_id
        return class_id

    def _get_photo(self, name_or_id: str) -> GuidePhoto:
        photo_id = self._photo_id_by_name.get(normalize_path_name(name_or_id), name_or_id)
        if photo_id not in self.photos:
            raise FieldmarkError(
                f"The guide has no photo {name_or_id!r}. Give its path relative to the collection, "
                f"such as {next(iter(self.photos.values())).name!r}."
            )
        return self.photos[photo_id]

    def _update_photo(self, name_or_id: str, **changes: object) -> None:
        photo = self._get_photo(name_or_id)
        self.photos[photo.id] = photo.model_copy(update=changes)
