// The form, generated from the options that the host and the plugins declare.

import { button, h, show } from "./dom.js";
import * as draft from "./draft.js";
import { field, showSuggestion } from "./field.js";

const FIRST = {
  "What to train": { "model.path": "Model", "data.0.path": "Images", "data.0.trigger": "Trigger phrase", "data.0.resolution": "Resolutions", "output.name": "Name" },
  "How": {
    "adapter.name": "Adapter",
    "adapter.rank": "Rank",
    "train.batch_size": "Batch size",
    "train.steps": "Steps",
    "train.epochs": "Or epochs",
    "optimizer.lr": "Learning rate",
    "optimizer.name": "Optimizer",
    "scheduler.name": "Schedule",
    "memory.quantize": "Quantise",
    "sample.prompts": "Sample prompts",
  },
};
const PROMPTS = { name: "prompts", type: "prompts", help: "One a line. They are drawn at every export" };

/** The host's options, and those of the chosen plugin. While that is "auto", those of all. */
function optionsOf(name, table) {
  if (!table.selector) return name === "sample" ? [...table.options, PROMPTS] : table.options;
  const selector = table.options.find((option) => option.name === table.selector);
  const plugin = table.plugins[draft.read(`${name}.${selector.name}`) ?? selector.default];
  const choice = { ...selector, words: [...new Set([selector.default, ...Object.keys(table.plugins)])], help: plugin?.summary ?? selector.help };
  const own = (plugin ? [plugin] : Object.values(table.plugins)).flatMap((one) => one.options);
  return [...table.options.map((option) => (option === selector ? choice : option)), ...own];
}

/** Tables and datasets, each with its options by dotted keys. */
function sections(tables) {
  return Object.entries(tables).flatMap(([name, table]) => {
    const prefixes = table.repeats ? Array.from({ length: draft.countOf(name) }, (_, index) => `${name}.${index}`) : [name];
    return prefixes.map((prefix) => [prefix, new Map(optionsOf(name, table).map((option) => [`${prefix}.${option.name}`, option]))]);
  });
}

function titleOf(prefix) {
  const [name, index] = prefix.split(".");
  return index ? `${name === "data" ? "Dataset" : "Embedding"} ${Number(index) + 1}` : name[0].toUpperCase() + name.slice(1);
}

const others = (options) => [...options].filter(([key]) => !Object.values(FIRST).some((group) => key in group));

function countTag(options) {
  const count = others(options).filter(([key, option]) => draft.read(key) !== undefined && draft.read(key) !== option.default).length;
  return count > 0 && h("span", { class: "tag" }, `${count} set`);
}

export class Form {
  element = h("form", { onsubmit: (event) => event.preventDefault() });
  #tables;
  #changed;

  constructor(tables, changed) {
    this.#tables = tables;
    this.#changed = changed;
    this.render();
  }

  #edited = (key) => {
    const name = key.split(".")[0];
    if (key === `${name}.${this.#tables[name].selector}`) {
      // The last plugin's options would be refused by this one.
      const known = new Map(sections(this.#tables)).get(name);
      for (const old of draft.keys()) if (old.startsWith(`${name}.`) && !known.has(old)) draft.forget(old);
      this.render();
      document.getElementById(key).focus();
    }
    this.#changed();
  };

  #changeTables(change) {
    change();
    this.render();
    this.#changed();
  }

  #adding(label, name, firstKey) {
    return button(label, () => this.#changeTables(() => draft.write(`${name}.${draft.countOf(name)}.${firstKey}`, "")));
  }

  #more(prefix, options, open) {
    const [name, index] = prefix.split(".");
    return h(
      "details",
      { id: `more-${prefix}`, open: open.has(`more-${prefix}`) },
      h("summary", {}, titleOf(prefix), h("span", { id: `count-${prefix}` }, countTag(options))),
      h("div", { class: "fields" }, others(options).map(([key, option]) => field(key, option, this.#edited))),
      index &&
        h(
          "div",
          { class: "row actions" },
          name === "data" && this.#adding("Add a dataset", name, "path"),
          draft.countOf(name) > draft.LEAST[name] && button("Remove this one", () => this.#changeTables(() => draft.remove(name, Number(index)))),
        ),
      name === "adapter" && h("div", { class: "row actions" }, this.#adding("Add an embedding", "embeddings", "token")),
    );
  }

  render() {
    const open = new Set([...this.element.querySelectorAll("details[open]")].map((details) => details.id));
    const all = sections(this.#tables);
    const options = new Map(all.flatMap(([, own]) => [...own]));
    const first = Object.entries(FIRST).map(([title, labels]) =>
      h("section", { class: "card" }, h("h2", {}, title),
        h("div", { class: "fields" }, Object.entries(labels).map(([key, label]) => field(key, options.get(key), this.#edited, label)))),
    );
    show(this.element, first, h("section", { class: "card" }, h("h2", {}, "All other settings"), all.map(([prefix, own]) => this.#more(prefix, own, open))));
  }

  /** Fills in what the server suggests, wherever the user has not chosen. */
  suggest(values) {
    const plugins = () => Object.entries(this.#tables).map(([name, { selector }]) => draft.read(`${name}.${selector}`)).join();
    const before = plugins();
    draft.suggest(values);
    if (plugins() !== before) {
      const focused = document.activeElement.id;
      this.render();
      document.getElementById(focused)?.focus({ preventScroll: true });
    }
    for (const [prefix, options] of sections(this.#tables)) {
      for (const [key, option] of options) showSuggestion(key, option);
      const count = document.getElementById(`count-${prefix}`);
      if (count) show(count, countTag(options));
    }
  }

  /** For a key without an index, that of the first dataset or embedding. */
  controlOf(key) {
    const [name, ...rest] = key.split(".");
    return document.getElementById(this.#tables[name]?.repeats ? [name, 0, ...rest].join(".") : key);
  }

  /** Puts a refusal at the field of its key, or else at the first one that it names. Returns that field's control. */
  showError(message = "", key = "") {
    for (const note of this.element.querySelectorAll(".error")) note.textContent = "";
    for (const input of this.element.querySelectorAll("[aria-invalid]")) input.ariaInvalid = null;
    const named = message.match(/[a-z]+(\.\w+)+/g) ?? [];
    const candidates = [key, key.replace(/\.\d+(\.\w+)?$/, ""), /^The data/.test(message) && "data.0.path", ...named];
    const input = candidates.map((id) => id && document.getElementById(id)).find((one) => one && this.element.contains(one));
    if (!input) return null;
    input.ariaInvalid = "true";
    document.getElementById(`${input.id}-error`).textContent = message;
    input.closest("details")?.setAttribute("open", "");
    return input;
  }
}
