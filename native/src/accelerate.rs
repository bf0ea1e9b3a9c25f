//! Apple's BLAS, as a peer for benchmarks. It is looked up at run time, so nothing links to it.

use crate::error::{Error, Result, same};

type Sgemm =
    unsafe extern "C" fn(i32, i32, i32, i32, i32, i32, f32, *const f32, i32, *const f32, i32, f32, *mut f32, i32);

/// `cblas_sgemm` from the Accelerate framework.
#[derive(Clone, Copy)]
pub struct Accelerate(Sgemm);

impl Accelerate {
    /// `None` anywhere but on macOS.
    pub fn load() -> Option<Self> {
        #[cfg(target_os = "macos")]
        // SAFETY: the names are C strings, the library is never closed, and `Sgemm` is CBLAS's signature.
        unsafe {
            let library =
                libc::dlopen(c"/System/Library/Frameworks/Accelerate.framework/Accelerate".as_ptr(), libc::RTLD_LAZY);
            let symbol = (!library.is_null()).then(|| libc::dlsym(library, c"cblas_sgemm".as_ptr()))?;
            std::mem::transmute::<*mut libc::c_void, Option<Sgemm>>(symbol).map(Self)
        }
        #[cfg(not(target_os = "macos"))]
        None
    }

    /// `c [m, n] = a [m, k] · b [k, n]`, all row-major.
    pub fn matmul(self, c: &mut [f32], a: &[f32], b: &[f32], [m, n, k]: [usize; 3]) -> Result<()> {
        const ROW_MAJOR: i32 = 101;
        const AS_IT_IS: i32 = 111;
        let size = |size| {
            i32::try_from(size)
                .ok()
                .filter(|&size| size > 0)
                .ok_or(Error::Unsupported("a size is outside CBLAS's range"))
        };
        let (rows, cols, depth) = (size(m)?, size(n)?, size(k)?);
        [(a.len(), m * k), (b.len(), k * n), (c.len(), m * n)]
            .into_iter()
            .try_for_each(|(len, needed)| same("the length of a matrix", len, needed))?;
        // SAFETY: the lengths were just checked against the sizes.
        unsafe {
            self.0(
                ROW_MAJOR,
                AS_IT_IS,
                AS_IT_IS,
                rows,
                cols,
                depth,
                1.0,
                a.as_ptr(),
                depth,
                b.as_ptr(),
                cols,
                0.0,
                c.as_mut_ptr(),
                cols,
            )
        };
        Ok(())
    }
}
