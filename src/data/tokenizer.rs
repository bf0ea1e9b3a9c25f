//! Text to tokens and back. Every kind is a Hugging Face tokenizer underneath, so every kind exports.

use crate::Result;
use crate::error::{ensure, error};
use crate::files::read_small_text;
use ahash::AHashMap;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;
use tokenizers::models::bpe::{BPE, BpeTrainer};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{ModelWrapper, PreTokenizerWrapper};

const END_OF_TEXT: &str = "<|endoftext|>";

/// A model's tokenizer.
#[derive(Clone)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    pub(super) method: Method,
    /// The token that ends a text, and separates documents.
    pub(crate) end_token: Option<u32>,
    /// The token that goes before every text, for the few models that have one.
    pub(crate) start_token: Option<u32>,
    /// In Jinja.
    pub(crate) chat_template: Option<String>,
    /// What `tokenizer_config.json` gives as `bos_token` and the like.
    names: BTreeMap<&'static str, String>,
    vocabulary: usize,
}

/// The fastest way to encode that gives exactly the tokenizer's own ids.
#[derive(Clone)]
pub(super) enum Method {
    /// One token a character.
    Characters(AHashMap<char, u32>),
    /// GPT-2's rule never joins white space to the word before it, so words can be encoded alone and remembered.
    Words,
    Whole,
}

fn failed(cause: impl std::fmt::Display) -> crate::Error {
    error!(Input, "the tokenizer is damaged or unsupported: {cause}")
}

