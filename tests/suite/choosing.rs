//! What helps to choose among checkpoints: validation, samples, the summary, and stopping early.

use crate::common::{Folder, SMALL, assert_contains, assert_within, column, taught, write_examples};
use serde_json::Value;

/// It learns a short text by heart, so the loss on another falls and then rises.
pub fn overfitting(folder: &Folder) -> String {
    folder.write("short", &tilegrad::TALES[..120]);
    folder.write("other", &tilegrad::TALES[2000..2600]);
    format!("train {SMALL} --data short --val-data other --lr 1e-2 --schedule constant --eval-every 10")
}

fn lowest(losses: &[f64]) -> usize {
    (0..losses.len()).min_by(|&a, &b| losses[a].total_cmp(&losses[b])).unwrap()
}

#[test]
fn the_summary_has_the_losses_a_warning_and_commands_that_work() {
    let folder = Folder::new();
    let train = overfitting(&folder);
    folder.run(&format!("{train} --steps 100 --out run")).succeeds();
    // The part before a resume counts too.
    let text = folder.run("train --resume run --steps 200 --device cpu").succeeds().stdout;
    let events = folder.read_lines("run/metrics.jsonl");
    let losses: Vec<_> =
        events.iter().filter(|event| event["event"] == "eval").map(|event| event["loss"].as_f64().unwrap()).collect();
    let (done, best) = (events.last().unwrap(), lowest(&losses));
    assert_eq!([&done["loss_before"], &done["best_loss"], &done["last_loss"]], [losses[0], losses[best], losses[20]]);
    assert!(done["best_step"] == 10 * best && done["overfitted"] == true && best < 10, "{done}");
    assert_contains(
        &text,
        &[&format!("{:.4} before, {:.4} at best (step {})", losses[0], losses[best], 10 * best), "overfitted"],
    );

    let commands: Vec<_> =
        text.lines().filter_map(|line| line.split_once("tilegrad ")).map(|(_, command)| command).collect();
    assert_eq!(commands.len(), 3, "{text}");
    let outputs: Vec<_> = commands.iter().map(|command| folder.run(command).succeeds().stdout).collect();
    assert_contains(&outputs[0], &[&format!("loss {:.4}", losses[best])]);
    assert!(!folder.run(&format!("{train} --steps 10")).succeeds().stdout.contains("overfitted"));
}

#[test]
fn the_best_checkpoint_serves_wherever_a_run_does() {
    let folder = Folder::new();
    folder.run(&format!("{} --steps 200 --out run", overfitting(&folder))).succeeds();
    for command in [
        "eval --data other",
        "generate --max-tokens 20",
        "train --data other --steps 1 --sample-every 0 --val-fraction 0 --seq-len 8 --json",
    ] {
        let run = |model: &str| folder.run(&format!("{command} --device cpu --model {model}")).succeeds();
        let [usual, latest, best, file] =
            ["run", "run --checkpoint latest", "run --checkpoint best", "run/best.safetensors"].map(run);
        assert!(usual.stderr.contains("--checkpoint best") && !latest.stderr.contains("--checkpoint"), "{command}");
        let [usual, latest, best, file] = [usual, latest, best, file].map(|run| {
            if command.ends_with("json") { format!("{:?}", run.series("step", "loss")) } else { run.stdout }
        });
        assert!(usual == latest && best == file && best != latest, "{command}");
    }
    folder.run("export --model run --checkpoint best --format hf --out best").succeeds();
    let loss = |model: &str| folder.run(&format!("eval --data other --device cpu --model {model}")).succeeds().stdout;
    assert_eq!(loss("best"), loss("run/best.safetensors"));
    folder.run("chat --model best --checkpoint best").fails(2, &["is not a run"]);
    taught().run("chat --model taught --checkpoint best").fails(1, &["no best checkpoint"]);
}

#[test]
fn patience_stops_a_run_at_the_same_step_across_a_resume() {
    let folder = Folder::new();
    let train = format!("{} --json --patience 3", overfitting(&folder));
    let run = folder.run(&format!("{train} --steps 500 --out whole")).succeeds();
    let (losses, done) = (run.series("eval", "loss"), run.lines().pop().unwrap());
    let step = 10 * (lowest(&losses) + 3);
    assert!(done["step"] == step && done["stopped_early"] == true && done["interrupted"] == false, "{done}");

    folder.run(&format!("{train} --steps {} --out parts", step - 10)).succeeds();
    let resume = |flags: &str| {
        folder.run(&format!("train --resume parts --device cpu --json {flags}")).succeeds().series("done", "step")
    };
    assert_eq!([resume("--steps 500"), resume("")], [[step as f64]; 2]);
    assert_eq!(folder.read("parts/latest.safetensors"), folder.read("whole/latest.safetensors"));
    assert_eq!(resume(&format!("--patience 0 --steps {}", step + 15)), [step as f64 + 15.0]);
    // Left to itself, it validates after every epoch of so short a text.
    folder.write("short", &tilegrad::TALES[..340]);
    let run =
        folder.run(&format!("train {SMALL} --data short --val-data other --steps 20 --patience 9 --json")).succeeds();
    assert_eq!(run.series("eval", "step"), [0.0, 10.0, 20.0]);
    folder.run(&format!("train {SMALL} --data tales --val-fraction 0 --patience 2")).fails(2, &["--patience"]);
}

#[test]
fn validation_takes_the_same_examples_at_any_batch_size() {
    let folder = taught();
    let numbers: Vec<_> = (0..600).map(|number| (number * number).to_string()).collect();
    write_examples(&folder, "many.jsonl", &numbers.iter().map(|number| ("square", &**number)).collect::<Vec<_>>());
    for data in ["many.jsonl", "tales --seq-len 32"] {
        let train = format!(
            "train --model taught --data {data} --val-fraction 0.5 --steps 1 --sample-every 0 --device cpu --json"
        );
        let [one, other] = ["--batch-size 1", "--batch-size 7 --grad-accum 2"]
            .map(|size| folder.run(&format!("{train} {size}")).succeeds());
        assert_eq!(one.series("eval", "tokens"), other.series("eval", "tokens"));
        assert_within(&one.series("eval", "loss")[..1], &other.series("eval", "loss")[..1], 1e-5);

        let first = folder.run(&format!("{train} --batch-size 4 --eval-batches 2 --out run --overwrite")).succeeds();
        let resumed =
            folder.run("train --resume run --steps 2 --batch-size 1 --grad-accum 4 --device cpu --json").succeeds();
        assert_eq!(first.series("eval", "tokens")[0], resumed.series("eval", "tokens")[0]);
    }
}

#[test]
fn samples_answer_held_out_prompts_in_turn() {
    let folder = taught();
    write_examples(&folder, "held.jsonl", &[("dog", "bark"), ("two\nlines", "yes")]);
    let train = "train --model taught --data lessons.jsonl --val-data held.jsonl --lr 0 --steps 3 --sample-every 1 --device cpu";
    let mut samples = folder.run(&format!("{train} --json")).succeeds().lines();
    samples.retain(|event: &Value| event["event"] == "sample");
    assert_eq!(column(&samples, "prompt"), ["dog", "two\nlines", "dog"]);
    assert_eq!(column(&samples, "text"), [" woof woof", " seen", " woof woof"]);
    assert_eq!(column(&samples, "reference"), [" bark", " yes", " bark"]);
    assert_contains(&folder.run(train).succeeds().stdout, &["\n  > two\n  > lines\n  | seen\n  = yes\n"]);
}
