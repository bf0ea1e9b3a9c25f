//! What Qwen3, Gemma 3 and SmolLM3 add: their settings, a window's cache, and tables that train beside adapters.

use crate::common::{Folder, assert_contains, assert_within, column, cpu, fixture, read_tensors, weights};
use crate::decoding::last_loss;
use serde_json::{Value, json};
use tilegrad::{Device, GenerateOptions, Message, Model, block_on};
use tilegrad_native::plain::{log_sum_exp, widen};

fn load(folder: &Folder, name: &str, device: &Device) -> tilegrad::Result<Model> {
    Model::load(folder.path(name).to_str().unwrap(), device)
}

fn logits(folder: &Folder, name: &str) -> Vec<f32> {
    block_on(load(folder, name, &cpu(None, 1)).unwrap().logits(&Vec::from_iter(0..20))).unwrap()
}

/// A fixture as `model`, with some fields of its configuration changed.
fn with_fixture(name: &str, changes: Value) -> Folder {
    let folder = Folder::new();
    folder.copy_fixture(name, "model");
    folder.edit_json("model/config.json", |config| {
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone())
    });
    folder
}

/// A Gemma with a tokenizer, a window of 6 in five of its six blocks, and a context far beyond their ring of 288.
fn with_gemma() -> Folder {
    let folder = Folder::new();
    folder
        .run_with("export --format hf --out gemma --model", &[fixture("gguf/gemma3.gguf").to_str().unwrap()])
        .succeeds();
    folder.edit_json("gemma/config.json", |config| config["max_position_embeddings"] = 100_000.into());
    folder
}

#[test]
fn each_way_to_write_a_setting_gives_the_same_model() {
    let older_gemma = json!({
        "rope_parameters": null, "rope_theta": 200, "rope_local_base_freq": 30, "rope_scaling": { "rope_type": "linear", "factor": 3 },
        "layer_types": null, "sliding_window_pattern": 2,
    });
    let by_rule = json!({ "layer_types": null });
    let by_interval = json!({ "layer_types": null, "no_rope_layers": null, "no_rope_layer_interval": 2 });
    for (name, changes) in [("gemma3", older_gemma), ("qwen3", by_rule), ("smollm3", by_interval)] {
        let (expected, folder) = (logits(&with_fixture(name, json!({})), "model"), with_fixture(name, changes));
        folder.run("export --model model --format hf --out exported").succeeds();
        assert!(logits(&folder, "model") == expected && logits(&folder, "exported") == expected, "{name}");
    }
}

#[test]
fn what_else_would_change_their_arithmetic_is_refused_by_name() {
    let cases = [
        ("gemma3", "model_type", json!("gemma3")),
        ("gemma3", "attn_logit_softcapping", json!(50.0)),
        ("gemma3", "use_bidirectional_attention", json!(true)),
        ("gemma3", "hidden_activation", json!("mish")),
        ("gemma3", "final_logit_softcapping", json!(0)),
        ("gemma3", "query_pre_attn_scalar", json!(-1)),
        ("gemma3", "sliding_window", json!(null)),
        ("gemma3", "sliding_window", json!(0)),
        ("gemma3", "rope_scaling", json!({ "rope_type": "yarn", "factor": 4.0 })),
        ("qwen3", "rope_scaling", json!({ "rope_type": "yarn", "factor": 4.0 })),
        ("qwen3", "hidden_act", json!("relu2")),
        ("qwen3", "layer_types", json!(["full_attention", "linear_attention", "full_attention"])),
        ("qwen3", "layer_types", json!(["sliding_attention"])),
        ("smollm3", "no_rope_layers", json!([1])),
    ];
    for (name, field, value) in cases {
        let folder = with_fixture(name, json!({ field: value }));
        assert_contains(&load(&folder, "model", &cpu(None, 1)).unwrap_err().to_string(), &[field]);
    }
}

#[test]
fn what_llama_cpp_would_compute_otherwise_is_not_exported() {
    for (name, cause) in [("qwen3", "biases"), ("smollm3", "`sliding_window`")] {
        with_fixture(name, json!({}))
            .run("export --model model --format gguf --out file")
            .fails(1, &[name, cause, "--format hf"]);
    }
}

/// Before and after the ring has gone round.
pub fn check_decoding(device: &Device) {
    for name in ["qwen3", "smollm3", "gemma3"] {
        let model = load(&with_fixture(name, json!({ "max_position_embeddings": 700 })), "model", device).unwrap();
        let text = Vec::from_iter((0..601).map(|at| at * at / 7 % 37));
        for len in [3, 9, 289, 600] {
            let logits = widen(&block_on(model.logits(&text[..len])).unwrap());
            assert_within(
                &[log_sum_exp(&logits) - logits[text[len] as usize]],
                &[last_loss(&model, &text[..=len])],
                2e-3,
            );
        }
    }
}

#[test]
fn decoding_under_a_window_agrees_with_a_whole_pass() {
    check_decoding(&cpu(None, 2));
}

/// The first pair part near their ends, and the second so early that a ring has lost what they share.
pub fn check_prompts_together(device: &str) {
    let (folder, tale) = (with_gemma(), tilegrad::TALES[..1400].to_lowercase());
    let prompts =
        [&tale[..600], &format!("{} the fox", &tale[..590]), &tale[700..], &format!("{} a", &tale[700..760]), "the"];
    folder.write("prompts.jsonl", String::from_iter(prompts.map(|prompt| format!("{}\n", json!({ "text": prompt })))));
    let generate = format!("generate --model gemma --max-tokens 6 --temperature 0 --json {device}");
    let alone = prompts.map(|prompt| folder.run_with(&generate, &["--prompt", prompt]).json());
    assert!(alone[0]["prompt_tokens"].as_u64().unwrap() > 300);
    for size in [1, 5] {
        let together = folder.run(&format!("{generate} --data prompts.jsonl --batch-size {size}")).succeeds().lines();
        assert_eq!(column(&together, "text"), column(&alone, "text"));
        assert!(together[..2].iter().any(|reply| reply["cached_tokens"].as_u64().unwrap() > 290), "{together:?}");
    }
}

