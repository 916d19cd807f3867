// Building elements. A string always becomes a text node, so a model's markup is never parsed.

const SVG = "http://www.w3.org/2000/svg";

/** `h("a.big", {href}, "text")`. Children may be nested arrays; null and false are skipped. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS(SVG, tag), classes, rest);
}

export function fill(element, ...children) {
  element.replaceChildren();
  return add(element, children);
}

/**
 * Like `fill`, but nodes that are already right stay, so a refresh keeps the selection and the focus.
 * They keep their listeners too. An element whose `isDrawn` is set is always replaced.
 */
export function update(element, ...children) {
  return patch(element, fill(document.createElement("div"), children));
}

function patch(element, fresh) {
  const [present, wanted] = [[...element.childNodes], [...fresh.childNodes]];
  wanted.forEach((node, i) => {
    if (i >= present.length) element.append(node);
    else if (node.isDrawn || !node.cloneNode().isEqualNode(present[i].cloneNode())) present[i].replaceWith(node);
    else patch(present[i], node);
  });
  for (const node of present.slice(wanted.length)) node.remove();
  return element;
}

export function add(element, ...children) {
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) element.append(child);
  }
  return element;
}

function build(element, classes, rest) {
  element.classList.add(...classes.filter(Boolean));
  const properties = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return add(element, rest);
}

const tip = document.getElementById("tip");

export function showTip(event, ...content) {
  fill(tip, content).hidden = false;
  const { width, height } = tip.getBoundingClientRect();
  const above = event.clientY - height - 14;
  tip.style.left = `${Math.max(8, Math.min(event.clientX + 14, innerWidth - width - 8))}px`;
  tip.style.top = `${above < 8 ? event.clientY + 20 : above}px`;
}

export function hideTip() {
  tip.hidden = true;
}
