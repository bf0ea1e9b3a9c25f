// Whatever the user does and whatever goes wrong, the page loses no model, and stays usable.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { browse, fixture, hub, NO_WEBGPU, origin, tilegrad, User } from "./driver.mjs";

const ENDLESS = "?steps=1000000&batch_size=2&seq_len=16";
const BASE = "someone/base";
hub.models.set(BASE, fixture("answers"));

/** A user who has chosen a model that takes a millisecond a step. */
async function withSmallModel(context, query = ENDLESS) {
  const user = await User.open(context, query);
  await user.clicks("2 Model");
  await user.fills("Hub id", BASE);
  await user.clicks("Use it");
  return user;
}

async function pauses(user) {
  await user.clicks("Pause");
  await user.finds("Resume");
  return user.run();
}

/** The step that a resumed run makes next. */
async function resumes(user) {
  await user.page.evaluate(() => (reports = []));
  await user.clicks("Resume");
  await user.hears((report) => report.event?.event === "step");
  return (await user.events("step"))[0];
}

test("a Start that cannot work gives a message, and the model stays", async (context) => {
  const user = await withSmallModel(await browse(context));
  await user.trains(5);
  await user.clicks("Stop");
  const [before] = await user.downloads("Download", "before");
  await user.fills("Batch size", "1000000");
  await user.clicks("Start");
  await user.finds("Dismiss");
  await user.reads("lower both “Batch size” and “Sequence length”");
  await user.fills("Batch size", "2");
  await user.drops(["empty.txt", ""]);
  await user.reads("The data holds no rows and no text");
  assert.equal(await user.control("Dismiss"), undefined);
  await user.clicks("Start");
  await user.finds("Dismiss");
  const [after] = await user.downloads("Download", "after");
  assert.ok(readFileSync(after).equals(readFileSync(before)));
});

test("two tabs each keep their run, and the table has them all", async (context) => {
  const browser = await browse(context);
  const first = await withSmallModel(browser);
  await first.drops(["été 東京.txt", Buffer.from("Où est passé l'été ? Il était déjà là.\r\n".repeat(200), "latin1")]);
  await first.reads("été 東京.txt");
  await first.trains(20);
  const [start] = await first.events("step");
  await pauses(first);

  // The second finds the first's run, and both go on with it.
  const second = await User.open(browser);
  assert.ok((await resumes(second)).loss < start.loss - 0.1, "it goes on from the trained weights");
  const forked = await pauses(second);
  await resumes(first);
  await first.reads("Another tab has changed run-1, so this one goes on as run-2");
  const own = await pauses(first);
  await second.clicks("Stop");
  await second.fills("Learning rate", "0.003");
  await second.trains(5);
  const fresh = await pauses(second);
  assert.deepEqual([forked.name, own.name, fresh.name], ["run-1", "run-2", "run-3"]);
  for (const [user, { name, step }] of [[first, own], [second, fresh]]) {
    await user.reloads();
    assert.deepEqual([(await user.run()).name, (await user.run()).step], [name, step]);
  }

  await second.clicks("Runs", "Curves of run-2");
  await second.reads("0.003");
  await second.clicks("Delete run-2", "Delete it", "Open run-1");
  await second.reads(`${forked.step} / 1000000`);
  assert.equal((await second.control("Learning rate")).value ?? "", "");
  await second.clicks("Runs");
  await second.finds("Open run-3");
  assert.equal(await second.control("Open run-2"), undefined);
});

test("Start waits while a stored run is restored", async (context) => {
  const user = await withSmallModel(await browse(context));
  await user.trains(5);
  const { step } = await pauses(user);
  await user.page.evaluate(() => caches.delete("tilegrad-models"));
  const asked = new Promise((resolve) => (hub.weights = (response, bytes) => resolve(() => response.end(bytes))));
  await user.page.reload();
  const answer = await asked;
  await user.reads("Opening the run");
  const { disabled, bounds } = await user.control("Start");
  await user.page.mouse.click(bounds[0] + 9, bounds[1] + 9);
  await user.looks();
  answer();
  assert.ok(disabled);
  assert.equal((await resumes(user)).step, step + 1);
});

