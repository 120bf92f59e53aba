// What the console shows, and when. `api.js` asks the server, `views.js` and `inspector.js` draw,
// and `recording.js` writes.

import { call, hasKey, useKey } from "./api.js";
import { drawInspector } from "./inspector.js";
import { confirmed, ignoreDoubleClicks, record, recordImpression } from "./recording.js";
import { $, drawHistory, drawRankings, element, offer, titleOf } from "./views.js";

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
  filter: null,
  inspected: null, // a model, an item, and the scores that it has had for the user on the page
  clockOffset: 0, // the server's clock less the browser's, in milliseconds
  turn: 0,
  writing: false,
};

// Failures

/** Run what the user asked for. If it fails, say so, and offer to run it again. */
async function attempt(action, context = "") {
  $("problem").hidden = true;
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
const urlOf = (user) => `#${new URLSearchParams({ user })}`;
const userInUrl = () => new URLSearchParams(location.hash.slice(1)).get("user");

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
  if (!user) return;
  if (user !== userInUrl()) history.pushState(null, "", urlOf(user));
  followUrl();
}

function followUrl() {
  state.wanted = $("user").value = userInUrl() || (state.users[0] ?? "someone-new");
  history.replaceState(null, "", urlOf(state.wanted));
  $("confirm").close();
  if (state.wanted !== state.shown) closeInspector();
  refresh();
}

// Ranking

/** `recorded` is the title of the item that has just been added, if any. */
function refresh(recorded) {
  const context = recorded ? `Recorded ${recorded}, but could not rank again.` : `Could not show ${state.wanted}.`;
  return attempt(async () => {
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
  const ids = new Set([...stored.events.map((event) => event.item_id), ...rankings.flatMap((r) => r.items ?? [])]);
  const { items } = await call("console/labels", { item_ids: [...ids] });
  const labels = new Map(items.map((item) => [item.item_id, item]));
  return { user, events: stored.events, more: stored.more, rankings, labels };
}

async function rank(model, user) {
  const { candidates, filter } = state;
  const request = { user_id: user, model: model.name, k: SHOWN, candidates, filter, explain: true };
  try {
    return { ...(await call("v1/rank", request)), info: model };
  } catch (error) {
    return { info: model, error: error.message, tooLarge: error.status === 413 && !request.candidates };
  }
}

function draw(view, recorded) {
  const ranker = view.rankings.find((ranking) => !ranking.error)?.info.name;
  state.shown = view.user;
  drawHistory(view);
  drawRankings(view, { choose, inspect, ranker, retry: () => refresh(), shortlist: () => attempt(() => shortlist(ranker)) });
  const ranked = ranker && view.rankings.every((ranking) => !ranking.error || ranking.tooLarge);
  const advice = state.demo ? "Click any item, and both models rank again." : "Nothing is written unless you confirm it.";
  $("status").textContent = recorded ? `Recorded ${recorded}, ${ranked ? "and ranked again" : "but ranking failed"}.` : advice;
}

function restrict(candidates) {
  state.candidates = candidates.length ? candidates : null;
  return refresh();
}

/** `a|b` is any of these values, and `10..50` a range, of which either end may be left out. */
function typedFilter() {
  const [name, text] = [$("attribute").value.trim(), $("values").value.trim()];
  if (!name || !text) return null;
  const [, min, max] = text.match(/^(-?\d+(?:\.\d+)?)?\s*\.\.\s*(-?\d+(?:\.\d+)?)?$/) ?? [];
  return { [name]: min || max ? { min: min && Number(min), max: max && Number(max) } : text.split("|") };
}

/** Let a cheap model pick the candidates for a costly one. */
async function shortlist(model) {
  $("narrow").open = true;
  if (!model) return $("candidates").focus();
  const typed = $("candidates").value;
  const { items } = await call("v1/rank", { user_id: state.shown, model, k: SHORTLIST, filter: state.filter });
  if ($("candidates").value !== typed || !$("narrow").open) return;
  $("candidates").value = items.join("\n");
  await restrict(items);
}

// Inspecting one item

function inspect(model, item) {
  state.inspected = { model, item, scores: [] };
  return attempt(async () => {
    await refreshInspector();
    $("inspector").focus();
  }, `Could not inspect ${titleOf(item)}.`);
}

async function refreshInspector() {
  const { inspected, shown: user } = state;
  if (!inspected) return;
  const [model, ids] = [inspected.model, [inspected.item.item_id]];
  const [scored, similar] = await Promise.all([
    call("v1/score", { user_id: user, model, candidates: ids, explain: true }),
    call("v1/similar", { item_ids: ids, model, k: SIMILAR }),
  ]);
  const { items } = await call("console/labels", { item_ids: similar.items });
  if (inspected !== state.inspected) return;
  const score = scored.scores[0].toPrecision(3);
  if (score !== inspected.scores.at(-1)) inspected.scores.push(score);
  const passOver = state.demo && (() => attempt(() => showInVain(user, inspected.item)));
  drawInspector({ ...inspected, signals: scored.signals?.[0], similar: items }, { choose, passOver, close: closeInspector });
}

function closeInspector() {
  state.inspected = null;
  $("inspector").hidden = true;
}

// Recording

async function showInVain(user, item) {
  await recordImpression(user, item.item_id);
  if (user === state.wanted) await refresh(`an impression of ${titleOf(item)}`);
}

async function choose(item) {
  const [user, title] = [state.shown, titleOf(item)];
  if (user === null || state.writing) return;
  if (typedUser() !== user) {
    return complain(`Nothing was recorded: this is the history of ${user}, and the User field differs. Press Show.`);
  }
  if (!state.demo && !(await confirmed(user, title))) return;
  await attempt(async () => {
    state.writing = true;
    $("status").textContent = `Recording ${title}…`;
    try {
      await record(user, item.item_id, Date.now() + state.clockOffset);
      if (user === state.wanted) await refresh(title);
    } finally {
      state.writing = false;
    }
  }, `${title} may not have been recorded for ${user}. Trying again will not store it twice.`);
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
onSubmit("filter", () => {
  state.filter = typedFilter();
  refresh();
});
onSubmit("restrict", () => restrict($("candidates").value.split("\n").map((id) => id.trim()).filter(Boolean)));
$("next").onclick = () => visit(state.users[(state.users.indexOf(state.wanted) + 1) % state.users.length]);
$("narrow").ontoggle = () => !$("narrow").open && state.candidates && restrict([]);
$("dismiss").onclick = () => ($("problem").hidden = true);
onpopstate = () => $("console").hidden || followUrl();
ignoreDoubleClicks();

attempt(start);
