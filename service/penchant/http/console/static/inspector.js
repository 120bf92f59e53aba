// One ranked item up close: why it has its score, the live signals behind that, and the items that go with it.

import { $, element, heated, name, offer, signed, span } from "./elements.js";

const SCORES_SHOWN = 6;
const EVENTS_NAMED = 3;
const NOTABLE = 0.005; // log-odds
// The parts of a score, and the first words of the signals' names. Any other part is a feature.
const PARTS = {
  sequence: "The history, read as a sequence",
  pair: "This user and this item",
  category: "Its category",
  audience: "Who else clicks it",
  text: "Its text",
  item: "This item, for everyone",
  popularity: "Its popularity in training",
  user: "This user's activity",
  profile: "This user's trained profile",
};
const WORDS = { rate: "click rate", lift: "odds against their usual", share: "share of events", targets: "target events" };
const ESTIMATE = /_(rate|share|lift)/;
const UNITS = [["year", 31_557_600], ["day", 86_400], ["hour", 3600], ["minute", 60], ["second", 1]];
const AGO = new Intl.RelativeTimeFormat("en");
const AMOUNT = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const SHARE = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 2 });

/** `passOver` records an impression with no click, and is offered only in the demo. */
export function drawInspector({ info, item, scores, scored, steps, similar, labels }, { choose, passOver, close }) {
  const hadFocus = document.activeElement.id === "pass-over";
  const earlier = scores.slice(-SCORES_SHOWN, -1).map((score) => `${score} → `);
  const heading = element(
    "div",
    { className: "controls" },
    element("h2", { id: "inspector-title" }, name(item)),
    span("trail", `${info.name} scores `, ...earlier, element("strong", {}, scores.at(-1))),
    passOver && element("button", { id: "pass-over", className: "records", onclick: passOver }, "Record an impression, with no click"),
    element("button", { onclick: close }, "Close"),
  );
  const why = element("div", { className: "why" }, eventsInWords(steps, labels), partBars(scored.contributions[0].parts));
  const behind = scored.signals ? signalGroups(scored.signals[0]) : element("p", { className: "quiet" }, "This model reads no live signals.");
  const offers = similar.map((other) => offer(labels.get(other), choose));
  const together = offers.length && element("div", { className: "controls" }, element("h3", {}, "Goes with"), ...offers);
  $("inspector").replaceChildren(...[heading, why, behind, together].filter(Boolean));
  $("inspector").hidden = false;
  if (hadFocus) $("pass-over").focus();
}

function eventsInWords(steps, labels) {
  const sentence = (sign, className, opening) => {
    const strongest = steps.filter(({ weight }) => sign * weight >= NOTABLE).toSorted((a, b) => sign * (b.weight - a.weight));
    const named = strongest.slice(0, EVENTS_NAMED).flatMap(({ id, weight }) => [", ", name(labels.get(id)), ` (${signed(weight)})`]);
    return named.length && element("p", { className }, opening, ...named.slice(1), ".");
  };
  const sentences = [sentence(1, "raised", "Raised most by "), sentence(-1, "lowered", "Held back most by ")].filter(Boolean);
  const method = "Each figure is how far the log-odds fall without that event or part. They overlap, so they do not add up.";
  return element(
    "div",
    {},
    element("h3", {}, "Why this score"),
    ...(sentences.length ? sentences : [element("p", {}, "No event of this user moves it.")]),
    element("p", { className: "quiet" }, method),
  );
}

function partBars(parts) {
  const notable = Object.entries(parts).filter(([, weight]) => Math.abs(weight) >= NOTABLE);
  const most = Math.max(...notable.map(([, weight]) => Math.abs(weight)));
  const bar = ([part, weight]) =>
    element("div", {}, element("dt", {}, PARTS[part] ?? `The feature ${part}`), element("dd", {}, heated(span("bar"), weight / most), signed(weight)));
  return element("dl", { className: "parts" }, ...notable.toSorted(([, a], [, b]) => b - a).map(bar));
}

function signalGroups(signals) {
  const groups = Map.groupBy(Object.entries(signals), ([signal]) => signal.split("_")[0]);
  const lists = [...groups].map(([group, own]) =>
    element("div", {}, element("h3", {}, PARTS[group] ?? group), element("dl", {}, ...own.map((signal) => signalRow(...signal)))),
  );
  const note = element("p", { className: "quiet" }, "An estimate starts from the usual figure, and moves as evidence arrives.");
  return element("div", {}, element("div", { className: "signals" }, ...lists), note);
}

function signalRow(signal, value) {
  const words = signal.split("_").slice(1).filter((word) => word !== "seconds");
  const label = words.map((word) => WORDS[word] ?? word.replace(/^\d.*/, "($&)")).join(" ");
  return element("div", { title: signal }, element("dt", {}, label, ESTIMATE.test(signal) && ", estimated"), element("dd", {}, formatted(signal, value)));
}

function formatted(signal, value) {
  if (/_(rate|share)/.test(signal)) return SHARE.format(value);
  if (signal.endsWith("_lift")) return `${value.toFixed(2)} ×`;
  if (!signal.endsWith("_seconds")) return AMOUNT.format(value);
  const [unit, seconds] = UNITS.find(([, length]) => value >= length) ?? UNITS.at(-1);
  return AGO.format(-Math.round(value / seconds), unit);
}
