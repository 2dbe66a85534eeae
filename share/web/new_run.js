// The form, the ways to fill it, and its live plan.

import { post } from "./api.js";
import { button, h, openDialog, show } from "./dom.js";
import * as draft from "./draft.js";
import { Form } from "./form.js";
import { baseName, counted } from "./format.js";
import { pickPath } from "./picker.js";
import { planPanel } from "./plan.js";
import { runLink } from "./runs.js";
import { settingSearch } from "./search.js";
import { droppedFiles, upload } from "./upload.js";

function fileButton(label, attributes, chosen) {
  const onchange = () => {
    const files = [...input.files];
    input.value = "";
    return chosen(files);
  };
  const input = h("input", { type: "file", hidden: true, onchange, ...attributes });
  return [button(label, () => input.click()), input];
}

function importDialog(imported) {
  const outcome = h("div", { role: "status" });
  async function load(body, query) {
    try {
      const { settings, report } = await post("import", body, query);
      imported(settings);
      show(outcome, h("p", {}, "The form now has these settings."), report && h("pre", { tabindex: 0 }, report));
      outcome.lastChild.scrollTop = outcome.lastChild.scrollHeight; // what needs attention is at the end
    } catch (error) {
      show(outcome, h("p", { class: "error" }, error.message));
    }
  }
  openDialog(
    "Import a config",
    h("p", {}, "From kohya, fluxgym, musubi-tuner, ai-toolkit, SimpleTuner, OneTrainer, diffusers or Gesso. On the server, the dataset and prompt files that it names are read too."),
    h("div", { class: "row actions" },
      button("From the server", () => pickPath("", (path) => load({}, { path }), { files: true })),
      fileButton("From this computer", { id: "import-file" }, ([file]) => load(file, { name: file.name }))),
    outcome,
  );
}

function tomlDialog(toml) {
  const outcome = h("span", { role: "status", class: "path" });
  const save = async () => show(outcome, `Saved as ${(await post("config", draft.settings())).path}`);
  const href = URL.createObjectURL(new Blob([toml], { type: "application/toml" }));
  openDialog("gesso.toml", h("pre", { tabindex: 0 }, toml),
    h("div", { class: "row actions" }, button("Save on the server", save), h("a", { class: "button", href, download: "gesso.toml" }, "Download"), outcome));
}

export function newRunView(schema) {
  const { tables, root } = schema;
  const panel = h("div", { id: "plan" });
  const uploading = h("span", { role: "status" }, "Drop images and their .txt captions anywhere on this page.");
  const start = button("Start training", begin, { class: "primary", disabled: true });
  const form = new Form(tables, edited);
  const [searchBox, found] = settingSearch(schema, (key) => form.controlOf(key));
  let toml = "";
  const showToml = button("See the TOML", () => tomlDialog(toml), { disabled: true });
  let [edits, timer, planning] = [0, 0, false];

  function present({ plan, error, key, warnings = [], toml: text }) {
    const input = form.showError(error, key);
    toml = text;
    showToml.disabled = !toml;
    start.disabled = !plan || Boolean(error);
    panel.ariaBusy = "false";
    show(
      panel,
      !plan && !error && h("p", { class: "help" }, "Choose a model and images, and the plan appears here."),
      error && h("div", { class: "refusal" }, h("p", {}, error), input && button("Go to the setting", () => input.focus())),
      warnings.map((warning) => h("p", { class: "warning" }, warning)),
      plan && planPanel(plan),
    );
  }

  // One plan at a time, and only that of the last edit is shown.
  async function replan() {
    if (planning) return;
    const [asked, ready] = [edits, draft.read("model.path") && draft.read("data.0.path")];
    planning = true;
    if (ready && draft.takesSuggestions()) {
      // Whatever is refused here, the plan refuses too, and says why.
      const suggested = await post("suggest", draft.choices()).catch(() => undefined);
      if (suggested && asked === edits && view.isConnected) form.suggest(suggested.values);
    }
    const answer = ready && asked === edits ? await post("plan", draft.settings()).catch((error) => ({ error: error.message })) : {};
    planning = false;
    if (asked !== edits) await replan();
    else present(answer);
  }

  function edited() {
    edits += 1;
    start.disabled = showToml.disabled = true;
    panel.ariaBusy = "true";
    clearTimeout(timer);
    timer = setTimeout(replan, 350);
  }

  function refill(settings) {
    draft.replace(settings);
    form.render();
    edited();
  }

  async function begin() {
    start.disabled = true;
    try {
      location.hash = runLink((await post("runs", draft.settings())).path);
    } catch (error) {
      present(error.answer ?? { error: error.message });
    }
  }

  // More images join those that were dropped before.
  async function receive(files) {
    const current = draft.read("data.0.path") ?? "";
    const dataset = current.startsWith(`${root}/uploads/`) ? baseName(current) : `pictures-${new Date().toISOString().slice(0, 19).replace(/\D/g, "")}`;
    const { path, refused } = await upload(files, dataset, (index) => show(uploading, `Uploading ${index + 1} of ${files.length}…`));
    show(uploading, `Uploaded ${counted(files.length - refused.length, "file")}. ${refused.slice(0, 3).join(" ")}`);
    if (path) draft.write("data.0.path", path);
    form.render();
    edited();
  }

  const dragged = (event) => {
    event.preventDefault();
    view.classList.toggle("dragging", event.type === "dragover");
  };
  const ondrop = async (event) => {
    dragged(event);
    await receive(await droppedFiles(event.dataTransfer));
  };
  const view = h(
    "div",
    { ondragover: dragged, ondragleave: dragged, ondrop },
    h("div", { class: "row spread title" }, h("h1", {}, "New run"),
      h("div", { class: "row" }, searchBox, button("Import a config", () => importDialog(refill)), button("Clear", () => refill()))),
    h("div", { class: "columns" },
      h("div", {},
        found,
        h("div", { class: "drop row spread" }, uploading,
          fileButton("Upload images", { id: "upload", multiple: true }, (files) => receive(files.map((file) => [file.name, file])))),
        form.element),
      h("aside", { class: "card", "aria-label": "Plan" }, h("h2", {}, "Plan"), panel, h("div", { class: "row actions" }, start, showToml))),
  );
  edited();
  return view;
}
