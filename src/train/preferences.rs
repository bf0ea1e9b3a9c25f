//! Direct preference optimisation. With z = β (lead − the lead before training), a pair's loss is −log σ(z). Its gradient
//! is that of cross-entropy, with the chosen reply's targets weighted βσ(−z) and the rejected one's by minus that.

use super::{Planned, Trainer};
use crate::data::{Batch, Window};
use crate::error::{ensure, error};
use crate::evaluate::{TIE, leads, leads_in};
use crate::model::Network;
use crate::model::load::FoundModel;
use crate::{Dataset, Progress, Result};
use std::collections::{BTreeMap, VecDeque};

/// Pairs whose reference is found together. They are always the same ones, so that sums are rounded alike.
const GROUP: u64 = 16;
/// A pair with a lower σ(−z) teaches nothing, and would make subnormal gradients, which are slow.
const LEAST_PULL: f64 = 1e-10;
const TASK: &str = "Scoring the replies before training";

#[derive(Clone, Copy)]
pub(super) enum Part {
    Training,
    Validation,
}

pub(super) struct Preferences {
    pub beta: f64,
    /// For each part: the leads before training, by row. They stand in for a second model.
    pub reference: [BTreeMap<u32, f32>; 2],
    /// Groups that lack theirs, and how many have been scored since those were listed.
    pending: VecDeque<(Part, Vec<Window>)>,
    scored: u64,
}

/// Sums over some pairs.
#[derive(Clone, Copy, Default)]
pub(super) struct Ranking {
    pub loss: f64,
    /// Of z.
    pub margin: f64,
    /// Pairs whose z is above zero.
    pub right: f64,
}

impl Ranking {
    pub fn mean_of(self, pairs: u64) -> Self {
        let [loss, margin, right] = [self.loss, self.margin, self.right].map(|sum| sum / pairs as f64);
        Self { loss, margin, right }
    }
}

impl Preferences {
    pub fn new(beta: f64) -> Self {
        Self { beta, reference: Default::default(), pending: VecDeque::new(), scored: 0 }
    }

    /// Counts a pair in, and returns σ(−z).
    fn rank(&self, ranking: &mut Ranking, part: Part, row: u32, lead: f64) -> f64 {
        let gain = lead - f64::from(self.reference[part as usize][&row]);
        let z = self.beta * gain;
        ranking.loss += (-z).max(0.0) + (-z.abs()).exp().ln_1p();
        ranking.margin += z;
        ranking.right += f64::from(gain > TIE);
        1.0 / (1.0 + z.exp())
    }

    /// Gives a batch its loss weights, from each target's unweighted loss. `scale` is the weight of a pair.
    pub fn weigh(&self, batch: &mut Batch, losses: &[f32], scale: f64, ranking: &mut Ranking) {
        for (row, [chosen, rejected], lead) in leads_in(&batch.pairs, &batch.sequences, losses) {
            let pull = self.rank(ranking, Part::Training, row, lead);
            let weight = if pull < LEAST_PULL { 0.0 } else { (scale * self.beta * pull) as f32 };
            batch.loss_weights[chosen.own_targets()].fill(weight);
            batch.loss_weights[rejected.own_targets()].fill(-weight);
        }
    }
}

impl Planned {
    fn part(&self, part: Part) -> &Dataset {
        match part {
            Part::Training => &self.data,
            Part::Validation => self.validation.as_ref().expect("only data that is there has pairs listed"),
        }
    }

    /// How many pairs so many steps meet, in whole groups. They are the first in the first epoch's order.
    pub(super) fn pairs_met(&self, steps: u64) -> u64 {
        let met = steps.saturating_mul(self.plan.sequences_per_step()).checked_next_multiple_of(GROUP);
        met.unwrap_or(u64::MAX).min(self.plan.examples.unwrap_or(0))
    }
}

impl Trainer {
    /// Lists the pairs that lack a reference, among those of so many `steps` and, if it `validates`, of a validation.
    pub(super) fn list_references(&mut self, steps: u64, validates: bool) {
        let (Some(preferences), planned) = (&mut self.preferences, &self.planned) else { return };
        let training = Vec::from_iter((0..planned.pairs_met(steps)).map(|index| planned.window(0, index)));
        let validation = Vec::from_iter(planned.validation_pairs().filter(|_| validates));
        let groups = [(Part::Training, &training), (Part::Validation, &validation)]
            .into_iter()
            .flat_map(|(part, pairs)| pairs.chunks(GROUP as usize).map(move |group| (part, group.to_vec())));
        let is_known =
            |part: Part, pair: &Window| preferences.reference[part as usize].contains_key(&(pair.row() as u32));
        let pending = groups.filter(|(part, group)| !group.iter().all(|pair| is_known(*part, pair))).collect();
        (preferences.pending, preferences.scored) = (pending, 0);
    }

