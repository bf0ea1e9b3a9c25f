//! Multiple choice, by how likely the model finds each choice.

use super::Evaluation;
use crate::data::MultipleChoice;
use crate::generate::place_of_highest;
use crate::{Dataset, Model, Progress, Result};
use std::collections::HashMap;

/// What a model makes of one question.
pub(super) struct Choosing {
    /// Of each choice, summed over its tokens.
    pub log_likelihoods: Vec<f64>,
    /// The place of the highest; and of the highest for each of its characters.
    pub likeliest: usize,
    pub likeliest_by_length: usize,
}

impl Model {
    /// `examples` has one for each choice of each question. The loss is that of the right choices.
    pub(super) async fn choose(
        &self,
        questions: &[MultipleChoice],
        examples: &Dataset,
        progress: &Progress,
    ) -> Result<(Vec<Choosing>, Evaluation)> {
        let mut losses = Vec::new();
        self.evaluate_each(examples, self.config().context, progress, Some(&mut losses)).await?;
        let (mut all, mut first, mut sum, mut tokens) = (Vec::new(), 0, 0.0, 0);
        for MultipleChoice { choices, answer, .. } in questions {
            // A choice that is listed twice ties with itself, however its sums were rounded.
            let mut by_text = HashMap::new();
            let score = |(choice, loss): (_, &f64)| *by_text.entry(choice).or_insert(-loss);
            let scores: Vec<_> = choices.iter().zip(&losses[first..]).map(score).collect();
            let by_length = scores.iter().zip(choices).map(|(score, choice)| score / choice.chars().count() as f64);
            let (likeliest, likeliest_by_length) = (place_of_highest(&scores), place_of_highest(by_length));
            let right = examples.window((first + answer) as u64, 0);
            sum -= scores[*answer];
            tokens += examples.marked(&right).filter(|&(_, is_target)| is_target).count() as u64;
            first += choices.len();
            all.push(Choosing { log_likelihoods: scores, likeliest, likeliest_by_length });
        }
        let loss = sum / tokens as f64;
        Ok((all, Evaluation { loss, perplexity: loss.exp(), tokens }))
    }
}
