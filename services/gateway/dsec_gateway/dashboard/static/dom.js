// A view describes the page with `h`, and `patch` makes the document match, so a refresh disturbs no
// selection, scroll position or click. A string only ever becomes a text node.

const SVG = new Set(["svg", "path", "line"]);
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

// Control characters are shown, for they could hide or reorder what a sandbox ran.
function visible(text) {
  return text.replaceAll("\r\n", "\n").replace(UNSEEN, (character) => {
    const code = character.charCodeAt(0);
    return code < 32 ? String.fromCharCode(0x2400 + code) : `<U+${code.toString(16).toUpperCase().padStart(4, "0")}>`;
  });
}

class Element {
  constructor(tag, props, children) {
    Object.assign(this, { tag, props, children });
  }
}

// h("a.button.small", {href}, ...children). A child that is null, undefined or false is an empty text.
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const names = [...classes, props?.class].filter(Boolean).join(" ");
  return new Element(tag || "div", { ...props, class: names || null }, children.flat(Infinity));
}

function setProperty(node, name, value) {
  if (name.startsWith("on")) node[name] = value ?? null;
  else if (name === "style") node.style.cssText = value ?? "";
  else if (name === "value" && node.localName === "input") node.value = value ?? "";
  else if (value == null || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value);
}

function update(node, wanted) {
  if (!(wanted instanceof Element)) {
    const text = wanted == null || wanted === false ? "" : visible(String(wanted));
    if (node?.nodeType !== Node.TEXT_NODE) return document.createTextNode(text);
    if (node.data !== text) node.data = text;
    return node;
  }
  const { tag, props, children } = wanted;
  if (node?.localName !== tag || node.props.key !== props.key) {
    node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
    node.props = {};
  }
  for (const name in { ...node.props, ...props }) {
    if (name !== "key" && node.props[name] !== props[name]) setProperty(node, name, props[name]);
  }
  node.props = props;
  patch(node, children);
  return node;
}

export function patch(parent, children) {
  const nodes = [...parent.childNodes];
  children.forEach((child, number) => {
    const node = update(nodes[number], child);
    if (!nodes[number]) parent.append(node);
    else if (node !== nodes[number]) nodes[number].replaceWith(node);
  });
  for (const node of nodes.slice(children.length)) node.remove();
}
