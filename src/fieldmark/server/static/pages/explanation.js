// Each part's contribution to the margin between a subject's top two candidates.
import { buildLink, site } from "../api.js";
import { h, renderBar } from "../dom.js";
import { formatLabel, formatPart, formatSubject } from "../format.js";
import { renderThumbnails } from "../images.js";
import { renderPartCrop } from "../user-photo.js";

const EXPANDED_PART_COUNT = 3;

export function renderExplanation(response, index) {
  const { width, height, subjects } = response.result;
  const subject = subjects[index];
  const isMultiSubject = subjects.length > 1;
  const { first, second, parts } = subject.explanation;
  const maxMagnitude = Math.max(...parts.map(({ share }) => Math.abs(share)), 1e-9);
  const boxes = { scene: [0, 0, width, height], subject: subject.box, ...subject.regions };
  const cards = parts.toSorted((a, b) => Math.abs(b.share) - Math.abs(a.share)).map((evidence) => (
    h("li.card.panel", {},
      h("div.row", {}, h("h3", {}, formatPart(evidence.part)),
        h("span.muted", {}, `favours ${formatLabel(evidence.share >= 0 ? first : second)}`)),
      renderBar(Math.abs(evidence.share) / maxMagnitude, evidence.share < 0),
      h("div.evidence", {},
        h("figure", {}, renderPartCrop(response, index, boxes[evidence.part]), h("figcaption", {}, isMultiSubject ? formatSubject(index) : "Yours")),
        [[first, evidence.like_first], [second, evidence.like_second]].map(([label, tiles]) => (
          tiles.length > 0 && h("figure", {}, renderThumbnails(tiles), h("figcaption", {}, formatLabel(label)))))))));
  return h("section.stack", {},
    h("h2", {}, `Why ${isMultiSubject ? `subject ${index + 1} is ` : ""}${formatLabel(first)} and not ${formatLabel(second)}`),
    h("ol.card-grid", {}, cards.slice(0, EXPANDED_PART_COUNT)),
    cards.length > EXPANDED_PART_COUNT && h("details", {}, h("summary", {}, "The other parts"), h("ol.card-grid", {}, cards.slice(EXPANDED_PART_COUNT))),
    site.guide.has_photos && h("a", { href: buildLink("compare", { first, second }) }, "Compare these two kinds"));
}
