// Builds elements, and brings the document up to date with them.
//
// Names and error messages come from the cluster and cannot be trusted. They enter the document
// only as text nodes or attribute values, and never as markup.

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

export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Returns what a node must have in common with an old one in order to take its place. A `data-key`
// tells the items of a list apart, so that an item keeps its element when the list changes.
function identity(node) {
  return `${node.nodeName} ${node.dataset?.key ?? ""}`;
}

// Changes the children of `parent` to be like the nodes in `wanted`. It touches only what differs,
// so that the focus, the selection, scroll positions and a click in progress all survive.
export function update(parent, wanted) {
  const unused = Map.groupBy(parent.childNodes, identity);
  const children = wanted.map((node) => {
    const old = unused.get(identity(node))?.shift();
    return old ? updateNode(old, node) : node;
  });
  for (const node of [...unused.values()].flat()) {
    node.remove();
  }
  // Moving an element takes the focus and the selection from it, so the others move around it.
  const anchor = getSelection().isCollapsed ? document.activeElement : getSelection().anchorNode;
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next || child.contains(anchor)) {
      next = child.nextSibling;
    } else {
      parent.insertBefore(child, next);
    }
  }
}

function updateNode(old, wanted) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== wanted.data) old.data = wanted.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    // Whether a `details` element is open is the user's choice.
    if (!wanted.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  update(old, [...wanted.childNodes]);
  return old;
}
