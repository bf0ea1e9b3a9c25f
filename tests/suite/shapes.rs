//! What records mean, and what `tilegrad data` says of them.

use crate::common::{Folder, assert_contains, chat_model, learned_text, pairs, survey, test_data, write_records};
use serde_json::{Value, json};

/// The one example of `record`, with `|` for the token that closes a turn.
fn read(folder: &Folder, record: Value, flags: &str) -> String {
    write_records(folder, "a.jsonl", &[record]);
    learned_text(&survey(folder, &format!("a.jsonl {flags}"))).concat().replace("<|im_end|>", "|")
}

#[test]
fn fields_become_turns() {
    let (folder, turn) = (chat_model(), |role: &str, content: &str| json!({ "role": role, "content": content }));
    let weighed = |weight: Value| json!({ "role": "assistant", "content": "no", "weight": weight });
    let cases = [
        (json!({ "instruction": "Add", "input": "1 2", "output": 3 }), "", "<user>Add\n1 2|<assistant>⟦3|⟧"),
        (
            json!({ "instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]] }),
            "--system other",
            "<system>s|<user>a|<assistant>⟦b|⟧<user>c|<assistant>⟦d|⟧",
        ),
        (json!({ "question": "a", "answer": "b" }), "--system Brief", "<system>Brief|<user>a|<assistant>⟦b|⟧"),
        (json!({ "question": "a", "sql": "b" }), "--reply-field sql", "<user>a|<assistant>⟦b|⟧"),
        (
            json!({ "q": "a", "table": "t", "sql": "b" }),
            "--prompt-field table,q --reply-field sql",
            "<user>t\na|<assistant>⟦b|⟧",
        ),
        (
            json!({ "prompt": "a", "completion": "[{\"role\": \"x\"}]" }),
            "",
            "<user>a|<assistant>⟦[{\"role\": \"x\"}]|⟧",
        ),
        (
            json!({ "prompt": [turn("user", "a"), turn("assistant", "b"), turn("user", "c")], "completion": "d" }),
            "",
            "<user>a|<assistant>b|<user>c|<assistant>⟦d|⟧",
        ),
        (
            json!({ "messages": [turn("user", "a"), weighed(0.into()), turn("user", "b"), weighed(1.0.into())] }),
            "",
            "<user>a|<assistant>no|<user>b|<assistant>⟦no|⟧",
        ),
        (
            json!({ "conversations": { "from": ["human", "gpt", "human", "gpt"], "value": ["a", "b", "c", "d"], "train": [null, false, null, true] } }),
            "",
            "<user>a|<assistant>b|<user>c|<assistant>⟦d|⟧",
        ),
        (
            json!({ "chat": [turn("user", "a"), turn("assistant", "b")] }),
            "--reply-field chat",
            "<user>a|<assistant>⟦b|⟧",
        ),
        (
            json!({ "prompt": "c", "chosen": [turn("user", "a"), turn("assistant", "b"), turn("user", "c"), turn("assistant", "d")] }),
            "--reply-field chosen",
            "<user>a|<assistant>b|<user>c|<assistant>⟦d|⟧",
        ),
        (json!({ "prompt": { "0": "a" }, "completion": { "0": "b" } }), "", "<user>a|<assistant>⟦b|⟧"),
        (json!({ "history": "[ill] a", "answer": "b" }), "--prompt-field history", "<user>[ill] a|<assistant>⟦b|⟧"),
    ];
    for (record, flags, expected) in cases {
        assert_eq!(read(&folder, record, flags), expected);
    }
    let picture = json!({ "role": "user", "content": [{ "type": "image_url", "image_url": "a.png" }] });
    for (message, problem) in [
        (weighed(0.5.into()), "`weight` is 0.5"),
        (picture, "\"image_url\""),
        (json!({ "role": "user" }), "no `content`"),
    ] {
        write_records(&folder, "a.jsonl", &[json!({ "messages": [turn("user", "a"), message] })]);
        folder.run("data --model model --data a.jsonl").fails(1, &["a.jsonl, line 1: message 2", problem]);
    }
    write_records(&folder, "a.jsonl", &[json!({ "q": "a", "answer": "b" })]);
    folder.run("data --model model --data a.jsonl --prompt-field q,contxt").fails(1, &["contxt"]);
    folder.run("data --model model --data tales --system Brief").fails(2, &["running text"]);
}

#[test]
fn a_list_that_cannot_be_read_is_never_learned_as_text_or_dropped() {
    let folder = chat_model();
    let cases = [
        ("prompt,completion\n\"[{'role': 'user', 'content': 'a'}]\",b", "json.dumps"),
        ("prompt,completion\n\"[{\"\"from\"\": \"\"human\"\", \"\"value\"\": \"\"a\",b", "`prompt` is not a list"),
        ("question,answer,history\na,b,\"[['c', 'd']]\"", "`history` is not a list"),
        ("{\"question\": \"a\", \"answer\": [\"b\", \"c\"]}", "`answer` is a list, but not of messages"),
        ("[[{\"role\": \"user\", \"content\": \"a\"}]]", "not an object"),
    ];
    for (text, problem) in cases {
        folder.write("a", text);
        folder.run("data --model model --data a").fails(1, &[problem]);
    }
    folder.write("a", "question,answer,history\na,\"[{'from': 'Rome', 'value': 3}]\",[none known]\n");
    assert_eq!(
        learned_text(&survey(&folder, "a")),
        ["<user>a<|im_end|><assistant>⟦[{'from': 'Rome', 'value': 3}]<|im_end|>⟧"]
    );
    let plan = folder.run("train --model model --data a --val-fraction 0 --dry-run --device cpu --json").succeeds();
    assert_contains(plan.lines()[0]["reading"].as_str().unwrap(), &["unused fields: history"]);
    folder.run("data --model model --data a --data-format csv --reply-field nothing").fails(1, &["no `nothing` field"]);
}

#[test]
fn a_vocabulary_of_characters_has_those_of_the_layout() {
    let folder = Folder::new();
    write_records(&folder, "a.jsonl", &pairs(&["1"]));
    let train = "train --layers 1 --heads 2 --width 8 --tokenizer char --data a.jsonl --val-fraction 0 --steps 1";
    folder.run(&format!("{train} --sample-every 0 --device cpu --out model")).succeeds();
    assert!(learned_text(&survey(&folder, "a.jsonl"))[0].starts_with("User: q\nAssistant:⟦ 1"));
}

#[test]
fn json_lines_with_a_text_stay_documents_and_say_how_to_change_that() {
    let folder = chat_model();
    write_records(&folder, "a.jsonl", &[json!({ "instruction": "a", "input": "", "output": "b", "text": "a b" })]);
    let shown = folder.run("data --model model --data a.jsonl --json");
    assert_contains(&shown.stderr, &["--prompt-field instruction,input --reply-field output"]);
    assert_eq!(shown.json()["shape"], "text");
}

#[test]
fn every_spelling_of_a_tool_call_reaches_the_template_alike() {
    let (folder, tool) = (chat_model(), json!({ "name": "tides" }));
    let (tools, call) = (
        json!([{ "type": "function", "function": tool }]),
        "{\"name\": \"tides\", \"arguments\": {\"z\": 1, \"a\": 2}}",
    );
    let messages = |reply: Value| json!([{ "role": "user", "content": "a" }, reply, { "role": "tool", "content": "6" }, { "role": "assistant", "content": "b" }]);
    let function = json!({ "name": "tides", "arguments": "{\"z\":1,\"a\":2}" });
    let turns = [("human", "a"), ("function_call", call), ("observation", "6"), ("gpt", "b")];
    let records = [
        json!({ "tools": tools, "messages": messages(json!({ "role": "assistant", "content": null, "tool_calls": [{ "id": "c", "function": function }] })) }),
        json!({ "tools": tools.to_string(), "messages": messages(json!({ "role": "assistant", "content": [{ "type": "tool_call", "value": call }] })) }),
        json!({ "tools": json!([tool]).to_string(), "conversations": turns.map(|(from, value)| json!({ "from": from, "value": value })) }),
    ];
    let expected = format!("<user>a|<assistant>⟦{call}|⟧<tool>6|<assistant>⟦b|⟧");
    for record in &records {
        assert_eq!(read(&folder, record.clone(), ""), expected);
        assert_contains(
            &folder.run("data --model model --data a.jsonl").stderr,
            &["no place for `tools`", "no place for tool calls"],
        );
    }
    let template = "{{ tools[0].function.name if tools }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for call in m.tool_calls %}\
        {{ call.function | tojson }}{% endfor %}<|im_end|>{% endfor %}{{ '<assistant>' if add_generation_prompt }}";
    folder.write("model/additional_chat_templates/tool_use.jinja", template);
    folder.run("export --model model --format hf --out copy").succeeds();
    std::fs::remove_dir_all(folder.path("model"))
        .and_then(|()| std::fs::rename(folder.path("copy"), folder.path("model")))
        .unwrap();
    for record in records {
        assert_eq!(read(&folder, record, ""), format!("tides{expected}"));
    }
}

#[test]
fn the_survey_counts_rows_lengths_and_what_is_learned() {
    let (folder, long) = (Folder::new(), "x".repeat(40));
    let mut records = pairs(&["1", "22", &long, "1"]);
    records.extend([json!({ "question": long, "answer": "3", "id": 1 }), json!({ "question": "q" })]);
    write_records(&folder, "a.jsonl", &records);
    let command = "data --model tiny --data a.jsonl --seq-len 32 --val-fraction 0.25 --skip-bad-rows";
    let read = folder.run(&format!("{command} --json")).json();
    // `User: q\nAssistant:` is 18 bytes. A reply adds a space, its text, the end token and a line break.
    assert_eq!(
        ["rows", "kept", "skipped", "without_reply", "cut", "repeated"].map(|name| &read[name]),
        [6, 4, 1, 1, 1, 1]
    );
    assert_eq!(read["lengths"], json!({ "min": 22, "median": 23, "p90": 61, "p99": 61, "max": 61 }));
    assert_eq!(
        (&read["learned_share"], &read["unused_fields"]),
        (&json!((3. + 4. + 15. + 3.) / (21. + 22. + 33. + 21.)), &json!(["id"]))
    );
    assert_contains(
        &folder.run(command).succeeds().stdout,
        &["User: q\nAssistant:⟦ 22<|endoftext|>⟧", "a.jsonl, line 6"],
    );

    write_records(&folder, "a.jsonl", &["same text", "other words", "same text"].map(|text| json!({ "text": text })));
    let read = folder.run("data --model tiny --data a.jsonl --val-fraction 0.3 --json").json();
    assert_eq!([&read["rows"], &read["repeated"], &read["lengths"]["max"]], [3, 1, 11]);
}

#[test]
fn advice_on_the_length_is_given_only_where_it_helps() {
    let folder = Folder::new();
    write_records(&folder, "one.jsonl", &pairs(&["1"]));
    write_records(&folder, "long.jsonl", &[json!({ "question": "x".repeat(99), "answer": "1" })]);
    write_records(&folder, "unanswered.jsonl", &[json!({ "messages": [{ "role": "user", "content": "a" }] })]);
    folder.write("short.txt", "a");
    for (data, remedy) in [
        ("one.jsonl", "set --val-fraction to 0"),
        ("long.jsonl", "shorten the prompts"),
        ("unanswered.jsonl", "add replies"),
        ("short.txt", "add text"),
    ] {
        let refused = folder.run(&format!("train --model tiny --data {data} --device cpu")).fails(1, &[remedy]);
        assert!(!refused.stderr.contains("--seq-len"), "{}", refused.stderr);
    }
}

#[test]
#[ignore = "needs TILEGRAD_TEST_DATA"]
fn public_datasets_are_read_as_published() {
    let folder = chat_model();
    folder.write("model/chat_template.jinja", std::fs::read(test_data("templates/qwen2_5.jinja")).unwrap());
    let files = [
        ("alpaca.json", "Alpaca", 100),
        ("preferences.json", "preferences", 400),
        ("preferences.json --reply-field output", "Alpaca", 400),
        ("sharegpt-tools.json", "ShareGPT", 40),
        ("content-parts-tools.jsonl", "messages", 8),
        ("gsm8k.jsonl", "question/answer", 200),
        ("wikisql", "messages", 1000),
    ];
    for (name, shape, rows) in files {
        let read = survey(&folder, &format!("{} --seq-len 4096", test_data(&format!("chat/{name}"))));
        assert_eq!((&read["shape"], &read["kept"]), (&json!(shape), &json!(rows)), "{name}");
    }
}
