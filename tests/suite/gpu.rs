//! The GPU back end, on whatever GPU there is. Mesa's software one will do.

use crate::common::{Folder, SMALL, assert_within};
use crate::pretrained::{LLMC_CPU_LOSSES, overfit_gpt2};
use tilegrad::{Device, DeviceKind, DeviceOptions, block_on};

/// With `default` or `tiny` limits, and untuned.
pub fn gpu(limits: &str) -> Device {
    let mut options = DeviceOptions::default();
    (options.kind, options.gpu_limits) = (DeviceKind::Gpu, Some(limits.to_owned()));
    block_on(Device::open(&options)).unwrap()
}

fn small_on_gpu() -> String {
    SMALL.replace("--device cpu", "--device gpu --gpu-limits default")
}

/// `TILEGRAD_TEST_GPU_KERNEL` names a kernel that the GPU must have.
#[test]
#[ignore = "needs a GPU; a software one will do"]
fn every_kernel_variant_conforms() {
    let folder = Folder::new();
    let lines = folder.run("doctor --device gpu --no-timing --json").succeeds().lines();
    let passed: Vec<_> =
        lines.iter().filter(|line| line["passed"] == true).map(|line| line["kernel"].as_str().unwrap()).collect();
    let required = std::env::var("TILEGRAD_TEST_GPU_KERNEL").unwrap_or("naive".to_owned());
    assert!(passed.len() >= 8 && passed.contains(&required.as_str()), "{passed:?}");
    for limits in ["default", "tiny"] {
        folder.run(&format!("doctor --device gpu --kernel tiled --no-timing --gpu-limits {limits}")).succeeds();
    }
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn matches_pytorch_whole_and_in_shards() {
    ["default", "tiny"].into_iter().for_each(|limits| crate::pytorch::check_all(&gpu(limits)));
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn the_optimisers_and_dpo_match_pytorch_and_resume() {
    let device = gpu("default");
    crate::optimizers::check_muon_against_pytorch(&device);
    crate::preferences::check_against_pytorch(&device);
    crate::optimizers::check_exact_resumes("--device gpu --gpu-limits default");
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn the_backward_pass_may_stop_at_any_layer() {
    crate::pytorch::check_each_lowest_layer(&gpu("default"));
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn a_chat_run_of_version_1_resumes_with_its_dropout() {
    crate::released::resume_the_chat_run("--device gpu --gpu-limits default --pass-tokens 150");
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn llama_decodes_what_a_whole_pass_computes() {
    crate::decoding::check(&gpu("default"));
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn many_sequences_turns_of_a_chat_and_choices_are_as_on_the_cpu() {
    let device = "--device gpu --gpu-limits default";
    crate::prompts::check_many_are_as_alone(&["lora --weights q8"], device);
    crate::dialogue::check_turns_keep_their_cache(device);
    crate::multiple_choice::check_against_the_harness(device);
}

#[test]
#[ignore = "needs a GPU, GPT-2 and TILEGRAD_TEST_DATA"]
fn gpt2_gives_llmcs_first_losses_within_webgpus_default_limits() {
    let run =
        overfit_gpt2("--device gpu --gpu-limits default --steps 2 --beta2 0.999 --weight-decay 0.01 --grad-clip 0");
    assert_within(&run.series("step", "loss"), &LLMC_CPU_LOSSES[..2], 0.002);
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn a_run_moves_between_the_cpu_and_the_gpu() {
    let folder = Folder::new();
    let settings = "--data tales --schedule constant --dropout 0.1 --grad-accum 2 --lr 1e-2 --json";
    let expected = folder.run(&format!("train {SMALL} {settings} --steps 9 --out whole")).succeeds();
    let parts = [
        format!("{SMALL} {settings} --steps 3 --out run"),
        "--resume run --steps 6 --device gpu --gpu-limits default".into(),
        "--resume run --steps 9 --device cpu".into(),
    ];
    let losses = parts.map(|part| {
        folder.run(&format!("--json train {}", part.replace("--json", ""))).succeeds().series("step", "loss")
    });
    assert_within(&losses.concat(), &expected.series("step", "loss"), 1e-4);

    let on_both = |command: &str| {
        ["--device cpu", "--device gpu --gpu-limits tiny"]
            .map(|device| folder.run(&format!("{command} --model run --json {device}")).json())
    };
    let [on_cpu, on_gpu] = on_both("generate --prompt Once --max-tokens 30 --top-k 5");
    assert_eq!(on_cpu["text"], on_gpu["text"]);
    folder.write("text", &tilegrad::TALES[..300]);
    let [on_cpu, on_gpu] = on_both("eval --data text").map(|result| [result["loss"].as_f64().unwrap()]);
    assert_within(&on_gpu, &on_cpu, 1e-5);
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn a_steady_step_creates_nothing_and_reads_back_two_numbers() {
    let report = Folder::new()
        .run("bench train --model tiny --batch-size 1 --steps 1 --device gpu --gpu-limits default --json")
        .json();
    assert_eq!([&report["objects_created"], &report["bytes_read"]], [0, 8]);
    assert!(report["dispatches"].as_u64().unwrap() > 20 * report["submissions"].as_u64().unwrap(), "{report}");
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn the_loss_takes_large_chunks_only_where_they_fit() {
    let (folder, mib) = (Folder::new(), (1 << 20) as f64);
    folder.write("text", tilegrad::TALES.repeat(2));
    let plan = |limit: &str| {
        let train = "train --layers 1 --heads 1 --width 8 --batch-size 6000 --seq-len 16 --data text --tokenizer byte";
        let run = folder.run(&format!("{train} --dry-run --json --device gpu --gpu-limits default {limit}"));
        run.succeeds().series("plan", "memory_bytes")[0] / mib
    };
    // The logits are 96,000 × 320 values: one chunk, or two.
    let roomy = plan("");
    assert_within(&[roomy - plan(&format!("--max-memory {}", roomy as u64 - 1))], &[48_000.0 * 320.0 * 4.0 / mib], 0.1);
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn tuning_is_cached_and_survives_a_damaged_cache() {
    let folder = Folder::new();
    let tunes = || folder.run("bench matmul 8x8x8 --millis 1 --device gpu").succeeds().stderr.contains("Tuning");
    assert_eq!([tunes(), tunes()], [true, false]);
    let cache = std::fs::read_dir(folder.path(".cache/tilegrad")).unwrap().next().unwrap().unwrap().path();
    std::fs::write(&cache, std::fs::read_to_string(&cache).unwrap().replace("tiled", "tilted")).unwrap();
    assert_eq!([tunes(), tunes()], [true, false]);
    let in_f16 = || folder.run("bench matmul 8x8x8 --millis 1 --device gpu --precision f16").succeeds().stderr;
    assert_eq!([in_f16(), in_f16()].map(|said| said.contains("Tuning f16")), [true, false]);
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn what_the_gpu_cannot_do_is_refused_with_a_remedy() {
    let folder = Folder::new();
    let train = format!("train {} --data tales --steps 1", small_on_gpu());
    folder.run(&format!("{train} --adapter abacus")).fails(2, &["--adapter abacus", "0: "]);
    folder.run(&format!("{train} --adapter 0 --kernel tiled-huge")).fails(2, &["tiled-huge", "naive"]);
    folder.run(&format!("{train} --max-memory 0")).fails(1, &["this run needs"]);
    let wide = "train --model tiny --width 4096 --layers 1 --heads 64 --batch-size 64 --data tales --dry-run --device gpu --gpu-limits default";
    folder.run(wide).fails(1, &["binds at most 128.00 MiB", "it would fit with --batch-size 32 --grad-accum 2"]);
}

#[cfg(target_os = "linux")]
#[test]
fn without_a_gpu_auto_says_why_and_gpu_fails() {
    let folder = Folder::new();
    let run = |device| {
        let mut command = folder.command(&format!("generate --model tiny --max-tokens 1 --device {device}"));
        crate::common::Outcome::of(command.env("VK_DRIVER_FILES", folder.path("none.json")))
    };
    crate::common::assert_contains(&run("auto").succeeds().stderr, &["Using the CPU: no GPU was found"]);
    run("gpu").fails(1, &["no GPU was found", "--device cpu"]);
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn gguf_files_stay_in_their_blocks_whole_and_in_shards() {
    ["default", "tiny"].into_iter().for_each(|limits| crate::gguf_input::check_all(&gpu(limits)));
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn a_window_has_a_ring_for_its_cache() {
    crate::families::check_decoding(&gpu("default"));
    crate::families::check_prompts_together("--device gpu --gpu-limits default");
}
