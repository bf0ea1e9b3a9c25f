//! Every other kernel against its plain twin: around each block edge, at zero sizes, and at 1, 2 and 3 threads.

mod common;

use common::{Dice, assert_close, at_any_thread_count, kernels, nans};
use tilegrad_native::internal::{
    self as native, AdamW, AttentionShape, Dropout, Muon, MuonMatrix, PackedMoments, Ragged, Rotation, Sequence,
    WeightDropout, Window,
};
use tilegrad_native::plain::{self, widen};
use tilegrad_native::{Activation, Error, HeadLoss, Kernel, MatMut, MatRef, Matmul};

/// Rows and widths: each side of a vector, and of the 8192 values that one thread takes.
const SHAPES: [(usize, usize); 12] =
    [(0, 5), (3, 0), (1, 1), (2, 3), (3, 7), (4, 9), (5, 15), (2, 16), (3, 17), (255, 33), (257, 32), (5, 8193)];

fn each_shape(check: impl Fn(Kernel, usize, usize, &mut Dice)) {
    for kernel in kernels() {
        SHAPES.iter().for_each(|&(rows, width)| check(kernel, rows, width, &mut Dice((rows * width) as u64)));
    }
}

#[test]
fn activations_hold_at_extreme_values() {
    let inputs: Vec<f32> =
        (-200..=200).map(|i| i as f32 / 16.0).chain([100.0, 1e4, 3e38].into_iter().flat_map(|x| [x, -x])).collect();
    let (count, ones) = (inputs.len(), vec![1.0f32; inputs.len()]);
    let [one, x, ones] = [&ones[..1], &inputs, &ones].map(|values| MatRef::new(values, 1, values.len()).unwrap());
    for kernel in kernels() {
        for activation in
            [Activation::Relu, Activation::GeluTanh, Activation::GeluErf, Activation::Sigmoid, Activation::Silu]
        {
            let (mut values, mut slopes) = (nans(count), nans(count));
            Matmul::new(one, x)
                .kernel(kernel)
                .activation(activation)
                .run(MatMut::new(&mut values, 1, count).unwrap())
                .unwrap();
            Matmul::new(one, ones)
                .kernel(kernel)
                .activation_gradient(activation, x)
                .run(MatMut::new(&mut slopes, 1, count).unwrap())
                .unwrap();
            for (i, &x) in inputs.iter().enumerate() {
                let (value, slope) = plain::activation(activation, x.into());
                assert_close(&values[i..=i], &[value], (kernel, activation, x));
                assert_close(&slopes[i..=i], &[slope], (kernel, activation, x));
            }
        }
    }
}

#[test]
fn layer_norm_and_rms_norm() {
    each_shape(|kernel, rows, width, dice| {
        let (x, d_out, weight, bias) =
            (dice.noise(rows * width), dice.noise(rows * width), dice.noise(width), dice.noise(width));
        for (bias, offset) in [(Some(&bias[..]), 0.0), (None, 1.0)] {
            let (gain, whole_gain) = (
                native::Gain { weight: &weight, offset },
                Vec::from_iter(widen(&weight).iter().map(|weight| weight + f64::from(offset))),
            );
            let results = at_any_thread_count(|| {
                let [mut out, mut d_x, mut d_weight, mut stats] =
                    [rows * width, rows * width, width, 2 * rows].map(nans);
                native::norm(kernel, &mut out, &mut stats, &x, gain, bias, 0.1).unwrap();
                let normed = native::Normed { x: &x, stats: &stats, centred: bias.is_some() };
                for accumulate in [false, true] {
                    native::norm_backward_input(kernel, &mut d_x, &d_out, normed, gain, accumulate).unwrap();
                    native::norm_backward_weight(kernel, &mut d_weight, &d_out, normed, accumulate).unwrap();
                }
                [out, d_x, d_weight]
            });
            let twice: Vec<_> = d_out.iter().map(|&d| 2.0 * f64::from(d)).collect();
            for (actual, expected) in
                results.iter().zip(plain::norm(&widen(&x), &whole_gain, bias.map(widen).as_deref(), 0.1, &twice))
            {
                assert_close(actual, &expected, (kernel, rows, width));
            }
        }
    });
}

