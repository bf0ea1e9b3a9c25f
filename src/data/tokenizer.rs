//! Text to tokens and back. Every kind is a Hugging Face tokenizer underneath, so every kind exports.

use crate::Result;
use crate::error::{ensure, error, unless_it_panics};
use crate::files::read_small_text;
use ahash::AHashMap;
use aho_corasick::{AhoCorasick, MatchKind};
use rayon::prelude::*;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use tokenizers::models::bpe::{BPE, BpeBuilder, BpeTrainer};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{
    AddedToken, DecoderWrapper, Model, ModelWrapper, NormalizerWrapper, OffsetReferential, OffsetType,
    PostProcessorWrapper, PreTokenizedString, PreTokenizer, PreTokenizerWrapper, Trainer,
};

const END_OF_TEXT: &str = "<|endoftext|>";
/// But for the digits, which Llama 3 takes in threes.
pub(super) const LLAMA3_PATTERN: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Each merge that a new BPE learns walks through every word that has its pair, so longer words are learned in parts.
const LONGEST_LEARNED_WORD: usize = 64;

/// A model's tokenizer.
#[derive(Clone)]
pub struct Tokenizer {
    /// Shared, since a copy of a large one takes a fifth of a second.
    inner: Arc<tokenizers::Tokenizer>,
    pub(super) method: Method,
    /// The token that ends a text, and separates documents.
    pub(crate) end_token: Option<u32>,
    /// The token that goes before every text, for the few models that have one.
    pub(crate) start_token: Option<u32>,
    /// The others at which generation stops.
    pub(super) other_stops: Vec<u32>,
    /// In Jinja: the usual one, and any for conversations with tools.
    pub(crate) chat_template: Option<String>,
    pub(crate) tool_template: Option<String>,
    /// What `tokenizer_config.json` gives as `bos_token` and the like.
    pub(super) names: BTreeMap<String, String>,
    /// The longest sequence that its model takes.
    pub(crate) context: Option<usize>,
    specials: AhoCorasick,
    vocabulary: usize,
}

/// The fastest way to encode that gives exactly the tokenizer's own ids.
#[derive(Clone)]
pub(super) enum Method {
    /// One token a character.
    Characters(AHashMap<char, u32>),
    /// No token joins white space to the word before it, so words can be encoded alone and remembered.
    Words(WordRule),
    Whole,
}

/// The ways of splitting text before merging that are known to keep words apart.
#[derive(Clone, Copy)]
pub(super) enum WordRule {
    /// GPT-2's pattern, perhaps after digits have been set apart, as in SmolLM2.
    Gpt2,
    /// Llama 3's and Qwen's, which join line breaks to the punctuation before them.
    Llama3,
}

impl WordRule {
    /// The white space at which a word ends.
    pub fn spaces(self) -> &'static [u8] {
        match self {
            Self::Gpt2 => b" \n\t",
            Self::Llama3 => b" ",
        }
    }

    fn of(rule: &Value) -> Option<Self> {
        let is_byte_level = |rule: &Value, has_pattern: bool| {
            rule["type"] == "ByteLevel" && rule["use_regex"] == has_pattern && rule["add_prefix_space"] == false
        };
        let is_llama3 = |split: &Value| {
            let pattern = split["pattern"]["Regex"].as_str().unwrap_or_default().replace("{1,3}", "");
            pattern == LLAMA3_PATTERN && split["behavior"] == "Isolated" && split["invert"] == false
        };
        match rule["pretokenizers"].as_array().map_or(std::slice::from_ref(rule), Vec::as_slice) {
            [only] if is_byte_level(only, true) => Some(Self::Gpt2),
            [first, then] if first["type"] == "Digits" && is_byte_level(then, true) => Some(Self::Gpt2),
            [first, then] if is_llama3(first) && is_byte_level(then, false) => Some(Self::Llama3),
            _ => None,
        }
    }
}

pub(super) fn failed(cause: impl std::fmt::Display) -> crate::Error {
    error!(Input, "the tokenizer is damaged or unsupported: {cause}")
}

