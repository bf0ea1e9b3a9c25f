//! Products on 8-bit integers against their plain twin, on every kind of instruction that runs here.

mod common;

use common::{Dice, assert_close, at_any_thread_count, kernels, nans, packed_weight};
use tilegrad_native::internal::{Number, integer_instructions, integer_variants, rounding_to_int8};
use tilegrad_native::{Error, Kernel, MatMut, MatRef, Matmul, Operand, PackedMatrix, plain};

fn variants() -> Vec<Kernel> {
    kernels().into_iter().flat_map(integer_variants).map(rounding_to_int8).collect()
}

/// Each row of `cols` values in blocks of its own.
fn stored_rows(number: Number, values: &[f32], cols: usize) -> Vec<f32> {
    values.chunks(cols).flat_map(|row| plain::stored_as(number, row)).collect()
}

fn transposed(values: &[f32], cols: usize) -> Vec<f32> {
    (0..cols).flat_map(|col| values.iter().skip(col).step_by(cols).copied()).collect()
}

fn product(kernel: Kernel, a: &[f32], b: &PackedMatrix, [m, n, k]: [usize; 3]) -> Vec<f32> {
    let mut c = nans(m * n);
    Matmul::new(MatRef::new(a, m, k).unwrap(), b).kernel(kernel).run(MatMut::new(&mut c, m, n).unwrap()).unwrap();
    c
}

/// CI says which instructions a run must reach, so that a missing one fails.
#[test]
fn the_list_of_instructions_ends_at_the_fastest() {
    for kernel in kernels() {
        let names: Vec<_> = integer_variants(kernel).into_iter().map(integer_instructions).collect();
        assert_eq!(names.last(), Some(&integer_instructions(kernel)));
        if let Ok(expected) = std::env::var("TILEGRAD_TEST_INTEGERS") {
            assert_eq!(integer_instructions(kernel), expected);
        }
    }
}

/// A weight and the copy made from it for the backward pass, with LoRA's term, scaling and a bias.
#[test]
fn integer_products_match_their_twin_in_both_directions() {
    let (rows, sides) = ([1, 2, 3, 4, 5, 6, 7, 11, 13, 25], [1, 7, 8, 17, 31, 32, 33, 64, 70, 97]);
    let large = [[101, 40, 70], [7, 35, 1570], [3, 2100, 32]];
    for kernel in variants() {
        let dice = &mut Dice(3);
        let sizes: Vec<_> = (0..30).map(|case| [rows[case % 10], dice.pick(&sides), dice.pick(&sides)]).collect();
        for (case, [m, outputs, inputs]) in sizes.into_iter().chain(large).enumerate() {
            let (number, weight) = ([Number::Q8, Number::Q4, Number::F32][case % 3], dice.noise(outputs * inputs));
            let given = packed_weight(kernel, number, &weight, [outputs, inputs], dice.pick(&[5, 64, 1000]));
            let (forward, number) = match number {
                Number::F32 => (PackedMatrix::in_q8((&given).into(), kernel).unwrap(), Number::Q8),
                _ => (given, number),
            };
            let (stored, mut row) = (stored_rows(number, &weight, inputs), nans(inputs - inputs / 3));
            for (output, expected) in stored.chunks(inputs).enumerate() {
                Operand::from(&forward).t().read(kernel, &mut row, output, inputs / 3);
                assert_eq!(row, expected[inputs / 3..]);
            }
            let backward = PackedMatrix::in_q8(Operand::from(&forward).t(), kernel).unwrap();
            let turned = stored_rows(Number::Q8, &transposed(&stored, inputs), outputs);

            for (b, values, [n, k]) in [(&forward, stored, [outputs, inputs]), (&backward, turned, [inputs, outputs])] {
                let (rank, (alpha, beta)) =
                    (dice.pick(&[0, 1, 8, 65]), dice.pick(&[(1.0, 0.0), (1.0, 1.0), (0.5, 2.0)]));
                let [a, low, high, start, bias] = [m * k, m * rank, rank * n, m * n, n].map(|len| dice.noise(len));
                // No value is near a tie, which may round either way without a fused multiply-add.
                let steps = plain::rounded_to_int8(&a, k);
                let a: Vec<_> = a.iter().zip(steps).map(|(&value, step)| 0.8 * value + 0.2 * step as f32).collect();
                let [c] = at_any_thread_count(|| {
                    let mut c = if beta == 0.0 { nans(m * n) } else { start.clone() };
                    let product = Matmul::new(MatRef::new(&a, m, k).unwrap(), b).kernel(kernel).alpha(alpha).beta(beta);
                    let product =
                        product.plus(MatRef::new(&low, m, rank).unwrap(), MatRef::new(&high, n, rank).unwrap().t());
                    product.bias(&bias).run(MatMut::new(&mut c, m, n).unwrap()).unwrap();
                    [c]
                });
                let a = plain::rounded_to_int8(&a, k);
                let main = plain::matmul(m, n, k, |i, p| a[i * k + p], |p, j| values[j * k + p].into());
                let term = plain::matmul(m, n, rank, |i, r| low[i * rank + r].into(), |r, j| high[j * rank + r].into());
                let expected: Vec<_> = (0..m * n)
                    .map(|i| f64::from(alpha) * main[i] + term[i] + f64::from(beta * start[i] + bias[i % n]))
                    .collect();
                assert_close(&c, &expected, (integer_instructions(kernel), number, [m, n, k], rank));
            }
        }
    }
}

