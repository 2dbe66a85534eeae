// One run, live.

import { address, get, poll, post } from "./api.js";
import { chart, smoothed } from "./chart.js";
import { button, facts, h, notify, show, showChanged } from "./dom.js";
import { baseName, bytes, duration, number } from "./format.js";
import { progressText, stateTag } from "./runs.js";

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

/** A row for each prompt, and a column for each step, the newest first. */
function sampleGrid({ path, prompts, samples }) {
  if (!samples.length) return h("p", { class: "help" }, prompts.length ? "None has been drawn yet." : "This run has no sample prompts.");
  const distinct = (key) => [...new Set(samples.map((sample) => sample[key]))].sort((one, other) => one - other);
  const steps = distinct("step").reverse();
  const byPlace = new Map(samples.map((sample) => [`${sample.prompt} ${sample.step}`, sample]));
  const cell = (prompt, step) => {
    const sample = byPlace.get(`${prompt} ${step}`);
    const href = sample && address("run/file", { run: path, name: sample.file, stamp: sample.stamp });
    return h("td", {}, href && h("a", { href, target: "_blank" }, h("img", { src: href, alt: `Prompt ${prompt} at step ${step}`, loading: "lazy" })));
  };
  return h("table", { class: "samples" },
    h("tr", {}, h("td"), steps.map((step) => h("th", { scope: "col" }, `Step ${number(step)}`))),
    distinct("prompt").map((prompt) => h("tr", {}, h("th", { scope: "row" }, prompts[prompt - 1]?.prompt ?? `Prompt ${prompt}`), steps.map((step) => cell(prompt, step)))));
}

function downloads({ path, exports }) {
  if (!exports.length) return h("p", { class: "help" }, "None yet.");
  const note = (file) => (file.endsWith(".diffusers.safetensors") ? " · for diffusers" : "");
  return h("ul", { class: "exports" }, [...exports].reverse().map(({ file, bytes: size }) =>
    h("li", {}, h("a", { href: address("run/file", { run: path, name: file }), download: baseName(file) }, file.slice("exports/".length)),
      h("span", { class: "help" }, ` ${bytes(size)}${note(file)}`))));
}

export function runView(path) {
  const [heading, actions, failure, summary] = [h("h1"), h("div", { class: "row" }), h("div", { role: "alert" }), h("div", { class: "card" })];
  const [curves, samples, exports] = [h("div", { class: "charts" }), h("div", { class: "scrolls" }), h("div", { class: "scrolls short" })];
  const log = h("pre", { tabindex: 0, "aria-label": "Log" });
  const asked = h("span", { class: "help", role: "status" });

  const action = (label, what, said, attributes = {}) =>
    button(label, async () => {
      notify();
      await post(`run/${what}`, {}, { run: path });
      show(asked, said);
      setTimeout(() => asked.textContent === said && show(asked), 5000);
      await refresh();
    }, { id: ["stop", "resume"].includes(what) ? "toggle" : what, ...attributes });

  const controls = ({ state, prompts }) => [
    state === "running" && prompts.length > 0 && action("Sample now", "sample", "Samples follow this step."),
    state === "running" && action("Save now", "save", "A checkpoint and an export follow this step."),
    state === "running" && action("Stop", "stop", "It saves, and then stops.", { class: "primary" }),
    state === "queued" && action("Take off the queue", "stop", ""),
    ["stopped", "failed"].includes(state) && action("Resume", "resume", "", { class: "primary" }),
  ];

  async function refresh() {
    const run = await get("run", { run: path });
    showChanged(heading, run.state, () => [run.name, stateTag(run.state)]);
    showChanged(actions, [run.state, run.prompts.length], () => [show(asked), controls(run)]);
    showChanged(failure, run.message ?? "", () => run.message && h("p", { class: "refusal" }, run.message));
    showChanged(summary, [run.state, run.step, run.updates], () => figures(run));
    showChanged(curves, run.curves, () => charts(run.curves));
    showChanged(samples, [run.samples, run.prompts], () => sampleGrid(run));
    showChanged(exports, run.exports, () => downloads(run));
    const follows = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
    showChanged(log, run.log, () => run.log);
    if (follows) log.scrollTop = log.scrollHeight;
  }

  const card = (title, body) => h("section", { class: "card" }, h("h2", {}, title), body);
  const view = h("div", {}, h("div", { class: "row spread title" }, heading, actions), failure, summary, curves,
    card("Samples", samples), card("Exports", exports), card("Log", log));
  poll(view, refresh);
  return view;
}