#[test]
fn softmax_sums_and_dropout() {
    each_shape(|kernel, rows, width, dice| {
        let (x, mask) = (dice.noise(rows * width), Dropout::new(0.25, 9));
        let [probabilities, sums, dropped, squares] = at_any_thread_count(|| {
            let (mut probabilities, mut sums, mut dropped) = (x.clone(), nans(width), x.clone());
            native::softmax(kernel, &mut probabilities, width, 64.0).unwrap();
            native::column_sums(kernel, &mut sums, &x, false).unwrap();
            native::dropout(kernel, mask, &(0..rows as u32).collect::<Vec<_>>(), &mut dropped, None).unwrap();
            [probabilities, sums, dropped, vec![native::sum_of_squares(kernel, &x) as f32]]
        });
        let (x, what) = (widen(&x), (kernel, rows, width));
        let scaled: Vec<_> = x.iter().map(|x| 64.0 * x).collect();
        assert_close(&probabilities, &scaled.chunks(width.max(1)).flat_map(plain::softmax).collect::<Vec<_>>(), what);
        assert_close(&sums, &plain::column_sums(&x, width), what);
        assert_close(&squares, &[x.iter().map(|x| x * x).sum()], what);
        assert!(dropped.iter().zip(&x).all(|(&kept, &x)| kept == 0.0 || (f64::from(kept) - x / 0.75).abs() < 1e-6));
        let share = dropped.iter().filter(|&&kept| kept == 0.0).count() as f64 / x.len() as f64;
        assert!(x.len() < 8000 || (share - 0.25).abs() < 0.02, "{share} was dropped");
    });
}

#[test]
fn embedding() {
    each_shape(|kernel, count, width, dice| {
        let entries = if width > 1000 { 3 } else { 300 };
        let (table, d_out) = (dice.noise(entries * width), dice.noise(count * width));
        let ids: Vec<_> = (0..count).map(|_| dice.below(entries) as u32).collect();
        let lookup = native::Lookup {
            ids: &ids,
            scale: dice.pick(&[1.0, 2.5]),
            padding: dice.pick(&[None, ids.first().copied()]),
        };
        let [out, d_table] = at_any_thread_count(|| {
            let (mut out, mut d_table) = (nans(count * width), nans(table.len()));
            native::embedding(kernel, &mut out, MatRef::new(&table, entries, width).unwrap().into(), lookup, false)
                .unwrap();
            native::embedding_backward(kernel, &mut d_table, &d_out, lookup, width, false).unwrap();
            [out, d_table]
        });
        assert_close(&out, &plain::embedding(&widen(&table), lookup, width), (kernel, count, width));
        assert_close(
            &d_table,
            &plain::embedding_backward(&widen(&d_out), lookup, entries, width),
            (kernel, count, width),
        );
    });
    let outside = native::embedding(
        Kernel::best(),
        &mut [0.0; 2],
        MatRef::new(&[0.0f32; 6], 3, 2).unwrap().into(),
        native::Lookup { ids: &[3], scale: 1.0, padding: None },
        false,
    );
    assert_eq!(outside, Err(Error::Token { token: 3, vocabulary: 3 }));
}

