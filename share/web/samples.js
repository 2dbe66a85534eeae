// A run's samples: a row for each prompt, and a column for each step. Labels come from the images themselves.

import { address } from "./api.js";
import { h } from "./dom.js";
import { number } from "./format.js";

/** The prompt and how it was drawn. Samples of older releases do not say, and the config may have changed since. */
function label({ prompt: place, metadata: { prompt, negative_prompt, seed, width, height, steps, cfg, distilled, sampler } }) {
  if (typeof prompt !== "string") return [`Prompt ${place}`, "These images do not record their prompt"];
  const how = [`seed ${seed}`, `${width} × ${height}`, `${steps} steps`, `${distilled ? "guidance" : "CFG"} ${cfg}`, sampler, negative_prompt && `negative: ${negative_prompt}`];
  return [prompt, how.filter(Boolean).join(" · ")];
}

/** Images share a row only if all their settings agree. The rows that are still being drawn come first. */
function rowsOf(samples) {
  const rows = [];
  const byLabel = new Map();
  for (const sample of [...samples].sort((one, other) => other.step - one.step || one.prompt - other.prompt)) {
    const words = label(sample);
    const alike = byLabel.get(words.join("\n")) ?? [];
    byLabel.set(words.join("\n"), alike);
    let row = alike.find(({ cells }) => !cells.has(sample.step));
    if (!row) {
      row = { words, cells: new Map() };
      alike.push(row);
      rows.push(row);
    }
    row.cells.set(sample.step, sample);
  }
  return rows;
}

/** Step 0 stands beside the newest. */
export function sampleTable({ path, prompts, samples }) {
  if (!samples.length) return h("p", { class: "help" }, prompts.length ? "None has been drawn yet." : "This run has no sample prompts.");
  const steps = [...new Set(samples.map(({ step }) => step))].sort((one, other) => (one && other ? other - one : one - other));
  const cell = (sample, prompt, step) => {
    const href = sample && address("run/file", { run: path, name: sample.file, stamp: sample.stamp });
    return h("td", { class: step === 0 && "before" },
      href && h("figure", {},
        h("a", { href, target: "_blank" }, h("img", { src: href, alt: `${prompt}, at step ${step}`, loading: "lazy" })),
        h("figcaption", { class: "help" }, step ? `Step ${number(step)}` : "Before training")));
  };
  return h("table", { class: "samples" },
    rowsOf(samples).map(({ words: [prompt, how], cells }) =>
      h("tbody", {},
        h("tr", {}, h("th", { scope: "rowgroup", colspan: steps.length + 1 }, h("div", {}, h("p", {}, prompt), h("p", { class: "help" }, how)))),
        h("tr", {}, steps.map((step) => cell(cells.get(step), prompt, step)), h("td", { class: "rest" })))));
}
