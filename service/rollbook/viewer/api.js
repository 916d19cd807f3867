// Reading from the API, and the addresses of the viewer's own pages.

const TOKEN = "rollbook.token";
const ADVICE = [
  [/valid integer/, "must be a whole number"],
  [/(valid|finite) number/, "must be a number"],
  [/greater than or equal to (\S+)/, "must be $1 or more"],
  [/less than/, "is too large"],
  [/at most (\d+ \w+)/, "may have at most $1"],
  [/should be ('.*')/, "must be $1"],
  [/Extra inputs/, "in the address means nothing here"],
  [/^/, "is not valid"],
];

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
/** Open a page, and load it anew if it is the one that is open. */
export function go(path, query) {
  if (location.hash !== link(path, query)) return void (location.hash = link(path, query));
  history.replaceState(null, "");
  dispatchEvent(new HashChangeEvent("hashchange"));
}

/** Have the address follow a change that the page has made in place. */
export const setAddress = (path, query) => history.replaceState(history.state, "", link(path, query));

export async function request(path, query, signal) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` } : {};
  const response = await fetch(`v1/${path}${search(query)}`, { headers, signal }).catch(() => {
    throw new ApiError(null, "The server does not answer.");
  });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("tokenrefused"));
  const { detail } = await response.json().catch(() => ({}));
  throw new ApiError(response.status, detail ? inPlainWords(detail) : `The server answered ${response.status}.`);
}

/** The API names a bad parameter for programmers. Here it comes from a field or from the address. */
function inPlainWords(detail) {
  const [, name, fault] = detail.match(/^(?:query|path)\.([^:]*): ([^;]*)/) ?? [];
  if (name == null) return detail;
  const [pattern, advice] = ADVICE.find(([each]) => each.test(fault));
  return `The ${name.replaceAll("_", " ")} ${fault.match(pattern)[0].replace(pattern, advice)}.`;
}

export async function get(path, query, signal) {
  return (await request(path, query, signal)).json();
}

/**
 * Return a run with its relatives, which may lie in other folders. Two folders may hold runs of one
 * name, so links to it are made from its `address`.
 */
export async function getRun(address, signal) {
  const [run, all] = await Promise.all([get(runPath(address), {}, signal), getAll("runs", {}, signal)]);
  const listed = all.find((each) => each.run === address);
  const servedParent = all.find((each) => each.run === listed?.parent_run);
  return { ...run, address, servedParent, branches: all.filter((each) => each.parent_run === address) };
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
      // A server that restarts is back by the next tick. Until then the page says why it is behind.
      const problem = await refresh().then(() => "", (error) => error.message);
      if (!signal.aborted) document.getElementById("behind").textContent = problem;
    }
    setTimeout(tick, 4000);
  };
  setTimeout(tick, 4000);
}

/** An array gives its parameter once for each of its values. */
function search(query = {}) {
  const given = Object.entries(query)
    .flatMap(([name, values]) => [values].flat().map((value) => [name, value]))
    .filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}
