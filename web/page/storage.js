// Runs in IndexedDB. Each has a `snapshot`, its `files` and a `record`, under keys that start with its name. A record has
// a mark that changes with the weights, so a tab can tell that another has written there.

/** Version 1 kept one run, under the bare keys, with `setup` in place of a record. */
const FIRST = "earlier run";

/** @param {string} name @param {string} part */
const keyOf = (name, part) => (name === FIRST ? part : `${name}/${part}`);
const newMark = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

/** @param {IDBRequest} request */
const answer = (request) =>
  new Promise((resolve, reject) => Object.assign(request, { onsuccess: () => resolve(request.result), onerror: () => reject(request.error) }));

/**
 * Does `work` in one transaction, so all of it or none.
 * @param {IDBTransactionMode} mode
 * @param {(store: IDBObjectStore) => Promise<unknown[]>} work
 */
async function transact(mode, work) {
  const opening = indexedDB.open("tilegrad", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("run");
  const database = await answer(opening);
  const transaction = database.transaction("run", mode);
  const ended = new Promise((oncomplete, reject) => Object.assign(transaction, { oncomplete, onabort: () => reject(transaction.error) }));
  const [result] = await Promise.all([work(transaction.objectStore("run")), ended]).finally(() => database.close());
  return result;
}

/** @param {IDBObjectStore} store */
async function namesIn(store) {
  const keys = (await answer(store.getAllKeys())).filter((key) => key.endsWith("snapshot"));
  return keys.map((key) => key.slice(0, -"/snapshot".length) || FIRST);
}

/** @param {IDBObjectStore} store @param {string} name */
const recordOf = async (store, name) => (await answer(store.get(keyOf(name, "record")))) ?? { mark: "", time: 0 };

/** The one that was written longest ago comes first. */
export const listRuns = () =>
  transact("readonly", async (store) => {
    const records = await Promise.all((await namesIn(store)).map(async (name) => [name, await recordOf(store, name)]));
    return [records.sort(([, one], [, other]) => one.time - other.time)];
  });

/** @param {{name: string, withFiles: boolean}} wanted */
export const loadRun = ({ name, withFiles }) =>
  transact("readonly", async (store) => {
    const snapshot = await answer(store.get(keyOf(name, "snapshot")));
    if (!snapshot) throw new Error(`${name} has been deleted`);
    const files = (withFiles && (await answer(store.get(keyOf(name, "files"))))) || [];
    const { mark } = await recordOf(store, name);
    return [{ mark, paths: files.map((file) => file.name) }, snapshot, ...files.map((file) => file.bytes)];
  });

/** Gives its name and its mark. @param {{record: object, paths: string[]}} run @param {Uint8Array[]} contents */
export const createRun = ({ record, paths }, [snapshot, ...contents]) =>
  transact("readwrite", async (store) => {
    const number = 1 + Math.max(0, ...(await namesIn(store)).map((name) => Number(name.replace("run-", "")) || 0));
    const [name, mark] = [`run-${number}`, newMark()];
    store.put(snapshot, keyOf(name, "snapshot"));
    store.put(paths.map((path, index) => ({ name: path, bytes: contents[index] })), keyOf(name, "files"));
    store.put({ ...record, mark, time: Date.now() }, keyOf(name, "record"));
    return [[name, mark]];
  });

/**
 * Gives its mark from now on, or nothing if it has been changed or deleted since it had `mark`.
 * @param {{name: string, mark: string, record: object, hasMoved: boolean}} run
 * @param {Uint8Array[]} contents
 */
export const updateRun = ({ name, mark, record, hasMoved }, [snapshot]) =>
  transact("readwrite", async (store) => {
    if (!(await namesIn(store)).includes(name) || (await recordOf(store, name)).mark !== mark) return [null];
    const next = hasMoved ? newMark() : mark;
    store.put(snapshot, keyOf(name, "snapshot"));
    store.put({ ...record, mark: next, time: Date.now() }, keyOf(name, "record"));
    return [next];
  });

/** @param {{name: string}} run */
export const deleteRun = ({ name }) =>
  transact("readwrite", async (store) => {
    for (const part of ["snapshot", "files", "record", "setup"]) store.delete(keyOf(name, part));
    return [null];
  });
