//! GGUF files as models, on those that tests/fixtures/make_gguf_fixtures.py has llama.cpp's own tools make.

use crate::common::{Folder, assert_contains, assert_within, cpu, fixture, options, steps, trainer_on_tales, weights};
use crate::gguf::types_in;
use serde_json::Value;
use tilegrad::{Device, ExportFormat, Model, ModelOptions, WeightType, block_on};
use tilegrad_native::Kernel;
use tilegrad_native::internal::{Number, decode_bytes, encode};
use tilegrad_native::plain::{noise, values_of, widen};

const ARCHITECTURES: [&str; 6] = ["gpt2", "llama", "qwen2", "qwen3", "gemma3", "smollm3"];

fn bytes_of(name: &str) -> Vec<u8> {
    std::fs::read(fixture(&format!("gguf/{name}"))).unwrap()
}

fn with_file(architecture: &str) -> Folder {
    let folder = Folder::new();
    folder.write("model.gguf", bytes_of(&format!("{architecture}.gguf")));
    folder
}

fn load(folder: &Folder, name: &str, device: &Device) -> tilegrad::Result<Model> {
    Model::load(folder.path(name).to_str().unwrap(), device)
}

/// Holds a model to llama.cpp's tokens, and to transformers' logits.
fn check(model: &Model, architecture: &str) {
    let expected: Value = serde_json::from_slice(&bytes_of("expected.json")).unwrap();
    let (texts, expected, tokenizer) =
        (&expected["texts"], &expected["models"][architecture], model.tokenizer().unwrap());
    let tokens: Vec<Vec<u32>> = serde_json::from_value(expected["tokens"].clone()).unwrap();
    // These put a start token first.
    let start = usize::from(["llama", "gemma3", "smollm3"].contains(&architecture));
    for (index, tokens) in tokens.iter().enumerate() {
        let text = texts[index].as_str().unwrap();
        assert_eq!(tokenizer.encode(text).unwrap(), tokens[start..], "{architecture}: {text:?}");
        assert!(text.contains("<|") || tokenizer.decode(&tokens[start..]).unwrap() == text, "{architecture}: {text:?}");
    }
    let logits: Vec<f64> = serde_json::from_value(expected["logits"].clone()).unwrap();
    // On the CPU, a head in blocks takes a lone row in 8 bits. The loss is in f32 throughout.
    assert_within(&widen(&block_on(model.logits(&tokens[0])).unwrap()), &logits, 0.05);
    let loss = tilegrad_native::plain::log_sum_exp(&logits) - logits[300];
    assert_within(&[crate::decoding::last_loss(model, &[&tokens[0][..], &[300]].concat())], &[loss], 1e-3);
}

pub fn check_all(device: &Device) {
    ARCHITECTURES.into_iter().for_each(|name| check(&load(&with_file(name), "model.gguf", device).unwrap(), name));
}

#[test]
fn every_architecture_has_llama_cpps_tokens_and_transformers_logits() {
    check_all(&cpu(None, 2));
}

#[test]
fn so_it_has_after_an_export_by_way_of_a_folder() {
    for name in ARCHITECTURES {
        let folder = with_file(name);
        folder.run("export --model model.gguf --format hf --out hf").succeeds();
        folder.run("export --model hf --format gguf --out blob").succeeds();
        let generate = |model| {
            folder
                .run(&format!("generate --model {model} --chat --prompt the --max-tokens 0 --device cpu --json"))
                .json()
        };
        for model in ["hf", "blob"] {
            check(&load(&folder, model, &cpu(None, 2)).unwrap(), name);
            assert_eq!(generate(model)["prompt_tokens"], generate("model.gguf")["prompt_tokens"]);
        }
        let settings: Value = serde_json::from_slice(&folder.read("hf/generation_config.json")).unwrap();
        let closing = load(&folder, "hf", &cpu(None, 1)).unwrap().tokenizer().unwrap().encode("<|im_end|>").unwrap();
        assert!(settings["eos_token_id"].as_array().unwrap().contains(&closing[0].into()), "{settings}");
    }
}

/// llama.cpp has no key for it.
#[test]
fn gemmas_scale_of_scores_survives_an_export() {
    let folder = with_file("gemma3");
    folder.run("export --model model.gguf --format hf --out hf").succeeds();
    let logits =
        |name| widen(&block_on(load(&folder, name, &cpu(None, 1)).unwrap().logits(&[300, 310, 320, 330])).unwrap());
    let before = logits("hf");
    folder.edit_json("hf/config.json", |config| config["query_pre_attn_scalar"] = 1.into());
    folder.run("export --model hf --format gguf --out scaled.gguf").succeeds();
    assert_within(&logits("scaled.gguf"), &logits("hf"), 1e-4);
    assert!(before.iter().zip(logits("hf")).any(|(before, after)| (before - after).abs() > 0.01));
}

