//! `tilegrad chat`.

use super::Out;
use super::flags::{DeviceFlags, ModelFlags};
use super::models::stream;
use crate::data::Template;
use crate::error::error;
use crate::model::Cost;
use crate::progress::to_stderr;
use crate::{GenerateOptions, Message, Model, Result};
use std::io::{IsTerminal, Write};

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
    /// Each line of standard input is a message.
    pub async fn run(self, out: Out) -> Result<()> {
        let mut model = self.model.load(&self.device, Cost::of_token_decoded).await?;
        // A template that cannot be read is refused before anything is typed.
        Template::new(model.tokenizer()?, false)?;
        let on_terminal = std::io::stdin().is_terminal();
        if model.tokenizer()?.chat_template.is_none() {
            to_stderr("The model has no chat template, so turns are laid out as `User:` and `Assistant:` lines.");
        }
        if on_terminal {
            to_stderr("Type a message. /new starts again; /quit or Ctrl-D ends.");
        }
        let mut messages: Vec<_> = self.system.iter().map(|text| Message::new("system", text)).collect();
        let opening = messages.len();
        loop {
            if on_terminal {
                let _ = write!(std::io::stderr(), "> ");
            }
            let Some(line) = std::io::stdin()
                .lines()
                .next()
                .transpose()
                .map_err(|cause| error!(Input, "cannot read standard input: {cause}"))?
            else {
                return Ok(());
            };
            match line.trim_start_matches('\u{feff}').trim() {
                "" => {}
                "/quit" => return Ok(()),
                "/new" => messages.truncate(opening),
                text => {
                    messages.push(Message::new("user", text));
                    let answer = async |model: &Model| stream(out, model.chat(&messages, &self.options)?).await;
                    let reply = model.wherever_it_fits(answer).await?;
                    messages.push(Message::new("assistant", reply.trim()));
                }
            }
        }
    }
}
