//! `tilegrad generate`.

use super::Out;
use super::flags::{DeviceFlags, FieldFlags, ModelFlags, refuse, remind_of_system, sequences};
use crate::data::{Sources, Split, read_whole_text};
use crate::error::ensure;
use crate::generate::{Reply, USUAL_SEQUENCES};
use crate::model::Cost;
use crate::progress::{printable, to_stderr};
use crate::{DataOptions, FinishReason, GenerateOptions, Generator, Message, Model, Progress, Result};
use serde_json::json;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Instant;

#[derive(clap::Args)]
pub(super) struct Generate {
    #[command(flatten)]
    model: ModelFlags,
    /// The text to continue (default: start a new text)
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true, allow_hyphen_values = true)]
    prompt: String,
    /// A file, or - for standard input, that is all one prompt, but for a last line break
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompt_file: Option<PathBuf>,
    /// Files of prompts: a line of text each, or records as for train, whose replies may be left out
    #[arg(long, num_args = 1.., value_name = "PATH", conflicts_with_all = ["prompt", "prompt_file"])]
    data: Vec<PathBuf>,
    /// Take a prompt as a user's message, and answer it; --system implies this
    #[arg(long)]
    chat: bool,
    /// Prompts of --data that are continued at once; it changes no reply
    #[arg(long, value_name = "B", default_value_t = USUAL_SEQUENCES, value_parser = sequences())]
    batch_size: usize,
    #[command(flatten)]
    options: GenerateOptions,
    #[command(flatten)]
    fields: FieldFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Generate {
    pub async fn run(self, out: Out, flags: &clap::ArgMatches) -> Result<()> {
        self.options.check()?;
        let reading =
            DataOptions { literal_special_tokens: self.options.literal_special_tokens, ..self.fields.options() };
        if !self.data.is_empty() {
            return self.answer_all(out, &reading).await;
        }
        // A file that is one prompt may have an encoding, and nothing else.
        let unused = &FieldFlags::OF_FILES[usize::from(self.prompt_file.is_some())..];
        refuse(flags, &[unused, &["batch_size"]].concat(), "applies to --data")?;
        let prompt =
            self.prompt_file.as_ref().map_or(Ok(self.prompt.clone()), |path| read_whole_text(path, &reading))?;
        let is_chat = self.chat || reading.system.is_some();
        ensure!(
            !is_chat || !prompt.is_empty(),
            Usage,
            "there is no message to answer; give --prompt, --prompt-file or --data"
        );
        let mut messages = Vec::from_iter(reading.system.iter().map(|text| Message::new("system", text)));
        messages.push(Message::new("user", &prompt));

        let mut model = self.model.load(&self.device, Cost::of_token_decoded).await?;
        if is_chat {
            remind_of_system(&model.origin, reading.system.as_ref());
        }
        let write = async |model: &Model| {
            let mut generator =
                if is_chat { model.chat(&messages, &self.options) } else { model.generate(&prompt, &self.options) }?;
            show(out, if is_chat { "" } else { &prompt })?;
            stream(out, &mut generator, || false).await.map(drop)
        };
        model.wherever_it_fits(write).await
    }

    async fn answer_all(&self, out: Out, reading: &DataOptions) -> Result<()> {
        let (found, progress) = (self.model.find()?, Progress::default());
        let questions = Sources::find(&self.data, Split::Test, reading)?.prompts(found.tokenizer()?, self.chat)?;
        remind_of_system(&found.origin(), reading.system.as_ref());
        let prompts: Vec<_> = questions.iter().map(|question| &question.prompt).collect();
        let device = self.device.open_with(&progress).await?;
        let mut model = self.model.build(&found, &device, Cost::of_many_tokens_decoded)?;
        // Replies on a terminal show the progress themselves, and a bar would run through them.
        let progress = if std::io::stdout().is_terminal() { progress.notices_only() } else { progress };
        let mut done = 0;
        let write = async |model: &Model| {
            let rest = &prompts[done..];
            let take = |reply: Reply| {
                let (prompt, mut json) = (&questions[done].text, json!(reply));
                json["prompt"] = json!(prompt);
                prompt.lines().try_for_each(|line| show(out, &format!("> {line}\n")))?;
                show(out, &format!("{}\n", reply.text))?;
                done += 1;
                out.result(&json, "")
            };
            model.generate_many(rest, (&self.options, self.batch_size), &progress, take).await
        };
        model.wherever_it_fits(write).await
    }
}

fn show(out: Out, text: &str) -> Result<()> {
    if out.json {
        Ok(())
    } else {
        out.write(if std::io::stdout().is_terminal() { printable(text) } else { text.to_owned() })
    }
}

/// Prints the text as it comes, until it ends or `is_interrupted`.
pub(super) async fn stream(
    out: Out,
    generator: &mut Generator<'_>,
    is_interrupted: impl Fn() -> bool,
) -> Result<FinishReason> {
    if generator.unseen() > 0 {
        to_stderr(&format!(
            "The prompt is longer than the model's context; it does not see the first {} tokens.",
            generator.unseen()
        ));
    }
    let (start, mut wait) = (Instant::now(), None);
    let reply = loop {
        if let Some(reply) = generator.reply() {
            break reply;
        }
        show(out, &if is_interrupted() { generator.interrupt()? } else { generator.advance().await? })?;
        wait = wait.or((!generator.generated().is_empty()).then(|| start.elapsed()));
    };
    let mut json = json!(reply);
    json["tokens_per_second"] = json!(reply.tokens as f64 / start.elapsed().as_secs_f64().max(1e-9));
    json["first_token_ms"] = json!(wait.unwrap_or(start.elapsed()).as_secs_f64() * 1e3);
    out.result(&json, "")?;
    if reply.finish_reason == FinishReason::Length && !out.json && std::io::stdout().is_terminal() {
        to_stderr(&format!("(Cut off at {} tokens; --max-tokens allows more.)", reply.tokens));
    }
    Ok(reply.finish_reason)
}