#[test]
fn gates_and_rotary() {
    each_shape(|kernel, rows, half, dice| {
        let (head_size, width) = (2 * half.max(1), 4 * half);
        let [gate, up, d_out] = [(); 3].map(|()| dice.noise(rows * width));
        let (gate, angles): (Vec<_>, _) = (gate.iter().map(|x| 200.0 * x * x * x).collect(), dice.noise(2 * head_size));
        let positions: Vec<_> = (0..rows).map(|_| dice.below(2) as u32).collect();
        let activation = dice.pick(&[Activation::Silu, Activation::GeluTanh]);
        let [out, d_gate, d_up, turned, turned_back] = at_any_thread_count(|| {
            let ([mut out, mut d_gate], mut d_up) = ([gate.len(); 2].map(nans), d_out.clone());
            native::gated(kernel, activation, &mut out, &gate, &up).unwrap();
            native::gated_backward(kernel, activation, &mut d_gate, &mut d_up, &gate, &up).unwrap();
            let [turned, turned_back] = [false, true].map(|backward| {
                let (mut out, angles) = (nans(up.len()), MatRef::new(&angles, 2, head_size).ok());
                native::rotary(
                    kernel,
                    MatMut::new(&mut out, rows, width).unwrap(),
                    MatRef::new(&up, rows, width).unwrap(),
                    Rotation { angles, positions: &positions, rows: None, backward },
                )
                .unwrap();
                out
            });
            [out, d_gate, d_up, turned, turned_back]
        });
        let rotated = [1.0, -1.0].map(|sign| plain::rotary(&widen(&up), &positions, &widen(&angles), head_size, sign));
        let expected = plain::gated(activation, &widen(&gate), &widen(&up), &widen(&d_out)).into_iter().chain(rotated);
        [out, d_gate, d_up, turned, turned_back]
            .iter()
            .zip(expected)
            .for_each(|(actual, expected)| assert_close(actual, &expected, (kernel, rows, half)));
    });
}

const UPDATE: AdamW = AdamW {
    step: 7,
    learning_rate: 0.1,
    beta1: 0.9,
    beta2: 0.99,
    epsilon: 1e-8,
    weight_decay: 0.2,
    gradient_scale: 0.5,
};

#[test]
fn adamw() {
    each_shape(|kernel, rows, width, dice| {
        let [values, gradient, first, second] = [(); 4].map(|()| dice.noise(rows * width));
        let second: Vec<_> = second.iter().map(|v| v * v).collect();
        let results = at_any_thread_count(|| {
            let [mut values, mut first, mut second] = [&values, &first, &second].map(Vec::clone);
            native::adamw(kernel, &UPDATE, &mut values, &gradient, &mut first, &mut second).unwrap();
            [values, first, second]
        });
        for (actual, expected) in results.iter().zip(plain::adamw(
            &UPDATE,
            &widen(&values),
            &widen(&gradient),
            &widen(&first),
            &widen(&second),
        )) {
            assert_close(actual, &expected, (kernel, rows, width));
        }
    });
}

#[test]
fn adamw8() {
    each_shape(|kernel, rows, width, dice| {
        let (mut values, mut moments) = (dice.noise(rows * width), vec![0.0; rows * PackedMoments::row_words(width)]);
        for step in 1..=3 {
            let update = AdamW { step, ..UPDATE };
            // Over many orders of magnitude.
            let gradient: Vec<_> = dice.noise(rows * width).iter().map(|g| g.powi(7)).collect();
            let [after, packed] = at_any_thread_count(|| {
                let [mut values, mut moments] = [&values, &moments].map(Vec::clone);
                native::adamw8(kernel, &update, &mut values, &gradient, &mut moments, width).unwrap();
                [values, moments]
            });
            let (expected, codes_missed) =
                plain::adamw8(&update, &widen(&values), &widen(&gradient), [&moments, &packed], width.max(1));
            assert_close(&after, &expected, (kernel, rows, width));
            assert!(codes_missed <= 1.0, "{codes_missed} codes off in {rows} × {width} on {kernel}");
            (values, moments) = (after, packed);
        }
    });
}

