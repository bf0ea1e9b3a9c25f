//! DPO: the shapes that pairs come in, its loss and gradients against PyTorch, and its reference.

use crate::common::{
    Folder, assert_contains, assert_within, chat_model, cpu, fixture, learned_text, options, read_tensors, survey,
    write_records,
};
use serde_json::{Value, json};
use tilegrad::{DataOptions, Dataset, Device, Event, Model, Trainer, block_on};
use tilegrad_native::plain::{error, widen};

const TRAIN: &str = "train --model model --data pairs.jsonl --sample-every 0 --device cpu --json";

/// A folder with a `model`, and `pairs.jsonl`, in which saying yes is preferred.
pub fn with_pairs(count: usize) -> Folder {
    let folder = Folder::new();
    folder.copy_fixture("answers", "model");
    let pair = |i: usize| json!({ "prompt": format!("cat {i}"), "chosen": format!("yes {}", i % 7), "rejected": "no ".repeat(1 + i % 3) });
    write_records(&folder, "pairs.jsonl", &Vec::from_iter((0..count).map(pair)));
    folder
}

/// Whole and with adapters; in one pass, and in several.
pub fn check_against_pytorch(device: &Device) {
    for (name, pass_tokens) in [("answers", 200), ("answers", 48), ("answers-lora", 200)] {
        let expected = read_tensors(fixture(name).join("dpo.safetensors"));
        let model = Model::load(fixture(name).to_str().unwrap(), device).unwrap();
        let data = Dataset::load(&[fixture("answers/pairs.jsonl")], model.tokenizer().ok(), &DataOptions::default());
        let options = options(|o| {
            (o.batch_size, o.lr, o.dpo_beta, o.pass_tokens) = (Some(5), Some(1e-3), Some(0.3), Some(pass_tokens))
        });
        let mut trainer = Trainer::new(model, data.unwrap(), None, options).unwrap();
        let report = |event| match event {
            Event::Step { loss, margin, accuracy, grad_norm, .. } => Some([loss, margin?, accuracy?, grad_norm]),
            _ => None,
        };
        let reports = Vec::from_iter(trainer.by_ref().map(Result::unwrap).filter_map(report).flatten());
        assert_within(&reports, &widen(&expected["reports"].1), 1e-4);
        for (parameter, (_, expected)) in
            expected.iter().filter_map(|(key, value)| Some((key.strip_prefix("gradient.")?, value)))
        {
            let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
            let error =
                error(&block_on(trainer.gradient(parameter)).unwrap(), &widen(expected)) / f64::from(largest.min(1.0));
            assert!(error < 1e-4, "{parameter} of {name} on {device} is wrong by {error:e}");
        }
    }
}

#[test]
fn losses_and_gradients_are_pytorchs() {
    check_against_pytorch(&cpu(None, 2));
}

/// The first pair's two sides.
#[track_caller]
fn sides(folder: &Folder, data: &str) -> [String; 2] {
    let survey = survey(folder, data);
    assert_eq!(survey["shape"], "preferences", "{data}");
    ["samples", "rejected"].map(|side| learned_text(&json!({ "samples": survey[side] })).remove(0))
}

#[test]
fn every_shape_gives_the_same_pair_in_any_container() {
    let folder = chat_model();
    let (say, from) =
        (|role, text| json!({ "role": role, "content": text }), |from, text| json!({ "from": from, "value": text }));
    let (asked, good, bad) = (say("user", "a\nb"), say("assistant", "yes"), say("assistant", "no"));
    let rows = [
        json!({ "prompt": "a\nb", "chosen": "yes", "rejected": "no" }),
        json!({ "Question": "a\r\nb", "REJECTED": "no", "Chosen": "yes", "system": "" }),
        json!({ "instruction": "a", "input": "b", "output": "maybe", "chosen": "yes", "rejected": "no" }),
        json!({ "prompt": [asked], "chosen": [good], "rejected": [bad] }),
        json!({ "chosen": [asked, good], "rejected": [asked, bad] }),
        json!({ "prompt": "a\nb ", "chosen": [asked, good], "rejected": [asked, bad], "score": 3 }),
        json!({ "messages": [asked], "chosen": good, "rejected": bad }),
        json!({ "conversations": [from("human", "a\nb")], "chosen": from("gpt", "yes"), "rejected": from("gpt", "no") }),
        json!({ "input": { "messages": [asked] }, "preferred_output": [good], "non_preferred_output": [bad] }),
    ];
    let expected = ["yes", "no"].map(|reply| format!("<user>a\nb<|im_end|><assistant>⟦{reply}<|im_end|>⟧"));
    for row in rows {
        let fields = row.as_object().unwrap();
        let cell = |value: &Value| {
            format!("\"{}\"", value.as_str().map_or(value.to_string(), str::to_owned).replace('"', "\"\""))
        };
        let table =
            [Vec::from_iter(fields.keys().cloned()), fields.values().map(cell).collect()].map(|line| line.join(";"));
        for (name, text) in
            [("a.jsonl", format!("{row}\n")), ("a.json", format!("[{row:#}]")), ("a.csv", table.join("\r\n"))]
        {
            folder.write(name, text);
            assert_eq!(sides(&folder, name), expected, "{row} in {name}");
        }
    }
    write_records(&folder, "named.jsonl", &[json!({ "query": "a\nb", "chosen": "yes", "rejected": "no" })]);
    assert_eq!(sides(&folder, "named.jsonl --prompt-field query"), expected);
    folder.run("data --model model --data named.jsonl").fails(1, &["no prompt", "`query`", "--prompt-field"]);
}

