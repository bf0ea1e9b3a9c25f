//! A run's events, kept in a form that plots quickly however long it is.

use crate::progress::printable;
use crate::{Event, Plan};

/// Each level of a series has the means of this many points of the level below.
const FOLD: usize = 4;
const MAX_SAMPLES: usize = 200;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Axis {
    Step,
    Time,
}

/// Points of step, seconds and value, in order, at every level of detail.
#[derive(Default)]
pub(super) struct Series(Vec<Vec<[f64; 3]>>);

impl Series {
    fn push(&mut self, mut point: [f64; 3]) {
        for level in 0.. {
            if level == self.0.len() {
                self.0.push(Vec::new());
            }
            let points = &mut self.0[level];
            points.push(point);
            if !points.len().is_multiple_of(FOLD) {
                break;
            }
            point = std::array::from_fn(|i| {
                points[points.len() - FOLD..].iter().map(|point| point[i]).sum::<f64>() / FOLD as f64
            });
        }
    }

    /// The mean of the last `count` values.
    pub fn recent(&self, count: usize) -> Option<f64> {
        let points = self.0.first()?;
        Some(points.iter().rev().take(count).map(|point| point[2]).sum::<f64>() / count.min(points.len()) as f64)
    }

    /// At most about `most` points that cover `visible`, or else everything.
    pub fn points(&self, axis: Axis, visible: Option<(f64, f64)>, most: usize) -> Vec<[f64; 2]> {
        let (x, (from, to)) = (axis as usize, visible.unwrap_or((f64::MIN, f64::MAX)));
        let mut shown = self.0.iter().map(|points| {
            let (first, end) =
                (points.partition_point(|point| point[x] < from), points.partition_point(|point| point[x] <= to));
            &points[first.saturating_sub(1)..points.len().min(end.max(first) + 1)]
        });
        shown.find(|points| points.len() <= most).unwrap_or_default().iter().map(|point| [point[x], point[2]]).collect()
    }
}

/// A running mean that forgets at `weight` a point, corrected so that it starts at the first value.
pub(super) fn smoothed(points: &[[f64; 2]], weight: f64) -> Vec<[f64; 2]> {
    let (mut sum, mut total) = (0.0, 0.0);
    let next = |&[x, y]: &[f64; 2]| {
        (sum, total) = (weight * sum + y, weight * total + 1.0);
        [x, sum / total]
    };
    points.iter().map(next).collect()
}

#[derive(Default)]
pub(super) struct Curves {
    pub name: String,
    pub plan: Option<Plan>,
    pub step: u64,
    /// In steps alone, so pauses leave no gap.
    pub seconds: f64,
    pub loss: Series,
    pub validation: Series,
    pub tokens_per_second: Series,
    pub gflops: Series,
    pub step_ms: Series,
    pub lr: Series,
    pub grad_norm: Series,
    /// Of preferences.
    pub margin: Series,
    pub ranked_rightly: Series,
    /// How it last ended, unless it has gone on since.
    pub done: Option<Event>,
    /// A running mean of the seconds in the forward pass, the loss, the backward pass and the update.
    pub phases: Option<[f64; 4]>,
    /// The latest is last. Each has its step, and any prompt.
    pub samples: Vec<(u64, Option<String>, String)>,
}

impl Curves {
    pub fn named(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    pub fn add(&mut self, event: Event, phases: Option<[f64; 4]>) {
        match event {
            Event::Plan(plan) => self.plan = Some(plan),
            Event::Step {
                step,
                loss,
                grad_norm,
                lr,
                step_ms,
                tokens_per_second,
                gflops,
                margin,
                accuracy,
                steps,
                ..
            } if step > self.step => {
                self.done = None;
                self.plan.iter_mut().zip(steps).for_each(|(plan, steps)| plan.steps = steps);
                (self.step, self.seconds) = (step, self.seconds + step_ms.max(0.0) / 1e3);
                let all = [
                    &mut self.loss,
                    &mut self.grad_norm,
                    &mut self.lr,
                    &mut self.step_ms,
                    &mut self.tokens_per_second,
                    &mut self.gflops,
                ];
                all.into_iter()
                    .zip([loss, grad_norm, lr, step_ms, tokens_per_second, gflops])
                    .for_each(|(series, value)| series.push([step as f64, self.seconds, value]));
                for (series, value) in [(&mut self.margin, margin), (&mut self.ranked_rightly, accuracy)] {
                    value.inspect(|&value| series.push([step as f64, self.seconds, value]));
                }
                // The first step also pays for fresh memory, so the second replaces it.
                let before = self.phases.filter(|_| step > 2).or(phases);
                self.phases =
                    before.zip(phases).map(|(before, now)| std::array::from_fn(|i| 0.9 * before[i] + 0.1 * now[i]));
            }
            Event::Eval { step, loss, .. } => self.validation.push([step as f64, self.seconds, loss]),
            Event::Done { .. } => self.done = Some(event),
            Event::Sample { step, text, prompt, .. } => {
                self.samples.drain(..self.samples.len().saturating_sub(MAX_SAMPLES));
                self.samples.push((step, prompt.as_deref().map(printable), printable(text.trim())));
            }
            _ => {}
        }
    }

    pub fn seconds_left(&self) -> Option<f64> {
        Some(self.plan.as_ref()?.steps.saturating_sub(self.step) as f64 * self.step_ms.recent(20)? / 1e3)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_steps_give_few_points_and_every_step_when_zoomed_in() {
        let mut series = Series::default();
        (1..=1_000_000).for_each(|step| series.push([f64::from(step), 0.0, 2.0 * f64::from(step)]));
        let all = series.points(Axis::Step, None, 1000);
        assert!(
            (250..=1000).contains(&all.len())
                && all[all.len() - 1][0] > 990_000.0
                && all.iter().all(|[x, y]| *y == 2.0 * x)
        );
        assert_eq!(
            series.points(Axis::Step, Some((500_000.0, 500_002.0)), 1000).iter().map(|[x, _]| *x).collect::<Vec<_>>(),
            [499_999.0, 500_000.0, 500_001.0, 500_002.0, 500_003.0]
        );
    }
}
