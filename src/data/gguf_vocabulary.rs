//! A tokenizer as GGUF's keys under `tokenizer.`, and back. Both of llama.cpp's kinds become a BPE: the byte-level one
//! has its merges, and SentencePiece's follow from its scores.

use super::tokenizer::{LLAMA3_PATTERN, failed};
use super::{Template, Tokenizer};
use crate::Result;
use crate::error::{ensure, error};
use crate::formats::config::Config;
use crate::formats::gguf::{Keys, Value};
use crate::progress::ends;
use ahash::AHashMap;
use rayon::prelude::*;
use serde_json::{Value as Json, json};
use tokenizers::AddedToken;
use tokenizers::models::bpe::BPE;

/// The types of token.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;
/// What SentencePiece has for a space.
const SPACE: &str = "▁";
/// llama.cpp also stops at a token that is spelled as one of these.
const STOP_TEXTS: [&str; 7] =
    ["<|im_end|>", "<end_of_turn>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"];
/// llama.cpp refuses an empty list of merges. This pair never occurs.
const NO_MERGE: &str = "<no> <merge>";
/// Finding a token's merges takes time by the square of its length.
const MAX_PIECE_BYTES: usize = 1024;

/// How text is split before merging.
#[derive(Clone, Copy, PartialEq)]
enum Splitting {
    Gpt2,
    /// Single digits, and then as GPT-2.
    SmolLm,
    /// Llama 3's pattern, with digits alone.
    Qwen2,
    /// With `whole_words`, a word that is a token is not merged from its parts.
    Llama3 {
        whole_words: bool,
    },
    SentencePiece {
        space_first: bool,
    },
}

/// The values of `tokenizer.ggml.pre`. The first of each is the one that we write.
const SPLITTINGS: [(&str, Splitting); 11] = [
    ("gpt-2", Splitting::Gpt2),
    ("phi-2", Splitting::Gpt2),
    ("smollm", Splitting::SmolLm),
    ("starcoder", Splitting::SmolLm),
    ("qwen2", Splitting::Qwen2),
    ("deepseek-r1-qwen", Splitting::Qwen2),
    ("llama-bpe", Splitting::Llama3 { whole_words: true }),
    ("llama3", Splitting::Llama3 { whole_words: true }),
    ("llama-v3", Splitting::Llama3 { whole_words: true }),
    ("smaug-bpe", Splitting::Llama3 { whole_words: false }),
    ("dbrx", Splitting::Llama3 { whole_words: false }),
];

