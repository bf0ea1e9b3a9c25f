//! Training in f16. The loss is multiplied by a power of two, so that small gradients survive their rounding, and
//! dividing the result by it again is exact. A step that overflows is made again: no batch is lost.

use super::step::Outcome;
use crate::formats::checkpoint::LossScale;

/// A typical logit's gradient is then about 2⁻⁸, well above f16's least normal value of 2⁻¹⁴.
const FIRST_SCALE_FOR_A_TARGET: u64 = 256;
/// So many steps with no overflow double the scale, as in PyTorch.
const STEPS_TO_GROW: u32 = 2000;
/// The square of a scaled gradient's norm still fits in f32.
const MAX_EXPONENT: u32 = 40;

/// What follows from an attempt at a step.
#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Keep,
    Repeat,
    /// For this reason.
    RepeatInF32(&'static str),
}

impl LossScale {
    pub(super) fn for_a_step_of(targets: u64) -> Self {
        let exponent = FIRST_SCALE_FOR_A_TARGET.saturating_mul(targets.max(1)).ilog2().min(MAX_EXPONENT);
        Self { exponent, clean_steps: 0, is_in_f32: false }
    }

    pub(super) fn factor(self) -> f64 {
        if self.is_in_f32 { 1.0 } else { (1u64 << self.exponent.min(MAX_EXPONENT)) as f64 }
    }

    pub(super) fn judge(&mut self, &Outcome { gradient_overflowed, operand_overflowed, .. }: &Outcome) -> Verdict {
        if operand_overflowed || (gradient_overflowed && self.exponent == 0) {
            self.is_in_f32 = true;
            return Verdict::RepeatInF32(match operand_overflowed {
                true => "a weight or an activation is beyond the range of f16",
                false => "a gradient is beyond the range of f16 even unscaled",
            });
        }
        if gradient_overflowed {
            (self.exponent, self.clean_steps) = (self.exponent - 1, 0);
            return Verdict::Repeat;
        }
        self.clean_steps += 1;
        if self.clean_steps >= STEPS_TO_GROW {
            (self.exponent, self.clean_steps) = (MAX_EXPONENT.min(self.exponent + 1), 0);
        }
        Verdict::Keep
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scale_halves_on_an_overflow_doubles_after_clean_steps_and_ends_below_one() {
        let (clean, mut scale) = (Outcome::default(), LossScale::for_a_step_of(8192 + 100));
        let overflow = Outcome { gradient_overflowed: true, ..clean };
        assert_eq!(scale.factor(), 256.0 * 8192.0);
        (0..1999).for_each(|_| assert_eq!(scale.judge(&clean), Verdict::Keep));
        assert_eq!((scale.judge(&overflow), scale.factor()), (Verdict::Repeat, 128.0 * 8192.0));
        (0..1999).for_each(|_| assert_eq!(scale.judge(&clean), Verdict::Keep));
        assert_eq!(scale.factor(), 128.0 * 8192.0);
        assert_eq!((scale.judge(&clean), scale.factor()), (Verdict::Keep, 256.0 * 8192.0));
        (0..21).for_each(|_| assert_eq!(scale.judge(&overflow), Verdict::Repeat));
        assert!(scale.factor() == 1.0 && matches!(scale.judge(&overflow), Verdict::RepeatInF32(_)) && scale.is_in_f32);
    }

    /// Most tokens' rows of the head get only the gradient of an unlikely logit: here 1 / (512 × 50,257).
    #[cfg(feature = "gpu")]
    #[test]
    #[ignore = "needs a GPU; a software one will do"]
    fn without_the_scale_small_gradients_are_lost() {
        use crate::{Dataset, Device, DeviceKind, DeviceOptions, Event, Precision, TrainOptions, Trainer, block_on};
        let gradient = |kind, loss_scale| {
            let options = DeviceOptions { kind, gpu_limits: Some("default".into()), ..DeviceOptions::default() };
            let config = crate::formats::config::Config::gpt2(50257, 16, 1, 1, 32);
            let model =
                crate::model::load::FoundModel::random(config).build(&block_on(Device::open(&options)).unwrap());
            let (batch_size, precision) = (Some(32), Precision::F16);
            let options = TrainOptions { batch_size, precision, val_fraction: 0.0, ..TrainOptions::default() };
            let data = Dataset::from_tokens(&Vec::from_iter(0..1000));
            let mut trainer = Trainer::new(model.unwrap(), data, None, options).unwrap();
            trainer.loss_scale = loss_scale;
            trainer.find(|event| matches!(event, Ok(Event::Step { .. }))).unwrap().unwrap();
            block_on(trainer.gradient("transformer.wte.weight")).unwrap().split_off(1000 * 32)
        };
        let exact = gradient(DeviceKind::Cpu, None);
        let error = |loss_scale| {
            let found = gradient(DeviceKind::Gpu, loss_scale);
            let differences: f32 = found.iter().zip(&exact).map(|(found, exact)| (found - exact).abs()).sum();
            differences / exact.iter().map(|exact| exact.abs()).sum::<f32>()
        };
        let (scaled, unscaled) =
            (error(None), error(Some(LossScale { exponent: 0, clean_steps: 0, is_in_f32: false })));
        assert!(scaled < 0.01 && unscaled > 0.1, "{scaled} and {unscaled}");
    }
}
