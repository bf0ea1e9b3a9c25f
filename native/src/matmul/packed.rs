//! A right-hand operand packed once, for many products.

use super::micro::Micro;
use super::pack::{pack, panel_len};
use super::plan::pick_micro;
use crate::buffer::{Buffer, with_scratch};
use crate::error::{Result, same};
use crate::numbers::Number;
use crate::{Kernel, MatRef};
use rayon::prelude::*;

/// A copy of B in the layout that one kernel reads, which saves each product the packing.
///
/// ```
/// use tilegrad_native::{Kernel, MatMut, MatRef, Matmul, PackedMatrix};
///
/// let weight = PackedMatrix::new(MatRef::new(&[1.0f32, 2.0, 3.0, 4.0], 2, 2)?, Kernel::best())?;
/// let mut y = [0.0; 2];
/// Matmul::new(MatRef::new(&[1.0f32, 1.0], 1, 2)?, &weight).run(MatMut::new(&mut y, 1, 2)?)?;
/// assert_eq!(y, [4.0, 6.0]);
/// # Ok::<(), tilegrad_native::Error>(())
/// ```
pub struct PackedMatrix {
    pub(super) panels: Buffer,
    pub(super) panel_len: usize,
    pub(super) kernel: Kernel,
    pub(super) micro: &'static Micro,
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) number: Number,
}

impl PackedMatrix {
    /// Packs one matrix for `kernel`, which the products with it then use. If it is f16 or bf16,
    /// their A must be of the same type.
    pub fn new(b: MatRef, kernel: Kernel) -> Result<Self> {
        same("the batch of a matrix to pack", b.shape.batch, 1)?;
        let (rows, cols) = (b.rows(), b.cols());
        let micro = pick_micro(kernel, b.number, b.number);
        let len = panel_len(micro, rows, micro.nr);
        let mut panels = Buffer::zeroed(len.saturating_mul(cols.div_ceil(micro.nr)))?;
        panels.par_chunks_mut(len.max(1)).enumerate().for_each(|(index, panel)| {
            let first = index * micro.nr;
            let columns = b.block(0, 0..rows, first..cols.min(first + micro.nr));
            with_scratch(|staging| pack(kernel, micro, panel, columns, micro.nr, staging));
        });
        Ok(Self { panels, panel_len: len, kernel, micro, rows, cols, number: b.number })
    }
}

impl std::fmt::Debug for PackedMatrix {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "PackedMatrix({} × {} for {})", self.rows, self.cols, self.kernel)
    }
}
