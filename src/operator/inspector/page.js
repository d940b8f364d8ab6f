// Draws the inspector from the JSON that `view.rs` builds, and refreshes it every two seconds.
//
// The URL's fragment chooses the view. An empty fragment shows the overview, and
// `#controller=...&namespace=...&name=...` shows one primary.
//
// Names and error messages come from the cluster and cannot be trusted. They enter the document
// only as text nodes or attribute values, and never as markup.

const REFRESH_MS = 2000;

// The words that get each colour. Each key is a class in `page.css`.
const TONES = {
  good: ["ready", "settled", "done", "healthy", "leading", "created", "changed", "serving"],
  warn: [
    "waiting", "deleting", "deferred", "requeue", "unsynced", "conflicted", "terminating", "denied",
  ],
  bad: [
    "failed", "failing", "undecodable", "forbidden", "out of contact", "not ready", "not serving",
    "malformed", "abandoned",
  ],
  busy: ["running", "queued"],
};

const main = document.getElementById("main");
const crumbs = document.getElementById("crumbs");
const search = document.getElementById("search");
const trouble = document.getElementById("trouble");

// ---- Building elements ----

// Sets `attributes` on `element`, appends `children` to it, and returns it.
//
// Nested arrays of children are flattened. Falsy children other than the number 0 are left out, so
// a caller can write `condition && child` for an optional child.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    element.setAttribute(name, value);
  }
  const present = children.flat(Infinity).filter((child) => child || child === 0);
  element.append(...present);
  return element;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Returns the CSS class that gives a state or an outcome its colour.
function toneOf(word) {
  return Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "plain";
}

// Returns a coloured badge that shows a state or an outcome.
function pill(word) {
  return html("span", { class: `pill ${toneOf(word)}` }, word);
}

function dim(text) {
  return html("span", { class: "dim" }, text);
}

function errorLine(message) {
  return html("div", { class: "error" }, message);
}

function line(...children) {
  return html("div", {}, children);
}

function cell(...children) {
  return html("td", {}, children);
}

// Returns a table cell that is only as wide as its contents.
function tightCell(...children) {
  return html("td", { class: "tight" }, children);
}

// Returns a table in which each of `rows` is an array of cells. `headings` may be empty.
function table(headings, rows) {
  const headingCells = headings.map((heading) => html("th", {}, heading));
  const head = headings.length > 0 && html("tr", {}, headingCells);
  const body = rows.map((cells) => html("tr", {}, cells));
  return html("table", {}, head, body);
}

// Formats an object's key as `namespace/name`, or as `name` if the object is cluster-scoped.
function formatKey({ namespace, name }) {
  return namespace ? `${namespace}/${name}` : name;
}

function formatDuration(seconds) {
  if (seconds < 1) {
    const decimals = seconds < 0.01 ? 1 : 0;
    return `${(seconds * 1000).toFixed(decimals)} ms`;
  }
  if (seconds < 120) {
    const decimals = seconds < 10 ? 1 : 0;
    return `${seconds.toFixed(decimals)} s`;
  }
  if (seconds < 7200) {
    return `${Math.round(seconds / 60)} min`;
  }
  return `${(seconds / 3600).toFixed(1)} h`;
}

// ---- The overview ----

// The counts that each controller's card shows, from left to right.
const COUNTS = ["primaries", "failing", "undecodable", "waiting", "running", "queued"];

// Returns a box with a count and its label. The box is coloured only if the count is not zero.
function countBox(label, count) {
  const tone = count ? toneOf(label) : "plain";
  return html("div", { class: `count ${tone}` }, html("b", {}, count.toLocaleString()), label);
}

// Returns the cells of one primary's row, whose name links to the page of that primary.
function primaryRow(controllerName, primary) {
  const route = new URLSearchParams({
    controller: controllerName,
    namespace: primary.namespace ?? "",
    name: primary.name,
  });
  const link = html("a", { href: `#${route}` }, formatKey(primary));
  return [tightCell(pill(primary.state)), tightCell(link), cell(primary.why)];
}

// Returns the cells of the row for one watch, poller, client or Lease.
function sourceRow({ state, source, error }) {
  return [tightCell(pill(state)), cell(source, error && errorLine(error))];
}

