// The form's images, by bucket or by problem, and changes to their captions.

import { post } from "./api.js";
import { card } from "./dataset_card.js";
import { button, h, show } from "./dom.js";
import * as draft from "./draft.js";
import { baseName, counted } from "./format.js";

const AT_A_TIME = 24;
const FILTERS = { all: "All", no_caption: "No caption", cut_caption: "Cut caption", too_small: "Too small", duplicate: "Duplicate", near_duplicate: "Near-duplicate" };

const problemOf = (picture, kind) => picture.problems.find((problem) => problem.kind === kind);

/** A long list is built as it is asked for. */
function paged(items, list, build) {
  const more = button("", next, { class: "more" });
  function next() {
    list.append(...items.slice(list.children.length, list.children.length + AT_A_TIME).map(build));
    more.textContent = `Show more (${items.length - list.children.length} left)`;
    more.hidden = list.children.length === items.length;
  }
  next();
  return [list, more];
}

const section = (title, contents) => h("section", { class: "card" }, h("h2", {}, title), contents);

function grouped(pictures, keyOf) {
  const groups = new Map();
  for (const picture of pictures) {
    const key = keyOf(picture);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(picture);
  }
  return [...groups];
}

class View {
  pictures = new Map();
  cards = new Map();
  filter = "all";
  busy = false;

  tag = h("span", { class: "tag", hidden: true });
  search = h("input", { type: "search", placeholder: "Search names and captions", "aria-label": "Search names and captions", oninput: () => this.showImages() });
  filters = Object.keys(FILTERS).map((kind) => button("", () => this.choose(kind), { value: kind }));
  opener = button("Replace…", () => this.toggleReplacing(), { "aria-expanded": "false" });
  undoButton = button("Undo", () => this.change("undo", { id: this.last.id }));
  oldText = h("input", { id: "replace-old", oninput: () => this.choose("all") });
  newText = h("input", { id: "replace-new", placeholder: "Nothing" });
  replaceButton = h("button", { class: "primary" });
  replacing = h("form", { class: "card replacing", hidden: true, onsubmit: (event) => this.replace(event) },
    h("label", {}, "Replace exactly", this.oldText), h("label", {}, "With", this.newText), this.replaceButton);
  tools = h("div", { class: "row spread tools", hidden: true },
    h("div", { class: "row filters", role: "group", "aria-label": "Problems" }, this.filters), h("div", { class: "row" }, this.opener, this.undoButton));
  status = h("p", { id: "caption-status", role: "status" });
  body = h("div", {}, h("p", { class: "help", role: "status" }, "Reading the images…"));
  element = h("div", {}, h("div", { class: "row spread title" }, h("h1", {}, "Dataset", this.tag), this.search), this.tools, this.replacing, this.status, this.body);

  settings = draft.settings();

  /** Editors that are open stay so. */
  async load() {
    const { pictures, excluded, warning, undo } = await post("dataset", this.settings);
    const old = this.pictures;
    this.pictures = new Map(pictures.map((picture) => [picture.path, Object.assign(old.get(picture.path) ?? {}, picture)]));
    Object.assign(this, { excluded, warning, last: undo });
    show(this.tag, counted(pictures.length, "image"));
    this.tag.hidden = this.tools.hidden = false;
  }

  where(test) {
    return [...this.pictures.values()].filter(test);
  }

  withProblem(kind) {
    return this.where((picture) => kind === "all" || problemOf(picture, kind));
  }

  get marked() {
    return this.replacing.hidden ? "" : this.oldText.value;
  }

  choose(kind) {
    this.filter = kind;
    this.showTools();
    this.showImages();
  }

  toggleReplacing() {
    this.replacing.hidden = !this.replacing.hidden;
    this.opener.ariaExpanded = String(!this.replacing.hidden);
    this.search.value = "";
    this.choose("all");
    this.oldText.focus();
  }

  say(text, failed = false) {
    Object.assign(this.status, { textContent: text, className: failed ? "refusal" : "help" });
  }

