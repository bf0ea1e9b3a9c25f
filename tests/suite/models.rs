//! Models in and out.

use crate::common::{Folder, SMALL, Tensors, assert_contains, cpu, read_tensors, weights, write_tensors};
use safetensors::Dtype;
use serde_json::{Value, json};
use tilegrad::Model;

fn load(folder: &Folder, name: &str) -> tilegrad::Result<Vec<Vec<f32>>> {
    Model::load(folder.path(name).to_str().unwrap(), &cpu(None, 1)).map(|model| weights(&model))
}

/// The fixture in `model`, with its tensors and its weights as loaded.
fn start() -> (Folder, Tensors, Vec<Vec<f32>>) {
    let folder = Folder::new();
    folder.copy_fixture("gpt2", "model");
    let (tensors, loaded) = (read_tensors(folder.path("model/model.safetensors")), load(&folder, "model").unwrap());
    (folder, tensors, loaded)
}

#[test]
fn reads_f16_and_bf16() {
    let (folder, tensors, exact) = start();
    type Round = fn(f32) -> f32;
    let roundings: [(_, Round); 2] =
        [(Dtype::F16, |x| half::f16::from_f32(x).to_f32()), (Dtype::BF16, |x| half::bf16::from_f32(x).to_f32())];
    for (dtype, round) in roundings {
        write_tensors(folder.path("model/model.safetensors"), &tensors, dtype);
        assert!(load(&folder, "model").unwrap().concat() == exact.concat().into_iter().map(round).collect::<Vec<_>>());
    }
}

#[test]
fn reads_shards_bare_names_masks_and_a_repeated_head() {
    let (folder, tensors, exact) = start();
    let mut first: Tensors =
        tensors.iter().map(|(name, tensor)| (name.replace("transformer.", ""), tensor.clone())).collect();
    first.insert("h.0.attn.bias".into(), (vec![1, 1, 2, 2], vec![1.0; 4]));
    first.insert("h.0.attn.masked_bias".into(), (vec![], vec![-1e4]));
    first.insert("lm_head.weight".into(), first["wte.weight"].clone());
    let (second, mut places) = (first.split_off("h.1"), json!({}));
    for (file, shard) in [("a.safetensors", &first), ("b.safetensors", &second)] {
        write_tensors(folder.path("model").join(file), shard, Dtype::F32);
        shard.keys().for_each(|name| places[name] = file.into());
    }
    std::fs::remove_file(folder.path("model/model.safetensors")).unwrap();
    folder.write("model/model.safetensors.index.json", format!("\u{feff}{}", json!({ "weight_map": places })));
    assert!(load(&folder, "model").unwrap() == exact);
    write_tensors(folder.path("model/b.safetensors"), &first, Dtype::F32);
    assert_contains(&load(&folder, "model").unwrap_err().to_string(), &["b.safetensors", "has already"]);
    std::fs::remove_file(folder.path("model/b.safetensors")).unwrap();
    assert_contains(&load(&folder, "model").unwrap_err().to_string(), &["b.safetensors", "missing"]);
}

#[test]
fn settings_that_cannot_be_honoured_are_refused_by_name() {
    let cases: [(&str, Value, &str); 10] = [
        ("model_type", "bert".into(), "model_type"),
        ("activation_function", "swish".into(), "activation_function"),
        ("add_cross_attention", true.into(), "add_cross_attention"),
        ("n_head", 5.into(), "n_head"),
        ("n_layer", (-1).into(), "n_layer"),
        ("vocab_size", (1u64 << 40).into(), "vocab_size"),
        ("n_layer", 3.into(), "`transformer.h.2.ln_1.weight` is missing"),
        ("n_layer", 1.into(), "no place for `transformer.h.1"),
        ("n_inner", 71.into(), "[44, 70] where [44, 71]"),
        ("tie_word_embeddings", false.into(), "`lm_head.weight` is missing"),
    ];
    for (field, value, message) in cases {
        let folder = start().0;
        folder.edit_json("model/config.json", |config| config[field] = value);
        assert_contains(&load(&folder, "model").unwrap_err().to_string(), &[message]);
    }
}

