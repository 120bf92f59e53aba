// The user's events, and how far each of them moved one item's score.

import { $, detail, dot, element, heated, name, signed, span } from "./elements.js";

const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const FAINT = 0.05; // log-odds. Where no event weighs more, none is drawn at full heat

let drawn = []; // the events, oldest first, each with its row
let pinned = null; // the inspected item's weights, which pointing at another item does not replace

export function drawHistory({ user, events, more, labels }) {
  drawn = events.map((event) => ({ ...event, row: historyRow(event, labels.get(event.item_id)) }));
  const rows = drawn.map(({ row }) => row).toReversed();
  const empty = element("li", { className: "quiet empty" }, "No events yet, so the models see a new user.");
  $("whose").textContent = $("add-to").textContent = user;
  $("events").replaceChildren(...(rows.length ? rows : [empty]));
  $("events").scrollTop = 0;
  $("count").textContent = more ? `the newest ${rows.length}` : rows.length ? `${rows.length}, newest first` : "";
  pinWeights(null);
}

function historyRow(event, item) {
  const time = new Date(event.timestamp);
  const about = [event.behavior, item.category].filter(Boolean).join(" · ");
  const date = Number.isNaN(time.getTime()) ? "" : DATE.format(time);
  return element("li", { title: date }, dot(item.category), name(item), detail(about), span("weight"));
}

/** For one item of a reply, each event that the model read: its weight in log-odds, and its row if it is drawn. */
export function weighEvents(reply, place, item) {
  const weights = reply.contributions[place].history;
  const most = Math.max(FAINT, ...weights.map(Math.abs));
  const events = eventsRead(reply);
  const steps = weights.map((weight, step) => ({ ...events[step], item_id: reply.history[step], weight, heat: weight / most }));
  return { item, steps };
}

function eventsRead({ info, history }) {
  const kept = drawn.filter(({ behavior }) => !behavior || !info.behaviors || info.behaviors.includes(behavior));
  const unread = new Set(kept);
  return history.map((item, step) => {
    // A model has an order of its own for the events of one time.
    const time = kept[kept.length - history.length + step]?.timestamp;
    const event = kept.find((event) => unread.has(event) && event.timestamp === time && event.item_id === item);
    unread.delete(event);
    return event;
  });
}

export function pinWeights(weighed) {
  pinned = weighed;
  showWeights(null);
}

export function showWeights(pointedAt) {
  const { item, steps = [] } = pinned ?? pointedAt ?? {};
  for (const { row } of drawn) heated(row, 0).lastChild.textContent = "";
  for (const { row, heat, weight } of steps) if (row) heated(row, heat).lastChild.textContent = signed(weight);
  $("weighing").replaceChildren(...(steps.length ? ["Log-odds added to ", name(item)] : ["Point at or tap a strip to see why."]));
}

export function scrollToStrongest({ steps }) {
  const { row } = steps.reduce((most, step) => (step.weight > most.weight ? step : most));
  if (row) $("events").scrollTop = row.offsetTop - $("events").clientHeight / 2;
}
