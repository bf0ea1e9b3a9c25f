//! The matmul against its plain twin: every kernel, layout, number type and epilogue.

mod common;

use common::{Dice, assert_close, at_any_thread_count, kernels, nans, packed_weight};
use tilegrad_native::internal as native;
use tilegrad_native::internal::{self, Number as Stored};
use tilegrad_native::{
    Activation, Error, Kernel, MatMut, MatRef, Matmul, Operand, PackedMatrix, Position, bf16, f16, plain,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Number {
    F32,
    F16,
    Bf16,
}

#[derive(Clone, Copy, Debug)]
enum Layout {
    Rows,
    Columns,
    Scattered,
}

/// A matrix in all three types, with NaN in every gap, that ends where its memory ends.
struct Matrix {
    number: Number,
    shape: [usize; 4],
    offset: usize,
    values: (Vec<f32>, Vec<f16>, Vec<bf16>),
}

impl Matrix {
    fn new(dice: &mut Dice, rows: usize, cols: usize, number: Number, layout: Layout) -> Self {
        let (gap, offset) = (dice.pick(&[0, 0, 1, 6]), dice.below(2));
        let (row_stride, col_stride) = match layout {
            Layout::Rows => (cols + gap, 1),
            Layout::Columns => (1, rows + gap),
            Layout::Scattered => (2 * cols + gap, 2),
        };
        let mut values =
            nans(offset + if rows * cols == 0 { 0 } else { (rows - 1) * row_stride + (cols - 1) * col_stride + 1 });
        for (index, value) in dice.noise(rows * cols).into_iter().enumerate() {
            values[offset + index / cols * row_stride + index % cols * col_stride] = match number {
                Number::F32 => value,
                Number::F16 => f16::from_f32(value).to_f32(),
                Number::Bf16 => bf16::from_f32(value).to_f32(),
            };
        }
        let halves =
            (values.iter().copied().map(f16::from_f32).collect(), values.iter().copied().map(bf16::from_f32).collect());
        Self { number, shape: [rows, cols, row_stride, col_stride], offset, values: (values, halves.0, halves.1) }
    }

    fn view(&self) -> MatRef<'_> {
        let [rows, cols, row_stride, col_stride] = self.shape;
        match self.number {
            Number::F32 => MatRef::strided(&self.values.0[self.offset..], rows, cols, row_stride, col_stride),
            Number::F16 => MatRef::strided(&self.values.1[self.offset..], rows, cols, row_stride, col_stride),
            Number::Bf16 => MatRef::strided(&self.values.2[self.offset..], rows, cols, row_stride, col_stride),
        }
        .unwrap()
    }

    fn at(&self, row: usize, col: usize) -> f64 {
        self.values.0[self.offset + row * self.shape[2] + col * self.shape[3]].into()
    }
}