impl Splitting {
    fn read(keys: &Keys, model: &str) -> Result<Self> {
        if model == "llama" {
            return Ok(Self::SentencePiece {
                space_first: keys.flag("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
            });
        }
        ensure!(
            model == "gpt2",
            Input,
            "`tokenizer.ggml.model` is \"{}\", and only gpt2 and llama are supported",
            ends(model)
        );
        let given = keys.needed("tokenizer.ggml.pre", Keys::text)?;
        SPLITTINGS.iter().find(|(name, _)| *name == given).map(|&(_, splitting)| splitting).ok_or_else(|| {
            let known = SPLITTINGS.map(|(name, _)| name).join(", ");
            error!(Input, "`tokenizer.ggml.pre` is \"{}\", and only these are supported: {known}", ends(given))
        })
    }

    /// The normalizer, the pre-tokenizer and the decoder, as `tokenizer.json` has them.
    fn rules(self) -> [Json; 3] {
        let bytes = |has_pattern| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": has_pattern });
        let in_turn = |first, then| json!({ "type": "Sequence", "pretokenizers": [first, then] });
        let by_pattern = |pattern: &str| {
            in_turn(
                json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false }),
                bytes(false),
            )
        };
        let splitter = match self {
            Self::Gpt2 => bytes(true),
            Self::SmolLm => in_turn(json!({ "type": "Digits", "individual_digits": true }), bytes(true)),
            Self::Qwen2 => by_pattern(LLAMA3_PATTERN),
            Self::Llama3 { .. } => by_pattern(&LLAMA3_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")),
            Self::SentencePiece { space_first } => {
                let replace = |old, new| json!({ "type": "Replace", "pattern": { "String": old }, "content": new });
                let mut normalizers = vec![replace(" ", SPACE)];
                let mut decoders =
                    vec![replace(SPACE, " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
                if space_first {
                    normalizers.insert(0, json!({ "type": "Prepend", "prepend": SPACE }));
                    decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
                }
                let normalizer = json!({ "type": "Sequence", "normalizers": normalizers });
                return [normalizer, Json::Null, json!({ "type": "Sequence", "decoders": decoders })];
            }
        };
        [Json::Null, splitter, bytes(true)]
    }

    /// `None` if llama.cpp has no such tokenizer.
    fn of(tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let Some((model, [normalizer, splitter])) = tokenizer.bpe_and_rules()? else { return Ok(None) };
        let (normalizers, splitters) = (steps(&normalizer, "normalizers"), steps(&splitter, "pretokenizers"));
        if model.byte_fallback {
            let (mut marks_spaces, mut space_first) = (false, false);
            for step in normalizers.iter().chain(splitters) {
                match step["type"].as_str().unwrap_or_default() {
                    "Replace" if step["pattern"]["String"] == " " && step["content"] == SPACE => marks_spaces = true,
                    "Prepend" if step["prepend"] == SPACE => space_first = true,
                    "Metaspace" if step["replacement"] == SPACE => {
                        (marks_spaces, space_first) = (true, step["prepend_scheme"] != "never")
                    }
                    // Gemma's splits at spaces, of which none are left by then.
                    "Split" if marks_spaces && step["pattern"]["String"] == " " => {}
                    _ => return Ok(None),
                }
            }
            return Ok(marks_spaces.then_some(Self::SentencePiece { space_first }));
        }
        let [first, then] = splitters else { return Ok(tokenizer.splits_as_gpt2().then_some(Self::Gpt2)) };
        Ok(match first["pattern"]["Regex"].as_str() {
            _ if then["type"] != "ByteLevel" => None,
            _ if first["type"] == "Digits" && first["individual_digits"] == true => Some(Self::SmolLm),
            Some(pattern) if pattern.contains(r"\p{L}+|\p{N}{1,3}| ?") => {
                Some(Self::Llama3 { whole_words: model.ignore_merges })
            }
            Some(pattern) if pattern.contains(r"\p{L}+|\p{N}| ?") => Some(Self::Qwen2),
            _ => None,
        })
    }
}

/// Those of a rule that may be a sequence, or absent.
fn steps<'a>(rule: &'a Json, list: &str) -> &'a [Json] {
    rule[list].as_array().map_or(if rule.is_null() { &[] } else { std::slice::from_ref(rule) }, Vec::as_slice)
}

/// SentencePiece joins whichever neighbours make the token with the highest score. So each way to cut a token into two
/// others is a merge. Among equal scores it takes the leftmost, where a run grows before the next begins.
fn merges_by_score(
    tokens: &[String],
    types: &[i32],
    scores: &[f32],
    ids: &AHashMap<String, u32>,
) -> Vec<(String, String)> {
    let mut order: Vec<_> =
        (0..tokens.len()).filter(|&id| types[id] == NORMAL && tokens[id].len() <= MAX_PIECE_BYTES).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]).then(tokens[b].len().cmp(&tokens[a].len())));
    let merges_of = |&id: &usize| {
        let halves = tokens[id].char_indices().skip(1).map(move |(at, _)| tokens[id].split_at(at));
        let mut merges =
            Vec::from_iter(halves.filter(|(left, right)| ids.contains_key(*left) && ids.contains_key(*right)));
        merges.reverse();
        merges.into_iter().map(|(left, right)| (left.to_owned(), right.to_owned()))
    };
    order.par_iter().flat_map_iter(merges_of).collect()
}

