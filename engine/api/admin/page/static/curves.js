// Overlays the curves of the ticked runs. The server thins a long history, and zooming in asks it for the detail.

import { readHistory } from "./api.js";
import { Chart } from "./chart.js";
import { byId, fill } from "./dom.js";
import { runName, shortId } from "./format.js";
import { poll } from "./polling.js";

// This is about one point for each pixel of a wide chart.
const POINTS = 1000;
const POLL_MS = 3000;

const chart = new Chart(byId("curves"), { xTitle: "Step", onZoom: zoom });
let runs = [];
let range = {};
// This maps a run's id to its `steps`, and to the `version` that says which steps they are.
let histories = new Map();

/** Shows these runs, each of which has the index of its `style`. */
export function compare(ticked) {
  const describe = (list) => JSON.stringify(list.map((run) => [run.id, run.style]));
  const hasChanged = describe(ticked) !== describe(runs);
  runs = ticked;
  if (hasChanged || !runs.length) refresh();
}

function zoom(dragged) {
  range = dragged ? { first: Math.max(1, Math.floor(dragged[0])), last: Math.max(1, Math.ceil(dragged[1])) } : {};
  byId("zoom-out").hidden = !dragged;
  refresh();
}

/** Returns a run's steps in the range, and asks the server only if they can have changed. */
async function loadHistory(run) {
  const version = JSON.stringify([range, Math.min(run.step, range.last ?? Infinity)]);
  if (histories.get(run.id)?.version === version) return histories.get(run.id);
  const { steps } = await readHistory(run.id, { ...range, points: POINTS });
  return { version, steps };
}

async function load() {
  return new Map(await Promise.all(runs.map(async (run) => [run.id, await loadHistory(run)])));
}

function show(loaded) {
  histories = loaded;
  draw();
}

function label(run) {
  const hasNamesake = runs.some((other) => other !== run && other.name === run.name);
  return run.name && hasNamesake ? `${shortId(run.id)} ${run.name}` : runName(run);
}

function draw() {
  const { value: field, selectedOptions } = byId("quantity");
  const curves = runs.map((run) => {
    const steps = histories.get(run.id)?.steps ?? [];
    const column = (name) => steps.map((step) => step[name]);
    return { label: label(run), style: run.style, x: column("step"), y: column(field) };
  });
  const hasValues = curves.some(({ y }) => y.some(Number.isFinite));
  const quantity = selectedOptions[0].text.toLowerCase();
  const hint = runs.length ? `The ticked runs have no ${quantity} here.` : "Tick runs below to compare their curves.";
  fill(byId("curves-hint"), hasValues ? null : hint);
  chart.show(hasValues ? curves : [], { logarithmic: byId("logarithmic").checked });
}

const refresh = poll({ element: byId("runs-view"), intervalMs: POLL_MS, load, show });

byId("quantity").addEventListener("change", draw);
byId("logarithmic").addEventListener("change", draw);
byId("zoom-out").addEventListener("click", () => {
  byId("quantity").focus();
  zoom(null);
});
