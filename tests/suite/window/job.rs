//! The six steps. Whatever they give is held to what the command line gives for the same settings.

use super::driver::{Window, losses};
use crate::common::{Folder, assert_contains, fixture};

const FLAGS: &str =
    "--model base --data faq.csv --prompt-field Ask --reply-field Say --lora-rank 8 --lr 0.02 --steps 60 --device cpu";

/// A small chat model, and a table of no known shape.
fn materials() -> Folder {
    let folder = Folder::new();
    folder.copy_fixture("answers", "base");
    let rows =
        (0..100).map(|row| format!("{row};is it the {};{}\n", ["tide", "heron"][row % 2], ["far", "bright"][row % 2]));
    folder.write("faq.csv", format!("Id;Ask;Say\n{}", String::from_iter(rows)));
    folder
}

#[test]
fn the_six_steps_give_what_the_command_line_gives() {
    let (folder, window) = (materials(), &mut Window::open(&[], &[]));
    window.drop_file(folder.path("base"));
    window.drop_file(folder.path("faq.csv"));
    window.wait_for("the fields `Id`, `Ask`, `Say` are of no known shape; under “Columns”");
    window.click("Ask as Prompt");
    window.click("Say as Reply");
    window.wait_for("100 kept");
    let survey = folder.run("data --model base --data faq.csv --prompt-field Ask --reply-field Say").succeeds().stdout;
    for line in survey.lines().take_while(|line| !line.is_empty()) {
        assert_eq!(window.after(line[..12].trim()), [&line[12..]]);
    }
    assert!(window.shows("<user>is it the tide<|im_end|><assistant>far"));

    window.click("Next: choose a model");
    window.click("LoRA adapters");
    window.click("Next: train");
    window.fill("Learning rate", "0.02");
    window.fill("Steps", "60");
    let plan = folder.run(&format!("train {FLAGS} --dry-run --json")).json();
    let [batch, len, trained] =
        ["batch_size", "seq_len", "trainable_parameters"].map(|name| plan[name].as_u64().unwrap());
    window.wait_for(&format!("60 steps of {batch} × {len} tokens"));
    assert!(window.shows(&format!("Trains {}", indicatif::HumanCount(trained))));
    assert_eq!(window.after("Memory"), [indicatif::HumanBytes(plan["buffer_bytes"].as_u64().unwrap()).to_string()]);
    assert!(window.after("Time, roughly")[0].ends_with(" s"));
    window.click("Start");
    window.wait_for("The run has finished");

    folder.run(&format!("train {FLAGS} --out twin")).succeeds();
    window.click("Next: judge it");
    window.click("Judge both");
    window.wait_for("Exact match");
    let judged = |flags| folder.run(&format!("eval --model twin --against base --device cpu --json {flags}")).json();
    let (answers, loss) = (judged("--generate --predictions answers.jsonl"), judged(""));
    assert!(answers["correct"].as_u64() > answers["against"]["correct"].as_u64(), "{answers}");
    for (side, [answers, loss]) in
        [("Tuned model", [&answers, &loss]), ("Base model", [&answers["against"], &loss["against"]])]
    {
        let expected = [
            format!("{:.1}%", 100.0 * answers["exact_match"].as_f64().unwrap()),
            format!("{:.4}", loss["loss"].as_f64().unwrap()),
        ];
        assert_eq!(window.after(side), expected);
    }
    let predictions = folder.read_lines("answers.jsonl");
    let of_base = predictions
        .iter()
        .map(|line| line["against_prediction"].as_str().unwrap().trim().replace(char::is_control, "\u{fffd}"));
    assert_eq!(window.after("Base model: no exact match"), Vec::from_iter(of_base));
    window.click("Worse");
    assert!(!window.shows("In the data"));

    window.click("Next: talk to it");
    window.fill("Temperature", "0");
    let messages = ["is it the heron", "is it the tide"];
    let chat =
        folder.run_on_input("chat --model twin --temperature 0 --device cpu", &messages.join("\n")).succeeds().stdout;
    for (message, reply) in messages.into_iter().zip(chat.lines().filter(|line| !line.is_empty())) {
        window.say("Message", message);
        assert_eq!(window.after(message), [reply.trim()]);
    }

    window.click("Next: export it");
    let formats = [
        ("GGUF", "gguf", ""),
        ("GGUF adapters", "gguf-lora", ""),
        ("Hugging Face folder", "hf", "/model.safetensors"),
        ("PEFT adapters", "peft", "/adapter_model.safetensors"),
    ];
    for (label, format, file) in formats {
        window.click(label);
        export(window, &folder, &format!("ours/{format}"));
        folder.run(&format!("export --model twin --format {format} --out theirs/{format}")).succeeds();
        assert!(
            folder.read(&format!("ours/{format}{file}")) == folder.read(&format!("theirs/{format}{file}")),
            "{format}"
        );
    }
    assert_contains(&folder.read_text("ours/hf/README.md"), &["faq.csv", "lora-rank = 8"]);
    assert!(!window.enables("llm.c"));
    window.click("Export");
    window.wait_for("exists; replace it with “Replace existing files”");
    window.click("Replace existing files");
    export(window, &folder, "ours/peft");

    window.click("Save");
    window.save_as(&folder.path("run"));
    assert_eq!(losses(&folder, "run"), losses(&folder, "twin"));
}

