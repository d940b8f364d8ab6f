// Whatever comes from the operator goes in as a text node or an attribute's value, and never as markup.

const TONES = {
  good: ["ready", "settled", "done", "healthy", "leading", "created", "changed"],
  warn: ["waiting", "deleting", "deferred", "requeue", "unsynced", "conflicted", "terminating"],
  bad: ["failed", "failing", "undecodable", "forbidden", "out of contact", "not ready"],
  busy: ["running", "queued"],
};
const REFRESH_MS = 2000;
const [main, crumbs, search, trouble] = ["main", "crumbs", "search", "trouble"].map((id) => document.getElementById(id));

function fill(element, attributes, children) {
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const tone = (word) => Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "plain";
const pill = (word) => html("span", { class: `pill ${tone(word)}` }, word);
const dim = (text) => html("span", { class: "dim" }, text);
const line = (...parts) => html("div", {}, parts);
const cell = (...parts) => html("td", {}, parts);
const tight = (...parts) => html("td", { class: "tight" }, parts);
const keyOf = ({ namespace, name }) => (namespace ? `${namespace}/${name}` : name);

function table(headings, rows) {
  const head = headings.length > 0 && html("tr", {}, headings.map((heading) => html("th", {}, heading)));
  return html("table", {}, head, rows.map((cells) => html("tr", {}, cells)));
}

function duration(seconds) {
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function controllerCard({ name, kind, stack, sources, counts, found, objects }) {
  const count = (word) =>
    html("div", { class: `count ${counts[word] ? tone(word) : "plain"}` }, html("b", {}, counts[word].toLocaleString()), word);
  const link = (object) => {
    const route = new URLSearchParams({ controller: name, namespace: object.namespace ?? "", name: object.name });
    return html("a", { href: `#${route}` }, keyOf(object));
  };
  return html("section", {},
    html("h1", {}, name, dim(kind)),
    html("div", { class: "row" }, ["primaries", "failing", "undecodable", "waiting", "running", "queued"].map(count)),
    html("h3", {}, "Primaries"),
    table([], objects.map((object) => [tight(pill(object.state)), tight(link(object)), cell(object.why)])),
    found === 0 && dim(search.value ? "None has that in its name." : "There are none."),
    found > objects.length && dim(`${(found - objects.length).toLocaleString()} more. Search to find one.`),
    html("h3", {}, "Sources"),
    table([], sources.map(({ state, source, error }) => [tight(pill(state)), cell(source, error && html("div", { class: "error" }, error))])),
    html("h3", {}, "Stack"),
    html("div", { class: "row" }, stack.map((layer) => [html("span", { class: "chip" }, layer), dim("›")]), html("span", { class: "chip" }, "handler")),
  );
}

// Each part stands one column to the right of the last that it comes after.
function drawing(parts) {
  const [width, height, across, down] = [170, 50, 240, 66];
  const [places, heights] = [[], []];
  for (const { after } of parts) {
    const column = Math.max(-1, ...after.map((earlier) => places[earlier]?.column ?? -1)) + 1;
    heights[column] = (heights[column] ?? 0) + 1;
    places.push({ column, x: 2 + column * across, y: 2 + (heights[column] - 1) * down });
  }
  const edge = (from, to) => {
    const [x1, y1, x2, y2] = [from.x + width, from.y + height / 2, to.x - 2, to.y + height / 2];
    const bend = x2 - (across - width) + 2;
    return svg("path", { d: `M${x1} ${y1} H${bend} C${bend + 40} ${y1} ${x2 - 40} ${y2} ${x2} ${y2}`, "marker-end": "url(#tip)" });
  };
  const box = ({ name, outcome, detail }, { x, y }) =>
    svg("g", { class: `${tone(outcome)} ${outcome}` },
      svg("title", {}, `${name}: ${detail ?? outcome}`),
      svg("rect", { x, y, width, height, rx: 7 }),
      svg("text", { x: x + 12, y: y + 21 }, name.length > 18 ? `${name.slice(0, 17)}…` : name),
      svg("text", { x: x + 12, y: y + 39 }, outcome));
  return svg("svg", { width: heights.length * across, height: Math.max(...heights) * down - 12, role: "img", "aria-label": "The workflow" },
    svg("marker", { id: "tip", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" }, svg("path", { d: "M0 0L8 4L0 8z" })),
    parts.map(({ after }, index) => after.filter((earlier) => earlier < index).map((earlier) => edge(places[earlier], places[index]))),
    parts.map((part, index) => box(part, places[index])));
}

function passRow(pass) {
  const more = (count, what) => count > 0 && line(dim(`${count} ${what}`));
  return [
    tight(line(new Date(pass.began).toLocaleTimeString()), line(dim(`took ${duration(pass.seconds)}`)), line(dim(`queued ${duration(pass.queuedSeconds)}`))),
    tight(pill(pass.outcome), pass.attempt > 0 && line(dim(`retry ${pass.attempt}`))),
    cell(pass.triggers.map((trigger) => line(trigger)), more(pass.moreTriggers, "more")),
    cell(
      pass.writes.map(({ write, outcome }) => line(write, " ", pill(outcome))),
      more(pass.moreWrites, "more"),
      more(pass.skippedWrites, "not needed"),
      pass.error && html("div", { class: "error" }, pass.error)),
  ];
}

function objectCards(object) {
  const { passes, echoes, graph } = object.history;
  const fact = (name, value) => value && [html("dt", {}, name), html("dd", {}, value)];
  const heldUp = graph.filter((part) => part.detail);
  return [
    html("section", {},
      html("h1", {}, dim(object.kind), keyOf(object), pill(object.state), object.terminating && pill("terminating")),
      object.why && html("p", { id: "why", class: `why ${tone(object.state)}` }, object.why),
      html("dl", {},
        fact("Next pass", object.next && `in ${duration(object.next.seconds)} (${object.next.why}), or at the next change`),
        fact("Failures in a row", object.failures || null),
        fact("Generation", object.generation),
        fact("Uid", object.uid))),
    graph.length > 0 && html("section", {},
      html("h2", {}, "Workflow"),
      html("div", { class: "scroll" }, drawing(graph)),
      table([], heldUp.map(({ name, outcome, detail }) => [tight(pill(outcome)), tight(name), cell(detail)]))),
    html("section", {},
      html("h2", {}, "Latest passes", echoes > 0 && dim(`and ${echoes} skipped as echoes of our own writes`)),
      passes.length > 0 ? table(["When", "Outcome", "Triggered by", "Writes"], passes.map(passRow)) : dim("None yet on this replica.")),
  ];
}

let [latest, shown, timer] = [0, "", 0];

async function refresh() {
  const [turn, route] = [++latest, new URLSearchParams(location.hash.slice(1))];
  const url = route.has("name") ? `api/object?${route}` : `api/overview?${new URLSearchParams({ search: search.value })}`;
  clearTimeout(timer);
  const [ok, text] = await fetch(url).then(async (answer) => [answer.ok, await answer.text()]).catch(() => [false, "the operator does not answer"]);
  if (turn !== latest) return;
  timer = setTimeout(refresh, REFRESH_MS);
  trouble.hidden = ok;
  trouble.textContent = ok ? "" : `Out of date: ${text}.`;
  // Drawing again would take away text that is being copied.
  if (!ok || (url === shown && !getSelection().isCollapsed)) return;
  const view = JSON.parse(text);
  shown = url;
  document.title = `${route.has("name") ? view.name : view.operator} · lapstrake`;
  crumbs.replaceChildren();
  main.replaceChildren();
  if (route.has("name")) {
    fill(crumbs, {}, [html("a", { href: "#" }, view.operator), `› ${view.kind} ${keyOf(view)}`]);
    fill(main, {}, objectCards(view));
  } else {
    fill(crumbs, {}, [view.operator, pill(view.ready ? "ready" : "not ready"), pill(view.leading ? "leading" : "standing by")]);
    fill(main, {}, view.controllers.map(controllerCard));
  }
}

addEventListener("hashchange", refresh);
search.addEventListener("input", () => (location.hash ? (location.hash = "") : refresh()));
refresh();
