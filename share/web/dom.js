// Building elements. Text only ever becomes text nodes, so no caption, name or log can be read as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value !== undefined) element.setAttribute(name, value === true ? "" : value);
  }
  return show(element, children);
}

export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replaces an element's children. Lists are spread, and false, null and undefined are left out. */
export function show(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const shown = new WeakMap();

/** The same, but only if `data` has changed, so that polling does not take the focus or the scroll position. */
export function showChanged(element, data, build) {
  const text = JSON.stringify(data);
  if (shown.get(element) === text) return;
  shown.set(element, text);
  const focused = element.contains(document.activeElement) && document.activeElement.id;
  show(element, build());
  if (focused) document.getElementById(focused)?.focus();
}

export const button = (label, onclick, attributes = {}) => h("button", { type: "button", onclick, ...attributes }, label);

/** A control under its label. */
export const labelled = (label, control, help) =>
  h("div", { class: "field" }, h("label", { for: control.id }, label), h("div", { class: "row" }, control), h("p", { class: "help" }, help));

export const facts = (rows) =>
  h("dl", { class: "facts" }, rows.filter(Boolean).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));

/** Shows a message above every view, or hides the last one. */
export function notify(text = "") {
  Object.assign(document.getElementById("notice"), { textContent: text, hidden: !text });
}

/** A modal dialog, which is removed when it closes. */
export function openDialog(title, ...children) {
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() });
  show(dialog, h("div", { class: "row spread" }, h("h2", {}, title), button("Close", () => dialog.close())), children);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
