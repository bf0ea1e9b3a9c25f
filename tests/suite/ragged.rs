//! Steps on examples of unequal length: what they compute, and what they take. `pytorch` checks their gradients.

use crate::common::{Folder, assert_contains, assert_within, cpu, options, steps, weights, write_llama};
use tilegrad::{
    Dataset, Device, DeviceKind, DeviceOptions, Event, Model, ModelOptions, Progress, TrainOptions, Trainer, block_on,
};

type Example = Vec<(u32, bool)>;

/// `shared` tokens that every example has, `own` more of prompt, and a reply.
fn example(seed: usize, [shared, own, reply]: [usize; 3]) -> Example {
    let token = |at: usize| (if at < shared { at * 7 } else { at * at + seed * 31 + 1 } % 251) as u32;
    (0..shared + own + reply).map(|at| (token(at), at >= shared + own)).collect()
}

fn unequal() -> Vec<Example> {
    (0..24).map(|i| example(i, [70, 1 + i * 13 % 60, 2 + i * 7 % 70])).collect()
}

fn llama(device: &Device) -> Model {
    let (folder, mut options) = (Folder::new(), ModelOptions::default());
    write_llama(&folder.path("llama"));
    options.lora_rank = Some(4);
    Model::load_with(folder.path("llama").to_str().unwrap(), device, &options).unwrap()
}

fn trainer(device: &Device, examples: &[Example], change: impl FnOnce(&mut TrainOptions)) -> tilegrad::Result<Trainer> {
    Trainer::new(llama(device), Dataset::from_examples(examples).unwrap(), None, options(change))
}

/// The operations of one step on all the examples.
fn flop(examples: &[Example], dropout: f64) -> f64 {
    let mut trainer =
        trainer(&cpu(None, 1), examples, |o| (o.batch_size, o.dropout) = (Some(examples.len()), dropout)).unwrap();
    let Some(Ok(Event::Step { gflops, step_ms, .. })) = trainer.nth(1) else { panic!("a step follows the plan") };
    gflops * step_ms * 1e6
}

#[test]
fn a_step_computes_no_padding_and_a_shared_prefix_once() {
    let [short, long] = [example(1, [0, 5, 3]), example(2, [0, 200, 50])];
    let apart = flop(std::slice::from_ref(&short), 0.0) + flop(std::slice::from_ref(&long), 0.0);
    assert_within(&[flop(&[short, long], 0.0) / apart], &[1.0], 1e-5);

    let examples: Vec<_> = (0..8).map(|i| example(i, [100, 2, 3])).collect();
    let (shared, each_alone) = (flop(&examples, 0.0), flop(&examples, 0.1));
    assert!(shared < each_alone / 5.0, "132 rows against 832: {shared} and {each_alone}");
    assert!(flop(&[example(1, [0, 100, 1])], 0.0) < 0.8 * flop(&[example(1, [0, 1, 100])], 0.0), "a prompt costs less");
}

#[test]
fn threads_and_recomputation_change_no_bit_and_passes_only_round() {
    let run = |threads, recompute, pass_tokens, dropout| {
        let mut trainer = trainer(&cpu(None, threads), &unequal(), |o| {
            (o.batch_size, o.recompute, o.pass_tokens, o.dropout, o.lr) =
                (Some(6), recompute, Some(pass_tokens), dropout, Some(1e-3))
        })
        .unwrap();
        (steps(&mut trainer), weights(trainer.model()))
    };
    for dropout in [0.0, 0.1] {
        let first = run(1, false, 330, dropout);
        assert!(run(3, false, 330, dropout) == first && run(16, true, 330, dropout) == first);
        assert_within(&run(2, false, 5000, dropout).0.concat(), &first.0.concat(), 1e-4);
    }
}

#[test]
fn memory_follows_the_usual_batch_and_not_the_longest_example() {
    let mut examples: Vec<_> = (0..400).map(|i| example(i, [0, 10, 5])).collect();
    examples.push(example(0, [0, 280, 11]));
    let plan =
        |batch_size| trainer(&cpu(None, 1), &examples, |o| o.batch_size = Some(batch_size)).unwrap().plan().clone();
    let [one, sixteen, huge] = [1, 16, 400].map(plan);
    assert_eq!([one.pass_tokens, sixteen.pass_tokens, huge.pass_tokens], [290, 290, 1024]);
    assert_eq!(one.memory_bytes, sixteen.memory_bytes);

    // With less memory, the passes shrink as far as the longest example.
    let within = |bytes| {
        let mut options = DeviceOptions::default();
        (options.kind, options.memory_limit) = (DeviceKind::Cpu, Some(bytes));
        trainer(&block_on(Device::open(&options)).unwrap(), &examples, |o| o.batch_size = Some(400))
    };
    assert!((290..600).contains(&within(one.memory_bytes).unwrap().plan().pass_tokens));
    assert_contains(&within(one.memory_bytes / 2).unwrap_err().to_string(), &["this run needs", "--recompute"]);
    let too_few = trainer(&cpu(None, 1), &examples, |o| o.pass_tokens = Some(289)).unwrap_err();
    assert_contains(&too_few.to_string(), &["--pass-tokens", "290 tokens"]);
}

#[test]
fn evaluation_gives_each_example_the_loss_that_it_has_alone() {
    let (model, examples) = (llama(&cpu(None, 2)), unequal());
    let summed = |examples: &[Example]| {
        let result =
            block_on(model.evaluate(&Dataset::from_examples(examples).unwrap(), 300, &Progress::silent())).unwrap();
        [result.loss * result.tokens as f64, result.tokens as f64]
    };
    let alone = examples.chunks(1).map(summed).fold([0.0; 2], |sum, one| [sum[0] + one[0], sum[1] + one[1]]);
    assert_within(&summed(&examples), &alone, 1e-2);
}

#[test]
fn attentions_backward_pass_offers_16_pieces_on_one_long_example() {
    let folder = Folder::new();
    write_llama(&folder.path("llama"));
    let report = folder
        .run("bench train --model llama --batch-size 1 --seq-len 290 --steps 1 --profile --device cpu --json")
        .json();
    let kernel =
        report["profile"].as_array().unwrap().iter().find(|kernel| kernel["name"] == "attention backward").unwrap();
    assert!(kernel["fewest_pieces"].as_u64().unwrap() >= 16, "{kernel}");
}
