//! Rotary positions, laid out as in transformers: value i of a head turns with value i + head_size / 2.

use crate::error::{Error, Result, same};
use crate::parallel::{Region, for_each_task, rows_per_piece};
use crate::simd::{Simd, Vector, vectorize};
use crate::{Kernel, MatMut, MatRef};

/// Writes `x`, with each head turned by its position's angles, or back by them if `inverse`: the backward pass.
/// `angles` is [len, head_size], cosines then sines, and row i of `x` is at position i mod len. With none, it copies.
pub fn rotary(kernel: Kernel, out: MatMut, x: MatRef, angles: Option<MatRef>, inverse: bool) -> Result<()> {
    same("the number of rows to rotate", out.rows(), x.rows())?;
    same("the width of the rows to rotate", out.cols(), x.cols())?;
    let suits = |angles: MatRef| {
        angles.has_f32_rows()
            && !angles.shape.is_empty()
            && angles.cols().is_multiple_of(2)
            && x.cols().is_multiple_of(angles.cols())
    };
    if !x.has_f32_rows() || !angles.is_none_or(suits) {
        return Err(Error::Unsupported("rotary positions need f32 rows of whole heads of an even size"));
    }
    let (piece, sign) = (rows_per_piece(x.cols()).min(x.rows().div_ceil(32)).max(1), if inverse { -1.0 } else { 1.0 });
    let _region = Region::of(x.rows().div_ceil(piece));
    for_each_task(x.rows().div_ceil(piece), rayon::current_num_threads(), &|index| {
        for row in index * piece..x.rows().min((index + 1) * piece) {
            // SAFETY: each index has its own rows.
            let mut out = unsafe { out.claim(0, row..row + 1, 0..x.cols()) };
            let Some(angles) = angles else {
                out.row(0).copy_from_slice(x.row(row));
                continue;
            };
            let (cosines, sines) = angles.row(row % angles.rows()).split_at(angles.cols() / 2);
            vectorize!(kernel, |s| for (out, x) in
                out.row(0).chunks_mut(angles.cols()).zip(x.row(row).chunks(angles.cols()))
            {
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
