//! `eval --generate`, on a model that knows a few answers by heart.

use crate::common::{
    Folder, LESSONS, assert_contains, assert_within, chat_model, column, taught, write_examples, write_records,
};
use serde_json::{Value, json};

const EVAL: &str = "eval --generate --max-tokens 30 --device cpu --json";

fn numbers(values: &Value) -> Vec<f64> {
    values.as_array().unwrap().iter().map(|value| value.as_f64().unwrap()).collect()
}

#[test]
fn answers_are_scored_and_written_in_the_inputs_order() {
    let folder = taught();
    write_examples(
        &folder,
        "test.jsonl",
        &[("sum", "3 and 3 make 5"), ("dog", " woof woof\n"), ("cat", "Meow!"), ("cat", "purr")],
    );
    let result = folder.run(&format!("{EVAL} --model taught --data test.jsonl --predictions out.jsonl")).json();
    assert_eq!([&result["examples"], &result["exact_match"], &result["cut"]], [&json!(4), &json!(0.25), &json!(0)]);
    // Four words of five, all, all but for case and punctuation, and none. The interval is SciPy's.
    assert_within(&[result["f1"].as_f64().unwrap()], &[(0.8 + 1.0 + 1.0) / 4.0], 1e-9);
    assert_within(&numbers(&result["interval"]), &[0.045587, 0.699358], 1e-6);
    let lines = folder.read_lines("out.jsonl");
    assert_eq!(column(&lines, "prompt"), ["sum", "dog", "cat", "cat"]);
    assert_eq!(column(&lines, "reference")[1], " woof woof\n");
    assert_eq!(column(&lines, "prediction"), [" 2 and 3 make 5", " woof woof", " meow", " meow"]);
    assert_eq!(column(&lines, "correct"), [false, true, false, false]);

    let first =
        folder.run(&format!("{EVAL} --model taught --data test.jsonl --limit 2 --predictions out.jsonl")).json();
    assert_eq!((&first["exact_match"], folder.read_lines("out.jsonl").len()), (&json!(0.5), 2));
    let short =
        folder.run("eval --generate --max-tokens 6 --device cpu --json --model taught --data test.jsonl").json();
    assert_eq!([&short["cut"], &short["correct"]], [2, 0]);
    let loss = folder.run("eval --device cpu --json --model taught --data test.jsonl --limit 2").json();
    assert_eq!(loss["tokens"], (1 + 14 + 1) + (1 + 11 + 1));
}

#[test]
fn a_pattern_picks_its_last_match_and_two_misses_are_no_match() {
    let folder = taught();
    let examples = [("sum", "Of 9 take 4. #### 5"), ("sum", "5 less 3 is 2"), ("cat", "meow"), ("sum", "5")];
    write_examples(&folder, "test.jsonl", &examples);
    for (pattern, expected) in [
        (r"-?\d+", [true, false, false, true]),
        (r"(?:make|####) (\d)", [true, false, false, true]),
        (r"\d*", [true, false, false, true]),
    ] {
        let run = folder
            .run_with(&format!("{EVAL} --model taught --data test.jsonl --predictions out --extract"), &[pattern]);
        assert_contains(&run.succeeds().stderr, &["of 4 references, so those count whole"]);
        assert_eq!(column(&folder.read_lines("out"), "correct"), expected, "{pattern}");
    }
    folder.run(&format!("{EVAL} --model taught --data test.jsonl --extract (a")).fails(2, &["--extract is not valid"]);
}