// Shows the names of a controller's layers from the outermost inwards, followed by the handler.
function stackRow(layers) {
  const chip = (name) => html("span", { class: "chip" }, name);
  const layerChips = layers.map((layer) => [chip(layer), dim("›")]);
  return html("div", { class: "row" }, layerChips, chip("handler"));
}

// Returns one controller's card. `found` is the number of primaries that match the search, and
// `objects` holds only the first of those.
function controllerCard({ name, kind, stack, sources, counts, found, objects }) {
  const countBoxes = COUNTS.map((label) => countBox(label, counts[label]));
  const primaryRows = objects.map((primary) => primaryRow(name, primary));
  const unlisted = found - objects.length;
  return html(
    "section",
    {},
    html("h1", {}, name, dim(kind)),
    html("div", { class: "row" }, countBoxes),
    html("h3", {}, "Primaries"),
    table([], primaryRows),
    found === 0 && dim(search.value ? "None has that in its name." : "There are none."),
    unlisted > 0 && dim(`${unlisted.toLocaleString()} more. Search to find one.`),
    html("h3", {}, "Sources"),
    table([], sources.map(sourceRow)),
    html("h3", {}, "Stack"),
    stackRow(stack),
  );
}

function tasksCard(tasks) {
  return html("section", {}, html("h1", {}, "Leader tasks"), table([], tasks.map(sourceRow)));
}

// Returns the card of the replicas that share the primaries. `elsewhere` says which of them serves
// the primary that is being searched for.
function replicasCard({ replicas, elsewhere }) {
  const rows = replicas.map(({ name, slots, isOwn }) => [
    tightCell(`${slots} slots`),
    cell(name, isOwn && dim(" (this replica)")),
  ]);
  const hint = "This page lists this replica's primaries. Search for a full name to find another's.";
  const note = elsewhere ? html("p", { class: "why plain" }, `${elsewhere}.`) : dim(hint);
  return html("section", {}, html("h1", {}, "Replicas"), table([], rows), note);
}

// Returns the cells of the row for one call that a webhook has denied or could not answer.
function refusalRow({ outcome, ago, operation, object, user, reason }) {
  const request = line(`${operation} ${object} `, user && dim(`by ${user}`));
  const age = dim(`${formatDuration(ago)} ago`);
  return [tightCell(pill(outcome)), tightCell(age), cell(request, errorLine(reason))];
}

function webhookPart({ path, counts, refusals }) {
  const countBoxes = Object.entries(counts).map(([outcome, count]) => countBox(outcome, count));
  return [
    html("h3", { class: "path" }, path),
    html("div", { class: "row" }, countBoxes),
    countBoxes.length === 0 && dim("This replica has had no call."),
    table([], refusals.map(refusalRow)),
  ];
}

// Returns the card of the webhooks. `error` says what is wrong with their certificate.
function webhooksCard({ serving, error, each }) {
  const heading = html("h1", {}, "Webhooks", pill(serving ? "serving" : "not serving"));
  return html("section", {}, heading, error && errorLine(error), each.map(webhookPart));
}

function showOverview(overview) {
  const readiness = pill(overview.ready ? "ready" : "not ready");
  const role = overview.balance ? "serving" : "leading";
  const leadership = pill(overview.leading ? role : "standing by");
  document.title = `${overview.operator} · lapstrake`;
  fill(crumbs, {}, [overview.operator, readiness, leadership]);
  const cards = overview.controllers.map(controllerCard);
  if (overview.balance) cards.unshift(replicasCard(overview.balance));
  if (overview.tasks.length > 0) cards.push(tasksCard(overview.tasks));
  if (overview.webhooks) cards.push(webhooksCard(overview.webhooks));
  fill(main, {}, cards);
}

// ---- The diagram of a workflow ----

// The size of a node's box, and the distances from one box's corner to the next, in pixels.
const BOX_WIDTH = 170;
const BOX_HEIGHT = 50;
const COLUMN_PITCH = 240;
const ROW_PITCH = 66;

// The space around the diagram, and between an arrow's tip and its box, in pixels.
const MARGIN = 2;

// The longest name that fits in a box, in characters.
const MAX_NAME_LENGTH = 18;

