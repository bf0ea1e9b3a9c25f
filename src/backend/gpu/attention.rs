//! Attention's three passes, as dispatches of wgsl/attention.wgsl.

use super::Gpu;
use super::matmul::pieces;
use super::queue::{Buffer, Dispatch, words};
use super::shaders::Shader;
use super::storage::View;
use crate::Result;
use crate::backend::{Attended, Attention, AttentionShape, Dropout, Sequence, Tensor, WeightDropout};
use crate::error::{ensure, error};

impl Attention<'_> {
    pub(super) fn forward(self, gpu: &Gpu, outputs: [&Tensor; 2], qkv: &Tensor, cache: Option<&Tensor>) -> Result<()> {
        let new = self.keys_and_values(qkv);
        cache.map_or(Ok(()), |cache| gpu.store_in_cache(cache, new, self))?;
        let cache = cache.map(Tensor::whole);
        let (kv, [table, target_rows]) = (cache.unwrap_or(new), self.tables());
        let reads = [table, target_rows, qkv.buffer(), kv.buffer];
        self.dispatch(gpu, "forward", [&outputs.map(Tensor::buffer), &reads], qkv, cache)
    }

    pub(super) fn backward(
        self,
        gpu: &Gpu,
        d_qkv: &Tensor,
        d_out: &Tensor,
        Attended { qkv, out, log_sums }: Attended,
    ) -> Result<()> {
        if self.target_rows.is_some() {
            gpu.clear(d_qkv.whole())?;
        }
        let [table, target_rows] = self.tables();
        let reads = [table, target_rows, d_out.buffer(), out.buffer(), log_sums.buffer(), qkv.buffer()];
        ["queries", "keys"]
            .into_iter()
            .try_for_each(|pass| self.dispatch(gpu, pass, [&[d_qkv.buffer()], &reads], qkv, None))
    }

    fn keys_and_values<'t>(&self, qkv: &'t Tensor) -> View<'t> {
        qkv.whole().block(0..qkv.rows(), self.shape.query_width()..qkv.cols())
    }

    /// What the kernel does not use is bound all the same.
    fn tables(&self) -> [&Buffer; 2] {
        [&self.sequences.table, self.target_rows.map_or(&self.sequences.table, |rows| &rows.0)].map(Tensor::buffer)
    }

    /// At most how many tiles one workgroup of a pass goes over, for each head.
    fn longest_walk(&self, pass: &str, tile: usize) -> usize {
        let walk = |family: &[Sequence]| {
            let rows = family.iter().map(|sequence| sequence.rows as usize).sum();
            let positions = family.iter().map(Sequence::positions).max().unwrap_or(0);
            // A window bounds the keys that a tile sees, and the queries of each sequence that see it.
            let reach =
                self.shape.window.map_or(usize::MAX, |window| (window.keys() + 2 * tile).saturating_mul(family.len()));
            family.len() + reach.min(if pass == "keys" { rows } else { positions }) / tile
        };
        self.sequences.list.chunk_by(|_, next| next.shared > 0).map(walk).max().unwrap_or(1)
    }

    fn dispatch(
        &self,
        gpu: &Gpu,
        pass: &'static str,
        [writes, reads]: [&[&Buffer]; 2],
        qkv: &Tensor,
        cache: Option<View>,
    ) -> Result<()> {
        let (AttentionShape { heads, kv_heads, head_size, scale, window, dropout, .. }, limits) =
            (self.shape, gpu.queue.limits);
        // Three or four tiles of heads, and the scores, must fit in workgroup memory.
        let (quads, staged) = (head_size.div_ceil(4), if pass == "forward" { 3 } else { 4 });
        let tile = [16, 12, 8, 4, 2]
            .into_iter()
            .find(|tile| (staged * (quads + 1) + tile) * tile * 16 <= limits.workgroup_bytes);
        let tile = tile.ok_or_else(|| {
            error!(Device, "heads of {head_size} values are too large for this GPU; use --device cpu")
        })?;

        let (owners, turns) = if pass == "keys" { (kv_heads, heads / kv_heads) } else { (heads, 1) };
        let walk = turns * self.longest_walk(pass, tile);
        ensure!(
            walk * (2 * quads + 3 * tile + 3 * quads.div_ceil(tile) + 8) <= limits.iterations,
            Device,
            "a software GPU cannot attend over so many tokens; lower --seq-len or --pass-tokens, or use --device cpu"
        );

        // As the kernel numbers them: each sequence has room for a ragged tile at its end.
        let owned = self.target_rows.filter(|_| pass != "keys").map_or(qkv.rows(), |rows| rows.len());
        let (sequences, kv) = (self.sequences.list.len(), cache.unwrap_or_else(|| self.keys_and_values(qkv)));
        let keep_all = WeightDropout { mask: Dropout::new(0.0, 0), len: 0, first_sequence: 0 };
        let (WeightDropout { mask, len, first_sequence }, cost) =
            (dropout.unwrap_or(keep_all), 16.0 * (walk * tile * tile * head_size) as f64);
        for groups in pieces(0..owners * (owned / tile + sequences), ((limits.submission_cost / cost) as usize).max(1))
        {
            gpu.queue.dispatch(Dispatch {
                shader: Shader::Attention { pass, head: head_size, tile },
                writes,
                reads,
                arguments: words![
                    groups.start,
                    groups.end,
                    sequences,
                    self.target_rows.is_some(),
                    cache.is_some(),
                    heads,
                    kv_heads,
                    scale,
                    qkv.cols(),
                    kv.at,
                    kv.stride,
                    mask.key,
                    mask.threshold,
                    mask.scale,
                    len,
                    first_sequence,
                    window.map_or(u32::MAX, |window| window.keys() as u32),
                    window.map_or(0, |window| window.ring()),
                ],
                groups: groups.len(),
                cost: cost * groups.len() as f64,
            })?;
        }
        Ok(())
    }
}
