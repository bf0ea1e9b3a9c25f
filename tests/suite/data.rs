//! People's files, to tokens.

use crate::common::{Folder, Outcome, SMALL, assert_contains, gzip, test_data, token_file};
use std::sync::{Arc, Mutex};
use tilegrad::{DataOptions, Dataset, Progress, Tokenizer, Update};

const TEXT: &str =
    "Où est passé l'été ? Il était déjà là, près de la fenêtre.\n\nÇa dépend, répondit-elle à côté de lui.\n";

/// The text that the byte tokenizer saw, and the notices.
fn read(folder: &Folder, names: &[&str], change: impl FnOnce(&mut DataOptions)) -> tilegrad::Result<(String, String)> {
    let (mut options, notices, tokenizer) =
        (DataOptions::default(), Arc::new(Mutex::new(String::new())), Tokenizer::bytes());
    let log = notices.clone();
    options.progress = Progress::new(move |update| {
        if let Update::Notice(text) = update {
            log.lock().unwrap().push_str(text)
        }
    });
    change(&mut options);
    let data =
        Dataset::load(&names.iter().map(|name| folder.path(name)).collect::<Vec<_>>(), Some(&tokenizer), &options)?;
    let text = tokenizer.decode(&data.tokens(0..data.len()).collect::<Vec<_>>())?;
    Ok((text, notices.lock().unwrap().clone()))
}

#[test]
fn the_same_text_gives_the_same_tokens_however_it_was_saved() {
    // The longer text crosses the reader's blocks, inside characters and between CR and LF.
    for text in [TEXT.to_owned(), TEXT.repeat(11_000)] {
        let (folder, crlf) = (Folder::new(), text.replace('\n', "\r\n"));
        let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
        let files = [
            ("plain.md", text.clone().into_bytes()),
            ("bom-crlf.txt", format!("\u{feff}{crlf}").into_bytes()),
            ("cr.txt", text.replace('\n', "\r").into_bytes()),
            ("utf16le.txt", utf16(&format!("\u{feff}{crlf}"), u16::to_le_bytes)),
            ("utf16be.txt", utf16(&format!("\u{feff}{text}"), u16::to_be_bytes)),
            ("unmarked.txt", utf16(&text, u16::to_le_bytes)),
            ("latin1.txt", crlf.chars().map(|c| c as u8).collect()),
            ("packed.txt.gz", gzip(crlf.as_bytes())),
            ("one.jsonl.gz", gzip(format!("\r\n{}\r\n\r\n", serde_json::json!({ "text": crlf })).as_bytes())),
        ];
        for (name, bytes) in files {
            folder.write(name, bytes);
            let (read, notices) = read(&folder, &[name], |_| {}).unwrap();
            assert!(read == text, "{name}");
            assert_eq!(notices.contains("windows-1252"), name == "latin1.txt", "{name}: {notices}");
        }
    }
}

#[test]
fn a_named_encoding_overrides_the_guess_and_damage_is_located() {
    let folder = Folder::new();
    folder.write("short.txt", [0xc4, 0xe0]);
    assert_eq!(read(&folder, &["short.txt"], |o| o.encoding = Some("windows-1251".into())).unwrap().0, "Да");
    assert_contains(
        &read(&folder, &["short.txt"], |o| o.encoding = Some("runes".into())).unwrap_err().to_string(),
        &["runes"],
    );
    folder.write("damaged.txt", [TEXT.as_bytes(), &[0xff], TEXT.as_bytes()].concat());
    assert_contains(
        &read(&folder, &["damaged.txt"], |_| {}).unwrap_err().to_string(),
        &["damaged.txt, line 4", &format!("byte {}", TEXT.len())],
    );
}

#[test]
fn a_folder_is_read_in_order_with_end_tokens_between_and_binary_files_named() {
    let folder = Folder::new();
    folder.write("notes/b/deep.md", "second");
    folder.write("notes/a.txt", "first");
    folder.write("notes/c.jsonl", "{\"text\":\"third\"}\n\n{\"text\":\"fourth\"}");
    folder.write("notes/empty.txt", "");
    folder.write("notes/.hidden", "never");
    folder.write("notes/photo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\x01\0");
    let (text, notices) = read(&folder, &["notes"], |_| {}).unwrap();
    assert_eq!(text, ["first", "second", "third", "fourth"].join("<|endoftext|>"));
    assert_contains(&notices, &["Skipping", "photo.png"]);
    assert_contains(
        &read(&folder, &["notes/photo.png"], |_| {}).unwrap_err().to_string(),
        &["photo.png", "neither text nor"],
    );
}

