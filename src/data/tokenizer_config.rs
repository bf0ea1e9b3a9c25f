//! What goes with a tokenizer, in `tokenizer_config.json` and `generation_config.json`: the names of its special tokens,
//! its chat templates, and the tokens at which generation stops.

use super::Tokenizer;
use super::chat::Layout;
use super::tokenizer::failed;
use crate::Result;
use crate::error::error;
use serde_json::{Value, json};

impl Tokenizer {
    /// Applies `tokenizer_config.json`.
    pub(crate) fn configure(&mut self, text: &str) -> Result<()> {
        let settings: Value = serde_json::from_str(text).map_err(failed)?;
        let entries = [&settings, &settings["extra_special_tokens"]].into_iter().filter_map(Value::as_object).flatten();
        for (name, token) in entries.filter(|(name, _)| name.ends_with("_token")) {
            self.names.extend(token.as_str().or(token["content"].as_str()).map(|text| (name.clone(), text.to_owned())));
        }
        self.end_token = self.names.get("eos_token").and_then(|text| self.token_id(text)).or(self.end_token);
        let templates = &settings["chat_template"];
        let named = |name: &str| templates.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str();
        self.chat_template = templates.as_str().or(named("default")).map(str::to_owned);
        self.tool_template = named("tool_use").map(str::to_owned);
        Ok(())
    }

    /// Applies `generation_config.json`.
    pub(crate) fn configure_generation(&mut self, text: &str) -> Result<()> {
        let settings: Value = serde_json::from_str(text).map_err(|cause| error!(Input, "it is not JSON: {cause}"))?;
        let ids = &settings["eos_token_id"];
        let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice).iter().filter_map(Value::as_u64);
        self.other_stops = ids.filter(|&id| id < self.vocabulary() as u64).map(|id| id as u32).collect();
        Ok(())
    }

    pub(crate) fn inherit_stops(&mut self, base: &Self) {
        if self.other_stops.is_empty() {
            self.other_stops = base.other_stops.clone();
        }
    }

    /// Takes what its model's `config.json` says. Its `end_tokens` serve only where no others are given.
    pub(crate) fn join_model(&mut self, end_tokens: &[u32], context: usize) {
        if self.other_stops.is_empty() {
            self.other_stops = end_tokens.to_vec();
        }
        self.end_token = self.end_token.or(end_tokens.first().or(self.other_stops.first()).copied());
        self.context = Some(context);
    }

    /// Takes the layout that its model is being tuned on.
    pub(crate) fn adopt(&mut self, layout: &Layout) {
        self.chat_template = self.chat_template.take().or_else(|| layout.template.clone());
        let closing = layout.closing_token.filter(|&token| !self.stops_at(token));
        self.other_stops.extend(closing);
    }

    pub(super) fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        self.names.iter().map(|(name, text)| (name.as_str(), text.as_str()))
    }

    pub(super) fn end_text(&self) -> String {
        self.end_token.and_then(|id| self.token_text(id)).unwrap_or_default()
    }

    /// Each once, the end token first.
    pub(crate) fn stop_tokens(&self) -> impl Iterator<Item = u32> {
        self.end_token
            .into_iter()
            .chain(self.other_stops.iter().copied().filter(|&token| Some(token) != self.end_token))
    }

    pub(crate) fn stops_at(&self, token: u32) -> bool {
        self.stop_tokens().any(|stop| stop == token)
    }

    /// The contents of `tokenizer_config.json`.
    pub(crate) fn settings(&self, context: usize) -> Value {
        let mut settings = json!({
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": context,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": false,
            "eos_token": self.end_token.and_then(|id| self.token_text(id)),
        });
        self.names.iter().for_each(|(name, text)| settings[name] = text.as_str().into());
        if let Some(usual) = &self.chat_template {
            let both = |for_tools| json!([{ "name": "default", "template": usual }, { "name": "tool_use", "template": for_tools }]);
            settings["chat_template"] = self.tool_template.as_ref().map_or(json!(usual), both);
        }
        settings
    }

    /// The contents of `generation_config.json`.
    pub(crate) fn generation_settings(&self, start_token: Option<u32>) -> Value {
        let stops: Vec<_> = self.stop_tokens().collect();
        json!({ "bos_token_id": start_token, "eos_token_id": if stops.len() > 1 { json!(stops) } else { json!(stops.first()) } })
    }
}
