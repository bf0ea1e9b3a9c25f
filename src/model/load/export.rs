//! Writes a model for other programs.

use super::place::TEMPLATE;
use crate::backend::Number;
use crate::error::{ensure, error};
use crate::files::{Destination, Disk, check_apart};
use crate::formats::run_folder::{RunFolder, check_replaceable};
use crate::formats::{llmc, peft, tensor_file};
use crate::model::architecture::HEAD;
use crate::model::lora;
use crate::model::parameters::{Layout, Parameter, encoded, transposed};
use crate::{Model, Result, WeightType};
use safetensors::Dtype;
use std::path::{Path, PathBuf};
use tilegrad_native::{MatMut, MatRef, Matmul};

/// A format for [`Model::export`]. All but `Peft` and `GgufLora` merge any adapters into the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum ExportFormat {
    /// A Hugging Face folder, for transformers.
    Hf,
    /// One llm.c model file, with its tokenizer beside it.
    Llmc,
    /// One GGUF file, for llama.cpp.
    Gguf,
    /// A folder of LoRA adapters alone, for PEFT.
    Peft,
    /// One GGUF file of LoRA adapters alone, for llama.cpp's `--lora`.
    GgufLora,
}

impl ExportFormat {
    /// Fails unless it may be written to `path`. A run is never replaced, and other files only with `overwrite`.
    pub(crate) fn check_place(self, path: &Path, overwrite: bool) -> Result<()> {
        let folder = RunFolder::at(path);
        ensure!(!folder.is_run(), Io, "{folder} is a run; export to another --out");
        ensure!(
            !(overwrite && folder.settings().exists()),
            Io,
            "{folder} holds another program's run.json; export to another --out"
        );
        check_replaceable(&self.files(path), overwrite)
    }

    /// Fails if writing it there would replace any of `inputs`.
    pub(crate) fn check_apart(self, path: &Path, overwrite: bool, inputs: &[PathBuf]) -> Result<()> {
        check_apart(&Vec::from_iter(overwrite.then(|| path.to_owned()).into_iter().chain(self.files(path))), inputs)
    }

    /// The files that an export to `path` may write.
    fn files(self, path: &Path) -> Vec<PathBuf> {
        let folder = |weights, config| {
            [weights, config, "tokenizer.json", "tokenizer_config.json", "generation_config.json", TEMPLATE]
                .map(|name| path.join(name))
                .into()
        };
        match self {
            Self::Hf => folder("model.safetensors", "config.json"),
            Self::Peft => folder(peft::WEIGHTS, peft::CONFIG),
            Self::Llmc => vec![path.to_owned(), path.with_extension("tokenizer.json")],
            Self::Gguf | Self::GgufLora => vec![path.to_owned()],
        }
    }
}

pub(crate) fn write_texts(to: &mut dyn Destination, folder: &Path, texts: Vec<(&str, String)>) -> Result<()> {
    texts.into_iter().try_for_each(|(name, text)| to.put(&folder.join(name), text.as_bytes()))
}

impl Model {
    /// Writes the model to `path`, replacing files of the same names. No file is ever left half written.
    /// GGUF takes any type of `weights`, a Hugging Face folder f32 or bf16, and the others f32.
    ///
    /// A folder gets a model card, and a GGUF file a Modelfile for Ollama. Neither replaces one that a user has written.
    pub async fn export(&self, format: ExportFormat, weights: WeightType, path: impl AsRef<Path>) -> Result<()> {
        self.export_with_companion(&mut Disk::default(), format, weights, path.as_ref()).await.map(drop)
    }

    /// Returns the path of any card or Modelfile, and whether it was written.
    pub(crate) async fn export_with_companion(
        &self,
        to: &mut dyn Destination,
        format: ExportFormat,
        weights: WeightType,
        path: &Path,
    ) -> Result<Option<(PathBuf, bool)>> {
        let whole = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let name = if matches!(format, ExportFormat::Gguf | ExportFormat::GgufLora) {
            whole.file_stem()
        } else {
            whole.file_name()
        };
        let (name, of_adapters) =
            (name.map_or("model".into(), |name| name.to_string_lossy()), format == ExportFormat::Peft);
        match (format, weights) {
            (ExportFormat::Gguf, _) => {
                self.export_gguf(to, path, &name, weights).await?;
                self.write_modelfile(to, path).map(Some)
            }
            (ExportFormat::Hf, WeightType::F32 | WeightType::Bf16) | (ExportFormat::Peft, WeightType::F32) => {
                self.export_folder(to, path, weights, of_adapters).await?;
                self.write_card(to, path, &name, of_adapters).map(Some)
            }
            (ExportFormat::GgufLora, WeightType::F32) => {
                self.export_gguf_adapters(to, path, &name).await.map(|()| None)
            }
            (ExportFormat::Llmc, WeightType::F32) => self.export_llmc(to, path).await.map(|()| None),
            _ => Err(error!(
                Usage,
                "this format cannot hold those --weights: gguf takes any, hf takes f32 or bf16, and the others f32"
            )),
        }
    }

