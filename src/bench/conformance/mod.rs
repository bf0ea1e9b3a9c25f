//! Holds every `Backend` operation to its plain f64 twin, at awkward sizes and extreme values.
//! `tilegrad doctor` runs this on the user's machine, and the tests run it on every device and kernel.

mod attention;
mod optimizers;
mod products;
mod rows;
mod together;

use crate::backend::{Backend, Ids, Memory, Number, Output, Role, Rotary, Sequence, Sequences, Shape, Tensor};
use crate::{Precision, Result};
use tilegrad_native::plain;

/// Relative to the largest expected value, or to 1.
const TOLERANCE: f64 = 2e-5;

#[derive(serde::Serialize)]
pub(crate) struct Check {
    pub operation: &'static str,
    pub cases: u32,
    /// The worst of the cases; NaN counts as infinite.
    pub error: f64,
}

impl Check {
    pub fn passed(&self) -> bool {
        self.error <= TOLERANCE
    }
}

/// A kernel whose name ends in `f16` is examined in that precision, so that it takes all three forms of product.
pub(crate) async fn run(device: &crate::Device) -> Result<Vec<Check>> {
    let takes_f16 = device.kernel().ends_with("f16");
    let backend = &*device.backend_in(if takes_f16 { Precision::F16 } else { Precision::F32 })?;
    let is_thorough = device.kind() == "cpu" || ["naive", "tiled"].contains(&device.kernel());
    let mut suite = Suite { backend, takes_f16, is_thorough, seed: 0, checks: Vec::new() };
    suite.matmul().await?;
    suite.products_together().await?;
    if is_thorough {
        suite.frozen_weights_and_adapters().await?;
        suite.low_precision_weights(&[&[Number::F16, Number::Bf16][..], &Number::BLOCKED].concat()).await?;
    } else if takes_f16 {
        suite.low_precision_weights(&[Number::Q4K]).await?;
    }
    suite.overflows().await?;
    suite.decoding_products().await?;
    suite.activations().await?;
    suite.attention().await?;
    suite.cached_attention().await?;
    suite.head_loss().await?;
    suite.embedding().await?;
    suite.norms().await?;
    suite.integer_products().await?;
    suite.rotary().await?;
    suite.gates().await?;
    suite.copy_rows().await?;
    suite.add_and_dropout().await?;
    suite.adamw().await?;
    suite.adamw8().await?;
    // Its products take the results of others, which f16 does not hold exactly.
    if !takes_f16 {
        suite.muon().await?;
    }
    Ok(suite.checks)
}

/// For three heads of queries, one of keys and one of values.
fn rotaries<'a>(head: usize, angles: &'a Tensor, positions: &'a Ids, asking: Option<&'a Ids>) -> [Rotary<'a>; 3] {
    [(0..3 * head, Some(angles), asking), (3 * head..4 * head, Some(angles), None), (4 * head..5 * head, None, None)]
        .map(|(columns, angles, rows)| Rotary { columns, angles, positions, rows })
}

struct Suite<'a> {
    backend: &'a dyn Backend,
    /// Inputs are then values that f16 holds exactly, so that the tolerance need not change.
    takes_f16: bool,
    /// Compiling takes most of a GPU's time here. Its designs read weights through one function and end in another, so
    /// two kernels take every case of those, and the others a few.
    is_thorough: bool,
    seed: u64,
    checks: Vec<Check>,
}

/// A tensor, and what it holds.
struct Known {
    tensor: Tensor,
    values: Vec<f64>,
}

/// A tensor to write: full of NaN if it is to be overwritten, and of known values if it is added to.
struct Target {
    tensor: Tensor,
    before: Option<Vec<f64>>,
}

impl Target {
    fn output(&mut self) -> Output<'_> {
        Output { tensor: &mut self.tensor, accumulate: self.before.is_some() }
    }

    fn plus_before(&self, values: &[f64]) -> Vec<f64> {
        values
            .iter()
            .enumerate()
            .map(|(i, value)| value + self.before.as_ref().map_or(0.0, |before| before[i]))
            .collect()
    }
}