test("a bad model file with the name of the good one is refused", async (context) => {
  const user = await User.open(await browse(context), "?steps=3&batch_size=2&seq_len=8");
  const good = readFileSync(fixture("version-1/downloaded.safetensors"));
  await user.drops(["mine.safetensors", good]);
  await user.finds("mine.safetensors");
  await user.drops(["text.txt", readFileSync(fixture("version-1/text.txt"))]);
  await user.reads("text.txt");
  const flipped = Buffer.from(good);
  flipped[flipped.length - 100] ^= 1;
  for (const [bad, message] of [[good.subarray(0, -9), "is truncated"], [flipped, "its checksum does not match"]]) {
    await user.drops(["mine.safetensors", bad]);
    await user.reads(message);
  }
  await user.trains(3);
  const twin = tilegrad("train --steps 3 --batch-size 2 --seq-len 8 --device cpu --model", fixture("version-1/downloaded.safetensors"), "--data", fixture("version-1/text.txt"));
  assert.ok(Math.abs((await user.events("step"))[0].loss - twin.find(({ event }) => event === "step").loss) < 1e-3);
  await user.reads("has finished");
  await user.reloads();
  await user.reads("mine.safetensors on text.txt");
});

test("during a run, a reply and a benchmark stop alone, settings are locked, and a double click counts once", async (context) => {
  const user = await User.open(await browse(context), ENDLESS);
  for (const [button, next] of [["Start", "Pause"], ["Pause", "Resume"], ["Resume", "Pause"]]) {
    await user.page.waitForTimeout(1000);
    const place = await user.reaches(button);
    await user.page.mouse.click(...place);
    await user.page.waitForTimeout(150);
    await user.page.mouse.click(...place, { clickCount: 2 });
    await user.page.waitForTimeout(1500);
    await user.finds(next);
  }
  const actions = await user.page.evaluate(() => reports.map((report) => report.job).filter(Boolean));
  assert.deepEqual(actions, ["open", "start", "pause", "resume"]);

  await user.clicks("5 Talk");
  await user.fills("Longest reply", "1000000000");
  await user.fills("Temperature", "0");
  await user.clicks("Send");
  await user.hears((report) => report.report === "text");
  for (const [stop, then] of [["Stop reply", ["Benchmark", "Run on each engine"]], ["Stop benchmark", ["3 Train"]]]) {
    await user.finds(stop);
    const { step } = await user.run();
    await user.clicks(stop);
    await user.hears(`(report) => report.run?.phase === "training" && report.run.step > ${step + 1}`);
    await user.clicks(...then);
  }
  assert.deepEqual(await user.events("done").then((all) => all.filter(({ interrupted }) => interrupted)), []);

  await pauses(user);
  await user.reads("Locked");
  const fields = (await user.looks()).filter(({ role }) => ["TextInput", "ComboBox"].includes(role));
  assert.ok(fields.length >= 6 && fields.every(({ disabled }) => disabled));
});

test("it answers in the middle of a step of a million batches", async (context) => {
  const user = await withSmallModel(await browse(context));
  await user.clicks("3 Train", "More settings");
  await user.fills("Batches a step", "1000000");
  await user.fills("Steps", "1");
  await user.reads("1 step of");
  await user.clicks("Start");
  await user.hears((report) => report.event?.event === "eval");
  await user.clicks("1 Data");
  await user.reads("As base reads it");
  assert.equal((await pauses(user)).step, 0);
});

test("a download that breaks off, is spoilt or is cancelled costs nothing, and can be tried again", async (context) => {
  const user = await User.open(await browse(context), "?steps=2&batch_size=2&seq_len=16");
  await user.trains(2);
  await user.clicks("2 Model");
  await user.fills("Hub id", "someone/nothing");
  await user.clicks("Use it");
  await user.reads("the hub has no such model");
  await user.fills("Hub id", BASE);
  await user.clicks("Use it");
  await user.reads("Time, roughly");
  const half = (response, bytes, then) => response.writeHead(200, { "content-length": bytes.length }).write(bytes.subarray(0, 20_000), then);
  for (const [weights, message] of [
    [(response, bytes) => half(response, bytes, () => setTimeout(() => response.destroy(), 200)), "the connection broke off"],
    [(response, bytes) => response.end(bytes.subarray(0, 20_000)), "is not a whole safetensors file"],
  ]) {
    hub.weights = weights;
    await user.clicks("Start");
    await user.reads(message);
  }
  hub.weights = half;
  await user.clicks("Start");
  await user.hears((report) => report.name === "Downloading model.safetensors");
  await user.clicks("Cancel");
  await user.finds("Start");
  assert.deepEqual([await user.control("Dismiss"), (await user.run()).name], [undefined, "run-1"]);
  hub.weights = null;
  await user.trains(2);
});

