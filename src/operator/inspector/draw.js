// Makes the elements of the inspector's two views from the JSON that `view.rs` builds.

import { html, svg } from "./dom.js";

// The words that get each colour. Each key is a class in `page.css`.
const TONES = {
  good: ["ready", "settled", "done", "healthy", "leading", "created", "changed", "serving"],
  warn: [
    "waiting", "deleting", "deferred", "requeue", "unsynced", "conflicted", "terminating", "denied",
    "skipped", "standing by",
  ],
  bad: [
    "failed", "failing", "undecodable", "forbidden", "out of contact", "not ready", "not serving",
    "malformed", "abandoned",
  ],
  busy: ["running", "queued"],
};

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

// Returns a table in which each of `rows` is an array of cells. `headings` may be empty. `keys` may
// hold a text for each row, which identifies that row from one refresh to the next.
function table(headings, rows, keys = []) {
  const headingCells = headings.map((heading) => html("th", {}, heading));
  const head = headings.length > 0 && html("tr", { class: "head" }, headingCells);
  const body = rows.map((cells, index) => html("tr", { "data-key": keys[index] ?? "" }, cells));
  return html("table", {}, head, body);
}

// Formats an object's key as `namespace/name`, or as `name` if the object is cluster-scoped.
function formatKey({ namespace, name }) {
  return namespace ? `${namespace}/${name}` : name;
}

