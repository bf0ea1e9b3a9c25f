//! `generate`: its prompts, many of them at once, and where a text ends.

use crate::common::{Folder, assert_contains, column, cpu, fixture, taught, write_llama, write_records};
use serde_json::{Value, json};
use tilegrad::{GenerateOptions, Model, TALES};

/// Prompts with common starts of all lengths, with none, twice over, empty, and longer than the context of 300.
fn ragged_prompts() -> Vec<String> {
    let shared =
        [(200, "a"), (200, "bc"), (130, "d"), (97, "e"), (3, "f"), (200, "a"), (0, ""), (0, "g"), (295, ""), (330, "")];
    shared.map(|(len, own)| format!("{}{own}", &TALES[..len])).to_vec()
}

pub fn check_many_are_as_alone(models: &[&str], device: &str) {
    let folder = Folder::new();
    write_llama(&folder.path("llama"));
    let adapt = "train --model llama --lora-rank 4 --data tales --steps 1 --lr 1e-2 --val-fraction 0 --sample-every 0";
    folder.run(&format!("{adapt} --device cpu --out lora")).succeeds();
    folder.run("export --model tiny --format hf --out gpt2-like").succeeds();
    let prompts = ragged_prompts();
    write_records(&folder, "prompts.jsonl", &prompts.iter().map(|text| json!({ "prompt": text })).collect::<Vec<_>>());
    for model in models {
        // Stops of one letter end the texts at different times.
        let generate =
            format!("generate --model {model} --max-tokens 12 --temperature 2 --stop e --stop 7 --json {device}");
        let outcome = |lines: Vec<Value>| ["text", "tokens", "finish_reason"].map(|field| column(&lines, field));
        let alone =
            outcome(prompts.iter().map(|text| folder.run_with(&generate, &["--prompt", text]).json()).collect());
        for size in [3, 32] {
            let lines = folder.run(&format!("{generate} --data prompts.jsonl --batch-size {size}")).succeeds().lines();
            assert_eq!(column(&lines, "prompt"), prompts);
            assert_eq!(outcome(lines), alone, "{model}, {size} at once");
        }
    }
}

#[test]
fn each_of_many_replies_is_the_one_that_it_would_be_alone() {
    check_many_are_as_alone(
        &["llama", "lora", "lora --weights q4", "llama --weights bf16", "gpt2-like"],
        "--device cpu",
    );
}

#[test]
fn a_shared_start_is_computed_once() {
    let folder = Folder::new();
    write_llama(&folder.path("llama"));
    let lines: String = ["b", "a", "c", "a", "d"].map(|own| format!("{}{own}?\n", "x".repeat(270))).concat();
    folder.write("prompts.txt", lines);
    for flags in ["--batch-size 1 --max-tokens 9", "--batch-size 2 --max-tokens 1", "--batch-size 9"] {
        let run =
            folder.run(&format!("generate --model llama --data prompts.txt --json --device cpu {flags}")).succeeds();
        let mut cached: Vec<_> =
            column(&run.lines(), "cached_tokens").iter().map(|count| count.as_u64().unwrap()).collect();
        cached.sort_unstable();
        assert!(cached[0] == 0 && cached[1..].iter().all(|&count| count >= 270), "{flags}: {cached:?}");
    }
}

#[test]
fn the_repetition_penalty_is_that_of_transformers() {
    let model = Model::load(fixture("answers").to_str().unwrap(), &cpu(None, 1)).unwrap();
    let expected: Value = serde_json::from_slice(&std::fs::read(fixture("answers/expected.json")).unwrap()).unwrap();
    let cases: Vec<(String, f64, Vec<u32>)> = serde_json::from_value(expected["penalised"].clone()).unwrap();
    assert!(cases[0].2 != cases[1].2);
    let end_token = model.tokenizer().unwrap().encode("</s>").unwrap()[0];
    for (prompt, penalty, mut tokens) in cases {
        tokens.pop_if(|last| *last == end_token);
        let mut options = GenerateOptions::default();
        (options.temperature, options.max_tokens, options.repetition_penalty) = (0.0, 24, penalty);
        let mut generator = model.generate(&prompt, &options).unwrap();
        generator.by_ref().for_each(|piece| _ = piece.unwrap());
        assert_eq!(generator.generated(), tokens, "{prompt} {penalty}");
    }
}

