//! Aligned memory: long-lived buffers, and each thread's scratch for packing.

use crate::error::{Error, Result};
use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::cell::Cell;
use std::ptr::NonNull;

/// AMX loads pairs of registers from 128-byte boundaries; that also keeps vectors within cache lines.
const ALIGNMENT: usize = 128;
const HUGE_PAGE: usize = 2 << 20;

/// Zeroed f32 values that start on a 128-byte boundary, on huge pages where Linux grants them.
pub struct Buffer {
    allocation: NonNull<u8>,
    layout: Layout,
    values: NonNull<[f32]>,
}

// SAFETY: a buffer owns its memory, as a `Vec<f32>` does.
unsafe impl Send for Buffer {}
// SAFETY: shared references only read.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Pages are not touched until they are used.
    pub fn zeroed(len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<f32>());
        let huge = cfg!(target_os = "linux") && bytes >= HUGE_PAGE;
        let alignment = if huge { HUGE_PAGE } else { ALIGNMENT };
        // Aligning by hand keeps the allocator on calloc, which gets zero pages without writing them.
        let refused = Error::OutOfMemory { bytes };
        let layout = Layout::from_size_align(bytes.saturating_add(alignment), 1).map_err(|_| refused.clone())?;
        // SAFETY: the size is at least `alignment`, so not zero.
        let allocation = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or(refused)?;
        // SAFETY: the offset is below `alignment`, which the allocation has to spare.
        let start = unsafe { allocation.add(allocation.addr().get().wrapping_neg() % alignment) };
        #[cfg(target_os = "linux")]
        if huge {
            // SAFETY: the range is ours, and the advice changes no contents. A refusal costs only speed.
            unsafe { libc::madvise(start.as_ptr().cast(), bytes / HUGE_PAGE * HUGE_PAGE, libc::MADV_HUGEPAGE) };
        }
        Ok(Self { allocation, layout, values: NonNull::slice_from_raw_parts(start.cast(), len) })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: allocated in `zeroed` with this layout.
        unsafe { dealloc(self.allocation.as_ptr(), self.layout) }
    }
}

impl std::ops::Deref for Buffer {
    type Target = [f32];
    fn deref(&self) -> &[f32] {
        // SAFETY: the values are initialised, aligned and ours.
        unsafe { self.values.as_ref() }
    }
}

impl std::ops::DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as in `deref`, and `&mut self` is exclusive.
        unsafe { self.values.as_mut() }
    }
}

pub(crate) const SCRATCH_BYTES: usize = 2 << 20;

thread_local!(static SCRATCH: Cell<Option<Buffer>> = const { Cell::new(None) });

/// Lends this thread's scratch. A nested call, from a caller's epilogue, gets a buffer of its own.
pub(crate) fn with_scratch(f: impl FnOnce(&mut [f32])) {
    let mut scratch = SCRATCH.try_with(Cell::take).ok().flatten().unwrap_or_else(|| {
        Buffer::zeroed(SCRATCH_BYTES / size_of::<f32>())
            .unwrap_or_else(|_| std::alloc::handle_alloc_error(Layout::new::<[u8; SCRATCH_BYTES]>()))
    });
    f(&mut scratch);
    let _ = SCRATCH.try_with(|slot| slot.set(Some(scratch)));
}

/// As [`with_scratch`], for `len` values. If they are more than it holds, they are allocated.
pub(crate) fn with_scratch_of(len: usize, f: impl FnOnce(&mut [f32])) -> Result<()> {
    if len > SCRATCH_BYTES / size_of::<f32>() {
        return Buffer::zeroed(len).map(|mut buffer| f(&mut buffer));
    }
    with_scratch(|scratch| f(&mut scratch[..len]));
    Ok(())
}

/// Takes this thread's scratch, pages and all, now instead of in its first product.
pub fn reserve_scratch() {
    with_scratch(|scratch| scratch.fill(0.0));
}