    /// The names and texts of the files that go beside the weights, or beside the adapters alone.
    pub(crate) fn description(&self, of_adapters: bool, for_a_run: bool) -> Result<Vec<(&'static str, String)>> {
        let settings = match self.parameters().lora.as_ref().filter(|_| of_adapters) {
            Some(lora) => (
                peft::CONFIG,
                lora.by_block(&self.parameters().linear_layers()).to_json(self.config().is_gpt2(), for_a_run),
            ),
            None => ("config.json", self.config().to_json()),
        };
        let mut texts = vec![(settings.0, format!("{:#}\n", settings.1))];
        if let Some(tokenizer) = &self.tokenizer {
            texts.extend([
                ("tokenizer.json", tokenizer.to_json()?),
                ("tokenizer_config.json", format!("{:#}\n", tokenizer.settings(self.config().context))),
                ("generation_config.json", format!("{:#}\n", tokenizer.generation_settings(self.config().start_token))),
            ]);
        }
        Ok(texts)
    }

    /// The base's parameters or the adapters', with their places in the list.
    pub(crate) fn parameters_of(&self, adapters: bool) -> impl Iterator<Item = (usize, &Parameter)> + Clone {
        self.parameters().iter().enumerate().filter(move |(_, parameter)| parameter.is_in_file(adapters))
    }

    /// The places of the A and the B beside a parameter, if it has them.
    pub(super) fn adapter_of(&self, index: usize) -> Option<[usize; 2]> {
        let [a, b] = lora::names(self.parameters()[index].name.strip_suffix(".weight")?)
            .map(|name| self.parameters().position(&name));
        Some([a?, b?])
    }

    /// A parameter's values as the device has them, with its adapter, if any, merged in f32.
    pub(super) async fn read_merged(&self, index: usize) -> Result<Vec<f32>> {
        let (parameters, backend) = (self.parameters(), self.backend());
        let mut values = backend.read_all(&self.weights.0[index]).await?;
        if let Some(([a, b], lora)) = self.adapter_of(index).zip(parameters.lora.as_ref()) {
            let (a, b) = (backend.read_all(&self.weights.0[a]).await?, backend.read_all(&self.weights.0[b]).await?);
            let (rows, cols) = parameters[index].shape;
            let product = Matmul::new(MatRef::new(&b, rows, lora.rank)?, MatRef::new(&a, lora.rank, cols)?);
            product.alpha(lora.scale()).beta(1.0).run(MatMut::new(&mut values, rows, cols)?)?;
        }
        Ok(values)
    }

    /// As [`Model::read_merged`], laid out as in a Hugging Face file.
    pub(crate) async fn read_merged_as_in_file(&self, index: usize) -> Result<Vec<f32>> {
        let (parameter, values) = (&self.parameters()[index], self.read_merged(index).await?);
        if parameter.layout == Layout::Transposed { transposed(&values, parameter.shape) } else { Ok(values) }
    }

    async fn export_folder(
        &self,
        to: &mut dyn Destination,
        folder: &Path,
        weights: WeightType,
        adapters: bool,
    ) -> Result<()> {
        ensure!(
            !adapters || self.parameters().lora.is_some(),
            Input,
            "the model has no LoRA adapters; use --format hf"
        );
        let (dtype, number) =
            if weights == WeightType::Bf16 { (Dtype::BF16, Number::Bf16) } else { (Dtype::F32, Number::F32) };
        let mut named: Vec<_> =
            self.parameters_of(adapters).map(|(index, parameter)| (index, parameter.name_in_file(adapters))).collect();
        // PEFT looks for a saved token table, the first parameter, under the name of a head that is tied to it too.
        if adapters && self.parameters().lora.as_ref().is_some_and(|lora| lora.keeps_ties) {
            named.push((0, format!("{}{HEAD}", peft::PREFIX)));
        }
        let tensors = named.iter().map(|(index, name)| (name.clone(), dtype, self.parameters()[*index].file_shape()));
        to.begin(&folder.join(if adapters { peft::WEIGHTS } else { "model.safetensors" }))?;
        let base = self.parameters().lora.as_ref().and_then(|lora| lora.base_checksum).filter(|_| adapters);
        let base = base.map(|checksum| (peft::BASE_CHECKSUM, checksum.to_string()));
        to.write(&tensor_file::header([("format", "pt".to_owned())].into_iter().chain(base), tensors)?)?;
        for (index, _) in named {
            to.write(&encoded(number, &self.read_merged_as_in_file(index).await?)?)?;
        }
        to.commit()?;
        let mut texts = self.description(adapters, false)?;
        // One that was there already would override ours.
        let template = self.tokenizer.as_ref().and_then(|tokenizer| tokenizer.chat_template.clone());
        texts.extend(template.filter(|_| folder.join(TEMPLATE).exists()).map(|template| (TEMPLATE, template)));
        write_texts(to, folder, texts)
    }

    async fn export_llmc(&self, to: &mut dyn Destination, path: &Path) -> Result<()> {
        let (header, padded) = llmc::model_header(self.config())?;
        to.begin(path).and_then(|()| to.write(&header))?;
        for (name, len) in llmc::tensor_order(self.config(), padded) {
            let mut values = self.read_merged(self.index_of(&name)?).await?;
            values.resize(len as usize, 0.0);
            to.write(bytemuck::cast_slice(&values))?;
        }
        to.commit()?;
        let Some(tokenizer) = &self.tokenizer else { return Ok(()) };
        to.put(&path.with_extension("tokenizer.json"), tokenizer.to_json()?.as_bytes())
    }
}