// Places each node one column to the right of the rightmost node that it depends on. A node's
// `after` holds the indexes of those dependencies, which come earlier in `nodes`.
function layOut(nodes) {
  const positions = [];
  const columnSizes = [];
  for (const node of nodes) {
    const dependencyColumns = node.after.map((index) => positions[index]?.column ?? -1);
    const column = Math.max(-1, ...dependencyColumns) + 1;
    const row = columnSizes[column] ?? 0;
    columnSizes[column] = row + 1;
    positions.push({ column, x: MARGIN + column * COLUMN_PITCH, y: MARGIN + row * ROW_PITCH });
  }
  return { positions, columns: columnSizes.length, rows: Math.max(...columnSizes) };
}

// Returns an arrow from the box at `from` to the box at `to`. The arrow runs level until it reaches
// the gap before the column of `to`, and curves up or down within that gap.
function arrow(from, to) {
  const startX = from.x + BOX_WIDTH;
  const startY = from.y + BOX_HEIGHT / 2;
  const endX = to.x - MARGIN;
  const endY = to.y + BOX_HEIGHT / 2;
  const gapX = to.x - (COLUMN_PITCH - BOX_WIDTH);
  const curve = `C${gapX + 40} ${startY} ${endX - 40} ${endY} ${endX} ${endY}`;
  return svg("path", { d: `M${startX} ${startY} H${gapX} ${curve}`, "marker-end": "url(#tip)" });
}

// Returns the marker that every arrow refers to as `#tip`.
function arrowTip() {
  const attributes = {
    id: "tip",
    viewBox: "0 0 8 8",
    refX: 7,
    refY: 4,
    markerWidth: 6,
    markerHeight: 6,
    orient: "auto",
  };
  return svg("marker", attributes, svg("path", { d: "M0 0L8 4L0 8z" }));
}

// Returns the box of one node. Its tooltip has the full name, and says what holds the node up.
function nodeBox({ name, outcome, detail }, { x, y }) {
  const label = name.length > MAX_NAME_LENGTH ? `${name.slice(0, MAX_NAME_LENGTH - 1)}…` : name;
  return svg(
    "g",
    { class: `${toneOf(outcome)} ${outcome}` },
    svg("title", {}, `${name}: ${detail ?? outcome}`),
    svg("rect", { x, y, width: BOX_WIDTH, height: BOX_HEIGHT, rx: 7 }),
    svg("text", { x: x + 12, y: y + 21 }, label),
    svg("text", { x: x + 12, y: y + 39 }, outcome),
  );
}

function workflowDiagram(nodes) {
  const { positions, columns, rows } = layOut(nodes);
  const arrows = [];
  const boxes = [];
  for (const [index, node] of nodes.entries()) {
    for (const dependency of node.after) {
      // Any layer can report nodes, so an index that does not name an earlier node is ignored.
      if (dependency < index) {
        arrows.push(arrow(positions[dependency], positions[index]));
      }
    }
    boxes.push(nodeBox(node, positions[index]));
  }
  const attributes = {
    width: columns * COLUMN_PITCH,
    height: (rows - 1) * ROW_PITCH + BOX_HEIGHT + 2 * MARGIN,
    role: "img",
    "aria-label": "The workflow",
  };
  return svg("svg", attributes, arrowTip(), arrows, boxes);
}

// ---- The page of one primary ----

// Returns one entry of a description list, or nothing if `value` is falsy.
function fact(name, value) {
  return value && [html("dt", {}, name), html("dd", {}, value)];
}

// Returns the card with a primary's state, the reason for that state, and its next reconcile.
function summaryCard(primary) {
  const { next, state, why } = primary;
  const nextReconcile =
    next && `in ${formatDuration(next.seconds)} (${next.why}), or at the next change`;
  const badges = [pill(state), primary.terminating && pill("terminating")];
  return html(
    "section",
    {},
    html("h1", {}, dim(primary.kind), formatKey(primary), badges),
    why && html("p", { id: "why", class: `why ${toneOf(state)}` }, why),
    html(
      "dl",
      {},
      fact("Next pass", nextReconcile),
      // `fill` would show a count of 0, but it leaves out `null`.
      fact("Failures in a row", primary.failures || null),
      fact("Generation", primary.generation),
      fact("Uid", primary.uid),
      fact("Served by", primary.replica),
    ),
  );
}

// Returns the card with the diagram of a workflow, and a row for each node that is held up.
function workflowCard(nodes) {
  const heldUpRows = nodes
    .filter((node) => node.detail)
    .map((node) => [tightCell(pill(node.outcome)), tightCell(node.name), cell(node.detail)]);
  return html(
    "section",
    {},
    html("h2", {}, "Workflow"),
    html("div", { class: "scroll" }, workflowDiagram(nodes)),
    table([], heldUpRows),
  );
}

