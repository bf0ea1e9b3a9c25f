//! A conversation as something to answer: its last prompt, laid out as in training, and the reply that it has.

use super::{Conversation, Omissions, Template, field, has_role};
use crate::{Result, Tokenizer};

/// Tokens to continue.
#[derive(Clone, Default)]
pub(crate) struct Prompt {
    pub tokens: Vec<u32>,
    /// Ends the reply, besides the model's own stop tokens.
    pub closing_token: Option<u32>,
}

impl Prompt {
    pub fn of_text(tokenizer: &Tokenizer, text: &str) -> Result<Self> {
        Ok(Self {
            tokens: tokenizer.start_token.into_iter().chain(tokenizer.encode(text)?).collect(),
            closing_token: None,
        })
    }
}

pub(crate) struct Question {
    /// The last message before the reply.
    pub text: String,
    pub prompt: Prompt,
    /// Empty if the reply is not wanted.
    pub reference: String,
}

impl Template<'_> {
    /// Asks for the last reply that would be learned, if there is one.
    pub(in crate::data) fn examine(
        &self,
        mut conversation: Conversation,
        omissions: &mut Omissions,
    ) -> Result<Option<Question>> {
        let Some(index) = (1..conversation.messages.len()).rfind(|&index| conversation.learned[index]) else {
            return Ok(None);
        };
        omissions.add(self.adapt(&mut conversation)?);
        let reference = self.reference(&conversation, index)?;
        Ok(Some(Question { reference, ..self.question(conversation, index)? }))
    }

    /// Asks for the reply that ends the conversation, or else for the one that would follow it.
    pub(in crate::data) fn ask(
        &self,
        mut conversation: Conversation,
        omissions: &mut Omissions,
    ) -> Result<Option<Question>> {
        if conversation.is_lone_text {
            let text = field(&conversation.messages[0], "content").to_string();
            let tokenizer = self.literal.as_ref().map_or(self.tokenizer, |literal| &literal.0);
            return Ok(Some(Question { prompt: Prompt::of_text(tokenizer, &text)?, text, reference: String::new() }));
        }
        omissions.add(self.adapt(&mut conversation)?);
        let is_answered = conversation.messages.last().is_some_and(|last| has_role(last, "assistant"));
        let count = conversation.messages.len() - usize::from(is_answered);
        (count > 0).then(|| self.question(conversation, count)).transpose()
    }

    fn question(&self, conversation: Conversation, count: usize) -> Result<Question> {
        let text = field(&conversation.messages[count - 1], "content").to_string();
        Ok(Question { text, prompt: self.prompt_after(conversation, count)?, reference: String::new() })
    }

    /// A reply's text. Calls to tools are as the template writes them, since that is what the model learns.
    fn reference(&self, conversation: &Conversation, index: usize) -> Result<String> {
        if !field(&conversation.messages[index], "tool_calls").is_true() {
            return Ok(field(&conversation.messages[index], "content").to_string());
        }
        let (prompt, through) = (self.render(conversation, index, true)?, self.render(conversation, index + 1, false)?);
        let reply = &through[self.reply_start(conversation, index, &prompt, &through)?..];
        let Some(end) = self.reply_end(conversation, reply) else { return Ok(reply.to_owned()) };
        let closing = self.tokenizer.specials_in(&reply[..end]).last().filter(|special| special.end == end);
        Ok(reply[..closing.map_or(end, |special| special.start)].to_owned())
    }
}
