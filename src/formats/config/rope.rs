//! The rates at which rotary positions turn.

use super::Fields;
use crate::Result;
use crate::error::{ensure, error};
use serde_json::{Value, json};
use std::f64::consts::TAU;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rope {
    pub theta: f64,
    pub scaling: Option<Scaling>,
}

/// Slows the rates, for a longer context.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
pub(crate) enum Scaling {
    Linear {
        factor: f64,
    },
    /// Fast pairs keep their rate, slow ones are slowed by the whole factor, and those between are blended.
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_max_position_embeddings: u64,
    },
}

impl Rope {
    pub fn unscaled(theta: f64) -> Self {
        Self { theta, scaling: None }
    }

    /// From an object such as `rope_scaling`, which may have the one type of scaling that is `known` for its model.
    pub(super) fn read(mut fields: Fields, default_theta: f64, known: &str) -> Result<Self> {
        fields.refuse_unless("partial_rotary_factor", &[json!(1), json!(1.0)])?;
        let theta = fields.get(&["rope_theta"], default_theta)?;
        let kind = fields.get(&["rope_type", "type"], "default".to_owned())?;
        if kind == "default" {
            return Ok(Self::unscaled(theta));
        }
        ensure!(kind == known, Input, "`rope_scaling` is of type \"{kind}\", and only \"{known}\" is supported here");
        fields.0.insert("rope_type".to_owned(), kind.into());
        let scaling = serde_json::from_value(Value::Object(fields.0));
        Ok(Self { theta, scaling: Some(scaling.map_err(|cause| error!(Input, "`rope_scaling` is wrong: {cause}"))?) })
    }

    pub(super) fn check(self) -> Result<()> {
        ensure!(self.theta > 0.0 && self.theta.is_finite(), Input, "`rope_theta` cannot be {}", self.theta);
        let is_sound = |scaling| match scaling {
            Scaling::Linear { factor } => factor > 0.0,
            Scaling::Llama3 { factor, low_freq_factor: low, high_freq_factor: high, .. } => factor > 0.0 && high > low,
        };
        ensure!(
            self.scaling.is_none_or(is_sound),
            Input,
            "`rope_scaling` needs a positive factor, and any high_freq_factor above its low_freq_factor"
        );
        Ok(())
    }

    /// For each pair of a head's values: its angle per position, and what the scaling divides that by.
    pub fn frequencies(self, head_size: usize) -> impl Iterator<Item = (f64, f64)> {
        (0..head_size / 2).map(move |pair| {
            let frequency = self.theta.powf(-2.0 * pair as f64 / head_size as f64);
            let divisor = match self.scaling {
                None => 1.0,
                Some(Scaling::Linear { factor }) => factor,
                Some(Scaling::Llama3 {
                    factor,
                    low_freq_factor,
                    high_freq_factor,
                    original_max_position_embeddings,
                }) => {
                    let turns = original_max_position_embeddings as f64 * frequency / TAU;
                    let kept = ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0.0, 1.0);
                    1.0 / (kept + (1.0 - kept) / factor)
                }
            };
            (frequency, divisor)
        })
    }

    /// With a scaling of Llama 3's that gives these `divisors`, if there is one. GGUF keeps only those.
    pub fn with_divisors(self, divisors: &[f32], context: usize) -> Option<Self> {
        let factor = divisors.iter().copied().fold(1.0, f32::max).into();
        // Slowest first: each pair's turns in the original context, and the share of its rate that it keeps.
        let original = (context as u64 / 2).clamp(1, 8192);
        let point = |((frequency, _), &divisor): ((f64, f64), &f32)| {
            (original as f64 * frequency / TAU, (factor / f64::from(divisor) - 1.0) / (factor - 1.0))
        };
        let mut points: Vec<(f64, f64)> = self.frequencies(2 * divisors.len()).zip(divisors).map(point).collect();
        points.reverse();
        // That share is a ramp. Its steepest step has its slope, and a point on it.
        let slope_of = |step: &[(f64, f64)]| (step[1].1 - step[0].1) / (step[1].0 - step[0].0);
        let scaling =
            points.windows(2).max_by(|a, b| slope_of(a).total_cmp(&slope_of(b))).filter(|_| factor > 1.0).map(|step| {
                let low_freq_factor = step[0].0 - step[0].1 / slope_of(step);
                let high_freq_factor = low_freq_factor + 1.0 / slope_of(step);
                Scaling::Llama3 {
                    factor,
                    low_freq_factor,
                    high_freq_factor,
                    original_max_position_embeddings: original,
                }
            });
        let fitted = Self { scaling, ..self };
        let is_near = |((_, found), &given): ((f64, f64), &f32)| (found / f64::from(given) - 1.0).abs() < 1e-4;
        fitted.frequencies(2 * divisors.len()).zip(divisors).all(is_near).then_some(fitted)
    }
}
