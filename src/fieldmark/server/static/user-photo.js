// Crops and previews of the uploaded photo, built from an `identify` response.
import { h, svg } from "./dom.js";
import { formatSubject } from "./format.js";

// A box whose longer side is below this fraction of the photo's is shown from its own crop.
const SMALL_BOX_FRACTION = 1 / 3;

const getLongerSide = ([left, top, right, bottom]) => Math.max(right - left, bottom - top);
const isSmallBox = (box, width, height) => getLongerSide(box) < SMALL_BOX_FRACTION * Math.max(width, height);
const toRectAttributes = ([left, top, right, bottom]) => ({ x: left, y: top, width: right - left, height: bottom - top });

export function renderBox(box, className, properties = {}) {
  return svg("rect", { class: className, ...toRectAttributes(box), ...properties });
}

function renderImageLayer({ box, picture }) {
  return svg("image", { href: picture, preserveAspectRatio: "none", ...toRectAttributes(box) });
}

/** Returns a square crop around `box`, which is a part of subject `index`. */
export function renderPartCrop({ result: { width, height }, preview, crops }, index, box) {
  const [left, top, right, bottom] = box;
  const size = Math.max(8, 1.2 * getLongerSide(box));
  const origin = `${(left + right - size) / 2} ${(top + bottom - size) / 2}`;
  const crop = crops[index];
  return svg("svg", { class: "square", viewBox: `${origin} ${size} ${size}`, "aria-hidden": "true" },
    renderImageLayer({ box: [0, 0, width, height], picture: preview }), isSmallBox(crop.box, width, height) && renderImageLayer(crop));
}

/** Returns the serializable data from which `renderReference` shows subject `index` in an interview. */
export function createReference({ result: { width, height, subjects }, preview, crops }, index) {
  if (!subjects.length) return { index, preview };
  const { box } = subjects[index];
  const needsCrop = subjects.length > 1 || isSmallBox(box, width, height);
  return needsCrop ? { index, subjectCount: subjects.length, box, crop: crops[index] } : { index, preview };
}

export function renderReference({ index, preview, subjectCount, box, crop }) {
  if (preview) return h("img.reference", { src: preview, alt: "Your photo" });
  const viewBox = Object.values(toRectAttributes(crop.box)).join(" ");
  return h("figure.reference", {},
    svg("svg", { class: "square", viewBox, role: "img", "aria-label": "Your photo, close to the subject" },
      renderImageLayer(crop), renderBox(box, "subject")),
    subjectCount > 1 && h("figcaption", {}, formatSubject(index, subjectCount)));
}
