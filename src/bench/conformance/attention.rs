//! The checks of attention.

use super::Suite;
use crate::Result;
use crate::backend::{Attended, Attention, AttentionShape, Dropout, Sequence, WeightDropout, Window};
use tilegrad_native::internal::Ragged;
use tilegrad_native::plain;

fn shape(
    [heads, kv_heads, head_size]: [usize; 3],
    window: Option<Window>,
    dropout: Option<WeightDropout>,
) -> AttentionShape {
    AttentionShape { heads, kv_heads, head_size, scale: (head_size as f32).powf(-0.5), window, dropout, decodes: false }
}

impl Suite<'_> {
    pub(super) async fn attention(&mut self) -> Result<()> {
        // Each sequence's shared positions and rows. The last case's scores are in the hundreds, far beyond what exp
        // takes unshifted.
        let cases: [(&[(u32, u32)], _, _); 8] = [
            (&[(0, 1)], [1, 1, 1], 1.0),
            (&[(0, 13), (0, 2), (0, 20)], [3, 3, 35], 1.0),
            (&[(0, 135)], [2, 1, 8], 1.0),
            (&[(0, 33), (0, 24)], [4, 2, 64], 1.0),
            (&[(0, 40), (35, 3), (37, 20), (16, 17), (5, 1), (0, 4), (4, 2)], [2, 1, 8], 1.0),
            (&[(0, 18), (7, 3)], [1, 1, 244], 1.0),
            (&[(0, 70), (66, 35)], [6, 1, 64], 1.0),
            (&[(0, 20)], [2, 2, 8], 12.0),
        ];
        // Some again, with a window.
        let windows = [(1, 5), (2, 1), (2, 40), (4, 9)].map(|(case, keys)| (case, Some(Window::new(keys, 0))));
        for (case, window) in (0..cases.len()).map(|case| (case, None)).chain(windows) {
            let (sizes, heads, spread) = cases[case];
            let dropout = WeightDropout { mask: Dropout::new(0.2, 7), len: 35, first_sequence: 2 };
            let (shape, (list, targets)) = (
                shape(heads, window, matches!(case, 1 | 3).then_some(dropout)),
                plain::sequences(sizes, |row| row % 23 > 8),
            );
            let (sequences, target_ids) = (self.sequences(&list)?, self.ids_of(&targets)?);
            for only_targets in [false, true] {
                let batch = Ragged { sequences: &list, target_rows: only_targets.then_some(&targets) };
                let attention =
                    Attention { shape, sequences: &sequences, target_rows: only_targets.then_some(&target_ids) };
                let (rows, queries, width) = (batch.rows(), batch.queries(), shape.query_width());
                let (qkv, d_out) = (
                    self.random(rows, width + shape.kv_width(), spread)?,
                    self.random(queries, width, 1.0 / (spread * spread))?,
                );
                let (mut out, mut log_sums) = (self.blank(queries, width)?, self.blank(queries, shape.heads)?);
                let workspace = self.backend.attention_workspace(rows, shape);
                let (mut d_qkv, mut workspace) =
                    (self.blank(rows, qkv.tensor.cols())?, self.blank(workspace.0, workspace.1)?);
                self.backend.attention(&mut out, &mut log_sums, &qkv.tensor, None, attention)?;
                let attended = Attended { qkv: &qkv.tensor, out: &out, log_sums: &log_sums };
                self.backend.attention_backward(&mut d_qkv, &mut workspace, &d_out.tensor, attended, attention)?;
                let [expected, expected_gradient] = plain::attention(shape, batch, &qkv.values, &d_out.values);
                self.expect("attention", &out, &expected).await?;
                self.expect("attention backward", &d_qkv, &expected_gradient).await?;
            }
        }
        Ok(())
    }

    /// Two texts with a common start, fed a part at a time, give what they give whole.
    pub(super) async fn cached_attention(&mut self) -> Result<()> {
        self.cached_attention_with([2, 1, 8], None).await?;
        self.cached_attention_with([4, 2, 11], None).await?;
        self.cached_attention_with([2, 1, 8], Some(Window::new(25, 67))).await
    }

    async fn cached_attention_with(&mut self, heads: [usize; 3], window: Option<Window>) -> Result<()> {
        let (shape, (whole, _)) = (shape(heads, window, None), plain::sequences(&[(0, 135), (20, 30)], |_| false));
        let (width, qkv_width) = (shape.query_width(), shape.query_width() + shape.kv_width());
        let (values, batch) = (self.noise(165 * qkv_width, 1.0), Ragged { sequences: &whole, target_rows: None });
        let [expected, _] = plain::attention(shape, batch, &plain::widen(&values), &vec![0.0; 165 * width]);
        let (mut cache, first_rows) = (self.blank(170, shape.kv_width())?, [(33, 40), (1, 5)]);
        if window.is_some() {
            // As it is allocated. A GPU multiplies the values outside a window by zero.
            self.backend.write(&mut cache, 0, &vec![0.0; 170 * shape.kv_width()])?;
        }
        for parts in [[0..67, 0..0], [67..133, 0..28], [133..134, 28..29], [134..135, 29..30]] {
            let (mut list, mut rows) = (Vec::new(), Vec::new());
            // The second text would find that a ring had lost the start.
            for ((text, part), (cache_row, ring_row)) in
                whole.iter().zip(parts).zip(first_rows).take(2 - usize::from(window.is_some()))
            {
                let (first_row, cached) = (rows.len() as u32, part.start);
                list.push(Sequence { first_row, rows: part.len() as u32, cached, cache_row, ring_row, ..*text });
                rows.extend(part.map(|row| (text.first_row + row) as usize));
            }
            let part: Vec<_> = rows.iter().flat_map(|row| &values[row * qkv_width..][..qkv_width]).copied().collect();
            let (qkv, sequences) = (self.known(rows.len(), qkv_width, &part)?, self.sequences(&list)?);
            let (mut out, mut log_sums) = (self.blank(rows.len(), width)?, self.blank(rows.len(), shape.heads)?);
            let shape = AttentionShape { decodes: rows.len() == list.len(), ..shape };
            let attention = Attention { shape, sequences: &sequences, target_rows: None };
            self.backend.attention(&mut out, &mut log_sums, &qkv.tensor, Some(&mut cache), attention)?;
            let expected: Vec<_> = rows.iter().flat_map(|row| &expected[row * width..][..width]).copied().collect();
            self.expect("attention with a cache", &out, &expected).await?;
        }
        Ok(())
    }
}
