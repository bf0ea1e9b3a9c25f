//! Generated answers against their references.

use crate::Result;
use crate::error::error;
use regex::Regex;
use std::collections::HashMap;
use unicode_segmentation::UnicodeSegmentation;

pub(crate) struct Grader {
    /// Picks the answer out of a text.
    pattern: Option<Regex>,
}

pub(crate) struct Grade {
    pub is_exact: bool,
    pub f1: f64,
}

impl Grader {
    pub fn new(pattern: Option<&str>) -> Result<Self> {
        let compile = |pattern| Regex::new(pattern).map_err(|cause| error!(Usage, "--extract is not valid: {cause}"));
        Ok(Self { pattern: pattern.map(compile).transpose()? })
    }

    /// The text, trimmed. With a pattern: its last match that is not empty, or the first group in that to take part.
    pub fn answer_in<'t>(&self, text: &'t str) -> Option<&'t str> {
        let Some(pattern) = &self.pattern else { return Some(text.trim()) };
        let answers =
            pattern.captures_iter(text).filter_map(|found| found.iter().skip(1).flatten().next().or(found.get(0)));
        answers.map(|answer| answer.as_str().trim()).filter(|answer| !answer.is_empty()).last()
    }

    /// A reference that the pattern does not match counts whole, since it may be the bare answer. Such a prediction
    /// is wrong.
    pub fn grade(&self, prediction: &str, reference: &str) -> Grade {
        match (self.answer_in(prediction), self.answer_in(reference).unwrap_or(reference.trim())) {
            (None, _) => Grade { is_exact: false, f1: 0.0 },
            (Some(answer), expected) if answer == expected => Grade { is_exact: true, f1: 1.0 },
            (Some(answer), expected) => Grade { is_exact: false, f1: word_f1(answer, expected) },
        }
    }
}

/// The harmonic mean of precision and recall, over Unicode's words in lower case. Each word matches at most once.
fn word_f1(answer: &str, expected: &str) -> f64 {
    let mut counts = HashMap::<String, [usize; 2]>::new();
    for (side, text) in [answer, expected].into_iter().enumerate() {
        text.unicode_words().for_each(|word| counts.entry(word.to_lowercase()).or_default()[side] += 1);
    }
    let (common, all) = counts.values().fold((0, 0), |(common, all), &[a, b]| (common + a.min(b), all + a + b));
    2.0 * common as f64 / all.max(1) as f64
}
