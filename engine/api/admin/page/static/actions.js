// Carries out what a button asks of the server, once, and reports how it went.

import { ask } from "./api.js";
import { html } from "./dom.js";
import { shortId } from "./format.js";
import { reportOutcome } from "./notices.js";
import { refreshAll } from "./polling.js";

/** Returns a handler for a click or a submit. It runs `action`, and shows the sentence that the action returns. */
export function act(action) {
  return async (event) => {
    event.preventDefault();
    const control = event.submitter ?? event.currentTarget;
    const isSecondClick = event.detail > 1;
    if (control.ariaDisabled || isSecondClick) return;
    // A control that was really disabled would lose the focus.
    control.ariaDisabled = "true";
    try {
      reportOutcome(await action());
    } catch (error) {
      reportOutcome(error.message, error);
    }
    control.ariaDisabled = null;
    await refreshAll();
  };
}

export const hasEnded = ({ state }) => state === "stopped" || state === "finished";

/** Returns the button that stops a session or a run, or null if it has ended. */
export function stopButton(item, kind) {
  if (hasEnded(item)) return null;
  const name = `${kind} ${shortId(item.id)}`;
  const stop = act(async () => {
    if (!confirm(`Stop ${name} of ${item.owner}? It cannot be resumed, but its checkpoints stay.`)) return "";
    await ask("stop", { body: { id: item.id } });
    return `Stopped ${name}.`;
  });
  return html("button", { className: "stop", ariaLabel: `Stop ${name}`, onclick: stop }, "Stop");
}
