//! The checks of the operations that work row by row, or value by value.

use super::Suite;
use crate::Result;
use crate::backend::{Activation, Dropout, Lookup, Norm, NormGradients, Role, Rotary};
use tilegrad_native::{internal as native, plain};

impl Suite<'_> {
    pub(super) async fn embedding(&mut self) -> Result<()> {
        for (count, entries, width, accumulate) in
            [(1, 1, 1, false), (39, 5, 33, true), (300, 900, 20, false), (7, 101, 260, true)]
        {
            let (table, d_out, (ids, values)) =
                (self.parameter(entries, width, 1.0)?, self.random(count, width, 1.0)?, self.ids(count, entries)?);
            let (mut out, mut d_table) =
                (self.target(count, width, accumulate)?, self.gradient(entries, width, accumulate)?);
            let (scale, padding) = if entries == 5 { (2.5, Some(3)) } else { (1.0, None) };
            let (lookup, on_host) =
                (Lookup { ids: &ids, scale, padding }, native::Lookup { ids: &values, scale, padding });
            self.backend.embedding(out.output(), &table.tensor, lookup)?;
            self.backend.embedding_backward(d_table.output(), &d_out.tensor, lookup)?;
            self.expect_in("embedding", &out, &plain::embedding(&table.values, on_host, width)).await?;
            self.expect_in(
                "embedding backward",
                &d_table,
                &plain::embedding_backward(&d_out.values, on_host, entries, width),
            )
            .await?;
        }
        Ok(())
    }

    pub(super) async fn norms(&mut self) -> Result<()> {
        // A mean far from zero defeats a one-pass variance. The last case norms each of three heads alone.
        for (rows, [width, heads], spread, mean, accumulate) in [
            (1, [1, 1], 0.0, 0.0, false),
            (39, [44, 1], 1.0, 0.0, true),
            (300, [17, 1], 1e4, 0.0, false),
            (3, [771, 1], 1.0, 30.0, true),
            (1100, [5, 1], 1.0, 0.0, true),
            (7, [30, 3], 1.0, 0.0, false),
        ] {
            let values: Vec<_> = self.noise(rows * width, spread).iter().map(|value| value + mean).collect();
            let (x, d_out) = (self.known(rows, width, &values)?, self.random(rows, width, 1.0)?);
            let (weight, bias) = (self.random(1, width / heads, 1.0)?, self.random(1, width / heads, 1.0)?);
            for (bias, offset) in [(Some(&bias), 0.0), (None, 1.0)] {
                let gain = Vec::from_iter(weight.values.iter().map(|weight| weight + f64::from(offset)));
                let [expected, expected_d_x, expected_d_weight] =
                    plain::norm(&x.values, &gain, bias.map(|bias| &bias.values[..]), 1e-5, &d_out.values);
                let norm = Norm { weight: &weight.tensor, bias: bias.map(|bias| &bias.tensor), epsilon: 1e-5, offset };
                let (mut out, mut stats) = (self.blank(rows, width)?, self.blank(rows, 2 * heads)?);
                self.backend.norm(&mut out, &mut stats, &x.tensor, norm)?;
                self.expect("norm", &out, &expected).await?;
                for trains in [true, false] {
                    let mut d_x = self.target(rows, width, accumulate)?;
                    let [mut d_weight, mut d_bias] =
                        self.targets([(1, width / heads); 2], accumulate, Role::Parameter)?;
                    let to = NormGradients {
                        d_x: d_x.output(),
                        d_weight: trains.then(|| d_weight.output()),
                        d_bias: bias.filter(|_| trains).map(|_| d_bias.output()),
                    };
                    self.backend.norm_backward(to, &d_out.tensor, &x.tensor, &stats, norm)?;
                    self.expect_in("norm backward", &d_x, &expected_d_x).await?;
                    if trains {
                        self.expect_in("norm backward", &d_weight, &expected_d_weight).await?;
                    }
                    if trains && bias.is_some() {
                        self.expect_in("norm backward", &d_bias, &plain::column_sums(&d_out.values, width / heads))
                            .await?;
                    }
                }
            }
        }
        Ok(())
    }

    pub(super) async fn copy_rows(&mut self) -> Result<()> {
        for (cols, to, from) in [(1, 0, 8..9), (70, 5, 1..5), (301, 1, 6..9)] {
            let mut x = self.random(9, cols, 1.0)?;
            self.backend.copy_rows(&mut x.tensor, to, from.clone())?;
            x.values.copy_within(from.start * cols..from.end * cols, to * cols);
            self.expect("copy of rows", &x.tensor, &x.values).await?;
        }
        Ok(())
    }

    pub(super) async fn gates(&mut self) -> Result<()> {
        let (gates, sizes) = (
            [("swiglu", Activation::Silu), ("geglu", Activation::GeluTanh)],
            [(1, 1, 1.0), (39, 70, 8.0), (3, 301, 1e4)],
        );
        for ((name, activation), (rows, cols, spread)) in
            gates.into_iter().flat_map(|gate| sizes.map(|size| (gate, size)))
        {
            let (gate, up, mut d_out) =
                (self.random(rows, cols, spread)?, self.random(rows, cols, 1.0)?, self.random(rows, cols, 1.0)?);
            let (mut out, mut d_gate) = (self.blank(rows, cols)?, self.blank(rows, cols)?);
            self.backend.gated(&mut out, activation, &gate.tensor, &up.tensor)?;
            self.backend.gated_backward(&mut d_gate, &mut d_out.tensor, activation, &gate.tensor, &up.tensor)?;
            for (tensor, expected) in [&out, &d_gate, &d_out.tensor].into_iter().zip(plain::gated(
                activation,
                &gate.values,
                &up.values,
                &d_out.values,
            )) {
                self.expect(name, tensor, &expected).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn rotary(&mut self) -> Result<()> {
        // The wide tensor's rows, and how many of those lie between two that have a query.
        for (rows, apart, head_size) in [(1, 1, 2), (39, 1, 10), (20, 3, 64), (5, 2, 6)] {
            let (angles, (positions, at)) = (self.random(13, head_size, 1.0)?, self.ids(rows, 13)?);
            let asking = self.ids_of(&Vec::from_iter((0..rows as u32).step_by(apart)))?;
            let shapes = [(asking.len(), 3 * head_size), (rows, head_size), (rows, head_size)];
            let (parts, mut qkv) = (self.randoms(shapes, Role::Activation)?, self.random(rows, 5 * head_size, 1.0)?);
            let mut backs = self.targets(shapes, false, Role::Activation)?;
            let rotaries = super::rotaries(head_size, &angles.tensor, &positions, (apart > 1).then_some(&asking));
            self.backend.rotary(&mut qkv.tensor, std::array::from_fn(|i| (&parts[i].tensor, rotaries[i].clone())))?;
            let mut each = rotaries.iter().cloned();
            let d_parts = backs.each_mut().map(|back| (&mut back.tensor, each.next().expect("there are three")));
            self.backend.rotary_backward(d_parts, &qkv.tensor)?;
            for ((part, back), Rotary { columns, angles: turns, rows, .. }) in parts.iter().zip(&backs).zip(rotaries) {
                let apart = rows.map_or(1, |_| apart);
                let at = Vec::from_iter(at.iter().copied().step_by(apart));
                let turn = |x: &[f64], sign| {
                    turns.map_or(x.to_vec(), |_| plain::rotary(x, &at, &angles.values, head_size, sign))
                };
                let turned = turn(&part.values, 1.0);
                for (row, part) in qkv.values.chunks_mut(5 * head_size).step_by(apart).zip(turned.chunks(columns.len()))
                {
                    row[columns.clone()].copy_from_slice(part);
                }
                self.expect("rotary", &back.tensor, &turn(&turned, -1.0)).await?;
            }
            self.expect("rotary", &qkv.tensor, &qkv.values).await?;
        }
        Ok(())
    }

    pub(super) async fn add_and_dropout(&mut self) -> Result<()> {
        let (x, mut sum) = (self.random(7, 45, 1.0)?, self.target(7, 45, true)?);
        self.backend.add_scaled(&mut sum.tensor, &x.tensor, -0.5)?;
        self.expect_in("add", &sum, &x.values.iter().map(|x| -0.5 * x).collect::<Vec<_>>()).await?;

        let (x, other, (mask_rows, rows), mask) =
            (self.random(131, 67, 1.0)?, self.random(131, 67, 1.0)?, self.ids(131, 500)?, Dropout::new(0.3, 11));
        for residual in [None, Some(&other)] {
            let mut out = self.blank(131, 67)?;
            self.backend.copy(&mut out, &x.tensor)?;
            self.backend.dropout(&mut out, mask, &mask_rows, residual.map(|residual| &residual.tensor))?;
            let expected = |i: usize| {
                x.values[i] * f64::from(mask.factor(rows[i / 67] * 67 + i as u32 % 67))
                    + residual.map_or(0.0, |residual| residual.values[i])
            };
            self.expect("dropout", &out, &(0..out.len()).map(expected).collect::<Vec<_>>()).await?;
        }
        Ok(())
    }
}