/// Beside one value whose gradient stays large, the others have a single small one. A second moment that rounded to
/// zero would throw them far, and a first moment that could not decay would push them on for ever.
#[test]
fn a_small_gradient_in_8_bits_moves_its_value_about_as_far_as_in_f32() {
    for kernel in kernels() {
        let (mut packed, mut exact) = (vec![0.0; 256], vec![0.0; 256]);
        let (mut moments, [mut first, mut second]) = (vec![0.0; PackedMoments::row_words(256)], [[0.0; 256]; 2]);
        for step in 1..=200 {
            let update = AdamW { step, weight_decay: 0.0, ..UPDATE };
            let gradient = Vec::from_iter((0..256).map(|i| if i == 0 || step == 20 { 0.95f32.powi(i) } else { 0.0 }));
            native::adamw8(kernel, &update, &mut packed, &gradient, &mut moments, 256).unwrap();
            native::adamw(kernel, &update, &mut exact, &gradient, &mut first, &mut second).unwrap();
        }
        let ratios = Vec::from_iter(packed.iter().zip(&exact).map(|(packed, exact)| packed / exact));
        // Value 60's first moment starts at code 9, where one code is over a fifth of it. Dither leaves no bias.
        assert!(ratios[..60].iter().all(|ratio| (ratio - 1.0).abs() < 0.22), "{ratios:?}");
        assert!((ratios[..100].iter().sum::<f32>() / 100.0 - 1.0).abs() < 0.03, "{ratios:?}");
        // Dividing by epsilon alone would give thousands.
        assert!(ratios.iter().all(|ratio| (0.0..10.0).contains(ratio)), "{ratios:?}");
    }
}

/// Wide, tall and square, with strips that end anywhere; one matrix at a time on all threads, and each on its own.
#[test]
fn muon() {
    let update = Muon { learning_rate: 0.3, momentum: 0.9, weight_decay: 0.2, gradient_scale: 0.5 };
    let shapes = [(1, 1), (1, 9), (5, 1), (8, 70), (70, 8), (33, 33), (67, 130), (250, 70)];
    let inputs = shapes.map(|(rows, cols)| [1, 2, 3].map(|seed| plain::noise(rows * cols, seed)));
    let expected = shapes.iter().zip(&inputs).map(|(&(_, cols), input)| {
        let [values, gradient, momentum] = input.each_ref().map(|values| widen(values));
        plain::muon(&update, &values, &gradient, &momentum, cols)
    });
    let expected = [0, 1].map(|part| Vec::from_iter(expected.clone().flat_map(|results| results[part].clone())));
    for kernel in kernels() {
        let results = at_any_thread_count(|| {
            let (lanes, len) = Muon::workspace(&shapes, rayon::current_num_threads());
            let run = |lanes: usize| {
                let (mut state, mut workspace) = (inputs.clone(), vec![f32::NAN; lanes * len]);
                let matrices = state.iter_mut().zip(shapes).map(|([values, gradient, momentum], (rows, cols))| {
                    Ok(MuonMatrix { values: MatMut::new(values, rows, cols)?, gradient, momentum })
                });
                native::muon(kernel, &update, matrices, MatMut::new(&mut workspace, lanes, len).unwrap()).unwrap();
                [0, 2].map(|part| Vec::from_iter(state.iter().flat_map(|state| state[part].clone())))
            };
            run(if lanes == 2 { 1 } else { lanes })
        });
        results.iter().zip(&expected).for_each(|(actual, expected)| assert_close(actual, expected, kernel));
    }
}

