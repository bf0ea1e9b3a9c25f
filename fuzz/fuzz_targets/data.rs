//! Text in any encoding, gzip, JSON, tables, chat and token files.
#![no_main]

use std::sync::LazyLock;
use tilegrad::{DataOptions, Dataset, Progress, Tokenizer};

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(Tokenizer::bytes);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((_folder, path)) = tilegrad_fuzz::unpack(input, &["a.txt", "a.jsonl", "a.json", "a.bin", "a.csv"]) else {
        return;
    };
    let mut options = DataOptions::default();
    options.progress = Progress::silent();
    if let Ok(data) = Dataset::load(&[path], Some(&TOKENIZER), &options) {
        assert_eq!(data.tokens(0..u64::MAX).count() as u64, data.len());
    }
});
