// A card for each model, with the items that it ranks highest.

import { $, detail, dot, element, heated, name, span, titleOf } from "./elements.js";
import { scrollToStrongest, showWeights, weighEvents } from "./history.js";

const KINDS = { rtcn: "R-TCN", widedeep: "Wide & Deep", deepfm: "DeepFM" };

/** `actions` holds what the buttons do. The history must be drawn first, because weights are shown on its rows. */
export function drawRankings(view, actions) {
  const focused = document.activeElement.dataset.place;
  $("rankings").replaceChildren(...view.rankings.map((ranking) => rankingCard(ranking, { ...view, ...actions })));
  $("weighing").hidden = !$("rankings").querySelector(".strip");
  focusPlace(focused);
}

/** By its name, because the rankings may have been drawn anew since it last had the focus. */
export function focusPlace(place) {
  $("rankings").querySelector(`[data-place="${CSS.escape(place)}"]`)?.focus();
}

function rankingCard(ranking, page) {
  const { info } = ranking;
  const kind = KINDS[info.kind] ?? info.kind.toUpperCase();
  const about = `${kind} · v${ranking.version ?? info.version} · ${info.engine} on ${info.device}`;
  const heading = element("div", { className: "heading" }, element("h2", {}, info.name), detail(about));
  const card = element("section", { className: "card ranking", ariaLabel: info.name }, heading);
  if (ranking.error) {
    card.append(refusal(ranking, page));
    return card;
  }
  const rows = ranking.items.map((_, place) => rankedItem(ranking, place, page));
  const none = page.filter ? `No item is left that matches the filter ${page.filter}.` : "No item is left to rank.";
  const empty = element("li", { className: "quiet empty" }, none);
  card.append(element("ol", {}, ...(rows.length ? rows : [empty])), footer(ranking));
  return card;
}

function refusal({ info, error, tooLarge }, { ranker, shortlist, retry }) {
  const notice = (text, label, onclick) =>
    element("div", { className: "notice" }, element("p", {}, text), element("button", { onclick }, label));
  if (!tooLarge) return notice(error, "Rank again", retry);
  const size = info.items.toLocaleString("en");
  const text = `${info.name} cannot rank the whole catalogue of ${size} items within the work limit. It needs candidates.`;
  return notice(text, ranker ? `Take them from ${ranker}` : "Enter candidates", shortlist);
}

function rankedItem(ranking, place, { labels, choose, inspect, closeInspector }) {
  const item = labels.get(ranking.items[place]);
  const about = ranking.unknown_items.includes(item.item_id) ? "unknown to this model" : item.category;
  const button = element(
    "button",
    { className: "item records", onclick: () => choose(item) },
    span("place", String(place + 1)),
    span("what", dot(item.category), name(item), detail(about)),
    span("score", ...goalsOf(ranking, place), ranking.scores[place].toPrecision(3)),
  );
  const more = element("button", { className: "inspect", ariaLabel: `Inspect ${titleOf(item)}`, title: "Why this score" }, "i");
  button.dataset.place = `item ${place} ${ranking.info.name}`;
  more.dataset.place = `inspect ${place} ${ranking.info.name}`;
  more.onclick = () => inspect(ranking.info, item, more.dataset.place);
  const row = element("li", {}, button, more);
  const weighed = weighEvents(ranking, place, item);
  if (!weighed.steps.length) return row;

  // A button of its own, so that a tap on it records nothing. The keyboard gets the same from the item's focus.
  const cells = weighed.steps.map(({ heat }) => heated(span("cell"), heat));
  const strip = element("button", { className: "strip", tabIndex: -1, ariaLabel: `Events behind ${titleOf(item)}` }, ...cells);
  row.append(strip);
  strip.onclick = () => {
    closeInspector();
    showWeights(weighed);
    scrollToStrongest(weighed);
  };
  row.onpointerenter = (event) => event.pointerType === "mouse" && showWeights(weighed);
  row.onpointerleave = (event) => event.pointerType === "mouse" && showWeights(null);
  button.onfocus = () => button.matches(":focus-visible") && showWeights(weighed);
  button.onblur = () => row.matches(":hover") || showWeights(null);
  return row;
}

function goalsOf({ goals, values, weighted }, place) {
  const chances = Object.entries(goals ?? {}).map(([goal, all]) => span("goal", `${goal} ${all[place].toPrecision(2)}`));
  return [weighted && span("goal value", `worth ${values[place].toPrecision(3)}`), ...chances];
}

function footer({ info, goals, stages, history_length: steps, degraded, shortlist }) {
  const total = stages.reduce((sum, stage) => sum + stage.ms, 0);
  const times = [...stages, { name: "total ms", ms: total }].map((stage) =>
    element("div", {}, element("dt", {}, stage.name), element("dd", {}, stage.ms.toFixed(2))),
  );
  const notes = [
    degraded ? "The store is down or was emptied, so history is missing." : `Read ${steps} event${steps === 1 ? "" : "s"}.`,
    shortlist && `Scored a shortlist of ${shortlist.toLocaleString("en")} items in full.`,
    steps && "A strip is the history, oldest first: orange events raise the score, and blue ones lower it.",
    info.scores === "click_rate" ? "Scores are click rates." : "Scores rank items, and are not click rates.",
    goals && "Beside each is the chance that showing the item leads to a goal.",
  ];
  return element(
    "footer",
    {},
    element("dl", { className: "stages", ariaLabel: "Milliseconds in each stage" }, ...times),
    element("p", { className: "quiet" }, notes.filter(Boolean).join(" ")),
  );
}
