"""The self-contained HTML report of an evaluation."""

from fieldmark.evaluation.evaluate import Evaluation
from fieldmark.evaluation.matching import MatchedSubject
from fieldmark.media.image import Photo
from fieldmark.storage.gallery import Gallery, list_picture_sources
from fieldmark.utils.files import AnyPath
from fieldmark.utils.output import write_text
from fieldmark.visualization.annotate import draw_subjects
from fieldmark.visualization.reports import encode_data_url, render_template

MAX_ERRORS_SHOWN = 24
MAX_CLASSES_SHOWN = 50
ERROR_IMAGE_SIZE_PX = 480
CLASS_EXAMPLE_SIZE_PX = 200


def write_report(evaluation: Evaluation, path: AnyPath, *, overwrite: bool = False) -> None:
    """Write the metrics, a reliability diagram, weak classes, confusions and confident errors."""
    metrics, guide = evaluation.figures, evaluation.guide
    classes = guide.info.classes
    errors = sorted(
        (match for match in evaluation.cases if match.is_misclassified),
        key=lambda match: -match.top_candidate.probability,
    )
    errors = [match for match in errors if match.entry.label in classes][:MAX_ERRORS_SHOWN]
    confusions = metrics.names.confusions if metrics.names else []
    labels = {label for confusion in confusions for label in confusion.labels}
    labels |= {match.top_candidate.label for match in errors}
    page = render_template(
        "report.html",
        title=guide.directory.name,
        metrics=metrics,
        class_table=metrics.names and metrics.names.format_class_table(MAX_CLASSES_SHOWN),
        errors=[(match, _render_error(match)) for match in errors],
        class_examples=_render_class_examples(guide.album, labels),
    )
    photo_paths = [match.entry.path for match in errors]
    write_text(page, path, overwrite, [*photo_paths, *list_picture_sources(guide.directory)])


def _render_error(match: MatchedSubject) -> str:
    subject = match.subject.model_copy(update={"regions": {}})  # their boxes would hide the subject
    return encode_data_url(draw_subjects(Photo(match.entry.path), [subject], ERROR_IMAGE_SIZE_PX))


def _render_class_examples(gallery: Gallery, labels: set[str]) -> dict[str, str]:
    """Return the subject crop of one training photo per label, as a data URL."""
    examples = {}
    for label in labels if gallery.has_photos else ():
        tile = gallery.get_tile(gallery.indices_by_label[label][0], "subject")
        examples[label] = encode_data_url(gallery.picture(tile, CLASS_EXAMPLE_SIZE_PX))
    return examples
