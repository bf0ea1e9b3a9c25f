//! Matrix multiplication for every CPU, and the other kernels that train a transformer.
//!
//! One driver does the blocking, packing, threading and epilogue; each instruction set adds a small
//! micro-kernel. The fastest [`Kernel`] that the processor supports is picked at run time.
//!
//! ```
//! use tilegrad_native::{Activation, MatMut, MatRef, Matmul};
//!
//! let x = [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0]; // [2, 3]
//! let weight = [1.0f32, 0.0, -1.0, 0.5, 0.5, 0.5]; // [2, 3], one row for each output
//! let mut y = [0.0; 4];
//! Matmul::new(MatRef::new(&x, 2, 3)?, MatRef::new(&weight, 2, 3)?.t())
//!     .bias(&[1.0, 1.0])
//!     .activation(Activation::Relu)
//!     .run(MatMut::new(&mut y, 2, 2)?)?;
//! assert_eq!(y, [0.0, 4.0, 0.0, 8.5]);
//! # Ok::<(), tilegrad_native::Error>(())
//! ```
//!
//! Work runs on the current [rayon] pool: the global one, or the one whose `install` you are in.
//! On one kernel, results have the same bits at any thread count.
#![allow(unsafe_code)]

mod accelerate;
mod activation;
mod arch;
mod attention;
mod blocks;
mod buffer;
mod caches;
mod dropout;
mod embedding;
mod error;
mod gated;
mod kernel;
#[doc(hidden)]
pub mod ladder;
mod loss;
mod matmul;
mod norm;
mod numbers;
mod optimizers;
mod parallel;
mod peak;
mod quantize;
mod reduce;
mod rotary;
mod simd;
mod softmax;
mod view;

pub use activation::Activation;
pub use error::Error;
pub use half::{bf16, f16};
pub use kernel::Kernel;
pub use loss::HeadLoss;
pub use matmul::{Matmul, Operand, PackedMatrix, Position};
pub use view::{Element, MatMut, MatRef};

/// What the `tilegrad` crate needs besides. It pins this crate's exact version; these are not public API.
#[doc(hidden)]
pub mod internal {
    pub use crate::accelerate::Accelerate;
    pub use crate::arch::apple::{Amx, CoreLevel, Sysctl, Units};
    pub use crate::arch::prefetch_value;
    #[cfg(all(target_arch = "aarch64", any(target_os = "macos", target_os = "linux")))]
    pub use crate::arch::probe::pretend_chip;
    pub use crate::attention::{
        AttentionShape, Ragged, Sequence, WeightDropout, Window, attention, attention_backward, attention_workspace,
    };
    pub use crate::buffer::{Buffer, reserve_scratch};
    pub use crate::dropout::{Dropout, dropout};
    pub use crate::embedding::{Lookup, embedding, embedding_backward};
    pub use crate::gated::{gated, gated_backward};
    pub use crate::kernel::{
        gains_from_int8, integer_instructions, integer_variants, multiplies_bf16, rounding_to_bf16, rounding_to_int8,
        vector_kernel,
    };
    pub use crate::loss::cap_logits;
    pub use crate::norm::{Gain, Normed, norm, norm_backward_input, norm_backward_weight};
    pub use crate::numbers::{BLOCK, Number, decode, decode_bytes, encode};
    pub use crate::optimizers::{AdamW, Muon, MuonMatrix, PackedMoments, adamw, adamw8, muon};
    pub use crate::parallel::{Shared, record_sharing, with_threads_awake};
    pub use crate::peak::multiply_add_loop;
    pub use crate::reduce::{add_scaled, column_sums, sum_of_squares};
    pub use crate::rotary::{Rotation, rotary};
    pub use crate::softmax::softmax;
    pub use crate::view::encoded;
}

#[doc(hidden)]
pub mod plain;
