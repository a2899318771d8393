// The operator's part of the page: sessions and runs, usage, and pruning. It builds on status.js.

const OPERATE_POLL_MS = 5000;
const USAGE_DAYS = 7;

const count = (value) => value.toLocaleString("en");
const moment = (time) => new Date(time * 1000).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
const deviceTime = (seconds) => (seconds < 3600 ? `${seconds.toFixed(1)} s` : `${(seconds / 3600).toFixed(2)} h`);

function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 4);
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["bytes", "kB", "MB", "GB", "TB"][power]}`;
}

// Without a keys file any key will do, but acting needs one: that keeps other sites' pages from posting here.
async function ask(route, body) {
  const headers = { "X-API-Key": sessionStorage.getItem("key") || "tml-local", "Content-Type": "application/json" };
  const reply = await fetch(`api/v1/${route}`, { headers, method: body ? "POST" : "GET", body: JSON.stringify(body) });
  const answer = await reply.json();
  if (!reply.ok) throw new Error(answer.detail);
  return answer;
}

async function act(note, action) {
  try {
    byId(note).textContent = await action();
  } catch (error) {
    byId(note).textContent = error.message;
  }
  await refreshOperations();
}

function stopButton(item, kind, owner) {
  if (item.state === "stopped" || item.state === "finished") return "";
  const button = html("button", "Stop");
  button.id = `stop-${item.id}`;
  button.ariaLabel = `Stop ${kind} ${item.id}`;
  button.addEventListener("click", () => {
    if (!confirm(`Stop ${kind} ${item.id} of ${owner}? It cannot be resumed, but its checkpoints stay.`)) return;
    act("stop-note", async () => `Stopped ${kind} ${(await ask("stop", { id: item.id })).id}.`);
  });
  return button;
}

function runRow(item, kind, owner, name, model) {
  const amounts = [count(item.trained_tokens), count(item.sampled_tokens), deviceTime(item.device_s), size(item.disk_bytes)];
  const labels = [tenantName(item.id), owner, name, model, item.state, moment(item.last_used_at)];
  return Object.assign(row(...labels, ...amounts, stopButton(item, kind, owner)), { className: kind });
}

function showRuns({ sessions, total }) {
  byId("runs-note").textContent = total > sessions.length ? `the ${sessions.length} last used of ${total}` : total || "none";
  const focused = document.activeElement.id;
  const rows = sessions.flatMap((session) => [
    runRow(session, "session", session.owner, session.name, session.models.join(", ")),
    ...session.runs.map((run) => runRow(run, "run", session.owner, run.rank ? `rank ${run.rank}` : "full", run.model)),
  ]);
  byId("runs").replaceChildren(...rows);
  if (focused.startsWith("stop-")) byId(focused)?.focus({ preventScroll: true });
}

function showUsage({ days, stored }) {
  const amounts = (work) => [
    work.model,
    ...[work.trained_tokens, work.prefilled_tokens + work.cached_tokens, work.sampled_tokens].map(count),
    deviceTime(work.device_s),
  ];
  const rows = days.reverse().flatMap(({ day, owner, disk_bytes: disk, models }) => {
    const works = models.length ? models.map(amounts) : [Array(5).fill("–")];
    return works.map((work, i) => row(day, owner, i ? "" : size(disk), ...work));
  });
  byId("usage").replaceChildren(...rows);
  byId("stored").replaceChildren(...stored.map((user) => row(user.owner, size(user.disk_bytes), size(user.limit_bytes))));
}

let shownPlan = null; // only this is ever removed

function showPlan(criteria, items) {
  shownPlan = { ...criteria, ids: items.map((item) => item.id) };
  const rows = items.map((item) => {
    const what = item.checkpoints ? `checkpoints: ${item.checkpoints}` : "a silent session";
    return row(tenantName(item.id), item.owner, item.models.join(", "), moment(item.last_used_at), what, size(item.size_bytes));
  });
  byId("plan").replaceChildren(...rows);
  byId("plan-shown").hidden = !items.length;
}

async function refreshOperations() {
  if (document.querySelector("main").hidden) return;
  try {
    const [runs, usage] = await Promise.all([ask("runs"), ask(`usage?days=${USAGE_DAYS}`)]);
    showRuns(runs);
    showUsage(usage);
  } catch (error) {
    byId("runs-note").textContent = `out of date (${error.message})`;
  }
}

byId("prune").addEventListener("submit", (event) => {
  event.preventDefault();
  const criteria = { older_than_days: byId("older-than").valueAsNumber, checkpoints: byId("checkpoints").value };
  act("prune-note", async () => {
    const plan = await ask(`prune?${new URLSearchParams(criteria)}`);
    showPlan({ ...criteria, preview: plan.preview }, plan.items);
    return plan.items.length ? `This would remove ${size(plan.size_bytes)}.` : "There is nothing to prune.";
  });
});

byId("prune").addEventListener("input", () => {
  showPlan({}, []);
  byId("prune-note").textContent = "";
});

byId("remove").addEventListener("click", () =>
  act("prune-note", async () => {
    const removed = await ask("prune", shownPlan);
    showPlan({}, []);
    return `Removed ${size(removed.size_bytes)}.`;
  }),
);

new MutationObserver(refreshOperations).observe(document.querySelector("main"), { attributeFilter: ["hidden"] });
setInterval(refreshOperations, OPERATE_POLL_MS);
