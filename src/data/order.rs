//! The order of training windows. It is a pure function of the seed, so a resumed run needs only its step.

use crate::mix;

/// Each epoch shifts the windows by a random offset, and visits each of them once in a random order.
#[derive(Clone, Copy)]
pub(crate) struct Order {
    seed: u64,
    len: u64,
    /// Windows in an epoch.
    pub windows: u64,
    /// Tokens that the windows leave over, to shift them by.
    slack: u64,
}

impl Order {
    /// For windows of `len + 1` of `tokens` tokens, which must be at least that many.
    pub fn new(tokens: u64, len: usize, seed: u64) -> Self {
        let len = len as u64;
        let windows = ((tokens - len) / len).max(1);
        Self { seed, len, windows, slack: tokens - 1 - windows * len }
    }

    pub fn of_examples(count: u64, seed: u64) -> Self {
        Self { seed, len: 1, windows: count, slack: 0 }
    }

    /// Where the run's `index`th window starts.
    pub fn start(&self, index: u64) -> u64 {
        let key = mix(&[self.seed, index / self.windows]);
        key % (self.slack + 1) + shuffled(index % self.windows, self.windows, key) * self.len
    }
}

/// A permutation of `0..count` that needs no table: a Feistel network on the next power of four,
/// applied again until the result is in range.
fn shuffled(mut index: u64, count: u64, key: u64) -> u64 {
    let half_bits = (count.ilog2() + 2) / 2;
    let mask = (1 << half_bits) - 1;
    loop {
        let (mut left, mut right) = (index >> half_bits, index & mask);
        for round in 0..6 {
            (left, right) = (right, left ^ (mix(&[key, round, right]) & mask));
        }
        index = left << half_bits | right;
        if index < count {
            return index;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_visits_each_window_once_and_the_next_differs() {
        for (tokens, len) in [(9, 8), (16, 8), (17, 8), (1000, 7), (4097, 1), (65_537, 64)] {
            let order = Order::new(tokens, len, 5);
            let epoch = |epoch| (0..order.windows).map(|i| order.start(epoch * order.windows + i)).collect::<Vec<_>>();
            let mut starts = epoch(0);
            assert!(order.windows < 10 || (starts != epoch(1) && !starts.is_sorted()));
            starts.sort_unstable();
            assert!(starts.windows(2).all(|pair| pair[1] - pair[0] == len as u64));
            assert!(starts[starts.len() - 1] + (len as u64) < tokens);
        }
    }
}
