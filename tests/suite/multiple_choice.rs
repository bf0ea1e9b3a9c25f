//! Multiple-choice questions, against what lm-evaluation-harness makes of them.

use crate::common::{Folder, assert_within, column, write_records};
use serde_json::{Value, json};

fn with_model() -> Folder {
    let folder = Folder::new();
    folder.copy_fixture("answers", "model");
    folder
}

pub fn check_against_the_harness(device: &str) {
    let folder = with_model();
    let all: Value = serde_json::from_slice(&folder.read("model/expected.json")).unwrap();
    let cases =
        [("context", "context.jsonl"), ("question", "question.jsonl"), ("question as chat", "question.jsonl --chat")];
    for (case, data) in cases {
        let result =
            folder.run(&format!("eval --model model --data model/{data} --predictions out --json {device}")).json();
        let scores = |all: &Value| ["acc", "acc_norm", "acc_stderr"].map(|name| all[name].as_f64().unwrap());
        assert_within(&scores(&result), &scores(&all[case]), 1e-9);
        let numbers = |list: &Value| serde_json::from_value::<Vec<f64>>(list.clone()).unwrap();
        let found: Vec<_> = column(&folder.read_lines("out"), "log_likelihoods").iter().flat_map(numbers).collect();
        assert_within(&found, &numbers(&all[case]["log_likelihoods"]), 2e-4);
    }
}

#[test]
fn scores_are_those_of_the_harness() {
    check_against_the_harness("--device cpu");
}

#[test]
fn every_shape_gives_the_same() {
    let (folder, choices) = (with_model(), ["7", "a mile", "far"]);
    let judge = |data: &str| {
        folder.run(&format!("eval --model model --predictions out --device cpu --data {data}")).succeeds();
        folder.read_lines("out")
    };
    let of_record = |record: Value| {
        write_records(&folder, "a.jsonl", &[record]);
        judge("a.jsonl")
    };
    let expected = of_record(json!({ "question": "How far?", "choices": choices, "answer": 1 }));
    assert_eq!(expected[0]["reference"], "a mile");
    let pairs: Vec<_> =
        choices.iter().zip(["x", "y", "z"]).map(|(text, label)| json!({ "text": text, "label": label })).collect();
    for record in [
        json!({ "question": "How far?", "choices": choices, "answer": "a mile" }),
        json!({ "Question": "How far?", "Options": choices, "Answer": "b" }),
        json!({ "goal": "How far?", "endings": choices, "label": "1" }),
        json!({ "question": "How far?", "choices": { "text": choices, "label": ["1", "2", "3"] }, "answerKey": "2" }),
        json!({ "question": "How far?", "choices": pairs, "gold": "y" }),
        json!({ "question": "How far?", "options": { "A": "7", "B": "a mile", "C": "far" }, "answer": "B" }),
    ] {
        assert_eq!(of_record(record.clone()), expected, "{record}");
    }
    let framed = json!({ "context": "It is far.\nQuestion: How far?\nAnswer:", "choices": choices, "answer": 1 });
    for passage in ["context", "Passage"] {
        let record = json!({ passage: "It is far.", "question": "How far?", "choices": choices, "answer": 1 });
        assert_eq!(of_record(record), of_record(framed.clone()));
    }
    of_record(json!({ "hint": "far", "question": "How far?", "choices": choices, "answer": 1 }));
    let run = folder.run("eval --model model --device cpu --data a.jsonl --seq-len 9").succeeds();
    assert!(run.stderr.contains("not shown these fields: hint."), "{}", run.stderr);
    judge("a.jsonl --prompt-field hint,question");
    assert_eq!(folder.read_lines("out")[0]["prompt"], "far\nHow far?");
    for (table, flags) in [
        ("Quiz\n\nquestion;A;B;C;D;answer\nHow far?;7;a mile;far;;B\n", ""),
        ("question,choices,answer\nHow far?,\"[\"\"7\"\", \"\"a mile\"\", \"\"far\"\"]\",1\n", ""),
        ("question,x,y,z,key\nHow far?,7,a mile,far,y\n", "--choices-field x,y,z --reply-field key"),
    ] {
        folder.write("a.csv", table);
        assert_eq!(judge(&format!("a.csv {flags}")), expected, "{table}");
    }
}

#[test]
fn a_doubtful_answer_is_refused() {
    let (folder, eval) = (with_model(), "eval --model model --device cpu --json --data");
    let good = json!({ "context": "It is", "choices": ["far", "near"], "answer": 0 });
    for (change, reason) in [
        (json!({ "answer": 2 }), "counted from 0"),
        (json!({ "answer": -1 }), "counted from 0"),
        (json!({ "answer": "neither" }), "\"neither\""),
        (json!({ "choices": ["far"] }), "at least 2"),
        (json!({ "choices": ["far", ""] }), "is empty"),
        (json!({ "choices": "['far', 'near']" }), "json.dumps"),
        (json!({ "choices": ["far", "東京".repeat(99)] }), "can score from 1 to 64"),
    ] {
        let mut bad = good.clone();
        bad.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        write_records(&folder, "a.jsonl", &[good.clone(), bad]);
        folder.run(&format!("{eval} a.jsonl")).fails(1, &["a.jsonl, line 2", reason]);
        assert_eq!(folder.run(&format!("{eval} a.jsonl --skip-bad-rows")).json()["examples"], 1);
    }
    folder.run(&format!("{eval} a.jsonl --generate")).fails(2, &["multiple-choice"]);
    folder.write("a.csv", "question,A,B,answer\n1+0?,1,2,1\n");
    folder.run(&format!("{eval} a.csv")).fails(1, &["both one choice's text and another's place"]);
    // Once a field is named, the rows are examples.
    let named = folder.run(&format!("{eval} a.csv --reply-field answer"));
    assert!(named.stderr.contains("--choices-field") && named.json().get("acc").is_none());
}
