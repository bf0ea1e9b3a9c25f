//! GGUF files: the header, the settings, the tokenizer and the blocks. Whatever loads is also run.
#![no_main]

use std::sync::LazyLock;
use tilegrad::{Device, Model, block_on};

static DEVICE: LazyLock<Device> = LazyLock::new(|| Device::cpu().unwrap());

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((_folder, path)) = tilegrad_fuzz::unpack(input, &["model.gguf"]) else { return };
    if let Ok(model) = Model::load(path.to_str().unwrap(), &DEVICE) {
        let _ = block_on(model.logits(&[0, 1]));
        let _ = model.tokenizer().and_then(|tokenizer| tokenizer.decode(&tokenizer.encode("the  fox, 12 é\n<think>")?));
    }
});
