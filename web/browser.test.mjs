// The site, served from a sub-path with no headers but the types of scripts, and used as a person would.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, readdirSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";
import { fileURLToPath } from "node:url";
import { gzipSync } from "node:zlib";
import { chromium } from "playwright-core";
import * as dawn from "webgpu";

const here = (path) => fileURLToPath(new URL(path, import.meta.url));
const site = new Map(readdirSync(here("dist")).map((name) => [name, readFileSync(here(`dist/${name}`))]));
const scratch = mkdtempSync(join(tmpdir(), "tilegrad-"));
const run = (...words) => execFileSync(process.env.TILEGRAD ?? here("../target/debug/tilegrad"), words, { stdio: "pipe" });
const tilegrad = (words, ...more) => run(...words.split(" "), ...more, "--json").toString().trim().split("\n").map(JSON.parse);

const server = createServer((request, response) => {
  const name = new URL(request.url, "http://localhost").pathname.replace("/some/folder/", "") || "index.html";
  const type = { html: "text/html", js: "text/javascript" }[name.split(".").pop()] ?? "application/octet-stream";
  response.writeHead(site.has(name) ? 200 : 404, { "content-type": type }).end(site.get(name));
}).listen(0, "127.0.0.1");
after(() => server.close());

const QUIET = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync";
const WEBGPU = "--enable-unsafe-webgpu --enable-features=Vulkan --use-vulkan=swiftshader --use-webgpu-adapter=swiftshader --use-angle=swiftshader";
const NO_WEBGPU = "--enable-unsafe-swiftshader";
/** The app draws its own buttons, so they are found by where they are. */
const BUTTONS = {
  start: [133, 22], download: [273, 22], generate: [420, 22], webgpu: [194, 196], models: [130, 142], distilgpt2: [130, 269],
  asChosen: [540, 66], write: [318, 245],
};
const SMALL = "?steps=30&batch_size=2&seq_len=16";

async function open(context, flags, query) {
  const executablePath = process.env.CHROMIUM ?? "/usr/bin/chromium";
  const browser = await chromium.launch({ executablePath, args: `${QUIET} ${flags}`.split(" ") });
  const page = await browser.newPage({ viewport: { width: 1000, height: 700 } });
  const [errors, requests] = [[], []];
  page.on("console", (message) => message.type() === "error" && errors.push(message.text()));
  page.on("pageerror", (error) => errors.push(String(error)));
  page.context().on("request", (request) => requests.push(request));
  context.after(async () => {
    if (process.env.SCREENSHOTS) await page.screenshot({ path: join(process.env.SCREENSHOTS, `${context.name}.png`) });
    await browser.close();
    assert.deepEqual(errors, []);
  });
  await page.addInitScript(() => {
    window.reports = [];
    window.Worker = class extends Worker {
      constructor(...settings) {
        super(...settings);
        this.addEventListener("message", ({ data }) => reports.push(JSON.parse(data.json)));
      }
    };
  });
  const user = {
    page,
    requests,
    /** Waits for a report that `wanted` accepts, and fails on an error. */
    async sees(wanted) {
      const found = `reports.find((r) => r.report === "error" || (${wanted})(r))`;
      const report = await (await page.waitForFunction(found, null, { timeout: 600_000, polling: 100 })).jsonValue();
      assert.notEqual(report.report, "error", report.text);
      await page.waitForTimeout(1000); // for the app to draw it
      return report;
    },
    async clicks(button) {
      await page.mouse.move(...BUTTONS[button]);
      await page.waitForTimeout(500);
      await page.mouse.click(...BUTTONS[button], { delay: 100 });
      await page.waitForTimeout(500);
    },
    async drops(name, bytes) {
      await page.evaluate(([name, base64]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([Uint8Array.from(atob(base64), (c) => c.charCodeAt(0))], name));
        document.querySelector("canvas").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
      }, [name, bytes.toString("base64")]);
    },
    async downloads() {
      const [download] = await Promise.all([page.waitForEvent("download"), user.clicks("download")]);
      await download.saveAs(join(scratch, "model.safetensors"));
      return join(scratch, "model.safetensors");
    },
    events: (kind) => page.evaluate((kind) => reports.map((r) => r.event).filter((e) => e?.event === kind), kind),
  };
  await page.goto(`http://127.0.0.1:${server.address().port}/some/folder/${query}`);
  await user.sees((r) => r.report === "estimate");
  return user;
}

