// Runs the engine off the page's thread, and serves it the user's files, the hub, and the browser's storage.
import init, { start_engine, take_command, work } from "./tilegrad_web.js";
import { abandonDownloads, forgetModel, hubFile } from "./hub.js";
import { createRun, deleteRun, listRuns, loadRun, updateRun } from "./storage.js";

/** What the user has chosen or dropped: for each name, its files by their paths. @type {Map<string, Map<string, File>>} */
const given = new Map();

/** @param {object} report */
const tell = (report) => postMessage({ json: JSON.stringify(report) });

/** Each takes JSON and files, and gives a list of JSON and then any files. */
const SERVICES = {
  listGiven: ({ name }) => [[...given.get(name)].map(([path, file]) => [path, file.size])],
  readGiven: async ({ name, path }) => [null, new Uint8Array(await given.get(name).get(path).arrayBuffer())],
  hubFile: (wanted) => hubFile(wanted, (name, done, total) => tell({ report: "task", name, done, total })),
  forgetModel,
  listRuns,
  loadRun,
  createRun,
  updateRun,
  deleteRun,
};

/** @param {string} service @param {string} json @param {Uint8Array[]} files */
async function serve(service, json, files) {
  try {
    const [answer = null, ...contents] = (await SERVICES[service](JSON.parse(json), files)) ?? [];
    return [JSON.stringify(answer), ...contents];
  } catch (error) {
    throw error?.name === "QuotaExceededError" ? "its storage is full" : String(error?.message ?? error);
  }
}

/** @param {WebAssembly.Module} module */
async function start(module) {
  await init({ module_or_path: module });
  // A message to ourselves has none of a timer's delay.
  const { port1, port2 } = new MessageChannel();
  let isDue = false;
  const wake = () => {
    if (!isDue) port2.postMessage(null);
    isDue = true;
  };
  port1.onmessage = () => {
    isDue = false;
    try {
      work();
    } catch (error) {
      port1.close();
      const text = `The engine has stopped (${error}), most likely for lack of memory. Reload the page; stored runs are safe.`;
      tell({ report: "error", text });
    }
  };
  start_engine((json, bytes) => postMessage({ json, bytes }, bytes ? [bytes.buffer] : []), serve, wake);
  wake();
}

let started;
onmessage = async ({ data: { module, name, files, json } }) => {
  await (started ??= start(module));
  if (files) given.set(name, files);
  if (json) take_command(json);
  if (json && JSON.parse(json).command === "cancel") abandonDownloads();
};
