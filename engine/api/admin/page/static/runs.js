// The Runs view: the list of live and finished runs, in which the user ticks those to compare.

import { hasEnded, stopButton } from "./actions.js";
import { read } from "./api.js";
import { colour } from "./chart.js";
import { compare } from "./curves.js";
import { openDetails } from "./details.js";
import { badge, byId, fill, html } from "./dom.js";
import { count, figure, idLabel, moment, runName } from "./format.js";
import { poll } from "./polling.js";
import { whyItWaits } from "./server.js";
import { Table } from "./table.js";
import { Ticks } from "./ticks.js";

const POLL_MS = 3000;
const RUNS_PER_LOAD = 2000;
const MOST_RUNS_LOADED = 100_000;
const ROWS_PER_PAGE = 50;

// The server lists the newest first, and sorting is stable.
const ORDERS = {
  newest: () => 0,
  loss: (a, b) => (a.loss ?? Infinity) - (b.loss ?? Infinity) || 0,
  name: (a, b) => runName(a).localeCompare(runName(b), "en", { numeric: true }),
};

const ticks = new Ticks();
let listing = { runs: [], total: 0 };
let waitingReasons = new Map();
let runLimit = RUNS_PER_LOAD;
let rowLimit = ROWS_PER_PAGE;

const table = new Table(byId("run-list"), [
  { title: "Run", kind: "text lead", cell: (run) => [tickBox(run), nameButton(run), stopButton(run, "run")] },
  { title: "State", kind: "text", cell: stateLabel },
  { title: "Step", kind: "number", cell: (run) => count(run.step) },
  { title: "Loss", kind: "number", cell: (run) => figure(run.loss) },
  { title: "Learning rate", kind: "number", cell: (run) => figure(run.learning_rate) },
  { title: "Rank", kind: "number", cell: (run) => run.rank ?? "full" },
  { title: "Owner", kind: "text", cell: (run) => run.owner },
  { title: "Started", cell: (run) => moment(run.created_at) },
]);

/** Notes under each run's state why it waits. The reasons come with the status, which is polled more often. */
export function showWaiting(tenants) {
  waitingReasons = new Map(tenants.map((tenant) => [tenant.id, whyItWaits(tenant)]));
  if (listing.total) showList();
}

function tickBox(run) {
  const toggle = () => {
    ticks.toggle(run.id);
    showTicked();
  };
  const style = ticks.styleOf(run.id);
  const isTicked = style !== undefined;
  const box = html("input", { type: "checkbox", ariaLabel: `Compare ${runName(run)}`, defaultChecked: isTicked });
  box.addEventListener("change", toggle);
  if (isTicked) box.style.accentColor = colour(style);
  return box;
}

function nameButton(run) {
  const name = html("span", { className: "clamped" }, runName(run));
  const properties = { className: "name link", title: runName(run), onclick: () => openDetails(run) };
  return html("button", properties, name, run.name ? idLabel(run.id) : null);
}

function stateLabel(run) {
  const reason = waitingReasons.get(run.id);
  return [
    badge(run.state, run.state === "open" ? "good" : "plain"),
    run.diverged && badge("diverged", "bad"),
    reason ? html("small", { className: "waiting" }, `Waits: ${reason}`) : null,
  ];
}

function matchingRuns() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (run) => {
    const metadata = Object.entries(run.metadata ?? {}).map((pair) => pair.join("="));
    const marks = [hasEnded(run) ? "ended" : "live", run.diverged ? "diverged" : ""];
    const text = [run.name, run.id, run.owner, run.model, run.state, ...marks, ...metadata].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
  return (words.length ? listing.runs.filter(matches) : listing.runs).toSorted(ORDERS[byId("order").value]);
}

function showList() {
  const { runs, total } = listing;
  const matching = matchingRuns();
  const shown = matching.slice(0, rowLimit);
  table.show(shown);
  fill(byId("runs-note"), shown.length < total ? `${count(shown.length)} of ${count(total)}` : total || "none yet");
  byId("more-rows").hidden = shown.length === matching.length;
  byId("older-runs").hidden = runs.length === total;
}

function showTicked() {
  showList();
  const ticked = listing.runs.filter((run) => ticks.styleOf(run.id) !== undefined);
  compare(ticked.map((run) => ({ ...run, style: ticks.styleOf(run.id) })));
}

function show(loaded) {
  listing = loaded;
  ticks.follow(listing.runs);
  showTicked();
}

const load = () => read("runs/summaries", { limit: runLimit });
const refresh = poll({ element: byId("runs-view"), intervalMs: POLL_MS, load, show });

byId("filter").addEventListener("input", showList);
byId("order").addEventListener("change", showList);
byId("tick-first").addEventListener("click", () => {
  ticks.tickFirst(matchingRuns());
  showTicked();
});
byId("untick").addEventListener("click", () => {
  ticks.tickFirst([]);
  showTicked();
});
byId("more-rows").addEventListener("click", () => {
  rowLimit += ROWS_PER_PAGE;
  showList();
});
byId("older-runs").addEventListener("click", () => {
  runLimit = Math.min(2 * runLimit, MOST_RUNS_LOADED);
  refresh();
});
