//! Adapters, and weights in fewer bits.

use crate::common::{
    Folder, SMALL, assert_contains, assert_within, cpu, fixture, read_tensors, token_file, write_llama, write_tensors,
};

/// A small model in `base`, whose rows are whole blocks, and some other text in `text`.
fn start() -> Folder {
    let folder = Folder::new();
    folder
        .run(&format!(
            "train {} --data tales --steps 400 --lr 2e-3 --out base",
            SMALL.replace("--width 16", "--width 64")
        ))
        .succeeds();
    folder.write("text", "one two three four five six. ".repeat(40));
    folder
}

const TUNE: &str = "train --model base --data text --lora-rank 4 --lr 1e-2 --sample-every 0 --device cpu --json";

fn loss(folder: &Folder, model: &str) -> f64 {
    folder.run(&format!("eval --model {model} --data text --json --device cpu")).json()["loss"].as_f64().unwrap()
}

#[test]
fn adapters_alone_are_trained_saved_exported_and_merged() {
    let folder = start();
    let run = folder.run(&format!("{TUNE} --lora-targets c_attn,mlp.c_proj --steps 150 --out run")).succeeds();
    assert_eq!(run.series("plan", "trainable_parameters"), [(4 * (64 + 192) + 4 * (256 + 64)) as f64]);
    assert_eq!(
        read_tensors(folder.path("run/latest.safetensors")).len(),
        3 * 4 + 1,
        "four halves, their moments, and the checksum"
    );
    folder.run("export --model run --format peft --out adapter").succeeds();
    folder.run("export --model adapter --format hf --out merged").succeeds();
    folder.run("export --model run --format llmc --out merged.bin").succeeds();
    let tuned = loss(&folder, "run");
    assert!(tuned < loss(&folder, "base") - 0.5, "{tuned}");
    assert_within(&["adapter", "merged", "merged.bin"].map(|model| loss(&folder, model)), &[tuned; 3], 1e-4);
    folder.run("export --model merged --format peft --out none").fails(1, &["no LoRA adapters"]);
}

#[test]
fn the_backward_pass_may_stop_at_any_layer() {
    crate::pytorch::check_each_lowest_layer(&cpu(None, 2));
}

#[test]
fn only_the_last_blocks_are_adapted_planned_for_and_exported() {
    let folder = Folder::new();
    write_llama(&folder.path("llama"));
    folder.write("text", &tilegrad::TALES[..3000]);
    let tune = "train --model llama --data text --lora-rank 4 --lr 1e-2 --sample-every 0 --device cpu --json";
    let plan = |flags| folder.run(&format!("{tune} --dry-run {flags}")).json();
    let [last, all] = ["--lora-layers 1", ""].map(plan);
    let mut every_block = plan("--lora-layers 3");
    every_block["memory_bytes"] = all["memory_bytes"].clone(); // it counts the process, which varies
    assert_eq!(all, every_block);
    assert_eq!(3 * last["trainable_parameters"].as_u64().unwrap(), all["trainable_parameters"]);
    assert!(
        ["buffer_bytes", "flop_per_step"]
            .iter()
            .all(|field| last[field].as_f64().unwrap() < 0.8 * all[field].as_f64().unwrap())
    );

    let whole = folder.run(&format!("{tune} --lora-layers 2 --steps 4")).succeeds().series("step", "loss");
    folder.run(&format!("{tune} --lora-layers 2 --steps 2 --out run")).succeeds();
    assert_eq!(
        folder.run("train --resume run --steps 4 --json --device cpu").succeeds().series("step", "loss"),
        whole[2..]
    );
    folder.run("export --model run --format peft --out adapter").succeeds();
    let config: serde_json::Value = serde_json::from_slice(&folder.read("adapter/adapter_config.json")).unwrap();
    assert_eq!(config["layers_to_transform"], serde_json::json!([1, 2]));
    assert_eq!((&config["layers_pattern"], &config["target_modules"][0]), (&"layers".into(), &"down_proj".into()));
    let tensors = read_tensors(folder.path("adapter/adapter_model.safetensors"));
    assert!(tensors.len() == 2 * 7 * 2 && tensors.keys().all(|name| !name.contains("layers.0.")));
    assert_eq!(loss(&folder, "adapter"), loss(&folder, "run"));

    for flags in ["--lora-layers 0", "--lora-layers 4"] {
        folder.run(&format!("{tune} {flags}")).fails(2, &["--lora-layers", "from 1 to 3"]);
    }
    folder
        .run(&format!("{tune} --lora-layers 1 --lora-targets layers.0.mlp.up_proj"))
        .fails(2, &["no layer in the blocks"]);
    folder.run("train --model llama --data text --lora-layers 1 --device cpu").fails(2, &["--lora-rank"]);
}

