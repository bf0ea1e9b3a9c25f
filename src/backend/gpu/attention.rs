//! Attention, as dispatches: three passes over tiles in wgsl/attention.wgsl, and wgsl/attention_decoding.wgsl.

use super::count::Figures;
use super::matmul::pieces;
use super::operations::VALUE_COST;
use super::piece::Piece;
use super::queue::{Binding, Dispatch, lock, words};
use super::shaders::Shader;
use super::storage::View;
use super::{FILLING, Gpu, Scratch};
use crate::Result;
use crate::backend::{Attended, Attention, AttentionShape, Dropout, Sequence, Tensor, WeightDropout};
use crate::error::ensure;

/// The side of a tile of scores, and the invocations that compute it.
pub(super) const TILE: usize = 32;
pub(super) const TILE_THREADS: usize = 64;
/// The keys that a workgroup takes in decoding.
pub(super) const SPAN: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pass {
    Forward,
    /// Their gradient.
    Queries,
    /// Their gradient, and the values'.
    Keys,
}

impl Pass {
    /// The products of a tile: over the head, and then with the weights.
    fn products(self) -> [usize; 2] {
        match self {
            Self::Forward => [1, 1],
            Self::Queries => [2, 1],
            Self::Keys => [2, 2],
        }
    }

    /// How many times 32 columns of its result a workgroup takes. An invocation then has at most 64 sums, which still
    /// fit in registers. Heads that are not whole fours are rare, and get one kernel. More workgroups take the rest of a large head, and compute the scores again.
    pub(super) fn blocks(self, head: usize) -> usize {
        let most = if head.is_multiple_of(4) { 4 / self.products()[1] } else { 1 };
        head.div_ceil(TILE).next_power_of_two().min(most)
    }

    fn slices(self, head: usize) -> usize {
        head.div_ceil(TILE * self.blocks(head))
    }
}

impl<'a> Attention<'a> {
    pub(super) fn forward(self, gpu: &Gpu, outputs: [&Tensor; 2], qkv: &Tensor, cache: Option<&Tensor>) -> Result<()> {
        let has_one_row_each = self.sequences.list.iter().all(|sequence| sequence.rows == 1);
        if let Some(cache) = cache.filter(|_| self.shape.decodes && has_one_row_each && self.target_rows.is_none()) {
            return self.decode(gpu, outputs, qkv, cache);
        }
        cache.map_or(Ok(()), |cache| gpu.store_in_cache(cache, self.keys_and_values(qkv), self))?;
        let [table, target_rows] = self.tables();
        let reads = [table, target_rows, qkv.binding(), cache.unwrap_or(qkv).binding()];
        self.dispatch(gpu, (Pass::Forward, 1), [&outputs.map(Tensor::binding), &reads], qkv, cache.is_some())
    }

    /// `means` [rows, heads] goes from one pass to the other.
    pub(super) fn backward(
        self,
        gpu: &Gpu,
        [d_qkv, means]: [&Tensor; 2],
        d_out: &Tensor,
        attended: Attended,
    ) -> Result<()> {
        if self.target_rows.is_some() {
            gpu.clear(d_qkv.whole())?;
        }
        let ([table, target_rows], Attended { qkv, out, log_sums }) = (self.tables(), attended);
        let reads =
            |last: &Tensor| [table, target_rows, qkv.binding(), d_out.binding(), log_sums.binding(), last.binding()];
        self.dispatch(gpu, (Pass::Queries, 1), [&[d_qkv.binding(), means.binding()], &reads(out)], qkv, false)?;

        // Where the key heads alone would not fill a GPU, their query heads get workgroups of their own.
        let (d_kv, sharing) = (self.keys_and_values(d_qkv), self.shape.heads / self.shape.kv_heads);
        let wanted = FILLING.div_ceil(self.groups(Pass::Keys, 1, qkv).max(1) * TILE_THREADS);
        let parts = (wanted..sharing).find(|&parts| sharing.is_multiple_of(parts)).unwrap_or(sharing);
        let parts = parts.min(Scratch::RESULT_WORDS / d_kv.len().max(1));
        if parts <= 1 {
            return self.dispatch(gpu, (Pass::Keys, 1), [&[d_qkv.binding()], &reads(means)], qkv, false);
        }
        let scratch = lock(&gpu.scratch);
        self.dispatch(gpu, (Pass::Keys, parts), [&[scratch.results.whole()], &reads(means)], qkv, false)?;
        let partial = View::of(&scratch.results).reshaped(parts, d_kv.len());
        gpu.add_up(&[Piece::adding(d_kv, partial, false)])
    }

