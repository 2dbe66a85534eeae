// What `gesso plan` says, beside the form.

import { chart } from "./chart.js";
import { facts, h } from "./dom.js";
import { bytes, counted, duration, number } from "./format.js";

const PARTS = ["weights", "adapters", "gradients", "optimizer", "activations", "overhead"];

function memoryBar(plan) {
  const split = plan.phases.update.device;
  const whole = Math.max(plan.budget_bytes ?? 0, split.total);
  const parts = PARTS.filter((part) => split[part] > 0);
  const figure = bytes(split.total) + (plan.budget_bytes ? ` of ${bytes(plan.budget_bytes)}` : "");
  return [
    h("div", { class: "row spread" }, h("h3", {}, `${plan.device.startsWith("cuda") ? "VRAM" : "Memory"} in a step`), h("span", { class: plan.fits ? "" : "error" }, figure)),
    h("div", { class: "bar", role: "img", "aria-label": figure },
      parts.map((part) => h("span", { class: `colour-${PARTS.indexOf(part)}`, style: { width: `${(100 * split[part]) / whole}%` } }))),
    h("ul", { class: "legend" }, parts.map((part) => h("li", { class: `colour-${PARTS.indexOf(part)}` }, `${part} ${bytes(split[part])}`))),
    h("p", { class: "help" }, plan.levers_text),
  ];
}

function timeNotes(plan) {
  const parts = Object.entries(plan.seconds_in).filter(([, seconds]) => seconds >= 0.5)
    .map(([name, seconds]) => `${name === "updates" ? "steps" : name} ${duration(seconds)}`);
  const basis = plan.timing === "measured" ? "Measured in an earlier run of this model on this device" : `Calculated for ${plan.device_name ? `the ${plan.device_name}` : "a typical GPU"}`;
  return [
    h("p", { class: "help", id: "timing" }, `${basis}${parts.length ? `: ${parts.join(", ")}` : ""}.`),
    plan.disk_streaming && h("p", { class: "warning" }, plan.disk_streaming),
    plan.advice.split("\n").filter(Boolean).map((line) => h("p", { class: "help advice" }, line)),
  ];
}

export function planPanel(plan) {
  const rates = plan.lr.curve;
  const points = rates.map((rate, index) => [1 + Math.floor((index * (plan.updates - 1)) / Math.max(1, rates.length - 1)), rate]);
  return [
    facts([
      ["Model", plan.model],
      ["On", `${plan.ranks > 1 ? `${plan.ranks} × ` : ""}${plan.device}, ${plan.precision}, ${plan.compile}${plan.ranks > 1 ? `, ${plan.strategy}` : ""}`],
      ["Steps", h("span", { id: "updates" }, number(plan.updates))],
      ["An epoch", counted(plan.updates_per_epoch, "step")],
      [plan.resumes_at ? "Time left" : "Time", h("span", { id: "time" }, `about ${duration(Math.max(1, plan.seconds_left))}`)],
      ["A step", `${number(Number(plan.seconds_per_update.toPrecision(2)))} s`],
      ["Data", h("a", { href: "#dataset" }, `${counted(plan.pictures, "image")}${plan.excluded.length ? `, ${plan.excluded.length} excluded` : ""}`)],
      ["Disk", `up to ${bytes(plan.disk_bytes)}`],
    ]),
    timeNotes(plan),
    memoryBar(plan),
    chart("Learning rate", [{ points }], { height: 110, fromZero: true, heading: "h3", rest: points.find(([, rate]) => rate === Math.max(...rates))[0] }),
  ];
}
