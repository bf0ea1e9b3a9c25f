// Runs the engine off the page's thread, and does its input and output: the hub, and the browser's storage.
import init, { Engine } from "./tilegrad_web.js";

const HUB = { gpt2: "openai-community/gpt2", distilgpt2: "distilbert/distilgpt2" };
const queue = [];
/** What the engine was last handed, by command. The files of a run are stored with its first snapshot. */
const handed = {};
let runFiles = null;
let engine;
let wake = () => {};

const tell = (report) => postMessage({ json: JSON.stringify(report) });

onmessage = ({ data }) => {
  if (data.module) {
    const text = (error) => `the engine stopped (${error}), most likely for lack of memory; reload the page`;
    serve(data.module).catch((error) => tell({ report: "error", text: text(error) }));
  } else {
    queue.push(data);
    wake();
  }
};

/**
 * Runs one transaction on the stored run: `snapshot`, its `setup`, and the `files` that it was made from.
 * @param {IDBTransactionMode} mode
 * @param {(store: IDBObjectStore) => IDBRequest[]} requests
 */
async function stored(mode, requests) {
  const opening = indexedDB.open("tilegrad", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("run");
  await new Promise((onsuccess, onerror) => Object.assign(opening, { onsuccess, onerror }));
  const transaction = opening.result.transaction("run", mode);
  const made = requests(transaction.objectStore("run"));
  await new Promise((oncomplete, onabort) => Object.assign(transaction, { oncomplete, onabort }));
  opening.result.close();
  return made.map((request) => request.result);
}

/** @param {string} json @param {Uint8Array | undefined} bytes */
function onReport(json, bytes) {
  const report = bytes && JSON.parse(json);
  if (report?.report !== "snapshot") return postMessage({ json, bytes }, bytes ? [bytes.buffer] : []);
  const entries = { snapshot: bytes, setup: report.setup, ...(runFiles && { files: runFiles }) };
  stored("readwrite", (store) => Object.entries(entries).map(([key, value]) => store.put(value, key))).then(
    () => {
      if (entries.files === runFiles) runFiles = null;
      tell({ report: "stored", step: report.step });
    },
    () => tell({ report: "notice", text: "This browser would not store the run; download the model to keep it." }),
  );
}

/** A file of a model, from the browser's cache or else the hub. @returns {Promise<Response>} */
async function hubFile(model, file) {
  const address = `https://huggingface.co/${HUB[model]}/resolve/main/${file}`;
  const cache = await self.caches?.open("tilegrad-models").catch(() => {});
  const cached = await cache?.match(address);
  if (cached) return cached;
  const response = await fetch(address, { referrerPolicy: "no-referrer" });
  if (!response.ok) throw new Error(`the hub answers ${response.status}`);
  const total = Number(response.headers.get("content-length")) || 1;
  let done = 0;
  const transform = (chunk, output) => {
    done += chunk.length;
    tell({ report: "task", name: `Downloading ${file}`, done, total });
    output.enqueue(chunk);
  };
  const whole = await new Response(response.body.pipeThrough(new TransformStream({ transform }))).blob();
  await cache?.put(address, new Response(whole)).catch(() => {}); // a full cache costs only a second download
  return new Response(whole);
}

/** Hands the engine a model of the hub, unless it has it. Returns whether all is well. */
async function provide(name) {
  if (!Object.hasOwn(HUB, name) || handed.model?.name === name) return true;
  tell({ report: "activity", activity: "preparing" });
  let files, bytes;
  try {
    const text = async (file) => [file, await (await hubFile(name, file)).text()];
    files = Object.fromEntries([await text("config.json"), await text("tokenizer.json")]);
    bytes = new Uint8Array(await (await hubFile(name, "model.safetensors")).arrayBuffer());
  } catch (error) {
    await engine.handle(JSON.stringify({ command: "failed", text: `cannot download ${name}: ${error.message}` }));
    return false;
  }
  await engine.handle(JSON.stringify({ command: "model", name, files }), bytes);
  handed.model = { name };
  return true;
}

async function obey({ json, bytes }) {
  const { command, name, setup, prompt } = JSON.parse(json);
  if (bytes) handed[command] = { name, json, bytes };
  const model = { start: setup?.model, compare: setup?.model, generate: prompt?.model }[command];
  if (!(await provide(model))) return;
  await engine.handle(json, bytes);
  const isUsed = (file) => file.bytes && [setup.model, setup.data].includes(file.name);
  if (command === "start") runFiles = Object.values(handed).filter(isUsed);
}

async function restore() {
  const read = (store) => ["snapshot", "setup", "files"].map((key) => store.get(key));
  const [snapshot, setup, files] = await stored("readonly", read).catch(() => []);
  if (!snapshot) return;
  for (const file of files ?? []) await obey(file);
  if (await provide(setup.model)) await engine.handle(JSON.stringify({ command: "restore" }), snapshot);
}

async function serve(module) {
  await init({ module_or_path: module });
  engine = new Engine(onReport);
  await restore();
  // A message to ourselves lets the page's messages in between steps, with none of a timer's delay.
  const { port1, port2 } = new MessageChannel();
  port1.onmessage = () => wake();
  for (;;) {
    while (queue.length > 0) await obey(queue.shift());
    const hasMore = await engine.tick();
    if (hasMore || queue.length > 0) port2.postMessage(null);
    await new Promise((resolve) => (wake = resolve));
  }
}
