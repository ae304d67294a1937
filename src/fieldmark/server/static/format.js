// Display formats of labels and numbers.
import { site } from "./api.js";

// The same strings as in the exported tables and annotated images.
export const UNKNOWN = "Unknown";
export const OFF_LIST = "Off list";
export const NO_SUBJECT = "No subject";
export const SUBJECT_LIMIT = "Subject limit reached";

let shouldStripPrefixes = false;
const hasNumericPrefix = (label) => /^\d+\.\D/.test(label);
const stripPrefix = (label) => (hasNumericPrefix(label) ? label.replace(/^\d+\./, "").replaceAll("_", " ") : label);

addEventListener("site", () => {
  const { labels } = site;
  shouldStripPrefixes = labels.filter(hasNumericPrefix).length > labels.length / 2
    && new Set(labels.map(stripPrefix)).size === labels.length;
});

/** Formats "013.Blue_Jay" as "Blue Jay", if most labels have such a prefix and all stay distinct. */
export function formatLabel(label) {
  return shouldStripPrefixes ? stripPrefix(label) : label;
}

export function formatPart(part) {
  if (part === "scene") return "Whole photo";
  return part == null || part === "subject" ? "Whole subject" : part;
}

export function formatSubject(index, subjectCount) {
  return `Subject ${index + 1}${subjectCount ? ` of ${subjectCount}` : ""}`;
}

export function formatPrediction({ known, candidates: [top] }) {
  return known ? formatLabel(top.label) : UNKNOWN;
}

/** Describes the top candidate without the checklist, or returns false if it is the same class. */
export function describeChecklistChange({ without_checklist: candidate }) {
  return candidate != null && `Without your checklist: ${formatLabel(candidate.label)} ${formatProbability(candidate.probability)}`;
}

/** Never returns "100%" or "0%", which would overstate the model's certainty. */
export function formatProbability(probability) {
  if (probability >= 0.995) return ">99%";
  return probability < 0.005 ? "<1%" : `${Math.round(100 * probability)}%`;
}

export function formatPercent(fraction) {
  return fraction == null ? "no data" : `${(100 * fraction).toFixed(1)}%`;
}

export function formatCount(count, singular, plural = `${singular}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? singular : plural}`;
}

/** Formats a number of training subjects, which are called photos if each photo of the guide has one. */
export function formatClassSize(subjectCount) {
  return formatCount(subjectCount, site.guide.subjects === site.guide.photos ? "photo" : "subject");
}
