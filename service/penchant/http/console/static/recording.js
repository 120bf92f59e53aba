// One deliberate act, one write: what stands between a stray click or key and the store.

import { $ } from "./elements.js";

const DOUBLE_CLICK_MS = 500;
const DOUBLE_CLICK_PIXELS = 40;

export function confirmed(user, title) {
  const dialog = $("confirm");
  $("confirm-user").textContent = user;
  $("confirm-item").textContent = title;
  dialog.returnValue = ""; // Escape would leave the last answer in place
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "record")));
}

/** A click may put something else under the pointer, so a second one must neither write nor follow a write. */
export function ignoreRepeats() {
  let last = null;
  // Some browsers do not count taps in `detail`.
  const repeats = (click) =>
    click.detail > 1 ||
    (click.timeStamp - last.timeStamp < DOUBLE_CLICK_MS &&
      Math.hypot(click.clientX - last.clientX, click.clientY - last.clientY) < DOUBLE_CLICK_PIXELS);
  const writes = (click) => click.defaultPrevented || click.target.closest(".records");

  const filter = (click) => {
    const byPointer = click.detail > 0;
    const ignored = byPointer && last && repeats(click) && (writes(last) || writes(click));
    last = byPointer ? click : null;
    if (!ignored) return;
    click.preventDefault();
    click.stopPropagation();
  };
  addEventListener("click", filter, { capture: true });
  addEventListener("keydown", (key) => key.repeat && key.key === "Enter" && key.target.matches("button") && key.preventDefault());
}
