// Requests to the server.

const TIMEOUT_SECONDS = 15;

let key = "";

export const hasKey = () => key !== "";

export function useKey(text) {
  key = String.fromCharCode(...new TextEncoder().encode(text)); // a header carries bytes, one to a character
}

/** The reply, with its `stages` from Server-Timing. A refusal's error has its `status`. */
export async function call(path, body) {
  const request = {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: JSON.stringify(body),
  };
  const timeout = new AbortController();
  const timer = setTimeout(() => timeout.abort(), TIMEOUT_SECONDS * 1000);
  let response, reply;
  try {
    response = await fetch(path, { ...request, signal: timeout.signal });
    reply = await response.json();
  } catch {
    const how = timeout.signal.aborted ? `within ${TIMEOUT_SECONDS} seconds.` : "properly. Check that it is running.";
    throw new Error(`The server did not answer ${how}`);
  } finally {
    clearTimeout(timer);
  }
  if (!response.ok) {
    throw Object.assign(new Error(reply.error ?? `The server answered ${response.status}.`), { status: response.status });
  }
  const timing = (response.headers.get("Server-Timing") ?? "").matchAll(/(\w+);dur=([-\d.]+)/g);
  return { ...reply, stages: [...timing].map(([, name, ms]) => ({ name, ms: Math.max(0, Number(ms)) })) };
}