const lossOf = (model) => tilegrad("eval --data tales --device cpu --model", model)[0].loss;

/** What the command line gives for the page's settings: each step's loss, and the trained model's. */
function nativeLosses(steps) {
  const out = join(scratch, `run of ${steps}`);
  const flags = `train --model quick --steps ${steps} --batch-size 2 --seq-len 16 --lr 7.8e-3 --device cpu --data tales --overwrite --out`;
  return [tilegrad(flags, out).filter((line) => line.event === "step").map((line) => line.loss), lossOf(out)];
}

async function trainsAsTheCommandLineDoes(user, steps, device, kernel) {
  await user.clicks("start");
  await user.sees((r) => r.event?.event === "done");
  const [[plan], losses] = [await user.events("plan"), (await user.events("step")).map((e) => e.loss)];
  const [native, trained] = nativeLosses(steps);
  assert.deepEqual([plan.device, plan.kernel, losses.length], [device, kernel, steps]);
  native.forEach((loss, step) => assert.ok(Math.abs(losses[step] - loss) < 1e-3, `${losses} against ${native}`));
  const model = await user.downloads();
  const loss = lossOf(model);
  assert.ok(Math.abs(loss - trained) < 1e-3 && loss < losses[0] - 1, `${loss} against ${trained}, from ${losses[0]}`);
  return { model, losses, loss };
}

test("the site is at most 5 MB compressed", () => {
  assert.ok([...site.values()].reduce((sum, bytes) => sum + gzipSync(bytes).length, 0) <= 5e6);
});

test("without WebGPU it trains on the CPU, and takes its model back", async (context) => {
  const user = await open(context, NO_WEBGPU, SMALL);
  const { model, losses, loss } = await trainsAsTheCommandLineDoes(user, 30, "cpu", "wasm");
  assert.ok(Math.max(...losses.slice(-5)) < losses[4], `${losses}`);
  assert.ok(loss < 3.6);
  await user.drops("mine.safetensors", readFileSync(model));
  assert.ok((await user.sees((r) => r.setup?.model === "mine.safetensors")).result.Ok);
  await user.clicks("generate");
  await user.clicks("asChosen");
  await user.clicks("write");
  await user.sees((r) => r.report === "text");
});

test("it trains on WebGPU", async (context) => {
  // On a software GPU, Muon's products take seconds a step.
  const user = await open(context, WEBGPU, SMALL.replace("30", "5"));
  await user.clicks("webgpu");
  await user.sees((r) => r.setup?.device === "gpu");
  await trainsAsTheCommandLineDoes(user, 5, "gpu", "tiled");
});

test("a run on dropped text survives a reload, and sends nothing", async (context) => {
  const user = await open(context, NO_WEBGPU, SMALL.replace("30", "100000"));
  await user.drops("été 東京.txt", Buffer.from("Où est passé l'été ? Il était déjà là.\r\n".repeat(200), "latin1"));
  await user.sees((r) => r.setup?.data?.endsWith(".txt"));
  await user.clicks("start");
  await user.sees((r) => r.event?.step > 5);
  await user.clicks("start"); // it now says Pause
  await user.sees((r) => r.activity === "paused");
  const before = await user.events("step");
  await user.sees(`(r) => r.report === "stored" && r.step === ${before.length}`);
  await user.page.reload();
  await user.sees((r) => r.activity === "paused");
  await user.sees((r) => r.report === "estimate");
  await user.clicks("start"); // Resume
  const { event } = await user.sees(`(r) => r.event?.event === "step" && r.event.step === ${before.length + 1}`);
  assert.ok(event.loss < before[0].loss - 1, "it goes on from the trained weights");
  assert.ok(user.requests.every((request) => request.method() === "GET" && request.url().includes("127.0.0.1")));
});

