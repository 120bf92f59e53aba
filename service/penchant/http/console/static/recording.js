// The console's only writes: an event that the user meant, stored once, and in the demo an impression.

import { call } from "./api.js";
import { $ } from "./views.js";

const DOUBLE_CLICK_MS = 500;
const DOUBLE_CLICK_PIXELS = 40;

// The timestamps of events that may or may not have been stored. The store ignores an exact repeat.
const unconfirmed = new Map();

/** `now` is by the server's clock, because the browser's may be wrong. */
export async function record(user, item, now) {
  const key = JSON.stringify([user, item]);
  if (!unconfirmed.has(key)) unconfirmed.set(key, new Date(now).toISOString());
  await call("v1/events", { events: [{ user_id: user, item_id: item, timestamp: unconfirmed.get(key) }] });
  unconfirmed.delete(key);
}

export function recordImpression(user, item) {
  return call("v1/impressions", { impressions: [{ user_id: user, items: [item] }] });
}

export function confirmed(user, title) {
  const dialog = $("confirm");
  $("confirm-user").textContent = user;
  $("confirm-item").textContent = title;
  dialog.returnValue = ""; // Escape would leave the last answer in place
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "record")));
}

/** After a click on a `.records` button, something else lies under the pointer: the dialog, or another item. */
export function ignoreDoubleClicks() {
  let last = null;
  // Some browsers do not count taps in `detail`.
  const repeats = (click) =>
    click.detail > 1 ||
    (click.timeStamp - last.timeStamp < DOUBLE_CLICK_MS &&
      Math.hypot(click.clientX - last.clientX, click.clientY - last.clientY) < DOUBLE_CLICK_PIXELS);

  const filter = (click) => {
    const byPointer = click.detail > 0;
    const ignored = byPointer && last && repeats(click);
    last = ignored || (byPointer && click.target.closest(".records")) ? click : null;
    if (!ignored) return;
    click.preventDefault();
    click.stopPropagation();
  };
  addEventListener("click", filter, { capture: true });
}
