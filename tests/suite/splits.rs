//! Which files of a folder are learned, and which are held out.

use crate::common::{assert_contains, chat_model, pairs, survey, write_records};

#[test]
fn a_folder_is_split_by_its_files_names() {
    let layouts = [
        ["train.jsonl", "valid.jsonl", "test.jsonl"],
        ["Training/a.jsonl", "dev/train-1.jsonl", "x_test.jsonl"],
        ["data.jsonl", "val2.jsonl", "eval.jsonl"],
        ["code_eval_train.jsonl", "code_eval_dev.jsonl", "code_eval_test.jsonl"],
        ["trainset.jsonl", "myValData.jsonl", "TESTSET.jsonl"],
    ];
    for names in layouts {
        let folder = chat_model();
        for (name, replies) in names.iter().zip([&["1", "2", "3"][..], &["44", "2"], &["5555"]]) {
            write_records(&folder, &format!("set/{name}"), &pairs(replies));
        }
        folder.write("set/README.md", "About the data.");
        let read = folder.run("data --model model --data set --json").json();
        assert_eq!([&read["examples"], &read["validation_examples"], &read["repeated"]], [3, 2, 1], "{names:?}");
        assert_eq!(folder.run("eval --model model --data set --json --device cpu").json()["tokens"], 5);

        let train = "train --device cpu --json --sample-every 0";
        let events = folder.run(&format!("{train} --model model --data set --steps 1 --out run")).succeeds();
        assert_eq!(events.series("eval", "tokens"), [5.0, 5.0]);
        assert_contains(
            events.lines()[0]["reading"].as_str().unwrap(),
            &["JSON Lines as question/answer: rows kept 5", "also in training: 1"],
        );
        std::fs::rename(folder.path("set"), folder.path("moved")).unwrap();
        folder.run(&format!("{train} --resume run --data moved --steps 2")).succeeds();
    }
}

#[test]
fn notes_that_happen_to_be_named_so_are_not_splits() {
    let folder = chat_model();
    for name in ["train ride.md", "test results.md", "diary.md", "README.md"] {
        folder.write(&format!("notes/{name}"), "Some words.");
    }
    assert_eq!(survey(&folder, "notes")["rows"], 4);
    ["settings.json", "test/case.json"]
        .iter()
        .for_each(|name| _ = folder.write(&format!("notes/{name}"), "{\"a\": 1}"));
    assert_eq!(survey(&folder, "notes --data-format text")["rows"], 6);
    folder.write("header.csv", "prompt,completion\n");
    folder.run("data --model model --data header.csv").fails(1, &["header.csv has no rows"]);
    write_records(&folder, "held/valid.jsonl", &pairs(&["1"]));
    write_records(&folder, "held/test.jsonl", &pairs(&["2"]));
    folder.run("train --model model --data held").fails(1, &["only validation and test files"]);
}

#[test]
fn text_is_split_among_scripts_and_what_is_not_split_is_named() {
    let folder = chat_model();
    for (name, text) in [("ptb.train.txt", "aaaa"), ("ptb.test.txt", "b"), ("prepare.py", "c"), ("stats.json", "{}")] {
        folder.write(&format!("set/{name}"), text);
    }
    let read = survey(&folder, "set");
    assert_eq!([&read["rows"], &read["tokens"]], [1, 4]);
    ["requirements-dev.txt", "requirements-test.txt", "main.py"]
        .iter()
        .for_each(|name| _ = folder.write(&format!("code/{name}"), "a"));
    for (data, rows, named) in
        [("code", 3, "requirements-test.txt"), ("set/ptb.train.txt set/ptb.test.txt", 2, "ptb.test.txt")]
    {
        let shown = folder.run(&format!("data --model model --json --val-fraction 0 --data {data}"));
        assert_contains(&shown.stderr, &["named as if held out", named]);
        assert_eq!(shown.json()["rows"], rows);
    }
}

#[test]
fn what_lies_beside_packed_data_is_not_taken_for_it() {
    let (folder, binary) = (chat_model(), b"\xff\xff\xff\xff\0\x01\0\0\x10\0\0\0\0\0\x0a\0");
    for (name, beside, remedy) in [
        ("saved/train/data-0.arrow", "saved/train/state.json", "save it as Parquet"),
        ("packed/train.jsonl.zst", "packed/test.jsonl", "unpack it"),
        ("sheet/faq.xlsx", "sheet/README.md", "save it as CSV"),
    ] {
        folder.write(name, binary);
        write_records(&folder, beside, &pairs(&["1"]));
        for data in [name, name.split('/').next().unwrap()] {
            folder
                .run(&format!("data --model model --data {data}"))
                .fails(1, &[name.rsplit('/').next().unwrap(), remedy]);
        }
    }
    write_records(&folder, "packed/train.jsonl", &pairs(&["2", "3"]));
    assert_eq!(survey(&folder, "packed")["rows"], 2);
}
