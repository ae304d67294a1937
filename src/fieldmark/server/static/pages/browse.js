// The Browse pages: the class list, one class, a comparison of two, and the similarity map.
import { buildLink, buildQuery, callApi, getExamples, site } from "../api.js";
import { h, renderBar, renderField, renderSelect, setChildren } from "../dom.js";
import { formatClassSize, formatCount, formatLabel, formatPart } from "../format.js";
import { renderClassLink, renderThumbnails, renderTile } from "../images.js";
import { renderClassEditor } from "./class-editor.js";

const CLEAR_SEPARATION = 3; // standard deviations, above which one region nearly always separates two classes

const normalizeForSearch = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").replace(/[\s_.'’-]+/g, " ").toLowerCase();

function renderHeading(title, activePage) {
  const renderTab = (page, text) => h("a.chip", { href: buildLink(page), "aria-current": page === activePage && "page" }, text);
  return h("div.row.wrap", {}, h("h1", {}, title), h("div.chips", {},
    renderTab("browse", "Kinds"), site.labels.length > 1 && renderTab("compare", "Compare"), renderTab("map", "Map")));
}

function renderClassCard(label, footer) {
  const images = getExamples(label).slice(0, 1).map((tile) => renderTile(tile, 320));
  return h("li", {}, renderClassLink(label, images, h("strong", {}, formatLabel(label))), footer);
}

function describeSeparation(separation) {
  if (separation == null) return "too few photos to tell";
  return separation >= CLEAR_SEPARATION ? "differs clearly" : separation >= CLEAR_SEPARATION / 2 ? "differs somewhat" : "much alike";
}

export function showBrowsePage(view) {
  const cards = site.labels.map((label) => renderClassCard(label, h("span.muted", {}, formatClassSize(site.guide.classes[label]))));
  const emptyNote = h("p", { hidden: true }, "No kind has that in its name.");
  function oninput(event) {
    const terms = normalizeForSearch(event.target.value).split(" ");
    site.labels.forEach((label, index) => {
      cards[index].hidden = !terms.every((term) => normalizeForSearch(label).includes(term));
    });
    emptyNote.hidden = cards.some((card) => !card.hidden);
  }
  setChildren(view, renderHeading(formatCount(site.labels.length, "kind"), "browse"),
    h("input", { type: "search", placeholder: "Search", "aria-label": "Search the kinds", oninput }),
    emptyNote, h("ul.gallery", {}, cards));
}

export async function showClassPage(view, params) {
  const { label, photos, look_alikes: similarLabels } = await callApi(`class?${buildQuery({ label: params.get("label") })}`);
  const renderCompareLink = (second) => h("a.muted", {
    href: buildLink("compare", { first: label, second }), "aria-label": `Compare with ${formatLabel(second)}`,
  }, "Compare");
  setChildren(view, renderHeading(formatLabel(label)),
    site.owner && renderClassEditor(label),
    renderThumbnails(photos.slice(0, 3), 640),
    similarLabels.length > 0 && [h("h2", {}, "Look-alikes"),
      h("ul.gallery", {}, similarLabels.map((other) => renderClassCard(other, renderCompareLink(other))))],
    h("h2", {}, formatClassSize(photos.length)),
    h("ul.gallery", {}, photos.map((tile) => h("li", {}, renderTile(tile, 320, tile.photo)))));
}

export async function showComparePage(view, params) {
  const first = params.get("first") ?? site.labels[0];
  const second = params.get("second") ?? (await callApi(`class?${buildQuery({ label: first })}`)).look_alikes[0];
  const pair = { first, second };
  const renderClassField = (title, key, otherKey) => renderField(title, renderSelect(
    site.labels.filter((label) => label !== pair[otherKey]).map((label) => [label, formatLabel(label)]),
    pair[key], (label) => { location.hash = buildLink("compare", { ...pair, [key]: label }); }));
  const comparison = await callApi(`comparison?${buildQuery(pair)}`);
  const rows = [comparison.subject, ...comparison.regions];
  const maxSeparation = Math.max(CLEAR_SEPARATION, ...rows.map((row) => row.separation ?? 0));
  setChildren(view, renderHeading("Compare", "compare"),
    h("div.pair.sticky", {}, renderClassField("This kind", "first", "second"), renderClassField("Against", "second", "first")),
    h("ol.stack", {}, rows.map((row) => h("li.card.panel", {},
      h("div.row", {}, h("h2", {}, formatPart(row.part)), h("span.muted", {}, describeSeparation(row.separation))),
      renderBar(Math.max(row.separation ?? 0, 0) / maxSeparation),
      h("div.pair", {}, renderThumbnails(row.first, 320), renderThumbnails(row.second, 320))))));
}

export async function showMapPage(view, params) {
  const region = params.get("region") ?? "";
  const map = await callApi(`map?${buildQuery({ region })}`);
  const options = [["", formatPart(null)], ...site.guide.regions.map((name) => [name, name])];
  setChildren(view, renderHeading("Map", "map"),
    renderField("Photos that look alike in this part lie close together",
      renderSelect(options, region, (value) => { location.hash = buildLink("map", { region: value }); })),
    !map.cells.length && h("p", {}, "No photo of the guide shows this region."),
    h("div.scroll", {}, h("div.map", { style: { gridTemplateColumns: `repeat(${map.columns}, 1fr)` } },
      map.cells.map(({ column, row, tile }) => h("a", {
        href: buildLink("class", { label: tile.label }), title: formatLabel(tile.label), style: { gridArea: `${row + 1} / ${column + 1}` },
      }, renderTile(tile, 128, formatLabel(tile.label)))))));
}
