//! Training against the clock. How near it comes to its time is a benchmark's to say; these hold at any pace.

use crate::common::{
    Folder, Outcome, SMALL, assert_contains, assert_within, cpu, options, small_model, steps, trainer_on_tales, weights,
};
use serde_json::Value;
use std::time::Duration;
use tilegrad::{Event, ResumeOptions, Trainer};

fn stored(folder: &Folder, run: &str) -> Value {
    serde_json::from_slice(&folder.read(&format!("{run}/run.json"))).unwrap()
}

/// The run in `timed` has stored its steps, and has fitted its schedule to them.
pub fn check_settled(folder: &Folder, run: &Outcome) -> f64 {
    let (last, settings) = (run.series("done", "step")[0], stored(folder, "timed"));
    assert_eq!((settings["options"]["steps"].as_f64(), &settings["options"]["minutes"]), (Some(last), &Value::Null));
    assert_eq!(run.series("step", "steps").last(), Some(&last));
    assert_eq!(run.series("eval", "step").last(), Some(&last));
    last
}

#[test]
fn the_rehearsal_changes_nothing_and_the_steps_are_stored() {
    for optimizer in ["adamw", "adamw8", "muon"] {
        let folder = Folder::new();
        let train = format!("train {SMALL} --data tales --optimizer {optimizer} --schedule constant --json");
        let timed = folder.run(&format!("{train} --minutes 0.004 --out timed")).succeeds();
        let last = check_settled(&folder, &timed);
        folder.run(&format!("{train} --steps {last} --out counted")).succeeds();
        assert!(folder.read("timed/latest.safetensors") == folder.read("counted/latest.safetensors"), "{optimizer}");
        assert_eq!(stored(&folder, "timed")["asked"]["minutes"], 0.004);
    }
}

/// The caller dawdles for most of the time, so the end must move while the rate is falling.
#[test]
fn a_run_whose_end_has_moved_still_falls_to_its_least_rate_and_resumes_exactly() {
    let (folder, device) = (Folder::new(), cpu(None, 1));
    let options = options(|o| (o.steps, o.minutes, o.warmup, o.batch_size) = (None, Some(0.05), Some(2), Some(1)));
    let mut trainer = trainer_on_tales(small_model(&device), options);
    let Some(Ok(Event::Plan(plan))) = trainer.next() else { panic!("the plan comes first") };
    assert!(plan.notes.is_empty() && plan.steps > 8, "{plan}");
    tilegrad::block_on(trainer.save(folder.path("run"))).unwrap();
    trainer.find(|event| matches!(event, Ok(Event::Step { step: 5, .. })));
    tilegrad::block_on(trainer.save(folder.path("run"))).unwrap();
    let early = folder.read("run/latest.safetensors");
    std::thread::sleep(Duration::from_millis(2800));
    let rest = steps(&mut trainer);
    assert!(trainer.plan().steps < plan.steps);
    assert!(rest.windows(2).all(|pair| pair[1][2] < pair[0][2]));
    assert_within(&[rest[rest.len() - 1][2]], &[plan.lr / 10.0], 1e-12);

    // As if it had been killed just before its last save.
    let expected = weights(&trainer.into_model());
    folder.write("run/latest.safetensors", early);
    let mut resume = ResumeOptions::default();
    resume.data = Some(tilegrad::Dataset::from_text(&tilegrad::TALES[..8000], &tilegrad::Tokenizer::bytes()).unwrap());
    let mut resumed = Trainer::resume(folder.path("run"), &device, resume).unwrap();
    assert_eq!(steps(&mut resumed), rest);
    assert!(weights(resumed.model()) == expected);
}

#[test]
fn preferences_run_against_the_clock_too() {
    let folder = crate::preferences::with_pairs(300);
    let timed = folder
        .run("train --model model --data pairs.jsonl --minutes 0.005 --sample-every 0 --out timed --device cpu --json");
    check_settled(&folder, &timed.succeeds());
}

#[test]
fn a_dry_run_guesses_and_other_ends_are_refused() {
    let (folder, train) = (Folder::new(), format!("train {SMALL} --data tales"));
    assert_contains(
        &folder.run(&format!("{train} --minutes 2 --dry-run")).succeeds().stdout,
        &["the steps are a guess"],
    );
    folder.run(&format!("{train} --minutes 1 --steps 5")).fails(2, &["--minutes", "--steps"]);
    for minutes in ["0", "nan", "inf"] {
        folder.run(&format!("{train} --minutes {minutes}")).fails(2, &["--minutes must be above 0"]);
    }
    assert_eq!(folder.run(&format!("{train} --minutes 1e-9 --json")).succeeds().series("step", "step"), [1.0]);
}
