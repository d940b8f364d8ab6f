// Keeps the inspector's page up to date, and says so whenever it is not.
//
// The URL's fragment holds all that the user has chosen. `#controller=...&namespace=...&name=...`
// shows one primary. Any other shows the overview, with the parameters `search`, `state` and `page`.

import { update } from "./dom.js";
import { drawOverview, drawPrimary, formatDuration } from "./draw.js";

const REFRESH_MS = 2000;

// A suspended or frozen operator accepts a connection, and never answers.
const TIMEOUT_MS = 4000;

const main = document.getElementById("main");
const crumbs = document.getElementById("crumbs");
const search = document.getElementById("search");
const trouble = document.getElementById("trouble");

// The number of the most recent request. Only the response to that request is drawn.
let latestRequest = 0;

// When the data that the page shows was fetched, or `null` if it has shown none since the user last
// navigated.
let shownAt = null;

let refreshTimer = 0;

function currentRoute() {
  return new URLSearchParams(location.hash.slice(1));
}

// Fetches JSON. Returns either the `view` or the `problem`.
async function load(url) {
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    return response.ok ? { view: await response.json() } : { problem: await response.text() };
  } catch {
    return { problem: "the operator does not answer" };
  }
}

// Shows `text` in the notice that stays at the top of the window, or hides the notice.
function notify(text, tone) {
  trouble.hidden = !text;
  trouble.className = tone;
  update(trouble, [new Text(text)]);
}

function showProblem(problem) {
  main.className = "stale";
  crumbs.className = "stale";
  if (shownAt === null) {
    notify(`Nothing to show: ${problem}.`, "bad");
    return;
  }
  const age = formatDuration((Date.now() - shownAt) / 1000);
  notify(`Out of date: ${problem}. What you see is ${age} old.`, "bad");
}

// Says why the operator's own knowledge may be old or partial, if it may be.
function caveat({ faults, leading }) {
  if (faults.length > 0) {
    const [{ source, state }] = faults;
    const others = faults.length > 1 ? `, and ${faults.length - 1} more` : "";
    return `What you see may be old. Not working: ${source} (${state})${others}.`;
  }
  return leading ? "" : "This replica is a standby. Only the leader reconciles and has a history.";
}

function showView(view, route) {
  const drawn = route.has("name") ? drawPrimary(view) : drawOverview(view, route);
  document.title = `${drawn.title} · lapstrake`;
  update(crumbs, drawn.crumbs);
  update(main, drawn.cards);
  main.className = "";
  crumbs.className = "";
  notify(caveat(view), "warn");
  if (shownAt === null) {
    scrollTo(0, history.state?.scrollY ?? 0);
  }
  shownAt = Date.now();
}

// Fetches and draws the view that the URL's fragment chooses, and schedules the next refresh.
async function refresh() {
  latestRequest += 1;
  const request = latestRequest;
  const route = currentRoute();
  clearTimeout(refreshTimer);
  const { view, problem } = await load(`api/${route.has("name") ? "object" : "overview"}?${route}`);
  // The user may have navigated or typed while this request was in flight. That started a newer
  // request, which draws the page and schedules the next refresh.
  if (request !== latestRequest) {
    return;
  }
  refreshTimer = setTimeout(refresh, REFRESH_MS);
  if (view) {
    showView(view, route);
  } else {
    showProblem(problem);
  }
}

// The page is emptied at once, so that one object's content never stands under another's address.
function onNavigation() {
  shownAt = null;
  document.title = "lapstrake inspector";
  main.replaceChildren();
  crumbs.replaceChildren();
  search.value = currentRoute().get("search") ?? "";
  refresh();
}

function onSearch() {
  const route = currentRoute();
  if (route.has("name")) {
    history.pushState(null, "", `#${new URLSearchParams({ search: search.value })}`);
    onNavigation();
    return;
  }
  route.set("search", search.value);
  route.delete("page");
  history.replaceState(null, "", `#${route}`);
  refresh();
}

// The browser cannot restore the scroll position itself, because the content arrives later.
function rememberScroll() {
  if (shownAt !== null) {
    history.replaceState({ scrollY }, "");
  }
}

history.scrollRestoration = "manual";
addEventListener("scrollend", rememberScroll);
addEventListener("click", rememberScroll);
addEventListener("hashchange", onNavigation);
// A browser slows down the timers of a hidden tab.
addEventListener("visibilitychange", refresh);
search.addEventListener("input", onSearch);
onNavigation();