#[test]
fn a_lora_run_on_4_bit_weights_resumes_exactly_and_notices_a_changed_base() {
    let folder = start();
    let whole = folder.run(&format!("{TUNE} --weights q4 --steps 6")).succeeds().series("step", "loss");
    folder.run(&format!("{TUNE} --weights q4 --steps 3 --out run")).succeeds();
    assert_eq!(
        folder.run("train --resume run --steps 6 --json --device cpu").succeeds().series("step", "loss"),
        whole[3..]
    );
    folder.run(&format!("{TUNE} --out base --overwrite")).fails(2, &["own input"]);
    folder.run("train --resume base --steps 401 --device cpu").succeeds();
    folder.run("generate --model run --device cpu").fails(1, &["base has changed"]);
}

#[test]
fn fewer_bits_take_less_memory_and_change_the_loss_little() {
    let folder = start();
    let memory =
        |weights| folder.run(&format!("{TUNE} --weights {weights} --dry-run")).json()["buffer_bytes"].as_u64().unwrap();
    assert!(["q4", "q8", "bf16", "f32"].map(memory).is_sorted_by(|a, b| a < b));
    for (weights, tolerance) in [("bf16", 0.005), ("q8", 0.01), ("q4", 0.1)] {
        let difference = (loss(&folder, &format!("base --weights {weights}")) - loss(&folder, "base")).abs();
        assert!(difference > 0.0 && difference < tolerance, "{weights}: {difference}");
        folder.run(&format!("generate --model base --weights {weights} --device cpu")).succeeds();
    }
    folder.run("train --model base --data text --weights q8 --device cpu").fails(2, &["--lora-rank"]);
    folder.run("export --model base --format hf --weights q8 --out hf").fails(2, &["gguf"]);
}

#[test]
fn what_an_adapter_cannot_mean_is_refused_by_name() {
    let folder = start();
    folder.run(&format!("{TUNE} --lora-targets q_proj")).fails(2, &["q_proj", "c_attn, c_fc, c_proj"]);
    folder.run("train --model tiny --data text --lora-rank 4 --device cpu").fails(2, &["from scratch"]);
    let load = |change: &dyn Fn(&mut serde_json::Value)| {
        folder.copy_fixture("gpt2-lora", "adapter");
        folder.edit_json("adapter/adapter_config.json", |config| {
            config["base_model_name_or_path"] = fixture("gpt2").to_str().into()
        });
        folder.edit_json("adapter/adapter_config.json", change);
        folder.run("export --model adapter --format hf --out merged").fails(1, &[]).stderr
    };
    let variants = ["use_bdlora", "kasa_config", "velora_config", "monteclora_config", "arrow_config", "rank_pattern"];
    let variants = variants.map(|field| (field, serde_json::json!({ "c_fc": 2 })));
    for (field, value) in [("use_dora", true.into()), ("bias", "all".into())].into_iter().chain(variants) {
        assert_contains(&load(&|config| config[field] = serde_json::Value::clone(&value)), &[field]);
    }
    assert_contains(&load(&|config| config["r"] = 4.into()), &["lora_A", "[3, 44] where [4, 44]"]);
    let stray = |_: &mut serde_json::Value| {
        let mut tensors = read_tensors(folder.path("adapter/adapter_model.safetensors"));
        tensors.insert("base_model.model.lm_head.lora_A.weight".into(), (vec![3, 44], vec![0.0; 132]));
        write_tensors(folder.path("adapter/adapter_model.safetensors"), &tensors, safetensors::Dtype::F32);
    };
    assert_contains(&load(&stray), &["no place for", "lm_head.lora_A"]);
}

