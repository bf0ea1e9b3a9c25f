//! The choice of instruction set.

use crate::arch::{self, Isa};
use crate::error::{Error, Result};
use crate::matmul::micro::{Integers, Micro};
use crate::numbers::Number;
use std::sync::OnceLock;

/// An instruction set that this processor has been found to run. There is no other way to get one.
///
/// ```
/// use tilegrad_native::Kernel;
///
/// assert_eq!(Kernel::named("portable")?, Kernel::available()[0]);
/// println!("the fastest here is {}", Kernel::best());
/// # Ok::<(), tilegrad_native::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Kernel {
    pub(crate) name: &'static str,
    pub(crate) isa: Isa,
    pub(crate) f32: &'static Micro,
    pub(crate) bf16: Option<&'static Micro>,
    pub(crate) unit: Option<MatrixUnit>,
    pub(crate) integers: &'static Integers,
    /// Whether a product with a B in blocks rounds A to 8 bits, however many rows it has.
    pub(crate) rounds_to_int8: bool,
    /// Whether every product first rounds both operands to bf16.
    pub(crate) rounds_to_bf16: bool,
}

/// A coprocessor that takes the large matrix products. A cluster of cores shares one.
#[derive(Clone, Copy)]
pub(crate) struct MatrixUnit {
    /// One for each number type that it takes, f32 first.
    pub micros: &'static [Micro],
    /// How many threads it takes to keep the chip's units busy.
    pub threads: usize,
}

impl Kernel {
    pub(crate) fn new(name: &'static str, isa: Isa, f32: &'static Micro) -> Self {
        let integers = isa.integers().pop().expect("every instruction set has a way");
        Self { name, isa, f32, bf16: None, unit: None, integers, rounds_to_int8: false, rounds_to_bf16: false }
    }

    /// Every kernel that runs here, slowest first. `portable` is always the first.
    pub fn available() -> &'static [Kernel] {
        static KERNELS: OnceLock<Vec<Kernel>> = OnceLock::new();
        KERNELS.get_or_init(arch::detect)
    }

    /// The fastest kernel that runs here.
    pub fn best() -> Kernel {
        let kernels = Self::available();
        kernels[kernels.len() - 1]
    }

    /// The kernel called `portable`, `avx2`, `avx512`, `neon`, `amx`, `sme` or `wasm`, if it runs here.
    pub fn named(name: &str) -> Result<Kernel> {
        let kernels = Self::available();
        kernels.iter().copied().find(|kernel| kernel.name.eq_ignore_ascii_case(name)).ok_or_else(|| Error::Kernel {
            name: name.to_owned(),
            available: kernels.iter().map(|kernel| kernel.name).collect::<Vec<_>>().join(", "),
        })
    }

    /// The name that [`Kernel::named`] takes.
    pub fn name(self) -> &'static str {
        self.name
    }

    pub(crate) fn without_matrix_unit(self) -> Kernel {
        Self { unit: None, ..self }
    }
}

/// `kernel` itself or, if it has a matrix unit, the vector kernel beside that unit.
pub fn vector_kernel(kernel: Kernel) -> Kernel {
    let vectors = Kernel::available().iter().rfind(|other| other.unit.is_none());
    vectors.copied().filter(|_| kernel.unit.is_some()).unwrap_or(kernel)
}

/// `kernel`, with both operands of every product rounded to bf16 on the way in. Sums stay f32.
pub fn rounding_to_bf16(kernel: Kernel) -> Kernel {
    Kernel { rounds_to_bf16: true, ..kernel }
}

/// `kernel`, multiplying any B that is packed in blocks on integers. A is rounded to 8 bits on the way in.
pub fn rounding_to_int8(kernel: Kernel) -> Kernel {
    Kernel { rounds_to_int8: true, ..kernel }
}

/// `kernel` with each of its ways to multiply integers that run here, slowest first. It has the last by itself.
pub fn integer_variants(kernel: Kernel) -> Vec<Kernel> {
    kernel.isa.integers().into_iter().map(|integers| Kernel { integers, ..kernel }).collect()
}

/// The instructions with which `kernel` multiplies integers.
pub fn integer_instructions(kernel: Kernel) -> &'static str {
    kernel.integers.name
}

/// Whether they do more in a cycle than its f32 products.
pub fn gains_from_int8(kernel: Kernel) -> bool {
    (kernel.integers.outruns_f32)() && kernel.unit.is_none()
}

/// Whether `kernel` has instructions that multiply bf16.
pub fn multiplies_bf16(kernel: Kernel) -> bool {
    crate::matmul::pick_micro(kernel, Number::Bf16, Number::Bf16).input == Number::Bf16
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Kernel {}

impl std::fmt::Display for Kernel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name)
    }
}

impl std::fmt::Debug for Kernel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name)
    }
}