test("a model of the hub is fetched once, and fine-tuned", async (context) => {
  // A small model stands in for the real one, served by the test in the hub's place.
  run(..."export --model tiny --format hf --overwrite --out".split(" "), join(scratch, "hub"));
  const user = await open(context, NO_WEBGPU, SMALL);
  let fetched = 0;
  await user.page.context().route("https://huggingface.co/distilbert/distilgpt2/resolve/main/*", (route) => {
    fetched += 1;
    const path = join(scratch, "hub", route.request().url().split("/").pop());
    return route.fulfill({ path, headers: { "access-control-allow-origin": "*" } });
  });
  await user.clicks("models");
  await user.clicks("distilgpt2");
  assert.ok((await user.sees((r) => r.setup?.model === "distilgpt2")).result.Ok[1] > 1e9, "the real size is known beforehand");
  await user.clicks("start");
  await user.sees((r) => r.report === "stored");
  await user.page.reload();
  await user.sees((r) => r.report === "saved");
  assert.equal(fetched, 3);
});

test("it fine-tunes on integers as the command line does", async (context) => {
  const base = join(scratch, "base");
  run(..."export --model tiny --format hf --overwrite --out".split(" "), base);
  // With 4-bit weights, the blocks take one micro-kernel, and the head and the backward pass the other.
  const user = await open(context, NO_WEBGPU, SMALL);
  await user.page.evaluate((settings) => {
    const post = Worker.prototype.postMessage;
    Worker.prototype.postMessage = function (message, ...rest) {
      const command = JSON.parse(message.json);
      if (command.setup) Object.assign(command.setup, settings);
      post.call(this, { ...message, json: JSON.stringify(command) }, ...rest);
    };
  }, { model: "distilgpt2", lora_rank: 2, weights: "q4", precision: "int8" });
  await user.page.context().route("https://huggingface.co/distilbert/distilgpt2/resolve/main/*", (route) =>
    route.fulfill({ path: join(base, route.request().url().split("/").pop()), headers: { "access-control-allow-origin": "*" } }),
  );
  await user.clicks("start");
  const { event } = await user.sees((r) => r.event?.event === "step");
  const flags = "train --data tales --steps 1 --batch-size 2 --seq-len 16 --lora-rank 2 --weights q4 --precision int8 --device cpu --model";
  const [[plan], native] = [await user.events("plan"), tilegrad(flags, base).find((line) => line.event === "step")];
  assert.deepEqual([plan.kernel, plan.precision], ["wasm", "int8"]);
  for (const field of ["loss", "grad_norm"]) {
    assert.ok(Math.abs(event[field] / native[field] - 1) < 5e-3, `${field}: ${event[field]} against ${native[field]}`);
  }
});

/** Runs in the page or here. */
async function compilerMessages({ sources, requiredFeatures, gpu = navigator.gpu }) {
  const device = await (await gpu.requestAdapter()).requestDevice({ requiredFeatures });
  const found = [];
  for (const [name, code] of sources) {
    const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
    found.push(...messages.map((message) => `${name}, line ${message.lineNum}: ${message.message}`));
  }
  device.destroy();
  return found;
}

// SwiftShader has no f16, so those variants go to Dawn, which is Chromium's WebGPU, on its device that computes nothing.
test("Chromium compiles every kernel variant", async (context) => {
  const { page } = await open(context, WEBGPU, "?device=cpu");
  const sources = JSON.parse(await page.evaluate(async () => (await import("./tilegrad_web.js")).shader_sources()));
  const [inF32, inF16] = [false, true].map((has) => sources.filter(([, code]) => code.includes("enable f16") === has));
  assert.ok(inF32.length > 60 && inF16.length > 0);
  assert.deepEqual(await page.evaluate(compilerMessages, { sources: inF32, requiredFeatures: [] }), []);
  const gpu = dawn.create(["backend=null"]);
  assert.deepEqual(await compilerMessages({ sources: inF16, requiredFeatures: ["shader-f16"], gpu }), []);
});
