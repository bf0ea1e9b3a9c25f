//! The trainer, through the library.

use crate::common::{assert_contains, assert_within, cpu, options, small_model, steps, trainer_on_tales, weights};
use tilegrad::{Dataset, ErrorKind, Event, Progress, Schedule, TrainOptions, Trainer, block_on};

fn train(threads: usize, change: impl FnOnce(&mut TrainOptions)) -> (Vec<[f64; 3]>, Vec<Vec<f32>>) {
    let mut trainer = trainer_on_tales(small_model(&cpu(None, threads)), options(change));
    (steps(&mut trainer), weights(trainer.model()))
}

#[test]
fn threads_and_recomputation_change_no_bit() {
    let run =
        |threads, recompute| train(threads, |o| (o.batch_size, o.dropout, o.recompute) = (Some(40), 0.1, recompute));
    let first = run(1, false);
    assert!([run(2, false), run(3, false), run(2, true)].iter().all(|other| *other == first));
}

#[test]
fn the_seed_orders_the_data_and_dropout_changes_the_loss() {
    let first_loss = |seed, dropout| train(1, |o| (o.seed, o.dropout) = (seed, dropout)).0[0][0];
    assert!(first_loss(0, 0.0) != first_loss(1, 0.0) && first_loss(0, 0.0) != first_loss(0, 0.5));
}

#[test]
fn accumulating_gives_the_gradient_of_the_whole_batch() {
    let run =
        |batch_size, grad_accum| train(2, |o| (o.batch_size, o.grad_accum) = (Some(batch_size), grad_accum)).0.concat();
    assert_within(&run(1, 8), &run(8, 1), 2e-5);
    assert_within(&run(2, 4), &run(8, 1), 2e-5);
}

#[test]
fn rates_warm_up_then_follow_the_schedule() {
    let cases = [
        (Schedule::Constant, [4.0, 8.0, 8.0, 8.0, 8.0, 8.0]),
        (Schedule::Linear, [4.0, 8.0, 8.0, 6.0, 4.0, 2.0]),
        (Schedule::Cosine, [4.0, 8.0, 8.0, 6.5, 3.5, 2.0]),
    ];
    for (schedule, expected) in cases {
        let (steps, _) = train(1, |o| {
            (o.steps, o.warmup, o.lr, o.min_lr, o.schedule) = (Some(6), Some(2), Some(8e-4), Some(2e-4), Some(schedule))
        });
        assert_within(&steps.iter().map(|[.., lr]| lr * 1e4).collect::<Vec<_>>(), &expected, 1e-9);
    }
}

#[test]
fn validation_tokens_are_never_trained_on() {
    // Only the held-out end holds 2s, so learning the rest can only make them less likely.
    let data = Dataset::from_tokens(&[vec![1; 900], vec![2; 100]].concat());
    let options = options(|o| (o.steps, o.val_fraction, o.lr) = (Some(30), 0.1, Some(1e-2)));
    let mut trainer = Trainer::new(small_model(&cpu(None, 1)), data, None, options).unwrap();
    assert_eq!((trainer.plan().tokens, trainer.plan().validation_tokens), (900, 100));
    let losses: Vec<_> = trainer
        .by_ref()
        .filter_map(|event| if let Ok(Event::Eval { loss, .. }) = event { Some(loss) } else { None })
        .collect();
    assert!(losses[1] > losses[0], "{losses:?}");
}

#[test]
fn evaluation_predicts_every_token_after_the_first_once() {
    let (model, tokens) = (small_model(&cpu(None, 2)), (0..53).map(|i| i * 7 % 200).collect::<Vec<_>>());
    let evaluate =
        |tokens: &[u32]| block_on(model.evaluate(&Dataset::from_tokens(tokens), 24, &Progress::silent())).unwrap();
    let (whole, windows) = (evaluate(&tokens), [&tokens[..25], &tokens[24..49], &tokens[48..]].map(evaluate));
    assert_eq!(whole.tokens, 52);
    assert_within(&[whole.loss * 52.0], &[windows.iter().map(|window| window.loss * window.tokens as f64).sum()], 1e-3);
}

#[test]
fn divergence_stops_the_run_before_it_touches_the_weights() {
    let mut trainer =
        trainer_on_tales(small_model(&cpu(None, 1)), options(|o| (o.steps, o.lr) = (Some(50), Some(1e25))));
    let (before, error) = loop {
        let before = weights(trainer.model());
        if let Err(error) = trainer.next().expect("it should diverge") {
            break (before, error);
        }
    };
    assert_eq!(error.kind(), ErrorKind::Diverged);
    assert!(weights(trainer.model()) == before && trainer.next().is_none());
}

#[test]
fn unsuitable_data_is_refused_with_the_numbers() {
    let refusal = |tokens: &[u32], seq_len| {
        let options = options(|o| (o.batch_size, o.seq_len) = (Some(2), Some(seq_len)));
        Trainer::new(small_model(&cpu(None, 1)), Dataset::from_tokens(tokens), None, options).unwrap_err().to_string()
    };
    assert_contains(&refusal(&[1; 16], 8), &["too little text", "16 tokens", "needs 17", "--seq-len"]);
    assert_contains(&refusal(&[257; 99], 8), &["token 257", "vocabulary of 257"]);
    assert_contains(&refusal(&[1; 99], 25), &["--seq-len 25", "context of 24"]);
}
