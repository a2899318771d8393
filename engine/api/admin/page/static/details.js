// The dialog that shows one run's settings and metadata, and its checkpoints with paths to copy.

import { readHistory } from "./api.js";
import { byId, fill, fillFacts, html } from "./dom.js";
import { count, figure, moment, runName, size } from "./format.js";
import { poll } from "./polling.js";
import { Table } from "./table.js";

const POLL_MS = 5000;
const COPIED_MS = 1500;
const KINDS = { weights: "training", sampler_weights: "sampling", external_weights: "external" };

const dialog = byId("details");
let runId = null;

const checkpoints = new Table(
  byId("checkpoints"),
  [
    { title: "Path", kind: "text lead", cell: (checkpoint) => copyable(checkpoint.path) },
    { title: "For", cell: (checkpoint) => KINDS[checkpoint.kind] },
    { title: "Step", kind: "number", cell: (checkpoint) => count(checkpoint.step) },
    { title: "Size", kind: "number", cell: (checkpoint) => size(checkpoint.size_bytes) },
    { title: "Saved", cell: (checkpoint) => moment(checkpoint.created_at) },
  ],
  (checkpoint) => checkpoint.path,
);

/** Opens the dialog with what the list knows of a run, and then asks for its checkpoints. */
export function openDetails(run) {
  runId = run.id;
  show(run);
  dialog.hidden = false;
  dialog.showModal();
  refresh();
}

function show(run) {
  fill(byId("details-name"), runName(run));
  fillFacts(byId("details-facts"), [
    ["ID", run.id],
    ["Owner", run.owner],
    ["Model", `${run.model}, ${run.rank ? `rank ${run.rank}` : "full fine-tuning"}`],
    ["Last step", `${count(run.step)}, with loss ${figure(run.loss)} at learning rate ${figure(run.learning_rate)}`],
    ["Started from", run.started_from && html("div", { className: "copyable" }, ...copyable(run.started_from))],
    ...Object.entries(run.metadata ?? {}),
  ]);
  checkpoints.show(run.checkpoints ?? []);
  const isAnotherUsers = run.metadata === null;
  fill(byId("checkpoints-note"), isAnotherUsers ? "only the run's owner sees them" : run.checkpoints?.length);
}

function copyable(path) {
  const text = html("code", {}, path);
  const copy = ({ currentTarget: button }) => {
    // `navigator.clipboard` is missing on plain HTTP, which is how many servers are reached.
    getSelection().selectAllChildren(text);
    if (!document.execCommand("copy")) return;
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
  };
  return [text, html("button", { ariaLabel: `Copy ${path}`, onclick: copy }, "Copy")];
}

const refresh = poll({ element: dialog, intervalMs: POLL_MS, load: () => readHistory(runId, { points: 0 }), show });

dialog.addEventListener("close", () => {
  dialog.hidden = !dialog.open;
  refresh();
});