/// tests/suite/pytorch.rs checks its gradients.
#[test]
fn an_adapters_own_copies_of_modules_are_trained_saved_exported_and_merged() {
    let folder = Folder::new();
    ["qwen2", "qwen2-lora-saved"].iter().for_each(|name| folder.copy_fixture(name, &format!("tests/fixtures/{name}")));
    folder.write("tokens.bin", token_file(&(0..200).map(|index| index * index % 37).collect::<Vec<_>>()));
    let train = "--data tokens.bin --seq-len 8 --val-fraction 0 --lr 1e-2 --device cpu --steps 2";
    folder.run(&format!("train --model tests/fixtures/qwen2-lora-saved {train} --out run")).succeeds();
    folder.run("train --resume run --steps 3 --device cpu").succeeds();
    for format in ["peft", "hf"] {
        folder.run(&format!("export --model run --format {format} --out {format}")).succeeds();
    }
    let loss = |model| {
        folder.run(&format!("eval --model {model} --data tokens.bin --json --device cpu")).json()["loss"]
            .as_f64()
            .unwrap()
    };
    assert_within(&[loss("peft"), loss("hf")], &[loss("run"); 2], 1e-5);
    let [before, after] = ["tests/fixtures/qwen2-lora-saved", "peft"]
        .map(|name| read_tensors(folder.path(name).join("adapter_model.safetensors")));
    assert!(before.keys().eq(after.keys()) && before.iter().all(|(name, tensor)| after[name] != *tensor));

    // With added tokens, as PEFT stores them: each table three times.
    let mut grown = after;
    for (module, value) in [("model.embed_tokens", 0.5), ("lm_head", 0.0)] {
        for (wrapper, value) in [("", value), (".modules_to_save", value), (".original_module", f32::NAN)] {
            grown.insert(format!("base_model.model.{module}{wrapper}.weight"), (vec![41, 24], vec![value; 41 * 24]));
        }
    }
    write_tensors(folder.path("peft/adapter_model.safetensors"), &grown, safetensors::Dtype::F32);
    assert_within(&[loss("peft")], &[41f64.ln()], 1e-5);
}

#[test]
fn a_saved_table_that_stays_tied_is_exported_under_both_names() {
    let folder = Folder::new();
    ["gpt2", "gpt2-lora"].iter().for_each(|name| folder.copy_fixture(name, &format!("tests/fixtures/{name}")));
    let names = ["transformer.wte", "lm_head"].map(|module| format!("base_model.model.{module}.weight"));
    let base = read_tensors(fixture("gpt2/model.safetensors"));
    let table = base.iter().find(|(name, _)| name.ends_with("wte.weight")).unwrap().1;
    let weights = folder.path("tests/fixtures/gpt2-lora/adapter_model.safetensors");
    let mut tensors = read_tensors(&weights);
    tensors.extend(names.clone().map(|name| (name, table.clone())));
    write_tensors(&weights, &tensors, safetensors::Dtype::F32);
    folder.edit_json("tests/fixtures/gpt2-lora/adapter_config.json", |config| {
        (config["modules_to_save"], config["ensure_weight_tying"]) = (serde_json::json!(["wte"]), true.into());
    });
    folder.run("export --model tests/fixtures/gpt2-lora --format peft --out once").succeeds();
    folder.run("export --model once --format peft --out twice").succeeds();
    assert_eq!(read_tensors(folder.path("twice/adapter_model.safetensors")), tensors);

    // Given that name alone, PEFT cannot keep the tie, and trains the table apart from the head.
    tensors.remove(&names[1]);
    write_tensors(&weights, &tensors, safetensors::Dtype::F32);
    folder.run("export --model tests/fixtures/gpt2-lora --format peft --out apart").succeeds();
    assert_eq!(read_tensors(folder.path("apart/adapter_model.safetensors")), tensors);
}
