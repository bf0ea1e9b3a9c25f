// The whole job in the page, on both paths. Whatever it gives is held to what the command line gives.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { cpSync, mkdirSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { test } from "node:test";
import { gzipSync } from "node:zlib";
import * as dawn from "webgpu";
import { browse, fixture, hub, NO_WEBGPU, run, scratch, site, tilegrad, User, WEBGPU } from "./driver.mjs";

const SMALL = "?steps=30&batch_size=2&seq_len=16";
const SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct";
const rows = Array.from({ length: 100 }, (_, row) => `${row};is it the ${["tide;far", "heron;bright"][row % 2]}\n`);
const FAQ = `Id;Ask;Say\n${rows.join("")}`;
writeFileSync(join(scratch, "faq.csv"), FAQ);

const assertNear = (found, expected, within = 1e-3) =>
  assert.ok(found.length === expected.length && expected.every((value, at) => Math.abs(found[at] - value) < within), `${found} against ${expected}`);
const lossesOf = (events) => events.filter(({ event }) => event === "step").map(({ loss }) => loss);
const lossOf = (model, data = "--data tales") => tilegrad(`eval ${data} --device cpu --model`, model)[0].loss;

test("the site is at most 6 MB compressed", () => {
  assert.ok([...site.values()].reduce((sum, bytes) => sum + gzipSync(bytes).length, 0) <= 6e6);
});

for (const [path, flags, device, kernel] of [["WASM CPU", NO_WEBGPU, "cpu", "wasm"], ["WebGPU", WEBGPU, "gpu", "tiled"]]) {
  test(`the six steps on ${path}`, async (context) => {
    hub.models.set(SMOL, fixture("answers"));
    const user = await User.open(await browse(context, flags));
    const requests = [];
    user.page.context().on("request", (request) => requests.push(request));
    await user.drops(["faq.csv", FAQ]);
    await user.reads("are of no known shape");
    await user.clicks("Ask as Prompt", "Say as Reply", "2 Model", "SmolLM2 135M Instruct", "LoRA adapters", path, "1 Data");
    await user.reads("100: 100 kept");
    await user.clicks("3 Train");
    await user.fills("Learning rate", "0.02");
    await user.fills("Steps", "40");
    await user.reads("40 steps of 4");
    assert.ok(!hub.asked.includes("model.safetensors"), "the plan needs no weights");
    await user.trains(40);
    const [plan] = await user.events("plan");
    assert.deepEqual([plan.device, plan.kernel], [device, kernel]);
    const fields = "--data faq.csv --prompt-field Ask --reply-field Say";
    const twin = tilegrad(`train ${fields} --lora-rank 8 --lr 0.02 --steps 40 --device cpu --overwrite --out twin --model`, fixture("answers"));
    assertNear(lossesOf(await user.events("step")), lossesOf(twin));

    await user.clicks("Next: judge it");
    await user.fills("Longest answer", "6");
    await user.clicks("Judge both");
    await user.reads("Exact match");
    const [answers, loss] = [" --generate --max-tokens 6", ""].map((more) => tilegrad(`eval --model twin --against base --device cpu${more}`)[0]);
    assert.ok(answers.correct > answers.against.correct);
    for (const [side, exact, mean] of [["Tuned model", answers, loss], ["Base model", answers.against, loss.against]]) {
      assertNear((await user.after(side)).map(parseFloat), [100 * exact.exact_match, mean.loss]);
    }

    await user.clicks("5 Talk");
    await user.fills("Temperature", "0");
    for (const message of ["is it the heron", "is it the tide"]) {
      await user.fills("Message", message);
      await user.page.keyboard.press("Enter");
      await user.until(async () => /^(bright|far)$/.test((await user.after(message))[0]), "reply");
    }
    assert.deepEqual(await user.after("is it the heron"), ["bright"]);

    await user.clicks("6 Export");
    const tuned = lossOf("twin", fields);
    const [gguf, modelfile] = await user.downloads("Export", path, 2);
    assert.deepEqual([gguf, modelfile].map((file) => basename(file)), ["model.gguf", "Modelfile"]);
    assertNear([lossOf(gguf, fields)], [tuned]);
    for (const [format, more] of [["Hugging Face folder", []], ["PEFT adapters", ["--base", fixture("answers")]]]) {
      await user.clicks(format);
      const [archive] = await user.downloads("Export", path);
      execFileSync("python3", ["-m", "zipfile", "-e", archive, join(scratch, path)]);
      assertNear([tilegrad(`eval ${fields} --device cpu --model`, archive.replace(".zip", ""), ...more)[0].loss], [tuned]);
    }
    await user.clicks("GGUF adapters");
    const [adapters] = await user.downloads("Export", path);
    run("export --model twin --format gguf-lora --overwrite --out model-lora.gguf");
    assert.equal(readFileSync(adapters).length, readFileSync(join(scratch, "model-lora.gguf")).length);

    const asked = hub.asked.length;
    await user.reloads();
    await user.reads("run-1 has finished");
    assert.equal(hub.asked.length, asked, "the model is fetched once");
    assert.ok(requests.every((request) => request.method() === "GET" && !/faq|heron/.test(request.url())));
  });
}

