//! Replies, a pass at a time, so that the user can stop one.

use super::Engine;
use super::subject::Identity;
use crate::app::controls::Group;
use crate::app::protocol::Subject;
use crate::app::{Report, Setup};
use crate::generate::Dialogue;
use crate::{GenerateOptions, Generator, Message, Result};

/// Its cache holds only for the weights that filled it.
pub(super) struct Conversation(Identity, Dialogue);

fn generate_options(options: &Setup) -> Result<GenerateOptions> {
    let (usual, group) = (GenerateOptions::default(), Group::Talking);
    Ok(GenerateOptions {
        max_tokens: options.number("max-tokens", group)?.unwrap_or(usual.max_tokens),
        temperature: options.number("temperature", group)?.unwrap_or(usual.temperature),
        top_k: options.number("top-k", group)?.unwrap_or(usual.top_k),
        top_p: options.number("top-p", group)?.unwrap_or(usual.top_p),
        seed: options.number("seed", group)?.unwrap_or(usual.seed),
        ..usual
    })
}

impl Engine {
    pub(super) async fn reply(
        &mut self,
        (subject, setup): (Subject, &Setup),
        options: &Setup,
        turns: &[String],
        as_chat: bool,
    ) -> Result<()> {
        let (system, options) = (options.get("system"), generate_options(options)?);
        options.check()?;
        let identity = self.load(subject, setup).await?;
        if !as_chat {
            let prompt = turns.last().map_or("", String::as_str);
            return self.stream(&mut self.model(subject).generate(prompt, &options)?).await;
        }
        let kept = self.conversation.take().filter(|kept| kept.0 == identity);
        let mut dialogue = kept.map_or_else(|| Dialogue::new(Vec::new()), |kept| kept.1);
        // A model answers worse without the system message that it was tuned with.
        let own =
            self.run.as_ref().filter(|_| subject != Subject::Chosen).map_or(setup, |run| &run.setup).get("system");
        let system = [system, own].into_iter().find(|text| !text.is_empty()).map(|text| Message::new("system", text));
        let spoken =
            ["user", "assistant"].into_iter().cycle().zip(turns).map(|(role, text)| Message::new(role, text.trim()));
        dialogue.messages = system.into_iter().chain(spoken).collect();

        let (mut generator, forgotten) = dialogue.answer(self.model(subject), &options)?;
        if forgotten > 0 {
            self.notice(&format!("the model's context is full, so it no longer sees the oldest {forgotten} messages"));
        }
        self.stream(&mut generator).await?;
        dialogue.hear(generator);
        self.conversation = Some(Conversation(identity, dialogue));
        Ok(())
    }

    async fn stream(&self, generator: &mut Generator<'_>) -> Result<()> {
        let progress = self.progress();
        while generator.finish_reason().is_none() {
            let piece =
                if progress.give_way().await.is_ok() { generator.advance().await? } else { generator.interrupt()? };
            if !piece.is_empty() {
                (self.report)(Report::Text { piece });
            }
        }
        Ok(())
    }
}