impl Tokenizer {
    /// `None` if the file has none.
    pub(crate) fn from_gguf(keys: &Keys) -> Result<Option<Self>> {
        let Some(model) = keys.text("tokenizer.ggml.model")?.filter(|model| !["none", "no_vocab"].contains(model))
        else {
            return Ok(None);
        };
        let (splitting, tokens) = (Splitting::read(keys, model)?, keys.needed("tokenizer.ggml.tokens", Keys::texts)?);
        let one_each = |key: &str, len: usize| {
            ensure!(len == tokens.len(), Input, "`tokenizer.ggml.{key}` has {len} entries for {} tokens", tokens.len());
            Ok(())
        };
        let types =
            keys.integers("tokenizer.ggml.token_type")?.map_or_else(|| vec![NORMAL; tokens.len()], <[i32]>::to_vec);
        one_each("token_type", types.len())?;
        // Unused ones at the end only pad the table.
        let used = &tokens[..types.iter().rposition(|&kind| kind != UNUSED).map_or(0, |last| last + 1)];
        let ids: AHashMap<_, _> = used.iter().cloned().zip(0..).collect();
        ensure!(ids.len() == used.len(), Input, "`tokenizer.ggml.tokens` has the same text for two tokens");
        let id_of = |name: &str| {
            keys.size(&format!("tokenizer.ggml.{name}_token_id")).map(|id| id.filter(|&id| id < used.len()))
        };

        let is_sentence_piece = matches!(splitting, Splitting::SentencePiece { .. });
        let merges = if is_sentence_piece {
            let scores = keys.needed("tokenizer.ggml.scores", Keys::floats)?;
            one_each("scores", scores.len()).map(|()| merges_by_score(used, &types, scores, &ids))?
        } else {
            // The library would panic at a merge that is longer than every token.
            let longest = used.iter().map(String::len).max().unwrap_or(0);
            let pairs =
                keys.needed("tokenizer.ggml.merges", Keys::texts)?.iter().filter(|merge| *merge != NO_MERGE).map(
                    |merge| {
                        let pair = merge
                            .split_once(' ')
                            .filter(|_| merge.len() <= longest + 1)
                            .map(|(left, right)| (left.to_owned(), right.to_owned()));
                        pair.ok_or_else(|| {
                            error!(
                                Input,
                                "`tokenizer.ggml.merges` has \"{}\", which does not join two tokens into a third",
                                ends(merge)
                            )
                        })
                    },
                );
            pairs.collect::<Result<_>>()?
        };
        let whole_words = splitting == Splitting::Llama3 { whole_words: true };
        let mut model =
            BPE::builder().vocab_and_merges(ids, merges).byte_fallback(is_sentence_piece).ignore_merges(whole_words);
        if let Some(unknown) = types.iter().position(|&kind| kind == UNKNOWN && is_sentence_piece) {
            model = model.unk_token(tokens[unknown].clone()).fuse_unk(true);
        }
        let stops_by_text = (0..used.len()).filter(|&id| STOP_TEXTS.contains(&&used[id][..]));
        let stops: Vec<_> = [id_of("eot")?, id_of("eom")?].into_iter().flatten().chain(stops_by_text).collect();
        let added = (0..used.len()).filter(|&id| [UNKNOWN, CONTROL, USER_DEFINED].contains(&types[id]));
        let added = added.map(|id| AddedToken::from(&used[id], types[id] != USER_DEFINED).normalized(false));
        let adds_start = keys.flag("tokenizer.ggml.add_bos_token")?.unwrap_or(is_sentence_piece || whole_words);
        let start = id_of("bos")?.filter(|_| adds_start).map(|id| (&used[id][..], id as u32));
        let mut tokenizer = Self::from_parts(model, splitting.rules(), added.collect(), start)?;

        for (name, key) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
            tokenizer.names.extend(id_of(key)?.map(|id| (format!("{name}_token"), used[id].clone())));
        }
        tokenizer.end_token = id_of("eos")?.map(|id| id as u32).or(tokenizer.end_token);
        for stop in stops.into_iter().map(|id| id as u32).chain(tokenizer.end_token) {
            if !tokenizer.other_stops.contains(&stop) {
                tokenizer.other_stops.push(stop);
            }
        }
        tokenizer.chat_template = keys.text("tokenizer.chat_template")?.map(str::to_owned);
        tokenizer.tool_template = keys.text("tokenizer.chat_template.tool_use")?.map(str::to_owned);
        Ok(Some(tokenizer))
    }

    /// Whether llama.cpp has its kind. It is quick, and takes no memory.
    pub(crate) fn fits_gguf(&self) -> bool {
        self.end_token.is_some() && Splitting::of(self).is_ok_and(|splitting| splitting.is_some())
    }

    /// With a token for each row of the model's table.
    pub(crate) fn gguf_keys(&self, config: &Config) -> Result<Vec<(String, Value)>> {
        let (splitting, end_token) = Splitting::of(self)?.zip(self.end_token).ok_or_else(|| {
            error!(
                Input,
                "llama.cpp needs a byte-level or SentencePiece tokenizer of a kind that it knows, with an end token; train with --tokenizer byte, bpe or gpt2, or use --format hf"
            )
        })?;
        let typed = |id| match (self.token_text(id), self.added_token_is_special(id)) {
            (None, _) => (format!("[PAD{id}]"), UNUSED),
            (Some(text), Some(is_special)) => (text, if is_special { CONTROL } else { USER_DEFINED }),
            (Some(text), None) => (text, NORMAL),
        };
        let (mut tokens, mut types): (Vec<_>, Vec<_>) = (0..config.vocabulary as u32).map(typed).unzip();
        let mut keys = match splitting {
            Splitting::SentencePiece { space_first } => {
                let scores = self.as_sentence_piece(&mut tokens, &mut types)?;
                let names = [("ggml.model", "llama".into()), ("ggml.pre", "default".into())];
                Vec::from_iter(names.into_iter().chain([
                    ("ggml.scores", Value::Floats(scores)),
                    ("ggml.add_space_prefix", Value::Bool(space_first)),
                ]))
            }
            _ => {
                let mut merges: Vec<_> =
                    self.merges()?.into_iter().map(|(left, right)| format!("{left} {right}")).collect();
                merges.extend(merges.is_empty().then(|| NO_MERGE.to_owned()));
                let (name, _) = SPLITTINGS.iter().find(|(_, known)| *known == splitting).expect("each has a name");
                vec![("ggml.model", "gpt2".into()), ("ggml.pre", (*name).into()), ("ggml.merges", Value::Texts(merges))]
            }
        };
        let id = |token: u32| Value::Integer(token.into());
        let unknown = types.iter().position(|&kind| kind == UNKNOWN);
        let padding =
            self.names.get("pad_token").and_then(|text| self.token_id(text)).filter(|&id| (id as usize) < tokens.len());
        keys.extend([
            ("ggml.tokens", Value::Texts(tokens)),
            ("ggml.token_type", Value::Integers(types)),
            ("ggml.bos_token_id", id(self.start_token.or(config.start_token).unwrap_or(end_token))),
            ("ggml.eos_token_id", id(end_token)),
            ("ggml.add_bos_token", Value::Bool(self.start_token.is_some())),
        ]);
        keys.extend(unknown.map(|unknown| ("ggml.unknown_token_id", unknown.into())));
        keys.extend(config.padding_token.or(padding).map(|padding| ("ggml.padding_token_id", id(padding))));
        // llama.cpp stops at these two as well: the token that ends a turn, and one that ends a call to a tool.
        let closing = Template::new(self, false).ok().and_then(|template| template.closing_token());
        let mut stops: Vec<_> = self.stop_tokens().skip(1).collect();
        stops.sort_by_key(|&token| Some(token) != closing);
        keys.extend(["ggml.eot_token_id", "ggml.eom_token_id"].into_iter().zip(stops.into_iter().map(id)));
        keys.extend(self.chat_template.as_deref().map(|template| ("chat_template", template.into())));
        keys.extend(self.tool_template.as_deref().map(|template| ("chat_template.tool_use", template.into())));
        Ok(keys.into_iter().map(|(key, value)| (format!("tokenizer.{key}"), value)).collect())
    }

    /// Marks and respells the tokens that SentencePiece treats apart. Returns scores that keep the merges' order: minus
    /// the rank of the first that makes each token.
    fn as_sentence_piece(&self, tokens: &mut [String], types: &mut [i32]) -> Result<Vec<f32>> {
        let merges = self.merges()?;
        let mut scores = vec![-(merges.len() as f32); tokens.len()];
        for (rank, (left, right)) in merges.into_iter().enumerate().rev() {
            let score = self.token_id(&(left + &right)).and_then(|id| scores.get_mut(id as usize));
            *score.ok_or_else(|| failed("a merge makes a token that the model lacks"))? = -(rank as f32);
        }
        let unknown = self.bpe_and_rules()?.and_then(|(model, _)| model.unk_token.as_ref());
        for (text, kind) in tokens.iter_mut().zip(types) {
            let byte =
                text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')).filter(|digits| digits.len() == 2);
            match *kind {
                _ if Some(&*text) == unknown => *kind = UNKNOWN,
                _ if byte.is_some_and(|digits| u8::from_str_radix(digits, 16).is_ok()) => *kind = BYTE,
                USER_DEFINED => *text = text.replace(SPACE, " "),
                _ => {}
            }
        }
        Ok(scores)
    }
}
