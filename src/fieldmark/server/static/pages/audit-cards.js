// The card of one audit finding. `onDecision` receives a decision, or undefined when it is withdrawn.
import { site } from "../api.js";
import { renderClassSelect } from "../class-select.js";
import { h, renderButton } from "../dom.js";
import { formatLabel, formatProbability } from "../format.js";
import { renderThumbnails, renderTile } from "../images.js";

const isEqual = (a, b) => JSON.stringify(a) === JSON.stringify(b);

/** Creates mutually exclusive toggle buttons. `options` are pairs of a text and its decision. */
function createDecisionButtons(options, selected, onDecision, extraControl) {
  const chips = options.map(([text, decision]) => renderButton(text, () => setDecision(isEqual(decision, selected) ? undefined : decision), "chip"));
  const updateChips = () => chips.forEach((chip, index) => chip.setAttribute("aria-pressed", isEqual(options[index][1], selected)));

  function setDecision(decision) {
    selected = decision;
    updateChips();
    onDecision(decision);
  }

  updateChips();
  return { element: h("div.chips.decision-options", {}, chips, extraControl), setDecision };
}

export function renderMislabelledCard(finding, selected, onDecision) {
  const { photo, photo_id: photoId, label, suggested } = finding;
  const otherLabels = site.labels.filter((other) => other !== label && other !== suggested);
  const classSelect = renderClassSelect("Move to another…", otherLabels, {
    "aria-label": `Move ${photo} to another kind`,
    onchange: () => setDecision(classSelect.value ? { move: classSelect.value } : undefined),
  });
  const updateSelect = (decision) => { classSelect.value = otherLabels.includes(decision?.move) ? decision.move : ""; };
  const { element, setDecision } = createDecisionButtons(
    [[`Keep as ${formatLabel(label)}`, { keep: true }], [`Move to ${formatLabel(suggested)}`, { move: suggested }], ["Remove", { remove: photoId }]],
    selected, (decision) => { updateSelect(decision); onDecision(decision); }, otherLabels.length > 0 && classSelect);
  const renderExamples = (tiles, caption, probability) => (
    h("figure", {}, renderThumbnails(tiles, 240), h("figcaption", {}, `${caption}: ${formatProbability(probability)}`)));
  updateSelect(selected);
  return h("li.card.panel", {}, h("h2.file-name", {}, photo),
    h("div.mislabelled", {}, renderTile(finding, 480, "The photo in doubt"),
      h("div.stack", {}, renderExamples(finding.like_label, `Labelled ${formatLabel(label)}`, finding.probability),
        renderExamples(finding.like_suggested, `Looks like ${formatLabel(suggested)}`, finding.suggested_probability))),
    element);
}

export function renderDuplicateCard({ first, second }, selected, onDecision) {
  const renderFigure = (tile, alt) => (
    h("figure", {}, renderTile(tile, 480, alt), h("figcaption", {}, h("strong", {}, formatLabel(tile.label)), h("br", {}), tile.photo)));
  const options = [["Keep both", { keep: true }], ["Remove the left", { remove: first.photo_id }], ["Remove the right", { remove: second.photo_id }]];
  return h("li.card.panel", {},
    first.label !== second.label && h("p.warning", {}, "These have different labels."),
    h("div.pair", {}, renderFigure(first, "The left photo"), renderFigure(second, "The right photo")),
    createDecisionButtons(options, selected, onDecision).element);
}
