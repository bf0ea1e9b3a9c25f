//! Which tokens of a conversation are learned: each reply, after the very prompt that it would see in use, up to the
//! token that ends its turn.
//!
//! Where one reply's prompt continues the last reply, as it does under most templates, the two share an example.
//! Where a template rewrites earlier turns, as Qwen3's does, a new example starts.

use super::adapt::thought_after;
use super::template::PLACEHOLDER;
use super::{Conversation, Omissions, Template, has_role, message};
use crate::Result;
use crate::error::error;

/// One sequence to train on.
#[derive(Default)]
pub(in crate::data) struct Example {
    /// Each with whether it is learned.
    pub tokens: Vec<(u32, bool)>,
    /// Whether its conversation has replies too far in to be learned, which are not marked.
    pub is_cut: bool,
}

impl Example {
    fn extend(&mut self, tokens: &[u32], are_learned: bool) {
        self.tokens.extend(tokens.iter().map(|&token| (token, are_learned)));
    }

    fn is_start_of(&self, tokens: &[u32]) -> bool {
        self.tokens.len() <= tokens.len() && self.tokens.iter().zip(tokens).all(|((own, _), other)| own == other)
    }
}

/// The turns of the latest prompt, and their tokens. The next prompt mostly has the same.
type Turns = Vec<(String, Vec<u32>)>;

impl Template<'_> {
    /// There is at least one example, even if nothing in it is learned.
    pub(in crate::data) fn mark(&self, mut conversation: Conversation) -> Result<(Vec<Example>, Omissions)> {
        let omissions = self.adapt(&mut conversation)?;
        let mark = self.literal.as_ref().map(|literal| literal.protect(&mut conversation)).transpose()?.flatten();
        let (conversation, count) = (&conversation, conversation.messages.len());
        let whole = self.render(conversation, count, false)?;
        let (mut examples, mut example, mut turns) = (Vec::new(), Example::default(), Turns::new());
        // The text of the example so far, and whether the prompts have grown too long since the user last spoke.
        let (mut text, mut is_too_long) = (String::new(), false);
        for index in (1..count).filter(|&index| conversation.learned[index]) {
            let follows_user = has_role(&conversation.messages[index - 1], "user");
            if is_too_long && !follows_user {
                continue;
            }
            let prompt = self.render(conversation, index, true)?;
            let prompt_tokens = self.encode_prompt(conversation, &prompt, &mut turns, mark)?;
            is_too_long = prompt_tokens.len() > self.longest_prompt;
            example.is_cut |= is_too_long;
            // A template may drop reasoning when the user speaks again. After that, prompts only grow.
            match (is_too_long, follows_user) {
                (true, true) => break,
                (true, false) => continue,
                (false, _) => {}
            }
            if !example.is_start_of(&prompt_tokens) {
                examples.push(std::mem::take(&mut example));
            }
            example.extend(&prompt_tokens[example.tokens.len()..], false);

            let is_last = index + 1 == count;
            let rendered = (!is_last).then(|| self.render(conversation, index + 1, false)).transpose()?;
            let through = rendered.as_ref().unwrap_or(&whole);
            let reply = &through[self.reply_start(conversation, index, &prompt, through)?..];
            let end = self.reply_end(conversation, reply);
            let reply = &reply[..end.unwrap_or(reply.len())];
            // Such a template is written for replies that are past. The model itself must still think.
            let drops_thoughts = self.abilities(conversation).drops_thoughts;
            let reply = match drops_thoughts.then(|| thought_after(&prompt, &conversation.messages[index])).flatten() {
                Some(thought) => &(thought + reply.trim_start()),
                None => reply,
            };
            example.extend(&self.encode(&prompt, reply, mark)?, true);
            // Under a template that closes no turn, the model would never learn to stop.
            example.extend(self.tokenizer.end_token.filter(|_| end.is_none()).as_slice(), true);
            text = prompt + reply;
        }
        // What follows the last reply is not learned, but belongs to the row's length.
        if let Some(rest) = whole.strip_prefix(&text) {
            example.extend(&self.encode(&text, rest, mark)?, false);
        }
        examples.push(example);
        Ok((examples, omissions))
    }

    fn encode_prompt(
        &self,
        conversation: &Conversation,
        prompt: &str,
        turns: &mut Turns,
        mark: Option<char>,
    ) -> Result<Vec<u32>> {
        let closing = self.variant(conversation).closing.as_ref();
        let Some((_, closing)) = closing.filter(|(token, _)| self.tokenizer.added_token_is_special(*token).is_some())
        else {
            return self.encode("", prompt, mark);
        };
        let (mut tokens, mut done) = (Vec::new(), 0);
        for (index, turn) in prompt.split_inclusive(closing.as_str()).enumerate() {
            if turns.get(index).is_none_or(|(known, _)| known != turn) {
                turns.truncate(index);
                turns.push((turn.to_owned(), self.encode(&prompt[..done], turn, mark)?));
            }
            tokens.extend_from_slice(&turns[index].1);
            done += turn.len();
        }
        Ok(tokens)
    }

    /// Where reply `index` starts in `through`, the text that ends with it.
    pub(super) fn reply_start(
        &self,
        conversation: &Conversation,
        index: usize,
        prompt: &str,
        through: &str,
    ) -> Result<usize> {
        if through.starts_with(prompt) {
            return Ok(prompt.len());
        }
        // The template writes a turn otherwise once it is answered: it may move the system message, or open a thought
        // for the model. So see where it puts a reply.
        let mut answered = conversation.clone();
        answered.messages[index] = message("assistant", PLACEHOLDER);
        let text = self.render(&answered, index + 1, false)?;
        let (head, _) = text.rsplit_once(PLACEHOLDER).ok_or_else(|| {
            error!(Input, "the model's chat template does not write the reply in message {}", index + 1)
        })?;
        let head = if prompt.ends_with(char::is_whitespace) { head } else { head.trim_end() };
        Ok(through.floor_char_boundary(head.bytes().zip(through.bytes()).take_while(|(a, b)| a == b).count()))
    }

    /// Where the token that closes the reply ends, if there is one. A call to a tool may have a stop token of its own.
    pub(super) fn reply_end(&self, conversation: &Conversation, reply: &str) -> Option<usize> {
        let end_of = |text: &str| reply.rfind(text).filter(|_| !text.is_empty()).map(|at| at + text.len());
        let closing = self.variant(conversation).closing.as_ref().and_then(|(_, text)| end_of(text));
        closing.or_else(|| {
            self.tokenizer.stop_tokens().filter_map(|token| end_of(&self.tokenizer.token_text(token)?)).max()
        })
    }
}
