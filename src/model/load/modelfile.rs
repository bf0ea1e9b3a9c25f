//! The Modelfile beside a GGUF file, from which `ollama create` takes it.

use super::companions::{Comment, is_replaceable, write_unless_users};
use crate::data::{Outline, Template};
use crate::files::Destination;
use crate::{Model, Result, Tokenizer};
use serde_json::Value;
use std::path::{Path, PathBuf};

const COMMENT: Comment = ["# ", ""];

/// An argument of a command. Quotes that close it cannot be escaped, so a text with those has no form.
fn argument(text: &str) -> Option<String> {
    (!text.contains(r#""""#) && !text.ends_with('"')).then(|| format!(r#""""{text}""""#))
}

/// The template in Go's language. Each of its texts is a string there, so that none is taken for an action.
fn go_template(Outline { opening, around_system, around_reply, asking }: Outline, tokenizer: &Tokenizer) -> String {
    let say = |text: &str| if text.is_empty() { String::new() } else { format!("{{{{ {} }}}}", Value::from(text)) };
    // Ollama adds the start token itself.
    let start = tokenizer.start_token.and_then(|token| tokenizer.token_text(token)).unwrap_or_default();
    let [opening, before_system] =
        [&opening, &around_system[0]].map(|text| say(text.strip_prefix(&start).unwrap_or(text)));
    let [after_system, before_reply, after_reply, asking] =
        [&around_system[1], &around_reply[0], &around_reply[1], &asking].map(|text| say(text));
    [
        format!("{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}"),
        format!("{{{{- else }}}}{opening}{{{{ end }}}}"),
        "{{- range .Messages }}".to_owned(),
        "{{- if eq .Role \"user\" }}{{ .Content }}".to_owned(),
        format!("{{{{- else if eq .Role \"assistant\" }}}}{before_reply}{{{{ .Content }}}}{after_reply}{{{{ end }}}}"),
        format!("{{{{- end }}}}{asking}"),
    ]
    .join("\n")
}

impl Model {
    /// As `Modelfile` or, if that is the user's or another model's, as `NAME.Modelfile`. Returns the path, and whether
    /// it was written there.
    pub(super) fn write_modelfile(&self, to: &mut dyn Destination, gguf: &Path) -> Result<(PathBuf, bool)> {
        let (tokenizer, file) = (self.tokenizer()?, format!("./{}", gguf.file_name().unwrap_or_default().display()));
        let is_plain = !file.contains(|c: char| c.is_whitespace() || c == '"');
        let from = format!("FROM {}\n", argument(&file).filter(|_| !is_plain).unwrap_or(file.replace('\n', " ")));

        let template = Template::new(tokenizer, false).ok().filter(|_| tokenizer.chat_template.is_some());
        let closing = template.as_ref().and_then(Template::closing_token).filter(|&token| !tokenizer.stops_at(token));
        let stops = tokenizer.stop_tokens().chain(closing).filter_map(|token| tokenizer.decode(&[token]).ok());
        let system = self.origin.setting("system");
        let outline = template.and_then(|template| template.outline());
        let commands = (outline.map(|outline| ("TEMPLATE", go_template(outline, tokenizer))).into_iter())
            .chain(system.map(|system| ("SYSTEM", system)))
            .chain(stops.map(|stop| ("PARAMETER stop", stop)));
        let line = |(command, text): (_, String)| match argument(&text) {
            Some(argument) => format!("{command} {argument}\n"),
            None => format!("# A Modelfile cannot quote this {command}: {}\n", Value::from(text)),
        };
        // Ollama's own penalty would keep a tuned model from copying names out of its prompt.
        let body = format!("{from}{}PARAMETER repeat_penalty 1\n", String::from_iter(commands.map(line)));

        let usual = gguf.with_file_name("Modelfile");
        let is_free = usual != gguf && is_replaceable(&usual, COMMENT, |old| old.starts_with(&from));
        let path = if is_free { usual } else { gguf.with_extension("Modelfile") };
        let is_written = write_unless_users(to, &path, &body, COMMENT)?;
        Ok((path, is_written))
    }
}