/// One product, with layouts, scaling and epilogue drawn from `seed`.
fn check(kernel: Kernel, [m, n, k]: [usize; 3], numbers: [Number; 2], seed: u64) {
    let dice = &mut Dice(seed << 16);
    let layouts =
        [(); 2].map(|()| dice.pick(&[Layout::Rows, Layout::Rows, Layout::Columns, Layout::Columns, Layout::Scattered]));
    let (a, b) = (Matrix::new(dice, m, k, numbers[0], layouts[0]), Matrix::new(dice, k, n, numbers[1], layouts[1]));
    let (alpha, beta) = dice.pick(&[(1.0, 0.0), (1.0, 0.0), (1.0, 1.0), (-0.5, 0.0), (0.25, 2.0)]);
    let packed = (dice.below(4) == 0 && (numbers[0] == numbers[1] || numbers[1] == Number::F32))
        .then(|| PackedMatrix::new(b.view(), kernel).unwrap());
    let activation =
        dice.pick(&[None, None, None, Some(Activation::Relu), Some(Activation::GeluTanh), Some(Activation::GeluErf)]);
    let (bias, other, stride) =
        (dice.noise(n), Matrix::new(dice, m, n, Number::F32, Layout::Rows), n + dice.pick(&[0, 3]));
    let start = if beta == 0.0 { nans(m * stride) } else { dice.noise(m * stride) };
    let what = (kernel, [m, n, k], numbers, layouts, alpha, beta, packed.is_some(), activation, seed);

    let [c, kept] = at_any_thread_count(|| {
        let (mut c, mut kept) = (start.clone(), nans(m * n));
        let closure = |at: Position, values: &mut [f32]| {
            (at.col..).zip(values).for_each(|(col, value)| *value += ((at.row + 2 * col) % 3) as f32)
        };
        let product =
            packed.as_ref().map_or_else(|| Matmul::new(a.view(), b.view()), |packed| Matmul::new(a.view(), packed));
        let mut product = product.kernel(kernel).alpha(alpha).beta(beta);
        if let Some(activation) = activation {
            product =
                product.bias(&bias).activation(activation).keep_pre_activation(MatMut::new(&mut kept, m, n).unwrap());
            product = product.activation_gradient(activation, other.view()).residual(other.view()).then(&closure);
        }
        product.run(MatMut::strided(&mut c, m, n, stride).unwrap()).unwrap();
        [c, kept]
    });

    let mut expected = plain::matmul(m, n, k, |i, p| a.at(i, p), |p, j| b.at(p, j));
    let positions = || (0..m).flat_map(|i| (0..n).map(move |j| (i, j)));
    for (value, (i, j)) in expected.iter_mut().zip(positions()) {
        let before = if beta == 0.0 { 0.0 } else { beta * start[i * stride + j] };
        *value = f64::from(alpha) * *value + f64::from(before) + activation.map_or(0.0, |_| bias[j].into());
    }
    if let Some(activation) = activation {
        assert_close(&kept, &expected, what);
        for (value, (i, j)) in expected.iter_mut().zip(positions()) {
            let slope = plain::activation(activation, other.at(i, j)).1;
            *value = plain::activation(activation, *value).0 * slope + other.at(i, j) + ((i + 2 * j) % 3) as f64;
        }
    }
    assert_close(&positions().map(|(i, j)| c[i * stride + j]).collect::<Vec<_>>(), &expected, what);
    assert!(
        (0..c.len()).all(|at| at % stride < n || c[at].to_bits() == start[at].to_bits()),
        "{what:?} wrote outside C"
    );
}

/// Zero, and each side of every vector, tile and panel.
const EDGES: [usize; 27] =
    [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 23, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 97];

#[test]
fn f32_around_every_tile_edge() {
    for kernel in kernels() {
        let dice = &mut Dice(1);
        for (seed, edge) in (0..).zip(EDGES.repeat(9)) {
            let mut sizes = [(); 3].map(|()| dice.pick(&EDGES));
            sizes[seed as usize / EDGES.len() % 3] = edge;
            check(kernel, sizes, [Number::F32; 2], seed);
        }
    }
}

#[test]
fn every_pair_of_number_types() {
    let numbers = [Number::F32, Number::F16, Number::Bf16];
    for kernel in kernels() {
        let dice = &mut Dice(2);
        for seed in 0..135 {
            check(kernel, [(); 3].map(|()| dice.pick(&EDGES)), [numbers[seed % 3], numbers[seed / 3 % 3]], seed as u64);
        }
        // Large enough for a matrix unit, with every remainder of its unrolled loop.
        for (seed, k) in (0..).zip((32..41).cycle().take(27)) {
            check(
                kernel,
                [dice.pick(&[32, 33, 64]), dice.pick(&[32, 35, 64]), k],
                [numbers[seed as usize / 9]; 2],
                seed,
            );
        }
    }
}

