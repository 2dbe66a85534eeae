// All runs, the queue among them, and the bin.

import { get, poll, post } from "./api.js";
import { comparison } from "./compare.js";
import { button, h, show, showChanged } from "./dom.js";
import { counted, number } from "./format.js";

const MOST_COMPARED = 5;
const compared = new Set();

export const runLink = (path) => `#run?${new URLSearchParams({ path })}`;

export const stateTag = (state) => h("span", { class: `tag state ${state}` }, state);

export const progressText = ({ step, updates }) => (updates ? `${number(step)} of ${number(updates)}` : "not begun");

function row(run, queue, changed) {
  const onchange = ({ target }) => {
    if (!target.checked) compared.delete(run.path);
    else if (compared.add(run.path).size > MOST_COMPARED) compared.delete([...compared][0]);
    changed();
  };
  return h(
    "li",
    {},
    h("input", { type: "checkbox", id: `compare-${run.path}`, checked: compared.has(run.path), "aria-label": `Compare ${run.name}`, onchange }),
    h("div", {}, h("a", { class: "name", id: `open-${run.path}`, href: runLink(run.path), title: run.path }, run.name), h("p", { class: "help" }, run.model)),
    h("div", {}, h("progress", { max: run.updates ?? 1, value: run.step, "aria-label": "Progress" }),
      h("p", { class: "help" }, run.state === "queued" ? `number ${queue.indexOf(run) + 1} in the queue` : progressText(run))),
    stateTag(run.state),
  );
}

function bin(removed, open, refresh) {
  const putBack = (run) => post("bin/restore", {}, { run }).then(refresh);
  return h("details", { class: "card bin", open },
    h("summary", {}, "Bin", h("span", { class: "tag" }, counted(removed.length, "run"))),
    h("ul", {}, removed.map(({ path, name, removed: when }) =>
      h("li", {},
        h("div", {}, h("p", { class: "name" }, name), h("p", { class: "help" }, `Removed ${new Date(1000 * when).toLocaleString()} · ${path}`)),
        button("Put back", () => putBack(path), { id: `restore-${path}`, "aria-label": `Put back ${name}` })))),
    h("p", { class: "help" }, "Gesso never empties the bin. To free the disk, delete these folders yourself."));
}

export function runsView(showsBin) {
  const [list, charts, removed] = [h("div", { class: "card" }), h("div", { id: "comparison" }), h("div")];
  async function refresh() {
    const [{ runs }, binned] = await Promise.all([get("runs"), get("bin")]);
    const queue = runs.filter((run) => run.state === "queued").sort((one, other) => one.since - other.since);
    showChanged(list, [runs, [...compared]], () =>
      runs.length ? h("ul", { class: "runs" }, runs.map((run) => row(run, queue, refresh)))
        : h("p", {}, "There are none yet. ", h("a", { href: "#new" }, "Start one"), ", here or from a terminal."));
    showChanged(removed, binned, () => binned.runs.length > 0 && bin(binned.runs, removed.firstChild?.open ?? showsBin, refresh));
    await compare([...compared].flatMap((path) => runs.filter((run) => run.path === path)), runs.length > 0);
  }

  // Whole runs are read only when one of them has changed.
  let latest;
  async function compare(ticked, hasRuns) {
    const state = JSON.stringify([ticked, hasRuns]);
    if (state === latest) return;
    latest = state;
    try {
      const paths = ticked.map(({ path }) => path);
      const [table, ...whole] = await Promise.all([paths.length && post("compare", { runs: paths }), ...paths.map((run) => get("run", { run }))]);
      if (state === latest) show(charts, hasRuns && comparison(whole, table));
    } catch (error) {
      latest = undefined;
      throw error;
    }
  }

  const view = h("div", {}, h("div", { class: "title" }, h("h1", {}, "Runs")), list, charts, removed);
  poll(view, refresh);
  return view;
}
