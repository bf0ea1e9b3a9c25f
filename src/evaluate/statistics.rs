//! How far a score on a sample of examples can be trusted.

use std::cmp::Ordering;

/// The normal quantile that leaves 2.5% on each side.
const Z: f64 = 1.959_963_984_540_054;

/// So many right out of so many.
#[derive(Clone, Copy)]
pub(super) struct Share {
    pub right: usize,
    pub of: usize,
}

impl Share {
    pub fn of(outcomes: impl ExactSizeIterator<Item = bool>) -> Self {
        Self { of: outcomes.len(), right: outcomes.filter(|&is_right| is_right).count() }
    }

    pub fn fraction(self) -> f64 {
        self.right as f64 / self.of as f64
    }

    /// Wilson's interval at 95%. Unlike the fraction plus or minus two errors, it holds for none right, or all.
    pub fn interval(self) -> [f64; 2] {
        let (right, count) = (self.right as f64, self.of as f64);
        let reach = Z * (right * (count - right) / count + Z * Z / 4.0).sqrt();
        let [low, high] = [-reach, reach].map(|reach| (right + Z * Z / 2.0 + reach) / (count + Z * Z));
        [low.clamp(0.0, self.fraction()), high.clamp(self.fraction(), 1.0)]
    }

    /// The sample's deviation over the root of its size. One example has none.
    pub fn standard_error(self) -> Option<f64> {
        (self.of > 1).then(|| (self.fraction() * (1.0 - self.fraction()) / (self.of - 1) as f64).sqrt())
    }
}

/// Two models on the same examples.
#[derive(serde::Serialize)]
pub(crate) struct Difference {
    /// Examples on which the first does better, and worse.
    pub better: usize,
    pub worse: usize,
    /// How often equally good models would split those so unevenly: the exact two-sided sign test, or McNemar's.
    pub p_value: f64,
    /// Whether that is below one time in twenty.
    pub significant: bool,
}

impl Difference {
    /// Each ordering is the first model's merit against the second's.
    pub fn of(orderings: impl Iterator<Item = Ordering> + Clone) -> Self {
        let [better, worse] =
            [Ordering::Greater, Ordering::Less].map(|side| orderings.clone().filter(|&found| found == side).count());
        // Binomial terms in logarithms, since 2 to the -changed soon underflows.
        let changed = (better + worse) as f64;
        let (mut log_term, mut tail) = (-changed * std::f64::consts::LN_2, 0.0);
        for k in 0..=better.min(worse) {
            tail += log_term.exp();
            log_term += ((changed - k as f64) / (k + 1) as f64).ln();
        }
        let p_value = (2.0 * tail).min(1.0);
        Self { better, worse, p_value, significant: p_value < 0.05 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From SciPy's `binomtest`.
    #[test]
    fn intervals_and_p_values_agree_with_scipy() {
        for (right, of, expected) in [
            (0, 30, [0.0000000000, 0.1135133932]),
            (4, 30, [0.0530965548, 0.2968132668]),
            (1, 1, [0.2065493144, 1.0000000000]),
            (470, 1000, [0.4392399146, 0.5009896909]),
        ] {
            let found = Share { right, of }.interval();
            assert!(found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-9), "{found:?}");
        }
        for (better, worse, expected) in [
            (0, 0, 1.0),
            (4, 0, 1.25000000e-01),
            (3, 3, 1.00000000e+00),
            (2, 11, 2.24609375e-02),
            (5100, 4900, 4.65855277e-02),
        ] {
            let sides = [(Ordering::Greater, better), (Ordering::Equal, 3), (Ordering::Less, worse)];
            let found = Difference::of(sides.into_iter().flat_map(|(side, count)| std::iter::repeat_n(side, count)));
            assert!((found.p_value / expected - 1.0).abs() < 1e-6, "{}", found.p_value);
        }
    }
}