/// Holds both passes to the plain twin, on sequences of so many shared positions and rows.
fn check_attention(
    kernel: Kernel,
    sizes: &[(u32, u32)],
    [heads, kv_heads, head_size]: [usize; 3],
    case: usize,
    window: Option<usize>,
) {
    let dropout = (case % 3 == 2).then(|| WeightDropout { mask: Dropout::new(0.2, 5), len: 300, first_sequence: case });
    let shape = AttentionShape {
        heads,
        kv_heads,
        head_size,
        scale: 2.0,
        window: window.map(|keys| Window::new(keys, 0)),
        dropout,
        decodes: false,
    };
    let (sequences, target_rows) = plain::sequences(sizes, |row| row % 131 % 17 > 4 || row % 131 > 30);
    let decoding = AttentionShape { dropout: None, decodes: true, ..shape };
    for (shape, target_rows) in [(shape, None), (shape, Some(&target_rows[..])), (decoding, Some(&target_rows[..]))] {
        let (batch, width) = (Ragged { sequences: &sequences, target_rows }, shape.query_width());
        let (qkv, d_out) =
            (plain::noise(batch.rows() * (width + shape.kv_width()), 1), plain::noise(batch.queries() * width, 2));
        let results = at_any_thread_count(|| {
            let [mut out, mut log_sums, mut d_qkv, mut workspace] =
                [d_out.len(), batch.queries() * heads, qkv.len(), batch.rows() * native::attention_workspace(shape)]
                    .map(nans);
            native::attention(kernel, shape, batch, [&mut out, &mut log_sums], &qkv, None).unwrap();
            native::attention_backward(
                kernel,
                shape,
                batch,
                [&mut d_qkv, &mut workspace],
                [&d_out, &out, &log_sums, &qkv],
            )
            .unwrap();
            [out, d_qkv]
        });
        for (actual, expected) in results.iter().zip(plain::attention(shape, batch, &widen(&qkv), &widen(&d_out))) {
            assert_close(actual, &expected, (kernel, shape, batch));
        }
    }
}

#[test]
fn attention_around_every_tile_edge() {
    let cases: [(&[(u32, u32)], _); 13] = [
        (&[], [1, 1, 4]),
        (&[(0, 0), (0, 0)], [2, 2, 4]),
        (&[(0, 1)], [1, 1, 1]),
        (&[(0, 13), (0, 2), (0, 30)], [4, 2, 11]),
        (&[(0, 63)], [1, 1, 16]),
        (&[(0, 96)], [2, 1, 5]),
        (&[(0, 97)], [1, 1, 17]),
        (&[(0, 65)], [1, 1, 3]),
        (&[(0, 129), (0, 47)], [2, 2, 8]),
        (&[(0, 260), (259, 1)], [1, 1, 4]),
        (&[(0, 140), (129, 3), (131, 20), (128, 100), (1, 1), (0, 5), (5, 2)], [2, 1, 6]),
        (&[(0, 3); 20], [17, 17, 2]),
        (&[(0, 35)], [3, 1, 83]),
    ];
    for kernel in kernels() {
        cases.iter().enumerate().for_each(|(case, &(sizes, heads))| check_attention(kernel, sizes, heads, case, None));
        // Windows that end within a vector, a tile of queries and one of keys, and across shared prefixes.
        for (case, keys) in [(3, 1), (6, 17), (8, 64), (9, 97), (9, 5), (10, 30)] {
            check_attention(kernel, cases[case].0, cases[case].1, case, Some(keys));
        }
    }
}

#[test]
fn attention_over_any_tree_of_prefixes() {
    for (kernel, seed) in kernels().into_iter().flat_map(|kernel| (0..12).map(move |seed| (kernel, seed))) {
        let (dice, mut len) = (&mut Dice(seed << 8), 0);
        let size = |_| {
            let (shared, rows) = (dice.below(len + 1), dice.below(14));
            len = shared + rows;
            (shared as u32, rows as u32)
        };
        check_attention(
            kernel,
            &(0..7).map(size).collect::<Vec<_>>(),
            [4, 2, 3],
            seed as usize,
            [None, Some(2), Some(9)][seed as usize / 4],
        );
    }
}

