// Pages describe themselves with `h`, and `redraw` patches the document to match, so focus and scrolling survive.
// Text only ever becomes text nodes: nothing here parses HTML.

const SVG = new Set(["svg", "path", "line", "circle"]);
const LIVE = new Set(["value", "checked"]);

/** h("button.primary", {onclick}, "Save"). The attributes may be left out, and false children are dropped. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const given = rest[0]?.constructor === Object && !rest[0].tag ? rest.shift() : {};
  const attributes = { ...given, class: [...classes, given.class].filter(Boolean).join(" ") || null };
  return { tag: tag || "div", attributes, children: rest.flat(Infinity) };
}

function patch(parent, node, wanted) {
  if (!wanted?.tag) {
    // An empty text keeps the place of whatever is absent, so its neighbours keep their nodes.
    const text = wanted === false || wanted == null ? "" : String(wanted);
    if (node?.nodeType !== Node.TEXT_NODE) place(parent, node, document.createTextNode(text));
    else if (node.data !== text) node.data = text;
    return;
  }
  const { tag, attributes, children } = wanted;
  const fresh = node?.localName !== tag || node.given.key !== attributes.key;
  if (fresh) {
    const made = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
    node = place(parent, node, Object.assign(made, { given: {} }));
  }
  patchChildren(node, children);
  for (const name of Object.keys({ ...node.given, ...attributes })) {
    const value = attributes[name];
    if (name === "key" || value === (LIVE.has(name) ? node[name] : node.given[name])) continue;
    if (name.startsWith("on")) node[name] = value && ((event) => redraw(void value(event)));
    else if (LIVE.has(name)) node[name] = value ?? "";
    else if (name === "style") node.style.cssText = value ?? "";
    else if (value == null || (value === false && !name.startsWith("aria-"))) node.removeAttribute(name);
    else node.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : value);
  }
  node.given = attributes;
  if (fresh && tag === "dialog") node.showModal();
  if (fresh && attributes.autofocus) node.focus();
}

function place(parent, old, node) {
  if (old) old.replaceWith(node);
  else parent.append(node);
  return node;
}

function patchChildren(parent, children) {
  children.forEach((child, index) => patch(parent, parent.childNodes[index], child));
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

let view = () => [];
let due = false;

export function mount(describe) {
  view = describe;
  redraw();
}

export function redraw() {
  if (due) return;
  due = true;
  queueMicrotask(() => {
    due = false;
    patchChildren(document.getElementById("app"), view());
  });
}
