//! What the tests share.

use amx_model as _; // under emulation, this adds the `amx` kernel
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use tilegrad::{
    Dataset, Device, DeviceKind, DeviceOptions, Event, Model, ModelOptions, TrainOptions, Trainer, block_on,
};

/// Flags for a model that takes a millisecond a step.
pub const SMALL: &str = "--layers 1 --heads 2 --width 16 --batch-size 2 --seq-len 16 --sample-every 0 --device cpu";

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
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

/// A temporary folder to run the binary in, with caches of its own and no network.
pub struct Folder(tempfile::TempDir);

pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, contents).unwrap();
        path
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn edit_json(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let mut value = serde_json::from_slice(&self.read(name)).unwrap();
        change(&mut value);
        self.write(name, value.to_string());
    }

    pub fn copy_fixture(&self, name: &str, to: &str) {
        for file in std::fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
            self.write(&format!("{to}/{}", file.file_name().display()), std::fs::read(file.path()).unwrap());
        }
    }

    /// The binary with `arguments`, which are split at spaces, and the user's own caches and network.
    pub fn online(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tilegrad"));
        command.args(arguments.split_whitespace()).current_dir(self.0.path());
        command
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.online(arguments);
        std::env::vars_os()
            .filter(|(name, _)| name.to_string_lossy().starts_with("HF_"))
            .for_each(|(name, _)| _ = command.env_remove(name));
        command.env("HF_HOME", self.path(".hf")).env("XDG_CACHE_HOME", self.path(".cache")).env("HF_HUB_OFFLINE", "1");
        command
    }

    pub fn run(&self, arguments: &str) -> Outcome {
        Outcome::of(&mut self.command(arguments))
    }
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn fails(self, code: i32, parts: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        assert_contains(&self.stderr, parts);
        self
    }

    pub fn lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The one JSON line of a command that succeeded.
    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeds().stdout).unwrap()
    }

    /// One field of each event of one kind.
    pub fn series(&self, event: &str, field: &str) -> Vec<f64> {
        self.lines().iter().filter(|line| line["event"] == event).map(|line| line[field].as_f64().unwrap()).collect()
    }
}

impl From<std::process::Output> for Outcome {
    fn from(output: std::process::Output) -> Self {
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!stderr.contains("panicked"), "{stderr}");
        Self { code: output.status.code(), stdout, stderr }
    }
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
