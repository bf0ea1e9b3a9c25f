//! Any shape in any container gives the same examples, and what cannot be read is named.

use crate::common::{Folder, assert_contains, chat_model, fixture, gzip, learned_text, survey};
use serde_json::{Value, json};
use tilegrad::{DataOptions, Dataset, Progress, Tokenizer};
use tilegrad_native::plain::noise;

/// tests/fixtures/make_chat_fixtures.py has the same.
const PAIRS: [(&str, &str); 3] = [
    ("When does the boat leave?", "At nine; from pier 2, sharp."),
    ("Is there a café?", "Yes: \"The Galley\".\nIt opens at ten."),
    ("How many decks?", "3"),
];

fn expected() -> Vec<String> {
    PAIRS.iter().map(|(prompt, reply)| format!("<user>{prompt}<|im_end|><assistant>⟦{reply}<|im_end|>⟧")).collect()
}

fn shapes(prompt: &str, reply: &str) -> [(&'static str, Value); 6] {
    let parts = |text: &str| json!([{ "type": "text", "text": &text[..1] }, { "type": "text", "text": &text[1..] }]);
    let turns = |asked: Value, said: Value| {
        [json!({ "role": "user", "content": asked }), json!({ "role": "assistant", "content": said })]
    };
    let [asked, said] = turns(prompt.into(), reply.into());
    [
        ("messages", json!({ "messages": turns(parts(prompt), parts(reply)) })),
        (
            "ShareGPT",
            json!({ "conversations": [{ "from": "Human", "value": prompt }, { "from": "GPT", "value": reply }] }),
        ),
        ("Alpaca", json!({ "instruction": prompt, "input": "", "output": reply })),
        ("prompt/completion", json!({ "prompt": prompt, "completion": reply })),
        ("prompt/completion", json!({ "prompt": [asked], "completion": [said] })),
        ("question/answer", json!({ "id": 7, "question": prompt, "answer": reply })),
    ]
}

fn table(records: &[Value], separator: &str) -> String {
    let cell = |value: &Value| {
        let text = value.as_str().map_or(value.to_string(), str::to_owned);
        if text.contains(['"', '\n']) || text.contains(separator) {
            format!("\"{}\"", text.replace('"', "\"\""))
        } else {
            text
        }
    };
    let header = records[0].as_object().unwrap().keys().map(|name| name.to_uppercase()).collect::<Vec<_>>();
    let rows = records.iter().map(|record| record.as_object().unwrap().values().map(cell).collect::<Vec<_>>());
    [header].into_iter().chain(rows).map(|cells| cells.join(separator) + "\n").collect()
}

fn containers(records: &[Value]) -> Vec<(&'static str, &'static str, Vec<u8>)> {
    let lines: String = records.iter().map(|record| format!("{record}\n")).collect();
    let spreadsheet = format!("\u{feff}Questions, June;;\n\n{};;\n", table(records, ";")).replace('\n', "\r\n");
    let has_separators = records[0].as_object().unwrap().len() > 1;
    vec![
        ("a.jsonl", "JSON Lines", lines.replace("}\n", ", \"score\": NaN, \"most\": [-Infinity]}\n\n").into()),
        ("a.jsonl.txt", "JSON Lines", lines.clone().into()),
        ("a.txt", "JSON Lines", gzip(lines.as_bytes())),
        ("array.jsonl", "JSON array", json!(records).to_string().into()),
        ("a.json", "JSON array", format!("{:#}", json!(records)).into()),
        ("wrapped.json", "JSON array", format!("{:#}", json!({ "version": 2, "data": records })).into()),
        (
            "indented.json",
            "indented JSON",
            records.iter().map(|record| format!("{record:#}\n")).collect::<String>().into(),
        ),
        ("a.csv", "CSV", table(records, ",").into()),
        ("A.CSV", "CSV", spreadsheet.into()),
        ("a.tsv.gz", "TSV", gzip(table(records, "\t").as_bytes())),
        ("nameless", "CSV", table(records, ",").into()),
        ("table.txt", if has_separators { "TSV" } else { "CSV" }, table(records, "\t").into()),
    ]
}

#[test]
fn every_shape_in_every_container_gives_the_same_examples() {
    let folder = chat_model();
    for index in 0..6 {
        let records = PAIRS.map(|(prompt, reply)| shapes(prompt, reply)[index].1.clone());
        for (name, container, bytes) in containers(&records) {
            folder.write(name, bytes);
            let (read, shape) = (survey(&folder, name), shapes("a", "b")[index].0);
            assert_eq!(learned_text(&read), expected(), "{shape} in {name}");
            assert_eq!(
                (&read["container"], &read["shape"], &read["rows"]),
                (&json!(container), &json!(shape), &json!(3))
            );
        }
    }
}

#[cfg(feature = "parquet")]
#[test]
fn parquet_is_read_as_pyarrow_writes_it() {
    let (folder, bytes) = (chat_model(), |codec| std::fs::read(fixture(&format!("chat/{codec}.parquet"))).unwrap());
    for (codec, shape) in [("snappy", "messages"), ("zstd", "question/answer"), ("gzip", "Alpaca"), ("lz4", "ShareGPT")]
    {
        folder.write("a.parquet", bytes(codec));
        let read = survey(&folder, "a.parquet");
        assert_eq!((learned_text(&read), &read["shape"]), (expected(), &json!(shape)));
    }
    let input = std::fs::File::open(folder.write("input", gzip(&bytes("zstd")))).unwrap();
    let piped =
        crate::common::Outcome::of(folder.command("data --model model --data - --json --val-fraction 0").stdin(input))
            .json();
    assert_eq!(learned_text(&piped), expected());
    folder
        .run("data --model model --data a.parquet --text-field body")
        .fails(1, &["`body`", "`conversations`", "`picture`"]);
    folder.write("a.parquet", &bytes("snappy")[..900]);
    folder.run("data --model model --data a.parquet").fails(1, &["a.parquet is damaged"]);
}

#[test]
fn damaged_containers_never_panic() {
    let (folder, tokenizer, mut options) = (Folder::new(), Tokenizer::bytes(), DataOptions::default());
    options.progress = Progress::silent();
    let mut files = containers(&PAIRS.map(|(prompt, reply)| shapes(prompt, reply)[0].1.clone()));
    files.push(("a.parquet", "", std::fs::read(fixture("chat/snappy.parquet")).unwrap()));
    let mut refused = 0;
    for (seed, (name, _, bytes)) in (0..600).zip(files.iter().cycle()) {
        let (mut bytes, random) = (bytes.clone(), noise(4, seed));
        let pick = |value: f32, count: usize| (value.abs() * 1e6) as usize % count;
        for pair in random.chunks(2) {
            let at = pick(pair[0], bytes.len());
            bytes[at] = b"\"\n,;{}[]\\\t\x01\x7f0"[pick(pair[1], 13)];
        }
        options.skip_bad_rows = seed % 5 < 2;
        refused += usize::from(Dataset::load(&[folder.write(name, bytes)], Some(&tokenizer), &options).is_err());
    }
    assert!((100..550).contains(&refused), "{refused}");
}

#[test]
fn records_may_be_larger_than_the_readers_blocks() {
    let (folder, tokenizer) = (Folder::new(), Tokenizer::bytes());
    let texts = ["é \"x\",\n".repeat(150_000), "b".to_owned(), "c ".repeat(600_000)];
    for (name, _, bytes) in containers(&texts.each_ref().map(|text| json!({ "id": 1, "text": text }))) {
        // Without its name, nothing but the first rows could tell a table, and those do not fit in the start.
        let mut options = DataOptions::default();
        options.format =
            if ["nameless", "table.txt"].contains(&name) { tilegrad::DataFormat::Csv } else { options.format };
        let data = Dataset::load(&[folder.write(name, bytes)], Some(&tokenizer), &options).unwrap();
        assert_eq!(data.len(), texts.iter().map(|text| text.len() as u64).sum::<u64>() + 2, "{name}");
    }
}

#[test]
fn tables_as_people_type_them() {
    let folder = chat_model();
    let cases = [
        ("a.csv", "sep=;\nPrompt;Completion;\n\"a;b\";c;\nPrompt;Completion;\n", "a;b", "c"),
        ("a.csv", "prompt, completion\na, \"b, c\"\n", "a", "b, c"),
        ("a.csv", "prompt,completion\na, \"b, c\"\n", "a", "b, c"),
        ("a.csv", "prompt,completion,note\na,b,,\n", "a", "b"),
        ("a.txt", "question|answer\na|b\n", "a", "b"),
        ("a.csv", "Text\n,prompt,completion\n0,a, b", "a", " b"),
        ("a.tsv", "question\tanswer\n\"Hi\" means?\t5\" is a greeting\n", "\"Hi\" means?", "5\" is a greeting"),
    ];
    for (name, text, prompt, reply) in cases {
        folder.write(name, text);
        assert_eq!(
            learned_text(&survey(&folder, name)),
            [format!("<user>{prompt}<|im_end|><assistant>⟦{reply}<|im_end|>⟧")]
        );
    }
    folder.write("a.csv", "prompt,completion,Prompt\na,b,c\n");
    folder.run("data --model model --data a.csv").fails(1, &["two columns named `Prompt`"]);
}

#[test]
fn unknown_shapes_are_refused_with_the_flags_that_read_them() {
    let folder = chat_model();
    for (name, _, bytes) in containers(&PAIRS.map(|(prompt, reply)| json!({ "ask": prompt, "say": reply }))) {
        folder.write(name, bytes);
        let refused = folder
            .run(&format!("eval --model model --data {name}"))
            .fails(1, &[name, "--prompt-field", "--data-format text"]);
        assert_eq!(survey(&folder, &format!("{name} --data-format text"))["container"], "plain text");
        if name != "wrapped.json" {
            assert_contains(&refused.stderr.to_lowercase(), &["`ask`, `say`"]);
        }
        assert_eq!(
            learned_text(&survey(&folder, &format!("{name} --prompt-field ask --reply-field Say"))),
            expected(),
            "{name}"
        );
    }
    folder.write("a.csv", "kind,body\nsong,la\ntext,hello\n");
    folder.run("data --model model --data a.csv").fails(1, &["`kind`, `body`"]);
}

#[test]
fn prose_is_not_taken_for_records() {
    let folder = chat_model();
    for text in [
        "[1] A note.\n[2] Another.\n",
        "{{title}}\n",
        "Well, well\nOh, oh\nAh, ah\n",
        "text\nmore\n",
        "1,2\n3,4\n5,6\n7,8\n",
        "la,la\nla,la\nla,la\nla,la\n",
        "question | answer\n--- | :-:\na | b\n",
        "| question | answer |\n|---|---|\n| a | b |\n",
    ] {
        for name in ["notes.md", "notes", "notes.txt"] {
            folder.write(name, text);
            assert_eq!(survey(&folder, name)["container"], "plain text", "{text}");
        }
    }
}

#[test]
fn a_bad_row_is_named_by_its_line_or_else_counted() {
    let (folder, good) = (chat_model(), "{\"prompt\": \"a\", \"completion\": \"b\"}\n");
    let indented = "{\n \"prompt\": \"a\",\n \"completion\": \"b\"\n}\n";
    let cases = [
        ("a.jsonl", format!("{good}\n{{\"prompt\": [\n{good}"), "line 3: this is not JSON"),
        ("a.jsonl", format!("{good}oops\n{good}"), "line 2: this is not JSON"),
        (
            "a.jsonl",
            format!("{good}{{\"prompt\": \"a\", \"completion\": NaN}}\n{good}"),
            "line 2: `completion` is empty",
        ),
        ("a.jsonl", format!("{good}{{\"id\": 1}}\n{good}"), "line 2: the fields `id`"),
        ("a.jsonl", format!("{good}{}\n{good}", "[".repeat(100_000)), "line 2: this is not JSON"),
        ("a.json", format!("{indented}{}{indented}", indented.replace(',', "")), "line 5: this is not JSON"),
        ("a.json", format!("[{good},7,{good}]"), "line 2, row 2: this is JSON, but not an object"),
        ("a.csv", "prompt,completion\n\"a\n\",b\na,b,c\na,b\n".to_owned(), "line 4: this row has 3 cells"),
        ("a.csv", "prompt,completion\na,b\na,\"b\na,\"b\"\n".to_owned(), "line 3: the quotes of cell 2"),
        ("a.csv", "prompt,completion,note\na,b,\nOh, a,b,\na,b,c\n".to_owned(), "line 3: this row has 4 cells"),
        ("a.csv", "prompt,completion\na,b\na,\na,b\n".to_owned(), "line 3: `completion` is empty"),
    ];
    for (name, text, problem) in cases {
        folder.write(name, text);
        folder
            .run(&format!("data --model model --data {name}"))
            .fails(1, &[&format!("{name}, {problem}"), "--skip-bad-rows"]);
        let read = survey(&folder, &format!("{name} --skip-bad-rows"));
        assert_eq!([&read["rows"], &read["kept"], &read["skipped"]], [3, 2, 1], "{problem}");
    }
    folder.write("a.json", format!("[{good},{good}"));
    folder.run("data --model model --data a.json --skip-bad-rows").fails(1, &["ends before its array does"]);
    folder.write("a.jsonl", "{\"id\": 1}\n");
    folder.run("data --model model --data a.jsonl --skip-bad-rows").fails(1, &["none of 1 rows", "`id`"]);
}

#[test]
fn many_rows_keep_their_order_on_any_number_of_threads() {
    let folder = chat_model();
    let template = "{% for m in messages %}{{ raise_exception('no') if m.content == 'refused' }}{{ m.content }}<|im_end|>{% endfor %}";
    folder.write("model/chat_template.jinja", template);
    // Several megabytes, so that some are tokenised while others are read.
    let rows = |odd: &[(usize, &str)]| {
        let reply =
            |line: usize| odd.iter().find(|&&(at, _)| at == line).map_or(line.to_string(), |&(_, text)| text.into());
        let rows = (1..=20_000).map(|line| format!("{{\"question\": \"q\", \"answer\": \"{}\"}}\n", reply(line)));
        folder.write("a.jsonl", rows.collect::<String>());
    };
    for threads in [1, 3] {
        let data = format!("data --model model --data a.jsonl --val-fraction 0 --threads {threads}");
        rows(&[]);
        let read = folder.run(&format!("{data} --show 20000 --json")).json();
        let number = |text: &String| text.split(['⟦', '<']).find_map(|part| part.parse::<u32>().ok()).unwrap();
        assert!(learned_text(&read).iter().map(number).eq(1..=20_000), "on {threads} threads");
        for later in [(7_001, "\""), (12_000, "refused"), (12_000, "\""), (20_000, "refused")] {
            rows(&[(7_000, "refused"), later]);
            folder.run(&data).fails(1, &["line 7000: "]);
        }
    }
}
