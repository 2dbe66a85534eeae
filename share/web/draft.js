// The settings in the form, by dotted keys such as "data.0.path". They last through a reload.
// What the user has chosen lies over what the server suggests, so a suggestion never replaces a choice.

const START = { "train.steps": { value: 1000 } };
// Setting one of a pair clears the other.
const PAIRS = [
  ["train.steps", "train.epochs"],
  ["train.accumulation", "train.global_batch"],
  ["scheduler.warmup_steps", "scheduler.warmup_share"],
];

// A field that was emptied is null here: its default is then the choice.
let chosen = JSON.parse(localStorage.getItem("draft")) ?? {};
// Each has a value and a reason. It is false for an imported or cloned config, whose defaults are meant.
let suggested = JSON.parse(localStorage.getItem("suggested")) ?? START;

function store() {
  localStorage.setItem("draft", JSON.stringify(chosen));
  localStorage.setItem("suggested", JSON.stringify(suggested));
}

const rival = (key) => PAIRS.find((pair) => pair.includes(key))?.find((one) => one !== key);

const isSet = (key) => (chosen[key] ?? null) !== null;

export const isChosen = (key) => key in chosen;

/** The value and the reason, if the key has one that is not the user's. */
export const suggestion = (key) => (isChosen(key) || isSet(rival(key)) ? undefined : suggested[key]);

export const read = (key) => chosen[key] ?? suggestion(key)?.value;

export const keys = () => Object.keys({ ...chosen, ...suggested });

export const takesSuggestions = () => Boolean(suggested);

export function suggest(values) {
  if (suggested) suggested = values;
  store();
}

/** undefined chooses its default. Gives the key that had to make way, if any. */
export function write(key, value) {
  const other = value === undefined ? undefined : rival(key);
  delete chosen[other];
  chosen[key] = value ?? null;
  store();
  return other;
}

export function forget(key) {
  delete chosen[key];
  store();
}

// The tables that repeat, each with how many a config has at least.
export const LEAST = { data: 1, embeddings: 0 };

export const countOf = (name) =>
  Math.max(LEAST[name], ...Object.keys(chosen).filter((key) => key.startsWith(`${name}.`)).map((key) => Number(key.split(".")[1]) + 1));

export function remove(name, index) {
  chosen = Object.fromEntries(Object.entries(chosen).flatMap(([key, value]) => {
    const [table, number, ...rest] = key.split(".");
    if (table !== name || Number(number) < index) return [[key, value]];
    return Number(number) === index ? [] : [[[table, number - 1, ...rest].join("."), value]];
  }));
  store();
}

function asTables(wanted) {
  const root = { model: {} };
  for (const name of Object.keys(LEAST).filter(countOf)) root[name] = Array.from({ length: countOf(name) }, () => ({}));
  for (const key of wanted.filter((one) => read(one) !== undefined)) {
    const names = key.split(".");
    if (names[0] in LEAST && Number(names[1]) >= countOf(names[0])) continue;
    const last = names.pop();
    names.reduce((table, name) => (table[name] ??= {}), root)[last] = read(key);
  }
  return root;
}

/** As the tables of a config. */
export const settings = () => asTables(keys());

/** The same, without the suggestions. */
export const choices = () => asTables(Object.keys(chosen));

/** From the tables of a config, or back to the start. */
export function replace(tables) {
  const flatten = (value, key) =>
    typeof value === "object" && (!Array.isArray(value) || key in LEAST)
      ? Object.entries(value).flatMap(([name, inner]) => flatten(inner, key ? `${key}.${name}` : name))
      : [[key, value]];
  chosen = tables ? Object.fromEntries(flatten(tables, "")) : {};
  suggested = !tables && START;
  store();
}