    fn keys_and_values<'t>(&self, qkv: &'t Tensor) -> View<'t> {
        qkv.whole().block(0..qkv.rows(), self.shape.query_width()..qkv.cols())
    }

    /// What the kernel does not use is bound all the same.
    fn tables(&self) -> [Binding; 2] {
        [&self.sequences.table, self.target_rows.map_or(&self.sequences.table, |rows| &rows.0)].map(Tensor::binding)
    }

    /// Its size and its ring's, as the kernels take them.
    pub(super) fn window(&self) -> [usize; 2] {
        self.shape.window.map_or([u32::MAX as usize, 0], |window| [window.keys(), window.ring()])
    }

    /// The workgroups for each tile of rows.
    fn groups_for_a_tile(&self, pass: Pass, parts: usize) -> usize {
        let AttentionShape { heads, kv_heads, head_size, .. } = self.shape;
        pass.slices(head_size) * if pass == Pass::Keys { kv_heads * parts } else { heads }
    }

    /// As the kernel numbers them: each sequence has room for a ragged tile at its end.
    fn groups(&self, pass: Pass, parts: usize, qkv: &Tensor) -> usize {
        let owned = self.target_rows.filter(|_| pass != Pass::Keys).map_or(qkv.rows(), |rows| rows.len());
        self.groups_for_a_tile(pass, parts) * (owned / TILE + self.sequences.list.len())
    }

    /// At most how many tiles one workgroup of a pass goes over, for each head.
    fn longest_walk(&self, pass: Pass) -> usize {
        let walk = |family: &[Sequence]| {
            let rows = family.iter().map(|sequence| sequence.rows as usize).sum();
            let positions = family.iter().map(Sequence::positions).max().unwrap_or(0);
            // A window bounds the keys that a tile sees, and the queries of each sequence that see it.
            let reach = self.window()[0].saturating_add(2 * TILE).saturating_mul(family.len());
            family.len() + reach.min(if pass == Pass::Keys { rows } else { positions }) / TILE
        };
        self.sequences.list.chunk_by(|_, next| next.shared > 0).map(walk).max().unwrap_or(1)
    }

    fn dispatch(
        &self,
        gpu: &Gpu,
        (pass, parts): (Pass, usize),
        [writes, reads]: [&[Binding]; 2],
        qkv: &Tensor,
        has_cache: bool,
    ) -> Result<()> {
        let (AttentionShape { heads, kv_heads, head_size, scale, dropout, .. }, limits) =
            (self.shape, gpu.queue.limits);
        let (heads_each, [over_head, weighted]) =
            (if pass == Pass::Keys { (heads / kv_heads).div_ceil(parts) } else { 1 }, pass.products());
        let (walk, [steps, blocks]) =
            (heads_each * self.longest_walk(pass), [head_size.div_ceil(16), pass.blocks(head_size)]);
        ensure!(
            walk * (over_head * (steps + 1) + 9 * weighted * blocks + 10) <= limits.iterations,
            Device,
            "a software GPU cannot attend over so many tokens; lower --seq-len or --pass-tokens, or use --device cpu"
        );
        let tile_flop = (2 * TILE * TILE * (16 * over_head * steps + TILE * weighted * blocks)) as f64;

        let (in_qkv, kv_width) = ([self.shape.query_width(), qkv.cols()], self.shape.kv_width());
        let ([kv_at, kv_stride], [d_kv_at, d_kv_stride]) =
            (if has_cache { [0, kv_width] } else { in_qkv }, if parts > 1 { [0, kv_width] } else { in_qkv });
        let keep_all = WeightDropout { mask: Dropout::new(0.0, 0), len: 0, first_sequence: 0 };
        let (WeightDropout { mask, len, first_sequence }, [window, ring]) =
            (dropout.unwrap_or(keep_all), self.window());
        let (all, cost) = (self.groups(pass, parts, qkv), tile_flop * walk as f64);
        for groups in pieces(0..all, ((limits.submission_cost / cost) as usize).max(1)) {
            let figures = || {
                let (walks, each) = (self.walks(pass), self.groups_for_a_tile(pass, parts));
                let walks = groups.clone().map(|group| heads_each * walks.get(group / each).unwrap_or(&0));
                let share = groups.len() as f64 / all as f64;
                Figures {
                    // The scores are computed in both backward passes, and count in one.
                    flop: share * self.flop() * if pass == Pass::Keys { 3.0 } else { 2.0 },
                    executed_flop: tile_flop * walks.clone().sum::<usize>() as f64,
                    bytes: (share * 4.0 * self.values_moved(pass, parts, has_cache) as f64) as u64,
                    turns: walks.max().unwrap_or(0) * (over_head * steps + weighted * blocks),
                }
            };
            gpu.queue.dispatch(Dispatch {
                shader: Shader::Attention { pass, blocks, aligned: head_size.is_multiple_of(4) },
                writes,
                reads,
                arguments: words![
                    groups.start,
                    groups.end,
                    self.sequences.list.len(),
                    self.target_rows.is_some(),
                    has_cache,
                    heads,
                    kv_heads,
                    scale,
                    qkv.cols(),
                    kv_at,
                    kv_stride,
                    parts,
                    d_kv_at,
                    d_kv_stride,
                    qkv.rows() * kv_width,
                    mask.key,
                    mask.threshold,
                    mask.scale,
                    len,
                    first_sequence,
                    window,
                    ring,
                    head_size,
                    head_size.div_ceil(4),
                    pass.slices(head_size),
                ],
                groups: groups.len(),
                cost: cost * groups.len() as f64,
                figures: &figures,
            })?;
        }
        Ok(())
    }

    fn decode(self, gpu: &Gpu, [out, log_sums]: [&Tensor; 2], qkv: &Tensor, cache: &Tensor) -> Result<()> {
        let (AttentionShape { heads, kv_heads, head_size, scale, .. }, [window, ring]) = (self.shape, self.window());
        let (list, quads, scratch) = (&self.sequences.list, head_size.div_ceil(4), lock(&gpu.scratch));
        let seen = |query: usize| list[query / heads].positions().min(window);
        let spans = (0..list.len()).map(|index| seen(index * heads).div_ceil(SPAN)).max().unwrap_or(1);
        let (partial, cost) = (4 * (quads + 1), VALUE_COST * (2 * spans * SPAN * head_size) as f64);
        let at_once = Scratch::RESULT_WORDS / (spans * partial);
        ensure!(at_once > 0, Device, "a GPU cannot attend over so many tokens with such heads; use --device cpu");
        let lanes = SPAN / quads.min(SPAN);
        for queries in
            pieces(0..list.len() * heads, at_once.min((gpu.queue.limits.submission_cost / cost) as usize).max(1))
        {
            let figures = |joins: bool| {
                let keys: usize = queries.clone().map(seen).sum();
                let all_spans = queries.clone().map(|query| seen(query).div_ceil(SPAN));
                let partials = partial * all_spans.filter(|&spans| spans > 1).sum::<usize>();
                if joins {
                    return Figures::moving(partials + queries.len() * head_size).in_turns(2 + spans.div_ceil(lanes));
                }
                let values = 2 * head_size * (queries.len() + (keys + queries.len()) * kv_heads / heads) + partials;
                let [flop, executed_flop] =
                    [4 * keys, 2 * keys + 2 * queries.len() * spans * SPAN].map(|terms| (terms * head_size) as f64);
                Figures { flop, executed_flop, ..Figures::moving(values).in_turns(quads + SPAN.div_ceil(lanes)) }
            };
            for joins in [false, true].into_iter().take(spans) {
                gpu.queue.dispatch(Dispatch {
                    shader: Shader::Decoding { joins, aligned: head_size.is_multiple_of(4) },
                    writes: &[out.binding(), log_sums.binding(), scratch.results.whole(), cache.binding()],
                    reads: &[self.sequences.table.binding(), qkv.binding()],
                    arguments: words![
                        queries.start,
                        queries.len(),
                        spans,
                        heads,
                        kv_heads,
                        scale,
                        window,
                        ring,
                        head_size,
                        quads
                    ],
                    groups: queries.len() * if joins { 1 } else { spans },
                    cost: if joins { 0.0 } else { cost * queries.len() as f64 },
                    figures: &|| figures(joins),
                })?;
            }
        }
        Ok(())
    }
}