impl Tokenizer {
    fn new(mut inner: tokenizers::Tokenizer) -> Result<Self> {
        // Some published files ask for truncation or padding, which would silently change the data.
        inner.with_padding(None).with_truncation(None).map_err(failed)?;
        let added = inner.get_added_tokens_decoder();
        let plain = inner.get_normalizer().is_none() && matches!(inner.get_model(), ModelWrapper::BPE(_));
        let whole_words =
            added.values().all(|token| !(token.lstrip || token.rstrip || token.content.contains(char::is_whitespace)));
        let method = match inner.get_pre_tokenizer() {
            Some(PreTokenizerWrapper::ByteLevel(rule))
                if plain && whole_words && rule.use_regex && !rule.add_prefix_space =>
            {
                Method::Words
            }
            None if plain => {
                let characters = inner.get_vocab(true).into_iter().map(|(text, id)| Some((text.parse().ok()?, id)));
                characters.collect::<Option<_>>().map_or(Method::Whole, Method::Characters)
            }
            _ => Method::Whole,
        };
        let start_token = inner.encode_fast("", true).map_err(failed)?.get_ids().first().copied();
        let vocabulary = inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1);
        let start_token = start_token.filter(|&id| (id as usize) < vocabulary);
        Ok(Self {
            end_token: inner.token_to_id(END_OF_TEXT),
            start_token,
            chat_template: None,
            names: BTreeMap::new(),
            vocabulary,
            inner,
            method,
        })
    }

    /// Applies `tokenizer_config.json`.
    pub(crate) fn configure(&mut self, text: &str) -> Result<()> {
        let settings: Value = serde_json::from_str(text).map_err(failed)?;
        for name in ["bos_token", "eos_token", "pad_token", "unk_token"] {
            let text = settings[name].as_str().or(settings[name]["content"].as_str());
            self.names.extend(text.map(|text| (name, text.to_owned())));
        }
        self.end_token = self.named("eos_token").and_then(|text| self.inner.token_to_id(text)).or(self.end_token);
        let templates = &settings["chat_template"];
        let default =
            templates.as_array().and_then(|named| named.iter().find(|template| template["name"] == "default"));
        self.chat_template = default.map_or(templates, |default| &default["template"]).as_str().map(str::to_owned);
        Ok(())
    }

    pub(super) fn named(&self, name: &str) -> Option<&str> {
        self.names.get(name).map(String::as_str)
    }

    pub(crate) fn from_json(text: &str) -> Result<Self> {
        // The crate panics on some damaged files instead of returning an error, and a browser cannot catch that.
        // The likeliest damage, bad JSON in the decoder's settings, is found first.
        #[derive(serde::Deserialize)]
        struct Syntax {
            #[serde(rename = "decoder")]
            _decoder: Option<Value>,
        }
        serde_json::from_str::<Syntax>(text).map_err(failed)?;
        std::panic::catch_unwind(|| text.parse())
            .map_err(|_| failed("it cannot be parsed"))?
            .map_err(failed)
            .and_then(Self::new)
    }

    /// Reads `tokenizer.json`.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Self::from_json(&read_small_text(path)?).map_err(|error| error.within(path.display()))
    }

    /// Reads GPT-2's older pair of files, `vocab.json` and `merges.txt`.
    pub(crate) fn read_pair(vocabulary: &Path, merges: &Path) -> Result<Self> {
        let (text, mut pairs) = (read_small_text(merges)?, Vec::new());
        for (index, line) in
            text.lines().enumerate().filter(|(_, line)| !line.is_empty() && !line.starts_with("#version"))
        {
            let pair = line
                .split_once(' ')
                .ok_or_else(|| error!(Input, "{}, line {}: expected two tokens", merges.display(), index + 1))?;
            pairs.push((pair.0.to_owned(), pair.1.to_owned()));
        }
        let model = BPE::builder().vocab_and_merges(crate::files::read_json::<AHashMap<_, _>>(vocabulary)?, pairs);
        Self::byte_level(model.build().map_err(failed)?)
    }

    fn byte_level(model: BPE) -> Result<Self> {
        let mut inner = tokenizers::Tokenizer::new(model);
        let rule = ByteLevel::new(false, true, true);
        inner.with_pre_tokenizer(Some(rule)).with_decoder(Some(rule));
        inner.add_special_tokens([tokenizers::AddedToken::from(END_OF_TEXT, true)]).map_err(failed)?;
        Self::new(inner)
    }

    /// One token a byte, numbered by value, and 256 to end a text.
    pub fn bytes() -> Self {
        // GPT-2's files show each byte as a printable character: itself, or one from U+0100 on.
        let mut stand_ins = '\u{100}'..;
        let printable = |byte: u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff).then_some(char::from(byte));
        let symbols = (0..=255).filter_map(|byte| printable(byte).or_else(|| stand_ins.next())).map(String::from);
        let vocabulary: AHashMap<_, _> = symbols.chain([END_OF_TEXT.to_owned()]).zip(0..).collect();
        let model = BPE::builder().vocab_and_merges(vocabulary, Vec::new()).build().map_err(failed);
        model.and_then(Self::byte_level).expect("a vocabulary with no merges is valid")
    }

    /// One token for each of `characters`, in their order. There is no end token.
    pub(crate) fn characters(characters: impl Iterator<Item = char>) -> Result<Self> {
        let vocabulary: AHashMap<_, _> = characters.map(String::from).zip(0..).collect();
        ensure!(!vocabulary.is_empty(), Input, "the data holds no text to take characters from");
        let mut inner = tokenizers::Tokenizer::new(
            BPE::builder().vocab_and_merges(vocabulary, Vec::new()).build().map_err(failed)?,
        );
        inner.with_decoder(Some(tokenizers::decoders::fuse::Fuse::new()));
        Self::new(inner)
    }

    /// Learns a byte-level BPE of at most `size` tokens from `texts`.
    pub(crate) fn train(texts: &[String], size: usize) -> Result<Self> {
        ensure!((257..=1 << 20).contains(&size), Usage, "--vocab-size must be from 257 to 1048576, not {size}");
        let trainer = BpeTrainer::builder().vocab_size(size - 1).min_frequency(2).show_progress(false);
        let mut trainer: tokenizers::models::TrainerWrapper =
            trainer.initial_alphabet(ByteLevel::alphabet().into_iter().collect()).build().into();
        let mut inner = tokenizers::Tokenizer::new(BPE::default());
        inner.with_pre_tokenizer(Some(ByteLevel::new(false, true, true)));
        inner.train(&mut trainer, texts.iter().flat_map(|text| text.split(END_OF_TEXT))).map_err(failed)?;
        // The end token goes into the model's own vocabulary, as in GPT-2, so that every reader numbers it alike.
        let ModelWrapper::BPE(model) = inner.get_model() else { unreachable!("it was made as a BPE") };
        let mut vocabulary: AHashMap<_, _> = model.get_vocab().into_iter().collect();
        vocabulary.insert(END_OF_TEXT.to_owned(), vocabulary.len() as u32);
        Self::byte_level(BPE::builder().vocab_and_merges(vocabulary, merges_of(model)?).build().map_err(failed)?)
    }

    /// One more than the largest id.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The tokens of `text`, with nothing added at either end. `<|endoftext|>` in it becomes the end token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let Method::Characters(ids) = &self.method else {
            return Ok(self.inner.encode_fast(text, false).map_err(failed)?.get_ids().to_vec());
        };
        let unknown = |c: char| {
            error!(
                Input,
                "the character {c:?} (U+{:04X}) was not in this model's training text, so it has no token; remove it",
                u32::from(c)
            )
        };
        text.chars().map(|c| ids.get(&c).copied().ok_or_else(|| unknown(c))).collect()
    }

    /// The same tokens, each with the bytes of `text` that it covers.
    pub(super) fn encode_located(&self, text: &str) -> Result<Vec<(u32, (usize, usize))>> {
        if self.is_by_character() {
            return Ok(self
                .encode(text)?
                .into_iter()
                .zip(text.char_indices().map(|(at, c)| (at, at + c.len_utf8())))
                .collect());
        }
        let encoding = self.inner.encode(text, false).map_err(failed)?;
        Ok(encoding.get_ids().iter().copied().zip(encoding.get_offsets().iter().copied()).collect())
    }

    /// The text of `tokens`. Bytes that form no whole character become U+FFFD.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, false).map_err(failed)
    }

    /// A copy that reads `<|endoftext|>` and its like as ordinary text.
    pub(crate) fn literal(&self) -> Self {
        let mut copy = self.clone();
        copy.inner.set_encode_special_tokens(true);
        copy
    }

    pub(crate) fn is_by_character(&self) -> bool {
        matches!(self.method, Method::Characters(_))
    }

    pub(crate) fn token_text(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// For a byte-level BPE: llama.cpp's name for the way that it splits text, and its merges.
    #[allow(clippy::type_complexity)]
    pub(crate) fn byte_level_merges(&self) -> Result<Option<(&'static str, Vec<(String, String)>)>> {
        let rule = serde_json::to_value(self.inner.get_pre_tokenizer()).map_err(failed)?;
        let (first, then) = (&rule["pretokenizers"][0], &rule["pretokenizers"][1]["type"]);
        let splitting = match (&self.method, first["pattern"]["Regex"].as_str()) {
            (Method::Words, _) => "gpt-2",
            _ if then != "ByteLevel" => return Ok(None),
            _ if first["type"] == "Digits" && first["individual_digits"] == true => "smollm",
            (_, Some(pattern)) if pattern.contains(r"\p{L}+|\p{N}{1,3}| ?") => "llama-bpe",
            (_, Some(pattern)) if pattern.contains(r"\p{L}+|\p{N}| ?") => "qwen2",
            _ => return Ok(None),
        };
        let ModelWrapper::BPE(model) = self.inner.get_model() else { return Ok(None) };
        Ok(Some((splitting, merges_of(model)?)))
    }

    pub(super) fn special_texts(&self) -> impl Iterator<Item = &str> {
        self.inner
            .get_added_vocabulary()
            .get_added_tokens_decoder()
            .values()
            .filter(|token| token.special)
            .map(|token| token.content.as_str())
    }

    /// For a token that is matched whole, before any merging: whether it is special.
    pub(crate) fn added_token_is_special(&self, id: u32) -> Option<bool> {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id).map(|token| token.special)
    }

    /// The contents of `tokenizer.json`.
    pub(crate) fn to_json(&self) -> Result<String> {
        self.inner.to_string(false).map_err(failed)
    }

    /// The contents of `tokenizer_config.json`.
    pub(crate) fn settings(&self, context: usize) -> Value {
        let end = self.end_token.and_then(|id| self.token_text(id));
        let mut settings = json!({
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": context,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": false,
            "eos_token": end,
        });
        let template = self.chat_template.as_ref().map(|template| ("chat_template", template));
        self.names
            .iter()
            .map(|(name, text)| (*name, text))
            .chain(template)
            .for_each(|(name, text)| settings[name] = text.as_str().into());
        settings
    }
}

fn merges_of(model: &BPE) -> Result<Vec<(String, String)>> {
    serde_json::to_value(model).and_then(|mut model| serde_json::from_value(model["merges"].take())).map_err(failed)
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Tokenizer({} tokens)", self.vocabulary())
    }
}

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
