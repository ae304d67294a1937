// The similarity grid of Wah et al. 2015, figure 2: a reference image, and tiles to pick in order.
import { h, renderButton, reportErrors, setChildren } from "./dom.js";
import { buildTileUrl } from "./images.js";

const TILE_SIZE_PX = 320;
const MIN_VIEW_MS = 400; // an earlier answer is a repeated tap or key press that was meant for the previous grid
const ARROW_OFFSETS = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -3, ArrowDown: 3 };
let keyHandler = null; // of the latest grid

addEventListener("keydown", reportErrors((event) => {
  const isTyping = event.target.closest("input, select, textarea");
  if (!isTyping && !event.ctrlKey && !event.metaKey && !event.altKey && !event.repeat) return keyHandler?.(event);
}));

export function renderGridImage(tile, region, alt = "") {
  return h("img.square", { src: buildTileUrl(tile, TILE_SIZE_PX, region != null), alt });
}

/**
 * `onAnswer` receives the picked indices and the response time in seconds. If it throws, the picks stay.
 * `onUndo` is optional. Answers, and the buttons in `linkedButtons`, are disabled until all
 * images have been visible for MIN_VIEW_MS.
 */
export function renderGrid({ question, reference, referenceName, note, onAnswer, onUndo, linkedButtons = [] }) {
  let picked = [];
  let isBusy = false;
  let isReady = false;
  let shownAt;
  const tiles = question.tiles.map((tile, index) => renderButton(
    [renderGridImage(tile, question.region), h("kbd", {}, `${index + 1}`), h("span.rank", {})], () => togglePick(index), "tile"));
  const nextButton = renderButton("Next", () => submitAnswer(picked), "primary");
  const undoButton = onUndo && renderButton("Undo", () => runIfReady(onUndo));
  const skipButton = renderButton("Can’t tell", () => submitAnswer([]));
  const regionName = question.region == null ? "one" : h("mark", {}, question.region);
  const heading = h("h1", { tabindex: -1 }, "Which ", regionName, ` looks most like ${referenceName}?`);
  const element = h("section.question", {},
    h("div.prompt", {}, reference, h("div", {}, heading,
      h("p.muted", {}, "Pick one or a few, most alike first."), note && h("p.muted", {}, note))),
    h("div.answers", {},
      h("div.tiles", { role: "group", "aria-label": "Photos to pick from" }, tiles),
      h("div.actions", {}, undoButton, skipButton, nextButton),
      h("p.shortcuts.muted", {}, "Keys: 1 to 9 pick, Enter goes on, 0 is “can’t tell”",
        onUndo && ", U undoes", ".")));

  function togglePick(index) {
    picked = picked.includes(index) ? picked.filter((other) => other !== index) : [...picked, index];
    updateControls();
  }

  function updateControls() {
    tiles.forEach((tile, index) => {
      const rank = picked.indexOf(index) + 1;
      tile.setAttribute("aria-pressed", rank > 0);
      tile.setAttribute("aria-label", `Photo ${index + 1}${rank ? `, pick ${rank}` : ""}`);
      setChildren(tile.lastChild, rank > 0 && `${rank}`);
    });
    for (const control of [undoButton, skipButton, ...linkedButtons].filter(Boolean)) control.disabled = !isReady;
    nextButton.disabled = !isReady || !picked.length;
  }

  async function runIfReady(action) {
    if (isBusy || !isReady) return;
    isBusy = true;
    try {
      await action();
    } finally {
      isBusy = false;
    }
  }

  function submitAnswer(indices) {
    return runIfReady(() => onAnswer(indices, Math.round(performance.now() - shownAt) / 1000));
  }

  keyHandler = (event) => {
    if (!element.isConnected) return;
    const index = Number(event.key) - 1;
    if (tiles[index]) {
      togglePick(index);
      (nextButton.disabled ? heading : nextButton).focus({ preventScroll: true });
    } else if (event.key in ARROW_OFFSETS && tiles.includes(event.target)) {
      event.preventDefault();
      tiles[tiles.indexOf(event.target) + ARROW_OFFSETS[event.key]]?.focus();
    } else if (event.key === "0") return submitAnswer([]);
    else if (event.key.toLowerCase() === "u" && onUndo) return runIfReady(onUndo);
    else if (event.key === "Enter" && picked.length && !event.target.closest("a, button:not(.tile), summary")) {
      event.preventDefault();
      return submitAnswer(picked);
    }
  };
  updateControls();
  // The response time is measured from when the images are visible.
  Promise.allSettled([...element.querySelectorAll("img")].map((image) => image.decode())).then(() => {
    shownAt = performance.now();
    setTimeout(() => {
      isReady = true;
      element.dataset.loaded = "";
      updateControls();
    }, MIN_VIEW_MS);
  });
  return element;
}

/** Replaces the content of `view`, and moves the focus to its heading. */
export function showAndFocus(view, ...children) {
  setChildren(view, ...children).querySelector("h1")?.focus({ preventScroll: true });
}
