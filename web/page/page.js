// Draws the app, passes messages between it and the worker that trains, and sees to the files that come and go.
import init, { deliver, start_page } from "./tilegrad_web.js";

const loading = document.querySelector("#loading");
/** The most files that are taken from a folder. */
const MAX_FILES = 10_000;

/** @param {object} report */
const tell = (report) => deliver(JSON.stringify(report));

/** `?device=cpu&steps=200` gives the first settings. */
function setupFromAddress() {
  const allowed = ["device", "steps", "batch_size", "seq_len", "lr"];
  const given = [...new URLSearchParams(location.search)].filter(([name]) => allowed.includes(name));
  return JSON.stringify(Object.fromEntries(given.map(([name, value]) => [name.replace("_", "-"), value])));
}

/** The stored run that this tab has, by which it finds its own again after a reload. */
const ownRun = {
  get: () => {
    try {
      return sessionStorage.getItem("run");
    } catch {
      return null; // the browser allows this site no storage
    }
  },
  set: (name) => name && name !== ownRun.get() && sessionStorage.setItem("run", name),
};

let download = new Blob();
let isUnsaved = false;

/** @param {string} json @param {Uint8Array | undefined} bytes */
function onReport(json, bytes) {
  const { report, run, offset, name } = JSON.parse(json);
  deliver(json);
  if (report === "state") isUnsaved = Boolean(run?.is_unsaved);
  if (report === "state") ownRun.set(run?.name);
  if (report === "file_begun") download = new Blob();
  if (report === "file_part") download = new Blob([download.slice(0, offset), bytes, download.slice(offset + bytes.length)]);
  if (report === "file_ended") {
    // With a type, the browser adds no extension to a Modelfile.
    const href = URL.createObjectURL(download.slice(0, download.size, "application/octet-stream"));
    Object.assign(document.createElement("a"), { href, download: name }).click();
    download = new Blob();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
}

/**
 * Hands the worker one file or one folder. Several things become a folder.
 * @param {Worker} worker @param {string} role @param {[string, File][]} files each with its path
 */
function give(worker, role, files) {
  if (files.length > MAX_FILES) return tell({ report: "error", text: `A page takes at most ${MAX_FILES} files at once.` });
  if (files.length === 0) return tell({ report: "error", text: "There is no file in that." });
  const roots = new Set(files.map(([path]) => path.split("/")[0]));
  const [name, prefix] = roots.size === 1 ? [[...roots][0], ""] : [`${files.length} files`, `${files.length} files/`];
  worker.postMessage({ name, files: new Map(files.map(([path, file]) => [prefix + path, file])) });
  tell({ report: "picked", role, names: [name] });
}

/** Adds the files of a dropped entry to `found`, and stops once those are too many. @param {FileSystemEntry} entry */
async function walk(entry, found) {
  if (entry.isFile) return found.push([entry.fullPath.slice(1), await new Promise((...ends) => entry.file(...ends))]);
  const reader = entry.createReader();
  for (let entries; (entries = await new Promise((...ends) => reader.readEntries(...ends))).length > 0; ) {
    for (const inner of entries) if (!inner.name.startsWith(".") && found.length <= MAX_FILES) await walk(inner, found);
  }
}

/** @param {Worker} worker */
function takeDrops(worker) {
  const take = async (items) => {
    // They can be had only during the event.
    const dropped = [...items].filter((item) => item.kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
    const found = [];
    for (const [entry, file] of dropped) entry?.isDirectory ? await walk(entry, found) : found.push([file.name, file]);
    give(worker, "dropped", found);
  };
  const listen = (type, handle) => {
    const listener = (event) => {
      event.preventDefault();
      event.stopPropagation();
      handle(event);
    };
    addEventListener(type, listener, { capture: true });
  };
  listen("dragover", () => {});
  listen("drop", ({ dataTransfer }) =>
    take(dataTransfer.items).catch((error) => tell({ report: "error", text: `That cannot be read: ${error.message}` })),
  );
}

/** @param {Worker} worker @param {string} role @param {boolean} webkitdirectory */
function pick(worker, role, webkitdirectory) {
  const input = Object.assign(document.createElement("input"), { type: "file", multiple: true, webkitdirectory });
  input.onchange = () => give(worker, role, [...input.files].map((file) => [file.webkitRelativePath || file.name, file]));
  input.click();
}

try {
  // From bytes, since a static host may not know the type of a .wasm file.
  const response = await fetch(new URL("tilegrad_web_bg.wasm", import.meta.url));
  const module = await WebAssembly.compile(await response.arrayBuffer());
  await init({ module_or_path: module });

  const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  worker.onmessage = ({ data: { json, bytes } }) => onReport(json, bytes);
  worker.onerror = ({ message }) => tell({ report: "error", text: `The worker failed: ${message}` });
  worker.postMessage({ module });
  takeDrops(worker);
  addEventListener("beforeunload", (event) => isUnsaved && event.preventDefault());
  const [canvas, send] = [document.querySelector("canvas"), (json) => worker.postMessage({ json })];
  await start_page(canvas, setupFromAddress(), ownRun.get(), send, (role, isFolder) => pick(worker, role, isFolder));
  loading.remove();
} catch (error) {
  loading.textContent = `tilegrad needs WebAssembly SIMD, and WebGPU or WebGL 2, and could not start: ${error}`;
  throw error;
}
