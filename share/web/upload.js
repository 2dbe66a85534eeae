// Images and captions from the user's own machine.

import { post } from "./api.js";

/** The files in dropped folders too, each with its path. */
async function filesIn(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((done, failed) => entry.file(done, failed))]];
  const reader = entry.createReader();
  const files = [];
  const nextBatch = () => new Promise((done, failed) => reader.readEntries(done, failed));
  for (let batch = await nextBatch(); batch.length; batch = await nextBatch()) {
    for (const inner of batch) files.push(...(await filesIn(inner)));
  }
  return files;
}

export async function droppedFiles({ items }) {
  const found = [...items].filter((item) => item.kind === "file").map((item) => item.webkitGetAsEntry() ?? item.getAsFile());
  return (await Promise.all(found.map((one) => (one instanceof File ? [[one.name, one]] : filesIn(one))))).flat();
}

/** Gives the dataset's folder, and the reasons for the files that were left out. */
export async function upload(files, dataset, progress) {
  const result = { path: undefined, refused: [] };
  for (const [index, [name, file]] of files.entries()) {
    progress(index);
    try {
      result.path = (await post("upload", file, { dataset, name })).path;
    } catch (error) {
      if (!error.status) throw error;
      result.refused.push(error.message);
    }
  }
  return result;
}
