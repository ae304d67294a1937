// The uploaded photo with every subject's box, and the selected subject's regions and keypoints.
import { site } from "../api.js";
import { h, renderButton, setChildren, svg } from "../dom.js";
import { formatPrediction, formatSubject } from "../format.js";
import { renderBox } from "../user-photo.js";

const KEYPOINTS_LAYER = Symbol("keypoints"); // the other layers are keyed by region name
const DEFAULT_REGION_COUNT = 3;
const MAX_BADGE_COUNT = 12; // more would hide the photo, so only the selected subject has one
const ARROW_OFFSETS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };

const getArea = ([left, top, right, bottom]) => (right - left) * (bottom - top);
const toSvgPath = ([left, top, right, bottom]) => `M${left} ${top}H${right}V${bottom}H${left}z`;

/** Returns `{ element, showSubject }`. `onSelect` receives the index of the subject that the user selects. */
export function createAnnotatedPhoto({ result: { width, height, subjects }, preview, crops }, onSelect) {
  const isMultiSubject = subjects.length > 1;
  const boxLayer = svg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", "aria-hidden": "true" });
  const labelLayer = h("div.label-layer", {});
  const toggles = h("div.chips", { role: "group", "aria-label": "Show on the photo" });
  const selector = isMultiSubject && createSubjectSelector(subjects, crops, onSelect);
  const visibilityOverrides = new Map(); // the user's toggles by layer, shared by all subjects
  const toCssPosition = (x, y) => ({ left: `${100 * x / width}%`, top: `${100 * y / height}%` });

  // Smaller boxes are on top, so that a nested box receives clicks.
  const renderSubjectBoxes = (selectedIndex) => [...subjects.entries()].sort(([, a], [, b]) => getArea(b.box) - getArea(a.box)).map(([index, { box }]) => (
    renderBox(box, index === selectedIndex ? "subject selected selectable" : "subject selectable", { onclick: () => onSelect(index) })));

  function renderBadge({ box: [left, , right, bottom] }, index, selectedIndex) {
    const { left: x, top: y } = toCssPosition((left + right) / 2, bottom);
    const style = { left: `clamp(1rem, ${x}, 100% - 1rem)`, top: `min(${y} + 0.5rem, 100% - 1rem)` };
    return h(index === selectedIndex ? "span.badge.selected" : "span.badge",
      { style, "aria-hidden": "true", onclick: () => onSelect(index) }, `${index + 1}`);
  }

  function showSubject(selectedIndex) {
    const subject = subjects[selectedIndex];
    const regions = Object.keys(subject.regions);
    const defaultRegions = regions.filter((region) => !/^region-\d+$/.test(region) || site.guide.close_ups.includes(region)).slice(0, DEFAULT_REGION_COUNT);
    const keypoints = Object.entries(subject.keypoints).filter(([, keypoint]) => keypoint.visible);
    const isVisible = (layer) => visibilityOverrides.get(layer) ?? defaultRegions.includes(layer);

    function updateLayers() {
      const visibleRegions = regions.filter(isVisible);
      setChildren(boxLayer,
        isMultiSubject && svg("path", { class: "mask", d: toSvgPath([0, 0, width, height]) + toSvgPath(subject.box) }),
        isMultiSubject ? renderSubjectBoxes(selectedIndex) : renderBox(subject.box, "subject"),
        visibleRegions.map((region) => renderBox(subject.regions[region], "region")));
      setChildren(labelLayer, visibleRegions.map((region) => h("span.region-label", { style: toCssPosition(...subject.regions[region]) }, region)),
        isVisible(KEYPOINTS_LAYER) && keypoints.map(([title, { x, y }]) => (
          h("span.keypoint", { style: toCssPosition(x, y), title, role: "img", "aria-label": title }))),
        isMultiSubject && subjects.map((other, index) => (
          (subjects.length <= MAX_BADGE_COUNT || index === selectedIndex) && renderBadge(other, index, selectedIndex))));
    }

    const renderToggle = (text, layer) => renderButton(text, (event) => {
      visibilityOverrides.set(layer, !isVisible(layer));
      event.target.setAttribute("aria-pressed", isVisible(layer));
      updateLayers();
    }, "chip", { "aria-pressed": `${isVisible(layer)}` });

    updateLayers();
    setChildren(toggles, keypoints.length > 0 && renderToggle("Keypoints", KEYPOINTS_LAYER), regions.map((region) => renderToggle(region, region)));
    if (isMultiSubject) selector.setSelected(selectedIndex);
  }

  const aspectRatio = width / height;
  const alt = `Your photo, with a box around ${isMultiSubject ? `each of its ${subjects.length} subjects` : "the subject"}`;
  const element = h("div.photo-panel", {},
    h("div.frame", {}, h("div.annotated", { style: { aspectRatio, width: `min(100%, var(--max-photo-height) * ${aspectRatio})` } },
      h("img", { src: preview, alt }), boxLayer, labelLayer)),
    isMultiSubject && selector.element, toggles);
  return { element, showSubject };
}

/** Creates a radio group: Tab focuses the selected subject, and the arrow keys select its neighbours. */
function createSubjectSelector(subjects, crops, onSelect) {
  function handleArrowKey(event, index) {
    if (!(event.key in ARROW_OFFSETS) || event.altKey || event.metaKey) return;
    event.preventDefault();
    const nextIndex = (index + ARROW_OFFSETS[event.key] + chips.length) % chips.length;
    onSelect(nextIndex);
    chips[nextIndex].focus();
  }

  const chips = subjects.map((subject, index) => renderButton(
    [h("img.square", { src: crops[index].picture, alt: "" }), `${index + 1}: ${formatPrediction(subject)}`],
    () => onSelect(index), "chip",
    { role: "radio", "aria-label": `${formatSubject(index)}: ${formatPrediction(subject)}`, onkeydown: (event) => handleArrowKey(event, index) }));
  const element = h("div.chips.subjects", { role: "radiogroup", "aria-label": "Subjects in the photo" }, chips);

  function setSelected(selectedIndex) {
    chips.forEach((chip, index) => {
      chip.setAttribute("aria-checked", index === selectedIndex);
      chip.tabIndex = index === selectedIndex ? 0 : -1;
    });
    // The chips scroll horizontally on a phone, and otherwise vertically. `scrollIntoView` would scroll the page as well.
    requestAnimationFrame(() => {
      element.scrollLeft = chips[selectedIndex].offsetLeft - (element.clientWidth - chips[selectedIndex].offsetWidth) / 2;
      element.scrollTop = chips[selectedIndex].offsetTop - (element.clientHeight - chips[selectedIndex].offsetHeight) / 2;
    });
  }

  return { element, setSelected };
}
