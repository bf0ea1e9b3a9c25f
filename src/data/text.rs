//! Bytes to text, as people save it: any byte-order mark, UTF-16, legacy encodings and any line ending.

use crate::error::{ensure, error};
use crate::{Progress, Result};
use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};
use std::io::Read;

const BLOCK_BYTES: u64 = 1 << 20;
const MAX_LINE_BYTES: usize = 64 << 20;
/// How much of a file's start tells text from binary.
pub(super) const SNIFF_BYTES: usize = 8192;

/// The encoding that a mark, or the zero bytes of UTF-16, give away.
fn evident_encoding(start: &[u8]) -> Option<&'static Encoding> {
    let start = &start[..start.len().min(SNIFF_BYTES)];
    let zeros = |parity| start.iter().skip(parity).step_by(2).filter(|&&byte| byte == 0).count();
    let mostly = |zeros_here: usize, zeros_there: usize| zeros_here * 20 > start.len() && zeros_here > 10 * zeros_there;
    match Encoding::for_bom(start) {
        Some((encoding, _)) => Some(encoding),
        None if mostly(zeros(1), zeros(0)) => Some(UTF_16LE),
        None if mostly(zeros(0), zeros(1)) => Some(UTF_16BE),
        None => None,
    }
}

/// Whether a file that starts like this is something other than text.
pub(super) fn is_binary(start: &[u8], named: Option<&'static Encoding>) -> bool {
    let (text, ..) = evident_encoding(start).or(named).unwrap_or(encoding_rs::WINDOWS_1252).decode(start);
    let controls = text.chars().filter(|c| matches!(c, '\x01'..='\x08' | '\x0e'..='\x1a' | '\x1c'..='\x1f')).count();
    start.starts_with(b"%PDF-") || text.contains('\0') || controls > 1 + start.len() / 100
}

pub(super) fn with_unix_lines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// Reads a stream as blocks of text whose lines end in LF.
pub(super) struct TextReader<'a, R> {
    input: R,
    name: &'a str,
    progress: &'a Progress,
    named: Option<&'static Encoding>,
    /// `None` while every byte has been ASCII, on which all the candidates agree.
    decoder: Option<Decoder>,
    offset: u64,
    line: u64,
    after_return: bool,
    finished: bool,
}

impl<'a, R: Read> TextReader<'a, R> {
    pub fn new(input: R, name: &'a str, named: Option<&'static Encoding>, progress: &'a Progress) -> Self {
        Self { input, name, progress, named, decoder: None, offset: 0, line: 1, after_return: false, finished: false }
    }

