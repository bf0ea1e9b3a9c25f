//! New models: their blocks, and the preset `quick`.

use crate::common::{Folder, SMALL, assert_within, cpu, options, trainer_on_tales};
use serde_json::Value;
use tilegrad::{Model, OptimizerKind};

#[test]
fn each_block_exports_as_its_standard_model() {
    let blocks = [("gpt2", "GPT2LMHeadModel"), ("llama", "LlamaForCausalLM"), ("qwen3", "Qwen3ForCausalLM")];
    for (block, class) in blocks {
        let folder = Folder::new();
        folder.write("text", &tilegrad::TALES[..900]);
        folder.run(&format!("train {SMALL} --block {block} --data tales --steps 3 --out run")).succeeds();
        folder.run("export --model run --format hf --out exported").succeeds();
        let config: Value = serde_json::from_slice(&folder.read("exported/config.json")).unwrap();
        assert_eq!((&config["model_type"], &config["architectures"][0]), (&block.into(), &class.into()));
        let loss =
            |model| folder.run(&format!("eval --model {model} --data text --device cpu --json")).json()["loss"].take();
        assert_eq!(loss("exported"), loss("run"));
        // A run's settings start another.
        let again = folder.run("train --config run --device cpu --json").succeeds().series("step", "loss");
        assert_eq!(
            again[2],
            folder.read_lines("run/metrics.jsonl").iter().rfind(|line| line["event"] == "step").unwrap()["loss"]
        );
    }
}

#[test]
fn a_block_is_refused_where_it_cannot_be() {
    let folder = Folder::new();
    folder.copy_fixture("answers", "model");
    folder.run("train --model model --block llama --data tales --device cpu").fails(2, &["its own block"]);
    folder
        .run("train --block llama --width 12 --heads 4 --data tales --device cpu")
        .fails(2, &["turn pairs", "--heads"]);
}

#[test]
fn quick_brings_its_recipe_and_flags_override_it() {
    let folder = Folder::new();
    let plan = |flags: &str| folder.run(&format!("train --data tales --dry-run --device cpu --json {flags}")).json();
    let (quick, tiny) = (plan("--model quick"), plan("--model tiny"));
    assert_eq!((&quick["optimizer"], &tiny["optimizer"]), (&"muon".into(), &"adamw".into()));
    assert_within(&[quick["parameters"].as_f64().unwrap()], &[1e6], 2e5);
    let changed = plan("--model quick --optimizer adamw --lr 1e-3 --batch-size 3 --block gpt2");
    assert_eq!(
        [&changed["optimizer"], &changed["lr"], &changed["batch_size"]],
        [&Value::from("adamw"), &1e-3.into(), &3.into()]
    );

    let trainer = trainer_on_tales(Model::load("quick", &cpu(None, 1)).unwrap(), options(|_| {}));
    assert_eq!(trainer.plan().optimizer, OptimizerKind::Muon);
}

#[test]
fn quick_learns_more_than_tiny_from_half_the_tokens() {
    let folder = Folder::new();
    let [quick, tiny] = ["quick --steps 40", "tiny --steps 80"].map(|model| {
        let flags = "--layers 2 --width 64 --batch-size 8 --eval-examples 32 --sample-every 0 --device cpu --json";
        folder.run(&format!("train --model {model} --data tales {flags}")).succeeds().series("done", "last_loss")[0]
    });
    assert!(quick < tiny - 0.2, "{quick} against {tiny}");
}