// Returns a line such as "3 more", or nothing if `count` is zero.
function countLine(count, label) {
  return count > 0 && line(dim(`${count} ${label}`));
}

// Returns the cells that describe one reconcile.
function reconcileRow(reconcile) {
  const when = tightCell(
    line(new Date(reconcile.began).toLocaleTimeString()),
    line(dim(`took ${formatDuration(reconcile.seconds)}`)),
    line(dim(`queued ${formatDuration(reconcile.queuedSeconds)}`)),
  );
  const outcome = tightCell(
    pill(reconcile.outcome),
    reconcile.attempt > 0 && line(dim(`retry ${reconcile.attempt}`)),
  );
  const triggers = cell(
    reconcile.triggers.map((trigger) => line(trigger)),
    countLine(reconcile.moreTriggers, "more"),
  );
  const writes = cell(
    reconcile.writes.map((entry) => line(entry.write, " ", pill(entry.outcome))),
    countLine(reconcile.moreWrites, "more"),
    countLine(reconcile.skippedWrites, "not needed"),
    reconcile.error && errorLine(reconcile.error),
  );
  return [when, outcome, triggers, writes];
}

// Returns the card with a primary's latest reconciles. `echoes` counts the reconciles that were
// skipped because only the operator's own writes had triggered them.
function historyCard({ passes, echoes }) {
  const echoNote = echoes > 0 && dim(`and ${echoes} skipped as echoes of our own writes`);
  const contents =
    passes.length > 0
      ? table(["When", "Outcome", "Triggered by", "Writes"], passes.map(reconcileRow))
      : dim("None yet on this replica.");
  return html("section", {}, html("h2", {}, "Latest passes", echoNote), contents);
}

function showPrimary(primary) {
  const home = html("a", { href: "#" }, primary.operator);
  const nodes = primary.history.graph;
  document.title = `${primary.name} · lapstrake`;
  fill(crumbs, {}, [home, `› ${primary.kind} ${formatKey(primary)}`]);
  fill(main, {}, [
    summaryCard(primary),
    nodes.length > 0 && workflowCard(nodes),
    historyCard(primary.history),
  ]);
}

// ---- Refreshing ----

// The number of the most recent request. Only the response to that request is drawn.
let latestRequest = 0;

// The URL of the JSON that the page shows now.
let shownUrl = "";

let refreshTimer = 0;

// Fetches `url`. If that fails, `ok` is false and `text` gives the reason.
async function load(url) {
  try {
    const response = await fetch(url);
    return { ok: response.ok, text: await response.text() };
  } catch {
    return { ok: false, text: "the operator does not answer" };
  }
}

// Fetches and draws the view that the URL's fragment chooses, and schedules the next refresh.
async function refresh() {
  latestRequest += 1;
  const request = latestRequest;
  const route = new URLSearchParams(location.hash.slice(1));
  const isPrimary = route.has("name");
  const url = isPrimary
    ? `api/object?${route}`
    : `api/overview?${new URLSearchParams({ search: search.value })}`;

  clearTimeout(refreshTimer);
  const { ok, text } = await load(url);
  // The user may have navigated or typed while this request was in flight. That started a newer
  // request, which draws the page and schedules the next refresh.
  if (request !== latestRequest) {
    return;
  }
  refreshTimer = setTimeout(refresh, REFRESH_MS);

  trouble.hidden = ok;
  trouble.textContent = ok ? "" : `Out of date: ${text}.`;
  if (!ok) {
    return;
  }
  // Redrawing the same view would clear the selection while the user is copying text.
  if (url === shownUrl && !getSelection().isCollapsed) {
    return;
  }

  const view = JSON.parse(text);
  shownUrl = url;
  crumbs.replaceChildren();
  main.replaceChildren();
  if (isPrimary) {
    showPrimary(view);
  } else {
    showOverview(view);
  }
}

function onSearch() {
  if (location.hash) {
    // Clearing the fragment returns to the overview, and the `hashchange` event then refreshes it.
    location.hash = "";
  } else {
    refresh();
  }
}

addEventListener("hashchange", refresh);
search.addEventListener("input", onSearch);
refresh();
