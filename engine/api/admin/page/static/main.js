// Starts the page. It asks for a key if the server wants one, switches between the views, and polls the status.

import { changeKey, storedKey } from "./api.js";
import { badge, byId, fill } from "./dom.js";
import { reportContact, reportProblem } from "./notices.js";
import { poll, refreshAll } from "./polling.js";
import { showWaiting } from "./runs.js";
import { loadStatus, showServer } from "./server.js";
import "./usage.js";

const POLL_MS = 1000;
const STATES = {
  COLD: ["not loaded", "plain"],
  WARM_IDLE: ["idle", "good"],
  SERVING_N_TENANTS: ["serving", "good"],
  DRAINING: ["unloading", "plain"],
};

function showView() {
  const links = [...byId("views").children];
  const chosen = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === chosen ? "page" : null;
    byId(`${link.hash.slice(1)}-view`).hidden = link !== chosen;
  }
  refreshAll();
}

/** Returns the status, or null if the server wants another key. */
async function load() {
  try {
    return await loadStatus();
  } catch (error) {
    if (error.status === 401) return null;
    throw error;
  }
}

function show(status) {
  const wasSignedIn = !byId("main").hidden;
  const isSignedIn = status !== null;
  for (const id of ["main", "views", "summary"]) byId(id).hidden = !isSignedIn;
  byId("sign-in").hidden = isSignedIn;
  byId("sign-out").hidden = !(isSignedIn && storedKey());
  const keyProblem = isSignedIn ? status.keys_problem : storedKey() && "This key is not known.";
  reportProblem("keys", keyProblem ? new Error(keyProblem) : null);
  reportContact();
  if (isSignedIn !== wasSignedIn) refreshAll();
  if (!isSignedIn) return;

  fill(byId("model"), status.model);
  fill(byId("state"), status.starting ? badge("loading", "plain") : badge(...STATES[status.state]));
  for (const element of document.querySelectorAll(".for-admins")) element.hidden = !status.admin;
  showServer(status);
  showWaiting(status.tenant_list);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  changeKey(byId("key").value.trim());
});
byId("sign-out").addEventListener("click", () => changeKey(null));
window.addEventListener("hashchange", showView);

poll({ element: document.body, intervalMs: POLL_MS, load, show });
showView();
