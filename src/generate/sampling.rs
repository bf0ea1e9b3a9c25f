//! Picks a token from a distribution.

use rand::Rng;

pub(super) fn likeliest(values: &[f32]) -> u32 {
    (0..values.len()).fold(0, |best, index| if values[index] > values[best] { index } else { best }) as u32
}

/// Draws among the `top_k` likeliest tokens (0 is all), and within those the fewest that hold `top_p` of
/// their probability. `order` is scratch.
pub(super) fn draw(
    probabilities: &[f32],
    top_k: usize,
    top_p: f64,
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
            (0, 1.0, [0.1, 0.4, 0.0, 0.3, 0.2]),
            (2, 1.0, [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0, 0.0]),
            (0, 0.8, [0.0, 4.0 / 9.0, 0.0, 3.0 / 9.0, 2.0 / 9.0]),
            (2, 0.5, [0.0, 1.0, 0.0, 0.0, 0.0]),
        ];
        for (top_k, top_p, expected) in cases {
            let (mut random, mut shares) = (rand_pcg::Pcg64Mcg::seed_from_u64(1), [0.0f64; 5]);
            for _ in 0..20_000 {
                shares[draw(&probabilities, top_k, top_p, &mut Vec::new(), &mut random) as usize] += 1.0 / 20_000.0;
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
