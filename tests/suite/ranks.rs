//! Training on several ranks. Only a build with the `mpi` feature has the tests that start them.

use crate::common::{Folder, Outcome, SMALL};

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_refuses_to_be_one_of_several_ranks() {
    let folder = Folder::new();
    let mut command = folder.command(&format!("train {SMALL} --data tales"));
    Outcome::of(command.env("OMPI_COMM_WORLD_SIZE", "4")).fails(2, &["one of 4 ranks", "--features mpi"]);
}

#[cfg(feature = "mpi")]
mod with_mpi {
    use super::*;
    use crate::common::assert_within;
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    /// One rank for each set of arguments, all on this machine. It is killed if it hangs.
    fn mpirun(folder: &Folder, ranks: &[&str]) -> Command {
        let mut command = Command::new("mpirun");
        command
            .args("--allow-run-as-root --oversubscribe --bind-to none --timeout 120 --mca btl self,vader".split(' '));
        for (rank, arguments) in ranks.iter().enumerate() {
            command
                .args((rank > 0).then_some(":"))
                .args(["-n", "1", env!("CARGO_BIN_EXE_tilegrad")])
                .args(arguments.split_whitespace());
        }
        command.current_dir(folder.path("")).env("XDG_CACHE_HOME", folder.path(".cache"));
        command
    }

    fn run(folder: &Folder, ranks: usize, arguments: &str) -> Outcome {
        Outcome::of(&mut mpirun(folder, &vec![arguments; ranks]))
    }

    fn train(batch_size: usize, rest: &str) -> String {
        format!(
            "train {} --data tales --schedule constant --lr 1e-2 --grad-accum 2 --json {rest}",
            SMALL.replace("--batch-size 2", &format!("--batch-size {batch_size}"))
        )
    }

    #[test]
    fn ranks_give_the_losses_of_one_process_and_resume_on_any_number() {
        let folder = Folder::new();
        let alone = folder.run(&train(6, "--steps 9")).succeeds().series("step", "loss");
        let first = run(&folder, 2, &train(3, "--steps 3 --out run")).succeeds();
        assert_eq!(first.series("plan", "ranks"), [2.0], "one rank reports");
        let second = run(&folder, 3, "train --resume run --steps 6 --json --device cpu").succeeds();
        let third = folder.run("train --resume run --steps 9 --json --device cpu").succeeds();
        assert_within(&[first, second, third].map(|part| part.series("step", "loss")).concat(), &alone, 1e-4);
        assert_contains(run(&folder, 4, "train --resume run --steps 12 --device cpu"), "must stay 12");
    }

    #[test]
    fn every_optimiser_gives_the_losses_of_one_process_and_resumes_exactly() {
        for optimizer in ["muon", "adamw8"] {
            let (folder, train) = (Folder::new(), |size, rest| train(size, &format!("--optimizer {optimizer} {rest}")));
            let losses = |run: Outcome| run.succeeds().series("step", "loss");
            let whole = losses(run(&folder, 2, &train(2, "--steps 5")));
            assert_within(&whole, &losses(folder.run(&train(4, "--steps 5"))), 1e-3);
            run(&folder, 2, &train(2, "--steps 2 --out run")).succeeds();
            assert_eq!(losses(run(&folder, 2, "train --resume run --steps 5 --json --device cpu")), whole[2..]);
        }
    }

    #[test]
    fn ranks_share_pairs_and_their_reference() {
        let folder = crate::preferences::with_pairs(60);
        let train = "train --model model --data pairs.jsonl --lr 1e-3 --sample-every 0 --device cpu --json";
        let alone = folder.run(&format!("{train} --batch-size 6 --steps 12")).succeeds();
        let first = run(&folder, 3, &format!("{train} --batch-size 2 --steps 2 --out run")).succeeds();
        let second = run(&folder, 2, "train --resume run --steps 12 --device cpu --json").succeeds();
        for field in ["loss", "margin", "accuracy"] {
            assert_within(
                &[&first, &second].map(|part| part.series("step", field)).concat(),
                &alone.series("step", field),
                1e-4,
            );
        }
    }

    #[test]
    fn ranks_agree_on_the_steps_that_fit_the_time() {
        let folder = Folder::new();
        crate::minutes::check_settled(&folder, &run(&folder, 2, &train(1, "--minutes 0.01 --out timed")).succeeds());
    }