    pub(super) fn lacks_references(&self) -> bool {
        self.preferences.as_ref().is_some_and(|preferences| !preferences.pending.is_empty())
    }

    /// The most steps whose pairs all have their reference.
    pub(super) fn steps_with_references(&self) -> u64 {
        let known = self.preferences.as_ref().map(|preferences| preferences.reference[0].len() as u64);
        known
            .filter(|&known| Some(known) < self.plan().examples)
            .map_or(u64::MAX, |known| known / self.plan().sequences_per_step())
    }

    async fn leads_of(
        &mut self,
        part: Part,
        pairs: Vec<Window>,
        progress: &Progress,
    ) -> Result<(BTreeMap<u32, f64>, u64)> {
        let (step, data) = (&mut self.step, self.planned.part(part));
        let buffers = (&mut *step.network as &mut dyn Network, &mut step.head, &mut step.batches);
        leads(&self.model, buffers, data, pairs.into_iter(), progress).await
    }

    /// Scores a listed group on each rank, with weights that must be as they began.
    pub(super) async fn score_references(&mut self) -> Result<()> {
        let ranks = self.planned.host.ranks.clone();
        let own = self.preferences.as_ref().and_then(|preferences| preferences.pending.get(ranks.rank()).cloned());
        let found = match own {
            Some((part, pairs)) => self.leads_of(part, pairs, &Progress::silent()).await?.0,
            None => BTreeMap::new(),
        };
        let all = ranks.gather(Vec::from_iter(found.into_iter().map(|(row, lead)| (row, (lead as f32).to_bits()))))?;
        let Some(Preferences { reference, pending, scored, .. }) = &mut self.preferences else { return Ok(()) };
        for (found, (part, _)) in all.into_iter().zip(std::iter::from_fn(|| pending.pop_front())) {
            for (row, bits) in found {
                reference[part as usize].entry(row).or_insert(f32::from_bits(bits));
            }
            *scored += 1;
        }
        self.planned.host.progress.task(TASK, *scored * GROUP, (*scored + pending.len() as u64) * GROUP, false);
        Ok(())
    }

    /// For a resumed run that goes on to pairs which it has not met. The weights that it began with borrow the gradients'
    /// memory.
    pub(super) async fn score_references_by(&mut self, start: &FoundModel) -> Result<()> {
        start.load_trainable(&self.model, &mut self.step.gradients.tensors)?;
        self.with_gradients_as_weights(async |trainer| {
            let first =
                Vec::from_iter((0..trainer.planned.pairs_met(1).min(GROUP)).map(|at| trainer.planned.window(0, at)));
            let (found, _) = trainer.leads_of(Part::Training, first, &Progress::silent()).await?;
            let known = trainer.preferences.iter().flat_map(|preferences| &preferences.reference[0]);
            // Another device, or another precision, rounds otherwise.
            let is_near = |(row, &then): (&u32, &f32)| {
                found.get(row).is_none_or(|now| (now - f64::from(then)).abs() <= 0.05 * f64::from(then.abs()).max(1.0))
            };
            ensure!(known.into_iter().all(is_near), Input, "it has changed since the run began");
            while trainer.lacks_references() {
                trainer.score_references().await?;
            }
            Ok(())
        })
        .await
    }

    /// The means over a validation's pairs, and the tokens predicted.
    pub(super) async fn rank_validation(&mut self, progress: &Progress) -> Result<(Ranking, u64)> {
        let (found, tokens) =
            self.leads_of(Part::Validation, self.planned.validation_pairs().collect(), progress).await?;
        let (preferences, mut ranking) =
            (self.preferences.as_ref().ok_or_else(|| error!(Usage, "the data has no pairs"))?, Ranking::default());
        found.iter().for_each(|(&row, &lead)| _ = preferences.rank(&mut ranking, Part::Validation, row, lead));
        Ok((ranking.mean_of(found.len() as u64), tokens))
    }
}
