// Finds a setting by its name, its help, or another trainer's name for it.

import { button, h, show } from "./dom.js";

const MOST_SHOWN = 8;

/** Each option once, by its key without an index. One of a plugin has the plugins that declare it. */
function index(tables) {
  const found = new Map([["sample.prompts", { help: "What to draw as the run goes on" }]]);
  for (const [table, { options, plugins, selector }] of Object.entries(tables)) {
    for (const { name, help } of options) found.set(`${table}.${name}`, { help });
    for (const [plugin, own] of Object.entries(plugins)) {
      for (const { name, help } of own.options) {
        const key = `${table}.${name}`;
        if (!found.has(key)) found.set(key, { help, selector: `${table}.${selector}`, plugins: [] });
        found.get(key).plugins?.push(plugin);
      }
    }
  }
  return found;
}

/** A name may be a shell's pattern. */
const fits = (name, word) => new RegExp(`^${name.replace(/[.+^$(){}|\\]/g, "\\$&").replaceAll("*", ".*").replaceAll("?", ".").replaceAll("[!", "[^")}$`).test(word);

/** The best first: whole names, then parts of ours, parts of others', the help, and what has no setting here. */
function matches(options, otherNames, typed) {
  const word = typed.replace(/^-+/, "").replace(/[- ]/g, "_");
  const isKnown = otherNames.some(({ name }) => name.toLowerCase() === word);
  const ranked = [];
  for (const [key, { help }] of options) {
    const rank = [key === word || key.endsWith(`.${word}`), false, key.includes(word), false, help.toLowerCase().includes(typed)].indexOf(true);
    if (rank >= 0) ranked.push({ rank, key });
  }
  for (const other of otherNames) {
    const name = other.name.toLowerCase();
    const rank = [false, name === word, false, name.includes(word) || (!isKnown && fits(name, word))].indexOf(true);
    if (rank >= 0) ranked.push(...(other.keys.length ? other.keys : [undefined]).map((key) => ({ rank: key || rank === 1 ? rank : 5, key, other })));
  }
  const best = new Map();
  for (const match of ranked.sort((one, other) => one.rank - other.rank)) {
    const what = match.key ?? match.other.note;
    if (!best.has(what)) best.set(what, match);
  }
  return [...best.values()];
}

/** Gives the box, and the list of its results. `controlOf` finds a key's control in the form, if it is there. */
export function settingSearch({ tables, other_names }, controlOf) {
  const options = index(tables);
  const results = h("ul", { id: "found", class: "card found", hidden: true, "aria-label": "Settings found" });

  function goTo(control) {
    box.value = "";
    results.hidden = true;
    control.closest("details")?.setAttribute("open", "");
    control.focus({ preventScroll: true });
    control.scrollIntoView({ block: "center" });
  }

  function result({ key, other }) {
    const { help, selector, plugins } = options.get(key) ?? {};
    const own = key && controlOf(key);
    const control = own || (selector && controlOf(selector));
    const name = h("code", {}, key ?? other.name);
    return h("li", {},
      control ? button(name, () => goTo(control)) : name,
      h("div", {},
        other && h("p", {}, key ? [h("code", {}, other.name), " in "] : "In ", other.trainers.join(", "), other.note && ` (${other.note})`),
        h("p", { class: "help" }, help, !own && plugins && ` (once ${selector} is ${plugins.join(", ")})`)));
  }

  function oninput() {
    const typed = box.value.trim().toLowerCase();
    const found = typed ? matches(options, other_names, typed) : [];
    results.hidden = !typed;
    const note = found.length ? `${found.length - MOST_SHOWN} more. Type more of the name.` : "No setting has that name, here or in another trainer.";
    show(results, found.slice(0, MOST_SHOWN).map(result), (!found.length || found.length > MOST_SHOWN) && h("li", { class: "help" }, note));
  }

  const onkeydown = ({ key }) => key === "Enter" && !results.hidden && results.querySelector("button")?.click();
  const box = h("input", { id: "find", type: "search", placeholder: "Find a setting, e.g. network_dim", "aria-label": "Find a setting", oninput, onkeydown });
  return [box, results];
}