#[test]
fn a_text_ends_at_its_first_stop_and_says_why() {
    let folder = taught();
    let generate = "generate --model taught --chat --prompt sum --temperature 0 --device cpu";
    let cases: [(&[&str], _, _); 6] = [
        (&[], " 2 and 3 make 5", "stop"),
        (&["--max-tokens", "4"], " 2 a", "length"),
        (&["--stop", "make", "--stop", "d 3"], " 2 an", "stop"),
        (&["--stop", "and 4", "--stop", "5!"], " 2 and 3 make 5", "stop"),
        (&["--stop", "and 3", "--max-tokens", "6"], " 2 and", "length"),
        (&["--stop", " "], "", "stop"),
    ];
    for (flags, text, reason) in cases {
        let result = folder.run_with(&format!("{generate} --json"), flags).json();
        assert_eq!([&result["text"], &result["finish_reason"]], [text, reason], "{flags:?}");
        assert_eq!(folder.run_with(generate, flags).succeeds().stdout, format!("{text}\n"));
    }
    let hot = |flags| {
        folder
            .run(&format!("generate --model taught --chat --prompt sum --temperature 9 --device cpu --json {flags}"))
            .json()
    };
    assert!(hot("--min-p 1")["text"] == " 2 and 3 make 5" && hot("--min-p 0")["text"] != " 2 and 3 make 5");
    for (flag, value) in [("--stop", ""), ("--min-p", "1.5"), ("--repetition-penalty", "0")] {
        folder.run_with(generate, &[flag, value]).fails(2, &[flag]);
    }
}

#[test]
fn prompts_come_from_files_of_any_shape() {
    let (folder, generate) = (taught(), "generate --model taught --temperature 0 --device cpu --json");
    let texts = |flags: &str| column(&folder.run(&format!("{generate} {flags}")).succeeds().lines(), "text");
    folder.write("one.txt", "\u{feff}two\r\nlines\r\n");
    assert_eq!(texts("--chat --prompt-file one.txt"), [" seen"]);
    assert_eq!(
        folder.run_on_input(&format!("{generate} --chat --prompt-file -"), "two\nlines\n").json()["text"],
        " seen"
    );

    folder.write("lines.txt", "dog\r\n\r\n  \r\ncat");
    folder.write("table.csv", "id,Prompt\n1,dog\n2,cat\n");
    folder.write("named.tsv", "ask\tid\ndog\t1\ncat\t2\n");
    folder.write("asked.csv", "instruction\ndog\ncat\n");
    folder.write("half.csv", "question,answer\ndog,\ncat,meow\n");
    let turns = json!([{ "role": "user", "content": "dog" }]);
    write_records(
        &folder,
        "mixed.jsonl",
        &[json!({ "messages": turns }), json!({ "instruction": "cat", "output": "x" })],
    );
    for data in
        ["lines.txt --chat", "table.csv --chat", "named.tsv --prompt-field ask", "asked.csv", "half.csv", "mixed.jsonl"]
    {
        assert_eq!(texts(&format!("--data {data}")), [" woof woof", " meow"], "{data}");
    }
    // A text alone is continued as it is.
    write_records(&folder, "raw.jsonl", &[json!({ "text": "User: sum\nAssistant: 2 and" })]);
    assert_eq!(texts("--data raw.jsonl"), [" 3 make 5"]);
    assert_contains(&folder.run(&format!("{generate} --data table.csv")).stderr, &["--chat"]);
    assert_contains(
        &folder.run("generate --model taught --temperature 0 --device cpu --data half.csv").stdout,
        &["> cat\n meow\n"],
    );

    folder.run(&format!("{generate} --data named.tsv")).fails(1, &["`ask`", "--prompt-field"]);
    folder.run(&format!("{generate} --prompt-file taught")).fails(1, &["is a folder"]);
    folder.run(&format!("{generate} --chat")).fails(2, &["no message"]);
    folder.write("empty.txt", "\n");
    folder.run(&format!("{generate} --data empty.txt")).fails(1, &["no row of the data has a prompt"]);
}
