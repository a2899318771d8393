// Keeps the parts of the page that are in view up to date.

import { reportProblem } from "./notices.js";

const RETRY_MS = 1000;
const polls = [];

/**
 * Calls `load` at intervals while `element` is in view, and gives its result to `show`.
 *
 * Returns a function that does so at once. A result that a later call has overtaken is dropped.
 */
export function poll({ element, intervalMs, load, show }) {
  let timer;
  let calls = 0;

  async function refresh() {
    const call = ++calls;
    let problem = null;
    clearTimeout(timer);
    try {
      if (!document.hidden && !element.closest("[hidden]")) {
        const result = await load();
        if (call === calls) show(result);
      }
    } catch (error) {
      // An unknown key is not this poll's problem: the status poll asks for another.
      problem = error.status === 401 ? null : error;
    }
    if (call !== calls) return;
    reportProblem(refresh, problem);
    timer = setTimeout(refresh, problem ? RETRY_MS : intervalMs);
  }

  polls.push(refresh);
  return refresh;
}

export const refreshAll = () => Promise.all(polls.map((refresh) => refresh()));

document.addEventListener("visibilitychange", refreshAll);
