// A dialog that walks the server's folders.

import { get } from "./api.js";
import { button, h, openDialog, show } from "./dom.js";
import { baseName } from "./format.js";

export function pickPath(start, chosen, { files = false } = {}) {
  const body = h("div");
  const dialog = openDialog(files ? "Choose a file" : "Choose a folder or a file", body);
  const choose = (path) => {
    dialog.close();
    chosen(path);
  };
  async function enter(path) {
    const listing = await get("files", { path }).catch(() => get("files"));
    const entry = (label, action) => h("li", {}, button(label, action));
    show(
      body,
      h("p", { class: "path" }, listing.path || "The folders that the server was given"),
      h(
        "ul",
        { class: "listing" },
        listing.path && entry("↑ Up", () => enter(listing.parent)),
        listing.folders.map((folder) => entry(`${listing.path ? baseName(folder) : folder}/`, () => enter(folder))),
        listing.files.map((file) => entry(baseName(file), () => choose(file))),
      ),
      listing.path && !files && button("Use this folder", () => choose(listing.path), { class: "primary" }),
    );
    body.querySelector("button").focus();
  }
  enter(start || ".");
}
