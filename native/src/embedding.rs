//! Looks rows up in a table: tokens and positions alike. The table is [entries, width].

use crate::error::{Result, in_vocabulary, same};
use crate::parallel::{Region, rows_per_piece};
use crate::simd::vectorize;
use crate::view::{Geometry, pieces};
use crate::{Kernel, Operand};
use rayon::prelude::*;

fn check(rows: usize, table: usize, ids: &[u32], width: usize) -> Result<()> {
    same("the length of the embedded rows", rows, ids.len() * width)?;
    table.checked_div(width).map_or(Ok(()), |entries| in_vocabulary(ids, entries))
}

/// The rows to look up.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Lookup<'a> {
    pub ids: &'a [u32],
    /// Multiplies them.
    pub scale: f32,
    /// The id whose row gets no gradient.
    pub padding: Option<u32>,
}

fn add(kernel: Kernel, to: &mut [f32], from: &[f32], scale: f32) {
    vectorize!(kernel, |_s| for (to, from) in to.iter_mut().zip(from) {
        *to += scale * from;
    });
}

/// Writes row `ids[i]` of `table` to row i of `out`, or adds it.
pub fn embedding(
    kernel: Kernel,
    out: &mut [f32],
    table: Operand,
    Lookup { ids, scale, .. }: Lookup,
    accumulate: bool,
) -> Result<()> {
    let Geometry { rows: entries, cols: width, .. } = table.shape();
    check(out.len(), entries * width, ids, width)?;
    let _region = Region::of(ids.len().div_ceil(rows_per_piece(width)));
    out.par_chunks_mut(width.max(1)).zip(ids).with_min_len(rows_per_piece(width)).for_each(|(out, &id)| {
        if !accumulate {
            table.read(kernel, out, id as usize, 0);
            return out.iter_mut().for_each(|value| *value *= scale);
        }
        let mut entry = [0.0; 256];
        for cols in pieces(0..width, entry.len()) {
            table.read(kernel, &mut entry[..cols.len()], id as usize, cols.start);
            add(kernel, &mut out[cols], &entry, scale);
        }
    });
    Ok(())
}

/// Adds row i of `d_out` to row `ids[i]` of `d_table`, which is cleared first unless `accumulate`.
pub fn embedding_backward(
    kernel: Kernel,
    d_table: &mut [f32],
    d_out: &[f32],
    Lookup { ids, scale, padding }: Lookup,
    width: usize,
    accumulate: bool,
) -> Result<()> {
    check(d_out.len(), d_table.len(), ids, width)?;
    let width = width.max(1);
    // Each task owns a range of entries and scans every id, so repeated ids add up in their order.
    let entries = (d_table.len() / width / 64).max(rows_per_piece(width));
    let _region = Region::of(d_table.len().div_ceil(entries * width));
    d_table.par_chunks_mut(entries * width).enumerate().for_each(|(index, d_entries)| {
        if !accumulate {
            d_entries.fill(0.0);
        }
        for (&id, d_row) in ids.iter().zip(d_out.chunks(width)).filter(|&(&id, _)| Some(id) != padding) {
            if let Some(entry) = (id as usize).checked_sub(index * entries).filter(|&entry| entry < entries) {
                add(kernel, &mut d_entries[entry * width..][..width], d_row, scale);
            }
        }
    });
    Ok(())
}
