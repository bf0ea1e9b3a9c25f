//! The tensors of a GGUF export, read here as the format's specification lays them out.

use crate::common::{Folder, Tensors, read_tensors, write_llama};
use std::collections::BTreeMap;

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> &'a [u8] {
        self.0.split_off(..count).unwrap()
    }

    fn number(&mut self, bytes: usize) -> usize {
        self.take(bytes).iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
    }

    fn text(&mut self) -> String {
        let len = self.number(8);
        String::from_utf8(self.take(len).to_vec()).unwrap()
    }

    fn skip_value(&mut self, kind: usize) {
        match kind {
            4..=6 => _ = self.take(4),
            7 => _ = self.take(1),
            8 => _ = self.text(),
            9 => {
                let kind = self.number(4);
                (0..self.number(8)).for_each(|_| self.skip_value(kind));
            }
            _ => panic!("a value of type {kind}"),
        }
    }
}

fn values(kind: usize, bytes: &[u8], count: usize) -> Vec<f32> {
    let scale = |block: &[u8]| half::f16::from_le_bytes([block[0], block[1]]).to_f32();
    let q8 = |block: &[u8]| block[2..].iter().map(|&byte| scale(block) * f32::from(byte as i8)).collect::<Vec<_>>();
    let q4 = |block: &[u8]| {
        let nibbles = block[2..].iter().map(|byte| byte & 15).chain(block[2..].iter().map(|byte| byte >> 4));
        nibbles.map(|nibble| scale(block) * (f32::from(nibble) - 8.0)).collect::<Vec<_>>()
    };
    match kind {
        0 => bytemuck::pod_collect_to_vec(&bytes[..4 * count]),
        2 => bytes.chunks(18).take(count / 32).flat_map(q4).collect(),
        8 => bytes.chunks(34).take(count / 32).flat_map(q8).collect(),
        30 => bytes.chunks(2).take(count).map(|two| half::bf16::from_le_bytes([two[0], two[1]]).to_f32()).collect(),
        _ => panic!("a tensor of type {kind}"),
    }
}

/// Each tensor's name, shape, type and bytes.
fn tensors_in(bytes: &[u8]) -> Vec<(String, Vec<usize>, usize, &[u8])> {
    let mut file = Reader(bytes);
    assert_eq!(file.take(8), b"GGUF\x03\0\0\0");
    let (tensors, keys) = (file.number(8), file.number(8));
    for _ in 0..keys {
        let (_key, kind) = (file.text(), file.number(4));
        file.skip_value(kind);
    }
    let describe = |_| {
        let name = file.text();
        let mut shape: Vec<_> = (0..file.number(4)).map(|_| file.number(8)).collect();
        shape.reverse();
        (name, shape, file.number(4), file.number(8))
    };
    let described: Vec<_> = (0..tensors).map(describe).collect();
    let data = &bytes[(bytes.len() - file.0.len()).next_multiple_of(32)..];
    described.into_iter().map(|(name, shape, kind, offset)| (name, shape, kind, &data[offset..])).collect()
}

pub fn types_in(bytes: &[u8]) -> BTreeMap<String, usize> {
    tensors_in(bytes).into_iter().map(|(name, _, kind, _)| (name, kind)).collect()
}

fn values_in(bytes: &[u8]) -> Tensors {
    let read = |(name, shape, kind, data): (String, Vec<usize>, usize, _)| {
        let values = values(kind, data, shape.iter().product());
        (name, (shape, values))
    };
    tensors_in(bytes).into_iter().map(read).collect()
}

fn export(folder: &Folder, model: &str, weights: &str) -> Tensors {
    folder.run(&format!("export --model {model} --format gguf --weights {weights} --out file --overwrite")).succeeds();
    values_in(&folder.read("file"))
}

#[track_caller]
fn assert_same(actual: &Tensors, expected: &Tensors, tolerance: f32) {
    assert!(actual.keys().eq(expected.keys()), "{:?}", actual.keys());
    for (name, (shape, values)) in actual {
        assert_eq!(*shape, expected[name].0, "{name}");
        assert!(values.iter().zip(&expected[name].1).all(|(a, e)| (a - e).abs() <= tolerance), "{name}");
    }
}

fn renamed(name: &str, names: &[(&str, &str)]) -> String {
    names.iter().fold(name.to_owned(), |name, (ours, theirs)| name.replace(ours, theirs))
}