#[test]
fn what_both_sides_begin_with_is_prompt() {
    let folder = chat_model();
    let turns = |last| {
        json!(
            [["user", "a"], ["assistant", "b"], ["user", "c"], ["assistant", last]]
                .map(|[role, text]| json!({ "role": role, "content": text }))
        )
    };
    write_records(&folder, "turns.jsonl", &[json!({ "chosen": turns("yes"), "rejected": turns("no") })]);
    assert_eq!(
        sides(&folder, "turns.jsonl")[1],
        "<user>a<|im_end|><assistant>b<|im_end|><user>c<|im_end|><assistant>⟦no<|im_end|>⟧"
    );
    write_records(&folder, "texts.jsonl", &[json!({ "chosen": "Q: hi\nA: né", "rejected": "Q: hi\nA: nè" })]);
    assert_eq!(sides(&folder, "texts.jsonl"), ["Q: hi\nA:⟦ né</s>⟧", "Q: hi\nA:⟦ nè</s>⟧"]);
}

#[test]
fn rows_that_are_no_pairs_are_named_or_skipped() {
    let (folder, good) = (chat_model(), json!({ "prompt": "a", "chosen": "yes", "rejected": "no" }));
    let side = |asked| json!([{ "role": "user", "content": asked }, { "role": "assistant", "content": "b" }]);
    let rows = [
        (json!({ "prompt": "a", "chosen": "yes", "rejected": null }), "`rejected` is empty"),
        (json!({ "question": "a", "answer": "b" }), "lacks a chosen and a rejected reply"),
        (json!({ "chosen": side("a"), "rejected": side("c") }), "not two replies to the same prompt"),
        (json!({ "chosen": "yes", "rejected": "no" }), "add a `prompt`"),
        (json!({ "prompt": null, "chosen": "It is so", "rejected": "It is not" }), "`prompt` is empty"),
        (json!({ "chosen": "It is so", "rejected": "It is not" }), "it lacks a prompt"),
    ];
    for (row, problem) in rows {
        write_records(&folder, "bad.jsonl", &[good.clone(), row, good.clone()]);
        folder.run("data --model model --data bad.jsonl").fails(1, &["line 2", problem]);
        assert_eq!(survey(&folder, "bad.jsonl --skip-bad-rows")["examples"], 2);
    }
}

#[test]
fn lines_that_the_first_release_read_stay_so_until_dpo_is_asked_for() {
    let folder = chat_model();
    let side = |reply| json!([{ "role": "user", "content": "a" }, { "role": "assistant", "content": reply }]);
    let row = json!({ "prompt": "a", "chosen": side("yes"), "rejected": side("no"), "messages": side("yes") });
    write_records(&folder, "both.jsonl", std::slice::from_ref(&row));
    let shown = folder.run("data --model model --data both.jsonl --val-fraction 0").succeeds();
    assert_contains(&(shown.stdout + &shown.stderr), &["shape       messages", "add --dpo-beta"]);
    folder.write("both.json", json!([row]).to_string());
    assert_eq!(sides(&folder, "both.jsonl --dpo-beta 0.1"), sides(&folder, "both.json"));
    assert_eq!(survey(&folder, "both.json --reply-field chosen")["rejected"], Value::Null);
}

