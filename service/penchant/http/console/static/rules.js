// How the page is arranged: from the form's fields to the URL, and from there to /v1/rank.

import { $ } from "./elements.js";

const FIELDS = ["attribute", "values", "weights", "cap", "diversity"].map($);

/** The fields that differ from their defaults. */
export function typedRules() {
  const changed = FIELDS.filter((field) => field.value.trim() !== field.defaultValue);
  return Object.fromEntries(changed.map((field) => [field.id, field.value.trim()]));
}

export function fillRules(typed) {
  for (const field of FIELDS) field.value = typed[field.id] ?? field.defaultValue;
}

export function rulesOf({ attribute = $("attribute").defaultValue, values, weights, cap, diversity }) {
  return {
    filter: attribute && values ? { [attribute]: condition(values) } : undefined,
    weights: weights ? pairs(weights) : undefined,
    cap: cap ? pairs(cap) : undefined,
    diversity: diversity ? Number(diversity) : undefined,
  };
}

export function filterInWords({ attribute = $("attribute").defaultValue, values }) {
  return attribute && values ? `${attribute} = ${values}` : "";
}

/** `click=1, buy=price`. A name that stands alone gets 1, and the server explains any other mistake. */
function pairs(text) {
  const parts = text.split(",").filter((part) => part.trim());
  const entries = parts.map((part) => part.split(/[=:]/).map((side) => side.trim()));
  return Object.fromEntries(entries.map(([name, value = 1]) => [name, value === "" || isNaN(value) ? value : Number(value)]));
}

/** `a|b` is any of these values, and `10..50` a range, of which either end may be left out. */
function condition(text) {
  const [, min, max] = text.match(/^(-?\d+(?:\.\d+)?)?\s*\.\.\s*(-?\d+(?:\.\d+)?)?$/) ?? [];
  return min || max ? { min: min && Number(min), max: max && Number(max) } : text.split("|");
}
