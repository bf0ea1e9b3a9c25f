//! Text to tokens and back. Every kind is a Hugging Face tokenizer underneath, so every kind exports.

use crate::Result;
use crate::error::{ensure, error};
use crate::formats::files::read_small_text;
use ahash::AHashMap;
use serde_json::{Value, json};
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
        Ok(Self { end_token: inner.token_to_id(END_OF_TEXT), inner, method })
    }

    fn from_json(text: &str) -> Result<Self> {
        // The crate panics on some damaged files instead of returning an error.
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
        let model =
            BPE::builder().vocab_and_merges(crate::formats::files::read_json::<AHashMap<_, _>>(vocabulary)?, pairs);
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
        self.inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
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

    /// The merges, if this is a byte-level BPE that splits text as GPT-2 does.
    pub(crate) fn gpt2_merges(&self) -> Result<Option<Vec<(String, String)>>> {
        match (&self.method, self.inner.get_model()) {
            (Method::Words, ModelWrapper::BPE(model)) => merges_of(model).map(Some),
            _ => Ok(None),
        }
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id).is_some_and(|token| token.special)
    }

    /// The contents of `tokenizer.json` and `tokenizer_config.json`.
    pub(crate) fn to_json(&self, context: usize) -> Result<(String, Value)> {
        let end = self.end_token.and_then(|id| self.token_text(id));
        let config = json!({
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": context,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": false,
            "bos_token": end,
            "eos_token": end,
        });
        Ok((self.inner.to_string(false).map_err(failed)?, config))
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
#[derive(Default)]
pub(crate) struct TextStream {
    held: Vec<u32>,
}

impl TextStream {
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> Result<String> {
        self.held.push(token);
        let text = tokenizer.decode(&self.held)?;
        if text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.held.clear();
        Ok(text)
    }

    pub fn flush(&mut self, tokenizer: &Tokenizer) -> Result<String> {
        tokenizer.decode(&std::mem::take(&mut self.held))
    }
}
