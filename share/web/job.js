// A command on a run that goes on without the page: a grid, an export or a resize.

import { post } from "./api.js";
import { button, h, show, showChanged } from "./dom.js";

const DOING = { grid: "Drawing", export: "Exporting", resize: "Resizing" };

export const isPending = ({ state }) => state === "queued" || state === "running";

/** `element` says how the last one of its kind stands. `start` gives whether the server took the request. */
export function jobStatus(run, kind, refresh) {
  const [state, refusal] = [h("div"), h("div")];
  const cancel = () => post("run/cancel", {}, { run, job: kind }).then(refresh);

  function words(job) {
    if (job.state === "failed") return h("p", { class: "refusal" }, `The last ${kind} failed. ${job.message}`);
    if (job.state === "finished") return kind === "resize" && h("p", { class: "help printed" }, job.printed.split("\n")[0]);
    const text = job.state === "queued" ? "Waiting for the GPU. It starts when the running run or grid has ended." : `${DOING[kind]}…`;
    return isPending(job) && h("div", { class: "row spread busy" },
      h("div", {}, h("p", {}, text), h("p", { class: "help" }, job.progress)), button("Cancel", cancel, { id: `cancel-${kind}` }));
  }

  async function start(request) {
    try {
      await post(`run/${kind}`, request, { run });
    } catch (error) {
      show(refusal, h("p", { class: "refusal" }, error.message));
      return false;
    }
    show(refusal);
    await refresh();
    return true;
  }

  return {
    element: h("div", { id: `${kind}-status`, class: "job", role: "status" }, refusal, state),
    update: (job) => showChanged(state, job, () => words(job)),
    start,
  };
}
