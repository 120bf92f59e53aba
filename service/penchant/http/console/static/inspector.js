// One ranked item up close: its score so far, the live signals behind it, and the items that go with it.

import { $, element, name, offer, span } from "./elements.js";

const SCORES_SHOWN = 6;
// By the first word of a signal's name: a heading, and what it means that there are none.
const GROUPS = {
  pair: ["This user and this item", "Never shown, never clicked."],
  category: ["This user and its category", "Nothing yet."],
  user: ["This user", "Nothing yet."],
  item: ["This item, for everyone", "Too little recent traffic to count."],
};
const WORDS = { rate: "click rate", lift: "odds against their usual", share: "share of events", targets: "target events" };
const UNITS = [["year", 31_557_600], ["day", 86_400], ["hour", 3600], ["minute", 60], ["second", 1]];
const AGO = new Intl.RelativeTimeFormat("en");
const AMOUNT = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const SHARE = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 2 });

/** `passOver` records an impression with no click, and is offered only in the demo. */
export function drawInspector({ model, item, scores, signals, similar }, { choose, passOver, close }) {
  const hadFocus = document.activeElement.id === "pass-over";
  const earlier = scores.slice(-SCORES_SHOWN, -1).map((score) => `${score} → `);
  const heading = element(
    "div",
    { className: "controls" },
    element("h2", { id: "inspector-title" }, name(item)),
    span("trail", `${model} scores `, ...earlier, element("strong", {}, scores.at(-1))),
    passOver && element("button", { id: "pass-over", className: "records", onclick: passOver }, "Record an impression, with no click"),
    element("button", { onclick: close }, "Close"),
  );
  const behind = signals
    ? element("div", { className: "signals" }, ...Object.keys(GROUPS).map((group) => signalGroup(group, signals)))
    : element("p", { className: "quiet" }, "This model reads no live signals.");
  const offers = similar.map((other) => offer(other, choose));
  const together = offers.length && element("div", { className: "controls" }, element("h3", {}, "Goes with"), ...offers);
  $("inspector").replaceChildren(...[heading, behind, together].filter(Boolean));
  $("inspector").hidden = false;
  if (hadFocus) $("pass-over").focus();
}

function signalGroup(group, signals) {
  const [title, none] = GROUPS[group];
  const rows = Object.entries(signals)
    .filter(([signal]) => signal.startsWith(`${group}_`))
    .map(([signal, value]) => signalRow(signal, value));
  const body = rows.length ? element("dl", {}, ...rows) : element("p", { className: "quiet" }, none);
  return element("div", {}, element("h3", {}, title), body);
}

function signalRow(signal, value) {
  const words = signal.split("_").slice(1).filter((word) => word !== "seconds");
  const label = words.map((word) => WORDS[word] ?? word.replace(/^\d.*/, "($&)")).join(" ");
  return element("div", { title: signal }, element("dt", {}, label), element("dd", {}, formatted(signal, value)));
}

function formatted(signal, value) {
  if (/_(rate|share)/.test(signal)) return SHARE.format(value);
  if (signal.endsWith("_lift")) return `${value.toFixed(2)} ×`;
  if (!signal.endsWith("_seconds")) return AMOUNT.format(value);
  const [unit, seconds] = UNITS.find(([, length]) => value >= length) ?? UNITS.at(-1);
  return AGO.format(-Math.round(value / seconds), unit);
}
