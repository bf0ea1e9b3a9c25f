//! Every type of GGUF block, with random bits in all its fields, against the plain twin.

mod common;

use common::{Dice, assert_close, at_any_thread_count, kernels, nans};
use tilegrad_native::internal::{self, Number, integer_instructions, integer_variants, rounding_to_int8};
use tilegrad_native::{MatMut, MatRef, Matmul, Operand, PackedMatrix, f16, plain};

/// Only their scales are chosen: of either sign, and some subnormal. A tenth of the blocks have every other bit set,
/// which makes the largest sums.
fn random_blocks(number: Number, values: usize, dice: &mut Dice) -> Vec<u8> {
    let noise = dice.noise(number.bytes_of(values as u64) as usize);
    let mut bytes: Vec<_> = noise.iter().map(|value| (128.0 * (value + 1.0)) as u8).collect();
    for block in bytes.chunks_mut(number.block_bytes()) {
        if dice.below(10) == 0 {
            block.fill(255);
        }
        let [scale, minimum] =
            [(); 2].map(|()| f16::from_f32(dice.pick(&[2e-3, 1e-3, 3e-5]) * dice.noise(2)[1]).to_le_bytes());
        match number {
            Number::Fp4 => block[0] = 118 + dice.below(8) as u8,
            Number::Q6K => block[208..].copy_from_slice(&scale),
            Number::Q8 | Number::Q4 | Number::Q5_0 => block[..2].copy_from_slice(&scale),
            _ => block[..4].copy_from_slice([scale, minimum].as_flattened()),
        }
    }
    bytes
}

#[test]
fn low_precision_blocks_keep_their_bytes_and_multiply_as_their_values() {
    for (kernel, number) in kernels()
        .into_iter()
        .flat_map(integer_variants)
        .flat_map(|kernel| Number::BLOCKED.map(|number| (kernel, number)))
    {
        // The last is deeper than a slice of k.
        for (m, outputs, least_inputs) in [(1, 37, 96), (9, 70, 32), (5, 3, 1000), (2, 9, 4100usize)] {
            let (inputs, dice) = (least_inputs.next_multiple_of(number.block_len()), &mut Dice(m as u64));
            let (bytes, what) =
                (random_blocks(number, outputs * inputs, dice), (integer_instructions(kernel), number, m));
            let (values, mut packed) =
                (plain::values_of(number, &bytes), PackedMatrix::zeroed(inputs, outputs, number, kernel).unwrap());
            let (first, rest) = bytes.split_at(2 * bytes.len() / outputs);
            packed.write_blocks(2, rest).and(packed.write_blocks(0, first)).unwrap();

            let (mut copy, mut decoded, mut row) = (vec![1; bytes.len()], nans(values.len()), nans(inputs - 5));
            packed.read_blocks(0, &mut copy).unwrap();
            internal::decode_bytes(kernel, number, &mut decoded, &bytes).unwrap();
            Operand::from(&packed).t().read(kernel, &mut row, outputs - 1, 5);
            assert!(copy == bytes && decoded == values && values.ends_with(&row), "{what:?}");

            // Whole 127ths, with a 1 in each run, survive rounding to 8 bits. The first row is as large as can be.
            let whole =
                |(i, x): (usize, &f32)| if i % 32 == 0 || i < inputs { 1.0 } else { (x * 127.0).round() / 127.0 };
            let (x, d_out) =
                (Vec::from_iter(dice.noise(m * inputs).iter().enumerate().map(whole)), dice.noise(m * outputs));
            let product = |kernel, a: &[f32], b: Operand, n: usize| {
                let (a, mut c) = (MatRef::new(a, m, a.len() / m).unwrap(), nans(m * n));
                Matmul::new(a, b).kernel(kernel).run(MatMut::new(&mut c, m, n).unwrap()).unwrap();
                c
            };
            let [in_f32, in_int8, backward] = at_any_thread_count(|| {
                let [in_f32, in_int8] =
                    [kernel, rounding_to_int8(kernel)].map(|kernel| product(kernel, &x, (&packed).into(), outputs));
                [in_f32, in_int8, product(kernel, &d_out, Operand::from(&packed).t(), inputs)]
            });
            let weight = |output: usize, input: usize| f64::from(values[output * inputs + input]);
            let forward = plain::matmul(m, outputs, inputs, |i, p| x[i * inputs + p].into(), |p, j| weight(j, p));
            [in_f32, in_int8].iter().for_each(|actual| assert_close(actual, &forward, what));
            assert_close(
                &backward,
                &plain::matmul(m, inputs, outputs, |i, p| d_out[i * outputs + p].into(), weight),
                what,
            );
        }
    }
}

/// A run that resumes on another machine rounds its base again there.
#[test]
fn every_kernel_rounds_to_the_same_blocks() {
    let values = Vec::from_iter(plain::noise(5 * 256, 1).iter().map(|value| value * value * value + 0.1));
    let portable = tilegrad_native::Kernel::named("portable").unwrap();
    for number in Number::BLOCKED {
        let blocks = |kernel| {
            let mut blocks = vec![1; number.bytes_of(values.len() as u64) as usize];
            internal::encode(kernel, number, &mut blocks, &values).unwrap();
            blocks
        };
        assert!(kernels().into_iter().all(|kernel| blocks(kernel) == blocks(portable)), "{number:?}");
    }
}