for (const [path, flags, steps] of [["WASM CPU", NO_WEBGPU, 30], ["WebGPU", WEBGPU, 2]]) {
  test(`the first click trains quick on ${path}`, async (context) => {
    // On a software GPU, Muon's products take seconds a step.
    const query = SMALL.replace("30", steps) + (flags === WEBGPU ? "&device=gpu" : "");
    const user = await User.open(await browse(context, flags), query);
    if (flags === WEBGPU) {
      await user.clicks("3 Train", "More settings");
      await user.fills("Validation batches", "1");
      await user.fills("Sample every", "0");
    }
    await user.trains(steps);
    const twin = tilegrad(`train --model quick --steps ${steps} --batch-size 2 --seq-len 16 --device cpu --data tales --overwrite --out first`);
    assertNear(lossesOf(await user.events("step")), lossesOf(twin));
    await user.reads("has finished");
    const [model] = await user.downloads("Download", path);
    assertNear([lossOf(model)], [lossOf("first")]);
    assert.ok(lossOf(model) < lossesOf(twin)[0] - 0.5);
  });
}

test("it takes a model as its own download, a GGUF file or a folder, and data as a folder or tokens", async (context) => {
  const user = await User.open(await browse(context), "?steps=1&batch_size=2&seq_len=8");
  const trainsAs = async (model, data) => {
    await user.trains(1);
    const twin = tilegrad("train --steps 1 --batch-size 2 --seq-len 8 --device cpu --model", model, "--data", data);
    assertNear([...(await user.events("eval")).slice(0, 1), ...(await user.events("step"))].map(({ loss }) => loss), twin.slice(1, 3).map(({ loss }) => loss));
    await user.reads("has finished");
  };
  await user.picks("Choose files…", fixture("version-1/text.txt"));
  await user.reads("text.txt");
  for (const model of ["version-1/downloaded.safetensors", "gguf/qwen3.gguf"].map(fixture)) {
    await user.drops([basename(model), readFileSync(model)]);
    await user.finds(basename(model));
    await trainsAs(model, fixture("version-1/text.txt"));
  }
  await user.clicks("2 Model");
  await user.picks("A model's folder…", fixture("answers"));
  await user.finds("answers");
  mkdirSync(join(scratch, "split"));
  writeFileSync(join(scratch, "split/train.txt"), "the heron was far. ".repeat(40));
  writeFileSync(join(scratch, "split/valid.txt"), "the tide is bright. ".repeat(10));
  await user.clicks("1 Data");
  await user.picks("A folder of data…", join(scratch, "split"));
  await user.reads("gives train.txt, not valid.txt");
  await trainsAs(fixture("answers"), "split");
  run("tokenize --data tales --out tokens.bin --model", fixture("answers"));
  await user.clicks("1 Data");
  await user.picks("Choose files…", join(scratch, "tokens.bin"));
  await user.reads("token file");
  await trainsAs(fixture("answers"), "tokens.bin");

  const sharded = join(scratch, "sharded");
  cpSync(fixture("answers"), sharded, { recursive: true });
  renameSync(join(sharded, "model.safetensors"), join(sharded, "part.safetensors"));
  writeFileSync(join(sharded, "model.safetensors.index.json"), JSON.stringify({ weight_map: { any: "part.safetensors" } }));
  await user.clicks("2 Model");
  await user.picks("A model's folder…", sharded);
  await user.finds("sharded");
  await trainsAs(sharded, "tokens.bin");
  hub.models.set("someone/sharded", sharded);
  await user.clicks("2 Model");
  await user.fills("Hub id", "someone/sharded");
  await user.clicks("Use it");
  await trainsAs(sharded, "tokens.bin");
});

