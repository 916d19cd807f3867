// Reading from the API, and the addresses of the viewer's own pages.

const TOKEN = "rollbook.token";

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// For this tab only, and never in a URL or a cookie.
export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);

export const runPath = (run, ...rest) => ["runs", run, ...rest].map(encodeURIComponent).join("/");
export const link = (path, query) => `#/${path}${search(query)}`;

export async function request(path, query, signal) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` } : {};
  const response = await fetch(`v1/${path}${search(query)}`, { headers, signal });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new ApiError(response.status, detail ?? `The server answered ${response.status}.`);
}

export async function get(path, query, signal) {
  return (await request(path, query, signal)).json();
}

export async function getAll(path, query, signal) {
  const items = [];
  let after = null;
  do {
    const page = await get(path, { limit: 1000, order: "oldest", ...query, after }, signal);
    items.push(...page.items);
    after = page.next;
  } while (after);
  return items;
}

/** Bring a list of steps up to date, starting over if the run went back to a checkpoint. */
export async function getSteps(run, known, query, signal) {
  const last = known.at(-1);
  const fresh = await getAll(runPath(run, "steps"), { ...query, min_step: last?.step }, signal);
  if (last && fresh[0]?.policy_version !== last.policy_version) {
    return getSteps(run, [], query, signal);
  }
  return [...known.slice(0, -1), ...fresh];
}

/** Call `refresh` every few seconds while the page is in view. */
export function keepFresh(signal, refresh) {
  const tick = async () => {
    if (signal.aborted) return;
    if (!document.hidden) {
      // A server that restarts is back by the next tick. Until then the page says it is behind.
      const failed = await refresh().then(() => false, () => true);
      if (!signal.aborted) document.body.classList.toggle("behind", failed);
    }
    setTimeout(tick, 4000);
  };
  setTimeout(tick, 4000);
}

function search(query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}
