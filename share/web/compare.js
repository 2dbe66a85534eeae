// Several runs side by side: what differs, how they did, and their curves.

import { chart, smoothed } from "./chart.js";
import { h } from "./dom.js";
import { bytes, duration, number } from "./format.js";

// Each has a label, and how a run's value is written.
const RESULTS = {
  step: ["Steps done", number],
  loss: ["Loss", number],
  holdout_loss: ["Last validation loss", number],
  lowest_holdout_loss: ["Lowest validation loss", (loss, run) => `${number(loss)} at ${number(run.lowest_holdout_step)}`],
  seconds: ["Time", duration],
  seconds_per_update: ["Seconds a step", number],
  peak_bytes: ["Peak memory", bytes],
};

const NOTHING = "–";

const written = (value) => (value === null ? NOTHING : typeof value === "string" ? value : JSON.stringify(value));

function table({ runs, settings }) {
  const row = (label, cells) => h("tr", {}, h("th", { scope: "row" }, label), cells.map((cell) => h("td", {}, cell)));
  const group = (title, rows) => h("tbody", {}, h("tr", {}, h("th", { scope: "rowgroup", colspan: runs.length + 1 }, title)), rows);
  const differing = Object.entries(settings).map(([key, values]) => row(h("code", {}, key), values.map(written)));
  const results = Object.entries(RESULTS).filter(([key]) => runs.some((run) => run[key] !== null))
    .map(([key, [label, format]]) => row(label, runs.map((run) => (run[key] === null ? NOTHING : format(run[key], run)))));
  return h("table", { class: "differences" },
    h("thead", {}, h("tr", {}, h("td"), runs.map(({ name }, colour) => h("th", { scope: "col", class: `colour-${colour}`, style: { width: `${76 / runs.length}%` } }, name)))),
    runs.length > 1 && group(differing.length ? "Settings that differ" : "No setting differs", differing),
    group("Results", results));
}

/** `runs` have their curves, and `compared` is what `gesso compare` says of them. */
export function comparison(runs, compared) {
  if (!runs.length) return h("p", { class: "help" }, "Tick runs to compare their settings, results and curves.");
  const series = (key, shape = (points) => points) =>
    runs.map((run, colour) => ({ points: shape(run.curves[key]), label: compared.runs[colour].name, colour, dots: key === "holdout_loss" }));
  return [
    h("div", { class: "card" }, h("div", { class: "scrolls" }, table(compared))),
    h("div", { class: "card stack" },
      chart("Loss, smoothed", series("loss", smoothed), { height: 240 }),
      runs.some((run) => run.curves.holdout_loss.length) && chart("Validation loss", series("holdout_loss")),
      chart("Learning rate", series("lr"), { fromZero: true, height: 130 })),
  ];
}
