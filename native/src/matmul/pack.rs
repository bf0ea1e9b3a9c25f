//! Copies an operand into the panels that a micro-kernel reads, whatever its layout and number type.
//!
//! The source is [k, n]; A is packed as its transpose. A panel is `width` columns: for each step of
//! `group` rows, its `width` items lie side by side. Padding, in both directions, is zero.

use super::micro::Micro;
use crate::Kernel;
use crate::numbers::Number;
use crate::simd::{MAX_LANES, Simd, Vector, vectorize};
use crate::view::{MatRef, pieces};
use half::{bf16, f16};

/// The f32 slots that one panel takes, rounded so that the next starts on a 128-byte boundary.
/// With a stride of zero a view may claim any depth, so this saturates, at more than can be allocated.
pub(super) fn panel_len(micro: &Micro, depth: usize, width: usize) -> usize {
    depth.div_ceil(micro.step_depth()).saturating_mul(micro.step_bytes(width)).div_ceil(128) * 32
}

/// Packs any floats into f32 panels of `len` slots.
pub(crate) fn pack_floats(kernel: Kernel, to: &mut [f32], len: usize, source: MatRef, width: usize) {
    let to = &mut to[..len * source.cols().div_ceil(width)];
    match source.number {
        Number::F32 => vectorize!(kernel, |s| widen::<_, f32>(s, to, len, source, width)),
        Number::F16 => vectorize!(kernel, |s| widen::<_, f16>(s, to, len, source, width)),
        Number::Bf16 => vectorize!(kernel, |s| widen::<_, bf16>(s, to, len, source, width)),
        _ => unreachable!("blocks are decoded first"),
    }
}

/// A number type that loads into f32 lanes.
pub(crate) trait Widen: Copy {
    /// # Safety
    /// `count` values, at most a vector's worth, must be readable at `from`. The other lanes are zero.
    unsafe fn load<S: Simd>(s: S, from: *const u8, count: usize) -> S::V;
}

impl Widen for f32 {
    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, from: *const u8, count: usize) -> S::V {
        // SAFETY: the caller vouches for `count` values.
        s.load(unsafe { std::slice::from_raw_parts(from.cast(), count) })
    }
}

macro_rules! widen_halves {
    ($($type:ty: $read:ident),*) => {$(
        impl Widen for $type {
            #[inline(always)]
            unsafe fn load<S: Simd>(s: S, from: *const u8, count: usize) -> S::V {
                // SAFETY: the caller vouches for `count` values, and `padded` holds any vector.
                unsafe {
                    if count == S::LANES {
                        return s.$read(from.cast());
                    }
                    let mut padded = [<$type>::ZERO; MAX_LANES];
                    padded.as_mut_ptr().copy_from_nonoverlapping(from.cast(), count);
                    s.$read(padded.as_ptr())
                }
            }
        }
    )*};
}
widen_halves!(f16: read_f16, bf16: read_bf16);

/// Packs into f32 panels of `len` slots. `width` is a whole number of vectors.
#[inline(always)]
fn widen<S: Simd, T: Widen>(s: S, to: &mut [f32], len: usize, source: MatRef, width: usize) {
    let (depth, cols) = (source.rows(), source.cols());
    assert!(width.is_multiple_of(S::LANES) && len >= depth.saturating_mul(width));
    assert!(to.len() == len.saturating_mul(cols.div_ceil(width)));
    if !cols.is_multiple_of(width) {
        to[cols / width * len..].fill(0.0);
    }
    if source.shape.col_stride == 1 {
        // A few whole rows at a time, so that memory is read in long runs.
        for rows in pieces(0..depth, 8) {
            for (panel, first) in to.chunks_exact_mut(len).zip((0..cols).step_by(width)) {
                let present = width.min(cols - first);
                for p in rows.clone() {
                    for j in s.steps(present) {
                        // SAFETY: the values lie in row p of the source, and the vector in row p of the panel.
                        unsafe {
                            let from = source.address(p, 0).add((first + j) * size_of::<T>());
                            T::load(s, from, S::LANES.min(present - j)).write(panel.as_mut_ptr().add(p * width + j));
                        }
                    }
                }
            }
        }
    } else if source.shape.row_stride == 1 {
        for j in s.steps(cols) {
            let columns = source.t().block(0, j..cols.min(j + S::LANES), 0..depth);
            let corner = to[j / width * len + j % width..].as_mut_ptr();
            // SAFETY: `depth` rows of one vector, `width` apart, lie inside this panel.
            unsafe { transpose_strip::<S, T>(s, corner, width, columns) };
        }
    } else {
        for j in 0..cols {
            for p in 0..depth {
                to[j / width * len + p * width + j % width] = source.get(p, j);
            }
        }
    }
}

