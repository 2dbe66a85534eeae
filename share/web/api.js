// The server. Addresses are relative, so that the page works under a proxy's prefix.

import { notify } from "./dom.js";

const UNREACHABLE = "The server does not answer. Runs go on without it; start `gesso serve` again to watch them.";

export const address = (route, query = {}) => `api/${route}?${new URLSearchParams(query)}`;

async function call(route, query, options) {
  const response = await fetch(address(route, query), options).catch(() => {
    throw new Error(UNREACHABLE);
  });
  const answer = await response.json().catch(() => ({ error: UNREACHABLE }));
  if (!response.ok) throw Object.assign(new Error(answer.error), { answer, status: response.status });
  return answer;
}

export const get = (route, query) => call(route, query);

/** `body` is a file, or becomes JSON. */
export const post = (route, body = {}, query = {}) =>
  call(route, query, {
    method: "POST",
    headers: { "Content-Type": body instanceof Blob ? "application/octet-stream" : "application/json" },
    body: body instanceof Blob ? body : JSON.stringify(body),
  });

/** Calls `work` about once a second, for as long as `element` is on the page. */
export async function poll(element, work) {
  let failed = false;
  do {
    try {
      await work();
      if (failed) notify();
      failed = false;
    } catch (error) {
      if (element.isConnected) notify(error.message);
      failed = true;
    }
    await new Promise((wake) => setTimeout(wake, document.hidden ? 10000 : 1000));
  } while (element.isConnected);
}
