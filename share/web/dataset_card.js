// One image of the dataset, with its problems and its caption's editor.

import { address } from "./api.js";
import { button, h, show } from "./dom.js";
import { baseName } from "./format.js";

function framed({ path, digest, size, bucket, scaled, role }) {
  const [width, height] = bucket.map((side, axis) => `${(100 * side) / scaled[axis]}%`);
  const shape = { aspectRatio: size.join(" / "), [size[0] >= size[1] ? "width" : "height"]: "100%" };
  return h("div", { class: "square", title: path },
    h("div", { class: "frame", style: shape },
      h("img", { src: address("thumbnail", { path, digest }), alt: "", loading: "lazy" }),
      h("div", { class: "crop", style: { width, height } })),
    role && h("span", { class: "tag role" }, role));
}

function problemLine({ kind, detail, original }) {
  const lines = {
    no_caption: () => (detail ? "Empty caption" : "No caption"),
    cut_caption: () => `Cut: ${detail}`,
    too_small: () => `Too small: ${detail.replace(/(\d)x(\d)/g, "$1\u00a0×\u00a0$2")}`,
    duplicate: () => `Duplicate of ${baseName(original)}`,
    near_duplicate: () => `Near-duplicate of ${baseName(original)}`,
  };
  return h("p", { class: kind === "no_caption" ? "error" : "problem", title: original }, lines[kind]());
}

const marking = (text, part) => (part ? text.split(part).map((piece, index) => [index > 0 && h("mark", {}, part), piece]) : text);

/** What is typed is kept in `picture.typed`, so that it outlasts a change of filter. */
function editor(picture, save, close) {
  const area = h("textarea", { rows: 5, "aria-label": `Caption of ${baseName(picture.path)}`, oninput: () => Object.assign(picture, { typed: area.value }) });
  const fault = h("p", { class: "error", role: "alert" });
  const submit = button("Save caption", send, { class: "primary" });
  async function send() {
    submit.disabled = area.readOnly = true;
    await save(picture, area.value).then(close, (error) => show(fault, error.message));
    submit.disabled = area.readOnly = false;
  }
  area.value = picture.typed;
  area.onkeydown = (event) => {
    if (event.isComposing || area.readOnly) return;
    if (event.key === "Escape") close();
    if (event.key !== "Enter" || event.shiftKey) return;
    event.preventDefault();
    send();
  };
  return h("div", { class: "editor" }, area, fault, h("div", { class: "row" }, submit, button("Cancel", close)));
}

/**
 * What the model is given comes before the image, and the rejected image after it. `marked` is text that is about to be
 * replaced. The card's `redraw` shows a new caption.
 */
export function card(picture, save, marked) {
  const { path, repeats, moves, size, partners } = picture;
  const notes = [size.join(" × "), repeats === 0 && "validation", repeats > 1 && `${repeats} repeats`, moves && "random crop"];
  const rejected = partners.filter(({ role }) => role === "rejected");
  const own = { ...picture, role: partners.length > 0 && (rejected.length ? "liked" : "target") };
  const words = h("div", { class: "words" });

  function edit(typed) {
    // By the time that a caption is saved, the next may be being typed.
    const elsewhere = typed === undefined && document.activeElement !== document.body && !words.contains(document.activeElement);
    Object.assign(picture, { typed, was: picture.stored });
    redraw();
    if (!elsewhere) words.querySelector("textarea, button").focus();
  }
  function redraw() {
    const caption = marked ? picture.stored : picture.caption;
    show(words, picture.problems.map(problemLine),
      picture.typed === undefined
        ? [caption && h("p", { class: "caption" }, marking(caption, marked)), button(picture.stored ? "Edit caption" : "Add caption", () => edit(picture.stored ?? ""))]
        : editor(picture, save, () => edit(undefined)));
  }
  redraw();
  const item = h(
    "li",
    { class: partners.length ? "picture paired" : "picture" },
    h("div", { class: "beside" }, [...partners.filter((one) => !rejected.includes(one)), own, ...rejected].map(framed)),
    h("p", { class: "name", title: path }, baseName(path)),
    h("p", { class: "help" }, notes.filter(Boolean).join(" · ")),
    words,
  );
  return Object.assign(item, { redraw });
}
