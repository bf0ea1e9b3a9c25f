//! A project whose folder has been moved or copied, and a base that has gone elsewhere.

use crate::common::{Folder, SMALL, assert_contains, assert_within};

const TUNE: &str = "--lora-rank 2 --seq-len 8 --lr 1e-2 --sample-every 0 --device cpu --json";

/// `project` has a base, data, a LoRA run on both, and its adapters. Returns the losses that steps 3 and 4 would have.
fn project() -> (Folder, Vec<f64>) {
    let folder = Folder::new();
    folder.write("project/data/a.txt", &tilegrad::TALES[..900]);
    folder.write("project/check.txt", &tilegrad::TALES[900..1200]);
    folder.run(&format!("train {SMALL} --data tales --steps 2 --out project/models/base")).succeeds();
    let train = format!("train --model project/models/base --data project/data --val-data project/check.txt {TUNE}");
    folder.run(&format!("{train} --steps 2 --out project/runs/lora")).succeeds();
    folder.run("export --model project/runs/lora --format peft --out project/adapters").succeeds();
    let losses = folder.run(&format!("{train} --steps 4")).succeeds().series("step", "loss");
    (folder, losses[2..].to_vec())
}

fn text_of(folder: &Folder, model: &str) -> String {
    folder.run(&format!("generate --max-tokens 9 --device cpu --model {model}")).succeeds().stdout
}

fn resume(folder: &Folder, run: &str) -> Vec<f64> {
    folder.run(&format!("train --steps 4 --device cpu --json --resume {run}")).succeeds().series("step", "loss")
}

#[test]
fn a_moved_or_copied_project_goes_on() {
    for is_copied in [false, true] {
        let (folder, losses) = project();
        let text = text_of(&folder, "project/runs/lora");
        folder.rename("project", "elsewhere/renamed");
        if is_copied {
            // The original stays, and goes its own way.
            folder.copy_in(&folder.path("elsewhere/renamed"), "project");
            folder.run("train --resume project/models/base --steps 3 --device cpu").succeeds();
            folder.write("project/data/a.txt", &tilegrad::TALES[..999]);
        }
        let run = "elsewhere/renamed/runs/lora";
        assert_eq!([text_of(&folder, run), text_of(&folder, "elsewhere/renamed/adapters")], [&*text; 2]);
        folder.run(&format!("export --model {run} --format hf --out merged")).succeeds();
        folder.run(&format!("eval --model {run} --against base --device cpu")).succeeds();
        let again = folder.run(&format!("train --config {run} --dry-run --device cpu")).succeeds();
        assert_eq!(again.stderr.contains("a flag can name that instead"), is_copied);
        assert_eq!(resume(&folder, run), losses);
        // It has noted the new places.
        folder.rename(run, "alone");
        assert_eq!(folder.run("eval --model alone --checkpoint latest --device cpu").succeeds().stderr, "Evaluating\n");
    }
}

#[test]
fn a_base_that_has_gone_elsewhere_is_named_and_a_different_one_refused() {
    let (folder, losses) = project();
    let text = text_of(&folder, "project/runs/lora");
    folder.rename("project/models/base", "far/away");
    // This one has the old name, and lies where the base is looked for.
    folder.run(&format!("train {SMALL} --data tales --steps 3 --out project/base")).succeeds();
    for model in ["project/runs/lora", "project/adapters"] {
        folder.run(&format!("generate --model {model} --device cpu")).fails(1, &["--base"]);
        folder
            .run(&format!("generate --model {model} --device cpu --base project/base"))
            .fails(1, &["a different model"]);
        assert_eq!(text_of(&folder, &format!("{model} --base far/away")), text);
    }
    folder.run("export --model project/runs/lora --base far/away --format peft --out again").succeeds();
    assert_contains(&folder.read_text("again/adapter_config.json"), &["away"]);
    folder.run("generate --model far/away --base far/away --device cpu").fails(2, &["has none"]);
    folder.run("train --resume project/runs/lora --base project/base --device cpu").fails(1, &["a different model"]);
    assert_eq!(resume(&folder, "project/runs/lora --base far/away"), losses);
    text_of(&folder, "project/runs/lora");
}

#[test]
fn a_run_of_version_1_from_another_system_finds_its_files() {
    let folder = Folder::new();
    folder.copy_fixture("version-1", "here");
    folder.edit_json("here/lora-run/run.json", |run| run["data"][0] = r"C:\Users\me\project\text.txt".into());
    folder.edit_json("here/lora-run/adapter_config.json", |lora| {
        lora["base_model_name_or_path"] = r"C:\Users\me\project\run".into()
    });
    let resumed = folder.run("train --resume here/lora-run --steps 7 --device cpu --json").succeeds();
    assert_within(&resumed.series("step", "loss"), &[3.075198, 3.027772, 3.065489], 1e-5);
}
