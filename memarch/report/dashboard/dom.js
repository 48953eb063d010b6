// Building the document. Text from the results enters it only as text nodes and attribute values.

const byId = (id) => document.getElementById(id);
// Control characters would make a saved SVG unreadable.
const printable = (text) =>
  String(text)
    .toWellFormed()
    .replace(/[\0-\t\v-\x1f\ufffe\uffff]/g, " ");

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name] = value;
    else if (value != null && (value !== false || name.startsWith("aria-")))
      node.setAttribute(name, printable(value));
  }
  const present = children.flat(Infinity).filter((child) => child || child === 0);
  node.append(...present.map((child) => (child instanceof Node ? child : printable(child))));
  return node;
}

const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const note = (...children) => html("p", { class: "note" }, children);

function fill(id, ...children) {
  const node = byId(id);
  node.replaceChildren();
  filled(node, {}, children).hidden = !node.childNodes.length;
}

const heading = (title, ...controls) =>
  html("div", { class: "heading" }, html("h2", {}, title), controls);

// Every control has an id, by which it gets the focus back after a redraw.
function choice(id, title, texts, selected, choose) {
  const options = texts.map((text, i) => html("option", { selected: i === selected }, text));
  const onchange = (event) => choose(event.target.selectedIndex);
  return html(
    "label",
    { class: "choice" },
    html("span", {}, title),
    html("select", { id, onchange, "aria-label": title }, options),
  );
}

function switches(id, title, texts, selected, choose) {
  if (texts.length > 5 || texts.join("").length > 44)
    return choice(id, title, texts, selected, choose);
  const buttons = texts.map((text, i) =>
    html(
      "button",
      { id: `${id}-${i}`, "aria-pressed": i === selected, onclick: () => choose(i) },
      text,
    ),
  );
  return html(
    "div",
    { class: "choice", role: "group", "aria-label": title },
    html("span", {}, title),
    html("div", { class: "switches" }, buttons),
  );
}
