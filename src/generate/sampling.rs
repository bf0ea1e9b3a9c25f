//! Picks a token from its logits. The steps are those of transformers, in its order.

use super::GenerateOptions;
use crate::Result;
use crate::error::ensure;
use rand::Rng;
use tilegrad_native::{Kernel, internal as native};

/// The token to follow `earlier`. The logits are overwritten, and `order` is scratch.
pub(super) fn pick(
    logits: &mut [f32],
    earlier: &[u32],
    options: &GenerateOptions,
    order: &mut Vec<u32>,
    random: &mut impl Rng,
) -> Result<u32> {
    ensure!(
        logits.iter().fold(true, |finite, logit| finite & logit.is_finite()),
        Diverged,
        "the model's output is not finite; its weights are damaged"
    );
    if options.repetition_penalty != 1.0 {
        earlier.clone_into(order);
        penalise(logits, order, options.repetition_penalty as f32);
    }
    // Below this, dividing by the temperature overflows, and the draw is certain anyway.
    if options.temperature < 1e-6 || options.top_k == 1 {
        return Ok(place_of_highest(logits.iter().copied()) as u32);
    }
    native::softmax(Kernel::best(), logits, logits.len(), (1.0 / options.temperature) as f32)?;
    Ok(draw(logits, options, order, random))
}

/// Each token counts once, however often it is among `tokens`.
fn penalise(logits: &mut [f32], tokens: &mut Vec<u32>, penalty: f32) {
    tokens.sort_unstable();
    tokens.dedup();
    for &token in tokens.iter() {
        if let Some(logit) = logits.get_mut(token as usize) {
            *logit = if *logit < 0.0 { *logit * penalty } else { *logit / penalty };
        }
    }
}

/// The first, on a tie.
pub(crate) fn place_of_highest<T: PartialOrd>(scores: impl IntoIterator<Item = T>) -> usize {
    let highest = scores.into_iter().enumerate().reduce(|best, next| if next.1 > best.1 { next } else { best });
    highest.map_or(0, |(place, _)| place)
}

/// Draws among the `top_k` likeliest tokens, within those the fewest that hold `top_p` of their probability, and within
/// those the ones with at least `min_p` of the likeliest's.
fn draw(
    probabilities: &[f32],
    &GenerateOptions { top_k, top_p, min_p, .. }: &GenerateOptions,
    order: &mut Vec<u32>,
    random: &mut impl Rng,
) -> u32 {
    let probability = |token: &u32| f64::from(probabilities[*token as usize]);
    let likelier = |a: &u32, b: &u32| probability(b).total_cmp(&probability(a)).then(a.cmp(b));
    order.clear();
    order.extend(0..probabilities.len() as u32);
    if (1..order.len()).contains(&top_k) {
        order.select_nth_unstable_by(top_k, likelier);
        order.truncate(top_k);
    }
    if top_k > 0 || top_p < 1.0 {
        order.sort_unstable_by(likelier);
    }
    // How many tokens it takes for the running sum to pass `share` of the whole.
    let count_to = |order: &[u32], share: f64| {
        let (goal, mut sum) = (share * order.iter().map(probability).sum::<f64>(), 0.0);
        let passes = |token| {
            sum += probability(token);
            sum > goal
        };
        order.iter().position(passes).map_or(order.len(), |index| index + 1)
    };
    order.truncate(count_to(order, top_p));
    if min_p > 0.0 {
        let least = min_p * f64::from(probabilities[place_of_highest(probabilities)]);
        order.retain(|token| probability(token) >= least);
    }
    order[count_to(order, random.random()) - 1]
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::SeedableRng;

    #[test]
    fn draws_follow_the_truncated_distribution() {
        let probabilities = [0.1, 0.4, 0.0, 0.3, 0.2];
        let cases = [
            (0, 1.0, 0.0, [0.1, 0.4, 0.0, 0.3, 0.2]),
            (2, 1.0, 0.0, [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0, 0.0]),
            (0, 0.8, 0.0, [0.0, 4.0 / 9.0, 0.0, 3.0 / 9.0, 2.0 / 9.0]),
            (2, 0.5, 0.0, [0.0, 1.0, 0.0, 0.0, 0.0]),
            (0, 1.0, 0.4, [0.0, 4.0 / 9.0, 0.0, 3.0 / 9.0, 2.0 / 9.0]),
            (0, 0.8, 0.6, [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0, 0.0]),
            (0, 1.0, 1.0, [0.0, 1.0, 0.0, 0.0, 0.0]),
        ];
        for (top_k, top_p, min_p, expected) in cases {
            let options = GenerateOptions { top_k, top_p, min_p, ..GenerateOptions::default() };
            let (mut random, mut shares) = (rand_pcg::Pcg64Mcg::seed_from_u64(1), [0.0f64; 5]);
            for _ in 0..20_000 {
                shares[draw(&probabilities, &options, &mut Vec::new(), &mut random) as usize] += 1.0 / 20_000.0;
            }
            for (share, expected) in shares.into_iter().zip(expected) {
                assert!(
                    (share - expected).abs() < 0.015 && (share == 0.0) == (expected == 0.0),
                    "{top_k} {top_p}: {shares:?}"
                );
            }
        }
    }
}
