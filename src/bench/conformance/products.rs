//! The checks of the operations that are made of matrix products.

use super::Suite;
use crate::backend::{
    Activation, Form, HeadLoss, Lookup, LossWorkspace, Memory, Number, Output, Product, Role, Then, Totals,
};
use crate::{Precision, Result};
use tilegrad_native::{Kernel, internal as native, plain};

fn rows_of(ids: &[u32]) -> native::Lookup<'_> {
    native::Lookup { ids, scale: 1.0, padding: None }
}

impl Suite<'_> {
    pub(super) async fn matmul(&mut self) -> Result<()> {
        // A vector, a few rows, ragged tiles, whole tiles, thin results, and depths that a GPU splits.
        let shapes = [
            [1, 1, 1],
            [1, 70, 44],
            [1, 37, 259],
            [3, 130, 36],
            [33, 65, 35],
            [68, 132, 40],
            [64, 64, 32],
            [9, 7, 1100],
            [130, 3, 17],
            [21, 135, 1031],
        ];
        for (case, (sizes, form)) in
            shapes.into_iter().flat_map(|sizes| Form::ALL.map(|form| (sizes, form))).enumerate()
        {
            let ([m, n, k], [a, b]) = (sizes, form.operand_shapes(sizes));
            let (a, b) = (self.random(a.0, a.1, 1.0)?, self.parameter(b.0, b.1, 1.0)?);
            let a_at = |i, p| a.values[if form == Form::WeightGradient { p * m + i } else { i * k + p }];
            let b_at = |p, j| b.values[if form == Form::Forward { j * k + p } else { p * n + j }];
            let product = plain::matmul(m, n, k, a_at, b_at);
            let mut out = if form == Form::WeightGradient {
                self.gradient(m, n, case % 2 == 1)
            } else {
                self.target(m, n, case % 2 == 1)
            }?;
            self.backend.matmul(out.output(), Product::new(form, &a.tensor, &b.tensor))?;
            self.expect_in("matmul", &out, &product).await?;
            if !self.is_thorough && ![35, 1031].contains(&k) {
                continue;
            }
            if form == Form::WeightGradient {
                let (mut out, mut sums) = (self.gradient(m, n, case % 2 == 0)?, self.gradient(1, m, case % 2 == 0)?);
                let then = Then::SumColumns(&mut sums.tensor);
                self.backend.matmul(out.output(), Product { then, ..Product::new(form, &a.tensor, &b.tensor) })?;
                self.expect_in("matmul", &out, &product).await?;
                self.expect_in("bias gradient", &sums, &plain::column_sums(&a.values, m)).await?;
            }

            let (bias, other) = (self.random(1, n, 1.0)?, self.random(m, n, 3.0)?);
            let (mut out, mut kept) = (self.target(m, n, case % 5 == 0)?, self.blank(m, n)?);
            let linear = out.plus_before(
                &product.iter().enumerate().map(|(i, sum)| 0.5 * sum + bias.values[i % n]).collect::<Vec<_>>(),
            );
            // Each epilogue goes with the form that a model gives it, since a GPU compiles a kernel for each pair.
            let keeps = form == Form::Forward && case % 2 == 0;
            let (then, finish): (_, &dyn Fn(usize) -> f64) = match form {
                Form::Forward if keeps => (Then::Activate(Activation::GeluTanh, Some(&mut kept)), &|i| {
                    plain::activation(Activation::GeluTanh, linear[i]).0
                }),
                Form::InputGradient => (Then::Slope(Activation::GeluTanh, &other.tensor), &|i| {
                    linear[i] * plain::activation(Activation::GeluTanh, other.values[i]).1
                }),
                Form::Forward => (Then::AddTo(&other.tensor), &|i| linear[i] + other.values[i]),
                Form::WeightGradient => (Then::Nothing, &|i| linear[i]),
            };
            self.backend.matmul(
                out.output(),
                Product { scale: 0.5, bias: Some(&bias.tensor), then, ..Product::new(form, &a.tensor, &b.tensor) },
            )?;
            self.expect("matmul epilogue", &out.tensor, &(0..m * n).map(finish).collect::<Vec<_>>()).await?;
            if keeps {
                self.expect("matmul epilogue", &kept, &linear).await?;
            }
            let mut sums = self.target(1, a.tensor.cols(), case % 2 == 0)?;
            self.backend.column_sums(sums.output(), &a.tensor)?;
            self.expect_in("bias gradient", &sums, &plain::column_sums(&a.values, a.tensor.cols())).await?;
        }
        Ok(())
    }

    /// As a table, and in both passes with an adapter's product riding along.
    pub(super) async fn frozen_weights_and_adapters(&mut self) -> Result<()> {
        for (m, outputs, inputs, rank) in [(1, 70, 37, 3), (39, 131, 67, 8), (7, 5, 3, 65)] {
            let (weight, (ids, rows), mut found) =
                (self.frozen(outputs, inputs)?, self.ids(5, outputs)?, self.blank(5, inputs)?);
            self.backend.embedding(Output::overwrite(&mut found), &weight.tensor, Lookup::of(&ids))?;
            self.expect("frozen weights", &weight.tensor, &weight.values).await?;
            self.expect("frozen weights", &found, &plain::embedding(&weight.values, rows_of(&rows), inputs)).await?;
            for (form, n, k) in [(Form::Forward, outputs, inputs), (Form::InputGradient, inputs, outputs)] {
                let [_, high] = form.operand_shapes([m, n, rank]);
                let (a, low, high) =
                    (self.random(m, k, 1.0)?, self.random(m, rank, 1.0)?, self.parameter(high.0, high.1, 1.0)?);
                let product = |a: &[f64], b: &[f64], k: usize| {
                    plain::matmul(
                        m,
                        n,
                        k,
                        |i, p| a[i * k + p],
                        |p, j| b[if form == Form::Forward { j * k + p } else { p * n + j }],
                    )
                };
                let terms =
                    product(&a.values, &weight.values, k).into_iter().zip(product(&low.values, &high.values, rank));
                let (mut out, low_rank) =
                    (self.target(m, n, form == Form::InputGradient)?, Some([&low.tensor, &high.tensor]));
                self.backend
                    .matmul(out.output(), Product { low_rank, ..Product::new(form, &a.tensor, &weight.tensor) })?;
                self.expect_in(
                    "frozen weights",
                    &out,
                    &terms.map(|(base, adapter)| base + adapter).collect::<Vec<_>>(),
                )
                .await?;
            }
        }
        Ok(())
    }

    pub(super) async fn low_precision_weights(&mut self, numbers: &[Number]) -> Result<()> {
        for &number in numbers {
            let (outputs, inputs) = (37, 96.max(2 * number.block_len()));
            // Off centre, so that blocks have minima to speak of.
            let values =
                Vec::from_iter(self.noise(outputs * inputs, 1.0).iter().map(|value| value * value * value - 0.1));
            let (mut weight, stored) = (
                Memory::allocating(self.backend).parameter(outputs, inputs, number)?,
                plain::stored_as(number, &values),
            );
            // Some rows go as values, and the others as a file has them.
            let mut bytes = vec![0; weight.bytes() as usize];
            native::encode(Kernel::best(), number, &mut bytes, &values)?;
            self.backend.write(&mut weight, 0, &values[..5 * inputs])?;
            self.backend.write_encoded(&mut weight, 5, &bytes[bytes.len() / outputs * 5..])?;
            let is_unchanged = self.backend.read_all_encoded(&weight).await? == bytes;
            self.record("low-precision weights", if is_unchanged { 0.0 } else { f64::INFINITY });
            let (exact, (ids, rows), mut found) =
                (plain::widen(&stored), self.ids(5, outputs)?, self.blank(5, inputs)?);
            self.backend.embedding(Output::overwrite(&mut found), &weight, Lookup::of(&ids))?;
            self.expect("low-precision weights", &weight, &exact).await?;
            self.expect("low-precision weights", &found, &plain::embedding(&exact, rows_of(&rows), inputs)).await?;
            for (m, form) in [(1, Form::Forward), (33, Form::Forward), (33, Form::InputGradient)] {
                let [n, k] = if form == Form::Forward { [outputs, inputs] } else { [inputs, outputs] };
                let a = self.whole_steps(m, k);
                let (a, mut out) = (self.known(m, k, &a)?, self.blank(m, n)?);
                let b = plain::widen(&plain::stored_as(
                    if self.takes_f16 && m > 1 { Number::F16 } else { Number::F32 },
                    &stored,
                ));
                self.backend.matmul(Output::overwrite(&mut out), Product::new(form, &a.tensor, &weight))?;
                let b_at = |p, j| b[if form == Form::Forward { j * k + p } else { p * n + j }];
                self.expect("low-precision weights", &out, &plain::matmul(m, n, k, |i, p| a.values[i * k + p], b_at))
                    .await?;
            }
        }
        Ok(())
    }

    /// In f16: each operand of each form is flagged for what it is, from just beyond the largest value, and clamped.
    pub(super) async fn overflows(&mut self) -> Result<()> {
        let cases = Form::ALL.into_iter().flat_map(|form| [(form, 0), (form, 1)]).filter(|_| self.takes_f16);
        for (form, which) in cases.collect::<Vec<_>>() {
            for (value, is_beyond) in [(-65505.0, true), (f32::NAN, true), (f32::INFINITY, true), (65504.0, false)] {
                let [mut a, mut b] = [(); 2].map(|()| vec![0.0; 36 * 36]);
                // On the diagonals, which every form multiplies together.
                (a[37 * 35], b[37 * 35]) = if which == 0 { (value, 1.0) } else { (1.0, value) };
                let (a, b, mut out) = (self.known(36, 36, &a)?, self.known(36, 36, &b)?, self.blank(36, 36)?);
                let (mut totals, mut expected) = (Totals::default(), vec![0.0; 36 * 36]);
                self.backend.matmul(Output::overwrite(&mut out), Product::new(form, &a.tensor, &b.tensor))?;
                self.backend.read_totals(&mut totals, [&out; 2]).await?;
                let is_gradient = which == 0 && form != Form::Forward;
                let is_right = [totals.gradient_overflowed, totals.operand_overflowed]
                    == [is_beyond && is_gradient, is_beyond && !is_gradient];
                self.record("f16 overflows", if is_right { 0.0 } else { f64::INFINITY });
                expected[37 * 35] = 65504f64.copysign(value.into());
                self.expect("f16 overflows", &out, &expected).await?;
            }
        }
        Ok(())
    }

    /// Both passes through a frozen weight, on a device that rounds to int8.
    pub(super) async fn integer_products(&mut self) -> Result<()> {
        let Some(in_int8) = self.backend.rounding_to(Precision::Int8)? else { return Ok(()) };
        let (m, outputs, inputs) = (11, 37, 96);
        let mut weight = self.frozen(outputs, inputs)?;
        Memory::allocating(self.backend).int8_copies(&mut weight.tensor, true)?;
        let forward = plain::stored_as(Number::Q8, &Vec::from_iter(weight.values.iter().map(|&value| value as f32)));
        let column = |j: usize| Vec::from_iter(forward.iter().skip(j).step_by(inputs).copied());
        let backward: Vec<_> = (0..inputs).flat_map(|j| plain::stored_as(Number::Q8, &column(j))).collect();
        for (form, b, [n, k]) in
            [(Form::Forward, &forward, [outputs, inputs]), (Form::InputGradient, &backward, [inputs, outputs])]
        {
            let values = self.whole_steps(m, k);
            let (a, mut out) = (self.known(m, k, &values)?, self.blank(m, n)?);
            in_int8.matmul(Output::overwrite(&mut out), Product::new(form, &a.tensor, &weight.tensor))?;
            let expected = plain::matmul(m, n, k, |i, p| a.values[i * k + p], |p, j| b[j * k + p].into());
            self.expect("int8 products", &out, &expected).await?;
        }
        Ok(())
    }

    /// Whole 64ths, up to 127 in each block, which survive rounding to 8 bits.
    fn whole_steps(&mut self, rows: usize, cols: usize) -> Vec<f32> {
        let step = |(i, x): (usize, f32)| if (i % cols).is_multiple_of(32) { 127.0 } else { x.round() } / 64.0;
        self.noise(rows * cols, 127.0).into_iter().enumerate().map(step).collect()
    }

    /// Each value on its own scale, out to where some GPUs' tanh fails.
    pub(super) async fn activations(&mut self) -> Result<()> {
        let largest = if self.takes_f16 { 65504.0 } else { 1e30 };
        let inputs =
            [0.0, 1.0 / 1024.0, 0.75, 2.5, 5.0, 10.0, 13.5, 44.0, 100.0, 1e4, largest].map(|x| [x, -x]).concat();
        let count = inputs.len();
        let (x, column) = (self.known(1, count, &inputs)?, self.known(count, 1, &inputs)?);
        let (ones, one) = (self.known(count, 1, &vec![1.0; count])?, self.known(1, 1, &[1.0])?);
        for activation in
            [Activation::Relu, Activation::GeluTanh, Activation::GeluErf, Activation::Sigmoid, Activation::Silu]
        {
            let (mut values, mut slopes) = (self.blank(1, count)?, self.blank(1, count)?);
            let times_one = |b, then| Product { then, ..Product::new(Form::Forward, &one.tensor, b) };
            self.backend
                .matmul(Output::overwrite(&mut values), times_one(&column.tensor, Then::Activate(activation, None)))?;
            self.backend
                .matmul(Output::overwrite(&mut slopes), times_one(&ones.tensor, Then::Slope(activation, &x.tensor)))?;
            let (values, slopes) = (self.backend.read_all(&values).await?, self.backend.read_all(&slopes).await?);
            for (i, &x) in x.values.iter().enumerate() {
                let (value, slope) = plain::activation(activation, x);
                self.record(
                    "activation",
                    plain::error(&values[i..=i], &[value]).max(plain::error(&slopes[i..=i], &[slope])),
                );
            }
        }
        Ok(())
    }

    pub(super) async fn head_loss(&mut self) -> Result<()> {
        // Chunks of one token, a ragged last chunk with a fully masked first one, logits in the hundreds, and a cap.
        for (case, (tokens, width, vocabulary, chunk, spread)) in
            [(3, 5, 1, 1, 1.0), (37, 36, 101, 16, 1.0), (6, 12, 2500, 6, 1.0), (5, 8, 70, 2, 9.0), (5, 8, 1100, 3, 2.0)]
                .into_iter()
                .enumerate()
        {
            let (hidden, head) = (self.random(tokens, width, spread)?, self.parameter(vocabulary, width, spread)?);
            let weights: Vec<_> = (0..tokens)
                .map(|i| if chunk == 16 && i < 16 { 0.0 } else { (1 + i % 3) as f32 / (tokens as f32 * spread) })
                .collect();
            let ((targets, ids), weights) = (self.ids(tokens, vocabulary)?, self.known(tokens, 1, &weights)?);
            let cap = (case == 4).then_some(3.0);
            let [losses, expected_d_hidden, expected_d_head] =
                plain::head_loss(&hidden.values, &head.values, vocabulary, &ids, &weights.values, cap);
            let budget = chunk * vocabulary.next_multiple_of(64) * 4;
            let mut workspace =
                LossWorkspace::new(&mut Memory::allocating(self.backend), tokens, vocabulary, budget, Role::Parameter)?;
            // f16 does not hold the logits' gradient exactly, and the tolerance stays.
            for backward in [!self.takes_f16, false] {
                let (mut total, mut d_head) =
                    (self.target(1, 1, case % 2 == 0)?, self.gradient(vocabulary, width, case % 2 == 0)?);
                let mut d_hidden = self.blank(tokens, width)?;
                self.backend.head_loss(HeadLoss {
                    total: total.output(),
                    d_hidden: backward.then_some(&mut d_hidden),
                    d_head: backward.then(|| d_head.output()),
                    workspace: &mut workspace,
                    hidden: &hidden.tensor,
                    head: &head.tensor,
                    targets: &targets,
                    weights: &weights.tensor,
                    cap,
                })?;
                self.expect_in("loss", &total, &[losses.iter().sum()]).await?;
                if backward {
                    self.expect("loss backward", &d_hidden, &expected_d_hidden).await?;
                    self.expect_in("loss backward", &d_head, &expected_d_head).await?;
                }
            }
        }
        Ok(())
    }
}
