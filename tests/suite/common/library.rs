//! Helpers for tests of the library. The tests under emulation share them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use tilegrad::{
    Dataset, Device, DeviceKind, DeviceOptions, Event, Model, ModelOptions, TrainOptions, Trainer, block_on,
};

pub fn fixture(name: &str) -> PathBuf {
    std::path::absolute("tests/fixtures").unwrap().join(name)
}

/// A file of the data that is not in the repository.
pub fn test_data(name: &str) -> String {
    format!("{}/{name}", std::env::var("TILEGRAD_TEST_DATA").expect("TILEGRAD_TEST_DATA is not set"))
}

pub fn cpu(kernel: Option<&str>, threads: usize) -> Device {
    let mut options = DeviceOptions::default();
    (options.kind, options.kernel, options.threads) = (DeviceKind::Cpu, kernel.map(str::to_owned), Some(threads));
    block_on(Device::open(&options)).unwrap()
}

/// A byte-level model of one block.
pub fn small_model(device: &Device) -> Model {
    let mut options = ModelOptions::default();
    (options.layers, options.heads, options.width, options.context) = (Some(2), Some(2), Some(36), Some(24));
    Model::load_with("tiny", device, &options).unwrap()
}

/// Options with no validation or samples, then `change`.
pub fn options(change: impl FnOnce(&mut TrainOptions)) -> TrainOptions {
    let mut options = TrainOptions::default();
    (options.steps, options.val_fraction, options.sample_every) = (Some(3), 0.0, Some(0));
    change(&mut options);
    options
}

pub fn trainer_on_tales(model: Model, options: TrainOptions) -> Trainer {
    let data = Dataset::from_text(&tilegrad::TALES[..8000], model.tokenizer().unwrap()).unwrap();
    Trainer::new(model, data, None, options).unwrap()
}

/// The loss, gradient norm and learning rate of each remaining step.
pub fn steps(trainer: &mut Trainer) -> Vec<[f64; 3]> {
    let step =
        |event| if let Event::Step { loss, grad_norm, lr, .. } = event { Some([loss, grad_norm, lr]) } else { None };
    trainer.map(Result::unwrap).filter_map(step).collect()
}

pub fn weights(model: &Model) -> Vec<Vec<f32>> {
    model.parameter_names().map(|name| block_on(model.parameter(name)).unwrap()).collect()
}

/// Shapes and values, by name.
pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub fn read_tensors(path: impl AsRef<Path>) -> Tensors {
    let bytes = std::fs::read(path).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    file.iter()
        .map(|(name, view)| (name.to_owned(), (view.shape().to_vec(), bytemuck::pod_collect_to_vec(view.data()))))
        .collect()
}

pub fn write_tensors(path: impl AsRef<Path>, tensors: &Tensors, dtype: safetensors::Dtype) {
    let encode = |&value: &f32| match dtype {
        safetensors::Dtype::F16 => half::f16::from_f32(value).to_le_bytes().to_vec(),
        safetensors::Dtype::BF16 => half::bf16::from_f32(value).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    };
    let bytes: Vec<Vec<u8>> = tensors.values().map(|(_, values)| values.iter().flat_map(encode).collect()).collect();
    let views = tensors.iter().zip(&bytes).map(|((name, (shape, _)), bytes)| {
        (name, safetensors::tensor::TensorView::new(dtype, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize_to_file(views, None, path.as_ref()).unwrap();
}

#[track_caller]
pub fn assert_contains(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "`{part}` is not in:\n{text}"));
}

#[track_caller]
pub fn assert_within(actual: &[f64], expected: &[f64], tolerance: f64) {
    let close = actual.len() == expected.len() && actual.iter().zip(expected).all(|(a, e)| (a - e).abs() <= tolerance);
    assert!(close, "{actual:?} is not within {tolerance} of {expected:?}");
}

/// An llm.c token file.
pub fn token_file(tokens: &[u16]) -> Vec<u8> {
    let mut header = [0u32; 256];
    header[..3].copy_from_slice(&[20240520, 1, tokens.len() as u32]);
    [bytemuck::cast_slice::<_, u8>(&header), bytemuck::cast_slice(tokens)].concat()
}
