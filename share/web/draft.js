// The settings in the form, by dotted keys such as "data.0.path". They last through a reload.

const START = { "train.steps": 1000 };
// Setting one of a pair clears the other.
const PAIRS = [
  ["train.steps", "train.epochs"],
  ["train.accumulation", "train.global_batch"],
  ["scheduler.warmup_steps", "scheduler.warmup_share"],
];

let values = JSON.parse(localStorage.getItem("draft")) ?? { ...START };

const store = () => localStorage.setItem("draft", JSON.stringify(values));

export const read = (key) => values[key];

export const keys = () => Object.keys(values);

/** undefined returns it to its default. Gives the key that had to make way, if any. */
export function write(key, value) {
  const other = value === undefined ? undefined : PAIRS.find((pair) => pair.includes(key))?.find((one) => one !== key);
  delete values[other];
  if (value === undefined) delete values[key];
  else values[key] = value;
  store();
  return other;
}

// The tables that repeat, each with how many a config has at least.
export const LEAST = { data: 1, embeddings: 0 };

export const countOf = (name) =>
  Math.max(LEAST[name], ...keys().filter((key) => key.startsWith(`${name}.`)).map((key) => Number(key.split(".")[1]) + 1));

export function remove(name, index) {
  const all = settings();
  all[name].splice(index, 1);
  replace(all);
}

/** As the tables of a config. */
export function settings() {
  const root = { model: {} };
  for (const name of Object.keys(LEAST).filter(countOf)) root[name] = Array.from({ length: countOf(name) }, () => ({}));
  for (const [key, value] of Object.entries(values)) {
    const names = key.split(".");
    const last = names.pop();
    names.reduce((table, name) => (table[name] ??= {}), root)[last] = value;
  }
  return root;
}

/** From the tables of a config, or back to the start. */
export function replace(tables) {
  const flatten = (value, key) =>
    typeof value === "object" && (!Array.isArray(value) || key in LEAST)
      ? Object.entries(value).flatMap(([name, inner]) => flatten(inner, key ? `${key}.${name}` : name))
      : [[key, value]];
  values = tables ? Object.fromEntries(flatten(tables, "")) : { ...START };
  store();
}
