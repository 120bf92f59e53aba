// What the console shows, and when. `api.js` asks the server, and `history.js`, `rankings.js` and
// `inspector.js` draw.

import { call, hasKey, useKey } from "./api.js";
import { $, element, offer, titleOf } from "./elements.js";
import { drawHistory, pinWeights, weighEvents } from "./history.js";
import { drawInspector } from "./inspector.js";
import { drawRankings, focusPlace } from "./rankings.js";
import { confirmed, ignoreRepeats } from "./recording.js";
import { fillRules, filterInWords, rulesOf, typedRules } from "./rules.js";

const SHOWN = 10;
const SIMILAR = 6;
const SHORTLIST = 200;
const KEY_REFUSALS = {
  401: "This key was not accepted. Check it, and try again.",
  403: "This key may only score. The console needs one that may read histories.",
};

const state = {
  demo: false,
  users: [], // a sample of the store
  wanted: null, // the user in the URL
  shown: null, // the user whose history is on the page
  candidates: null,
  inspected: null, // a model, an item, the button that opened it, and its scores so far
  clockOffset: 0, // the server's clock less the browser's, in milliseconds
  turn: 0,
};

// Failures

/** Run what the user asked for. If it fails, say so, and offer to run it again. */
function attempt(action, context = "") {
  $("problem").hidden = true;
  return reportFailure(action, context);
}

async function reportFailure(action, context) {
  try {
    await action();
  } catch (error) {
    if (error.status === 401 || (error.status === 403 && hasKey())) return askForKey(error.status);
    complain(`${context} ${error.message}`, () => attempt(action, context));
  }
}

function complain(message, retry) {
  $("problem-text").textContent = message;
  Object.assign($("retry"), { hidden: !retry, onclick: retry });
  $("problem").hidden = false;
  $("status").textContent = "";
}

function askForKey(status) {
  $("console").hidden = $("starting").hidden = true;
  $("unlock").hidden = false;
  Object.assign($("key-problem"), { hidden: !hasKey(), textContent: KEY_REFUSALS[status] });
  $("key").ariaInvalid = String(hasKey());
  $("key").focus();
}

// Choosing a user

// In the fragment, which keeps ids out of the server's and any proxy's logs.
const urlOf = (fields) => `#${new URLSearchParams(fields)}`;
const inUrl = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** Trimmed, unless the spaces are part of a known id. */
function typedUser() {
  const typed = $("user").value;
  return typed === state.shown || state.users.includes(typed) ? typed : typed.trim();
}

async function start() {
  const { demo, users, items } = await call("console/start").finally(() => ($("starting").hidden = true));
  Object.assign(state, { demo, users });
  $("mode").textContent = demo ? "Demo shop" : "Live store";
  $("mode").hidden = $("console").hidden = false;
  $("unlock").hidden = true;
  $("next").hidden = users.length < 2;
  $("users").replaceChildren(...users.map((user) => element("option", { value: user })));
  $("offers").replaceChildren(...items.map((item) => offer(item, choose)));
  $("categories").replaceChildren(...items.filter((item) => item.category).map((item) => element("option", { value: item.category })));
  followUrl();
}

function visit(user) {
  if (user) go({ ...inUrl(), user });
}

function go(fields) {
  if (urlOf(fields) !== location.hash) history.pushState(null, "", urlOf(fields));
  followUrl();
}

function followUrl() {
  state.wanted = $("user").value = inUrl().user || (state.users[0] ?? "someone-new");
  history.replaceState(null, "", urlOf({ ...inUrl(), user: state.wanted }));
  fillRules(inUrl());
  $("confirm").close();
  if (state.wanted !== state.shown) closeInspector();
  refresh();
}

// Ranking

/** `recorded` is the title of the item that has just been added, if any. */
function refresh(recorded) {
  const context = recorded ? `Recorded ${recorded}, but could not rank again.` : `Could not show ${state.wanted}.`;
  // Another write may have failed meanwhile, and its message must stay.
  return (recorded ? reportFailure : attempt)(async () => {
    const turn = ++state.turn;
    const overtaken = () => turn !== state.turn;
    $("console").ariaBusy = "true";
    $("status").textContent = `Loading ${state.wanted}…`;
    try {
      const view = await load(state.wanted);
      if (!overtaken()) draw(view, recorded);
      if (!overtaken()) await refreshInspector();
    } catch (error) {
      if (!overtaken()) throw error;
    } finally {
      if (!overtaken()) $("console").ariaBusy = "false";
    }
  }, context);
}

async function load(user) {
  const [{ models }, stored] = await Promise.all([call("v1/models"), call("console/history", { user_id: user })]);
  state.clockOffset = stored.now - Date.now();
  const rankings = [];
  // One at a time, or a model's stage times would include its wait for the others.
  for (const model of models) rankings.push(await rank(model, user));
  const labels = await labelsOf([...stored.events.map((event) => event.item_id), ...rankings.flatMap((r) => r.items ?? [])]);
  return { user, events: stored.events, more: stored.more, rankings, labels, filter: filterInWords(inUrl()) };
}

async function labelsOf(ids) {
  const { items } = await call("console/labels", { item_ids: [...new Set(ids)] });
  return new Map(items.map((item) => [item.item_id, item]));
}

const explain = (user, model, candidates) => call("v1/score", { user_id: user, model: model.name, candidates, explain: true });

