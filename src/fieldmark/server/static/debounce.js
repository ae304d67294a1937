// Makes a double tap, a double click and a held Enter key activate one control once.

const DOUBLE_TAP_MS = 500; // the default double-click interval of Windows and macOS
const TOGGLES = "[aria-pressed], [role=radio]";

// The first tap can put a different control under the pointer, so an overlay absorbs the second.
addEventListener("click", ({ detail: clickCount, target, clientX, clientY }) => {
  const control = target.closest("a, button");
  if (!clickCount || !control || control.matches(TOGGLES)) return;
  const overlay = document.createElement("div");
  overlay.className = "tap-overlay";
  Object.assign(overlay.style, { left: `${clientX}px`, top: `${clientY}px` });
  overlay.addEventListener("mousedown", (event) => event.preventDefault()); // keeps the focus
  // Without a click listener, touch adjustment moves the tap to the nearest control.
  overlay.addEventListener("click", (event) => event.preventDefault());
  document.body.append(overlay);
  setTimeout(() => overlay.remove(), DOUBLE_TAP_MS);
}, { capture: true });

addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter" && !event.target.closest("textarea")) event.preventDefault();
}, { capture: true });

/** Wraps an event handler so that events are ignored while the promise that it returned is pending. */
export function ignoreWhilePending(handler) {
  let isPending = false;
  return async (event) => {
    if (isPending) return event?.preventDefault();
    isPending = true;
    try {
      return await handler(event);
    } finally {
      isPending = false;
    }
  };
}
