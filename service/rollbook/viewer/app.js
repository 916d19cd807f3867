// The viewer is a static page over the API's read routes, in plain modules with no build step.
// This one chooses a page-*.js by the address's fragment, and asks for a token when the API wants
// one. api.js fetches, dom.js builds elements, and the other modules draw parts that pages share.

import { hasToken, link, runPath, setToken } from "./api.js";
import { fill, h, hideTip } from "./dom.js";
import { branchPage } from "./page-branch.js";
import { comparePage } from "./page-compare.js";
import { groupPage } from "./page-group.js";
import { heldOutPage } from "./page-held-out.js";
import { listPage } from "./page-list.js";
import { runPage } from "./page-run.js";
import { runsPage } from "./page-runs.js";
import { tracePage } from "./page-trace.js";
import { trajectoryPage } from "./page-trajectory.js";
import { empty } from "./parts.js";
import { currentPlace, leave, restore } from "./places.js";

const THEME = "rollbook.theme";
const TABS = {
  "held-out": [heldOutPage, "Held out"],
  trajectories: [listPage, "Trajectories"],
  groups: [listPage, "Trajectories", "trajectories"],
  trace: [tracePage, "Trace"],
  branch: [branchPage, "Branch"],
};
const main = document.getElementById("page");
let leaving, place;

function route(signal) {
  const { pathname, searchParams: parameters } = new URL(location.hash.slice(1) || "/", location.origin);
  const [, section, run, kind, id] = pathname.split("/").map(decodeURIComponent);
  const [tabPage, tab, path = kind] = Object.hasOwn(TABS, kind) ? TABS[kind] : [noSuchPage, kind];
  const steps = [
    [true, runsPage, "Runs", ""],
    [section === "compare", comparePage, "Compare"],
    [run, runPage, run, runPath(run)],
    [kind, tabPage, tab, runPath(run, path)],
    [id && kind === "groups", groupPage, `Group ${id}`],
    [id && kind === "trajectories", trajectoryPage, `Trajectory ${id}`],
  ].filter(([applies]) => applies);
  const page = { run, id, parameters, query: Object.fromEntries(parameters), signal, memory: place.memory };
  return { ...page, build: steps.at(-1)[1], trail: steps.map((each) => each.slice(2)) };
}

const noSuchPage = () => empty("There is no such page", "Check the address.");

async function show() {
  if (place && !main.hasAttribute("aria-busy")) leave(place, main);
  place = currentPlace();
  leaving?.abort();
  const { signal } = (leaving = new AbortController());
  let page, content;
  main.setAttribute("aria-busy", "true");
  try {
    page = route(signal);
    content = await page.build(page);
  } catch (error) {
    content = empty("This page cannot be shown", error.message);
  }
  if (signal.aborted) return;
  present(content, page?.trail);
  restore(place, main);
}

function present(content, trail = [["Runs", ""]]) {
  fill(document.getElementById("trail"), trail.map(([name, path], i) =>
    i === trail.length - 1 ? h("span", name) : h("a", { href: link(path) }, name)));
  document.title = `${trail.at(-1)[0]} · Rollbook`;
  fill(document.getElementById("behind"));
  fill(main, content).removeAttribute("aria-busy");
  hideTip();
}

/** Any request may be the one that is refused: a page's first, a refresh, a search or a picture. */
function askForToken() {
  leaving.abort();
  place = null;
  present(signIn(), [["Sign in"]]);
  main.querySelector("input").focus();
}

function signIn() {
  const input = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", "aria-label": "Token", autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    setToken(input.value.trim());
    show();
  };
  return h("form.card.sign-in.stack", { onsubmit },
    h("h1", "This server needs a token"),
    h("p.muted", "The read token is enough. It is kept until you close this tab."),
    hasToken() && h("p.notice.bad", "That token was refused."),
    input, h("button.primary", "Open"));
}

function setTheme(theme) {
  if (theme) localStorage.setItem(THEME, (document.documentElement.dataset.theme = theme));
}

document.getElementById("theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  setTheme((localStorage.getItem(THEME) ?? system) === "dark" ? "light" : "dark");
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, textarea")) return;
  event.preventDefault();
  main.querySelector("[type=search]")?.focus();
});
addEventListener("hashchange", show);
addEventListener("tokenrefused", askForToken);
setTheme(localStorage.getItem(THEME));
show();