test("it fine-tunes on integers as the command line does, and exports for llm.c", async (context) => {
  run("export --model tiny --format hf --out base");
  hub.models.set("distilbert/distilgpt2", join(scratch, "base"));
  const user = await User.open(await browse(context), SMALL.replace("30", "1"));
  await user.clicks("2 Model", "DistilGPT2", "LoRA adapters");
  // With 4-bit weights, the blocks take one micro-kernel, and the head and the backward pass the other.
  await user.clicks("Frozen weights", "q4", "3 Train", "Precision", "int8");
  await user.trains(1);
  const flags = "train --model base --data tales --steps 1 --batch-size 2 --seq-len 16 --lora-rank 8 --weights q4 --precision int8 --device cpu --out integers";
  const [[plan], [step], native] = [await user.events("plan"), await user.events("step"), tilegrad(flags).find(({ event }) => event === "step")];
  assert.deepEqual([plan.kernel, plan.precision], ["wasm", "int8"]);
  assertNear([step.loss / native.loss, step.grad_norm / native.grad_norm], [1, 1], 5e-3);
  await user.clicks("6 Export", "llm.c");
  const [archive] = await user.downloads("Export", "llmc");
  execFileSync("python3", ["-m", "zipfile", "-e", archive, join(scratch, "llmc")]);
  assertNear([lossOf("llmc/model.bin")], [lossOf("integers")], 0.02);
});

test("it says what will not fit before any weights are fetched", async (context) => {
  const config = JSON.parse(readFileSync(fixture("answers/config.json")));
  const user = await User.open(await browse(context));
  await user.clicks("2 Model");
  for (const [name, layers, message] of [["large", 400, "a smaller model, or use the desktop program"], ["middling", 48, "try “LoRA rank” 8"]]) {
    mkdirSync(join(scratch, name));
    writeFileSync(join(scratch, name, "config.json"), JSON.stringify({ ...config, hidden_size: 1024, intermediate_size: 1024, num_hidden_layers: layers }));
    writeFileSync(join(scratch, name, "tokenizer.json"), readFileSync(fixture("answers/tokenizer.json")));
    hub.models.set(`someone/${name}`, join(scratch, name));
    await user.fills("Hub id", `someone/${name}`);
    await user.clicks("Use it");
    assert.match(await user.reads(message), /^A page has 3.42 GiB of memory/);
  }
  await user.clicks("LoRA adapters");
  await user.reads("Time, roughly");
  assert.ok(!hub.asked.includes("model.safetensors"));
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
  const user = await User.open(await browse(context, WEBGPU), "?device=cpu");
  const { page } = (await user.looks(), user);
  const sources = JSON.parse(await page.evaluate(async () => (await import("./tilegrad_web.js")).shader_sources()));
  const [inF32, inF16] = [false, true].map((has) => sources.filter(([, code]) => code.includes("enable f16") === has));
  assert.ok(inF32.length > 60 && inF16.length > 0);
  assert.deepEqual(await page.evaluate(compilerMessages, { sources: inF32, requiredFeatures: [] }), []);
  const gpu = dawn.create(["backend=null"]);
  assert.deepEqual(await compilerMessages({ sources: inF16, requiredFeatures: ["shader-f16"], gpu }), []);
});
