//! Chat and prompt/completion data. With the byte tokenizer, each byte is a token.

use crate::common::{Folder, Outcome, assert_contains, assert_within, write_records};
use serde_json::{Value, json};

const SCRATCH: &str =
    "train --layers 1 --heads 2 --width 48 --context 64 --val-fraction 0 --sample-every 0 --device cpu --json";

fn conversation(turns: &[&str]) -> Value {
    let messages: Vec<_> = turns
        .iter()
        .zip(["user", "assistant"].iter().cycle())
        .map(|(content, role)| json!({ "role": role, "content": content }))
        .collect();
    json!({ "messages": messages })
}

/// The summed loss, and the number of targets.
fn evaluate(folder: &Folder, model: &str, records: &[Value]) -> (f64, u64) {
    write_records(folder, "eval.jsonl", records);
    let result = folder.run(&format!("eval --model {model} --data eval.jsonl --json --device cpu")).json();
    (result["loss"].as_f64().unwrap() * result["tokens"].as_f64().unwrap(), result["tokens"].as_u64().unwrap())
}

#[test]
fn only_replies_and_their_end_tokens_count_and_examples_stay_apart() {
    let folder = Folder::new();
    let records = [
        conversation(&["a long question", "no"]),
        conversation(&["q", "one", "q", "three"]),
        json!({ "prompt": "2+2=", "completion": "4" }),
    ];
    let alone = records.each_ref().map(|record| evaluate(&folder, "tiny", std::slice::from_ref(record)));
    // The plain template puts a space before a reply.
    assert_eq!(alone.map(|(_, targets)| targets), [1 + 2 + 1, (1 + 3 + 1) + (1 + 5 + 1), 1 + 1]);
    assert_within(&[evaluate(&folder, "tiny", &records).0], &[alone.iter().map(|(loss, _)| loss).sum()], 1e-4);
}

#[test]
fn the_models_own_template_is_used_and_exported() {
    let folder = Folder::new();
    folder.run("export --model tiny --format hf --out model").succeeds();
    let template = "{% for m in messages %}\n  {% if m.role == 'system' %}{{ raise_exception('no system turns') }}{% endif %}\n[{{ m.role[0] }}]{{ m.content.strip() }}{{ eos_token }}.{% endfor %}{% if add_generation_prompt %}[a]{% endif %}";
    folder.write("model/chat_template.jinja", template);
    folder.run("export --model model --format hf --out copy").succeeds();
    let (loss, targets) = evaluate(&folder, "copy", &[json!({ "prompt": "hi", "completion": " yo " })]);
    let by_hand = evaluate(&folder, "tiny", &[json!({ "prompt": "[u]hi<|endoftext|>.[a]", "completion": "yo" })]);
    assert_eq!((loss, targets), by_hand);
    write_records(
        &folder,
        "bad.jsonl",
        &[conversation(&["a", "b"]), json!({ "messages": [{ "role": "system", "content": "x" }] })],
    );
    folder.run("eval --model copy --data bad.jsonl --device cpu").fails(1, &["bad.jsonl, line 2", "no system turns"]);
}

#[test]
fn a_spelled_out_special_token_can_stay_text() {
    let (folder, record) = (Folder::new(), [conversation(&["q", "<|endoftext|>"])]);
    assert_eq!(
        ["tiny", "tiny --literal-special-tokens"].map(|model| evaluate(&folder, model, &record).1),
        [1 + 1 + 1, 1 + 13 + 1]
    );
}

#[test]
fn accumulating_unequal_masks_gives_the_same_gradient_norm() {
    let folder = Folder::new();
    write_records(
        &folder,
        "data.jsonl",
        &(0..8).map(|i| conversation(&[&"question "[i..], &"reply ".repeat(i * i % 5)])).collect::<Vec<_>>(),
    );
    let norms = |sizes| {
        folder.run(&format!("{SCRATCH} --data data.jsonl --steps 2 {sizes}")).succeeds().series("step", "grad_norm")
    };
    for sizes in ["--batch-size 1 --grad-accum 8", "--batch-size 2 --grad-accum 4"] {
        assert_within(&norms(sizes), &norms("--batch-size 8"), 1e-5);
    }
}

#[test]
fn truncated_targetless_and_malformed_examples_are_reported() {
    let folder = Folder::new();
    let (long, hidden) = ("x".repeat(30), "y".repeat(40));
    write_records(
        &folder,
        "data.jsonl",
        &[
            conversation(&["a", "b"]),
            conversation(&["a", &long]),
            conversation(&[&hidden, "b"]),
            conversation(&["alone"]),
        ],
    );
    let plan = folder.run(&format!("{SCRATCH} --data data.jsonl --seq-len 32 --dry-run")).json();
    assert_eq!(plan["examples"], 2);
    assert_contains(&plan["notes"].to_string(), &["lose the end of a reply: 1", "no reply within 32 tokens: 2"]);
    folder.run(&format!("{SCRATCH} --data data.jsonl --seq-len 8")).fails(1, &["none of 4 examples", "--seq-len"]);
    folder.run(&format!("{SCRATCH} --data data.jsonl tales")).fails(1, &["cannot be mixed"]);
    write_records(
        &folder,
        "data.jsonl",
        &[conversation(&["a", "b"]), json!({ "messages": [{ "role": "bot", "content": "x" }] })],
    );
    folder.run(&format!("{SCRATCH} --data data.jsonl")).fails(1, &["data.jsonl, line 2", "\"bot\""]);
}

#[test]
fn a_tuned_model_answers_in_chat_and_stops() {
    let folder = Folder::new();
    write_records(
        &folder,
        "data.jsonl",
        &[
            conversation(&["cat", "meow"]),
            conversation(&["dog", "woof"]),
            conversation(&["dog", "woof", "again", "grr"]),
        ],
    );
    folder.run(&format!("{SCRATCH} --data data.jsonl --steps 300 --batch-size 3 --lr 5e-3 --out run")).succeeds();
    let input = std::fs::File::open(folder.write("input", "cat\n/new\ndog\n")).unwrap();
    let replies = Outcome::of(folder.command("chat --model run --temperature 0 --json --device cpu").stdin(input))
        .succeeds()
        .lines();
    assert_eq!(replies.iter().map(|reply| reply["text"].as_str().unwrap()).collect::<Vec<_>>(), [" meow", " woof"]);
}
