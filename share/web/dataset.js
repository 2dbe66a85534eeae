// The form's images, by bucket.

import { address, post } from "./api.js";
import { button, h, show } from "./dom.js";
import * as draft from "./draft.js";
import { baseName, counted } from "./format.js";

const AT_A_TIME = 24;

function framed({ path, digest, size, bucket, scaled, role }) {
  const [width, height] = bucket.map((side, axis) => `${(100 * side) / scaled[axis]}%`);
  const shape = { aspectRatio: size.join(" / "), [size[0] >= size[1] ? "width" : "height"]: "100%" };
  return h("div", { class: "square", title: path },
    h("div", { class: "frame", style: shape },
      h("img", { src: address("thumbnail", { path, digest }), alt: "", loading: "lazy" }),
      h("div", { class: "crop", style: { width, height } })),
    role && h("span", { class: "tag role" }, role));
}

/** What the model is given comes before the image, and the rejected image after it. */
function card(picture) {
  const { path, caption, has_caption, repeats, moves, size, scaled, partners } = picture;
  const notes = [size.join(" × "), repeats === 0 && "validation", repeats > 1 && `${repeats} repeats`, scaled[0] > size[0] && "enlarged", moves && "random crop"];
  const rejected = partners.filter(({ role }) => role === "rejected");
  const own = { ...picture, role: partners.length > 0 && (rejected.length ? "liked" : "target") };
  return h(
    "li",
    { class: partners.length ? "picture paired" : "picture" },
    h("div", { class: "beside" }, [...partners.filter((one) => !rejected.includes(one)), own, ...rejected].map(framed)),
    h("p", { class: "name", title: path }, baseName(path)),
    h("p", { class: "help" }, notes.filter(Boolean).join(" · ")),
    caption ? h("p", { class: "caption" }, caption) : h("p", { class: "error" }, has_caption ? "Empty caption" : "No caption"),
  );
}

/** A long list is built as it is asked for. */
function paged(title, items, list, build) {
  const more = button("", next);
  function next() {
    list.append(...items.slice(list.children.length, list.children.length + AT_A_TIME).map(build));
    more.textContent = `Show more (${items.length - list.children.length} left)`;
    more.hidden = list.children.length === items.length;
  }
  next();
  return h("section", { class: "card" }, h("h2", {}, title), list, more);
}

function sections({ pictures, excluded }, words) {
  const buckets = new Map();
  for (const picture of pictures) {
    if (!`${baseName(picture.path)} ${picture.caption}`.toLowerCase().includes(words)) continue;
    const name = picture.bucket.join(" × ");
    if (!buckets.has(name)) buckets.set(name, []);
    buckets.get(name).push(picture);
  }
  const reason = ({ path, reason: why }) => h("li", {}, h("span", { class: "name", title: path }, baseName(path) || path), `: ${why}`);
  return [
    excluded.length > 0 && !words && paged(`${counted(excluded.length, "file")} excluded or damaged`, excluded, h("ul", { class: "excluded" }), reason),
    [...buckets].sort((one, other) => other[1].length - one[1].length)
      .map(([name, own]) => paged(`${name} · ${counted(own.length, "image")}`, own, h("ul", { class: "pictures" }), card)),
    buckets.size === 0 && h("p", { class: "help" }, "No name or caption has those words."),
  ];
}

export function datasetView() {
  const body = h("div", {}, h("p", { class: "help", role: "status" }, "Reading the images…"));
  const search = h("input", { type: "search", placeholder: "Search names and captions", "aria-label": "Search names and captions" });
  const heading = h("h1", {}, "Dataset");
  if (!draft.read("model.path") || !draft.read("data.0.path")) {
    show(body, h("p", { class: "card" }, "Choose a model and images under ", h("a", { href: "#new" }, "New run"), " first."));
  } else {
    post("dataset", draft.settings()).then(
      (dataset) => {
        heading.append(h("span", { class: "tag" }, counted(dataset.pictures.length, "image")));
        search.oninput = () => show(body, sections(dataset, search.value.trim().toLowerCase()));
        search.oninput();
      },
      (error) => show(body, h("p", { class: "refusal" }, error.message)),
    );
  }
  return h("div", {}, h("div", { class: "row spread title" }, heading, search), body);
}
