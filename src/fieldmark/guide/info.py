"""The public summary of a guide: its contents and its cross-validated accuracy."""

from fieldmark.config import PRESETS
from fieldmark.results import Record
from fieldmark.storage.guide_files import PHOTO_LIST_FILE
from fieldmark.storage.manifest import Manifest

# With fewer held-out subjects, accuracy is uncertain by more than about ten points.
MIN_CALIBRATION_COUNT = 50
MAX_WEAK_CLASSES = 5


class WeakClass(Record):
    """A class with cross-validation errors."""

    label: str
    held_out: int  # subjects scored out of fold
    right: int  # of those, the number classified correctly
    taken_for: str  # the label most often predicted for the others


class Info(Record):
    """A guide's contents and cross-validated accuracy."""

    format: int
    preset: str
    backbone: str
    second_backbone: str | None  # of the cascade stage
    credit: str | None
    has_photos: bool  # copies of its training photos, which interviews and edits need
    photos: int  # distinct training photos
    subjects: int  # training subjects, of which a photo may have several
    classes: dict[str, int]  # the number of training subjects under each label
    keypoints: list[str]
    regions: list[str]
    close_ups: list[str]  # the regions that have a view of their own
    held_out_photos: int  # counts subjects
    held_out_accuracy: float | None
    calibrated: bool
    weakest: list[WeakClass]
    untested: list[str]  # classes with one distinct photo, which cannot be held out
    unreadable: list[str]  # photos that the build, or the latest addition, skipped

    @property
    def unit(self) -> str:
        """The noun for the per-class and held-out counts: "photos" or "subjects"."""
        return "photos" if self.subjects == self.photos else "subjects"

    def format_size(self) -> str:
        """Return a phrase such as "4 photos with 9 subjects in 2 classes"."""
        subjects = f" with {self.subjects} subjects" if self.subjects != self.photos else ""
        return f"{self.photos} photos{subjects} in {len(self.classes)} classes"

    def format_accuracy_summary(self) -> list[str]:
        """Return sentences on the cross-validated accuracy, the weak classes and calibration."""
        if len(self.classes) == 1:
            return []
        lines = []
        if self.held_out_accuracy is not None:
            condition = ", with ground-truth parts" if PRESETS[self.preset].proposals else ""
            lines.append(
                f"Cross-validated accuracy: {self.held_out_accuracy:.1%} "
                f"of {self.held_out_photos} {self.unit}{condition}."
            )
        lines += [
            f"Weak class: {weak.label}, {weak.right} of {weak.held_out} {self.unit} correct, "
            f"most often confused with {weak.taken_for}."
            for weak in self.weakest
        ]
        if self.untested:
            lines.append(
                f"Classes with one distinct photo cannot be tested: "
                f"{len(self.untested)}, such as {self.untested[0]}."
            )
        if not self.calibrated:
            lines.append(
                f"There are too few {self.unit} to calibrate: {self.held_out_photos} could be held "
                f"out, and {MIN_CALIBRATION_COUNT} are needed. "
                "Read the probabilities as a ranking only, and `known` as a guess."
            )
        return lines


def describe_manifest(manifest: Manifest) -> Info:
    """Return the public summary of the guide that `manifest` describes."""
    classes = manifest.classes
    label_by_id = {guide_class.id: guide_class.name for guide_class in classes}
    held_out_count = sum(guide_class.held_out_count for guide_class in classes)
    correct_count = sum(guide_class.correct_count for guide_class in classes)
    weak_classes = [
        WeakClass(
            label=guide_class.name,
            held_out=guide_class.held_out_count,
            right=guide_class.correct_count,
            taken_for=label_by_id[guide_class.confused_with],
        )
        for guide_class in classes
        if guide_class.confused_with in label_by_id
    ]
    weak_classes.sort(key=lambda weak: (weak.right + 1) / (weak.held_out + 2))  # Laplace smoothing
    return Info(
        format=manifest.format,
        preset=manifest.preset.name,
        backbone=manifest.backbone.repository,
        second_backbone=manifest.cascade_backbone and manifest.cascade_backbone.repository,
        credit=manifest.credit,
        has_photos=PHOTO_LIST_FILE in manifest.files,
        photos=manifest.photo_count,
        subjects=manifest.subject_count,
        classes={guide_class.name: guide_class.subject_count for guide_class in classes},
        keypoints=manifest.keypoints,
        regions=[region.name for region in manifest.regions],
        close_ups=[region.name for region in manifest.regions if region.close_up],
        held_out_photos=held_out_count,
        held_out_accuracy=correct_count / held_out_count if held_out_count else None,
        calibrated=held_out_count >= MIN_CALIBRATION_COUNT,
        weakest=weak_classes[:MAX_WEAK_CLASSES],
        untested=[guide_class.name for guide_class in classes if not guide_class.held_out_count],
        unreadable=manifest.unreadable,
    )