fn export(window: &mut Window, folder: &Folder, name: &str) {
    let path = folder.path(name);
    window.fill("Save as", path.to_str().unwrap());
    window.click("Export");
    window.wait_for(&format!("Wrote {}.", path.display()));
}

#[test]
fn a_model_from_scratch_is_judged_on_text_and_exported_for_llmc_and_whole() {
    let (folder, window) = (Folder::new(), &mut Window::small(&[("steps", "30")]));
    window.click("Start");
    window.click("Next: judge it");
    window.click("Judge both");
    window.wait_for("The tuned model does better on");
    assert!(!window.shows("Exact match") && window.after("In the data").len() == 3);
    let loss = window.after("Tuned model")[0].clone();

    folder.run(&format!("train {} --data tales --steps 30 --out twin", crate::common::SMALL)).succeeds();
    let of = |flags: &str| {
        format!("{:.4}", folder.run(&format!("eval {flags} --device cpu --json")).json()["loss"].as_f64().unwrap())
    };
    assert_eq!(loss, of("--model twin"));
    window.drop_file(folder.write("test.txt", "The heron stood in the river. ".repeat(20)));
    window.click("Judge both");
    window.wait_for("The tuned model does better on");
    assert_eq!(window.after("Tuned model")[0], of("--model twin --data test.txt"));

    window.click("6 Export");
    assert!(!window.enables("PEFT adapters") && !window.enables("GGUF adapters"));
    for (label, name) in [("llm.c", "model.bin"), ("One file for tilegrad", "model.safetensors")] {
        window.click(label);
        export(window, &folder, name);
        assert_eq!(of(&format!("--model {name} --data test.txt")), of("--model twin --data test.txt"));
    }
}

#[test]
fn adapters_on_rounded_weights_are_merged_into_the_exact_ones() {
    let (folder, model) = (Folder::new(), fixture("gguf/llama.gguf"));
    let flags = [("lora-rank", "2"), ("weights", "q4"), ("steps", "3"), ("seq-len", "8"), ("sample-every", "0")];
    let window = &mut Window::open(&flags, &[]);
    window.drop_file(model.clone());
    window.click("Start");
    window.wait_for("The run has finished");
    window.click("6 Export");
    window.choose("Weights", "q8");
    export(window, &folder, "ours/model.gguf");
    let train = "train --data tales --lora-rank 2 --weights q4 --steps 3 --seq-len 8 --sample-every 0 --device cpu --out twin --model";
    folder.run_with(train, &[model.to_str().unwrap()]).succeeds();
    folder.run("export --model twin --format gguf --weights q8 --out model.gguf").succeeds();
    assert!(folder.read("ours/model.gguf") == folder.read("model.gguf"));
}

