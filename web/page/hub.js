// Files of the Hugging Face hub, which the browser's cache keeps.

let downloads = new AbortController();

const openCache = async () => self.caches?.open("tilegrad-models").catch(() => {});

/** @param {string} id */
const folderOf = (id) => `https://huggingface.co/${id}/resolve/main/`;

export function abandonDownloads() {
  downloads.abort();
  downloads = new AbortController();
}

/**
 * A file, unless the model has none of that name. Only a whole one is cached, and so is its absence.
 * @param {{id: string, file: string}} wanted
 * @param {(task: string, done: number, total: number) => void} progress
 */
export async function hubFile({ id, file }, progress) {
  const [address, cache, { signal }] = [folderOf(id) + file, await openCache(), downloads];
  const cached = await cache?.match(address);
  const response = cached ?? (await fetch(address, { referrerPolicy: "no-referrer", signal }).catch(unreachable));
  // A full cache costs only a second download.
  const keep = (copy) => cached ?? cache?.put(address, copy).catch(() => {});
  if (response.status === 404) {
    // A model that is not there yet may come.
    if (file !== "config.json") await keep(new Response(null, { status: 404 }));
    return [null];
  }
  if ([401, 403].includes(response.status)) throw new Error("the hub has no such model, or keeps it behind a login");
  if (!response.ok) throw new Error(`the hub answers ${response.status}`);

  const [task, total] = [`Downloading ${file}`, Number(response.headers.get("content-length")) || 1];
  let [done, told] = [0, 0];
  const transform = (chunk, output) => {
    done += chunk.length;
    if (!cached && done - told > total / 200) progress(task, (told = done), total);
    output.enqueue(chunk);
  };
  const body = new Response(response.body.pipeThrough(new TransformStream({ transform })));
  const bytes = await body.arrayBuffer().catch(() => {
    throw new Error("the connection broke off; try again");
  });
  await keep(new Response(bytes));
  return [null, new Uint8Array(bytes)];
}

function unreachable() {
  throw new Error("the hub cannot be reached");
}

/** @param {{id: string}} model */
export async function forgetModel({ id }) {
  const cache = await openCache();
  for (const request of (await cache?.keys()) ?? []) if (request.url.startsWith(folderOf(id))) await cache.delete(request);
}
