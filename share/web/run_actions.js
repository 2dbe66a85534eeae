// What can be done with a run as a whole.

import { get, post } from "./api.js";
import { button, h, labelled, notify, openDialog, show } from "./dom.js";
import * as draft from "./draft.js";
import { counted } from "./format.js";
import { isPending } from "./job.js";

async function clone(run) {
  draft.replace((await get("run/settings", { run })).settings);
  location.hash = "#new";
}

async function remove(run) {
  await post("run/remove", {}, { run });
  location.hash = "#runs?bin";
}

function extendDialog({ path, updates, updates_per_epoch }, refresh) {
  const count = h("input", { id: "extend-count", type: "number", min: 1, required: true, value: Math.ceil(updates / 2) });
  const unit = h("select", { id: "extend-unit" }, h("option", {}, "steps"), h("option", {}, "epochs"));
  const outcome = h("div", { role: "status" });
  function oninput() {
    const total = updates + Math.max(0, count.value) * (unit.value === "epochs" ? updates_per_epoch : 1);
    show(outcome, h("p", {}, `The run then has ${counted(total, "step")}, in place of ${updates.toLocaleString("en")}.`),
      h("p", { class: "help" }, "The schedule is stretched to the new length, so a learning rate that has fallen rises again."));
  }
  async function onsubmit(event) {
    event.preventDefault();
    try {
      await post("run/extend", { [unit.value]: Number(count.value) }, { run: path });
    } catch (error) {
      return show(outcome, h("p", { class: "error" }, error.message));
    }
    dialog.close();
    await refresh();
  }
  const dialog = openDialog("Extend the run",
    h("form", { class: "inline", oninput, onsubmit }, labelled("More", count), labelled("Unit", unit), h("button", { class: "primary" }, "Train on")), outcome);
  oninput();
  count.select();
}

/** The buttons that suit the run's state. `asked` says what a request will do. */
export function runActions(run, asked, refresh) {
  const { path, state, prompts } = run;
  const request = (label, what, said, attributes = {}) =>
    button(label, async () => {
      notify();
      await post(`run/${what}`, {}, { run: path });
      show(asked, said);
      setTimeout(() => asked.textContent === said && show(asked), 5000);
      await refresh();
    }, { id: ["stop", "resume"].includes(what) ? "toggle" : what, ...attributes });

  return [
    button("Clone", () => clone(path), { id: "clone", title: "Fill the form with this run's settings" }),
    !isPending(run) && run.updates && button("Extend", () => extendDialog(run, refresh), { id: "extend", title: "Train for more steps or epochs" }),
    !isPending(run) && button("Remove", () => remove(path), { id: "remove", title: "Move it to the bin, from which it can be put back" }),
    state === "running" && prompts.length > 0 && request("Sample now", "sample", "Samples follow this step."),
    state === "running" && request("Save now", "save", "A checkpoint and an export follow this step."),
    state === "running" && request("Stop", "stop", "It saves and exports, and then stops.", { class: "primary" }),
    state === "queued" && request("Take off the queue", "stop", ""),
    ["stopped", "failed"].includes(state) && request("Resume", "resume", "", { class: "primary" }),
  ].filter(Boolean);
}
