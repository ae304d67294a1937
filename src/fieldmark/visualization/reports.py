"""Self-contained HTML reports, with their images embedded."""

import base64
import io

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from fieldmark.guide.audit import Audit
from fieldmark.guide.guide import Guide
from fieldmark.results import Tile, format_percent
from fieldmark.storage.gallery import list_picture_sources
from fieldmark.training.similarity import WHOLE_SUBJECT_LABEL, Lesson
from fieldmark.utils.files import AnyPath
from fieldmark.utils.output import write_text
from fieldmark.visualization.contact_sheets import draw_embedding

MAX_AUDIT_FINDINGS = 400  # per section, which keeps the report under about 20 MB
AUDIT_TILE_PX, AUDIT_EXAMPLE_PX = 200, 98

_TEMPLATES = Environment(
    loader=PackageLoader("fieldmark.visualization"), autoescape=True, undefined=StrictUndefined
)


def render_template(template: str, **values: object) -> str:
    """Render the packaged Jinja template named `template`, with HTML escaping."""
    return _TEMPLATES.get_template(template).render(values)


def encode_data_url(image: Image.Image) -> str:
    """Return `image` as a JPEG data URL."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=82)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def write_audit(guide: Guide, audit: Audit, path: AnyPath, *, overwrite: bool = False) -> None:
    """Write the audit's suspect labels and near-duplicates, with their photos."""

    def encode_tile(tile: Tile, size_px: int = AUDIT_TILE_PX) -> str:
        return encode_data_url(guide.album.picture(tile, size_px))

    html = render_template(
        "audit.html",
        title=guide.directory.name,
        audit=audit,
        max_findings=MAX_AUDIT_FINDINGS,
        encode_tile=encode_tile,
        example_px=AUDIT_EXAMPLE_PX,
        format_percent=format_percent,
    )
    write_text(html, path, overwrite, list_picture_sources(guide.directory))


def write_lesson(guide: Guide, lesson: Lesson, path: AnyPath, *, overwrite: bool = False) -> None:
    """Write the agreement, each region's map and the study (Wah et al. 2015, figures 4 and 5)."""
    maps = [
        (fit.region or WHOLE_SUBJECT_LABEL, encode_data_url(draw_embedding(guide, fit.region)))
        for fit in lesson.regions
    ]
    study = guide.judgments.study()
    html = render_template(
        "lesson.html", title=guide.directory.name, lesson=lesson, study=study, maps=maps
    )
    write_text(html, path, overwrite, list_picture_sources(guide.directory))