async function rank(model, user) {
  const rules = rulesOf(inUrl());
  const request = { user_id: user, model: model.name, k: SHOWN, candidates: state.candidates };
  try {
    const ranked = await call("v1/rank", { ...request, ...rules });
    // Apart, because explaining takes many times as long, and the card shows the ranking's own times.
    const { history, contributions } = ranked.items.length ? await explain(user, model, ranked.items) : {};
    return { ...ranked, history, contributions, info: model, weighted: Boolean(rules.weights) };
  } catch (error) {
    return { info: model, error: error.message, tooLarge: error.status === 413 && !request.candidates };
  }
}

function draw(view, recorded) {
  const ranker = view.rankings.find((ranking) => !ranking.error)?.info.name;
  state.shown = view.user;
  drawHistory(view);
  const remedies = { retry: () => refresh(), shortlist: () => attempt(() => shortlist(ranker)) };
  drawRankings(view, { choose, inspect, closeInspector, ranker, ...remedies });
  const ranked = ranker && view.rankings.every((ranking) => !ranking.error || ranking.tooLarge);
  const advice = state.demo ? "Click any item, and both models rank again." : "Nothing is written unless you confirm it.";
  $("status").textContent = recorded ? `Recorded ${recorded}, ${ranked ? "and ranked again" : "but ranking failed"}.` : advice;
}

function restrict(candidates) {
  state.candidates = candidates.length ? candidates : null;
  return refresh();
}

/** Let a cheap model pick the candidates for a costly one. */
async function shortlist(model) {
  $("narrow").open = true;
  if (!model) return $("candidates").focus();
  const typed = $("candidates").value;
  const { items } = await call("v1/rank", { user_id: state.shown, model, k: SHORTLIST, filter: rulesOf(inUrl()).filter });
  if ($("candidates").value !== typed || !$("narrow").open) return;
  $("candidates").value = items.join("\n");
  await restrict(items);
}

// Inspecting one item

function inspect(info, item, opener) {
  state.inspected = { info, item, opener, scores: [] };
  return attempt(async () => {
    await refreshInspector();
    $("inspector").focus();
  }, `Could not inspect ${titleOf(item)}.`);
}

async function refreshInspector() {
  const { inspected, shown: user } = state;
  if (!inspected) return;
  const [model, ids] = [inspected.info.name, [inspected.item.item_id]];
  const [scored, similar] = await Promise.all([
    explain(user, inspected.info, ids),
    call("v1/similar", { item_ids: ids, model, k: SIMILAR }),
  ]);
  const labels = await labelsOf([...similar.items, ...scored.history]);
  if (inspected !== state.inspected) return;
  const score = scored.scores[0].toPrecision(3);
  if (score !== inspected.scores.at(-1)) inspected.scores.push(score);
  const weighed = weighEvents({ ...scored, info: inspected.info }, 0, inspected.item);
  pinWeights(weighed);
  const actions = { choose, passOver: state.demo && (() => passOver(inspected.item)), close: leaveInspector };
  drawInspector({ ...inspected, scored, steps: weighed.steps, similar: similar.items, labels }, actions);
}

function closeInspector() {
  state.inspected = null;
  $("inspector").hidden = true;
  pinWeights(null);
}

function leaveInspector() {
  const { opener } = state.inspected;
  closeInspector();
  focusPlace(opener);
}

// Recording

const choose = (item) => record(titleOf(item), "events", { item_id: item.item_id });
const passOver = (item) => record(`an impression of ${titleOf(item)}`, "impressions", { items: [item.item_id] });

/** The console's only write. Trying again sends the same row with the same time, which the store keeps once. */
async function record(what, kind, fields) {
  const user = state.shown;
  if (user === null) return complain("Nothing was recorded, because no user is shown yet.");
  if (typedUser() !== user) {
    return complain(`Nothing was recorded: this is the history of ${user}, and the User field differs. Press Show.`);
  }
  if (!state.demo && !(await confirmed(user, what))) return;
  const row = { user_id: user, timestamp: new Date(Date.now() + state.clockOffset).toISOString(), ...fields };
  await attempt(async () => {
    $("status").textContent = `Recording ${what}…`;
    await call(`v1/${kind}`, { [kind]: [row] });
    if (user === state.wanted) await refresh(what);
  }, `For ${user}, ${what} may not have been recorded. "Try again" will not store it twice.`);
}

// Controls

function onSubmit(form, action) {
  $(form).onsubmit = (event) => {
    event.preventDefault();
    action();
  };
}

onSubmit("unlock", () => {
  useKey($("key").value.trim());
  $("key").value = "";
  attempt(start);
});
onSubmit("pick", () => visit(typedUser()));
for (const form of ["filter", "arrange"]) onSubmit(form, () => go({ user: state.wanted, ...typedRules() }));
onSubmit("restrict", () => restrict($("candidates").value.split("\n").map((id) => id.trim()).filter(Boolean)));
$("next").onclick = () => visit(state.users[(state.users.indexOf(state.wanted) + 1) % state.users.length]);
$("narrow").ontoggle = () => !$("narrow").open && state.candidates && restrict([]);
$("dismiss").onclick = () => ($("problem").hidden = true);
onpopstate = () => $("console").hidden || followUrl();
addEventListener("keydown", ({ key }) => key === "Escape" && state.inspected && !$("confirm").open && leaveInspector());
ignoreRepeats();

attempt(start);