impl Suite<'_> {
    fn known(&self, rows: usize, cols: usize, values: &[f32]) -> Result<Known> {
        let mut tensor = Memory::allocating(self.backend).tensor(rows, cols)?;
        self.backend.write(&mut tensor, 0, values)?;
        Ok(Known { tensor, values: plain::widen(values) })
    }

    fn noise(&mut self, count: usize, scale: f32) -> Vec<f32> {
        self.seed += 1;
        let round = |value| if self.takes_f16 { half::f16::from_f32(value).to_f32() } else { value };
        plain::noise(count, self.seed).iter().map(|value| round(value * scale)).collect()
    }

    fn random(&mut self, rows: usize, cols: usize, scale: f32) -> Result<Known> {
        let values = self.noise(rows * cols, scale);
        self.known(rows, cols, &values)
    }

    fn target(&mut self, rows: usize, cols: usize, accumulate: bool) -> Result<Target> {
        let known = if accumulate {
            self.random(rows, cols, 1.0)
        } else {
            self.known(rows, cols, &vec![f32::NAN; rows * cols])
        }?;
        Ok(Target { tensor: known.tensor, before: accumulate.then_some(known.values) })
    }

    /// The same values in a group of one, which a device may cut into shards.
    fn as_parameter(&self, tensor: &mut Tensor, values: Option<&[f64]>) -> Result<()> {
        let values =
            values.map_or(vec![f32::NAN; tensor.len()], |values| values.iter().map(|&value| value as f32).collect());
        *tensor = Memory::allocating(self.backend).parameter(tensor.rows(), tensor.cols(), Number::F32)?;
        self.backend.write(tensor, 0, &values)
    }

    fn parameter(&mut self, rows: usize, cols: usize, scale: f32) -> Result<Known> {
        let mut known = self.random(rows, cols, scale)?;
        self.as_parameter(&mut known.tensor, Some(&known.values)).map(|()| known)
    }

    fn gradient(&mut self, rows: usize, cols: usize, accumulate: bool) -> Result<Target> {
        let mut target = self.target(rows, cols, accumulate)?;
        self.as_parameter(&mut target.tensor, target.before.as_deref()).map(|()| target)
    }

    /// A group, as the tensors of layers that run together are.
    fn randoms<const N: usize>(&mut self, shapes: [Shape; N], role: Role) -> Result<[Known; N]> {
        let mut known = Vec::new();
        for mut tensor in Memory::allocating(self.backend).group(&shapes, Number::F32, role)? {
            let values = self.noise(tensor.len(), 1.0);
            self.backend.write(&mut tensor, 0, &values)?;
            known.push(Known { tensor, values: plain::widen(&values) });
        }
        Ok(known.try_into().unwrap_or_else(|_| unreachable!("there is one for each shape")))
    }

    fn targets<const N: usize>(&mut self, shapes: [Shape; N], accumulate: bool, role: Role) -> Result<[Target; N]> {
        let mut known = self.randoms(shapes, role)?;
        for Known { tensor, .. } in known.iter_mut().filter(|_| !accumulate) {
            self.backend.write(tensor, 0, &vec![f32::NAN; tensor.len()])?;
        }
        Ok(known.map(|Known { tensor, values }| Target { tensor, before: accumulate.then_some(values) }))
    }

    fn blank(&mut self, rows: usize, cols: usize) -> Result<Tensor> {
        Ok(self.target(rows, cols, false)?.tensor)
    }

    /// Ids below `entries`, with the first and the last among them.
    fn ids(&mut self, count: usize, entries: usize) -> Result<(Ids, Vec<u32>)> {
        let mut values = super::random_ids(count, entries, self.seed);
        (values[count / 2], values[0]) = (0, entries as u32 - 1);
        Ok((self.ids_of(&values)?, values))
    }

    fn ids_of(&self, values: &[u32]) -> Result<Ids> {
        let mut ids = Memory::allocating(self.backend).ids(values.len())?;
        ids.write(self.backend, values).map(|()| ids)
    }

    fn sequences(&self, list: &[Sequence]) -> Result<Sequences> {
        let mut sequences = Memory::allocating(self.backend).sequences(list.len())?;
        sequences.write(self.backend, list).map(|()| sequences)
    }

    /// Random values, in whatever order the device keeps a frozen weight.
    fn frozen(&mut self, rows: usize, cols: usize) -> Result<Known> {
        let values = self.noise(rows * cols, 1.0);
        let mut tensor = Memory::allocating(self.backend).group(&[(rows, cols)], Number::F32, Role::Frozen)?.remove(0);
        self.backend.write(&mut tensor, 0, &values)?;
        Ok(Known { tensor, values: plain::widen(&values) })
    }

    fn record(&mut self, operation: &'static str, error: f64) {
        match self.checks.iter_mut().find(|check| check.operation == operation) {
            Some(check) => (check.cases, check.error) = (check.cases + 1, check.error.max(error)),
            None => self.checks.push(Check { operation, cases: 1, error }),
        }
    }

    async fn expect(&mut self, operation: &'static str, tensor: &Tensor, expected: &[f64]) -> Result<()> {
        let actual = self.backend.read_all(tensor).await?;
        self.record(operation, plain::error(&actual, expected));
        Ok(())
    }

    async fn expect_in(&mut self, operation: &'static str, target: &Target, expected: &[f64]) -> Result<()> {
        self.expect(operation, &target.tensor, &target.plus_before(expected)).await
    }
}
