// Calls the server's admin routes with the key that this tab was given.

// The status route waits up to five seconds for a busy worker, so this must be longer than that.
const POLL_TIMEOUT_MS = 7000;

/** The server answered with an error. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The server did not answer, or a proxy answered in its place. */
export class NoContact extends Error {}

export const storedKey = () => sessionStorage.getItem("key");

/** Starts the page afresh, because nothing that was shown to the last key, or is on its way, may reach the next. */
export function changeKey(key) {
  sessionStorage.clear();
  if (key) sessionStorage.setItem("key", key);
  location.reload();
}

/** Returns a route's reply, and gives up on a server that has hung. */
export const read = (route, query) => ask(route, { query, signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });

export const readHistory = (runId, query) => read(`runs/${encodeURIComponent(runId)}/history`, query);

/** Returns a route's reply however long it takes, as loading a model can take minutes. A body makes it a POST. */
export async function ask(route, { query = {}, body, signal } = {}) {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  // Without a keys file any key will do, but acting needs one, which keeps other sites' pages from posting here.
  const headers = { "X-API-Key": storedKey() ?? "tml-local", "Content-Type": "application/json" };
  const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
  let reply, answer;
  try {
    reply = await fetch(`api/v1/${route}?${parameters}`, request);
    answer = await reply.json();
  } catch (cause) {
    throw new NoContact("The server does not answer.", { cause });
  }
  if (!reply.ok) throw new Refusal(reply.status, answer.detail);
  return answer;
}
