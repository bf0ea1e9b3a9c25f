//! Activation functions and their slopes. They run inside the matmul's epilogue.

use crate::simd::{Simd, Vector};

/// A function applied to each value. Each is accurate to about 1e-6, and finite for every finite input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`.
    Relu,
    /// GELU by the tanh approximation, as in GPT-2 and llm.c.
    GeluTanh,
    /// GELU by the error function, as in BERT and nanoGPT.
    GeluErf,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `x / (1 + exp(-x))`, as in Llama.
    Silu,
}

/// Beyond this GELU is exactly x or 0 in f32; clamping keeps x³ finite.
const GELU_FLAT: f32 = 15.0;
/// Below minus this the sigmoid is taken as constant, which keeps it from subnormals.
const SIGMOID_FLAT: f32 = 60.0;
const TWICE_ROOT_2_OVER_PI: f32 = 1.595_769_2;
const CUBIC: f32 = 0.044715;

impl Activation {
    #[inline(always)]
    pub(crate) fn value<S: Simd>(self, s: S, x: S::V) -> S::V {
        match self {
            Self::Relu => x.max(s.splat(0.0)),
            Self::Sigmoid => sigmoid(s, x),
            Self::Silu => x.max(s.splat(-SIGMOID_FLAT)) * sigmoid(s, x),
            Self::GeluTanh => x.max(s.splat(-GELU_FLAT)) * tanh_gate(s, clamp(s, x)),
            Self::GeluErf => x.max(s.splat(-GELU_FLAT)) * normal(s, clamp(s, x)).0,
        }
    }

    #[inline(always)]
    pub(crate) fn slope<S: Simd>(self, s: S, x: S::V) -> S::V {
        let (zero, one, unclamped, x) = (s.splat(0.0), s.splat(1.0), x, clamp(s, x));
        match self {
            Self::Sigmoid => sigmoid(s, unclamped) * (one - sigmoid(s, unclamped)),
            Self::Silu => {
                let gate = sigmoid(s, unclamped);
                gate * unclamped.max(s.splat(-SIGMOID_FLAT)).mul_add(one - gate, one)
            }
            Self::Relu => zero.if_less(x, one, zero),
            Self::GeluTanh => {
                let gate = tanh_gate(s, x);
                let inner_slope =
                    (x * x).mul_add(s.splat(3.0 * CUBIC * TWICE_ROOT_2_OVER_PI), s.splat(TWICE_ROOT_2_OVER_PI));
                (x * inner_slope).mul_add(gate * (one - gate), gate)
            }
            Self::GeluErf => {
                let (distribution, density) = normal(s, x);
                x.mul_add(density, distribution)
            }
        }
    }
}

#[inline(always)]
fn sigmoid<S: Simd>(s: S, x: S::V) -> S::V {
    s.splat(1.0) / (s.splat(1.0) + s.exp((s.splat(0.0) - x).min(s.splat(SIGMOID_FLAT))))
}

/// Near zero it is a series, which keeps its relative error small.
#[inline(always)]
pub(crate) fn tanh<S: Simd>(s: S, x: S::V) -> S::V {
    let (square, mut series) = (x * x, s.splat(-17.0 / 315.0));
    for coefficient in [2.0 / 15.0, -1.0 / 3.0, 1.0] {
        series = series.mul_add(square, s.splat(coefficient));
    }
    square.if_less(s.splat(0.04), x * series, sigmoid(s, x + x).mul_add(s.splat(2.0), s.splat(-1.0)))
}

#[inline(always)]
fn clamp<S: Simd>(s: S, x: S::V) -> S::V {
    x.max(s.splat(-GELU_FLAT)).min(s.splat(GELU_FLAT))
}

/// `(1 + tanh u) / 2` with `u = √(2/π) (x + 0.044715 x³)`, computed as the sigmoid of 2u.
#[inline(always)]
fn tanh_gate<S: Simd>(s: S, x: S::V) -> S::V {
    let minus_2u = x * (x * x).mul_add(s.splat(-CUBIC * TWICE_ROOT_2_OVER_PI), s.splat(-TWICE_ROOT_2_OVER_PI));
    s.splat(1.0) / (s.splat(1.0) + s.exp(minus_2u))
}

/// The normal distribution function and density, by formula 26.2.17 of Abramowitz and Stegun.
#[inline(always)]
fn normal<S: Simd>(s: S, x: S::V) -> (S::V, S::V) {
    let (zero, one) = (s.splat(0.0), s.splat(1.0));
    let density = s.splat(0.398_942_3) * s.exp(s.splat(-0.5) * x * x);
    let t = one / x.max(zero - x).mul_add(s.splat(0.231_641_9), one);
    let mut series = s.splat(1.330_274_5);
    for coefficient in [-1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53] {
        series = series.mul_add(t, s.splat(coefficient));
    }
    let tail = density * series * t;
    (x.if_less(zero, tail, one - tail), density)
}
