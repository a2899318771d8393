// The Server view: the models, one model's runtime and tenants, and the controls that load and unload it.

import { act } from "./actions.js";
import { ask, read } from "./api.js";
import { showDiagram } from "./diagram.js";
import { byId, fill, fillFacts, html } from "./dom.js";
import { clock, count, idLabel } from "./format.js";
import { refreshAll } from "./polling.js";
import { Table } from "./table.js";
import { showThroughput } from "./throughput.js";

const TRANSITIONS_SHOWN = 15;

// Until a model is chosen, the server answers for its first.
let chosenModel = null;
let shownModel = null;
let hasReplicas = false;

const models = new Table(
  byId("models"),
  [
    { title: "Model", kind: "text", cell: modelButton },
    { title: "State", cell: ({ state, starting }) => (starting ? `${state}, starting` : state) },
    { title: "Epoch", kind: "number", cell: (model) => model.epoch },
    { title: "Tenants", kind: "number", cell: (model) => model.tenants },
    { title: "Waiting", kind: "text", cell: (model) => model.waiting },
  ],
  (model) => model.model,
);

const replicas = new Table(
  byId("replicas"),
  [
    { title: "Replica", kind: "number", cell: (replica) => String(replica.index) },
    { title: "Phase", cell: (replica) => (replica.stalled ? "not answering" : replica.phase.replace("_", " ")) },
    { title: "Runs", kind: "number", cell: (replica) => count(replica.runs) },
    { title: "Sequences sent", kind: "number", cell: (replica) => count(replica.routed_sequences) },
    { title: "Restarts", kind: "number", cell: (replica) => count(replica.restarts) },
    { title: "Workers", kind: "text", cell: (replica) => replica.worker_pids.join(", ") || null },
  ],
  (replica) => replica.index,
);

const tenants = new Table(byId("tenants"), [
  { title: "Tenant", cell: (tenant) => idLabel(tenant.id) },
  { title: "Owner", kind: "text", cell: (tenant) => tenant.owner },
  { title: "Kind", cell: (tenant) => tenant.kind },
  { title: "Phase", cell: phaseOf },
  { title: "Requests", kind: "number", cell: (tenant) => count(tenant.pending) },
  { title: "Place in queue", kind: "number", cell: (tenant) => count(tenant.place) },
  { title: "Why it waits", kind: "text", cell: whyItWaits },
]);

const transitions = new Table(
  byId("transitions"),
  [
    { title: "Time", cell: (step) => clock(step.time) },
    { title: "Epoch", kind: "number", cell: (step) => step.epoch },
    { title: "Event", cell: (step) => step.event },
    { title: "State", cell: (step) => (step.source === step.dest ? step.dest : `→ ${step.dest}`) },
    { title: "Tenant", cell: (step) => step.tenant && idLabel(step.tenant) },
    { title: "Rule", kind: "text", cell: (step) => `${step.row}: ${step.why}` },
    { title: "Cause", kind: "text", cell: (step) => (step.cause === step.why ? null : step.cause) },
  ],
  (step) => JSON.stringify(step),
);

export async function loadStatus() {
  try {
    return await read("status", { model: chosenModel });
  } catch (error) {
    // The server was started again without that model.
    if (error.status === 400) chosenModel = null;
    throw error;
  }
}

export function showServer(status) {
  const { tenant_list: listed, tenants_listed_of: total, rules } = status;
  shownModel = status.model;
  byId("models-card").hidden = !status.models;
  models.show(status.models ?? []);
  hasReplicas = status.replicas.length > 1;
  byId("replicas-card").hidden = !hasReplicas;
  replicas.show(status.replicas);
  showDiagram(status);
  showThroughput(status);
  fillFacts(byId("facts"), [...speculationFacts(status.usage), ...runtimeFacts(status)]);
  fill(byId("tenants-note"), total > listed.length ? `the ${listed.length} busiest of ${total}` : total || "none");
  tenants.show(listed);
  const latest = status.transitions.slice(-TRANSITIONS_SHOWN).reverse();
  transitions.show(latest.map((step) => ({ ...step, why: rules[step.row] })));
}

/** Returns why a tenant's oldest request has not started, or null if none waits. */
export function whyItWaits({ waiting }) {
  const [, reason] = waiting ?? [];
  return reason ?? null;
}

function phaseOf({ away, phase, replica }) {
  if (away) return "away";
  return hasReplicas && replica !== null ? `${phase}, replica ${replica}` : phase;
}

/** Returns a line for each drafter that this worker has used. A pass that verifies a draft also draws one token. */
function speculationFacts(usage) {
  return Object.entries(usage?.drafts ?? {}).map(([drafter, drafts]) => {
    const accepted = usage.accepted_tokens[drafter] ?? 0;
    const acceptance = Math.round((100 * accepted) / usage.drafted_tokens[drafter]);
    const tokensPerPass = (1 + accepted / drafts).toFixed(2);
    return [`Speculation (${drafter})`, `${acceptance}% accepted, ${tokensPerPass} tokens a pass with a draft`];
  });
}

function runtimeFacts(status) {
  return [
    ["Epoch", `${status.epoch}${status.starting ? ", starting" : ""}${status.pinned ? ", prewarmed" : ""}`],
    ["Trainer", status.trainer],
    ["Placement group", status.placement_group],
    ["Proxy URL", status.proxy_url],
    ["Workers", status.worker_pids.join(", ") || null],
  ];
}

function modelButton({ model }) {
  const choose = () => {
    chosenModel = model;
    refreshAll();
  };
  return html("button", { className: "link", ariaPressed: String(model === shownModel), onclick: choose }, model);
}

async function prewarm() {
  const model = shownModel;
  await ask("runtime/prewarm", { query: { model }, body: {} });
  return `${model} is loaded, and stays so until it is unloaded.`;
}

async function unload() {
  const model = shownModel;
  if (!confirm(`Unload ${model}? Nothing is lost, and the next request loads it again.`)) return "";
  await ask("runtime/unload", { query: { model }, body: {} });
  return `${model} is unloaded.`;
}

byId("prewarm").addEventListener("click", act(prewarm));
byId("unload").addEventListener("click", act(unload));
