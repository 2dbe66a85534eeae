// One control for one declared option.

import { button, h } from "./dom.js";
import * as draft from "./draft.js";
import { pickPath } from "./picker.js";

const asText = (value) => (Array.isArray(value) ? value.join(", ") : String(value ?? ""));

const promptOf = (entry) => entry.prompt ?? entry;

/** What does not parse stays text, so that the plan can say what is wrong with it. */
function parse(text, { type, list }) {
  const numeric = (part) => (part !== "" && Number.isFinite(Number(part)) ? Number(part) : part);
  const parts = () => (list ? text.replace(/^\[|\]$/g, "") : text).split(",").map((part) => part.trim()).filter(Boolean);
  if (text === "") return undefined;
  if (type === "boolean") return text === "auto" ? text : text === "true";
  if (type === "numbers" || (list && parts().length > 1)) return parts().map(numeric);
  if (type === "texts" || type === "paths") return parts();
  return ["integer", "number", "interval"].includes(type) ? numeric(list ? (parts()[0] ?? text) : text) : text;
}

function select(key, option, set) {
  const words = option.type === "boolean" ? [...option.words, "true", "false"] : option.words;
  const current = asText(draft.read(key) ?? option.default);
  const names = option.type === "boolean" ? { true: "yes", false: "no" } : {};
  return h(
    "select",
    { onchange: ({ target }) => set(target.value === asText(option.default) ? undefined : parse(target.value, option)) },
    [...new Set([...words, current])].map((word) => h("option", { value: word, selected: word === current }, names[word] ?? word)),
  );
}

/** Imported prompts have sizes and seeds of their own, which they keep while their text stays. */
function prompts(key, set) {
  let given = draft.read(key) ?? [];
  const onfocus = () => {
    given = draft.read(key) ?? [];
  };
  const oninput = ({ target }) => {
    const unused = [...given];
    const entries = target.value.split("\n").filter((line) => line.trim()).map((line) => {
      const index = unused.findIndex((entry) => promptOf(entry) === line);
      return index < 0 ? line : unused.splice(index, 1)[0];
    });
    set(entries.length ? entries : undefined);
  };
  return h("textarea", { rows: 3, onfocus, oninput }, given.map(promptOf).join("\n"));
}

function reasonFor(key) {
  const reason = draft.suggestion(key)?.reason ?? "";
  return reason.charAt(0).toUpperCase() + reason.slice(1);
}

function control(key, option, set) {
  if (option.type === "prompts") return prompts(key, set);
  if (option.type === "boolean" || (option.type === "text" && option.words.length)) return select(key, option, set);
  return h("input", {
    value: asText(draft.read(key)),
    placeholder: asText(option.default),
    spellcheck: "false",
    autocomplete: "off",
    oninput: ({ target }) => set(parse(target.value.trim(), option)),
  });
}

/** Brings a field up to date with what is suggested for it. One that the user has set is left alone. */
export function showSuggestion(key, option) {
  const [input, why] = [document.getElementById(key), document.getElementById(`${key}-why`)];
  if (!input) return;
  why.textContent = reasonFor(key);
  if (draft.isChosen(key)) return;
  const value = draft.read(key) ?? (input.tagName === "SELECT" ? option.default : undefined);
  const text = option.type === "prompts" ? (value ?? []).map(promptOf).join("\n") : asText(value);
  if (input.value === text) return;
  input.value = text;
  if (document.activeElement === input) input.select?.(); // so that typing replaces it
}

/** `changed` hears of each edit. Without a `label`, the option's own name is shown. */
export function field(key, option, changed, label) {
  const set = (value) => {
    const cleared = document.getElementById(draft.write(key, value));
    if (cleared) cleared.value = "";
    why.textContent = "";
    changed(key);
  };
  const why = h("p", { id: `${key}-why`, class: "help why" }, reasonFor(key));
  const input = control(key, option, set);
  input.id = key;
  input.setAttribute("aria-describedby", `${key}-error ${key}-why ${key}-help`);
  const browse = () =>
    pickPath(option.type === "paths" ? "" : input.value, (path) => {
      input.value = option.type === "paths" && input.value ? `${input.value}, ${path}` : path;
      set(option.type === "paths" ? [...[draft.read(key) ?? []].flat(), path] : path);
    });
  return h(
    "div",
    { class: `field ${option.type}` },
    h("label", { for: key, title: `${key}: ${option.help}` }, label ?? h("code", {}, option.name)),
    h("div", { class: "row" }, input, option.type.startsWith("path") && button("Browse", browse, { "aria-label": `Browse for ${key}` })),
    h("p", { id: `${key}-error`, class: "error", role: "alert" }),
    why,
    h("p", { id: `${key}-help`, class: "help" }, option.help),
  );
}