#[test]
fn json_lines_name_their_field_and_their_broken_line() {
    let folder = Folder::new();
    folder.write("a.jsonl", "{\"body\":\"x\"}\n");
    assert_eq!(read(&folder, &["a.jsonl"], |o| o.text_field = Some("body".into())).unwrap().0, "x");
    assert_contains(
        &read(&folder, &["a.jsonl"], |_| {}).unwrap_err().to_string(),
        &["a.jsonl, line 1", "`body`", "--text-field"],
    );
    folder.write("b.jsonl", "{\"text\":\"x\"}\n\n{\"text\":\"y\n");
    assert_contains(&read(&folder, &["b.jsonl"], |_| {}).unwrap_err().to_string(), &["b.jsonl, line 3", "not JSON"]);
    folder.write("c.json", "[{\"text\":\"x\"}]");
    assert_eq!(read(&folder, &["c.json"], |_| {}).unwrap().0, "x");
}

#[test]
fn a_spelled_out_end_token_is_one_token_unless_asked_otherwise() {
    let folder = Folder::new();
    folder.write("text", "a<|endoftext|>b");
    let run = |flags| folder.run(&format!("tokenize --model tiny --data text --out tokens.bin --json {flags}"));
    assert_eq!(run("--literal-special-tokens").json()["tokens"], 15);
    assert_contains(&run("").succeeds().stderr, &["end token, 1 times"]);
    assert_eq!(folder.read("tokens.bin"), token_file(&[97, 256, 98]));
    folder.run("tokenize --model tiny --data text --out text").fails(1, &["text exists"]);
}

#[test]
fn standard_input_is_read() {
    let folder = Folder::new();
    let input = std::fs::File::open(folder.write("input", gzip(b"{\"text\":\"hi\"}\n"))).unwrap();
    Outcome::of(folder.command("tokenize --model tiny --data - --out tokens.bin").stdin(input)).succeeds();
    assert_eq!(folder.read("tokens.bin"), token_file(&[104, 105]));
}

#[test]
fn token_files_of_llmc_and_nanogpt_are_joined_and_checked() {
    let folder = Folder::new();
    folder.write("shard", token_file(&[104, 101]));
    folder.write("train.bin", [121, 0, 33, 0]);
    assert_eq!(read(&folder, &["shard", "train.bin"], |_| {}).unwrap().0, "hey!");
    folder.write("shard", &token_file(&[104, 101])[..1026]);
    assert_contains(&read(&folder, &["shard"], |_| {}).unwrap_err().to_string(), &["shard", "truncated"]);
}

#[test]
fn nanogpts_characters_come_with_its_tokens_and_suit_no_other_model() {
    let folder = Folder::new();
    folder.write("data/train.bin", [0, 0, 1, 0].repeat(200));
    let meta = std::collections::BTreeMap::from([("itos", std::collections::BTreeMap::from([(0, 'x'), (1, 'y')]))]);
    folder.write("data/meta.pkl", serde_pickle::to_vec(&meta, Default::default()).unwrap());
    folder.run(&format!("train {SMALL} --data data/train.bin --steps 60 --lr 1e-2 --out run")).succeeds();
    assert_eq!(
        folder.run("generate --model run --prompt xyx --max-tokens 3 --temperature 0 --json --device cpu").json()["text"],
        "yxy"
    );
    folder.run("eval --model tiny --data data/train.bin --device cpu").fails(1, &["nanoGPT's characters"]);
}

#[test]
fn a_learned_tokenizer_is_stored_and_streams_as_it_encodes_whole() {
    let folder = Folder::new();
    folder.run(&format!("train {SMALL} --data tales --tokenizer bpe --vocab-size 600 --steps 1 --out run")).succeeds();
    let text = format!("{}  two spaces\n\n\n it's 12345 {TEXT}", tilegrad::TALES).repeat(3);
    folder.write("text", &text);
    folder.run("tokenize --model run --data text --out tokens.bin").succeeds();
    let whole = tokenizers::Tokenizer::from_file(folder.path("run/tokenizer.json")).unwrap();
    let expected: Vec<_> = whole.encode(text.as_str(), false).unwrap().get_ids().iter().map(|&id| id as u16).collect();
    assert!(whole.get_vocab_size(true) == 600 && expected.len() < text.len() / 2);
    assert!(folder.read("tokens.bin") == token_file(&expected));
}

#[test]
#[ignore = "needs TILEGRAD_TEST_DATA"]
fn real_books_in_latin1_and_marked_utf8() {
    let (german, french) =
        (test_data("text/verwandlung-de-latin1-crlf.txt"), test_data("text/entre-nous-fr-utf8-bom-crlf.txt"));
    let latin1: String = std::fs::read(&german).unwrap().into_iter().map(char::from).collect();
    for (path, expected) in [(&german, latin1), (&french, std::fs::read_to_string(&french).unwrap()[3..].to_owned())] {
        assert!(read(&Folder::new(), &[path], |_| {}).unwrap().0 == expected.replace("\r\n", "\n"), "{path}");
    }
}