/// Writes column p of `strip`, which has contiguous rows and no more of them than lanes, as one
/// zero-padded vector at `to + p * stride`.
///
/// # Safety
/// Those vectors must be writable.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // indexed loops over constants are what unrolls into registers
unsafe fn transpose_strip<S: Simd, T: Widen>(s: S, to: *mut f32, stride: usize, strip: MatRef) {
    let (rows, cols) = (strip.rows(), strip.cols());
    let row_bytes = strip.shape.row_stride * size_of::<T>();
    for p in s.steps(cols) {
        let (from, count) = (strip.start.wrapping_add(p * size_of::<T>()), S::LANES.min(cols - p));
        let mut square = [s.splat(0.0); MAX_LANES];
        // SAFETY: `count` values of each of `rows` rows are inside the strip; the caller vouches for `to`.
        unsafe {
            if rows == S::LANES && count == S::LANES {
                for i in 0..S::LANES {
                    square[i] = T::load(s, from.add(i * row_bytes), S::LANES);
                }
                let square = s.transposed(square);
                for i in 0..S::LANES {
                    square[i].write(to.add((p + i) * stride));
                }
            } else {
                let mut edge = square;
                for i in 0..rows {
                    edge[i] = T::load(s, from.add(i * row_bytes), count);
                }
                let edge = s.transposed(edge);
                for i in 0..count {
                    edge[i].write(to.add((p + i) * stride));
                }
            }
        }
    }
}

/// Packs one panel for a micro-kernel that takes the source's own 16-bit type.
pub(super) fn pack_halves(kernel: Kernel, group: usize, panel: &mut [f32], source: MatRef, width: usize) {
    let (depth, cols) = (source.rows(), source.cols());
    assert!(source.number.bytes() == 2 && cols <= width);
    assert!(panel.len() * 2 >= depth.div_ceil(group).saturating_mul(group * width));
    if cols < width || !depth.is_multiple_of(group) {
        panel.fill(0.0);
    }
    let to = panel.as_mut_ptr().cast::<u16>();
    let whole_steps = depth / group;
    let mut copied = 0;
    if group == 2 && source.shape.col_stride == 1 {
        copied = whole_steps * 2;
        vectorize!(kernel, |_s| for step in 0..whole_steps {
            // SAFETY: both rows are contiguous in the source, and `cols` words fit in the panel's step.
            let (even, odd, words) = unsafe {
                let row = |p| std::slice::from_raw_parts(source.address(p, 0).cast::<u16>(), cols);
                (
                    row(2 * step),
                    row(2 * step + 1),
                    std::slice::from_raw_parts_mut(to.cast::<u32>().add(step * width), cols),
                )
            };
            for ((word, &low), &high) in words.iter_mut().zip(even).zip(odd) {
                *word = u32::from(low) | u32::from(high) << 16;
            }
        });
    } else if let Some(words) = source.t().pairs().filter(|_| group == 2) {
        copied = whole_steps * 2;
        vectorize!(kernel, |s| for j in s.steps(cols) {
            let strip = words.block(0, j..cols.min(j + s.lanes()), 0..whole_steps);
            // SAFETY: `whole_steps` rows of one vector, `width` apart, lie inside the panel.
            unsafe { transpose_strip::<_, f32>(s, to.cast::<f32>().add(j), width, strip) };
        });
    }
    for p in copied..depth {
        let step = (p / group * width * group) + p % group;
        for j in 0..cols {
            // SAFETY: (p, j) is inside the source, and its slot inside the panel.
            unsafe { to.add(step + j * group).write(source.address(p, j).cast::<u16>().read()) };
        }
    }
}

/// The most rows that [`copy_by_squares`] takes.
pub(crate) const SQUARE: usize = 64;

/// Copies a strip whose rows are not contiguous into `to`, as f32, through the packer's transposition.
pub(crate) fn copy_by_squares(kernel: Kernel, to: &mut [f32], source: MatRef) {
    let mut square = [0.0; SQUARE * SQUARE];
    for cols in pieces(0..source.cols(), SQUARE) {
        pack_floats(kernel, &mut square, SQUARE * SQUARE, source.block(0, 0..source.rows(), cols.clone()), SQUARE);
        to.chunks_mut(source.cols())
            .zip(square.chunks(SQUARE))
            .for_each(|(to, row)| to[cols.clone()].copy_from_slice(&row[..cols.len()]));
    }
}