test("with full storage it says so, keeps what was stored, and asks before it replaces the model", async (context) => {
  const user = await withSmallModel(await browse(context), "?steps=3&batch_size=2&seq_len=16");
  const devtools = await user.page.context().newCDPSession(user.page);
  await devtools.send("Storage.overrideQuotaForOrigin", { origin: origin(), quotaSize: 2e6 });
  await user.trains(3);
  await user.reads("run-1 has finished");
  await user.clicks("2 Model", "quick");
  await user.trains(3);
  await user.reads("This browser would not store the run (its storage is full)");
  await user.reads("The run has finished");
  await user.clicks("Start");
  await user.reads("Replace this model?");
  await user.clicks("Not now", "Start");
  await user.page.evaluate(() => (reports = []));
  const [model] = await user.downloads("Download it", "full");
  assert.ok(tilegrad("eval --data tales --device cpu --model", model)[0].loss < 5);
  await user.hears((report) => report.event?.event === "done");
  await user.reloads();
  await user.reads("run-1 has finished");
});

for (const version of [1, 2]) {
  test(`a run stored in version ${version} comes back, and goes on as it did there`, async (context) => {
    const read = (name) => readFileSync(fixture(`version-${version}/page-storage/${name}`));
    const { entries, next } = JSON.parse(read("entries.json"), (_, value) => (value?.file ? Uint8Array.from(read(value.file)) : value));
    const browser = await browse(context);
    const page = await browser.newPage();
    await page.goto(`${origin()}/some/folder/storage.js`);
    await page.evaluate(async (entries) => {
      const opening = indexedDB.open("tilegrad", 1);
      opening.onupgradeneeded = () => {
        const store = opening.result.createObjectStore("run");
        for (const [key, value] of Object.entries(entries)) store.put(value, key);
      };
      await new Promise((resolve) => (opening.onsuccess = resolve));
      opening.result.close();
    }, entries);

    const user = await User.open(browser);
    await user.reads(`${next.step - 1} / 1000000`);
    assert.equal((await user.control("Learning rate")).value, "0.0001");
    const { step, loss, grad_norm, lr } = await resumes(user);
    assert.deepEqual([step, lr], [next.step, next.lr]);
    assert.ok(Math.abs(loss - next.loss) < 1e-4 && Math.abs(grad_norm - next.grad_norm) < 1e-3, `${loss} against ${next.loss}`);
    // It is then stored in today's form, with the files that it had.
    const paused = await pauses(user);
    await user.reloads();
    assert.equal((await resumes(user)).step, paused.step + 1);
  });
}

for (const width of [320, 430]) {
  test(`at ${width} px, by touch, all is within reach and a swipe scrolls`, async (context) => {
    const [height, browser] = [640, await browse(context, NO_WEBGPU, { viewport: { width, height: 640 }, hasTouch: true, isMobile: true })];
    const user = await User.open(browser, "?steps=8&batch_size=2&seq_len=16");
    const devtools = await browser.newCDPSession(user.page);
    const touch = (type, ...touchPoints) => devtools.send("Input.dispatchTouchEvent", { type, touchPoints });
    const taps = async (name) => {
      const [left, top, right, bottom] = (await user.finds(name)).bounds;
      await user.page.touchscreen.tap((left + right) / 2, (top + bottom) / 2);
    };
    /** Swipes up the middle, over whatever is there, until the last control is in view. */
    const goesThrough = async (tab) => {
      for (let before = Infinity; ; ) {
        const all = (await user.looks()).filter(({ role }) => ["Label", "Button", "TextInput", "ComboBox", "CheckBox"].includes(role));
        assert.deepEqual(all.filter(({ bounds }) => bounds[0] < 0 || bounds[2] > width), [], tab);
        const end = Math.max(...all.map(({ bounds }) => bounds[3]));
        if (end <= height) return;
        assert.ok(end < before - 20, `a swipe does not scroll ${tab}`);
        before = end;
        await touch("touchStart", { x: width / 2, y: 560 });
        for (const y of [540, 400, 200]) await touch("touchMove", { x: width / 2, y }).then(() => user.looks());
        await touch("touchEnd");
      }
    };
    await user.reads("Example 1");
    await goesThrough("the first step");
    await taps("Start");
    await user.reads("has finished");
    for (const [tab, button, result] of [["2 Model"], ["3 Train"], ["4 Judge", "Judge both", "In the data"], ["5 Talk", "Send", "Start afresh"], ["6 Export"], ["Runs"], ["Benchmark"]]) {
      await taps(tab);
      if (button) await taps(button).then(() => (tab === "4 Judge" ? user.reads(result) : user.finds(result)));
      await goesThrough(tab);
    }
  });
}