impl Tokenizer {
    fn new(mut inner: tokenizers::Tokenizer) -> Result<Self> {
        // Some published files ask for truncation or padding, which would silently change the data.
        inner.with_padding(None).with_truncation(None).map_err(failed)?;
        let added = inner.get_added_tokens_decoder();
        let is_bpe = matches!(inner.get_model(), ModelWrapper::BPE(_));
        let plain = inner.get_normalizer().is_none() && is_bpe;
        let keeps_words = inner.get_normalizer().is_none_or(|rule| matches!(rule, NormalizerWrapper::NFC(_)))
            && added
                .values()
                .all(|token| !(token.lstrip || token.rstrip || token.content.contains(char::is_whitespace)));
        let method = match inner.get_pre_tokenizer() {
            Some(rule) if is_bpe && keeps_words => {
                WordRule::of(&serde_json::to_value(rule).map_err(failed)?).map_or(Method::Whole, Method::Words)
            }
            None if plain => {
                let characters = inner.get_vocab(true).into_iter().map(|(text, id)| Some((text.parse().ok()?, id)));
                characters.collect::<Option<_>>().map_or(Method::Whole, Method::Characters)
            }
            _ => Method::Whole,
        };
        let specials =
            added.values().filter(|token| token.special && !token.content.is_empty()).map(|token| &token.content);
        let specials = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(specials).map_err(failed)?;
        let start_token = inner.encode_fast("", true).map_err(failed)?.get_ids().first().copied();
        // Listing the tokens is slow, and needless if their ids have no gaps.
        let (model, count) = (inner.get_model(), inner.get_model().get_vocab_size() as u32);
        let is_dense = (0..count).into_par_iter().all(|id| model.id_to_token(id).is_some());
        let last = if is_dense { count.checked_sub(1) } else { model.get_vocab().into_values().max() };
        let vocabulary = added.keys().copied().chain(last).max().map_or(0, |id| id as usize + 1);
        let start_token = start_token.filter(|&id| (id as usize) < vocabulary);
        Ok(Self {
            end_token: inner.token_to_id(END_OF_TEXT),
            start_token,
            other_stops: Vec::new(),
            chat_template: None,
            tool_template: None,
            context: None,
            specials,
            names: BTreeMap::new(),
            vocabulary,
            inner: Arc::new(inner),
            method,
        })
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
        unless_it_panics(|| text.parse())
            .ok_or_else(|| failed("it cannot be parsed"))?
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
        inner.add_special_tokens([AddedToken::from(END_OF_TEXT, true)]).map_err(failed)?;
        Self::new(inner)
    }

