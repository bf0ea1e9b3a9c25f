// The site, served from a sub-path with no headers but the types of scripts; a stand-in for the hub; and a person to use them.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { existsSync, mkdtempSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after } from "node:test";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";

export const here = (path) => fileURLToPath(new URL(path, import.meta.url));
export const fixture = (name) => here(`../../tests/fixtures/${name}`);
const dist = process.env.SITE ?? here("../dist");
export const site = new Map(readdirSync(dist).map((name) => [name, readFileSync(join(dist, name))]));
export const scratch = mkdtempSync(join(tmpdir(), "tilegrad-"));

/** Runs the program in the scratch folder. `words` are split at spaces, and `more` are not. */
export const run = (words, ...more) =>
  execFileSync(process.env.TILEGRAD ?? here("../../target/debug/tilegrad"), [...words.split(" "), ...more], { stdio: "pipe", cwd: scratch });
export const tilegrad = (...words) => run(...words, "--json").toString().trim().split("\n").map(JSON.parse);

/** Each model's folder; the files that were asked for; and how to answer for the weights, unless as usual. */
export const hub = { models: new Map(), asked: [], weights: null };

const server = createServer((request, response) => {
  const { pathname } = new URL(request.url, "http://localhost");
  const [, id, file] = pathname.match(/^\/hub\/(.+)\/resolve\/main\/(.+)$/) ?? [];
  if (!id) {
    const name = pathname.replace("/some/folder/", "") || "index.html";
    const type = { html: "text/html", js: "text/javascript" }[name.split(".").pop()] ?? "application/octet-stream";
    return response.writeHead(site.has(name) ? 200 : 404, { "content-type": type }).end(site.get(name));
  }
  hub.asked.push(file);
  response.setHeader("access-control-allow-origin", "*");
  const path = hub.models.has(id) && join(hub.models.get(id), file);
  if (!path || !existsSync(path)) return response.writeHead(path ? 404 : 401).end();
  const bytes = readFileSync(path);
  if (file === "model.safetensors" && hub.weights) return hub.weights(response, bytes);
  response.writeHead(200, { "content-length": bytes.length }).end(bytes);
}).listen(0, "127.0.0.1");
export const origin = () => `http://127.0.0.1:${server.address().port}`;
after(() => {
  server.close().closeAllConnections();
  rmSync(scratch, { recursive: true });
});

const QUIET = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync";
export const WEBGPU = "--enable-unsafe-webgpu --enable-features=Vulkan --use-vulkan=swiftshader --use-webgpu-adapter=swiftshader --use-angle=swiftshader";
export const NO_WEBGPU = "--enable-unsafe-swiftshader";
const PATIENCE = Number(process.env.PATIENCE ?? 240_000);
/** Drawing in software is most of the time, and no test looks at pixels. */
const SCALE = 0.5;

/** A browser with nothing stored, for one test. `settings` are those of Playwright's context. */
export async function browse(test, flags = NO_WEBGPU, settings = {}) {
  const executablePath = process.env.CHROMIUM ?? "/usr/bin/chromium";
  const browser = await chromium.launch({ executablePath, args: `${QUIET} --force-device-scale-factor=${SCALE} ${flags}`.split(" ") });
  const context = await browser.newContext({ viewport: { width: 1100, height: 760 }, deviceScaleFactor: SCALE, ...settings });
  const errors = [];
  Object.assign(hub, { asked: [], weights: null });
  context.on("console", (message) => message.type() === "error" && !message.text().startsWith("Failed to load") && errors.push(message.text()));
  context.on("weberror", (error) => errors.push(String(error.error())));
  context.on("dialog", (dialog) => dialog.accept());
  // As the real hub does, it sends the browser on to where the file is.
  await context.route("https://huggingface.co/**", (route) => {
    const location = `${origin()}/hub${new URL(route.request().url()).pathname}`;
    return route.fulfill({ status: 302, headers: { location, "access-control-allow-origin": "*" } });
  });
  await context.addInitScript(() => {
    window.reports = [];
    window.Worker = class extends Worker {
      constructor(...settings) {
        super(...settings);
        this.addEventListener("message", ({ data }) => reports.push(JSON.parse(data.json)));
      }
    };
  });
  test.after(async () => {
    await browser.close();
    assert.deepEqual(errors, []);
  });
  return context;
}

/** A tab with the page open. The app draws its own controls, so they are found in the tree that it keeps for screen readers. */
export class User {
  static async open(context, query = "") {
    const user = Object.assign(new User(), { page: await context.newPage(), saved: [] });
    user.page.on("download", (download) => user.saved.push(download));
    await user.page.goto(`${origin()}/some/folder/${query}`);
    return user;
  }

