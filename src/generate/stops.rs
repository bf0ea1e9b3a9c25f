//! Ends a text before any of the texts to stop at, which may span tokens.

/// Holds back the end of the text for as long as a stop may start there.
#[derive(Default)]
pub(super) struct StopFinder {
    held: String,
}

impl StopFinder {
    /// Adds to `text` what is certain to come before any stop, and returns whether one has come.
    pub fn push(&mut self, piece: &str, stops: &[String], text: &mut String) -> bool {
        self.held.push_str(piece);
        if let Some(start) = stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            text.push_str(&std::mem::take(&mut self.held)[..start]);
            return true;
        }
        let may_start = |&at: &usize| stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let certain = self.held.char_indices().map(|(at, _)| at).find(may_start).unwrap_or(self.held.len());
        text.extend(self.held.drain(..certain));
        false
    }

    /// At the end of a text, what is held back is no stop.
    pub fn release(&mut self, text: &mut String) {
        text.extend(self.held.drain(..));
    }
}
