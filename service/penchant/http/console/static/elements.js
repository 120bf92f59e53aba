// The small elements that every part of the page is made of. Every string goes in as a text node, so
// ids and titles stay text.

const GOLDEN_ANGLE = 137.5;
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
export function dot(category) {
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

/** heat: from -1, for what most lowers a score, to 1. */
export function heated(target, heat) {
  target.style.setProperty("--heat", Math.abs(heat));
  target.classList.toggle("lowers", heat < 0);
  return target;
}

export const signed = new Intl.NumberFormat("en", { signDisplay: "exceptZero", minimumFractionDigits: 2, maximumFractionDigits: 2 }).format;