  /** What a fresh frame shows. */
  async looks() {
    await this.page.bringToFront();
    await this.page.waitForSelector("#loading", { state: "detached" });
    return this.page.evaluate(async () => {
      const { controls } = await import("./tilegrad_web.js");
      for (let first = JSON.parse(controls())?.frame ?? 0; ; ) {
        await new Promise(requestAnimationFrame);
        const { frame, all } = JSON.parse(controls()) ?? {};
        if (frame > first + 1) return all;
      }
    });
  }

  async texts() {
    return (await this.looks()).filter(({ role }) => ["Label", "ProgressIndicator"].includes(role)).map(({ name, value }) => value ?? name ?? "");
  }

  /** Waits until `find` gives something. */
  async until(find, what) {
    for (const start = Date.now(); ; await this.page.waitForTimeout(Math.min((Date.now() - start) / 4, 2000))) {
      const found = await find();
      if (found) return found;
      if (Date.now() - start > PATIENCE) await this.misses(what);
    }
  }

  async misses(what) {
    assert.fail(`there is no ${what} in: ${(await this.texts()).join(" | ")}`);
  }

  reads(part) {
    return this.until(async () => (await this.texts()).find((text) => text.includes(part)), part);
  }

  /** The text that follows each of this one. */
  async after(text) {
    return (await this.texts()).filter((_, index, all) => all[index - 1] === text);
  }

  async control(name) {
    return (await this.looks()).find((control) => control.name === name && control.role !== "Label");
  }

  finds(name) {
    return this.until(async () => [await this.control(name)].find((control) => control?.disabled === false), name);
  }

  /** The middle of a control, once it is enabled and scrolled into view. */
  async reaches(name) {
    for (const { height } = this.page.viewportSize(); ; ) {
      const [left, top, right, bottom] = (await this.finds(name)).bounds;
      const [x, y] = [(left + right) / 2, (top + bottom) / 2];
      if (top >= 0 && bottom <= height - 8) return [x, y];
      await this.page.mouse.move(x, height / 2);
      await this.page.mouse.wheel(0, y - height / 2);
      await this.page.waitForTimeout(700);
    }
  }

  async clicks(...names) {
    for (const name of names) {
      const [x, y] = await this.reaches(name);
      // Otherwise it would be the second half of a double click.
      if (Math.hypot(x - this.last?.x, y - this.last?.y) < 20) await this.page.waitForTimeout(Math.max(0, this.last.time + 800 - Date.now()));
      await this.page.mouse.click(x, y);
      await this.looks();
      this.last = { x, y, time: Date.now() };
    }
  }

  async fills(name, text) {
    await this.clicks(name);
    await this.page.keyboard.press("Control+A");
    await this.page.keyboard.press("Backspace");
    await this.page.keyboard.insertText(text);
    await this.until(async () => ((await this.control(name)).value ?? "") === text, `${text} in ${name}`);
  }

  /** `files` are pairs of a name and its contents. */
  async drops(...files) {
    await this.looks();
    await this.page.evaluate((files) => {
      const dataTransfer = new DataTransfer();
      for (const [name, base64] of files) dataTransfer.items.add(new File([Uint8Array.from(atob(base64), (c) => c.charCodeAt(0))], name));
      document.querySelector("canvas").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }, files.map(([name, contents]) => [name, Buffer.from(contents).toString("base64")]));
  }

  async picks(button, path) {
    const [chooser] = await Promise.all([this.page.waitForEvent("filechooser"), this.clicks(button)]);
    await chooser.setFiles(path);
  }

  /** Clicks, and saves so many downloads in a `folder` of the scratch one. Gives their paths. */
  async downloads(button, folder, count = 1) {
    await this.clicks(button);
    await this.until(() => this.saved.length >= count, "download");
    const save = async (file) => (await file.saveAs(join(scratch, folder, file.suggestedFilename())), join(scratch, folder, file.suggestedFilename()));
    return Promise.all(this.saved.splice(0).map(save));
  }

  /** Waits for a report from the engine that `wanted` accepts. It draws nothing meanwhile, and so leaves the cores to the engine. */
  async hears(wanted) {
    const found = this.page.waitForFunction(`reports.findLast(${wanted})`, null, { timeout: PATIENCE, polling: 100 });
    return (await found.catch(() => this.misses(`report for ${wanted}`))).jsonValue();
  }

  events(kind) {
    return this.page.evaluate((kind) => reports.map((report) => report.event).filter((event) => event?.event === kind), kind);
  }

  /** The run in hand, as the engine last told of it. */
  async run() {
    return (await this.hears((report) => report.report === "state")).run;
  }

  /** Starts a run, and returns once it has made so many steps. */
  async trains(steps) {
    await this.page.evaluate(() => (reports = []));
    await this.clicks("Start");
    const { report, text } = await this.hears(`(r) => r.report === "error" || (r.event?.event === "step" && r.event.step >= ${steps})`);
    assert.notEqual(report, "error", text);
  }

  async reloads() {
    await this.page.reload();
    await this.hears((report) => report.report === "preview");
  }
}
