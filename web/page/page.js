// Draws the app, and passes messages between it and the worker that trains.
import init, { deliver, start_page } from "./tilegrad_web.js";

const loading = document.querySelector("#loading");

/** `?device=cpu&steps=200` overrides the first settings. */
function setupFromAddress() {
  const allowed = ["device", "steps", "batch_size", "seq_len", "lr"];
  const given = [...new URLSearchParams(location.search)].filter(([name]) => allowed.includes(name));
  return JSON.stringify(Object.fromEntries(given.map(([name, value]) => [name, name === "device" ? value : +value])));
}

/** @param {Uint8Array} bytes */
function offerDownload(bytes) {
  const href = URL.createObjectURL(new Blob([bytes]));
  Object.assign(document.createElement("a"), { href, download: "model.safetensors" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

try {
  // From bytes, since a static host may not know the type of a .wasm file.
  const response = await fetch(new URL("tilegrad_web_bg.wasm", import.meta.url));
  const module = await WebAssembly.compile(await response.arrayBuffer());
  await init({ module_or_path: module });

  const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  worker.onmessage = ({ data: { json, bytes } }) => (bytes ? offerDownload(bytes) : deliver(json));
  worker.onerror = ({ message }) => deliver(JSON.stringify({ report: "error", text: `the worker failed: ${message}` }));
  worker.postMessage({ module });
  const toWorker = (json, bytes) => worker.postMessage({ json, bytes }, bytes ? [bytes.buffer] : []);
  await start_page(document.querySelector("canvas"), setupFromAddress(), toWorker);
  loading.remove();
} catch (error) {
  loading.textContent = `tilegrad needs WebAssembly SIMD, and WebGPU or WebGL 2, and could not start: ${error}`;
  throw error;
}
