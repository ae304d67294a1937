// The result of one photo: the prediction, annotations and explanation of the selected subject.
import { site } from "../api.js";
import { canAddPhotos, getSubjectBox, renderCorrectionForm } from "../corrections.js";
import { h, renderButton, setChildren } from "../dom.js";
import {
  describeChecklistChange, formatPrediction, formatProbability, formatSubject, NO_SUBJECT, OFF_LIST, SUBJECT_LIMIT,
} from "../format.js";
import { renderCandidate } from "../images.js";
import { createReference } from "../user-photo.js";
import { createAnnotatedPhoto } from "./annotated-photo.js";
import { renderExplanation } from "./explanation.js";
import { startInterview } from "./interview.js";

const CONFIDENT_PROBABILITY = 0.9;
const MIN_LISTED_PROBABILITY = 0.01; // below the top two candidates

const canInterview = () => site.guide.has_photos && site.labels.length > 1;

function renderLimitNote({ max_subjects_reached: isTruncated = false }) {
  return isTruncated && h("p.note", {}, h("strong.warning", {}, `${SUBJECT_LIMIT}. `),
    "Further subjects are left out. Crop the photo, or use ", h("code", {}, "fieldmark identify --max-subjects"), ".");
}

function renderNoSubject(response, file, navigation) {
  const onInterview = () => startInterview(file, createReference(response, 0));
  return h("article.result", {},
    h("div.frame", {}, h("img.full-photo", { src: response.preview, alt: "Your photo" })),
    h("div.stack", {},
      h("div", {}, h("p.overline.warning", {}, "Nothing here to name"), h("h1", { tabindex: -1 }, NO_SUBJECT)),
      renderLimitNote(response.result),
      h("p.note", {}, "The guide finds nothing of its sort in this photo. If something is there, try a closer crop",
        canInterview() ? ", or answer questions about the whole photo." : "."),
      canInterview() && h("div.actions", {}, renderButton("Narrow it down anyway", onInterview, "primary")),
      canAddPhotos() && renderCorrectionForm(file, null), navigation));
}

/** Renders an `identify` response with subject `initialIndex` selected. `navigation` is placed below the candidates. */
export function renderResult(response, file, navigation, initialIndex) {
  const { subjects } = response.result;
  if (!subjects.length) return renderNoSubject(response, file, navigation);
  const photo = createAnnotatedPhoto(response, selectSubject);
  const heading = h("div", { "aria-live": "polite", "aria-atomic": "true" });
  const details = h("div.stack", {});
  const explanation = h("div.explanation", {});

  function selectSubject(index) {
    const subject = subjects[index];
    const [top] = subject.candidates;
    const checklistChange = describeChecklistChange(subject);
    const isUncertain = !subject.known || subject.off_list || Boolean(checklistChange) || top.probability < CONFIDENT_PROBABILITY;
    const candidates = subject.candidates.filter(({ probability }, rank) => rank < 2 || probability >= MIN_LISTED_PROBABILITY);
    const confidenceText = !subject.known ? "Not like anything in this guide"
      : subject.off_list ? `${OFF_LIST}: not on your checklist`
      : isUncertain ? `Not sure: ${formatProbability(top.probability)} for` : `${formatProbability(top.probability)} sure`;
    const box = getSubjectBox(response.result, index);
    const onInterview = () => startInterview(file, createReference(response, index), box);
    photo.showSubject(index);
    setChildren(heading, subjects.length > 1 && h("p.muted", {}, formatSubject(index, subjects.length)),
      h(isUncertain ? "p.overline.warning" : "p.overline", {}, confidenceText),
      h("h1", { tabindex: -1 }, formatPrediction(subject)));
    setChildren(details,
      !subject.known && h("p.note", {}, "These are the nearest kinds. The chances hold only if it is one of the guide’s."),
      subject.off_list && h("p.note", {}, subject.known ? "It fits this kind much better than any that you listed."
        : "The nearest kind is not on your checklist."),
      checklistChange && h("p.note", {}, h("strong.warning", {}, "Your checklist changed the answer. "), `${checklistChange}.`),
      !site.guide.calibrated && h("p.note", {}, "This guide has too few photos to give true chances. Read them as a ranking."),
      canInterview() && h("div.actions", {},
        renderButton(isUncertain ? "Narrow it down" : "Not convinced?", onInterview, isUncertain ? "primary" : "secondary")),
      canAddPhotos() && renderCorrectionForm(file, box),
      h("ol.candidates", { "aria-label": "Candidates" }, candidates.map((candidate) => renderCandidate(candidate))));
    // An explanation for an unknown subject would imply that the guide accepts the label.
    const isExplained = subject.known && subject.explanation != null;
    setChildren(explanation, isExplained && renderExplanation(response, index)).hidden = !isExplained;
  }

  selectSubject(initialIndex);
  return h("article.result", {}, photo.element, h("div.stack", {}, heading, renderLimitNote(response.result), details, navigation), explanation);
}
