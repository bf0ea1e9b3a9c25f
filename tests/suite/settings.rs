//! A run's settings: taken from a file or an earlier run, and compared among runs.

use crate::common::{Folder, SMALL, assert_contains, column};
use serde_json::{Value, json};

fn plan(folder: &Folder, flags: &str) -> Value {
    let mut plan = folder.run(&format!("train --dry-run --device cpu --json {flags}")).json();
    plan.as_object_mut().unwrap().remove("memory_bytes");
    plan
}

#[test]
fn a_toml_file_means_what_the_flags_do_and_flags_override_it() {
    let folder = Folder::new();
    folder.write("project/text", tilegrad::TALES);
    let toml = "\u{feff}data = ['text', 'tales']\r\nlayers = 1\r\nout = 'run'\r\n[training]\r\nBatch_Size = 3\r\nsteps = 2\r\nlr = 2e-3\r\nrecompute = true\r\nval-fraction = 0.3";
    folder.write("project/run.toml", toml);
    let same = "--layers 1 --recompute --data project/text tales";
    for (overrides, flags) in [
        ("", "--batch-size 3 --steps 2 --lr 2e-3 --val-fraction 0.3"),
        ("--lr 1e-4 --epochs 2 --val-data tales", "--batch-size 3 --epochs 2 --lr 1e-4 --val-data tales"),
    ] {
        assert_eq!(
            plan(&folder, &format!("--config project/run.toml {overrides}")),
            plan(&folder, &format!("{same} {flags}"))
        );
    }
    folder.run("train --overwrite --config project/run.toml --sample-every 0 --device cpu").succeeds();
    assert!(folder.path("project/run/latest.safetensors").is_file());

    for (toml, code, reason) in [
        ("learning_rate = 1", 2, "`learning-rate` is not a setting"),
        ("resume = 'run'", 2, "`resume` is not a setting"),
        ("steps = 'many'", 2, "invalid value 'many'"),
        ("steps = [1, 2]", 2, "one value"),
        ("lr = nan", 2, "finite number"),
        ("recompute = 1", 2, "true or false"),
        ("seq_len = 1\nseq-len = 2", 1, "twice"),
        ("steps: 2", 1, "is not TOML"),
        (&format!("steps = {}", "[".repeat(99_999)), 1, "is not TOML"),
    ] {
        folder.write("bad.toml", toml);
        folder.run("train --model tiny --data tales --config bad.toml").fails(code, &["bad.toml", reason]);
    }
    folder.run("train --config missing.toml").fails(1, &["missing.toml"]);
    folder.run("train --config project").fails(2, &["is not a run"]);
    folder.run("train --resume project/run --config project/run.toml").fails(2, &["--config"]);
}

#[test]
fn an_earlier_run_gives_what_was_asked_of_it() {
    let folder = Folder::new();
    folder.write("table.csv", format!("ask,say\n{}", "a,b\nc,d\n".repeat(10)));
    let asked =
        "--layers 1 --width 16 --data table.csv --prompt-field ask --reply-field say --system=-x --epochs 2 --seed 5";
    let losses =
        |flags: &str| folder.run(&format!("train --device cpu --json {flags}")).succeeds().series("step", "loss");
    let first = losses(&format!("{asked} --out run"));
    assert_eq!([losses("--config run"), losses("--config run/run.json")], [first.clone(), first]);
    // The steps and the least rate follow the new settings.
    let changes = "--batch-size 2 --lr 1e-6";
    assert_eq!(plan(&folder, &format!("--config run {changes}")), plan(&folder, &format!("{asked} {changes}")));

    folder.copy_fixture("version-1", ".");
    assert_eq!(losses("--config lora-run").len(), 4);
    assert_eq!(plan(&folder, "--config run --lr 1e-9")["lr"], 1e-9);
}

#[test]
fn a_resumed_run_counts_epochs_from_its_start() {
    let folder = Folder::new();
    folder.write("text", &tilegrad::TALES[..1000]);
    let train = format!("train {SMALL} --data text --schedule constant --json");
    let whole = folder.run(&format!("{train} --epochs 2.5")).succeeds().series("step", "loss");
    let first = folder.run(&format!("{train} --epochs 1 --out run")).succeeds().series("step", "loss");
    let rest = folder.run("train --resume run --epochs 2.5 --device cpu --json").succeeds().series("step", "loss");
    assert_eq!([first, rest].concat(), whole);
    folder.run("train --resume run --epochs 2 --device cpu").fails(2, &["--epochs 2", "below the"]);
}

#[test]
fn runs_are_tabulated_with_the_settings_that_differ() {
    let folder = Folder::new();
    assert_contains(&folder.run("runs").succeeds().stderr, &["no runs"]);
    let train = |flags: &str| folder.run(&format!("train {SMALL} --data tales --steps 3 --json {flags}")).succeeds();
    let runs = [train("--lr 1e-2 --out a"), train("--lr 1e-3 --dropout 0.1 --out more/b")];
    folder.write("broken/.tilegrad-run", "");
    folder.write("foreign/run.json", "{}");

    let listed = folder.run("runs --json").succeeds();
    assert_contains(&listed.stderr, &["Skipping", "broken"]);
    let rows = listed.lines();
    assert_eq!(column(&rows, "run"), ["a".to_owned(), format!("more{}b", std::path::MAIN_SEPARATOR)]);
    assert_eq!(
        column(&rows, "differing"),
        [json!({ "lr": 0.01, "dropout": 0.0 }), json!({ "lr": 0.001, "dropout": 0.1 })]
    );
    for (row, run) in rows.iter().zip(&runs) {
        assert_eq!(json!([row["loss_before"], row["last_loss"]]), json!(run.series("eval", "loss")));
        assert!(row["step"] == 3 && row["state"] == "finished" && row["settings"]["layers"] == 1, "{row}");
    }
    let table = folder.run("runs .").succeeds().stdout;
    assert_eq!(
        table.lines().next().unwrap().split_whitespace().take(4).collect::<Vec<_>>(),
        ["run", "dropout", "lr", "step"]
    );
    assert_contains(&table, &[&format!("{:.4}", runs[1].series("eval", "loss")[1])]);

    folder.copy_fixture("version-1", "old");
    assert_eq!(folder.run("runs old --json").succeeds().lines().len(), 6);
    folder.run("runs missing").fails(1, &["missing"]);
}
