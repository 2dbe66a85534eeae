// One run, live.

import { get, poll } from "./api.js";
import { chart, smoothed } from "./chart.js";
import { facts, h, show, showChanged } from "./dom.js";
import { exportsCard } from "./exports.js";
import { bytes, duration, number } from "./format.js";
import { gridCard } from "./grid.js";
import { runActions } from "./run_actions.js";
import { progressText, stateTag } from "./runs.js";
import { sampleTable } from "./samples.js";

// On a GPU, the budget counts all that the allocator holds.
const memory = (curves) => (curves.reserved_bytes.length > 0 ? curves.reserved_bytes : curves.peak_bytes);

function figures(run) {
  const recent = run.curves.seconds.slice(-10);
  const seconds = recent.reduce((sum, [, value]) => sum + value, 0) / recent.length;
  const peak = memory(run.curves).at(-1)?.[1];
  return [
    h("progress", { max: run.updates ?? 1, value: run.step, "aria-label": "Progress" }),
    facts([
      ["Steps", h("span", { id: "step" }, progressText(run))],
      run.model && ["Model", run.model],
      seconds && ["Speed", seconds >= 1 ? `${number(seconds)} s a step` : `${number(Number((1 / seconds).toPrecision(3)))} steps a second`],
      seconds && run.state === "running" && ["Time left", duration(seconds * (run.updates - run.step))],
      peak && ["Memory", bytes(peak) + (run.budget_bytes ? ` of ${bytes(run.budget_bytes)}` : "")],
    ]),
  ];
}

function charts(curves) {
  const { loss, holdout_loss, lr, seconds } = curves;
  const binary = (most) => 1024 ** Math.floor(Math.log2(most) / 10);
  return [
    chart("Loss", [{ points: loss, faint: true }, { points: smoothed(loss), label: "smoothed" }]),
    holdout_loss.length > 0 && chart("Validation loss", [{ points: holdout_loss, colour: 1, dots: true }]),
    chart("Learning rate", [{ points: lr, colour: 2 }], { fromZero: true }),
    chart("Seconds a step", [{ points: seconds, colour: 3 }], { fromZero: true }),
    chart("Memory", [{ points: memory(curves), colour: 4 }], { fromZero: true, format: bytes, unit: binary }),
  ].map((one) => one && h("div", { class: "card" }, one));
}

export function runView(path) {
  const [heading, actions, failure, summary] = [h("h1"), h("div", { class: "row" }), h("div", { role: "alert" }), h("div", { class: "card" })];
  const [curves, samples] = [h("div", { class: "charts" }), h("div", { class: "scrolls" })];
  const [grid, exports] = [gridCard(path, refresh), exportsCard(path, refresh)];
  const log = h("pre", { tabindex: 0, "aria-label": "Log" });
  const asked = h("span", { class: "help", role: "status" });

  async function refresh() {
    const run = await get("run", { run: path });
    showChanged(heading, run.state, () => [run.name, stateTag(run.state)]);
    showChanged(actions, [run.state, run.prompts.length, run.updates], () => [show(asked), runActions(run, asked, refresh)]);
    showChanged(failure, run.message ?? "", () => run.message && h("p", { class: "refusal" }, run.message));
    showChanged(summary, [run.state, run.step, run.updates], () => figures(run));
    showChanged(curves, run.curves, () => charts(run.curves));
    showChanged(samples, [run.samples, run.prompts], () => sampleTable(run));
    grid.update(run);
    exports.update(run);
    const follows = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
    showChanged(log, run.log, () => run.log);
    if (follows) log.scrollTop = log.scrollHeight;
  }

  const card = (title, body) => h("section", { class: "card" }, h("h2", {}, title), body);
  const view = h("div", {}, h("div", { class: "row spread title" }, heading, actions), failure, summary, curves,
    card("Samples", samples), grid.element, exports.element, card("Log", log));
  poll(view, refresh);
  return view;
}
