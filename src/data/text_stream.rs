//! Tokens to text, as they are generated.

use super::Tokenizer;
use crate::Result;

/// Decodes token by token, holding back a character until all its bytes have come.
pub(crate) struct TextStream {
    /// The token before those held, since some decoders drop a space at the start; then those held.
    tokens: Vec<u32>,
    /// The tokens that are only there for that, and the bytes of their text.
    before: (usize, usize),
}

impl TextStream {
    pub fn after(tokenizer: &Tokenizer, earlier: &[u32]) -> Result<Self> {
        let last = &earlier[earlier.len().saturating_sub(1)..];
        let text = tokenizer.decode(last)?;
        let (last, bytes) = if text.contains(char::REPLACEMENT_CHARACTER) { (&[][..], 0) } else { (last, text.len()) };
        Ok(Self { tokens: last.to_vec(), before: (last.len(), bytes) })
    }

    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> Result<String> {
        self.tokens.push(token);
        let text = self.held(tokenizer)?;
        if text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        *self = Self::after(tokenizer, &self.tokens)?;
        Ok(text)
    }

    /// The text that has not been given out.
    pub fn held(&self, tokenizer: &Tokenizer) -> Result<String> {
        let text = tokenizer.decode(&self.tokens)?;
        text.get(self.before.1..)
            .map_or_else(|| tokenizer.decode(&self.tokens[self.before.0..]), |held| Ok(held.to_owned()))
    }
}