  showTools() {
    for (const one of this.filters) {
      const count = this.withProblem(one.value).length;
      show(one, `${FILTERS[one.value]} `, h("span", { class: "count" }, count.toLocaleString("en")));
      Object.assign(one, { ariaPressed: String(one.value === this.filter), disabled: count === 0 && one.value !== this.filter });
    }
    const { marked } = this;
    const matches = this.where(({ stored }) => marked && stored?.includes(marked)).length;
    Object.assign(this.replaceButton, { textContent: `Replace in ${counted(matches, "caption")}`, disabled: this.busy || matches === 0 });
    Object.assign(this.undoButton, { title: this.last ? `Undo ${this.last.what}` : "", disabled: this.busy || !this.last });
  }

  showImages() {
    if (this.tools.hidden) return;
    const { filter, marked } = this;
    const words = this.search.value.trim().toLowerCase();
    const found = this.withProblem(filter).filter(({ path, caption, stored }) => `${baseName(path)} ${caption}`.toLowerCase().includes(words) && (stored ?? "").includes(marked));
    this.cards.clear();
    const build = (picture) => this.cards.set(picture.path, card(picture, (one, text) => this.save(one, text), marked)).get(picture.path);
    const cards = (pictures) => paged(pictures, h("ul", { class: "pictures" }), build);
    const reason = ({ path, reason: why }) => h("li", {}, h("span", { class: "name", title: path }, baseName(path) || path), `: ${why}`);
    const sections = filter.endsWith("duplicate")
      ? paged(grouped(found, (picture) => problemOf(picture, filter).original), h("div", { class: "alike" }),
          ([original, own]) => section(`${baseName(original)} and ${counted(own.length, FILTERS[filter].toLowerCase())}`, cards([this.pictures.get(original), ...own])))
      : grouped(found, ({ bucket }) => bucket.join(" × "))
          .sort((one, other) => other[1].length - one[1].length)
          .map(([name, own]) => section(`${name} · ${counted(own.length, "image")}`, cards(own)));
    show(this.body,
      this.warning && h("p", { class: "card warning" }, this.warning),
      this.excluded.length > 0 && filter === "all" && !words && !marked &&
        section(`${counted(this.excluded.length, "file")} excluded or damaged`, paged(this.excluded, h("ul", { class: "excluded" }), reason)),
      found.length > 0 ? sections : h("p", { class: "help" }, words || marked ? "No name or caption has those words." : "No image has this problem now."));
  }

  /** The cards stay where they are, so that the next one does not move under the pointer. */
  async save(picture, text) {
    const { dataset, path, was } = picture;
    const { pictures, undo } = await post("captions/edit", { settings: this.settings, dataset, path, was, text }).catch(async (error) => {
      if (error.status !== 409) throw error;
      await this.load();
      this.showTools();
      picture.was = picture.stored;
      throw new Error(`Meanwhile the caption was ${picture.stored === null ? "deleted" : `changed to “${picture.stored}”`}. Save again to put yours in its place.`);
    });
    for (const changed of pictures.filter((one) => this.pictures.has(one.path))) {
      const own = this.pictures.get(changed.path);
      Object.assign(own, changed, { problems: [...changed.problems, ...own.problems.filter(({ kind }) => !kind.endsWith("_caption"))] });
      if (own !== picture) this.cards.get(own.path)?.redraw();
    }
    this.last = undo;
    const others = pictures.filter((one) => one.path !== path).map((one) => baseName(one.path));
    this.say(`Saved the caption of ${baseName(path)}${others.length ? `, which is also that of ${others.join(", ")}` : ""}.`);
    this.showTools();
  }

  replace(event) {
    event.preventDefault();
    return this.change("replace", { old: this.oldText.value, new: this.newText.value });
  }

  async change(action, request) {
    this.busy = true;
    this.showTools();
    this.say("Changing the captions…");
    try {
      const { message, error } = await post(`captions/${action}`, { settings: this.settings, ...request }).catch((failure) => ({ error: failure.message }));
      if (!error) this.oldText.value = "";
      await this.load().finally(() => this.say(error ?? message, Boolean(error)));
    } finally {
      this.busy = false;
      this.choose(this.filter);
    }
  }
}

export function datasetView() {
  const view = new View();
  if (!draft.read("model.path") || !draft.read("data.0.path")) {
    show(view.body, h("p", { class: "card" }, "Choose a model and images under ", h("a", { href: "#new" }, "New run"), " first."));
  } else {
    view.load().then(() => view.choose("all"), (error) => show(view.body, h("p", { class: "refusal" }, error.message)));
  }
  return view.element;
}
