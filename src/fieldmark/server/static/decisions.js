// The owner's decisions on audit findings, held in localStorage until they are applied.
import { site } from "./api.js";
import { getGuideValue } from "./storage.js";

const isDuplicatePair = (finding) => Boolean(finding.first);

// The key of a mislabelled photo includes the label, since a decision applies only under that label.
const getKey = (finding) => (
  isDuplicatePair(finding) ? `${finding.first.photo_id} ${finding.second.photo_id}` : `${finding.photo_id} ${finding.label}`);

/** Maps a finding to `{ keep: true }`, `{ move: label }` or `{ remove: photoId }`. */
export class DecisionStore {
  #storage = getGuideValue("audit");
  #findings;

  /** Deletes stored decisions whose finding or target class no longer exists. */
  constructor({ mislabelled, duplicates }) {
    this.#findings = [...mislabelled, ...duplicates];
    const validEntries = this.#listEntries().filter(([, { move }]) => move == null || site.labels.includes(move));
    this.#storage.set(Object.fromEntries(validEntries.map(([finding, decision]) => [getKey(finding), decision])));
  }

  get size() {
    return this.#listEntries().length;
  }

  get(finding) {
    return this.#storage.get()?.[getKey(finding)];
  }

  /** An undefined `decision` deletes the entry. */
  set(finding, decision) {
    this.#storage.set({ ...this.#storage.get(), [getKey(finding)]: decision });
  }

  clear() {
    this.#storage.set({});
  }

  /** Returns the body of a `revise` request. */
  toRevision() {
    const entries = this.#listEntries();
    const kept = entries.filter(([, { keep }]) => keep).map(([finding]) => finding);
    return {
      confirm: kept.filter((finding) => !isDuplicatePair(finding)).map((finding) => finding.photo_id),
      distinct: kept.filter(isDuplicatePair).map(({ first, second }) => [first.photo_id, second.photo_id]),
      relabel: Object.fromEntries(entries.filter(([, { move }]) => move).map(([finding, { move }]) => [finding.photo_id, move])),
      remove_photos: [...new Set(entries.map(([, { remove }]) => remove).filter(Boolean))],
    };
  }

  #listEntries() {
    return this.#findings.map((finding) => [finding, this.get(finding)]).filter(([, decision]) => decision);
  }
}
