//! Rotary positions, laid out as in transformers: value i of a head turns with value i + head_size / 2.

use crate::error::{Error, Result, same};
use crate::parallel::{Region, for_each_task, rows_per_piece};
use crate::simd::{Simd, Vector, vectorize};
use crate::{Kernel, MatMut, MatRef};

/// How [`rotary`] goes between a narrow matrix and a wide one, which joins queries, keys and values.
#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    /// [positions, head_size]: cosines, then sines. With none, the heads are copied as they are.
    pub angles: Option<MatRef<'a>>,
    /// Of each row of the wide matrix.
    pub positions: &'a [u32],
    /// If the narrow matrix has only some of those rows: which, in ascending order.
    pub rows: Option<&'a [u32]>,
    /// From the wide to the narrow, turning back.
    pub backward: bool,
}

/// Writes `x`, with each head turned by its position's angles.
pub fn rotary(kernel: Kernel, out: MatMut, x: MatRef, rotation: Rotation) -> Result<()> {
    let Rotation { angles, positions, rows, backward } = rotation;
    let (narrow, wide) = if backward { (out.rows(), x.rows()) } else { (x.rows(), out.rows()) };
    same("the number of positions", positions.len(), wide)?;
    same("the number of rows to rotate", narrow, rows.map_or(wide, <[u32]>::len))?;
    same("the width of the rows to rotate", out.cols(), x.cols())?;
    let suits = |angles: MatRef| {
        angles.has_f32_rows()
            && angles.cols() > 0
            && angles.cols().is_multiple_of(2)
            && x.cols().is_multiple_of(angles.cols())
            && positions.iter().all(|&position| (position as usize) < angles.rows())
    };
    let ascend =
        |rows: &[u32]| rows.is_sorted_by(|a, b| a < b) && rows.last().is_none_or(|&last| (last as usize) < wide);
    if !x.has_f32_rows() || !angles.is_none_or(suits) || !rows.is_none_or(ascend) {
        return Err(Error::Unsupported(
            "rotary positions need f32 rows, in order, of whole heads of an even size, and their angles",
        ));
    }
    let (piece, sign) = (rows_per_piece(x.cols()).min(narrow.div_ceil(32)).max(1), if backward { -1.0 } else { 1.0 });
    let _region = Region::of(narrow.div_ceil(piece));
    for_each_task(narrow.div_ceil(piece), rayon::current_num_threads(), &|index, _| {
        for row in index * piece..narrow.min((index + 1) * piece) {
            let wide_row = rows.map_or(row, |rows| rows[row] as usize);
            let (to, x) = if backward { (row, x.row(wide_row)) } else { (wide_row, x.row(row)) };
            // SAFETY: each index has its own rows, on either side.
            let mut out = unsafe { out.claim(0, to..to + 1, 0..x.len()) };
            let Some(angles) = angles else {
                out.row(0).copy_from_slice(x);
                continue;
            };
            let (cosines, sines) = angles.row(positions[wide_row] as usize).split_at(angles.cols() / 2);
            vectorize!(kernel, |s| for (out, x) in out.row(0).chunks_mut(angles.cols()).zip(x.chunks(angles.cols())) {
                let ((out_low, out_high), (low, high)) = (out.split_at_mut(sines.len()), x.split_at(sines.len()));
                for i in s.steps(sines.len()) {
                    let (cos, sin) = (s.load(&cosines[i..]), s.load(&sines[i..]) * s.splat(sign));
                    let (low, high) = (s.load(&low[i..]), s.load(&high[i..]));
                    s.store(&mut out_low[i..], low * cos - high * sin);
                    s.store(&mut out_high[i..], high.mul_add(cos, low * sin));
                }
            });
        }
    });
    Ok(())
}
