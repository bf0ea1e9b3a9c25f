//! The arithmetic of products, and what a device makes of each kind.

use super::{Device, Number};
use tilegrad_native::internal::{gains_from_int8, integer_instructions, multiplies_bf16};

/// The arithmetic of a model's products. Sums, what trains and the optimiser are always f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// f32 throughout.
    #[default]
    F32,
    /// Products take bf16 operands, and activations are kept in bf16.
    Bf16,
    /// Products with frozen weights take 8-bit integers.
    Int8,
    /// For training on a GPU: products take f16 operands, under a loss scale.
    F16,
}

impl Precision {
    /// As the flag has it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::F16 => "f16",
        }
    }

    /// Of the weights, as a product takes them.
    pub(crate) fn number(self) -> Number {
        match self {
            Self::F32 => Number::F32,
            Self::Bf16 => Number::Bf16,
            Self::Int8 => Number::Q8,
            Self::F16 => Number::F16,
        }
    }
}

impl Device {
    /// As [`Device::precision_for`], in a training step, where f16 has a loss scale and its overflows are dealt with.
    pub(crate) fn precision_for_training(&self, wanted: Precision) -> (Precision, Option<String>) {
        #[cfg(feature = "gpu")]
        let has_f16 = self.gpu.as_ref().is_some_and(|gpu| gpu.has_f16());
        #[cfg(not(feature = "gpu"))]
        let has_f16 = false;
        let note = match wanted {
            Precision::F16 if has_f16 => return (wanted, None),
            Precision::F16 if self.cpu.is_some() => {
                "only a GPU multiplies in f16, so on the CPU this run is in f32".into()
            }
            Precision::F16 => format!("{} has no f16 in its shaders, so this run is in f32", self.name),
            _ => return self.precision_for(wanted),
        };
        (Precision::F32, Some(note))
    }

    /// The precision that it uses when asked for `wanted`, and what to say if that brings no gain.
    pub(crate) fn precision_for(&self, wanted: Precision) -> (Precision, Option<String>) {
        let note = match (wanted, self.cpu) {
            (Precision::F16, _) => return (Precision::F32, Some("f16 is for training, so this is in f32".to_owned())),
            (Precision::Bf16, None) => {
                "a GPU has no bf16 instructions through WebGPU, so this run is in f32".to_owned()
            }
            (Precision::Int8, None) => "only the CPU multiplies in int8, so on a GPU this run is in f32".to_owned(),
            (Precision::Bf16, Some((kernel, _))) if !multiplies_bf16(kernel) => {
                format!("the {kernel} kernel has no bf16 instructions here: bf16 saves memory, but is slower than f32")
            }
            (Precision::Int8, Some((kernel, _))) if !gains_from_int8(kernel) => format!(
                "the {kernel} kernel has only {} for integers here: int8 saves memory, but is no faster than f32",
                integer_instructions(kernel)
            ),
            _ => return (wanted, None),
        };
        (if self.cpu.is_some() { wanted } else { Precision::F32 }, Some(note))
    }
}
