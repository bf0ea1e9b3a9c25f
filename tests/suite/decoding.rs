//! Llama's decoding, which caches keys and takes a prompt in parts, against one pass over the whole text.

use crate::common::{Folder, assert_within, cpu, write_llama};
use tilegrad::{Dataset, Device, GenerateOptions, Model, ModelOptions, Progress, block_on};
use tilegrad_native::plain::{log_sum_exp, widen};

/// The loss of the last token, from the summed losses of two whole passes.
pub fn last_loss(model: &Model, tokens: &[u32]) -> f64 {
    let summed = |tokens: &[u32]| match tokens.len() {
        1 => 0.0,
        _ => {
            let result =
                block_on(model.evaluate(&Dataset::from_tokens(tokens), tokens.len(), &Progress::silent())).unwrap();
            result.loss * result.tokens as f64
        }
    };
    summed(tokens) - summed(&tokens[..tokens.len() - 1])
}

/// With new adapters the model computes the same, from frozen weights.
pub fn check(device: &Device) {
    let folder = Folder::new();
    write_llama(&folder.path("llama"));
    for lora_rank in [None, Some(3)] {
        let mut options = ModelOptions::default();
        options.lora_rank = lora_rank;
        let model = Model::load_with(folder.path("llama").to_str().unwrap(), device, &options).unwrap();

        // A prompt goes through in parts of 128.
        let text = model.tokenizer().unwrap().encode(&tilegrad::TALES[..280]).unwrap();
        for len in [1, 5, 128, 129, 270] {
            let logits = widen(&block_on(model.logits(&text[..len])).unwrap());
            let loss = log_sum_exp(&logits) - logits[text[len] as usize];
            assert_within(&[loss], &[last_loss(&model, &text[..=len])], 1e-3);
        }

        // A token at a time, each is the one that the whole text before it makes likeliest.
        let mut options = GenerateOptions::default();
        (options.temperature, options.max_tokens) = (0.0, 12);
        let mut generator = model.generate(&tilegrad::TALES[..122], &options).unwrap();
        generator.by_ref().for_each(|piece| _ = piece.unwrap());
        assert_eq!(generator.generated().len(), 12);
        let mut tokens = text[..122].to_vec();
        for &token in generator.generated() {
            let logits = block_on(model.logits(&tokens)).unwrap();
            assert!(logits.iter().all(|&other| other <= logits[token as usize] + 1e-4), "after {}", tokens.len());
            tokens.push(token);
        }
    }
}

#[test]
fn llama_decodes_what_a_whole_pass_computes() {
    check(&cpu(None, 2));
}
