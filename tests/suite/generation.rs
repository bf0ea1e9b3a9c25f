//! Generation, on a model that has learned one line by heart.

use crate::common::{Folder, SMALL, cpu, options, read_tensors, small_model, steps, write_tensors};
use std::sync::LazyLock;
use tilegrad::{Dataset, GenerateOptions, Model, Trainer};

const LINE: &str = "Zoë sees 😊 in 東京.";

static MODEL: LazyLock<Model> = LazyLock::new(|| {
    let model = small_model(&cpu(None, 1));
    let data = Dataset::from_text(&format!("{LINE}<|endoftext|>").repeat(100), model.tokenizer().unwrap()).unwrap();
    let mut trainer = Trainer::new(model, data, None, options(|o| (o.steps, o.lr) = (Some(250), Some(5e-3)))).unwrap();
    steps(&mut trainer);
    trainer.into_model()
});

fn pieces(model: &Model, prompt: &str, change: impl FnOnce(&mut GenerateOptions)) -> Vec<String> {
    let mut options = GenerateOptions::default();
    options.temperature = 0.0;
    change(&mut options);
    model.generate(prompt, &options).unwrap().map(Result::unwrap).collect()
}

#[test]
fn streams_whole_characters_past_the_context_and_stops_at_the_end_token() {
    assert!(LINE.len() > 24, "the line is longer than the context");
    assert_eq!(pieces(&MODEL, "", |_| {}), LINE.chars().map(String::from).collect::<Vec<_>>());
}

#[test]
fn a_prompt_longer_than_the_context_is_continued_from_its_end() {
    assert_eq!(
        pieces(&MODEL, &(format!("{LINE}<|endoftext|>").repeat(9) + "Zoë sees"), |_| {}).concat(),
        " 😊 in 東京."
    );
}

#[test]
fn a_character_cut_off_by_the_limit_is_flushed() {
    assert_eq!(pieces(&MODEL, "Zoë sees", |o| o.max_tokens = 3).concat(), " \u{fffd}");
}

#[test]
fn the_seed_decides_the_draws() {
    let draw = |seed| pieces(&MODEL, "Z", |o| (o.temperature, o.seed) = (5.0, seed));
    assert!(draw(1) == draw(1) && draw(1) != draw(2));
}

#[test]
fn rows_that_pad_the_vocabulary_are_never_drawn() {
    let folder = Folder::new();
    folder.write("text", "ab".repeat(200));
    folder.run(&format!("train {SMALL} --tokenizer char --data text --steps 1 --out run")).succeeds();
    folder.run("export --model run --format hf --out padded").succeeds();
    let mut tensors = read_tensors(folder.path("padded/model.safetensors"));
    let (shape, table) = tensors.get_mut("transformer.wte.weight").unwrap();
    shape[0] = 64;
    table.resize(64 * 16, 0.0);
    write_tensors(folder.path("padded/model.safetensors"), &tensors, safetensors::Dtype::F32);
    folder.edit_json("padded/config.json", |config| config["vocab_size"] = 64.into());
    let result =
        folder.run("generate --model padded --prompt a --temperature 9 --max-tokens 50 --json --device cpu").json();
    assert_eq!(result["text"].as_str().unwrap().len(), 50);
    folder.run("generate --model run --prompt aé --device cpu").fails(1, &["'é'", "not in this model's training text"]);
}
