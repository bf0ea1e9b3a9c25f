//! Norms, as dispatches of wgsl/norm.wgsl.

use super::count::Figures;
use super::matmul::pieces;
use super::piece::Piece;
use super::queue::{lock, words};
use super::shaders::Shader;
use super::storage::View;
use super::{FILLING, Gpu, Scratch};
use crate::Result;
use crate::backend::{Norm, NormGradients, Tensor};

impl Norm<'_> {
    fn threads(self) -> usize {
        if self.weight.cols() < 512 { 64 } else { 128 }
    }

    fn arguments(self, rows: &std::ops::Range<usize>, groups: usize, accumulate: bool) -> [u32; 10] {
        let (weight, bias) = (self.weight.whole(), self.bias.unwrap_or(self.weight).whole());
        let (centred, Self { epsilon, offset, .. }) = (self.bias.is_some(), self);
        *words![rows.start, rows.end, groups, weight.cols, centred, epsilon, offset, weight.at, bias.at, accumulate]
    }

    pub(super) fn forward(self, gpu: &Gpu, out: &Tensor, stats: &Tensor, x: &Tensor) -> Result<()> {
        let (width, threads, centred) = (self.weight.cols(), self.threads(), usize::from(self.bias.is_some()));
        let [weight, bias] =
            [self.weight, self.bias.unwrap_or(self.weight)].map(|vector| vector.whole().buffer.whole());
        let rows = x.len() / width;
        gpu.run(
            Shader::Norm { pass: "forward", threads },
            [&[out.binding(), stats.binding()], &[bias, x.binding(), weight]],
            &self.arguments(&(0..rows), rows, false),
            rows,
            Figures::moving((1 + (2 + centred).min(walks(width))) * x.len() + 2 * rows + (1 + centred) * width)
                .in_turns((2 + centred) * width.div_ceil(threads)),
        )
    }

    /// For the parameters' gradients, just enough workgroups to fill a GPU each sum their own rows; then those are added.
    pub(super) fn backward(self, gpu: &Gpu, to: NormGradients, [d_out, x, stats]: [&Tensor; 3]) -> Result<()> {
        let (width, threads, NormGradients { d_x, d_weight, d_bias }) = (self.weight.cols(), self.threads(), to);
        let (rows, trains, scratch) = (x.len() / width, d_weight.is_some() || d_bias.is_some(), lock(&gpu.scratch));
        let groups = if trains { rows.min(FILLING / threads).min(Scratch::RESULT_WORDS / (2 * width)) } else { rows };
        let writes = [d_x.tensor.binding(), scratch.results.whole()];
        let turns_in_a_row = 2 * width.div_ceil(threads);
        let rows_for_each = (gpu.queue.limits.depth / (turns_in_a_row + 32)).max(1);
        for rows in pieces(0..rows, (groups * rows_for_each).max(1)) {
            let values = (2 * walks(width).min(2) + 1 + usize::from(d_x.accumulate)) * rows.len() * width;
            let partial = usize::from(trains) * (1 + usize::from(rows.start > 0)) * 2 * groups * width;
            gpu.run(
                Shader::Norm { pass: if trains { "parameters" } else { "backward" }, threads },
                [
                    &writes[..1 + usize::from(trains)],
                    &[stats.binding(), d_out.binding(), x.binding(), self.weight.whole().buffer.whole()],
                ],
                &self.arguments(&rows, groups, d_x.accumulate),
                groups,
                Figures::moving(values + partial + 2 * rows.len() + width)
                    .in_turns(rows.len().div_ceil(groups) * turns_in_a_row),
            )?;
        }
        if !trains || rows == 0 {
            return Ok(());
        }
        let partial = View::of(&scratch.results).reshaped(2 * groups, width);
        let halves = [(&d_weight, 0..groups), (&d_bias, groups..2 * groups)].into_iter().filter_map(|(out, rows)| {
            out.as_ref().map(|out| Piece::adding(out.tensor.whole(), partial.block(rows, 0..width), out.accumulate))
        });
        gpu.add_up(&halves.collect::<Vec<_>>())
    }
}

/// At most how many of a kernel's walks along a row count as traffic: a short row stays in a cache.
pub(super) fn walks(width: usize) -> usize {
    if width > 4096 { usize::MAX } else { 1 }
}
