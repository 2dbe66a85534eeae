// `gesso grid`: the base model and each export, by strength and prompt.

import { address } from "./api.js";
import { h, labelled, showChanged } from "./dom.js";
import { baseName, number } from "./format.js";
import { isPending, jobStatus } from "./job.js";

function sheet({ path, name, grids: [newest, ...earlier] }) {
  if (!newest) return false;
  const href = ({ file, stamp }) => address("run/file", { run: path, name: file, stamp });
  const columns = newest.metadata.grid?.columns;
  const lowest = Array.isArray(columns) && columns.find((column) => column?.lowest && typeof column.validation_loss === "number");
  return h("figure", { class: "sheet" },
    h("a", { class: "scrolls", href: href(newest), target: "_blank" }, h("img", { src: href(newest), alt: "The base model and each export, by strength and prompt" })),
    h("figcaption", { class: "row spread" },
      h("p", {}, lowest && [`The lowest validation loss, ${number(lowest.validation_loss)}, is that of `,
        h("a", { href: address("run/file", { run: path, name: lowest.export }), download: baseName(String(lowest.export)) }, `step ${lowest.step}`), "."]),
      h("a", { href: href(newest), download: `${name}-${baseName(newest.file)}` }, "Download the grid")),
    earlier.length > 0 && h("p", { class: "help" }, "Earlier: ",
      earlier.map((grid, index) => [index > 0 && ", ", h("a", { href: href(grid), target: "_blank" }, baseName(grid.file))])));
}

export function gridCard(path, refresh) {
  const job = jobStatus(path, "grid", refresh);
  const strengths = h("input", { id: "grid-strengths", placeholder: "1", autocomplete: "off" });
  const prompts = h("textarea", { id: "grid-prompts", rows: 2 });
  const draw = h("button", { disabled: true }, "Draw a grid");
  const result = h("div");
  let isFirst = true;

  // What is not a number stays text, so that the server can say what is wrong with it.
  function onsubmit(event) {
    event.preventDefault();
    job.start({
      strengths: strengths.value.split(/[,\s]+/).filter(Boolean).map((part) => (Number.isFinite(Number(part)) ? Number(part) : part)),
      prompts: prompts.value.split("\n").filter((line) => line.trim()),
    });
  }

  function update(run) {
    const { request } = run.jobs.grid;
    if (isFirst && request) [strengths.value, prompts.value] = [request.strengths?.join(", ") ?? "", request.prompts?.join("\n") ?? ""];
    isFirst = false;
    prompts.placeholder = run.prompts.map((entry) => entry.prompt).join("\n");
    draw.disabled = isPending(run.jobs.grid) || !run.exports.length;
    draw.title = run.exports.length ? "" : "The run has no export yet";
    job.update(run.jobs.grid);
    showChanged(result, run.grids, () => sheet(run));
  }

  const form = h("form", { class: "grid-form", onsubmit },
    labelled("Prompts", prompts, "One a line; the run's own by default. Each is drawn without the adapter, and with each export"),
    labelled("Strengths", strengths, "Such as 0.6, 0.8, 1"),
    draw);
  return { element: h("section", { class: "card" }, h("h2", {}, "Grid"), form, job.element, result), update };
}