#[test]
fn the_last_prompt_is_answered_in_any_shape() {
    let folder = taught();
    let turn = |role, content| json!({ "role": role, "content": content });
    let records = [
        json!({ "messages": [turn("user", "dog"), turn("assistant", "woof woof"), turn("user", "cat"), turn("assistant", "meow")] }),
        json!({ "messages": [turn("user", "unanswered")] }),
        json!({ "instruction": "two", "input": "lines", "output": "seen" }),
    ];
    write_records(&folder, "mixed.jsonl", &records);
    folder.write("table.csv", "A title\n\nAsk;Say\ndog;woof woof\n");
    let run = folder.run(&format!("{EVAL} --model taught --data mixed.jsonl --predictions out")).succeeds();
    assert_contains(&run.stderr, &["Left out 1 of 3 rows"]);
    let lines = folder.read_lines("out");
    assert_eq!([column(&lines, "prompt"), column(&lines, "reference")], [["cat", "two\nlines"], ["meow", "seen"]]);
    assert_eq!(lines[1]["correct"], true);
    let named =
        folder.run(&format!("{EVAL} --model taught --data table.csv --prompt-field ask --reply-field say")).json();
    assert_eq!(named["exact_match"], 1.0);
    folder.run(&format!("{EVAL} --model taught --data table.csv")).fails(1, &["`Ask`", "--prompt-field"]);
    folder.run(&format!("{EVAL} --model taught --data tales")).fails(1, &["running text", "--generate"]);
    folder.run("eval --model taught --data lessons.jsonl --max-tokens 5").fails(2, &["--generate"]);
}

#[test]
fn a_call_to_a_tool_is_compared_as_the_template_writes_it() {
    let folder = chat_model();
    let template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for call in m.tool_calls %}[{{ call.function.name }}]{% endfor %}<|im_end|>{% endfor %}{{ '<assistant>' if add_generation_prompt }}";
    folder.write("model/chat_template.jinja", template);
    let call = json!({ "role": "assistant", "tool_calls": [{ "function": { "name": "tides", "arguments": {} } }] });
    write_records(&folder, "calls.jsonl", &[json!({ "messages": [{ "role": "user", "content": "when" }, call] })]);
    folder.run(&format!("{EVAL} --model model --data calls.jsonl --predictions out")).succeeds();
    assert_eq!(folder.read_lines("out")[0]["reference"], "[tides]");
}

/// The model of `taught`, retaught to say `purr` to a cat.
fn retaught(flags: &str) -> Folder {
    let folder = taught();
    write_examples(&folder, "new.jsonl", &[("cat", "purr"), LESSONS[1]]);
    let common = "--data new.jsonl --val-fraction 0 --sample-every 0 --steps 150 --device cpu --out tuned";
    folder.run(&format!("train --model taught {common} {flags}")).succeeds();
    write_examples(&folder, "test.jsonl", &[&[("cat", "purr"); 7][..], &[LESSONS[1], LESSONS[0]]].concat());
    folder
}

#[test]
fn two_models_are_put_side_by_side() {
    for flags in ["--lora-rank 4 --lr 1e-2", "--lr 3e-3"] {
        let folder = retaught(flags);
        let against = |other: &str| {
            folder.run(&format!("{EVAL} --model tuned --data test.jsonl --predictions out --against {other}")).json()
        };
        let (result, mut named) = (against("base"), against("taught"));
        named["against"]["model"] = json!("base");
        assert_eq!(result, named);
        assert_eq!([&result["correct"], &result["against"]["correct"]], [8, 2]);
        // Seven against one: 2 × 9 / 256.
        let difference = &result["difference"];
        assert_eq!(
            [&difference["better"], &difference["worse"], &difference["significant"]],
            [&json!(7), &json!(1), &json!(false)]
        );
        assert_within(&[difference["p_value"].as_f64().unwrap()], &[0.0703125], 1e-9);
        assert_eq!(column(result["changed"].as_array().unwrap(), "index"), [0, 1, 2, 3, 4, 5, 6, 8]);
        assert_eq!(folder.read_lines("out")[0]["against_prediction"], " meow");

        let text = folder
            .run("eval --generate --device cpu --model tuned --data test.jsonl --against base --limit 7")
            .succeeds();
        assert_contains(
            &text.stdout,
            &["100.0% (7 of 7", "is unlikely to be chance (p = 0.016)", "Example 1, better", "meow"],
        );
        let loss =
            |flags: &str| folder.run(&format!("eval --device cpu --json --data test.jsonl --limit 7 {flags}")).json();
        let both = loss("--model tuned --against base");
        assert_eq!(
            (&both["against"]["loss"], &both["difference"]["better"]),
            (&loss("--model taught")["loss"], &json!(7))
        );

        folder.run("train --resume taught --steps 301 --device cpu").succeeds();
        folder.run(&format!("{EVAL} --model tuned --data test.jsonl --against base")).fails(1, &["taught has changed"]);
    }
    taught().run(&format!("{EVAL} --model taught --data lessons.jsonl --against base")).fails(2, &["tuned from"]);
}

