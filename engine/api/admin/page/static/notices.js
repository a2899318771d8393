// Shows problems and the outcomes of actions in the header, which stays in view while the page scrolls.

import { NoContact } from "./api.js";
import { byId, fill } from "./dom.js";

// Each source of data has at most one problem, which lasts until that source works again.
const problems = new Map();
let outcomeIsLostContact = false;

/** Shows a source's error, or takes it away if `error` is null. */
export function reportProblem(source, error) {
  if (error) problems.set(source, error);
  else problems.delete(source);
  const errors = [...problems.values()];
  const hasLostContact = errors.some((each) => each instanceof NoContact);
  const lostContact = "The server does not answer, so this page is out of date. Trying again.";
  fill(byId("problem"), hasLostContact ? lostContact : errors[0]?.message);
  document.body.classList.toggle("stale", hasLostContact);
}

export function reportOutcome(text, error = null) {
  outcomeIsLostContact = error instanceof NoContact;
  byId("outcome").className = error ? "bad" : "good";
  byId("outcome").hidden = !text;
  fill(byId("outcome-text"), text);
}

/** Takes away an action's complaint that the server did not answer, since the page shows the truth again. */
export function reportContact() {
  if (outcomeIsLostContact) reportOutcome("");
}

byId("dismiss").addEventListener("click", () => reportOutcome(""));
