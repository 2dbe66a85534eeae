// A run's exports: downloading, inspecting and resizing them, and writing more from a checkpoint.

import { address, get } from "./api.js";
import { button, facts, h, labelled, openDialog, show, showChanged } from "./dom.js";
import { baseName, bytes, number } from "./format.js";
import { isPending, jobStatus } from "./job.js";

const MOST_TAGS = 12;

function description({ kind, family, families, release, form, dtype, layers, parameters, ranks, trigger, tags, metadata }) {
  const rank = (one) => `${one.rank ?? "full"}${one.alpha === null ? "" : `, alpha ${number(one.alpha)}`}`;
  return [
    facts([
      ["Kind", kind],
      ["For", release ?? family ?? (families.join(" or ") || "an unknown model")],
      ranks.length > 0 && ["Rank", ranks.length > 3 ? `${ranks.length} different ones` : ranks.map(rank).join("; ")],
      ["Layers", number(layers)],
      ["Parameters", number(parameters)],
      ["Form", `${form}, ${dtype}`],
      trigger && ["Trigger phrase", trigger],
    ]),
    tags.length > 0 && facts([["Commonest tags", tags.slice(0, MOST_TAGS).map(({ tag, count }) => `${tag} (${count})`).join(", ")]]),
    h("details", {}, h("summary", {}, "Metadata"),
      h("pre", { tabindex: 0 }, Object.entries(metadata).map(([key, value]) => `${key} = ${value}`).join("\n"))),
  ];
}

async function detailsDialog(run, name, resize) {
  const body = h("div", {}, h("p", { class: "help", role: "status" }, "Reading it…"));
  const dialog = openDialog(baseName(name), body);
  const rank = h("input", { id: "resize-rank", type: "number", min: 1, max: 65536, required: true });
  async function onsubmit(event) {
    event.preventDefault();
    dialog.close();
    await resize.start({ name, rank: Number(rank.value) });
    resize.element.scrollIntoView({ block: "nearest" });
  }
  try {
    const info = await get("run/adapter", { run, name });
    rank.value = Math.max(1, Math.floor(info.rank / 2));
    show(body, description(info),
      info.resizable && h("form", { class: "inline", onsubmit }, labelled("A smaller copy, of this rank", rank), h("button", { class: "primary" }, "Resize")));
  } catch (error) {
    show(body, h("p", { class: "refusal" }, error.message));
  }
}

/** The copies first, and then the newest. A file for diffusers stands with its twin. */
function list({ path, exports, resized }, resize) {
  const all = [...exports, ...resized].reverse();
  if (!all.length) return h("p", { class: "help" }, "None yet.");
  const files = new Set(all.map(({ file }) => file));
  const twinOf = (file) => file.replace(/\.safetensors$/, ".diffusers$&");
  const twins = new Set([...files].map(twinOf).filter((file) => file.endsWith(".diffusers.safetensors") && files.has(file)));
  const lowest = Math.min(...exports.map((one) => one.validation_loss ?? Infinity));
  const link = (file, label) => h("a", { href: address("run/file", { run: path, name: file }), download: baseName(file) }, label);
  return h("ul", { class: "exports" }, all.filter(({ file }) => !twins.has(file)).map(({ file, bytes: size, validation_loss: loss }) => {
    const name = file.slice(file.indexOf("/") + 1);
    const notes = [bytes(size), file.startsWith("resized/") && "resized", loss !== undefined && `validation loss ${number(loss)}`];
    const isAdapter = /^[^/]*(?<!\.embedding)\.safetensors$/.test(name);
    return h("li", {},
      h("div", {},
        h("p", { class: "row" }, link(file, name), loss === lowest && h("span", { class: "tag lowest" }, "lowest validation loss")),
        h("p", { class: "help" }, notes.filter(Boolean).join(" · "), twins.has(twinOf(file)) && [" · ", link(twinOf(file), "for diffusers")])),
      isAdapter && button("Inspect or resize", () => detailsDialog(path, file, resize), { id: `inspect-${file}`, "aria-label": `Inspect or resize ${name}` }));
  }));
}

function exportDialog(checkpoints, job) {
  const step = h("select", { id: "export-step" }, [...checkpoints].reverse().map((one) => h("option", { value: one }, `Step ${number(one)}`)));
  const dtype = h("select", { id: "export-dtype" }, h("option", { value: "" }, "As the run's"), ["bf16", "fp16", "fp32"].map((type) => h("option", {}, type)));
  async function onsubmit(event) {
    event.preventDefault();
    dialog.close();
    await job.start({ step: Number(step.value), dtype: dtype.value });
  }
  const dialog = openDialog("Export a checkpoint",
    h("p", {}, "If that step has exports already, they move to superseded/ in the run's folder."),
    h("form", { class: "inline", onsubmit }, labelled("Checkpoint", step), labelled("Type", dtype), h("button", { id: "export", class: "primary" }, "Export")));
}

export function exportsCard(path, refresh) {
  const [exporting, resize] = [jobStatus(path, "export", refresh), jobStatus(path, "resize", refresh)];
  const files = h("div", { class: "scrolls short" });
  let checkpoints = [];
  const more = button("Export a checkpoint", () => exportDialog(checkpoints, exporting), { hidden: true });

  function update(run) {
    checkpoints = run.checkpoints;
    more.hidden = !checkpoints.length || isPending(run);
    more.disabled = isPending(run.jobs.export);
    exporting.update(run.jobs.export);
    resize.update(run.jobs.resize);
    showChanged(files, [run.exports, run.resized], () => list(run, resize));
  }

  const element = h("section", { class: "card" }, h("div", { class: "row spread heading" }, h("h2", {}, "Exports"), more), exporting.element, resize.element, files);
  return { element, update };
}
