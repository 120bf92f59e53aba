// What the console asks the server, and when. `views.js` draws the answers.

import { element, historyRow, offer, rankingCard } from "./views.js";

const SHOWN = 10;
const SHORTLIST = 200;

const $ = (id) => document.getElementById(id);
const state = { key: "", demo: false, users: [], user: null, candidates: null, turn: 0, writing: false };

class Failure extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, body) {
  const headers = { "Content-Type": "application/json" };
  if (state.key) headers.Authorization = `Bearer ${state.key}`;
  let response, reply;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body) });
    reply = await response.json();
  } catch {
    throw new Failure("The server did not answer. Check that it is running, and try again.");
  }
  if (!response.ok) throw new Failure(reply.error, response.status);
  const timing = (response.headers.get("Server-Timing") ?? "").matchAll(/(\w+);dur=([-\d.]+)/g);
  return { ...reply, stages: [...timing].map(([, name, ms]) => ({ name, ms: Math.max(0, Number(ms)) })) };
}

/** Run what the user asked for, and say so if it fails. */
async function attempt(action) {
  $("problem").hidden = true;
  try {
    await action();
  } catch (error) {
    const locked = error.status === 401 || (error.status === 403 && state.key !== "");
    if (locked) {
      $("console").hidden = true;
      $("unlock").hidden = false;
      $("key").focus();
    }
    $("problem").textContent = error.message;
    $("problem").hidden = locked && !state.key;
  }
}

async function start() {
  const { demo, users, items } = await call("console/start");
  Object.assign(state, { demo, users });
  $("mode").textContent = demo ? "Demo shop" : "Live store";
  $("mode").hidden = $("console").hidden = false;
  $("unlock").hidden = true;
  $("next").hidden = users.length < 2;
  $("users").replaceChildren(...users.map((user) => element("option", { value: user })));
  $("offers").replaceChildren(...items.map((item) => offer(item, choose)));
  await show(users[0] ?? "someone-new");
}

/** `after` is what has just happened, for the status line. */
async function show(user, after) {
  const turn = ++state.turn;
  $("console").ariaBusy = "true";
  try {
    const [{ models }, history] = await Promise.all([call("v1/models"), call("console/history", { user_id: user })]);
    const rankings = [];
    // One at a time, or a model's stage times would include its wait for the others.
    for (const model of models) rankings.push(await rank(model, user));
    const ids = new Set([...history.events.map((event) => event.item_id), ...rankings.flatMap((r) => r.items ?? [])]);
    const { items } = await call("console/labels", { item_ids: [...ids] });
    if (turn !== state.turn) return; // a later request has overtaken this one
    state.user = $("user").value = user;
    draw(history, rankings, new Map(items.map((item) => [item.item_id, item])));
    $("status").textContent =
      after ?? (state.demo ? "Click any item, and both models rank again." : "Nothing is written unless you confirm it.");
  } finally {
    if (turn === state.turn) $("console").ariaBusy = "false";
  }
}

async function rank(model, user) {
  const question = { user_id: user, model: model.name, k: SHOWN, candidates: state.candidates, explain: true };
  try {
    return { ...(await call("v1/rank", question)), info: model };
  } catch (error) {
    return { info: model, error: error.message, tooLarge: error.status === 413 && !state.candidates };
  }
}

function draw({ events, more }, rankings, labels) {
  const rows = events.map((event) => historyRow(event, labels.get(event.item_id)));
  const empty = element("li", { className: "quiet empty" }, "No events yet, so the models see a new user.");
  $("events").replaceChildren(...(rows.length ? rows.toReversed() : [empty]));
  $("events").scrollTop = 0;
  $("count").textContent = more ? `the newest ${rows.length}` : rows.length ? `${rows.length}, newest first` : "";

  const focused = document.activeElement.dataset.place;
  const ranker = rankings.find((ranking) => !ranking.error)?.info.name;
  const page = { labels, events, rows, choose, ranker, shortlist: () => attempt(() => shortlist(ranker)) };
  $("rankings").replaceChildren(...rankings.map((ranking) => rankingCard(ranking, page)));
  if (focused) $("rankings").querySelector(`[data-place="${CSS.escape(focused)}"]`)?.focus();
}

/** Let a cheap model pick the candidates for a costly one. */
async function shortlist(model) {
  if (model) {
    state.candidates = (await call("v1/rank", { user_id: state.user, model, k: SHORTLIST })).items;
    $("candidates").value = state.candidates.join("\n");
    await show(state.user);
  }
  $("narrow").open = true;
  if (!model) $("candidates").focus();
}

async function choose(item) {
  const [user, name] = [state.user, item.title || item.item_id];
  if (user === null || state.writing || !(state.demo || (await confirmed(user, name)))) return;
  state.writing = true;
  await attempt(async () => {
    await call("v1/events", { events: [{ user_id: user, item_id: item.item_id }] });
    if (user === state.user) await show(user, `Recorded ${name}, and ranked again.`);
  });
  state.writing = false;
}

function confirmed(user, name) {
  const dialog = $("confirm");
  $("confirm-user").textContent = user;
  $("confirm-item").textContent = name;
  dialog.returnValue = ""; // Escape would leave the last answer in place
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "record")));
}

function onSubmit(form, action) {
  $(form).onsubmit = (event) => {
    event.preventDefault();
    attempt(action);
  };
}

onSubmit("unlock", () => {
  // A header carries bytes, one to a character.
  state.key = String.fromCharCode(...new TextEncoder().encode($("key").value.trim()));
  $("key").value = "";
  return start();
});
onSubmit("pick", () => show($("user").value));
onSubmit("restrict", () => {
  const ids = $("candidates").value.split("\n").filter((line) => line.trim());
  state.candidates = ids.length ? ids : null;
  return show(state.user);
});
$("next").onclick = () => attempt(() => show(state.users[(state.users.indexOf(state.user) + 1) % state.users.length]));

attempt(start);