#[test]
fn llama_settings_that_cannot_be_honoured_are_refused_by_name() {
    let cases = [
        ("hidden_act", json!("gelu")),
        ("rope_scaling", json!({ "rope_type": "yarn", "factor": 4.0 })),
        ("rope_scaling", json!({ "rope_type": "llama3" })),
        ("use_sliding_window", json!(true)),
        ("partial_rotary_factor", json!(0.5)),
        ("num_key_value_heads", json!(2)),
        ("head_dim", json!(9)),
        ("quantization_config", json!({ "bits": 4 })),
    ];
    for (field, value) in cases {
        let folder = Folder::new();
        folder.copy_fixture("llama", "model");
        folder.edit_json("model/config.json", |config| config[field] = value);
        assert_contains(&load(&folder, "model").unwrap_err().to_string(), &[field]);
    }
}

#[test]
fn a_missing_or_truncated_model_is_named() {
    let folder = start().0;
    folder.run("generate --model nowhere --device cpu").fails(1, &["there is no model `nowhere`"]);
    folder.run("generate --model gpt2 --device cpu").fails(1, &["not in the cache"]);
    folder.write("model/model.safetensors", &folder.read("model/model.safetensors")[..50_000]);
    folder.run("generate --model model --device cpu").fails(1, &["model.safetensors", "truncated"]);
}

#[test]
fn hugging_face_export_holds_the_tensors_that_transformers_wrote() {
    for name in ["gpt2", "gpt2-unusual", "llama", "qwen2"] {
        let folder = Folder::new();
        folder.copy_fixture(name, "model");
        folder.run("export --model model --format hf --out copy").succeeds();
        assert!(
            read_tensors(folder.path("copy/model.safetensors")) == read_tensors(folder.path("model/model.safetensors"))
        );
        folder.write("tokens.bin", crate::common::token_file(&[1, 5, 9, 2, 22, 3]));
        let loss = |model| folder.run(&format!("eval --model {model} --data tokens.bin --json --device cpu")).json();
        assert_eq!(loss("copy"), loss("model"));
        folder.run("export --model model --format hf --out copy").fails(1, &["exists", "--overwrite"]);
        folder.run("export --model model --format llmc --out model.bin").fails(1, &["--format hf"]);
    }
}

#[test]
fn llmc_export_has_the_published_layout_and_round_trips() {
    let folder = Folder::new();
    folder.run(&format!("train {SMALL} --data tales --steps 2 --out run")).succeeds();
    folder.run("export --model run --format llmc --out model.bin").succeeds();
    assert!(load(&folder, "model.bin").unwrap() == load(&folder, "run").unwrap());
    let text = |model| folder.run(&format!("generate --model {model} --prompt The --device cpu")).succeeds().stdout;
    assert_eq!(text("model.bin"), text("run"));

    let words: Vec<u32> = bytemuck::pod_collect_to_vec(&folder.read("model.bin"));
    assert_eq!(words[..8], [20240326, 3, 16, 257, 1, 2, 16, 384]);
    // After the header, the padded token table, the positions and a norm comes qkv, as [out, in].
    let qkv = &read_tensors(folder.path("run/latest.safetensors"))["transformer.h.0.attn.c_attn.weight"].1;
    assert_eq!(words[256 + (384 + 16 + 2) * 16 + 1], qkv[48].to_bits());

    // Version 5 is the same in bf16.
    let halves: Vec<_> = words[256..].iter().map(|word| (word >> 16) as u16).collect();
    folder.write(
        "half.bin",
        [
            bytemuck::cast_slice::<_, u8>(&[words[0], 5]),
            bytemuck::cast_slice(&words[2..256]),
            bytemuck::cast_slice(&halves),
        ]
        .concat(),
    );
    let cut = |value: f32| f32::from_bits(value.to_bits() & 0xffff_0000);
    assert!(
        load(&folder, "half.bin").unwrap().concat()
            == load(&folder, "run").unwrap().concat().into_iter().map(cut).collect::<Vec<_>>()
    );
}

#[test]
fn gguf_export_refuses_a_tokenizer_that_llama_cpp_cannot_take() {
    let folder = Folder::new();
    folder.run(&format!("train {SMALL} --data tales --steps 1 --tokenizer char --out run")).succeeds();
    folder.run("export --model run --format gguf --out model.gguf").fails(1, &["byte-level"]);
    assert!(!folder.path("model.gguf").exists());
}
