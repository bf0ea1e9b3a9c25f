//! The files of `tilegrad export`, on the disk or as a browser's downloads.

use super::Engine;
use super::downloads::Downloads;
use crate::app::protocol::{Format, Subject};
use crate::app::{Report, Setup};
use crate::error::{ensure, error};
use crate::files::{Blob, Destination, Disk};
use crate::formats::checkpoint::{State, Writer};
use crate::formats::run_folder::check_replaceable;
use crate::formats::run_record::StoredSettings;
use crate::formats::tensor_file::TensorFile;
use crate::model::load::FoundModel;
use crate::{Device, ExportFormat, Model, Result, WeightType};
use clap::ValueEnum;
use serde_json::json;
use std::path::{Path, PathBuf};

impl Format {
    fn of_library(self) -> Option<ExportFormat> {
        match self {
            Self::Gguf => Some(ExportFormat::Gguf),
            Self::Hf => Some(ExportFormat::Hf),
            Self::Peft => Some(ExportFormat::Peft),
            Self::GgufLora => Some(ExportFormat::GgufLora),
            Self::Llmc => Some(ExportFormat::Llmc),
            Self::Whole => None,
        }
    }

    /// Where it is written, unless the user says.
    pub(in crate::app) fn usual_name(self) -> &'static str {
        match self {
            Self::Gguf => "model.gguf",
            Self::Hf => "model-hf",
            Self::Peft => "model-peft",
            Self::GgufLora => "model-lora.gguf",
            Self::Llmc => "model.bin",
            Self::Whole => "model.safetensors",
        }
    }

    /// As [`Model::export`] has them.
    pub(in crate::app) fn has_weight_types(self) -> bool {
        matches!(self, Self::Gguf | Self::Hf)
    }
}

impl Engine {
    pub(super) async fn export(&mut self, subject: Subject, format: Format, options: &Setup) -> Result<()> {
        let name = Some(options.get("out").trim()).filter(|name| !name.is_empty()).unwrap_or(format.usual_name());
        let (mut path, overwrite) = (PathBuf::from(name), !options.get("overwrite").is_empty());
        let weights = Some(options.get("weights")).filter(|name| !name.is_empty() && format.has_weight_types());
        let weights = WeightType::from_str(weights.unwrap_or("f32"), true).map_err(|cause| error!(Usage, "{cause}"))?;
        if self.browser.is_some() {
            path = path.file_name().ok_or_else(|| error!(Usage, "--out must be a name"))?.into();
        }
        match format.of_library() {
            Some(format) => format.check_place(&path, overwrite)?,
            None => check_replaceable(std::slice::from_ref(&path), overwrite)?,
        }

        let found = self.find_exact(subject).await?;
        let request = self.run_mut()?.request();
        let (settings, mut inputs) =
            (StoredSettings(json!(request)).settled(), [&request.data[..], &request.val_data].concat());
        inputs.extend(found.iter().flat_map(FoundModel::paths).chain([PathBuf::from(&request.model)]));
        format.of_library().unwrap_or(ExportFormat::Gguf).check_apart(&path, overwrite, &inputs)?;
        (self.loaded, self.conversation) = (None, None);
        let mut built = found.map(|found| found.in_its_files_types().build(&Device::cpu()?)).transpose()?;
        let (report, is_in_page, step) = (self.report.clone(), self.browser.is_some(), self.run_mut()?.state().step);
        let model = match &mut built {
            Some(model) => {
                model.origin.unsaved = settings;
                model
            }
            None => self.live_mut()?.timed.trainer.model_trained_with(settings),
        };

        if !is_in_page {
            let note = write(&mut Disk::default(), model, (format, weights, step), &path).await?;
            let whole = std::path::absolute(&path).unwrap_or(path);
            report(Report::Notice { text: format!("Wrote {}.{note}", whole.display()) });
            return Ok(());
        }
        let is_archived = matches!(format, Format::Hf | Format::Peft | Format::Llmc);
        let mut downloads = Downloads::new(&report, is_archived.then(|| format!("{}.zip", path.display())));
        write(&mut downloads, model, (format, weights, step), &path).await?;
        downloads.finish()?;
        if format == Format::Whole {
            self.live_mut()?.storing.downloaded_step = step;
        }
        Ok(())
    }

    /// The model with its base as its files have it. `None` if the live one is so already.
    async fn find_exact(&self, subject: Subject) -> Result<Option<FoundModel>> {
        let Some(trainer) = self.trainer().filter(|_| self.is_live(subject)) else {
            return self.find_saved(subject, WeightType::F32).map(Some);
        };
        // A saved run's model card has its results too.
        if trainer.folder().is_some() && !trainer.is_unsaved() {
            return self.find_saved(subject, WeightType::F32).map(Some);
        }
        if trainer.model().parameters().weights == WeightType::F32 || trainer.request().model.is_empty() {
            return Ok(None);
        }
        let (mut found, mut adapters) = (self.find_base(trainer.model(), WeightType::F32)?, Vec::new());
        trainer.write_checkpoint(&mut adapters, Vec::new()).await?;
        found.take_trained(TensorFile::new(Path::new("the adapters"), Blob::Memory(adapters.into()))?)?;
        Ok(Some(found))
    }
}

/// Returns a sentence about any file that goes with it.
async fn write(
    to: &mut dyn Destination,
    model: &Model,
    (format, weights, step): (Format, WeightType, u64),
    path: &Path,
) -> Result<String> {
    let Some(format) = format.of_library() else {
        return write_whole(to, model, step, path).await.map(|()| String::new());
    };
    Ok(match model.export_with_companion(to, format, weights, path).await? {
        Some((path, true)) => format!(" With it goes {}.", path.display()),
        Some((path, false)) => format!(" {} is yours, so it stays.", path.display()),
        None => String::new(),
    })
}

/// The weights, with any adapters merged, and the small files inside.
async fn write_whole(to: &mut dyn Destination, model: &Model, step: u64, path: &Path) -> Result<()> {
    ensure!(
        path.extension().is_some_and(|end| end == "safetensors"),
        Usage,
        "--out must end in .safetensors for this format"
    );
    let tensors = model
        .parameters_of(false)
        .map(|(_, parameter)| (parameter.name.clone(), safetensors::Dtype::F32, parameter.file_shape()));
    to.begin(path)?;
    let mut file = Writer::new(to, State { step, ..State::default() }, model.description(false, false)?, tensors)?;
    for (index, _) in model.parameters_of(false) {
        file.write(bytemuck::cast_slice(&model.read_merged_as_in_file(index).await?))?;
    }
    file.finish().and_then(|()| to.commit())
}
