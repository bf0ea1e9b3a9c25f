//! The checks of products that a device may run as one: three projections with their adapters, and decoding's.

use super::{Known, Suite};
use crate::Result;
use crate::backend::{Activation, Form, Product, Role};
use tilegrad_native::plain;

fn product(form: Form, a: &Known, b: &Known) -> Vec<f64> {
    let [m, n, k] = Product::new(form, &a.tensor, &b.tensor).sizes();
    let a_at = |i, p| a.values[if form == Form::WeightGradient { p * m + i } else { i * k + p }];
    plain::matmul(m, n, k, a_at, |p, j| b.values[if form == Form::Forward { j * k + p } else { p * n + j }])
}

fn add(one: Vec<f64>, other: &[f64]) -> Vec<f64> {
    one.iter().zip(other.iter().cycle()).map(|(one, other)| one + other).collect()
}

/// Three layers with one input. The second has neither a bias nor an adapter.
struct Layers {
    x: Known,
    weights: [Known; 3],
    biases: [Known; 3],
    /// An adapter's B, and its first half's result.
    highs: [Known; 3],
    lows: [Known; 3],
}

const RANK: usize = 4;

impl Layers {
    fn new(suite: &mut Suite, rows: usize, inputs: usize, outputs: [usize; 3]) -> Result<Self> {
        Ok(Self {
            x: suite.random(rows, inputs, 1.0)?,
            weights: suite.randoms(outputs.map(|outputs| (outputs, inputs)), Role::Frozen)?,
            biases: suite.randoms(outputs.map(|outputs| (1, outputs)), Role::Parameter)?,
            highs: suite.randoms(outputs.map(|outputs| (outputs, RANK)), Role::Parameter)?,
            lows: suite.randoms([(rows, RANK); 3], Role::Activation)?,
        })
    }

    fn forward(&self, nth: usize, planned_rows: Option<usize>) -> Product<'_> {
        let plain = Product { planned_rows, ..Product::new(Form::Forward, &self.x.tensor, &self.weights[nth].tensor) };
        let (low_rank, bias) = ([&self.lows[nth].tensor, &self.highs[nth].tensor], &self.biases[nth].tensor);
        if nth == 1 { plain } else { Product { low_rank: Some(low_rank), bias: Some(bias), ..plain } }
    }

    fn expected(&self, nth: usize) -> Vec<f64> {
        let plain = product(Form::Forward, &self.x, &self.weights[nth]);
        let adapted = add(product(Form::Forward, &self.lows[nth], &self.highs[nth]), &self.biases[nth].values);
        if nth == 1 { plain } else { add(plain, &adapted) }
    }
}

impl Suite<'_> {
    pub(super) async fn products_together(&mut self) -> Result<()> {
        const NAME: &str = "products together";
        // A GPU splits k in the last three: in the forward pass, the input's gradient and the adapters'.
        for (rows, inputs, outputs) in
            [(37, 44, [72, 20, 20]), (9, 1040, [24, 20, 20]), (21, 20, [700, 200, 204]), (1030, 20, [24, 20, 20])]
        {
            let (layers, accumulate) = (Layers::new(self, rows, inputs, outputs)?, rows > 20);
            let shapes = outputs.map(|outputs| (rows, outputs));
            let mut outs = self.targets(shapes, false, Role::Activation)?;
            let each = outs.iter_mut().enumerate();
            self.backend.matmuls(&mut each.map(|(nth, out)| (out.output(), layers.forward(nth, None))))?;
            for (nth, out) in outs.iter().enumerate() {
                self.expect_in(NAME, out, &layers.expected(nth)).await?;
            }

            let (d_outs, firsts) =
                (self.randoms(shapes, Role::Activation)?, self.randoms([(RANK, inputs); 3], Role::Parameter)?);
            let (mut d_x, mut expected) = (self.target(rows, inputs, accumulate)?, vec![0.0]);
            let terms = (0..3).map(|nth| {
                let (d_out, weight, low, first) = (&d_outs[nth], &layers.weights[nth], &layers.lows[nth], &firsts[nth]);
                expected = add(product(Form::InputGradient, d_out, weight), &expected);
                let low_rank = (nth != 1).then(|| {
                    expected = add(product(Form::InputGradient, low, first), &expected);
                    [&low.tensor, &first.tensor]
                });
                Product { low_rank, ..Product::new(Form::InputGradient, &d_out.tensor, &weight.tensor) }
            });
            self.backend.matmul_sum(d_x.output(), &mut { terms })?;
            self.expect_in(NAME, &d_x, &expected).await?;

            // The gradients of each B and then of each A, with `lows` standing in for their own gradients.
            let operands: [_; 6] = std::array::from_fn(|i| {
                if i < 3 { [&d_outs[i], &layers.lows[i]] } else { [&layers.lows[i - 3], &layers.x] }
            });
            let shapes = operands.map(|[a, b]| (a.tensor.cols(), b.tensor.cols()));
            let mut gradients = self.targets(shapes, accumulate, Role::Parameter)?;
            let products = operands.map(|[a, b]| Product::new(Form::WeightGradient, &a.tensor, &b.tensor));
            self.backend.matmuls(&mut gradients.iter_mut().map(|gradient| gradient.output()).zip(products))?;
            for (gradient, [a, b]) in gradients.iter().zip(operands) {
                self.expect_in(NAME, gradient, &product(Form::WeightGradient, a, b)).await?;
            }
        }
        Ok(())
    }

    /// For one sequence and for several. A GPU cannot turn a head of 6 as it multiplies.
    pub(super) async fn decoding_products(&mut self) -> Result<()> {
        const NAME: &str = "products in decoding";
        for (rows, inputs, head) in [(1, 28, 8), (6, 300, 16), (2, 20, 6)] {
            let (outputs, planned_rows) = ([3 * head, head, head], Some(1));
            let (layers, mut qkv) = (Layers::new(self, rows, inputs, outputs)?, self.blank(rows, 5 * head)?);
            let (angles, (positions, at)) = (self.random(13, head, 1.0)?, self.ids(rows, 13)?);
            let mut parts = self.targets(outputs.map(|outputs| (rows, outputs)), false, Role::Activation)?;
            let mut rotaries = super::rotaries(head, &angles.tensor, &positions, None).into_iter().enumerate();
            let turned = parts.each_mut().map(|part| {
                let (nth, rotary) = rotaries.next().expect("there are three");
                (&mut part.tensor, layers.forward(nth, planned_rows), rotary)
            });
            self.backend.turned_matmuls(&mut qkv, turned)?;
            let [q, k, v] = [0, 1, 2].map(|nth| layers.expected(nth));
            let [q, turned_k] = [&q, &k].map(|part| plain::rotary(part, &at, &angles.values, head, 1.0));
            let joined =
                (0..rows).flat_map(|row| [&q, &turned_k, &v].map(|part| part.chunks(part.len() / rows).nth(row)));
            self.expect(NAME, &qkv, &joined.flatten().collect::<Vec<_>>().concat()).await?;

            let ([_, gate, up], mut out) = (parts.each_mut().map(|part| &mut part.tensor), self.blank(rows, head)?);
            let halves = [(gate, layers.forward(1, planned_rows)), (up, layers.forward(2, planned_rows))];
            self.backend.gated_matmuls(&mut out, Activation::Silu, halves)?;
            self.expect(NAME, &out, &plain::gated(Activation::Silu, &k, &v, &v)[0]).await?;
        }
        Ok(())
    }
}
