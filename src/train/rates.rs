//! The learning rate of each step.

use super::Schedule;

/// The share of a trapezoid, after the warm-up, over which the rate falls.
const FALLING_SHARE: f64 = 0.7;

#[derive(Clone, Debug)]
pub(super) struct Rates {
    pub schedule: Schedule,
    pub peak: f64,
    pub least: f64,
    pub warmup: u64,
    pub steps: u64,
    /// In order. The rate goes on from where each has left it.
    pub earlier_ends: Vec<EarlierEnd>,
}

/// Up to some step, a run against the clock was heading for another last step.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct EarlierEnd {
    pub until: u64,
    pub steps: u64,
}

impl Rates {
    /// The rate of `step`, counted from 1. The step after the warm-up has the peak, and the last has the minimum.
    pub fn at(&self, step: u64) -> f64 {
        if step <= self.warmup {
            return self.peak * step as f64 / self.warmup as f64;
        }
        let progress = self.progress(step);
        let share = match self.schedule {
            Schedule::Constant => return self.peak,
            Schedule::Linear => 1.0 - progress,
            Schedule::Cosine => 0.5 * (1.0 + (std::f64::consts::PI * progress).cos()),
            Schedule::Trapezoid => ((1.0 - progress) / FALLING_SHARE).min(1.0),
        };
        self.least + share * (self.peak - self.least)
    }

    /// From 0, at the step after the warm-up, to 1.
    fn progress(&self, step: u64) -> f64 {
        let (mut from, mut progress) = (self.warmup + 1, 0.0);
        for EarlierEnd { until, steps } in
            self.earlier_ends.iter().copied().chain([EarlierEnd { until: step, steps: self.steps }])
        {
            let to = until.min(step).max(from);
            progress += (1.0 - progress) * ((to - from) as f64 / steps.saturating_sub(from).max(1) as f64);
            from = to;
        }
        progress
    }

    /// Moves the last step, and changes no rate up to step `done`.
    pub fn end_at(&mut self, steps: u64, done: u64) {
        let (rate, earlier) = (self.at(done), EarlierEnd { until: done, steps: self.steps });
        self.steps = steps;
        if done > 0 && self.at(done) != rate {
            self.earlier_ends.push(earlier);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moving_the_end_keeps_past_rates_and_still_falls_to_the_least() {
        for schedule in [Schedule::Linear, Schedule::Cosine, Schedule::Trapezoid] {
            let mut rates = Rates { schedule, peak: 1.0, least: 0.1, warmup: 5, steps: 100, earlier_ends: Vec::new() };
            for (done, steps) in [(3, 120), (20, 90), (60, 150), (100, 104)] {
                let past = |rates: &Rates| Vec::from_iter((1..=done).map(|step| rates.at(step)));
                let before = past(&rates);
                rates.end_at(steps, done);
                assert_eq!(past(&rates), before, "{schedule:?}");
                assert!((6..steps).all(|step| rates.at(step + 1) <= rates.at(step)));
                assert!((rates.at(steps) - 0.1).abs() < 1e-12 && rates.at(steps - 1) > 0.1);
            }
            // While the rate has not begun to fall, nothing needs storing.
            assert_eq!(rates.earlier_ends.len(), if schedule == Schedule::Trapezoid { 2 } else { 3 });
        }
    }
}
