// One ranked item up close: why it has its score, the live signals behind that, and the items that go with it.

import { $, element, heated, name, offer, signed, span } from "./elements.js";

const SCORES_SHOWN = 6;
const EVENTS_NAMED = 3;
const NOTABLE = 0.005; // log-odds
// The parts of a score, and the first words of the signals' names. Any other part is a feature.
const PARTS = {
  sequence: "The history as a sequence",
  pair: "This user's past with it",
  category: "Its category",
  audience: "Who else clicks it",
  text: "Its text",
  item: "Its recent traffic",
  goal: "How often goals follow",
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
  const parts = Object.entries(scored.contributions[0].parts).toSorted(([, a], [, b]) => b - a);
  const why = element("div", { className: "why" }, inWords(parts, steps, labels), partBars(parts));
  const behind = scored.signals ? signalGroups(scored.signals[0], info.outcomes) : element("p", { className: "quiet" }, "This model reads no live signals.");
  const offers = similar.map((other) => offer(labels.get(other), choose));
  const together = offers.length && element("div", { className: "controls" }, element("h3", {}, "Goes with"), ...offers);
  $("inspector").replaceChildren(...[heading, why, behind, together].filter(Boolean));
  $("inspector").hidden = false;
  if (hadFocus) $("pass-over").focus();
}

const partName = (part) => PARTS[part] ?? `The feature ${part}`;

function inWords([[part, most]], steps, labels) {
  const sentence = (sign, className, opening) => {
    const strongest = steps.filter(({ weight }) => sign * weight >= NOTABLE).toSorted((a, b) => sign * (b.weight - a.weight));
    const named = strongest
      .slice(0, EVENTS_NAMED)
      .flatMap(({ item_id, behavior, weight }) => [", ", name(labels.get(item_id)), ` (${behavior ? `${behavior}, ` : ""}${signed(weight)})`]);
    return named.length && element("p", { className }, opening, ...named.slice(1), ".");
  };
  const sentences = [sentence(1, "raised", "Of the events, it is raised most by "), sentence(-1, "lowered", "It is held back most by ")].filter(Boolean);
  const method = "Each figure is how far the log-odds fall without that event or part. They overlap, so they do not add up.";
  return element(
    "div",
    {},
    element("h3", {}, "Why this score"),
    most >= NOTABLE && element("p", {}, element("strong", {}, partName(part)), ` counts most (${signed(most)}).`),
    ...(sentences.length ? sentences : [element("p", {}, "No single event moves it.")]),
    element("p", { className: "quiet" }, method),
  );
}

function partBars(parts) {
  const notable = parts.filter(([, weight]) => Math.abs(weight) >= NOTABLE);
  const most = Math.max(...notable.map(([, weight]) => Math.abs(weight)));
  const bar = ([part, weight]) =>
    element("div", {}, element("dt", {}, partName(part)), element("dd", {}, heated(span("bar"), weight / most), signed(weight)));
  return element("dl", { className: "parts" }, ...notable.map(bar));
}

function signalGroups(signals, outcomes) {
  const groups = Map.groupBy(Object.entries(signals), ([signal]) => signal.split("_")[0]);
  const lists = [...groups].map(([group, own]) =>
    element("div", {}, element("h3", {}, PARTS[group] ?? group), element("dl", {}, ...own.map((signal) => signalRow(...signal, outcomes)))),
  );
  const note = element("p", { className: "quiet" }, "An estimate starts from the usual figure, and moves as evidence arrives.");
  return element("div", {}, element("div", { className: "signals" }, ...lists), note);
}

/** A goal's signals have its place among the model's outcomes in their names. */
function signalRow(signal, value, outcomes) {
  const words = signal.split("_").slice(1).filter((word) => word !== "seconds");
  const label = words.map((word) => WORDS[word] ?? (/^\d+$/.test(word) ? `${outcomes[word]}:` : word).replace(/^\d.*/, "($&)")).join(" ");
  return element("div", { title: signal }, element("dt", {}, label, ESTIMATE.test(signal) && ", estimated"), element("dd", {}, formatted(signal, value)));
}

function formatted(signal, value) {
  if (/_(rate|share)/.test(signal)) return SHARE.format(value);
  if (signal.endsWith("_lift")) return `${value.toFixed(2)} ×`;
  if (!signal.endsWith("_seconds")) return AMOUNT.format(value);
  const [unit, seconds] = UNITS.find(([, length]) => value >= length) ?? UNITS.at(-1);
  return AGO.format(-Math.round(value / seconds), unit);
}