#[test]
fn our_blocks_are_llama_cpps_or_as_near_to_the_values() {
    let file = bytes_of("blocks.safetensors");
    let file = safetensors::SafeTensors::deserialize(&file).unwrap();
    let floats = |name: &str| -> Vec<f32> { bytemuck::pod_collect_to_vec(file.tensor(name).unwrap().data()) };
    let names = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "MXFP4"];
    for (number, name) in Number::BLOCKED.into_iter().zip(names) {
        let (values, theirs) = (floats("values"), floats(&format!("{name}.values")));
        let their_blocks = file.tensor(&format!("{name}.blocks")).unwrap().data();
        let (mut decoded, mut blocks) = (vec![0.0; values.len()], vec![0; their_blocks.len()]);
        decode_bytes(Kernel::best(), number, &mut decoded, their_blocks).unwrap();
        assert!(decoded == theirs && values_of(number, their_blocks) == theirs, "{name}");

        encode(Kernel::best(), number, &mut blocks, &values).unwrap();
        let ours = values_of(number, &blocks);
        assert!(name.ends_with('K') || ours == theirs, "{name}");
        for row in (0..values.len()).step_by(256) {
            let error = |found: &[f32]| (row..row + 256).map(|at| (found[at] - values[at]).powi(2)).sum::<f32>();
            assert!(error(&ours) <= 1.02 * error(&theirs), "{name} from {row}: {}, {}", error(&ours), error(&theirs));
        }
    }
}

/// The counts are those of `llama-quantize` for the same shapes. A row of 96 is no whole block of 256.
#[test]
fn q4k_is_llama_cpps_mix() {
    let folder = Folder::new();
    let mut shape = ModelOptions::default();
    for (width, expected) in [(256, [(12, 20), (13, 8), (14, 5)]), (96, [(6, 20), (7, 8), (8, 5)])] {
        (shape.width, shape.layers) = (Some(width), Some(8));
        let model = Model::load_with("tiny", &cpu(None, 2), &shape).unwrap();
        block_on(model.export(ExportFormat::Gguf, WeightType::Q4k, folder.path("first.gguf"))).unwrap();
        let types = types_in(&folder.read("first.gguf"));
        assert_eq!(expected.map(|(kind, _)| (kind, types.values().filter(|&&found| found == kind).count())), expected);
        let favoured = (0..8).filter(|layer| types[&format!("blk.{layer}.ffn_down.weight")] == expected[2].0);
        assert_eq!(Vec::from_iter(favoured), [0, 3, 6, 7]);

        // Loading rounds as exporting does, and nothing is rounded twice.
        folder.run("export --model first.gguf --format gguf --weights q4k --out second.gguf --overwrite").succeeds();
        let mut rounded = shape.clone();
        rounded.weights = WeightType::Q4k;
        let expected = weights(&Model::load_with("tiny", &cpu(None, 2), &rounded).unwrap());
        assert!(
            ["first.gguf", "second.gguf"]
                .iter()
                .all(|name| weights(&load(&folder, name, &cpu(None, 2)).unwrap()) == expected)
        );
    }
}

#[test]
fn a_file_trains_as_its_values_do_whole_or_as_a_base_that_stays_in_blocks() {
    let folder = with_file("llama");
    folder.run("export --model model.gguf --format hf --out hf").succeeds();
    let train = |model: &str, flags: &str| {
        let small = "--data tales --lr 0.01 --schedule constant --seq-len 16 --sample-every 0 --val-fraction 0 --device cpu --json";
        folder.run(&format!("train --model {model} {small} {flags}")).succeeds()
    };
    for flags in ["--steps 3", "--steps 3 --lora-rank 2"] {
        let [file, widened] = ["model.gguf", "hf"].map(|model| train(model, flags));
        assert_within(&file.series("step", "loss"), &widened.series("step", "loss"), 1e-3);
        let saved = widened.series("plan", "buffer_bytes")[0] - file.series("plan", "buffer_bytes")[0];
        // In f32 its matrices take 680 KB, and in the file 120.
        assert_eq!(saved > 500e3, flags.contains("lora"), "{saved}");
        train("model.gguf", &format!("{} --out run --overwrite", flags.replace('3', "1")));
        let resumed = folder.run("train --resume run --steps 3 --device cpu --json").succeeds();
        assert_eq!(resumed.series("step", "loss"), file.series("step", "loss")[1..]);
    }
    let int8 = train("model.gguf", "--steps 3 --lora-rank 2 --precision int8").series("step", "loss");
    assert_within(&int8, &train("hf", "--steps 3 --lora-rank 2").series("step", "loss"), 0.05);
    folder.run("eval --model run --data tales --seq-len 16 --device cpu").succeeds();

    let [file, widened] = ["model.gguf", "hf"]
        .map(|name| steps(&mut trainer_on_tales(load(&folder, name, &cpu(None, 2)).unwrap(), options(|_| ()))));
    assert_within(file.as_flattened(), widened.as_flattened(), 1e-4);

    folder.write("model.gguf", bytes_of("qwen3.gguf"));
    folder.run("eval --model run --data tales --device cpu").fails(1, &["has changed"]);
}