    #[test]
    fn all_ranks_end_well_when_patience_runs_out() {
        let folder = Folder::new();
        let train = format!("{} --steps 500 --patience 2 --json", crate::choosing::overfitting(&folder));
        let done = run(&folder, 2, &train).succeeds().lines().pop().unwrap();
        assert_eq!((&done["stopped_early"], done["step"].as_u64().unwrap() % 10), (&true.into(), 1));
    }

    #[test]
    fn gradients_of_several_buckets_are_summed() {
        let (folder, wide) = (Folder::new(), |size| {
            train(size, "--steps 3 --val-fraction 0")
                .replace("--width 16", "--width 600")
                .replace("--layers 1", "--layers 3")
                .replace("1e-2", "1e-4")
        });
        let norms = |run: Outcome| run.succeeds().series("step", "grad_norm");
        assert_within(&norms(run(&folder, 2, &wide(1))), &norms(folder.run(&wide(2))), 1e-3);
    }

    #[test]
    #[ignore = "needs a GPU; a software one will do"]
    fn ranks_train_on_a_gpu() {
        let folder = Folder::new();
        let on_gpu =
            run(&folder, 2, &train(1, "--steps 3").replace("--device cpu", "--device gpu --gpu-limits default"))
                .succeeds();
        assert_within(
            &on_gpu.series("step", "loss"),
            &folder.run(&train(2, "--steps 3")).succeeds().series("step", "loss"),
            1e-4,
        );
    }

    #[track_caller]
    fn assert_contains(failed: Outcome, reason: &str) {
        assert!(failed.code != Some(0) && failed.stderr.contains(reason), "{}", failed.stderr);
    }

    #[test]
    #[ignore = "needs a GPU; a software one will do"]
    fn one_ranks_overflow_lowers_the_scale_of_all() {
        use crate::half_precision::{ON_GPU, assert_steps_agree, unbalanced};
        let folder = Folder::new();
        let train = format!("{} --steps 3 --precision f16", unbalanced(&folder, 1.0 / 1024.0));
        let alone = folder.run(&format!("{train} --batch-size 2 --device cpu")).succeeds();
        // The CPU cannot overflow, and would sum gradients of another scale unless it was told.
        let ranks = [ON_GPU, "--device cpu"].map(|device| format!("{train} --batch-size 1 {device}"));
        let both = Outcome::of(&mut mpirun(&folder, &[&ranks[0], &ranks[1]])).succeeds();
        assert!(both.series("step", "loss_scale")[2] < 256.0 * 32.0);
        assert_steps_agree(&both, &alone);
    }

    #[test]
    fn ranks_that_disagree_stop_with_the_reason() {
        let (folder, usual) = (Folder::new(), train(1, "--steps 3"));
        folder.write("other", &tilegrad::TALES[1..]);
        for (other, field) in [
            (usual.replace("1e-2", "2e-2").replace("--json", "--min-lr 1e-3"), "lr"),
            (usual.replace("tales", "other"), "data"),
            (usual.replace("--width 16", "--width 8"), "model"),
        ] {
            assert_contains(
                Outcome::of(&mut mpirun(&folder, &[&usual, &other])),
                &format!("ranks 0 and 1 disagree on `{field}`"),
            );
        }
        assert_contains(Outcome::of(&mut mpirun(&folder, &[&usual, &usual.replace("tales", "missing")])), "missing");
    }

    #[test]
    fn when_a_rank_dies_the_job_ends_and_resumes() {
        let folder = Folder::new();
        let arguments = train(1, "--steps 1000000 --save-every 5 --out run");
        let mut job =
            mpirun(&folder, &[&arguments, &arguments]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        assert!(BufReader::new(job.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap().contains("checkpoint")));
        assert!(Command::new("pkill").args(["-KILL", "-n", "-P", &job.id().to_string()]).status().unwrap().success());
        let ended = Outcome::from(job.wait_with_output().unwrap());
        assert!(ended.stderr.contains("signal 9") && !ended.stderr.contains("time limit"), "{}", ended.stderr);

        let saved =
            std::fs::read_to_string(folder.path("run/metrics.jsonl")).unwrap().matches("\"event\":\"step\"").count();
        let resumed =
            run(&folder, 2, &format!("train --resume run --steps {} --json --device cpu", saved + 3)).succeeds();
        assert!(resumed.series("step", "step")[0] > 5.0);
    }
}