    pub fn next_block(&mut self) -> Result<Option<String>> {
        if self.finished {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        self.read(&mut bytes, BLOCK_BYTES)?;
        if self.offset == 0 {
            self.decoder = evident_encoding(&bytes).or(self.named).map(Encoding::new_decoder);
        }
        if self.decoder.is_none() && !bytes.is_ascii() {
            // The first accent may be the block's last byte: judge with more in hand.
            self.read(&mut bytes, 1 << 16)?;
            self.decoder = Some(self.guess(&bytes).new_decoder_without_bom_handling());
        }
        let mut ascii = UTF_8.new_decoder_without_bom_handling();
        let decoder = self.decoder.as_mut().unwrap_or(&mut ascii);
        let mut text =
            String::with_capacity(decoder.max_utf8_buffer_length_without_replacement(bytes.len()).unwrap_or(0));
        let (result, read) = decoder.decode_to_string_without_replacement(&bytes, &mut text, self.finished);
        let encoding = decoder.encoding().name();

        let ends_in_return = text.ends_with('\r');
        if std::mem::replace(&mut self.after_return, ends_in_return) && text.starts_with('\n') {
            text.remove(0);
        }
        if text.contains('\r') {
            text = with_unix_lines(&text);
        }
        self.line += text.bytes().filter(|&byte| byte == b'\n').count() as u64;
        self.offset += read as u64;
        if let DecoderResult::Malformed(bad, after) = result {
            let (name, line, offset) = (self.name, self.line, self.offset - u64::from(bad + after));
            return Err(error!(
                Input,
                "{name}, line {line}: byte {offset} is not valid {encoding}; mend it, or name the right encoding with --encoding"
            ));
        }
        Ok(Some(text))
    }

    /// Hands over each line of `pending`, which has been read already, and of the rest.
    pub fn each_line(mut self, mut pending: String, visit: &mut dyn FnMut(&str) -> Result<()>) -> Result<()> {
        let (name, mut number) = (self.name, 0u64);
        loop {
            let next = self.next_block()?;
            let whole_lines = if next.is_some() { pending.rfind('\n').map_or(0, |end| end + 1) } else { pending.len() };
            for line in pending[..whole_lines].lines() {
                number += 1;
                // Files joined with `cat` carry their byte-order marks along.
                visit(line.trim_start_matches('\u{feff}'))
                    .map_err(|error| error.within(format_args!("{name}, line {number}")))?;
            }
            let Some(next) = next else { return Ok(()) };
            pending.replace_range(..whole_lines, "");
            ensure!(
                pending.len() <= MAX_LINE_BYTES,
                Input,
                "{name}, line {}: a line may hold at most {} MiB",
                number + 1,
                MAX_LINE_BYTES >> 20
            );
            pending.push_str(&next);
        }
    }

    fn read(&mut self, bytes: &mut Vec<u8>, most: u64) -> Result<()> {
        let count = (&mut self.input)
            .take(most)
            .read_to_end(bytes)
            .map_err(|cause| error!(Io, "cannot read {}: {cause}", self.name))?;
        self.finished = (count as u64) < most;
        Ok(())
    }

    /// UTF-8, unless too few of the non-ASCII bytes form UTF-8 characters for that to be damage.
    fn guess(&self, bytes: &[u8]) -> &'static Encoding {
        let (mut whole, mut broken) = (0, 0);
        for chunk in bytes.utf8_chunks() {
            whole += chunk.valid().chars().filter(|c| !c.is_ascii()).count();
            broken += usize::from(!chunk.invalid().is_empty());
        }
        if whole >= broken {
            return UTF_8;
        }
        let mut detector = chardetng::EncodingDetector::new();
        detector.feed(bytes, self.finished);
        let encoding = detector.guess(None, false);
        self.progress.notice(&format!(
            "{} is not UTF-8; reading it as {}. --encoding overrides that.",
            self.name,
            encoding.name()
        ));
        encoding
    }
}

/// Text that is taken from the front in pieces of any size, such as records.
pub(super) struct Lookahead<'a, R> {
    reader: TextReader<'a, R>,
    text: String,
    /// Where the rest starts in `text`, and in which line of the file.
    start: usize,
    line: u64,
}

impl<'a, R: Read> Lookahead<'a, R> {
    pub fn new(mut reader: TextReader<'a, R>) -> Result<Self> {
        Ok(Self { text: reader.next_block()?.unwrap_or_default(), reader, start: 0, line: 1 })
    }

    pub fn name(&self) -> &'a str {
        self.reader.name
    }

    pub fn line(&self) -> u64 {
        self.line
    }

    /// What has been read, and not yet taken.
    pub fn rest(&self) -> &str {
        &self.text[self.start..]
    }

    pub fn advance(&mut self, bytes: usize) {
        self.line += self.rest()[..bytes].bytes().filter(|&byte| byte == b'\n').count() as u64;
        self.start += bytes;
    }

    /// False at the end of the file. The rest at least doubles, so parsing it afresh each time stays linear.
    pub fn read_more(&mut self) -> Result<bool> {
        self.text.drain(..std::mem::take(&mut self.start));
        let (before, name, line) = (self.text.len(), self.name(), self.line);
        ensure!(
            before <= MAX_LINE_BYTES,
            Input,
            "{name}, line {line}: a record may hold at most {} MiB",
            MAX_LINE_BYTES >> 20
        );
        while self.text.len() <= (2 * before).min(MAX_LINE_BYTES)
            && let Some(block) = self.reader.next_block()?
        {
            self.text.push_str(&block);
        }
        Ok(self.text.len() > before)
    }

    /// Afterwards the rest is empty only at the end of the file.
    pub fn skip_while(&mut self, is_skipped: impl Fn(char) -> bool) -> Result<()> {
        loop {
            self.advance(self.rest().len() - self.rest().trim_start_matches(&is_skipped).len());
            if !self.rest().is_empty() || !self.read_more()? {
                return Ok(());
            }
        }
    }

    pub fn skip_line(&mut self) -> Result<()> {
        self.skip_while(|c| c != '\n')?;
        self.skip_while(|c| c == '\n')
    }
}
