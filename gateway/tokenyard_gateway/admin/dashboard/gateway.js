// The admin key, and calls to the gateway with it.

// Takes a key, or the address that `tokenyard up` prints. A header carries only these characters.
export function useKey(typed) {
  const key = typed.trim().replace(/^.*#key=/s, "");
  sessionStorage.setItem("key", key.replace(/[^!-~]/g, "?"));
}

// A fragment reaches no server and no log. It is dropped from the address at once.
export function takeKeyFromAddress() {
  if (!location.hash.startsWith("#key=")) return;
  useKey(new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("key"));
  history.replaceState(null, "", location.pathname);
}

export class Refusal extends Error {
  constructor(status, { code, message }) {
    super(message);
    Object.assign(this, { status, code });
  }
}

// Throws a Refusal if the gateway said no, and another error if it said nothing.
export async function call(path, options = {}) {
  const headers = { "x-api-key": sessionStorage.getItem("key") ?? "", "content-type": "application/json" };
  const reply = await fetch(path, { ...options, headers: { ...headers, ...options.headers } });
  if (reply.ok) return reply;
  const error = (await reply.json().catch(() => null))?.error;
  throw error?.message ? new Refusal(reply.status, error) : new Error(`The answer had status ${reply.status}.`);
}

const PATIENCE_MS = 8000;

export async function read(path, query = {}) {
  const given = `${new URLSearchParams(query)}`;
  return (await call(given ? `${path}?${given}` : path, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}