#[test]
fn attention_refuses_sequences_that_overlap_or_see_missing_keys() {
    let shape =
        AttentionShape { heads: 1, kv_heads: 1, head_size: 2, scale: 1.0, window: None, dropout: None, decodes: false };
    let (good, target_rows) = plain::sequences(&[(0, 2), (1, 2)], |_| true);
    let run = |second: Sequence, target_rows: &[u32]| {
        let batch = Ragged { sequences: &[good[0], second], target_rows: Some(target_rows) };
        native::attention(Kernel::best(), shape, batch, [&mut [0.0; 8], &mut [0.0; 4]], &[0.0; 24], None)
    };
    assert_eq!(run(good[1], &target_rows), Ok(()));
    assert!(run(good[1], &[0, 1, 2, 2]).is_err());
    for bad in [
        Sequence { shared: 3, ..good[1] },
        Sequence { cached: 1, ..good[1] },
        Sequence { first_row: 1, rows: 3, ..good[1] },
    ] {
        assert!(run(bad, &target_rows).is_err(), "{bad:?}");
    }
}

#[test]
fn the_chunked_loss_is_exact_at_any_budget() {
    for kernel in kernels() {
        for (tokens, width, vocabulary, chunk) in
            [(0, 3, 5, 1), (1, 1, 1, 1), (7, 5, 17, 1), (70, 33, 101, 33), (9, 4, 1025, 4), (5, 0, 3, 9)]
        {
            let dice = &mut Dice(tokens as u64);
            let (hidden, head) = (dice.noise(tokens * width), dice.noise(vocabulary * width));
            let targets: Vec<_> = (0..tokens).map(|_| dice.below(vocabulary) as u32).collect();
            let cap = [(17, 1e4), (1025, 1.5)].into_iter().find(|&(size, _)| size == vocabulary).map(|(_, cap)| cap);
            // The second chunk is masked whole.
            let weights: Vec<_> =
                (0..tokens).map(|i| if i / chunk == 1 { 0.0 } else { dice.pick(&[0.0, 0.5, 2.0]) }).collect();
            let [losses, d_hidden, d_head, forward_only] = at_any_thread_count(|| {
                let [mut losses, mut d_hidden, mut d_head, mut forward_only] =
                    [tokens, hidden.len(), head.len(), tokens].map(nans);
                let (hidden, head) =
                    (MatRef::new(&hidden, tokens, width).unwrap(), MatRef::new(&head, vocabulary, width).unwrap());
                let loss = || HeadLoss::new(hidden, head, &targets).weights(&weights).capped(cap).kernel(kernel);
                let workspace = &mut nans(chunk * HeadLoss::workspace_len(1, vocabulary, 0));
                loss().run(&mut forward_only, workspace).unwrap();
                let with_hidden = loss().hidden_gradient(MatMut::new(&mut d_hidden, tokens, width).unwrap());
                with_hidden
                    .head_gradient(MatMut::new(&mut d_head, vocabulary, width).unwrap(), false)
                    .run(&mut losses, workspace)
                    .unwrap();
                [losses, d_hidden, d_head, forward_only]
            });
            assert_eq!(losses, forward_only);
            for (actual, expected) in [losses, d_hidden, d_head].iter().zip(plain::head_loss(
                &widen(&hidden),
                &widen(&head),
                vocabulary,
                &targets,
                &widen(&weights),
                cap,
            )) {
                assert_close(actual, &expected, (kernel, tokens, width, vocabulary));
            }
        }
    }
}

#[test]
fn the_loss_keeps_to_its_budget_and_refuses_a_target_outside_the_vocabulary() {
    for tokens in [21_366, 42_731, 1 << 24] {
        assert!((32 << 20..=64 << 20).contains(&(4 * HeadLoss::workspace_len(tokens, 50_257, 64 << 20))));
    }
    let matrix = MatRef::new(&[0.0f32; 6], 3, 2).unwrap();
    let outside = HeadLoss::new(matrix, matrix, &[0, 3, 1]).run(&mut [0.0; 3], &mut [0.0; 16]);
    assert_eq!(outside, Err(Error::Token { token: 3, vocabulary: 3 }));
}
