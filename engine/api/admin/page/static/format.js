// Writes numbers, times and ids for people to read.

import { html } from "./dom.js";

export const count = (value) => value?.toLocaleString("en") ?? "–";
export const gibibytes = (bytes) => `${(bytes / 2 ** 30).toFixed(1)} GiB`;
export const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");

export function deviceTime(seconds) {
  return seconds < 3600 ? `${seconds.toFixed(1)} s` : `${(seconds / 3600).toFixed(2)} h`;
}

export function moment(time) {
  return new Date(time * 1000).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 4);
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["bytes", "kB", "MB", "GB", "TB"][power]}`;
}

/** Returns a number to so many significant digits, with an exponent if it is very small or very large. */
export function figure(value, digits = 4) {
  if (value == null) return "–";
  const rounded = Number(value.toPrecision(digits));
  const magnitude = Math.abs(rounded);
  return magnitude && (magnitude < 1e-3 || magnitude >= 1e6) ? rounded.toExponential() : String(rounded);
}

/** Returns an id with its UUID cut to the eight digits that `warmloop stop` also takes. */
export const shortId = (id) => id.replace(/^([0-9a-f]{8})-[0-9a-f-]{27}/, "$1…");

export const idLabel = (id) => html("span", { className: "id", title: id }, shortId(id));

export const runName = (run) => run.name || shortId(run.id);
