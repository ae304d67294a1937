// Components that show the guide's training photos.
import { buildLink, buildQuery, getExamples, site } from "./api.js";
import { h, renderBar } from "./dom.js";
import { formatLabel, formatProbability } from "./format.js";

export function buildTileUrl(tile, sizePx, marked = false) {
  const [left, top, right, bottom] = tile.box;
  return `/api/photos/${tile.photo_id}?${buildQuery({ left, top, right, bottom, side: sizePx, marked })}`;
}

export function renderTile(tile, sizePx = 200, alt = "") {
  return h("img.square", { loading: "lazy", src: buildTileUrl(tile, sizePx), alt });
}

export function renderThumbnails(tiles, sizePx = 200) {
  return h("div.thumbnails", {}, tiles.map((tile) => renderTile(tile, sizePx)));
}

export function renderClassLink(label, ...children) {
  return h("a", { href: buildLink("class", { label }) }, children.length ? children : formatLabel(label));
}

export function renderCandidate({ label, probability }, ...actions) {
  return h("li.candidate", {},
    h("div.row", {}, site.guide.has_photos ? renderClassLink(label) : h("span.label", {}, formatLabel(label)),
      h("strong", {}, formatProbability(probability))),
    renderBar(probability),
    getExamples(label).length > 0 && renderThumbnails(getExamples(label)),
    actions.length > 0 && h("div.actions", {}, actions));
}