#[test]
fn prompts_share_only_what_a_ring_still_has() {
    check_prompts_together("--device cpu");
}

#[test]
fn a_long_chat_under_a_window_answers_as_if_afresh() {
    let (folder, mut options) = (with_gemma(), GenerateOptions::default());
    let input = String::from_iter((0..5).map(|turn| format!("{turn} {}\n", "the heron and the fox ".repeat(12))));
    let replies = folder
        .run_on_input("chat --model gemma --temperature 0 --max-tokens 4 --json --device cpu", &input)
        .succeeds()
        .lines();
    let (model, mut messages) = (load(&folder, "gemma", &cpu(None, 1)).unwrap(), Vec::new());
    (options.temperature, options.max_tokens) = (0.0, 4);
    for (message, reply) in input.lines().zip(&replies) {
        messages.push(Message::new("user", message.trim()));
        let afresh: String = model.chat(&messages, &options).unwrap().map(Result::unwrap).collect();
        assert_eq!(reply["text"], afresh);
        messages.push(Message::new("assistant", afresh.trim()));
    }
    assert!(replies[4]["cached_tokens"].as_u64().unwrap() > 400, "{replies:?}");
}

/// Keys and values take 128 bytes a token in a block, and the angles 64 in all.
#[test]
fn a_window_saves_cache() {
    let (folder, generate) =
        (with_gemma(), "generate --model gemma --prompt the --max-tokens 100000 --stop e --device cpu --max-memory 30");
    folder.run(generate).succeeds();
    folder.edit_json("gemma/config.json", |config| config["sliding_window"] = 100_000.into());
    folder.run(generate).fails(1, &["keys and values", "more than is free"]);
}

#[test]
fn a_token_for_images_may_lie_past_the_table() {
    let folder = with_gemma();
    let add = |json: &mut Value, id: u32, text: &str| {
        let token = json!({ "id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false });
        json["added_tokens"].as_array_mut().unwrap().push(token);
    };
    folder.edit_json("gemma/tokenizer.json", |json| (349..=352).for_each(|id| add(json, id, &format!("<image_{id}>"))));
    folder.run("generate --model gemma --prompt the --max-tokens 9 --device cpu").succeeds();
    folder.run("export --model gemma --format gguf --out gemma.gguf").succeeds();
    folder.run("generate --model gemma --prompt <image_352> --device cpu").fails(1, &["`<image_352>`", "no weights"]);
    folder.write("text", "the <image_352> heron");
    folder.run("eval --model gemma --data text --device cpu").fails(1, &["token 352", "--literal-special-tokens"]);
}

/// With a head that is tied to the table, and one that is not.
#[test]
fn the_tables_train_beside_the_adapters() {
    let cases = [
        ("gemma3", &["model.embed_tokens"][..]),
        ("gpt2", &["transformer.wte"]),
        ("qwen3", &["lm_head", "model.embed_tokens"]),
    ];
    for (base, tables) in cases {
        let folder = Folder::new();
        folder.write("base.gguf", std::fs::read(fixture(&format!("gguf/{base}.gguf"))).unwrap());
        let train = "train --model base.gguf --data tales --lora-rank 2 --lr 0.01 --schedule constant --seq-len 16 --sample-every 0 --val-fraction 0 --device cpu --json";
        let losses = |flags: &str| folder.run(&format!("{train} {flags}")).succeeds().series("step", "loss");
        let (frozen, trained) = (losses("--steps 4"), losses("--steps 4 --train-embeddings"));
        assert!((trained[0] - frozen[0]).abs() < 1e-5 && trained[3] < frozen[3] - 1e-3, "{trained:?}, {frozen:?}");
        losses("--steps 2 --train-embeddings --out run");
        assert_eq!(
            folder.run("train --resume run --steps 4 --device cpu --json").succeeds().series("step", "loss"),
            trained[2..]
        );

        ["peft", "hf"].iter().for_each(|format| {
            _ = folder.run(&format!("export --model run --format {format} --out {format}")).succeeds()
        });
        let config: Value = serde_json::from_slice(&folder.read("peft/adapter_config.json")).unwrap();
        assert_eq!(
            (&config["modules_to_save"], config["ensure_weight_tying"] == true),
            (&json!(["lm_head", tables[tables.len() - 1]]), tables.len() == 1)
        );
        let (saved, before) = (
            read_tensors(folder.path("peft/adapter_model.safetensors")),
            load(&folder, "base.gguf", &cpu(None, 1)).unwrap(),
        );
        for table in tables {
            let before = block_on(before.parameter(&format!("{table}.weight"))).unwrap();
            let moved = saved[&format!("base_model.model.{table}.weight")]
                .1
                .iter()
                .zip(before)
                .map(|(now, then)| (now - then).abs());
            assert!((0.01..0.1).contains(&moved.fold(0.0, f32::max)), "{table}");
        }
        let [run, peft] = ["run", "peft"].map(|name| weights(&load(&folder, name, &cpu(None, 1)).unwrap()));
        assert!(run == peft);
        assert_within(&widen(&logits(&folder, "hf")), &widen(&logits(&folder, "run")), 1e-4);
        folder
            .run("export --model run --format gguf-lora --out lora.gguf")
            .fails(1, &[tables[tables.len() - 1], "--format gguf"]);
        folder.run("train --model base.gguf --data tales --train-embeddings").fails(2, &["--lora-rank"]);
    }
}
