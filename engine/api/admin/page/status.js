// Polls the status route and redraws. Whatever the server says enters the page as text, never as markup.
"use strict";

const POLL_MS = 1000;
const RATE_POINTS = 60;
const RATE_SPAN = 5; // polls that a rate is averaged over, since tokens are counted when a request ends
const TRANSITIONS_SHOWN = 15;
const BOX = { width: 170, height: 40 };
const CENTRES = { COLD: [90, 25], WARM_IDLE: [410, 25], SERVING_N_TENANTS: [410, 175], DRAINING: [90, 175] };

const byId = (id) => document.getElementById(id);
const counts = [];
let chosenModel = null; // the server's first, until another is chosen

function html(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const row = (...cells) => html("tr", ...cells.map((cell) => html("td", cell ?? "")));
const gigabytes = (bytes) => `${(bytes / 2 ** 30).toFixed(1)} GiB`;

function tenantName(id) {
  const name = html("span", id?.replace(/^([0-9a-f]{8})-[0-9a-f-]{27}/, "$1…") ?? "");
  name.title = id ?? "";
  return name;
}

function curve(values, floor = Infinity) {
  const finite = values.filter(Number.isFinite);
  const low = Math.min(floor, ...finite);
  const span = Math.max(...finite) - low || 1;
  const points = finite.map((value, i) => `${(140 * i) / (finite.length - 1 || 1)},${22 - (20 * (value - low)) / span}`);
  return svg("svg", { class: "curve", viewBox: "0 0 140 24" }, svg("polyline", { points: points.join(" ") }));
}

function edge({ source, dest, rows }) {
  const [[x1, y1], [x2, y2]] = [CENTRES[source], CENTRES[dest]];
  const [dx, dy] = [x2 - x1, y2 - y1];
  const inset = Math.min((BOX.width / 2 + 3) / Math.abs(dx), (BOX.height / 2 + 3) / Math.abs(dy));
  const aside = dx ? 0 : 34 * Math.sign(dy); // keeps the two directions between a pair of states apart
  const at = (part) => ({ x: x1 + dx * part + aside, y: y1 + dy * part });
  const [from, to] = [at(inset), at(1 - inset)];
  const line = svg("line", { x1: from.x, y1: from.y, x2: to.x, y2: to.y });
  return svg("g", { class: "edge" }, line, svg("text", at(0.5), rows.join(" ")));
}

function showModels({ model: shown, models = [] }) {
  byId("models-shown").hidden = !models.length;
  const rows = models.map(({ model, state, starting, epoch, tenants, waiting }) => {
    const choose = html("button", model);
    choose.disabled = model === shown;
    choose.addEventListener("click", () => {
      chosenModel = model;
      refresh();
    });
    return row(choose, starting ? `${state}, starting` : state, epoch, tenants, waiting);
  });
  // Only when something has changed, or a button would be replaced in the middle of a click.
  const drawn = JSON.stringify([shown, rows.map((each) => each.textContent)]);
  if (byId("models").dataset.drawn !== drawn) byId("models").replaceChildren(...rows);
  byId("models").dataset.drawn = drawn;
}

function showDiagram(status) {
  const states = Object.entries(CENTRES).map(([state, [x, y]]) => {
    const box = svg("rect", { x: x - BOX.width / 2, y: y - BOX.height / 2, rx: 8, ...BOX });
    return svg("g", { class: state === status.state ? "lit" : "" }, box, svg("text", { x, y }, state));
  });
  const diagram = byId("diagram");
  diagram.replaceChildren(diagram.querySelector("defs"), ...status.edges.map(edge), ...states);
  diagram.setAttribute("aria-label", `The runtime is ${status.state}`);
}

function showThroughput(status) {
  if (counts.length && counts[0].model !== status.model) counts.length = 0;
  counts.push({ model: status.model, time: status.time, ...status.tokens });
  if (counts.length > RATE_POINTS) counts.shift();
  for (const kind of ["trained", "sampled"]) {
    const rates = counts.slice(1).map((now, i) => {
      const then = counts[Math.max(0, i + 1 - RATE_SPAN)];
      return Math.max(0, now[kind] - then[kind]) / (now.time - then.time);
    });
    byId(kind).textContent = rates.length ? Math.round(rates.at(-1)).toLocaleString("en") : "–";
    byId(`${kind}-curve`).replaceChildren(curve(rates, 0));
  }
}

function showRuntime(status) {
  const { usage } = status;
  byId("memory").textContent = usage ? gigabytes(usage.memory_bytes) : "–";
  byId("memory-limit").textContent = usage ? `of ${gigabytes(usage.memory_limit_bytes)} on ${usage.device}` : "memory";
  byId("memory-meter").value = usage ? usage.memory_bytes / usage.memory_limit_bytes : 0;
  const facts = {
    Epoch: `${status.epoch}${status.starting ? ", starting" : ""}${status.pinned ? ", prewarmed" : ""}`,
    Trainer: status.trainer,
    "Placement group": status.placement_group,
    "Proxy URL": status.proxy_url,
    Workers: status.worker_pids.join(", "),
  };
  const pairs = Object.entries(facts).flatMap(([name, value]) => [html("dt", name), html("dd", value || "–")]);
  byId("facts").replaceChildren(...pairs);
}

function showTenants({ tenant_list: tenants, tenants_listed_of: total }) {
  const note = total > tenants.length ? `the ${tenants.length} busiest of ${total}` : total || "none yet";
  byId("tenants-note").textContent = note;
  const rows = tenants.map((tenant) =>
    row(
      tenantName(tenant.id),
      tenant.owner,
      tenant.kind,
      tenant.away ? "away" : tenant.phase,
      tenant.pending,
      tenant.place ?? (tenant.pending && tenant.phase === "attached" ? "running" : "–"),
      tenant.step,
      tenant.losses.at(-1)?.toPrecision(4),
      curve(tenant.losses),
    ),
  );
  byId("tenants").replaceChildren(...rows);
}

function showTransitions({ transitions }) {
  const rows = transitions.slice(-TRANSITIONS_SHOWN).reverse().map((step) =>
    row(
      new Date(step.time * 1000).toLocaleTimeString("en-GB"),
      step.epoch,
      step.event,
      step.row,
      step.source === step.dest ? step.dest : `→ ${step.dest}`,
      tenantName(step.tenant),
      step.cause,
    ),
  );
  byId("transitions").replaceChildren(...rows);
}

async function refresh() {
  const key = sessionStorage.getItem("key");
  const main = document.querySelector("main");
  try {
    const query = chosenModel === null ? "" : `?${new URLSearchParams({ model: chosenModel })}`;
    const reply = await fetch(`api/v1/status${query}`, { headers: key ? { "X-API-Key": key } : {} });
    const refused = reply.status === 401;
    if (reply.status === 400) chosenModel = null; // the server was started again without it
    if (!refused && !reply.ok) throw new Error(reply.statusText);
    byId("sign-in").hidden = !refused;
    if (main.hidden !== refused) main.hidden = refused;
    main.classList.remove("stale");
    byId("problem").textContent = refused && key ? "This key is not known." : "";
    if (refused) return;
    const status = await reply.json();
    byId("model").textContent = status.model;
    byId("problem").textContent = status.keys_problem ?? "";
    byId("pruning").hidden = !status.admin;
    showModels(status);
    for (const show of [showDiagram, showThroughput, showRuntime, showTenants, showTransitions]) show(status);
  } catch (error) {
    main.classList.add("stale");
    byId("problem").textContent = `The server does not answer (${error.message}). Trying again.`;
  }
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  location.reload(); // nothing that was shown to the last key, or is still on its way, may reach the next
});

(async function poll() {
  await refresh();
  setTimeout(poll, POLL_MS);
})();
