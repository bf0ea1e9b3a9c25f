//! A model, or its adapters alone, for llama.cpp.

use super::gguf_tensors::GgufTensor;
use crate::backend::Number;
use crate::error::{ensure, error};
use crate::files::Destination;
use crate::formats::config::{Config, Scaling};
use crate::formats::gguf::{self, ROPE_DIVISORS, Value, Writer};
use crate::model::parameters::encoded;
use crate::{Model, Result, Tokenizer, WeightType};
use std::path::Path;

/// Whether llama.cpp has this architecture and this kind of tokenizer. It is quick, and takes no memory.
pub(crate) fn fits_gguf(config: &Config, tokenizer: Option<&Tokenizer>) -> bool {
    gguf::keys_of(config).is_ok() && tokenizer.is_some_and(Tokenizer::fits_gguf)
}

impl Model {
    pub(crate) fn fits_gguf(&self) -> bool {
        fits_gguf(self.config(), self.tokenizer.as_ref())
    }

    pub(super) async fn export_gguf(
        &self,
        to: &mut dyn Destination,
        path: &Path,
        name: &str,
        weights: WeightType,
    ) -> Result<()> {
        let config = self.config();
        let file_type: usize = match weights {
            WeightType::F32 => 0,
            WeightType::Q4 => 2,
            WeightType::Q8 => 7,
            WeightType::Q4k => 15,
            WeightType::Bf16 => 32,
            WeightType::Fp4 => 38,
        };
        let general =
            [("name", name.into()), ("file_type", file_type.into()), ("quantization_version", Value::Integer(2))];
        let mut keys = gguf::keys_of(config)?;
        keys.extend(general.map(|(key, value)| (format!("general.{key}"), value)));
        keys.extend(self.tokenizer()?.gguf_keys(config)?);
        let rope = config
            .llama()
            .map(|settings| settings.ropes[0])
            .filter(|rope| matches!(rope.scaling, Some(Scaling::Llama3 { .. })));
        let divisors: Vec<_> = rope
            .iter()
            .flat_map(|rope| rope.frequencies(config.head_size))
            .map(|(_, divisor)| divisor as f32)
            .collect();

        let tensor = |(index, parameter)| {
            (index, GgufTensor::of(parameter, config), self.architecture.number_for(parameter, weights))
        };
        let tensors: Vec<_> = self.parameters_of(false).map(tensor).collect();
        let mut listed: Vec<_> =
            tensors.iter().map(|(_, tensor, number)| (tensor.name.clone(), tensor.shape.clone(), *number)).collect();
        listed.extend(rope.map(|_| (ROPE_DIVISORS.to_owned(), vec![divisors.len()], Number::F32)));
        let mut file = Writer::create(to, path, &keys, &listed)?;
        for (index, tensor, number) in tensors {
            let held = &self.weights.0[index];
            let mut bytes = if number.is_blocked() && held.number() == number && self.adapter_of(index).is_none() {
                self.backend().read_all_encoded(held).await? // rounding them again would change them
            } else {
                let mut values = self.read_merged(index).await?;
                if (tensor.offset, tensor.factor) != (0.0, 1.0) {
                    values.iter_mut().for_each(|value| *value = (*value + tensor.offset) * tensor.factor);
                }
                encoded(number, &values)?
            };
            let row_bytes = bytes.len() / tensor.shape[0];
            tensor.reorder(&mut bytes, row_bytes, false);
            file.write_aligned(&bytes)?;
        }
        file.write_aligned(bytemuck::cast_slice(&divisors))?;
        file.commit()
    }

    pub(super) async fn export_gguf_adapters(&self, to: &mut dyn Destination, path: &Path, name: &str) -> Result<()> {
        let lora = self
            .parameters()
            .lora
            .as_ref()
            .ok_or_else(|| error!(Input, "the model has no LoRA adapters; use --format gguf"))?;
        ensure!(
            lora.saved.is_empty(),
            Input,
            "llama.cpp's adapters cannot hold the trained `{}`; merge it with --format gguf",
            lora.saved[0]
        );
        // Its base must have a form there too.
        gguf::keys_of(self.config())?;
        let keys = [
            ("general.architecture", gguf::architecture_name(self.config()).into()),
            ("general.type", "adapter".into()),
            ("general.name", name.into()),
            ("adapter.type", "lora".into()),
            // llama.cpp always divides this by the rank.
            ("adapter.lora.alpha", Value::Float(lora.scale() * lora.rank as f32)),
        ];
        let adapted = |(index, parameter)| Some((GgufTensor::of(parameter, self.config()), self.adapter_of(index)?));
        let layers: Vec<_> = self.parameters_of(false).filter_map(adapted).collect();
        let mut listed = Vec::new();
        for (layer, halves) in &layers {
            let half = |(end, &index): (_, &usize)| {
                (format!("{}.{end}", layer.name), self.parameters()[index].file_shape(), Number::F32)
            };
            listed.extend(["lora_a", "lora_b"].into_iter().zip(halves).map(half));
        }
        let mut file = Writer::create(to, path, &keys.map(|(key, value)| (key.to_owned(), value)), &listed)?;
        for (layer, [a, b]) in layers {
            let (a, mut b) = (
                self.backend().read_all(&self.weights.0[a]).await?,
                self.backend().read_all(&self.weights.0[b]).await?,
            );
            layer.reorder(&mut b, lora.rank, false);
            [a, b].iter().try_for_each(|half| file.write_aligned(bytemuck::cast_slice(half)))?;
        }
        file.commit()
    }
}
