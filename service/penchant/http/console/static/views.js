// From replies to elements. Every string goes in as a text node, so ids and titles stay text.

const KINDS = { rtcn: "R-TCN", widedeep: "Wide & Deep", deepfm: "DeepFM" };
const GOLDEN_ANGLE = 137.5;
const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const hues = new Map();

export const $ = (id) => document.getElementById(id);
export const titleOf = (item) => item.title || item.item_id;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const span = (className, ...children) => element("span", { className }, ...children);

/** A colour for each category, which lets the eye follow a drifting interest. */
function dot(category) {
  const made = span(category ? "dot" : "dot blank");
  if (!hues.has(category)) hues.set(category, (hues.size * GOLDEN_ANGLE) % 360);
  made.style.setProperty("--hue", hues.get(category));
  return made;
}

export function name(item) {
  return element("bdi", { className: "name", title: item.item_id }, titleOf(item));
}

export const detail = (text) => element("bdi", { className: "detail", title: text }, text);

export function offer(item, choose) {
  return element("button", { className: "offer records", onclick: () => choose(item) }, dot(item.category), name(item));
}

export function drawHistory({ user, events, more, labels }) {
  const rows = events.map((event) => historyRow(event, labels.get(event.item_id)));
  const empty = element("li", { className: "quiet empty" }, "No events yet, so the models see a new user.");
  $("whose").textContent = $("add-to").textContent = user;
  $("events").replaceChildren(...(rows.length ? rows.toReversed() : [empty]));
  $("events").scrollTop = 0;
  $("count").textContent = more ? `the newest ${rows.length}` : rows.length ? `${rows.length}, newest first` : "";
}

function historyRow(event, item) {
  const time = new Date(event.timestamp);
  const about = [event.behavior, item.category].filter(Boolean).join(" · ");
  const date = Number.isNaN(time.getTime()) ? "" : DATE.format(time);
  return element("li", { title: date }, dot(item.category), name(item), detail(about), span("weight"));
}

/** `actions` holds what the buttons do. The history must be drawn first, because attention is shown on its rows. */
export function drawRankings(view, actions) {
  const focused = document.activeElement.dataset.place;
  const page = { ...view, ...actions, rows: [...$("events").children].toReversed() };
  $("rankings").replaceChildren(...view.rankings.map((ranking) => rankingCard(ranking, page)));
  $("attending").hidden = !$("rankings").querySelector(".strip");
  hideAttention();
  if (focused) $("rankings").querySelector(`[data-place="${CSS.escape(focused)}"]`)?.focus();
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
  const read = rowsRead(ranking, page);
  const rows = ranking.items.map((_, place) => rankedItem(ranking, place, read, page));
  const empty = element("li", { className: "quiet empty" }, "No item is left to rank.");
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

/** The history's row for each step that the model read, or none where that row is not on the page. */
function rowsRead({ info, history }, { events, rows }) {
  const counts = ({ behavior }) => !behavior || !info.behaviors || info.behaviors.includes(behavior);
  const kept = [...events.keys()].filter((at) => counts(events[at]));
  const unread = new Set(kept);
  return history.map((item, step) => {
    // A model has an order of its own for the events of one time.
    const time = events[kept[kept.length - history.length + step]]?.timestamp;
    const at = kept.find((at) => unread.has(at) && events[at].timestamp === time && events[at].item_id === item);
    unread.delete(at);
    return rows[at];
  });
}

function rankedItem(ranking, place, read, { labels, choose, inspect }) {
  const item = labels.get(ranking.items[place]);
  const weights = ranking.attention?.[place] ?? [];
  const about = ranking.unknown_items.includes(item.item_id) ? "unknown to this model" : item.category;
  const button = element(
    "button",
    { className: "item records", onclick: () => choose(item) },
    span("place", String(place + 1)),
    span("what", dot(item.category), name(item), detail(about)),
    span("score", ranking.scores[place].toPrecision(3)),
  );
  button.dataset.place = `${ranking.info.name}/${place}`;
  const more = { className: "inspect", ariaLabel: `Inspect ${titleOf(item)}`, title: "Signals and similar items" };
  const row = element("li", {}, button, element("button", { ...more, onclick: () => inspect(ranking.info.name, item) }, "i"));
  if (!weights.length) return row;

  // DIN's weights are not normalised, and may be negative.
  const most = weights.reduce((high, weight) => Math.max(high, Math.abs(weight)), Number.MIN_VALUE);
  const heats = weights.map((weight) => Math.abs(weight) / most);
  const strongest = heats.indexOf(1);
  const attended = ranking.history[strongest];
  const ariaLabel = `Most attention on ${labels.get(attended)?.title || attended}`;
  // A button of its own, so that a tap on it records nothing. The keyboard gets the same from the item's focus.
  const strip = element("button", { className: "strip", tabIndex: -1, ariaLabel }, ...heats.map((heat) => heated(span("cell"), heat)));
  row.append(strip);

  const show = () => {
    hideAttention();
    row.classList.add("attended");
    $("attending").replaceChildren("Attention for ", name(item));
    read.forEach((event, step) => event && (heated(event, heats[step]).lastChild.textContent = weights[step].toFixed(2)));
  };
  strip.onclick = () => {
    show();
    if (read[strongest]) $("events").scrollTop = read[strongest].offsetTop - $("events").clientHeight / 2;
  };
  row.onpointerenter = (event) => event.pointerType === "mouse" && show();
  row.onpointerleave = (event) => event.pointerType === "mouse" && hideAttention();
  button.onfocus = () => button.matches(":focus-visible") && show();
  button.onblur = () => row.matches(":hover") || hideAttention();
  return row;
}

function hideAttention() {
  document.querySelector(".attended")?.classList.remove("attended");
  for (const weight of $("events").querySelectorAll(".weight")) heated(weight.parentElement, 0).lastChild.textContent = "";
  $("attending").textContent = "Point at or tap a strip for attention.";
}

function heated(target, heat) {
  target.style.setProperty("--heat", heat);
  return target;
}

function footer({ info, stages, attention, history_length: steps, degraded, shortlist }) {
  const total = stages.reduce((sum, stage) => sum + stage.ms, 0);
  const times = [...stages, { name: "total ms", ms: total }].map((stage) =>
    element("div", {}, element("dt", {}, stage.name), element("dd", {}, stage.ms.toFixed(2))),
  );
  const notes = [
    degraded ? "The store is down or was emptied, so history is missing." : `Read ${steps} event${steps === 1 ? "" : "s"}.`,
    shortlist && `Scored a shortlist of ${shortlist.toLocaleString("en")} items in full.`,
    attention && steps && "Strips are attention, oldest to newest: what moved the state, not causal contribution.",
    !attention && steps && "This model has no attention to show.",
    info.scores === "click_rate" ? "Scores are click rates." : "Scores rank items, and are not click rates.",
  ];
  return element(
    "footer",
    {},
    element("dl", { className: "stages", ariaLabel: "Milliseconds in each stage" }, ...times),
    element("p", { className: "quiet" }, notes.filter(Boolean).join(" ")),
  );
}
