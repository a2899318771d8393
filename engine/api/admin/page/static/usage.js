// The Usage view: open sessions, each user's work by the day, and what each of them stores.

import { stopButton } from "./actions.js";
import { read } from "./api.js";
import { byId, fill, html } from "./dom.js";
import { count, deviceTime, idLabel, moment, size } from "./format.js";
import { poll } from "./polling.js";
import { offerUsers } from "./prune.js";
import { Table } from "./table.js";

const POLL_MS = 5000;
const DAYS = 7;
const NO_WORK = { trained_tokens: 0, prefilled_tokens: 0, cached_tokens: 0, sampled_tokens: 0, device_s: 0 };

const WORK_COLUMNS = [
  { title: "Trained", kind: "number", cell: (work) => count(work.trained_tokens) },
  { title: "Sampled", kind: "number", cell: (work) => count(work.sampled_tokens) },
  { title: "Device", kind: "number", cell: (work) => deviceTime(work.device_s) },
];

const sessions = new Table(byId("sessions"), [
  { title: "Session", kind: "text lead", cell: (session) => [sessionName(session), stopButton(session, "session")] },
  { title: "Owner", kind: "text", cell: (session) => session.owner },
  { title: "Model", kind: "text", cell: (session) => session.models.join(", ") },
  { title: "State", cell: (session) => session.state },
  { title: "Last used", cell: (session) => moment(session.last_used_at) },
  ...WORK_COLUMNS,
  { title: "Disk", kind: "number", cell: (session) => size(session.disk_bytes) },
]);

const days = new Table(
  byId("days"),
  [
    { title: "Day (UTC)", cell: (work) => work.day },
    { title: "User", kind: "text", cell: (work) => work.owner },
    { title: "Model", kind: "text", cell: (work) => work.model },
    { title: "Prompt", kind: "number", cell: (work) => count(work.prefilled_tokens + work.cached_tokens) },
    ...WORK_COLUMNS,
    { title: "Most on disk", kind: "number", cell: (work) => (work.isUsersFirst ? size(work.disk_bytes) : null) },
  ],
  (work) => JSON.stringify([work.day, work.owner, work.model]),
);

const stored = new Table(
  byId("stored"),
  [
    { title: "User", kind: "text", cell: (user) => user.owner },
    { title: "On disk now", kind: "number", cell: (user) => size(user.disk_bytes) },
    { title: "Quota", kind: "number", cell: (user) => size(user.limit_bytes) },
  ],
  (user) => user.owner,
);

function sessionName({ id, name }) {
  const displayName = name ? html("span", { className: "clamped", title: name }, name) : null;
  return html("span", { className: "name" }, displayName, idLabel(id));
}

function workByModel(day) {
  const works = day.models.length ? day.models : [NO_WORK];
  return works.map((work, index) => ({ ...day, ...work, isUsersFirst: index === 0 }));
}

function show([{ sessions: listed, total }, usage]) {
  fill(byId("sessions-note"), total > listed.length ? `the ${listed.length} last used of ${total}` : total || "none");
  sessions.show(listed);
  days.show(usage.days.toReversed().flatMap(workByModel));
  stored.show(usage.stored);
  offerUsers(usage.stored.map((user) => user.owner));
}

const load = () => Promise.all([read("runs"), read("usage", { days: DAYS })]);

poll({ element: byId("usage-view"), intervalMs: POLL_MS, load, show });
