//! What this machine can do at best, and what this process has used.

use crate::Device;
use rayon::prelude::*;
use std::time::Instant;
use tilegrad_native::internal::Buffer;
use tilegrad_native::{MatMut, MatRef, Matmul};

/// The rate at which the CPU's threads read 512 MiB, which is more than any cache holds, in GB/s.
/// They read it as a matrix times a vector, in several prefetched streams: nothing simpler is as fast.
pub(crate) fn read_bandwidth(device: &Device) -> Option<f64> {
    let ((kernel, _), rows, cols) = (device.cpu?, 1 << 16, 1 << 11);
    let measure = || {
        let (mut matrix, vector, mut sums) = (Buffer::zeroed(rows * cols)?, vec![1.0f32; cols], vec![0.0; rows]);
        matrix.par_chunks_mut(1 << 20).for_each(|values| values.fill(1.0));
        let mut pass = || -> crate::Result<f64> {
            let (product, start) = (
                Matmul::new(MatRef::new(&vector, 1, cols)?, MatRef::new(&matrix[..], rows, cols)?.t()),
                Instant::now(),
            );
            product.kernel(kernel).run(MatMut::new(&mut sums, 1, rows)?)?;
            Ok(size_of_val(&*matrix) as f64 / start.elapsed().as_secs_f64() / 1e9)
        };
        (0..7).map(|_| pass()).collect()
    };
    device.run(measure).ok().map(super::median)
}

/// The most memory that this process has held, where the system tells.
pub(crate) fn peak_resident_mib() -> Option<u64> {
    crate::backend::resident_memory().filter(|_| cfg!(target_os = "linux")).map(|[_, peak]| peak >> 20)
}