/// Every product as large as it can be, which would saturate a sum of 16 bits.
#[test]
fn integer_sums_are_exact_at_their_extremes() {
    let (a, weight) = ([[127.0; 64], [-127.0; 64]].concat(), [[1.0f32; 64], [-1.0; 64]].concat());
    for kernel in variants() {
        for (number, size) in [(Number::Q8, 127.0), (Number::Q4, 8.0)] {
            let weight: Vec<_> = weight.iter().map(|sign| sign * size).collect();
            let c = product(kernel, &a, &packed_weight(kernel, number, &weight, [2, 64], 2), [2, 2, 64]);
            assert_eq!(c, [1.0, -1.0, -1.0, 1.0].map(|sign| sign * 64.0 * 127.0 * size));
        }
        // A first value of -8 sets the scale to 1, and the others are the largest of 4 bits.
        let weight: Vec<_> = (0..64).map(|i| if i % 32 == 0 { -8.0 } else { 7.0 }).collect();
        let c = product(kernel, &a, &packed_weight(kernel, Number::Q4, &weight, [1, 64], 1), [2, 1, 64]);
        assert_eq!(c, [1.0, -1.0].map(|sign| sign * 2.0 * 127.0 * (31.0 * 7.0 - 8.0)));
    }
}

#[test]
fn integer_rows_keep_their_zeros_their_size_and_their_faults() {
    let (n, k, weight) = (9, 70, plain::noise(9 * 70, 1));
    for kernel in variants() {
        let (b, row) = (packed_weight(kernel, Number::Q8, &weight, [n, k], n), plain::noise(k, 2));
        let mut a = [1.0, 0.0, 2f32.powi(-70), 2f32.powi(70), 1.0, 1.0, 1.0]
            .map(|factor| row.iter().map(|x| factor * x).collect::<Vec<_>>());
        (a[4][3], a[5][69], a[6][40]) = (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
        let c = product(kernel, &a.concat(), &b, [7, n, k]);
        for (i, factor) in [(1, 0.0), (2, 2f32.powi(-70)), (3, 2f32.powi(70))] {
            assert!((0..n).all(|j| c[j].is_normal() && c[i * n + j] == factor * c[j]), "{kernel}, row {i}");
        }
        assert!(c[4 * n..].iter().all(|value| value.is_nan()), "{kernel}");
    }
}

#[test]
fn integer_panels_serve_only_their_own_instructions() {
    for variants in kernels().into_iter().map(integer_variants).filter(|variants| variants.len() > 1) {
        let (b, mut c) = (packed_weight(variants[0], Number::Q8, &[1.0; 32], [1, 32], 1), [0.0]);
        let product = Matmul::new(MatRef::new(&[1f32; 32], 1, 32).unwrap(), &b).kernel(variants[1]);
        assert!(matches!(product.run(MatMut::new(&mut c, 1, 1).unwrap()), Err(Error::Unsupported(_))));
    }
}