/// The bytes of a file, with those from so far after the first `text` on replaced.
fn edited(architecture: &str, text: &str, after: usize, new: &[u8]) -> Vec<u8> {
    let mut bytes = bytes_of(&format!("{architecture}.gguf"));
    let at = bytes.windows(text.len()).position(|found| found == text.as_bytes()).unwrap() + text.len() + after;
    bytes[at..at + new.len()].copy_from_slice(new);
    bytes
}

#[test]
fn what_is_damaged_or_unknown_is_refused_by_name() {
    let (huge, whole) = ((1u64 << 40).to_le_bytes(), bytes_of("qwen3.gguf"));
    let edit = |text, after, new: &[u8]| edited("qwen3", text, after, new);
    // After a tensor's name: the number of its dimensions, its two sizes, its type and its offset.
    let cases = [
        (Vec::new(), "truncated"),
        (whole[..900].to_vec(), "truncated"),
        (whole[..whole.len() - 100].to_vec(), "its header lists"),
        (b"version https://git-lfs".to_vec(), "git lfs pull"),
        (b"<!DOCTYPE html>".to_vec(), "not a GGUF file"),
        (edit("GGUF", 0, &[1]), "version 1"),
        (edit("GGUF", 0, &[0, 0, 0, 3]), "big-endian"),
        (edit("GGUF", 4, &huge), "1099511627776 tensors"),
        (edit("GGUF", 12, &huge), "1099511627776 keys"),
        (edit("GGUF", 20, &huge), "bytes of text"),
        (edit("tokenizer.ggml.tokens", 8, &huge), "items in a list"),
        (edit("tokenizer.ggml.tokens", 4, &[9]), "list of lists"),
        (edit("general.architecture", 12, b"mamba"), "\"mamba\""),
        (edit("tokenizer.ggml.pre", 12, b"jais2"), "\"jais2\""),
        (edit("tokenizer.ggml.model", 12, b"bert"), "\"bert\""),
        (edit("qwen3.block_count", 4, &[3]), "`blk.2.attn_norm.weight` is missing"),
        (edit("qwen3.block_count", 4, &[1]), "no place for the tensor `blk.1."),
        (edit("qwen3.block_count", 4, &[255; 4]), "layers"),
        (edit("qwen3.block_count", 0, &[6]), "`qwen3.block_count` is not one whole number"),
        (edit("qwen3.attention.value_length", 4, &[8]), "`qwen3.attention.value_length`"),
        (edit("qwen3.embedding_length", 4, &[64]), "has shape"),
        (edit("token_embd.weight", 0, &[9]), "9 dimensions"),
        (edit("token_embd.weight", 4, &huge), "cannot have the sizes"),
        (edit("token_embd.weight", 20, &[10]), "Q2_K"),
        (edit("token_embd.weight", 20, &[23]), "IQ4_XS"),
        (edit("token_embd.weight", 20, &[35]), "TQ2_0"),
        (edit("token_embd.weight", 20, &[99]), "type 99"),
        (edit("token_embd.weight", 24, &[32]), "overlaps"),
        (edit("token_embd.weight", 24, &[255; 8]), "its header lists"),
    ];
    for (bytes, cause) in cases {
        let folder = Folder::new();
        folder.write("model.GGUF", bytes);
        assert_contains(&load(&folder, "model.GGUF", &cpu(None, 1)).unwrap_err().to_string(), &["model.GGUF", cause]);
    }
}

#[test]
fn no_byte_of_a_header_can_cause_a_panic() {
    let (folder, device) = (Folder::new(), cpu(None, 1));
    for (seed, name) in (0..240).zip(ARCHITECTURES.into_iter().cycle()) {
        let mut bytes = bytes_of(&format!("{name}.gguf"));
        let [_, place, value, _] = noise(4, seed).try_into().unwrap();
        // Around the keys of its sizes, or the list of its tensors.
        let tensors = bytes.windows(10).position(|found| found == b"token_embd").unwrap();
        bytes[if place < 0.0 { (-700.0 * place) as usize } else { tensors - 400 + (900.0 * place) as usize }] =
            (value.abs() * 256.0) as u8;
        folder.write("model.gguf", bytes);
        if let Ok(model) = load(&folder, "model.gguf", &device) {
            let _ = block_on(model.logits(&[0, 1]));
        }
    }
}