#[cfg(target_os = "linux")]
#[test]
fn the_base_of_adapters_is_not_loaded_again() {
    let folder = retaught("--lora-rank 4");
    // Standard input is read after the model has been found, and by then its base is gone from the disk.
    let script = format!(
        "(head -c 99999 /dev/zero | tr '\\0' '\\n'; rm -r taught; cat test.jsonl) | $TILEGRAD {EVAL} --model tuned --data - --data-format json --against base"
    );
    assert_eq!(folder.shell(&script).json()["against"]["correct"], 2);
}

#[test]
fn with_no_data_a_run_is_judged_on_what_it_held_out() {
    let folder = taught();
    let rows: String = (0..20).map(|row| format!("q{row},a{row}\n{}", if row == 3 { "bad,\n" } else { "" })).collect();
    folder.write("all.csv", format!("ask,say\n{rows}"));
    let train = "train --model taught --data all.csv --prompt-field ask --reply-field say --skip-bad-rows --steps 2 --device cpu --json";
    let run = folder.run(&format!("{train} --val-fraction 0.15 --out run")).succeeds();
    folder.run(&format!("{EVAL} --model run --predictions out")).succeeds();
    assert_eq!(column(&folder.read_lines("out"), "prompt"), ["q17", "q18", "q19"]);
    let loss = folder.run("eval --model run --device cpu --json --against base").json();
    let losses = [&loss["against"]["loss"], &loss["loss"]].map(|loss| loss.as_f64().unwrap());
    assert_within(&losses, &run.series("eval", "loss"), 1e-5);

    folder.run(&format!("{train} --val-fraction 0 --system brief --out whole")).succeeds();
    let seen = folder
        .run("eval --model whole --device cpu --data ./all.csv --prompt-field ask --reply-field say --skip-bad-rows");
    assert_contains(&seen.succeeds().stderr, &["The run trained on ./all.csv", "--system \"brief\""]);
    folder.run("eval --model whole").fails(2, &["held no data out", "--data"]);
    let both: Vec<_> =
        (0..20).map(|row| json!({ "question": "q", "answer": "a", "text": format!("row {row} of some") })).collect();
    write_records(&folder, "both.jsonl", &both);
    folder.run("train --model taught --data both.jsonl --seq-len 8 --steps 1 --device cpu --out text").succeeds();
    folder.run(&format!("{EVAL} --model text")).fails(2, &["held out no prompts"]);
    folder.run("eval --model tiny").fails(2, &["--data"]);
    folder.write("all.csv", "ask,say\nother,rows\n");
    folder.run(&format!("{EVAL} --model run")).fails(1, &["the data has changed"]);
}

#[test]
fn predictions_replace_nothing_of_the_users() {
    let (folder, eval) = (taught(), format!("{EVAL} --model taught --data lessons.jsonl --predictions"));
    folder.write("notes", "mine");
    folder.run(&format!("{eval} notes")).fails(1, &["--overwrite"]);
    folder.run(&format!("{eval} lessons.jsonl --overwrite")).fails(2, &["own input"]);
    folder.run(&format!("{eval} taught/metrics.jsonl --overwrite")).fails(1, &["part of the run"]);
    assert_eq!(folder.read("notes"), b"mine");
    folder.run(&format!("{eval} notes --overwrite")).succeeds();
    folder.run("eval --model taught --data lessons.jsonl --predictions out").fails(2, &["--generate"]);
}
