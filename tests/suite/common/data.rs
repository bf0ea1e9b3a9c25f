//! Helpers for tests of data: a model with a chat template, and what `tilegrad data` shows.

use super::{Folder, fixture};
use serde_json::{Value, json};
use std::io::Write;
use tilegrad::{Device, ExportFormat, Model, ModelOptions, WeightType, block_on};

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn write_records(folder: &Folder, name: &str, records: &[Value]) {
    folder.write(name, records.iter().map(|record| format!("{record}\r\n")).collect::<String>());
}

/// A folder with a small `model` that has one of the fixtures' tokenizers, and `</s>` as its end token.
pub fn model_with(tokenizer: &str) -> Folder {
    let (folder, device, mut options) = (Folder::new(), Device::cpu().unwrap(), ModelOptions::default());
    folder.write("tokenizer/tokenizer.json", std::fs::read(fixture(&format!("chat/{tokenizer}.json"))).unwrap());
    // The template that is given beside it later must override this one.
    let settings = json!({ "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "chat_template": "unused" });
    folder.write("tokenizer/tokenizer_config.json", settings.to_string());
    let flags = "--layers 1 --heads 2 --width 8 --seq-len 8 --steps 1 --val-fraction 0 --sample-every 0 --device cpu";
    folder.write("tokenizer/text", "a b ".repeat(99));
    folder.run(&format!("train {flags} --tokenizer tokenizer --data tokenizer/text --out tokenizer/run")).succeeds();
    options.tokenizer =
        Model::load(folder.path("tokenizer/run").to_str().unwrap(), &device).unwrap().tokenizer().ok().cloned();
    (options.layers, options.heads, options.width, options.context) = (Some(1), Some(2), Some(32), Some(4096));
    let model = Model::load_with("tiny", &device, &options).unwrap();
    block_on(model.export(ExportFormat::Hf, WeightType::F32, folder.path("model"))).unwrap();
    folder
}

/// As a base model has it, its template closes a turn with another token than its end token.
pub fn chat_model() -> Folder {
    let template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|im_end|>{% endfor %}{{ '<assistant>' if add_generation_prompt }}";
    let folder = model_with("byte-level");
    folder.write("model/chat_template.jinja", template);
    folder
}

/// How `model` reads `data`, which flags may follow.
#[track_caller]
pub fn survey(folder: &Folder, data: &str) -> Value {
    folder.run(&format!("data --model model --json --val-fraction 0 --show 20 --data {data}")).json()
}

/// Each example, with what is learned in ⟦ ⟧.
pub fn learned_text(survey: &Value) -> Vec<String> {
    let marked = |stretch: &Value| {
        let text = stretch["text"].as_str().unwrap();
        if stretch["learned"] == true { format!("⟦{text}⟧") } else { text.to_owned() }
    };
    survey["samples"]
        .as_array()
        .unwrap()
        .iter()
        .map(|sample| sample.as_array().unwrap().iter().map(marked).collect())
        .collect()
}

/// A question, and each of these as its answer.
pub fn pairs(replies: &[&str]) -> Vec<Value> {
    replies.iter().map(|reply| json!({ "question": "q", "answer": reply })).collect()
}

/// What the model of [`taught`] knows by heart.
pub const LESSONS: [(&str, &str); 4] =
    [("cat", "meow"), ("dog", "woof woof"), ("sum", "2 and 3 make 5"), ("two\nlines", "seen")];

pub fn write_examples(folder: &Folder, name: &str, examples: &[(&str, &str)]) {
    let record = |(question, answer): &(&str, &str)| json!({ "question": question, "answer": answer });
    write_records(folder, name, &examples.iter().map(record).collect::<Vec<_>>());
}

/// A folder with a run, `taught`, that has learned the `lessons.jsonl` beside it. Its replies start with a space.
pub fn taught() -> Folder {
    type Files = Vec<(String, Vec<u8>)>;
    static FILES: std::sync::LazyLock<Files> = std::sync::LazyLock::new(|| {
        let folder = Folder::new();
        write_examples(&folder, "lessons.jsonl", &LESSONS);
        let flags = "--layers 1 --heads 2 --width 64 --context 96 --val-fraction 0 --sample-every 0 --device cpu";
        folder
            .run(&format!("train {flags} --data lessons.jsonl --steps 300 --batch-size 4 --lr 5e-3 --out taught"))
            .succeeds();
        let names = std::fs::read_dir(folder.path("taught"))
            .unwrap()
            .map(|file| format!("taught/{}", file.unwrap().file_name().display()));
        names.chain(["lessons.jsonl".to_owned()]).map(|name| (name.clone(), folder.read(&name))).collect()
    });
    let folder = Folder::new();
    FILES.iter().for_each(|(name, bytes)| _ = folder.write(name, bytes));
    folder
}
