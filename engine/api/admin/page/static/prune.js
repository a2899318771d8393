// Prunes in two steps: it previews what could go, and then removes the items of that preview that are ticked.

import { act } from "./actions.js";
import { ask } from "./api.js";
import { byId, fill, html } from "./dom.js";
import { count, idLabel, moment, shortId, size } from "./format.js";
import { Table } from "./table.js";

const NO_PLAN = { items: [] };

let plan = NO_PLAN;
let ticked = new Set();

const table = new Table(byId("plan"), [
  { title: "Remove", kind: "lead", cell: (item) => html("label", {}, tickBox(item), idLabel(item.id)) },
  { title: "Owner", kind: "text", cell: (item) => item.owner },
  { title: "Model", kind: "text", cell: (item) => item.models.join(", ") },
  { title: "Last used", cell: (item) => moment(item.last_used_at) },
  { title: "What", kind: "text", cell: contents },
  { title: "Size", kind: "number", cell: (item) => size(item.size_bytes) },
]);

/** Suggests these names in the field that limits pruning to one user. */
export function offerUsers(names) {
  fill(byId("users"), ...names.map((name) => html("option", { value: name })));
}

function contents({ checkpoints, steps }) {
  const parts = [checkpoints && `checkpoints: ${count(checkpoints)}`, steps && `steps of history: ${count(steps)}`];
  return parts.filter(Boolean).join(", ") || "a silent session";
}

function tickBox({ id }) {
  const toggle = () => {
    if (!ticked.delete(id)) ticked.add(id);
    showPlan();
  };
  const ariaLabel = `Remove ${shortId(id)}`;
  return html("input", { type: "checkbox", ariaLabel, defaultChecked: ticked.has(id), onchange: toggle });
}

function setPlan(next) {
  plan = next;
  ticked = new Set(plan.items.map((item) => item.id));
  showPlan();
}

function showPlan() {
  const bytes = plan.items.filter((item) => ticked.has(item.id)).reduce((sum, item) => sum + item.size_bytes, 0);
  table.show(plan.items);
  byId("plan-controls").hidden = !plan.items.length;
  byId("plan-all").checked = ticked.size === plan.items.length;
  byId("remove").disabled = !ticked.size;
  fill(byId("remove"), `Remove ${ticked.size} of ${plan.items.length} for good (${size(bytes)})`);
}

function readCriteria() {
  return {
    user: byId("prune-user").value || null,
    older_than_days: byId("older-than").valueAsNumber,
    checkpoints: byId("prune-checkpoints").value,
  };
}

async function preview() {
  const criteria = readCriteria();
  const reply = await ask("prune", { query: criteria });
  if (JSON.stringify(criteria) !== JSON.stringify(readCriteria())) return "";
  setPlan({ ...reply, criteria });
  return reply.items.length ? "" : "There is nothing to prune.";
}

async function remove() {
  const removed = await ask("prune", { body: { ...plan.criteria, preview: plan.preview, ids: [...ticked] } });
  byId("preview").focus();
  setPlan(NO_PLAN);
  return `Removed ${size(removed.size_bytes)}.`;
}

byId("prune").addEventListener("submit", act(preview));
byId("prune").addEventListener("input", () => setPlan(NO_PLAN));
byId("remove").addEventListener("click", act(remove));
byId("plan-all").addEventListener("change", ({ target }) => {
  ticked = new Set(target.checked ? plan.items.map((item) => item.id) : []);
  showPlan();
});
