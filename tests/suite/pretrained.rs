//! Real weights and real text, against published numbers.

use crate::common::{Folder, Outcome, assert_within, test_data};

/// llm.c's test_gpt2.c: beta2 0.999, decay 0.01, no clipping.
pub const LLMC_CPU_LOSSES: [f64; 10] =
    [5.270007, 4.059707, 3.375123, 2.800783, 2.315382, 1.849029, 1.394656, 0.999147, 0.624080, 0.376511];
/// llm.c's test_gpt2.cu: beta2 0.95, no decay, clipped to 1.
const LLMC_CUDA_LOSSES: [f64; 10] =
    [5.270009, 4.060681, 3.320085, 2.717550, 2.181066, 1.653923, 1.168050, 0.736873, 0.401021, 0.187493];

pub fn overfit_gpt2(flags: &str) -> Outcome {
    let command = format!("train --model gpt2 --overfit-batch --batch-size 4 --seq-len 64 --lr 1e-4 --json {flags}");
    Outcome::of(Folder::new().online(&command).args(["--data", &test_data("tokens/tiny_shakespeare_val.bin")]))
        .succeeds()
}

#[test]
#[ignore = "downloads GPT-2, and needs TILEGRAD_TEST_DATA"]
fn gpt2_gives_both_of_llmcs_loss_series() {
    let run = overfit_gpt2("--device cpu --steps 10 --beta2 0.999 --weight-decay 0.01 --grad-clip 0");
    assert_within(&run.series("step", "loss"), &LLMC_CPU_LOSSES, 0.002);
    assert_within(&run.series("step", "grad_norm")[..1], &[30.50], 0.005);
    assert_within(&overfit_gpt2("--device cpu --steps 10").series("step", "loss"), &LLMC_CUDA_LOSSES, 0.002);
}

#[test]
#[ignore = "downloads GPT-2"]
fn gpt2_continues_the_turing_prompt() {
    let folder = Folder::new();
    let mut command = folder.online("generate --model gpt2 --temperature 0 --max-tokens 8 --json");
    let result =
        Outcome::of(command.args(["--prompt", "Alan Turing theorized that computers would one day become"])).json();
    assert_eq!(result["text"], " the most powerful machines on the planet.");
}

#[test]
#[ignore = "downloads GPT-2's tokenizer, and needs TILEGRAD_TEST_DATA"]
fn tiny_shakespeare_gives_nanogpts_token_counts() {
    let (folder, text) = (Folder::new(), std::fs::read(test_data("text/tinyshakespeare.txt")).unwrap());
    for (part, tokens) in [(&text[..1_003_854], 301_966), (&text[1_003_854..], 36_059)] {
        folder.write("part.txt", part);
        assert_eq!(
            Outcome::of(&mut folder.online("tokenize --model gpt2 --data part.txt --out part.bin --json")).json()["tokens"],
            tokens
        );
    }
}

#[test]
#[ignore = "downloads SmolLM2-135M, and needs TILEGRAD_TEST_DATA"]
fn smollm2_gives_the_losses_of_transformers() {
    // From `tests/peers/models.py losses`.
    let expected = [3.806852, 2.946023, 2.325399, 1.816818, 1.39348, 1.019263, 0.717403, 0.465579, 0.273645, 0.138961];
    let command = "train --model HuggingFaceTB/SmolLM2-135M --overfit-batch --steps 10 --device cpu --json";
    let run =
        Outcome::of(Folder::new().online(command).args(["--data", &test_data("text/tinyshakespeare.txt")])).succeeds();
    assert_within(&run.series("step", "loss"), &expected, 0.002);
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "downloads distilgpt2 and SmolLM2-135M, and needs TILEGRAD_TEST_DATA"]
fn real_models_stay_within_their_planned_memory() {
    let chat = format!(
        "HuggingFaceTB/SmolLM2-135M --lora-rank 8 --weights q4 --steps 4 --data {}",
        test_data("chat/wikisql-24.jsonl")
    );
    for model in ["distilgpt2 --data tales --sample-every 0 --steps 2", &chat] {
        let (folder, train) = (Folder::new(), format!("train --model {model} --eval-batches 1 --device cpu --out run"));
        crate::slips::assert_memory_is_bounded(folder.online(&train));
    }
}

#[test]
#[ignore = "takes about a minute, and needs TILEGRAD_TEST_DATA"]
fn nanogpts_cpu_recipe_reaches_its_validation_loss() {
    let recipe = "train --model tiny --tokenizer char --steps 2000 --batch-size 12 --seq-len 64 --lr 1e-3 --min-lr 1e-4 --warmup 100 \
        --beta2 0.99 --weight-decay 0.1 --eval-every 0 --eval-batches 200 --device cpu --json";
    let run =
        Outcome::of(Folder::new().command(recipe).args(["--data", &test_data("text/tinyshakespeare.txt")])).succeeds();
    assert_eq!(run.series("plan", "tokens"), [1_003_854.0]);
    assert!(run.series("eval", "loss")[1] <= 1.92, "{:?}", run.series("eval", "loss"));
}