export function formatDuration(seconds) {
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
const COUNTS = ["primaries", "failing", "undecodable", "waiting", "skipped", "running", "queued"];

// Returns a box with a count and its label. The box is coloured only if the count is not zero.
function countBox(label, count) {
  const tone = count ? toneOf(label) : "plain";
  return html("div", { class: `count ${tone}` }, html("b", {}, count.toLocaleString()), label);
}

// Returns the address of the overview that `route` chooses, with some of its parameters changed.
function overviewLink(route, changes) {
  const entries = Object.entries({ ...Object.fromEntries(route), ...changes });
  return `#${new URLSearchParams(entries.filter(([, value]) => value))}`;
}

// Returns a count that links to the list of the primaries which it counts.
function filterBox(route, label, count) {
  const state = label === "primaries" ? "" : label;
  const isCurrent = state === (route.get("state") ?? "");
  const href = overviewLink(route, { state, page: 0 });
  return html("a", { class: "filter", href, "aria-current": isCurrent }, countBox(label, count));
}

// Returns the line that says which primaries are listed, with links to the pages on either side.
function pager(route, { found, page, pageSize }) {
  const link = (to, text) =>
    html("a", { href: overviewLink(route, { page: to }), "data-key": text }, text);
  const last = Math.min(found, (page + 1) * pageSize);
  return html(
    "div",
    { class: "row pager", "data-key": "pager" },
    dim(`${page * pageSize + 1} to ${last} of ${found}`),
    page > 0 && link(page - 1, "Previous"),
    last < found && link(page + 1, "Next"),
  );
}

// Returns the cells of one primary's row, whose name links to the page of that primary.
function primaryRow(controllerName, primary) {
  const route = new URLSearchParams({
    controller: controllerName,
    namespace: primary.namespace ?? "",
    name: primary.name,
  });
  const link = html("a", { href: `#${route}` }, formatKey(primary));
  return [tightCell(pill(primary.state)), html("td", { class: "name" }, link), cell(primary.why)];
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
// `objects` holds one page of those.
function controllerCard(route, controller) {
  const { name, kind, stack, sources, counts, found, pageSize, objects } = controller;
  const countBoxes = COUNTS.map((label) => filterBox(route, label, counts[label]));
  const primaryRows = objects.map((primary) => primaryRow(name, primary));
  return html(
    "section",
    {},
    html("h1", {}, name, dim(kind)),
    html("div", { class: "row" }, countBoxes),
    html("h3", {}, "Primaries"),
    found > pageSize && pager(route, controller),
    table([], primaryRows, objects.map(formatKey)),
    found === 0 && dim(counts.primaries > 0 ? "None matches." : "There are none."),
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

// A refusal is repeated at the top of the overview for this many seconds.
const RECENT_SECONDS = 300;

// Returns a card with the newest refusal of any webhook, or nothing if none is recent. A refused
// object is in no list of primaries, and the webhooks' own card may be far down the page.
function refusalCard({ each }) {
  const refusals = each.flatMap((webhook) => webhook.refusals);
  const [newest] = refusals.sort((first, second) => first.ago - second.ago);
  if (!newest || newest.ago > RECENT_SECONDS) {
    return null;
  }
  const heading = html("h2", {}, "A webhook has refused a write");
  return html("section", { "data-key": "refusal" }, heading, table([], [refusalRow(newest)]));
}

// Returns the title, the breadcrumbs and the cards of the overview.
export function drawOverview(overview, route) {
  const readiness = pill(overview.ready ? "ready" : "not ready");
  const role = overview.balance ? "serving" : "leading";
  const leadership = pill(overview.leading ? role : "standing by");
  const crumbs = [html("span", {}, overview.operator), readiness, leadership];
  const cards = overview.controllers.map((controller) => controllerCard(route, controller));
  if (overview.balance) cards.unshift(replicasCard(overview.balance));
  if (overview.tasks.length > 0) cards.push(tasksCard(overview.tasks));
  if (overview.webhooks) cards.push(webhooksCard(overview.webhooks));
  const refusal = overview.webhooks && refusalCard(overview.webhooks);
  if (refusal && cards.length > 1) cards.unshift(refusal);
  return { title: overview.operator, crumbs, cards };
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
      fact("Finalizers", primary.finalizers.join(", ")),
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

// A longer list of triggers or writes is folded, or one reconcile of a bundle would fill the window.
const UNFOLDED_LINES = 4;

// Returns the first of `lines`, and folds the others away. The operator has not kept `unlisted` more.
function folded(lines, unlisted) {
  const rest = lines.slice(UNFOLDED_LINES);
  const summary = html("summary", { class: "dim" }, `${rest.length + unlisted} more`);
  const details = html("details", {}, summary, rest, countLine(unlisted, "not kept"));
  return [lines.slice(0, UNFOLDED_LINES), rest.length > 0 && details];
}

// Returns a line for each write, with those that have failed first.
function writeLines(writes) {
  const failed = writes.filter((entry) => entry.outcome === "failed");
  const others = writes.filter((entry) => entry.outcome !== "failed");
  return [...failed, ...others].map((entry) => line(entry.write, " ", pill(entry.outcome)));
}

// Returns the cells that describe one reconcile.
function reconcileRow(reconcile) {
  const began = new Date(reconcile.began);
  const when = tightCell(
    line(began.toLocaleDateString(undefined, { dateStyle: "medium" })),
    line(began.toLocaleTimeString(undefined, { timeStyle: "long" })),
    line(dim(`took ${formatDuration(reconcile.seconds)}`)),
    line(dim(`queued ${formatDuration(reconcile.queuedSeconds)}`)),
  );
  const outcome = tightCell(
    pill(reconcile.outcome),
    reconcile.attempt > 0 && line(dim(`retry ${reconcile.attempt}`)),
  );
  const triggerLines = reconcile.triggers.map((trigger) => line(trigger));
  const triggers = cell(folded(triggerLines, reconcile.moreTriggers));
  const writes = cell(
    folded(writeLines(reconcile.writes), reconcile.moreWrites),
    countLine(reconcile.skippedWrites, "not needed"),
    reconcile.skippedBy && line(`skipped by ${reconcile.skippedBy}`),
    reconcile.error && errorLine(reconcile.error),
  );
  return [when, outcome, triggers, writes];
}

// Returns the card with a primary's latest reconciles. `echoes` counts the reconciles that were
// skipped because only the operator's own writes had triggered them.
function historyCard({ passes, echoes }) {
  const echoNote = echoes > 0 && dim(`and ${echoes} skipped as echoes of our own writes`);
  const headings = ["When", "Outcome", "Triggered by", "Writes"];
  const contents =
    passes.length > 0
      ? table(headings, passes.map(reconcileRow), passes.map((pass) => pass.began))
      : dim("None yet on this replica.");
  const heading = html("h2", {}, "Latest passes", echoNote);
  return html("section", { "data-key": "history" }, heading, contents);
}

// Returns the title, the breadcrumbs and the cards of one primary's page.
export function drawPrimary(primary) {
  const crumbs = [
    html("a", { href: "#" }, primary.operator),
    html("span", {}, `› ${primary.kind} ${formatKey(primary)}`),
  ];
  if (!primary.leading) crumbs.push(pill("standing by"));
  const cards = [summaryCard(primary)];
  if (primary.history.graph.length > 0) cards.push(workflowCard(primary.history.graph));
  cards.push(historyCard(primary.history));
  return { title: primary.name, crumbs, cards };
}
