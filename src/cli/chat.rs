//! `tilegrad chat`.

use super::Out;
use super::flags::{DeviceFlags, ModelFlags, remind_of_system};
use super::generate::stream;
use super::signals::Signals;
use super::typing::{FENCE, Keyboard, Typed};
use crate::data::Template;
use crate::error::ensure;
use crate::generate::Dialogue;
use crate::model::Cost;
use crate::progress::to_stderr;
use crate::{ErrorKind, FinishReason, GenerateOptions, Message, Model, Result};
use std::time::{Duration, Instant};

/// With piped input the next reply starts at once, so for this long after one is stopped, Ctrl-C ends the chat.
const SECOND_PRESS: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(super) struct Chat {
    #[command(flatten)]
    model: ModelFlags,
    /// A system message, in place of the template's own
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    #[command(flatten)]
    options: GenerateOptions,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Chat {
    pub async fn run(self, out: Out, signals: &Signals) -> Result<()> {
        self.options.check()?;
        let mut model = self.model.load(&self.device, Cost::of_token_decoded).await?;
        // A template that cannot be read is refused before anything is typed.
        Template::new(model.tokenizer()?, false)?;
        if model.tokenizer()?.chat_template.is_none() {
            to_stderr("The model has no chat template, so turns are laid out as `User:` and `Assistant:` lines.");
        }
        remind_of_system(&model.origin, self.system.as_ref());
        let mut keyboard = Keyboard::open()?;
        if keyboard.is_terminal() {
            to_stderr(&format!(
                "Type a message. Paste one of several lines, or put it between lines of {FENCE}.\nCtrl-C stops a reply, /new starts again, and /quit or Ctrl-D ends."
            ));
        }
        let mut dialogue = Dialogue::new(self.system.iter().map(|text| Message::new("system", text)).collect());
        let (opening, mut stopped_at) = (dialogue.messages.len(), None::<Instant>);
        loop {
            match keyboard.read()? {
                Typed::Quit => break,
                Typed::New => dialogue.messages.truncate(opening),
                Typed::Message(text) => {
                    dialogue.messages.push(Message::new("user", text));
                    let may_be_stopped =
                        keyboard.is_terminal() || stopped_at.is_none_or(|at| at.elapsed() > SECOND_PRESS);
                    let answer =
                        async |model: &Model| self.answer(model, &mut dialogue, out, signals, may_be_stopped).await;
                    match model.wherever_it_fits(answer).await {
                        Ok(reason) => stopped_at = (reason == FinishReason::Interrupted).then(Instant::now),
                        // Such as a character that the model lacks. Someone is there to type another message.
                        Err(error) if error.kind() == ErrorKind::Input && keyboard.is_terminal() => {
                            to_stderr(&format!("error: {error}"));
                            dialogue.messages.pop();
                        }
                        Err(error) => return Err(error),
                    }
                }
            }
        }
        ensure!(stopped_at.is_none() || keyboard.is_terminal(), Interrupted, "interrupted");
        Ok(())
    }

    async fn answer(
        &self,
        model: &Model,
        dialogue: &mut Dialogue,
        out: Out,
        signals: &Signals,
        may_be_stopped: bool,
    ) -> Result<FinishReason> {
        let ctrl_c = may_be_stopped.then(|| signals.catch_ctrl_c());
        let (mut generator, forgotten) = dialogue.answer(model, &self.options)?;
        let (is_full, unseen) =
            (format!("The context of {} tokens is full", model.config().context), generator.unseen());
        if forgotten > 0 {
            to_stderr(&format!("{is_full}, so the model forgets the oldest {forgotten} messages."));
        }
        let reason = stream(out, &mut generator, || ctrl_c.as_ref().is_some_and(|ctrl_c| ctrl_c.was_pressed())).await?;
        if generator.unseen() > unseen {
            to_stderr(&format!("{is_full}, so the end of that reply was written without the conversation's start."));
        }
        dialogue.hear(generator);
        Ok(reason)
    }
}