#[test]
fn preferences_get_their_own_rate_and_show_their_margin_and_go_on_to_new_pairs() {
    let folder = materials();
    let rows =
        (0..200).map(|row| format!("{{\"prompt\": \"tide {row}\", \"chosen\": \"far\", \"rejected\": \"bright\"}}\n"));
    let window = &mut Window::open(&[("lora-rank", "2"), ("steps", "3")], &[]);
    window.drop_file(folder.path("base"));
    window.drop_file(folder.write("pairs.jsonl", String::from_iter(rows)));
    window.wait_for("Its rejected side");
    window.click("Start");
    window.wait_for("The run has finished");
    assert!(window.shows("Margin"));
    window.fill("Until step", "40");
    window.click("Resume");
    window.wait_for("40 / 40");
    window.click("Save");
    window.save_as(&folder.path("run"));

    folder.run("train --model base --data pairs.jsonl --lora-rank 2 --steps 3 --device cpu --out twin").succeeds();
    folder.run("train --resume twin --steps 40 --device cpu").succeeds();
    assert_eq!(losses(&folder, "run"), losses(&folder, "twin"));
    window.click("4 Judge");
    window.click("Judge both");
    window.wait_for("Chosen reply likelier");
}

#[test]
fn a_run_of_minutes_does_not_count_a_pause() {
    let (folder, window) = (Folder::new(), &mut Window::small(&[("steps", "5")]));
    window.click("3 Train");
    window.fill("Minutes", "0.05");
    assert_eq!(window.value("Steps"), "");
    window.wait_until(|window| window.after("Time, roughly") == ["3 s"]);
    window.start();
    window.click("Pause");
    window.ready("Resume");
    let paused_at = window.step();
    std::thread::sleep(std::time::Duration::from_secs(3));
    window.click("Resume");
    window.wait_for("The run has finished");
    window.click("Save");
    window.save_as(&folder.path("run"));
    // With the pause counted, its time would have run out, and one more step would have been its last.
    assert!(window.step() > paused_at + 1 && folder.read_text("run/run.json").contains("\"minutes\": 0.05"));
}

#[test]
fn the_columns_of_each_container_are_offered() {
    let (folder, window) = (Folder::new(), &mut Window::small(&[]));
    let rows = r#"{"Ünter": "a b c d e f g h i j k l m n o p q r s t", "n": 1}"#;
    for (name, text) in
        [("a.jsonl", format!("{rows}\n").repeat(9)), ("b.json", format!("{{\"data\": [{}]}}", [rows; 9].join(",")))]
    {
        window.drop_file(folder.write(name, text));
        window.wait_for("no known shape");
        window.click("Ünter as Text");
        window.wait_for("9 kept");
    }
    window.drop_file(folder.write("c.jsonl", "{\"early\": null}\n{\"early\": \"one\", \"late\": \"two\"}\n"));
    window.ready("late as Reply");
    assert_eq!([window.after("early"), window.after("late")], [["one"], ["two"]]);
    // A list of records may have this name too.
    window.drop_file(folder.write("d.csv", "data,other\nsome words,more words\n"));
    window.ready("data as Prompt");
    window.drop_file(fixture("chat/snappy.parquet"));
    window.wait_until(|window| window.after("container") == ["Parquet"] && window.enables("messages as Reply"));
}

#[test]
fn errors_name_controls() {
    let (folder, window) = (Folder::new(), &mut Window::open(&[], &[]));
    window.click("3 Train");
    for (field, text, message) in [
        ("Steps", "many", "“Steps” must be a whole number, not `many`."),
        ("Steps", "0", "“Steps” must be from 1 to"),
        ("Learning rate", "-1", "“Learning rate” must be a finite number"),
        ("Learning rate", "inf", "“Learning rate” must be a finite number"),
        ("Batch size", "100000", "lower both “Batch size” and “Sequence length”."),
    ] {
        window.fill(field, text);
        window.wait_for(message);
        window.click("Start");
        window.click("Dismiss");
        window.fill(field, "");
    }
    window.drop_file(folder.write("短い.txt", "abc"));
    window.wait_for("There is too little text");
    assert!(!window.shows("--"), "{:#?}", window.texts());

    window.drop_file(folder.write("model.gguf", "GGUF and no more"));
    window.wait_for("model.gguf: the GGUF file is of version");
    assert!(window.shows("As quick reads it"));
    window.click("2 Model");
    window.fill("Hub id", "not a model");
    window.click("Use it");
    window.wait_for("There is no model `not a model`");
}