/// llama.cpp's names, and its order of a head's rows: the two halves, dealt alternately.
fn as_llama_cpp_has(llama: &Tensors) -> Tensors {
    let names = [
        ("model.embed_tokens", "token_embd"),
        ("model.norm", "output_norm"),
        ("model.layers", "blk"),
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("self_attn.o_proj", "attn_output"),
        ("self_attn.", "attn_"),
        ("mlp.", "ffn_"),
        ("_proj", ""),
    ];
    let convert = |(name, (shape, values)): (&String, &(Vec<usize>, Vec<f32>))| {
        let dealt =
            |head: &[f32]| (0..8).flat_map(|i| [i, i + 8]).flat_map(|row| head[row * 64..][..64].to_vec()).collect();
        let is_turned = name.contains("q_proj") || name.contains("k_proj");
        let values =
            if is_turned { values.chunks(16 * 64).flat_map::<Vec<_>, _>(dealt).collect() } else { values.clone() };
        (renamed(name, &names), (shape.clone(), values))
    };
    llama.iter().map(convert).collect()
}

#[test]
fn a_llama_has_llama_cpps_names_order_and_blocks() {
    let folder = Folder::new();
    let expected = as_llama_cpp_has(&write_llama(&folder.path("llama")));
    // Weights are below 0.3; each tolerance is a step of that size.
    for (weights, tolerance) in [("f32", 0.0), ("bf16", 0.3 / 256.0), ("q8", 0.3 / 127.0), ("q4", 0.3 / 8.0)] {
        assert_same(&export(&folder, "llama", weights), &expected, tolerance);
    }
}

#[test]
fn adapters_are_merged_before_the_rows_are_ordered() {
    let folder = Folder::new();
    let mut merged = write_llama(&folder.path("llama"));
    folder.run("train --model llama --data tales --lora-rank 2 --steps 2 --lr 0.05 --sample-every 0 --device cpu --out run").succeeds();
    let adapters = read_tensors(folder.path("run/latest.safetensors"));
    for (name, (shape, values)) in merged.iter_mut().filter(|(name, _)| name.contains("_proj")) {
        let half = |half| &adapters[&format!("base_model.model.{}", name.replace("weight", half))].1;
        let (a, b, inputs) = (half("lora_A.weight"), half("lora_B.weight"), shape[1]);
        assert!(b.iter().any(|value| value.abs() > 0.01));
        for (index, value) in values.iter_mut().enumerate() {
            *value += 2.0 * (0..2).map(|r| b[index / inputs * 2 + r] * a[r * inputs + index % inputs]).sum::<f32>();
        }
    }
    assert_same(&export(&folder, "run", "f32"), &as_llama_cpp_has(&merged), 1e-6);

    // llama.cpp adds `alpha / rank * B A` to its own base.
    folder.run("export --model run --format gguf-lora --out lora.gguf").succeeds();
    let (file, mut base) = (folder.read("lora.gguf"), export(&folder, "llama", "f32"));
    let (halves, alpha) = (values_in(&file), [&b"adapter.lora.alpha\x06\0\0\0"[..], &4f32.to_le_bytes()].concat());
    assert!(halves.len() == 3 * 7 * 2 && file.windows(alpha.len()).any(|found| found == alpha));
    for (name, (shape, values)) in
        base.iter_mut().filter(|(name, (shape, _))| name.starts_with("blk") && shape.len() == 2)
    {
        let ([a, b], inputs) = (["a", "b"].map(|half| &halves[&format!("{name}.lora_{half}")]), shape[1]);
        assert_eq!([&a.0[..], &b.0], [[2, inputs], [shape[0], 2]]);
        for (index, value) in values.iter_mut().enumerate() {
            *value += 2.0 * (0..2).map(|r| b.1[index / inputs * 2 + r] * a.1[r * inputs + index % inputs]).sum::<f32>();
        }
    }
    assert_same(&base, &as_llama_cpp_has(&merged), 1e-6);
    folder.run("generate --model lora.gguf --device cpu").fails(1, &["an adapter"]);
    folder.run("export --model llama --format gguf-lora --out none.gguf").fails(1, &["no LoRA adapters"]);
}

#[test]
fn gpt2s_matrices_are_transposed() {
    let folder = Folder::new();
    folder.run("export --model tiny --format hf --out gpt2").succeeds();
    let names = [
        ("transformer.wte", "token_embd"),
        ("transformer.wpe", "position_embd"),
        ("transformer.ln_f", "output_norm"),
        ("transformer.h", "blk"),
        ("ln_1", "attn_norm"),
        ("ln_2", "ffn_norm"),
        ("attn.c_attn", "attn_qkv"),
        ("attn.c_proj", "attn_output"),
        ("mlp.c_fc", "ffn_up"),
        ("mlp.c_proj", "ffn_down"),
    ];
    let convert = |(name, (shape, values)): (String, (Vec<usize>, Vec<f32>))| {
        let tensor = match shape[..] {
            [rows, cols] if name.contains(".c_") => {
                (vec![cols, rows], (0..rows * cols).map(|index| values[index % rows * cols + index / rows]).collect())
            }
            _ => (shape, values),
        };
        (renamed(&name, &names), tensor)
    };
    let expected = read_tensors(folder.path("gpt2/model.safetensors")).into_iter().map(convert).collect();
    assert_same(&export(&folder, "gpt2", "f32"), &expected, 0.0);
}
