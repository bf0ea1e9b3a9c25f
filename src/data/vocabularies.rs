//! Tokenizers that are made from the data itself.

use super::Tokenizer;
use super::encode::{LONGEST_WORD, words};
use super::reading::Piece;
use super::sources::{Kind, Source, Sources, Storage};
use crate::Result;
use crate::error::{IoContext, error};
use crate::files::Blob;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Read};
use std::path::Path;

/// A new BPE is learned from about this much text, taken evenly from all of it, in pieces of about this size.
const BPE_SAMPLE: u64 = 32 << 20;
const BPE_PIECE: usize = 16 << 10;

impl Sources {
    /// Hands over every text in the files, those of conversations too, and `with_labels` who says each.
    fn each_text(&self, task: &str, with_labels: bool, visit: &mut dyn FnMut(&str)) -> Result<()> {
        self.read(&self.list, task, &mut |piece| {
            match piece {
                Piece::Text(text, _) => visit(text),
                Piece::MultipleChoice(..) => {}
                Piece::Conversation(conversation, _) => {
                    conversation.contents().for_each(|text| visit(text.as_str().unwrap_or_default()));
                    if with_labels {
                        conversation.plain_labels().for_each(|label| visit(&label));
                    }
                }
            }
            Ok(())
        })?;
        self.read_before.set(true);
        Ok(())
    }

    /// A tokenizer with one token for each character in the text, in code-point order, as nanoGPT makes.
    pub fn character_tokenizer(&self, more: Option<&Sources>) -> Result<Tokenizer> {
        if let Some(characters) = self.nanogpt_characters()? {
            return Tokenizer::characters(characters.into_iter());
        }
        let (mut ascii, mut others) = ([false; 128], BTreeSet::new());
        for sources in [self].into_iter().chain(more) {
            sources.each_text("Collecting characters", true, &mut |text| {
                text.chars().for_each(|c| if c.is_ascii() { ascii[c as usize] = true } else { others.extend([c]) });
            })?;
        }
        Tokenizer::characters(('\0'..='\x7f').filter(|&c| ascii[c as usize]).chain(others))
    }

    pub fn train_tokenizer(&self, size: usize) -> Result<Tokenizer> {
        let (mut sample, mut held, mut every, mut seen) = (Vec::new(), 0, 1u64, 0u64);
        self.each_text("Sampling text for the tokenizer", false, &mut |text| {
            for piece in words(text, [BPE_PIECE, BPE_PIECE + LONGEST_WORD], b" ") {
                if seen.is_multiple_of(every) {
                    held += piece.len() as u64;
                    sample.push(piece.to_owned());
                }
                seen += 1;
                if held > BPE_SAMPLE {
                    sample = std::mem::take(&mut sample).into_iter().step_by(2).collect();
                    (held, every) = (sample.iter().map(|piece| piece.len() as u64).sum(), every * 2);
                }
            }
        })?;
        Tokenizer::train(&sample, size)
    }

    /// The characters that nanoGPT's `meta.pkl` lists beside a token file, in order of id.
    pub fn nanogpt_characters(&self) -> Result<Option<Vec<char>>> {
        #[derive(serde::Deserialize)]
        struct Meta {
            itos: BTreeMap<u32, char>,
        }
        let open_beside = |source: &Source| match &source.storage {
            Storage::File(path) => {
                let path = Some(path.with_file_name("meta.pkl")).filter(|path| path.is_file())?;
                Some((Blob::open(&path), path))
            }
            Storage::Memory(_) => {
                let path = Path::new(&source.name).with_file_name("meta.pkl");
                Some((Ok(Blob::Memory(self.options.shelf.0.get(path.to_str()?)?.clone())), path))
            }
        };
        let mut token_files = self.list.iter().filter(|source| source.kind == Kind::Tokens);
        let Some((blob, path)) = token_files.find_map(open_beside) else { return Ok(None) };
        let blob = blob?;
        let file = BufReader::new(blob.reader().or_cannot("read", &path)?).take(8 << 20);
        let meta = serde_pickle::from_reader::<_, Meta>(file, Default::default()).ok();
        let meta = meta.filter(|meta| meta.itos.keys().copied().eq(0..meta.itos.len() as u32));
        let meta = meta.ok_or_else(|| error!(Input, "{} does not list characters as nanoGPT does", path.display()))?;
        Ok(Some(meta.itos.into_values().collect()))
    }
}
