//! Long text is tokenised in pieces, and must give the tokens that the `tokenizers` crate gives for it whole.

use crate::common::{Folder, SMALL, fixture, token_file};
use serde_json::{Value, json};
use tilegrad_native::plain::noise;

const QWEN_PATTERN: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// A tokenizer of the fixtures, with the normaliser and the pre-tokenizer of each family.
fn families() -> Vec<(&'static str, Value, Value)> {
    let bytes = |prefix: bool, pattern: bool| json!({ "type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": true, "use_regex": pattern });
    let after = |first: Value, pattern| json!({ "type": "Sequence", "pretokenizers": [first, bytes(false, pattern)] });
    let split = |pattern: &str| {
        after(
            json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false }),
            false,
        )
    };
    let metaspace =
        |scheme, split| json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split });
    let llama2 = [
        json!({ "type": "Prepend", "prepend": "▁" }),
        json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" }),
    ];
    vec![
        ("byte-level", json!(null), bytes(true, true)),
        ("byte-level", json!(null), after(json!({ "type": "Digits", "individual_digits": true }), true)),
        ("byte-level", json!({ "type": "NFC" }), split(QWEN_PATTERN)),
        ("pieces", json!(null), metaspace("first", false)),
        ("pieces", json!(null), metaspace("always", true)),
        ("pieces", json!({ "type": "Sequence", "normalizers": llama2 }), json!(null)),
    ]
}

fn shuffled(parts: &[&str], count: usize, seed: u64) -> String {
    noise(count, seed).iter().map(|value| parts[(value.abs() * 1e6) as usize % parts.len()]).collect()
}

#[test]
fn every_family_of_tokenizer_streams_as_it_encodes_whole() {
    let awkward =
        ["the", " ", "  ", "\n", ".\n\n", "'s", "12", "e\u{301}", "<|im_end|>", "\t", "\u{10fffd}", "and", "東京"];
    let text = [
        &tilegrad::TALES[..40_000],
        &shuffled(&awkward, 25_000, 1),
        &shuffled(&["the", "in", "g", "東"], 35_000, 2),
        &"\n".repeat(40_001),
        "end",
    ]
    .concat();
    let folder = Folder::new();
    folder.write("text", &text);
    for (name, normalizer, pre_tokenizer) in families() {
        folder.write("tokenizer.json", std::fs::read(fixture(&format!("chat/{name}.json"))).unwrap());
        folder.edit_json("tokenizer.json", |file| {
            (file["normalizer"], file["pre_tokenizer"]) = (normalizer, pre_tokenizer.clone())
        });
        folder.run("tokenize --model tokenizer.json --data text --out tokens.bin").succeeds();
        let whole = tokenizers::Tokenizer::from_file(folder.path("tokenizer.json")).unwrap();
        let expected: Vec<_> =
            whole.encode_fast(text.as_str(), true).unwrap().get_ids().iter().map(|&id| id as u16).collect();
        assert!(folder.read("tokens.bin") == token_file(&expected), "{pre_tokenizer}");
    }
}

#[test]
fn a_bpe_is_learned_from_text_without_spaces() {
    let folder = Folder::new();
    folder.write("genes.txt", shuffled(&["A", "C", "G", "T"], 60_000, 3));
    let plan = folder
        .run(&format!("train {SMALL} --data genes.txt --vocab-size 600 --val-fraction 0 --dry-run --json"))
        .json();
    assert!((12_000..20_000).contains(&plan["tokens"].as_u64().unwrap()), "{plan}");
}