    /// From a normalizer, a pre-tokenizer and a decoder as `tokenizer.json` has them, and any token to `start` each text.
    pub(super) fn from_parts(
        model: BpeBuilder,
        rules: [Value; 3],
        added: Vec<AddedToken>,
        start: Option<(&str, u32)>,
    ) -> Result<Self> {
        fn parsed<T: serde::de::DeserializeOwned>(rule: &Value) -> Result<Option<T>> {
            serde_json::from_str(&rule.to_string()).map_err(failed)
        }
        let mut inner = tokenizers::Tokenizer::new(model.build().map_err(failed)?);
        inner.with_normalizer(parsed::<NormalizerWrapper>(&rules[0])?).map_err(failed)?;
        inner
            .with_pre_tokenizer(parsed::<PreTokenizerWrapper>(&rules[1])?)
            .with_decoder(parsed::<DecoderWrapper>(&rules[2])?);
        inner.add_tokens(added).map_err(failed)?;
        if let Some((text, id)) = start {
            let [first, second] = ["A", "B"].map(|id| json!({ "Sequence": { "id": id, "type_id": 0 } }));
            let start = json!({ "SpecialToken": { "id": text, "type_id": 0 } });
            inner.with_post_processor(parsed::<PostProcessorWrapper>(&json!({
                "type": "TemplateProcessing",
                "single": [start, first],
                "pair": [start, first, start, second],
                "special_tokens": { text: { "id": text, "ids": [id], "tokens": [text] } },
            }))?);
        }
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
        let mut trainer = trainer.initial_alphabet(ByteLevel::alphabet().into_iter().collect()).build();
        let words = |text: &str| {
            let mut split = PreTokenizedString::from(text);
            ByteLevel::new(false, true, true).pre_tokenize(&mut split)?;
            let mut words = Vec::new();
            for (mut word, ..) in split.get_splits(OffsetReferential::Normalized, OffsetType::None) {
                while !word.is_empty() {
                    let part;
                    (part, word) =
                        word.split_at(word.char_indices().nth(LONGEST_LEARNED_WORD).map_or(word.len(), |(at, _)| at));
                    words.push(part.to_owned());
                }
            }
            Ok(words)
        };
        let mut model = BPE::default();
        trainer.feed(texts.iter().flat_map(|text| text.split(END_OF_TEXT)), words).map_err(failed)?;
        trainer.train(&mut model).map_err(failed)?;
        // The end token goes into the model's own vocabulary, as in GPT-2, so that every reader numbers it alike.
        let mut vocabulary: AHashMap<_, _> = model.get_vocab().into_iter().collect();
        vocabulary.insert(END_OF_TEXT.to_owned(), vocabulary.len() as u32);
        Self::byte_level(BPE::builder().vocab_and_merges(vocabulary, merges_of(&model)?).build().map_err(failed)?)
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
        Arc::make_mut(&mut copy.inner).set_encode_special_tokens(true);
        copy
    }

    /// Whether every token has the same text in both.
    pub(crate) fn has_tokens_of(&self, other: &Self) -> bool {
        self.inner.get_vocab(true) == other.inner.get_vocab(true)
    }

    pub(crate) fn is_by_character(&self) -> bool {
        matches!(self.method, Method::Characters(_))
    }

    /// Whether it does nothing to text but split it by GPT-2's pattern.
    pub(super) fn splits_as_gpt2(&self) -> bool {
        let is_pattern_alone = matches!(self.inner.get_pre_tokenizer(), Some(PreTokenizerWrapper::ByteLevel(_)));
        is_pattern_alone && self.inner.get_normalizer().is_none() && matches!(self.method, Method::Words(_))
    }

    pub(super) fn token_id(&self, text: &str) -> Option<u32> {
        self.inner.token_to_id(text)
    }

    pub(crate) fn token_text(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// If it is a BPE: that, and its normalizer and pre-tokenizer as `tokenizer.json` has them.
    pub(super) fn bpe_and_rules(&self) -> Result<Option<(&BPE, [Value; 2])>> {
        let ModelWrapper::BPE(model) = self.inner.get_model() else { return Ok(None) };
        let [normalizer, splitter] =
            [serde_json::to_value(self.inner.get_normalizer()), serde_json::to_value(self.inner.get_pre_tokenizer())];
        Ok(Some((model, [normalizer.map_err(failed)?, splitter.map_err(failed)?])))
    }

    /// None, unless it is a BPE.
    pub(crate) fn merges(&self) -> Result<Vec<(String, String)>> {
        if let ModelWrapper::BPE(model) = self.inner.get_model() { merges_of(model) } else { Ok(Vec::new()) }
    }

    pub(super) fn special_texts(&self) -> impl Iterator<Item = &str> {
        self.inner
            .get_added_vocabulary()
            .get_added_tokens_decoder()
            .values()
            .filter(|token| token.special)
            .map(|token| token.content.as_str())
    }

    /// Where `text` spells out a special token.
    pub(super) fn specials_in<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
        self.specials.find_iter(text).map(|found| found.range())
    }

    /// For a token that is matched whole, before any merging: whether it is special.
    pub(crate) fn added_token_is_special(&self, id: u32) -> Option<bool> {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id).map(|token| token.special)
    }

    /// The contents of `tokenizer.json`.
    pub(crate) fn to_json(&self) -> Result<String> {
        self.inner.to_string(false).map_err(failed)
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