#[test]
fn around_every_cache_block_and_across_threads() {
    let shapes = [
        [33, 33, 383],
        [14, 35, 385],
        [32, 32, 767],
        [33, 34, 769],
        [32, 64, 1601],
        [13, 129, 768],
        [32, 530, 700],
        [130, 150, 99],
        [47, 17, 65],
        [49, 33, 64],
        [97, 470, 70],
        [1, 700, 300],
        [4, 300, 700],
        [700, 3, 300],
        [12, 1030, 130],
        [2, 4200, 40],
        [1, 2, 70_000],
    ];
    for kernel in kernels() {
        for (seed, sizes) in (0..).zip(shapes) {
            check(kernel, sizes, [Number::F32; 2], seed);
            check(kernel, sizes, [if seed % 2 == 0 { Number::Bf16 } else { Number::F16 }; 2], seed + 100);
        }
    }
    assert!(
        !kernels().iter().any(|kernel| kernel.name() == "amx")
            || cfg!(target_os = "macos")
            || amx_model::instructions_run() > 0
    );
}

/// `values` as `number`, in memory aligned as f32 is.
fn encode(kernel: Kernel, number: Stored, values: &[f32]) -> Vec<f32> {
    let mut bytes = vec![0; number.bytes_of(values.len() as u64) as usize];
    internal::encode(kernel, number, &mut bytes, values).unwrap();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

#[test]
fn low_precision_weights_and_rounding_to_bf16() {
    let shapes = [
        [1, 3, 32],
        [1, 70, 96],
        [4, 33, 1024],
        [5, 17, 64],
        [33, 45, 32],
        [35, 33, 800],
        [40, 1100, 32],
        [32, 32, 33],
        [3, 5, 1],
        [9, 7, 771],
    ];
    let numbers = [Stored::F32, Stored::Bf16, Stored::Q8, Stored::Q4];
    for (kernel, rounds) in kernels().into_iter().flat_map(|kernel| [(kernel, false), (kernel, true)]) {
        for ([m, outputs, inputs], number) in shapes.into_iter().flat_map(|sizes| numbers.map(|number| (sizes, number)))
        {
            if number.is_blocked() && inputs % 32 != 0 {
                continue;
            }
            let (weight, what) = (plain::noise(outputs * inputs, 1), (kernel, rounds, [m, outputs, inputs], number));
            let (words, stored) = (encode(kernel, number, &weight), plain::stored_as(number, &weight));
            let (view, mut decoded) = (internal::encoded(&words, number, outputs, inputs), nans(stored.len()));
            if let Ok(view) = view {
                internal::decode(kernel, &mut decoded, view).unwrap();
                assert!(decoded == stored, "{what:?}");
            }
            let packed = number.is_blocked().then(|| packed_weight(kernel, number, &weight, [outputs, inputs], 64));
            let weight = packed.as_ref().map_or_else(|| view.unwrap().into(), |packed| Operand::from(packed).t());

            // Whole 127ths, with a 1 in each block, survive decoding's own rounding to 8 bits.
            let input = |count| {
                plain::noise(count, 2)
                    .iter()
                    .enumerate()
                    .map(|(i, x)| if i % 32 == 0 { 1.0 } else { (x * 127.0).round() / 127.0 })
                    .collect::<Vec<_>>()
            };
            let (x, d_out) = (input(m * inputs), input(m * outputs));
            let [forward, backward, gradient] = at_any_thread_count(|| {
                let (x, d_out) = (MatRef::new(&x, m, inputs).unwrap(), MatRef::new(&d_out, m, outputs).unwrap());
                [(x, weight.t(), outputs), (d_out, weight, inputs), (d_out.t(), x.into(), inputs)].map(|(a, b, n)| {
                    let (mut c, kernel) =
                        (nans(a.rows() * n), if rounds { internal::rounding_to_bf16(kernel) } else { kernel });
                    Matmul::new(a, b).kernel(kernel).run(MatMut::new(&mut c, a.rows(), n).unwrap()).unwrap();
                    c
                })
            });
            let [x, d_out, weight] = [x, d_out, stored].map(|values| {
                plain::widen(&plain::stored_as(if rounds { Stored::Bf16 } else { Stored::F32 }, &values))
            });
            assert_close(
                &forward,
                &plain::matmul(m, outputs, inputs, |i, p| x[i * inputs + p], |p, j| weight[j * inputs + p]),
                what,
            );
            assert_close(
                &backward,
                &plain::matmul(m, inputs, outputs, |i, p| d_out[i * outputs + p], |p, j| weight[p * inputs + j]),
                what,
            );
            assert_close(
                &gradient,
                &plain::matmul(outputs, inputs, m, |i, p| d_out[p * outputs + i], |p, j| x[p * inputs + j]),
                what,
            );
        }
    }
}

#[test]
fn batches_repeat_a_lone_operand_and_may_lie_side_by_side() {
    let ([m, n, k], count) = ([33, 34, 35], 3);
    let (a, b) = (plain::noise(count * m * k, 1), plain::noise(k * n, 2));
    for kernel in kernels() {
        let [c] = at_any_thread_count(|| {
            let mut c = nans(m * count * n);
            let a = MatRef::new(&a, m, k).unwrap().batched(count, m * k).unwrap();
            let side_by_side = MatMut::strided(&mut c, m, n, count * n).unwrap().batched(count, n).unwrap();
            let add_batch =
                |at: Position, values: &mut [f32]| values.iter_mut().for_each(|value| *value += at.batch as f32);
            Matmul::new(a, MatRef::new(&b, k, n).unwrap()).kernel(kernel).then(&add_batch).run(side_by_side).unwrap();
            [c]
        });
        let rows = plain::matmul(
            m * count,
            n,
            k,
            |i, p| a[(i % count * m + i / count) * k + p].into(),
            |p, j| b[p * n + j].into(),
        );
        assert_close(
            &c,
            &rows.iter().enumerate().map(|(at, value)| value + (at / n % count) as f64).collect::<Vec<_>>(),
            kernel,
        );
    }
}

#[test]
fn a_closure_may_run_a_product_of_its_own() {
    let ones = vec![1.0f32; 40 * 40];
    let square = MatRef::new(&ones, 40, 40).unwrap();
    for kernel in kernels() {
        let nested = |_: Position, values: &mut [f32]| {
            let mut inner = nans(40 * 40);
            Matmul::new(square, square)
                .kernel(kernel)
                .alpha(2.0)
                .run(MatMut::new(&mut inner, 40, 40).unwrap())
                .unwrap();
            values.iter_mut().for_each(|value| *value += inner[77]);
        };
        let mut c = nans(40 * 40);
        Matmul::new(square, square).kernel(kernel).then(&nested).run(MatMut::new(&mut c, 40, 40).unwrap()).unwrap();
        assert!(c.iter().all(|&value| value == 120.0));
    }
}

#[test]
fn misuse_gets_a_typed_error_and_writes_nothing() {
    let (data, mut out) = ([1.0f32; 12], [7.0; 12]);
    let view = |rows, cols| MatRef::new(&data, rows, cols).unwrap();
    assert_eq!(MatRef::new(&data, 4, 4).unwrap_err(), Error::OutOfBounds { needed: 16, len: 12 });
    assert!(matches!(MatRef::strided(&data, usize::MAX, 2, usize::MAX, 1), Err(Error::OutOfBounds { .. })));
    assert!(matches!(view(2, 3).batched(3, 6), Err(Error::OutOfBounds { .. })));
    assert_eq!(MatMut::strided(&mut out, 2, 3, 2).unwrap_err(), Error::Overlap);
    assert_eq!(MatMut::new(&mut out, 2, 3).unwrap().batched(2, 4).unwrap_err(), Error::Overlap);
    let mut run = |product: Matmul, rows, cols| product.run(MatMut::new(&mut out, rows, cols).unwrap()).unwrap_err();
    assert!(matches!(run(Matmul::new(view(2, 3), view(4, 3)), 2, 3), Error::Shape { expected: 3, actual: 4, .. }));
    assert!(matches!(run(Matmul::new(view(2, 3), view(3, 4)), 2, 3), Error::Shape { expected: 4, actual: 3, .. }));
    assert!(matches!(run(Matmul::new(view(2, 3), view(3, 4)).bias(&[0.0]), 2, 4), Error::Shape { .. }));
    assert!(matches!(run(Matmul::new(view(2, 3), view(3, 4)).residual(view(4, 2).t()), 2, 4), Error::Unsupported(_)));
    assert_eq!(out, [7.0; 12]);
    assert!(Kernel::named("quantum").unwrap_err().to_string().contains("the available ones are portable"));
}

/// A tall matrix's transpose times another, where either is narrow, and more columns than one task takes.
#[test]
fn thin_weight_gradients() {
    for kernel in kernels() {
        for (case, [narrow, wide, k]) in
            [[1, 65, 65], [8, 131, 200], [13, 1100, 70], [32, 70, 129]].into_iter().enumerate()
        {
            for [m, n] in [[narrow, wide], [wide, narrow]] {
                let (a, b, beta) = (plain::noise(k * m, 1), plain::noise(k * n, 2), (case % 2) as f32);
                let [c] = at_any_thread_count(|| {
                    let mut c = if beta == 0.0 { nans(m * n) } else { vec![3.0; m * n] };
                    let product = Matmul::new(MatRef::new(&a, k, m).unwrap().t(), MatRef::new(&b, k, n).unwrap());
                    product.kernel(kernel).alpha(0.5).beta(beta).run(MatMut::new(&mut c, m, n).unwrap()).unwrap();
                    [c]
                });
                let product = plain::matmul(m, n, k, |i, p| a[p * m + i].into(), |p, j| b[p * n + j].into());
                let expected: Vec<_> = product.iter().map(|sum| 0.5 * sum + 3.0 * f64::from(beta)).collect();
                assert_close(&c, &expected, (kernel, m, n, k));
            }
        }
    }
}

/// One copy of a weight [outputs, inputs], packed a few rows at a time, serves both passes, with or without LoRA's term.
#[test]
fn a_packed_weight_multiplies_from_both_sides() {
    let large = [[50, 800, 20], [101, 20, 800], [3, 130, 401]];
    for kernel in kernels() {
        let dice = &mut Dice(7);
        let sizes: Vec<_> = (0..40).map(|_| [(); 3].map(|()| dice.pick(&EDGES))).chain(large).collect();
        for (case, [m, outputs, inputs]) in sizes.into_iter().enumerate() {
            let (weight, part) = (dice.noise(outputs * inputs), dice.pick(&[5, 64, 1000]));
            let packed = packed_weight(kernel, Stored::F32, &weight, [outputs, inputs], part);
            let (mut row, packed) = (nans(inputs), Operand::from(&packed));
            for output in 0..outputs {
                packed.t().read(kernel, &mut row, output, 0);
                assert_eq!(row, weight[output * inputs..][..inputs]);
            }

            let (number, kernel) = match case % 4 {
                3 => (native::Number::Bf16, native::rounding_to_bf16(kernel)),
                _ => (native::Number::F32, kernel),
            };
            let as_taken = |values: &[f32]| plain::widen(&plain::stored_as(number, values));
            for (b, [n, k], strides) in
                [(packed, [outputs, inputs], [1, inputs]), (packed.t(), [inputs, outputs], [inputs, 1])]
            {
                let (rank, (alpha, beta)) =
                    (dice.pick(&[0, 1, 8, 8, 64, 65]), dice.pick(&[(1.0, 0.0), (1.0, 1.0), (0.5, 2.0)]));
                let [a, low, high, start] = [m * k, m * rank, rank * n, m * n].map(|len| dice.noise(len));
                let [c] = at_any_thread_count(|| {
                    let mut c = if beta == 0.0 { nans(m * n) } else { start.clone() };
                    let product = Matmul::new(MatRef::new(&a, m, k).unwrap(), b).kernel(kernel).alpha(alpha).beta(beta);
                    let product =
                        product.plus(MatRef::new(&low, m, rank).unwrap(), MatRef::new(&high, n, rank).unwrap().t());
                    product.run(MatMut::new(&mut c, m, n).unwrap()).unwrap();
                    [c]
                });
                let [a, weight, low, high] = [&a, &weight, &low, &high].map(|values| as_taken(values));
                let main = plain::matmul(m, n, k, |i, p| a[i * k + p], |p, j| weight[p * strides[0] + j * strides[1]]);
                let term = plain::matmul(m, n, rank, |i, r| low[i * rank + r], |r, j| high[j * rank + r]);
                let expected: Vec<_> =
                    (0..m * n).map(|i| f64::from(alpha) * main[i] + term[i] + f64::from(beta * start[i])).collect();
                assert_close(&c, &expected, (kernel, number, [m, n, k], rank, strides));
            }
        }
    }
}

#[test]
fn a_view_that_repeats_one_value_beyond_all_memory_is_not_packed() {
    let (float, half) = ([1f32], [half::bf16::ONE]);
    for (&kernel, shift) in Kernel::available().iter().flat_map(|kernel| (0..9).map(move |shift| (kernel, shift))) {
        let vast = (usize::MAX >> shift).saturating_add(2);
        for (rows, cols) in [(vast, 1), (1, vast), (vast, vast)] {
            for view in [MatRef::strided(&float, rows, cols, 0, 0), MatRef::strided(&half, rows, cols, 0, 0)] {
                assert!(matches!(PackedMatrix::new(view.unwrap(), kernel), Err(Error::OutOfMemory { .. })));
            }
        }
    }
}

/// Generation depends on this: a reply must not change with what is decoded beside it.
#[test]
fn a_planned_row_has_the_same_bits_alone_as_among_others() {
    let dice = &mut Dice(7);
    for (kernel, [m, n, k]) in kernels()
        .into_iter()
        .flat_map(|kernel| [[7, 35, 32], [18, 70, 608], [67, 8, 96], [5, 3, 64]].map(|sizes| (kernel, sizes)))
    {
        let rank = dice.pick(&[1, 8, 20]);
        let [a, b, low_a, low_b] = [m * k, n * k, m * rank, n * rank].map(|count| dice.noise(count));
        let stored = [Stored::F32, Stored::Bf16].map(|number| (number, encode(kernel, number, &b)));
        let views = stored.each_ref().map(|(number, words)| native::encoded(words, *number, n, k).unwrap().t());
        let packed = [Stored::F32, Stored::Q8, Stored::Q4].map(|number| packed_weight(kernel, number, &b, [n, k], n));
        let operands = views.map(Operand::from).into_iter().chain(packed.iter().map(Operand::from));
        let in_int8 = (native::rounding_to_int8(kernel), Operand::from(&packed[1]));
        for (kind, (kernel, b)) in operands.map(|b| (kernel, b)).chain([in_int8]).enumerate() {
            for (planned, has_adapter) in [(1, false), (1, true), (256, false), (256, true)] {
                let rows = |first: usize, count: usize| {
                    let (a, mut c) = (MatRef::new(&a[first * k..][..count * k], count, k).unwrap(), nans(count * n));
                    let mut product = Matmul::new(a, b).kernel(kernel).planned_for(planned);
                    if has_adapter {
                        let low_a = MatRef::new(&low_a[first * rank..][..count * rank], count, rank).unwrap();
                        product = product.plus(low_a, MatRef::new(&low_b, n, rank).unwrap().t());
                    }
                    product.run(MatMut::new(&mut c, count, n).unwrap()).unwrap();
                    c
                };
                let together = rows(0, m);
                for (first, count) in [(0, 1), (m - 1, 1), (1, 4)] {
                    let case = (kernel, [m, n, k], kind, planned, has_adapter, first);
                    assert!(rows(first, count) == together[first * n..][..count * n], "{case:?}");
                }
            }
        }
    }
}
