// Action buttons (`data-action`) ignore taps for a moment after they appear, move or change.
// Otherwise a double tap, or a tap during an update, would act on something the user has not seen.

const LOCK_DURATION_MS = 800;
const unlockTimers = new WeakMap();

export function lockButton(button) {
  button.setAttribute("aria-disabled", "true");
  clearTimeout(unlockTimers.get(button));
  unlockTimers.set(button, setTimeout(() => button.removeAttribute("aria-disabled"), LOCK_DURATION_MS));
}

function getButtonStates() {
  const entries = [...document.querySelectorAll("[data-action]")].map((button) => {
    const { x, y } = button.getBoundingClientRect();
    return [button, [Math.round(x), Math.round(y), button.dataset.lastAlert].join()];
  });
  return new Map(entries);
}

// Runs `updatePage`, and locks each action button that it added, moved or changed.
export function lockChangedButtons(updatePage) {
  const previousStates = getButtonStates();
  updatePage();
  for (const [button, state] of getButtonStates()) {
    if (state !== previousStates.get(button)) lockButton(button);
  }
}

// Calls `handler(button)` for each tap on an unlocked button whose `data-action` is `action`.
export function addActionHandler(action, handler) {
  addEventListener("click", ({ target }) => {
    const button = target.closest?.(`[data-action="${action}"]`);
    if (!button || button.hasAttribute("aria-disabled")) return;
    lockButton(button);
    handler(button);
  });
}