#[test]
fn a_pair_takes_its_prompt_once_and_must_fit() {
    let folder = Folder::new();
    let prompt = "x".repeat(30);
    let pairs = [["good", "gone"], ["same", "same"], ["ok", &"long".repeat(9)]];
    write_records(
        &folder,
        "pairs.jsonl",
        &pairs.map(|[chosen, rejected]| json!({ "prompt": prompt, "chosen": chosen, "rejected": rejected })),
    );
    let plan = |flags: &str| {
        folder.run(&format!("train --layers 1 --context 99 --data pairs.jsonl --val-fraction 0 --batch-size 1 --dry-run --device cpu --json {flags}"))
    };
    // The rejected side's 66 inputs, and the chosen one's three rows that have a target.
    let whole = plan("").json();
    assert_eq!([&whole["pass_tokens"], &whole["seq_len"], &whole["examples"]], [69, 66, 3]);
    assert_contains(&whole["notes"].to_string(), &["teach nothing: 1"]);
    assert_contains(&plan("--seq-len 40").json()["notes"].to_string(), &["lose the end of a reply: 1"]);
    plan("--seq-len 20").fails(1, &["raise --seq-len"]);
    plan("--pass-tokens 68").fails(2, &["69 tokens"]);
}

#[test]
fn it_starts_at_ln_2_learns_the_preference_and_is_judged_against_its_base() {
    for flags in ["--lr 1e-3", "--lora-rank 4 --lr 1e-2"] {
        let folder = with_pairs(100);
        let run = folder.run(&format!("{TRAIN} {flags} --steps 20 --out run")).succeeds();
        let first =
            ["loss", "margin", "accuracy"].map(|field| [run.series("step", field)[0], run.series("eval", field)[0]]);
        assert_within(first.as_flattened(), &[2f64.ln(), 2f64.ln(), 0.0, 0.0, 0.0, 0.0], 1e-5);
        assert!(run.series("eval", "margin")[1] > 0.5 && run.series("eval", "accuracy")[1] == 1.0, "{}", run.stdout);
        // The run's margin, by way of two models and no stored reference.
        let judged = folder.run("eval --model run --against base --device cpu --json").json();
        let gain = judged["lead"].as_f64().unwrap() - judged["against"]["lead"].as_f64().unwrap();
        assert_within(&[0.1 * gain], &run.series("eval", "margin")[1..], 1e-4);
        assert_eq!([&judged["examples"], &judged["difference"]["better"]], [10, 10]);
    }
}

/// The longer run meets pairs, and validates on some, whose reference the shorter one never needed.
#[test]
fn a_run_resumes_exactly_and_finds_new_references_by_the_model_that_it_began_with() {
    for flags in ["--lr 1e-3", "--lora-rank 4 --lr 1e-2"] {
        let folder = with_pairs(60);
        folder.run(&format!("{TRAIN} {flags} --steps 20 --out whole")).succeeds();
        folder.run(&format!("{TRAIN} {flags} --steps 2 --out parts")).succeeds();
        folder.copy_in(&folder.path("parts"), "other");
        folder.run("train --resume parts --steps 20 --device cpu").succeeds();
        assert!(folder.read("whole/latest.safetensors") == folder.read("parts/latest.safetensors"), "{flags}");
        if !flags.contains("lora") {
            folder.run("export --model whole --format hf --out model --overwrite").succeeds();
            folder.run("train --resume other --steps 4 --device cpu").succeeds();
            folder
                .run("train --resume other --steps 20 --device cpu")
                .fails(1, &["model that it began with", "has changed"]);
        }
    }
}

#[test]
fn what_does_not_go_with_pairs_is_refused() {
    let folder = with_pairs(20);
    folder.run(&format!("{TRAIN} --dropout 0.1")).fails(2, &["--dropout cannot be used with preferences"]);
    folder.run(&format!("{TRAIN} --dpo-beta 0")).fails(2, &["--dpo-beta must be above 0"]);
    folder.run(&format!("{TRAIN} --dpo-beta 0.1 --reply-field chosen")).fails(2, &["--dpo-beta needs rows"]);
    folder.run(&format!("{TRAIN} --val-data model/question.jsonl")).fails(1, &["only one has chosen and rejected"]);
}

#[test]
#[ignore = "needs TILEGRAD_TEST_DATA"]
fn a_real_file_is_read_as_pairs() {
    let survey = survey(&chat_model(), &crate::common::test_data("chat/preferences.json"));
    assert_eq!(
        [&survey["shape"], &survey["examples"], &survey["unused_fields"]],
        [&json!("preferences"), &json!(400), &json!(["output"])]
    );
}
