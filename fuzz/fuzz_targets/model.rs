//! Configurations, safetensors, checkpoints, adapters, tokenizers and llm.c models. Whatever loads is also run.
#![no_main]

use std::sync::LazyLock;
use tilegrad::{Device, Model, ModelOptions, Progress, block_on};

const NAMES: [&str; 9] = [
    "config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "shard.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "adapter_config.json",
    "adapter_model.safetensors",
    "llmc.bin",
];

static DEVICE: LazyLock<Device> = LazyLock::new(|| Device::cpu().unwrap());

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((folder, first)) = tilegrad_fuzz::unpack(input, &NAMES) else { return };
    let path = if first.ends_with("llmc.bin") { &first } else { folder.path() };
    let mut options = ModelOptions::default();
    options.progress = Progress::silent();
    if let Ok(model) = Model::load_with(path.to_str().unwrap(), &DEVICE, &options) {
        let _ = block_on(model.logits(&[0, 1]));
    }
});
