//! A small Llama with a tokenizer, which the fixtures lack.

use std::path::Path;
use tilegrad::{Device, ExportFormat, Model, WeightType, block_on};
use tilegrad_native::plain::noise;

use super::library::{Tensors, write_tensors};

/// Writes three blocks of seeded weights, with the byte tokenizer and a context of 300. Its rows are whole 32s, and
/// its four heads of 16 share two heads of keys.
pub fn write_llama(folder: &Path) -> Tensors {
    let tiny = Model::load("tiny", &Device::cpu().unwrap()).unwrap();
    block_on(tiny.export(ExportFormat::Hf, WeightType::F32, folder)).unwrap();
    let config = serde_json::json!({
        "model_type": "llama", "vocab_size": 257, "max_position_embeddings": 300, "num_hidden_layers": 3,
        "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5, "rope_theta": 1000.0, "tie_word_embeddings": true,
    });
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();

    let block = [
        ("input_layernorm", vec![64]),
        ("self_attn.q_proj", vec![64, 64]),
        ("self_attn.k_proj", vec![32, 64]),
        ("self_attn.v_proj", vec![32, 64]),
        ("self_attn.o_proj", vec![64, 64]),
        ("post_attention_layernorm", vec![64]),
        ("mlp.gate_proj", vec![96, 64]),
        ("mlp.up_proj", vec![96, 64]),
        ("mlp.down_proj", vec![64, 96]),
    ];
    let blocks = (0..3).flat_map(|layer| block.clone().map(|(name, shape)| (format!("layers.{layer}.{name}"), shape)));
    let shapes = blocks.chain([("embed_tokens".to_owned(), vec![257, 64]), ("norm".to_owned(), vec![64])]);
    let tensor = |(seed, (name, shape)): (u64, (String, Vec<usize>))| {
        let mean = if shape.len() == 1 { 1.0 } else { 0.0 };
        let values = noise(shape.iter().product(), seed).iter().map(|value| mean + 0.3 * value).collect();
        (format!("model.{name}.weight"), (shape, values))
    };
    let tensors = (1..).zip(shapes).map(tensor).collect();
    write_tensors(folder.join("model.safetensors"), &tensors, safetensors::Dtype::F32);
    tensors
}
