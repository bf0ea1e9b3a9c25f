//! Files as things to answer: examples with their replies, prompts, and multiple-choice questions.

use super::build::review;
use super::chat::{Conversation, Omissions, Question, Template};
use super::choices::MultipleChoice;
use super::reading::Piece;
use super::shapes::Use;
use super::{Dataset, Sources, Tokenizer};
use crate::error::{ensure, error};
use crate::progress::listed;
use crate::{ErrorKind, Result};

impl Sources {
    /// The last prompt of each example, with its reply. The first `skipped` rows are left out, and at most `limit` taken.
    pub fn examples_to_answer(&self, tokenizer: &Tokenizer, skipped: u64, limit: usize) -> Result<Vec<Question>> {
        let (template, mut passed) = (self.template(tokenizer)?, 0);
        self.questions(Use::Answers, limit, &mut |conversation, omissions| {
            if passed == skipped {
                return template
                    .examine(conversation, omissions)
                    .map(|found| found.map_or(Asked::Nothing, Asked::This));
            }
            // Rows are counted as a dataset counts them, without any that the template refuses.
            passed += u64::from(!self.options.skip_bad_rows || template.mark_both(conversation).is_ok());
            Ok(Asked::Skipped)
        })
    }

    /// Each record's prompt, or each line of plain text. With `as_messages`, a text alone is a user's message.
    pub fn prompts(&self, tokenizer: &Tokenizer, as_messages: bool) -> Result<Vec<Question>> {
        let (template, mut has_lone_text) = (self.template(tokenizer)?, false);
        let questions = self.questions(Use::Prompts, usize::MAX, &mut |mut conversation, omissions| {
            conversation.is_lone_text &= !as_messages;
            has_lone_text |= conversation.is_lone_text;
            template.ask(conversation, omissions).map(|found| found.map_or(Asked::Nothing, Asked::This))
        })?;
        if has_lone_text && tokenizer.chat_template.is_some() {
            self.options
                .progress
                .notice("A prompt alone is continued as it is; with --chat it is answered as a message.");
        }
        Ok(questions)
    }

    /// At most `limit` questions, and a dataset with an example for each choice of each. `fields` hold the choices,
    /// unless it is empty. With `as_messages`, each context is a user's message.
    pub fn multiple_choice(
        &self,
        tokenizer: &Tokenizer,
        (fields, as_messages): (&[String], bool),
        seq_len: usize,
        limit: usize,
    ) -> Result<(Vec<MultipleChoice>, Dataset)> {
        let literal = self.options.literal_special_tokens.then(|| tokenizer.literal());
        ensure!(literal.is_none() || !as_messages, Usage, "--literal-special-tokens cannot be used with --chat");
        let template = as_messages.then(|| self.template(tokenizer)).transpose()?;
        let (mut questions, mut examples) = (Vec::new(), Vec::new());
        self.read_for(Use::Choices(fields.to_vec()), &mut |piece| {
            let Piece::MultipleChoice(question, place) = piece else {
                return Err(error!(Input, "this is running text, not multiple-choice questions; add --data-format"));
            };
            match question.examples(literal.as_ref().unwrap_or(tokenizer), template.as_ref(), seq_len) {
                Ok(own) => {
                    examples.extend(own);
                    questions.push(question);
                }
                Err(problem) => self.bad_row(place, problem)?,
            }
            Ok(questions.len() < limit)
        })?;
        ensure!(!questions.is_empty(), Input, "the data holds no questions");
        self.read_before.set(true);
        Ok((questions, Dataset::from_examples(&examples)?))
    }

    fn template<'t>(&self, tokenizer: &'t Tokenizer) -> Result<Template<'t>> {
        Template::as_settled(tokenizer, self.options.literal_special_tokens, &self.options.settled)
    }

    fn questions(
        &self,
        purpose: Use,
        limit: usize,
        ask: &mut dyn FnMut(Conversation, &mut Omissions) -> Result<Asked>,
    ) -> Result<Vec<Question>> {
        let wanted = if purpose == Use::Prompts { "prompt" } else { "reply to compare with" };
        let (mut questions, mut omissions, mut left_out) = (Vec::new(), Omissions::default(), 0);
        self.read_for(purpose, &mut |piece| {
            let Piece::Conversation(conversation, place) = piece else {
                return Err(error!(
                    Input,
                    "running text has no prompts and replies; leave out --generate for its loss"
                ));
            };
            match ask(conversation, &mut omissions) {
                Ok(Asked::This(question)) => questions.push(question),
                Ok(Asked::Nothing) => left_out += 1,
                Ok(Asked::Skipped) => {}
                Err(problem) => self.bad_row(place, problem)?,
            }
            Ok(questions.len() < limit)
        })?;
        ensure!(!questions.is_empty(), Input, "no row of the data has a {wanted}");
        let left_out = (left_out > 0)
            .then(|| format!("Left out {left_out} of {} rows, which have no {wanted}.", questions.len() + left_out));
        omissions.notices().chain(left_out).for_each(|notice| self.notice(&notice));
        self.read_before.set(true);
        Ok(questions)
    }

    fn notice(&self, text: &str) {
        if !self.read_before.get() {
            self.options.progress.notice(text);
        }
    }

    /// Reads for as long as `visit` asks for more.
    fn read_for(&self, purpose: Use, visit: &mut dyn FnMut(Piece) -> Result<bool>) -> Result<()> {
        self.reading.take();
        let result = self.read_as(&purpose, &self.list, "Reading", &mut |piece| {
            ensure!(visit(piece)?, Interrupted, "that is enough");
            Ok(())
        });
        result.or_else(|error| if error.kind() == ErrorKind::Interrupted { Ok(()) } else { Err(error) })?;
        let reading = self.reading.take();
        if matches!(purpose, Use::Choices(_)) && !reading.unused_fields.is_empty() {
            let unused = listed(&reading.unused_fields);
            self.notice(&format!(
                "The model is not shown these fields: {unused}. --prompt-field names those that it is."
            ));
        }
        review(&reading, &self.options, true)
    }
}

enum Asked {
    This(Question),
    Nothing,
    Skipped,
}
