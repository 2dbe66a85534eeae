// Chooses the view from the address.

import { get } from "./api.js";
import { datasetView } from "./dataset.js";
import { notify, show } from "./dom.js";
import { newRunView } from "./new_run.js";
import { runView } from "./run.js";
import { runsView } from "./runs.js";

// The token is in a cookie now, and should not be in a screenshot or the history.
history.replaceState(null, "", location.pathname + location.hash);
addEventListener("unhandledrejection", (event) => notify(event.reason.message));

const schema = await get("schema");
const main = document.querySelector("main");

function route() {
  const [name, query] = location.hash.slice(1).split("?");
  const views = {
    new: () => newRunView(schema),
    dataset: datasetView,
    runs: () => runsView(query === "bin"),
    run: () => runView(new URLSearchParams(query).get("path")),
  };
  const chosen = Object.hasOwn(views, name) ? name : "new";
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash.startsWith(`#${chosen}`) ? "page" : null;
  notify();
  show(main, views[chosen]());
}

addEventListener("hashchange", () => {
  route();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
route();
