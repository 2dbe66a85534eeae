// All runs, the queue among them, and the chosen ones on one chart.

import { get, poll } from "./api.js";
import { chart, smoothed } from "./chart.js";
import { h, showChanged } from "./dom.js";
import { number } from "./format.js";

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

function comparison(runs) {
  if (!runs.length) return h("p", { class: "help" }, "Tick runs to see them on one chart.");
  const series = (key, shape = (points) => points) =>
    runs.map((run, colour) => ({ points: shape(run.curves[key]), label: run.name, colour, dots: key === "holdout_loss" }));
  return h("div", { class: "card stack" },
    chart("Loss, smoothed", series("loss", smoothed), { height: 240 }),
    runs.some((run) => run.curves.holdout_loss.length) && chart("Validation loss", series("holdout_loss")),
    chart("Learning rate", series("lr"), { fromZero: true, height: 130 }));
}

export function runsView() {
  const [list, charts] = [h("div", { class: "card" }), h("div", { id: "comparison" })];
  async function refresh() {
    const { runs } = await get("runs");
    const queue = runs.filter((run) => run.state === "queued").sort((one, other) => one.since - other.since);
    showChanged(list, [runs, [...compared]], () =>
      runs.length ? h("ul", { class: "runs" }, runs.map((run) => row(run, queue, refresh)))
        : h("p", {}, "There are none yet. ", h("a", { href: "#new" }, "Start one"), ", here or from a terminal."));
    const chosen = await Promise.all([...compared].filter((path) => runs.some((run) => run.path === path)).map((run) => get("run", { run })));
    showChanged(charts, [runs.length > 0, chosen.map(({ path, step }) => [path, step])], () => runs.length > 0 && comparison(chosen));
  }
  const view = h("div", {}, h("div", { class: "title" }, h("h1", {}, "Runs")), list, charts);
  poll(view, refresh);
  return view;
}
