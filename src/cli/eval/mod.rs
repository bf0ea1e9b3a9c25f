//! `tilegrad eval`.

mod report;

use super::Out;
use super::flags::{
    DATA_HELP, DeviceFlags, FieldFlags, ModelFlags, TextFlags, output_path, refuse, remind_of_system, sequences,
};
use crate::data::{Sources, Split, check_length};
use crate::error::{ensure, error};
use crate::evaluate::{Answering, Exam, Grader, Marks};
use crate::files::check_apart;
use crate::generate::USUAL_SEQUENCES;
use crate::model::load::FoundModel;
use crate::model::{Cost, Origin};
use crate::progress::to_stderr;
use crate::train::HeldOut;
use crate::{Dataset, GenerateOptions, Model, Progress, Result};
use std::collections::HashSet;
use std::path::{Path, PathBuf};

/// What `--against` takes for the model that `--model` was tuned from.
const BASE: &str = "base";

#[derive(clap::Args)]
pub(super) struct Eval {
    #[command(flatten)]
    model: ModelFlags,
    #[arg(long, num_args = 1.., value_name = "PATH", help = format!("{DATA_HELP} (default: what the run held out)"))]
    data: Vec<PathBuf>,
    /// Take only the first N examples or, of running text, windows
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    /// Another model to put beside it, or `base` for the one that it was tuned from
    #[arg(long, value_name = "MODEL")]
    against: Option<String>,
    /// Write each example's answer here, as JSON Lines
    #[arg(long, value_name = "FILE", value_parser = output_path())]
    predictions: Option<PathBuf>,
    /// Replace that file even if it is not earlier predictions
    #[arg(long, requires = "predictions")]
    overwrite: bool,
    /// Tokens in one window (default: the model's context; for a loss, up to 1024)
    #[arg(long, value_name = "T", conflicts_with = "generate")]
    seq_len: Option<usize>,
    #[command(flatten)]
    answers: AnswerFlags,
    #[command(flatten)]
    choices: ChoiceFlags,
    #[command(flatten)]
    text: TextFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Answers")]
struct AnswerFlags {
    /// Answer each example's last prompt greedily, and score the answers instead of the loss
    #[arg(long)]
    generate: bool,
    /// The most tokens in an answer
    #[arg(long, value_name = "N", default_value_t = GenerateOptions::default().max_tokens, requires = "generate")]
    max_tokens: usize,
    /// Compare only the last match of this pattern in both texts, or the first group in that
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true, requires = "generate")]
    extract: Option<String>,
    /// End an answer before this text; it may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "generate")]
    stop: Vec<String>,
    /// Answers that are decoded at once; it changes none of them
    #[arg(long, value_name = "B", default_value_t = USUAL_SEQUENCES, value_parser = sequences(), requires = "generate")]
    batch_size: usize,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Multiple choice")]
struct ChoiceFlags {
    /// The field that lists the choices, or a field for each; --prompt-field and --reply-field name the others
    #[arg(long, value_name = "NAME", value_delimiter = ',', conflicts_with_all = ["generate", "text_field"])]
    choices_field: Vec<String>,
    /// Lay each question out by the chat template, as a user's message
    #[arg(long, conflicts_with = "generate")]
    chat: bool,
}

/// The data, before any model's tokenizer has been applied to it.
enum Material {
    Files(Sources),
    MultipleChoice(Sources),
    HeldOut(HeldOut),
}

impl Eval {
    pub async fn run(self, out: Out, flags: &clap::ArgMatches) -> Result<()> {
        let AnswerFlags { max_tokens, stop, extract, batch_size, .. } = &self.answers;
        let options =
            GenerateOptions { max_tokens: *max_tokens, stop: stop.clone(), temperature: 0.0, ..Default::default() };
        options.check()?;
        let answering = Answering { options, sequences: *batch_size, grader: Grader::new(extract.as_deref())? };
        let progress = Progress::default();
        let device = self.device.open_with(&progress).await?;

        // Whatever would be refused is refused before the first model is loaded.
        let found = self.model.find()?;
        let (rival, mut material) = (self.find_rival(&found)?, self.material(&found, flags, &progress)?);
        let exam = self.exam(&mut material, &found, &found, &answering)?;
        let other_exam = rival.as_ref().map(|rival| self.exam(&mut material, rival, &found, &answering)).transpose()?;
        let is_paired = other_exam.as_ref().is_none_or(|other| exam.is_like(other));
        if let Some(path) = &self.predictions {
            ensure!(!matches!(exam, Exam::Loss(..)), Usage, "--predictions needs --generate, or multiple-choice data");
            let (Material::Files(sources)
            | Material::MultipleChoice(sources)
            | Material::HeldOut(HeldOut { sources, .. })) = &material;
            let inputs = sources.paths().chain([&found].into_iter().chain(&rival).flat_map(FoundModel::paths));
            check_apart(std::slice::from_ref(path), &inputs.collect::<Vec<_>>())?;
            report::check_predictions_file(path, self.overwrite)?;
        }
        ensure!(
            is_paired || matches!(exam, Exam::Loss(..)),
            Input,
            "the two models cannot read the same rows of the data; judge each alone, or remove the rows that are skipped"
        );

        let job = if self.answers.generate { Cost::of_many_tokens_decoded } else { Cost::of_evaluation };
        let sit = async |model: &mut Model, exam: &Exam| -> Result<Marks> {
            model.wherever_it_fits(async |model| exam.sit(model, &progress).await).await
        };
        let mut model = self.model.build(&found, &device, job)?;
        // A run's best checkpoint may be put against its latest.
        let name = if self.against.as_ref() == Some(&self.model.model) { "--model" } else { &self.model.model };
        let own = (name, sit(&mut model, &exam).await?);
        let mut other = None;
        if let Some(name) = &self.against {
            // One model is in memory at a time.
            let mut model = match rival {
                Some(rival) => {
                    drop(model);
                    rival.build_for(&device, job)?
                }
                None => model.into_base()?,
            };
            other = Some((name.as_str(), sit(&mut model, other_exam.as_ref().unwrap_or(&exam)).await?));
        }
        // Neither is lost for the other's failure.
        let other_marks = other.as_ref().map(|(_, marks)| marks);
        let written = self.predictions.iter().try_for_each(|path| report::write_predictions(path, &own.1, other_marks));
        report::print(out, &own, other.as_ref(), is_paired).and(written)
    }

    /// The model to put beside it, unless there is none or it is this one without its adapters.
    fn find_rival(&self, model: &FoundModel) -> Result<Option<FoundModel>> {
        let Some(name) = &self.against else { return Ok(None) };
        if name == BASE && model.architecture.parameters.lora.is_some() {
            return Ok(None);
        }
        let find = || {
            let (options, own) = (self.model.options(), &self.model.model);
            let start = (name == BASE).then(|| FoundModel::start_of(&model.origin(), &options));
            if let Some(start) = start.transpose()?.flatten() {
                return Ok(start);
            }
            ensure!(
                name != BASE || Path::new(BASE).exists(),
                Usage,
                "{own} does not say what it was tuned from; name that model"
            );
            FoundModel::find(name, &options)
        };
        find().map(|rival| Some(rival.frozen())).map_err(|error| error.within("--against"))
    }

    fn material(&self, model: &FoundModel, flags: &clap::ArgMatches, progress: &Progress) -> Result<Material> {
        if self.data.is_empty() {
            let no_data = || error!(Usage, "give --data; only a run has held-out data of its own");
            let (run, _) = model.origin().checkpoint.ok_or_else(no_data)?;
            let ids =
                [&FieldFlags::OF_FILES[..], &["system", "literal_special_tokens", "choices_field", "chat"]].concat();
            refuse(flags, &ids, "needs --data; a run's held-out data is read as the run read it")?;
            let held_out = HeldOut::of(&run, model, progress)?;
            ensure!(
                !self.answers.generate || held_out.data.example_count().is_some(),
                Usage,
                "the run {run} learned running text, so it held out no prompts; leave out --generate, or give --data"
            );
            return Ok(Material::HeldOut(held_out));
        }
        let options = self.text.options();
        let sources = Sources::find(&self.data, Split::Test, &options)?;
        let is_named = !self.choices.choices_field.is_empty();
        let seems_so = !is_named && options.text_field.is_none() && sources.holds_multiple_choice();
        if !is_named && (!seems_so || options.reply_field.is_some()) {
            if seems_so {
                to_stderr("The rows have choices too. To judge by those, name them with --choices-field.");
            }
            refuse(flags, &["chat"], "applies to multiple-choice data; examples are always laid out by the template")?;
            remind_of_system(&model.origin(), options.system.as_ref());
            note_trained_files(&model.origin(), &sources);
            return Ok(Material::Files(sources));
        }
        let why = "does not apply to multiple-choice data; to read it as examples, name a field with --reply-field";
        refuse(flags, &["generate", "system"], why)?;
        Ok(Material::MultipleChoice(sources))
    }

    /// For `model`. `first` is that of `--model`.
    fn exam<'a>(
        &self,
        material: &mut Material,
        model: &FoundModel,
        first: &FoundModel,
        answering: &'a Answering,
    ) -> Result<Exam<'a>> {
        let limit = self.limit.unwrap_or(u64::MAX);
        let most = usize::try_from(limit).unwrap_or(usize::MAX);
        let answers = |sources: &Sources, skipped| -> Result<_> {
            Ok(Exam::Answers(sources.examples_to_answer(model.tokenizer()?, skipped, most)?, answering))
        };
        let loss = |data: &Dataset, seq_len| Ok(Exam::Loss(data.first(limit, seq_len), seq_len));
        match material {
            Material::MultipleChoice(sources) => {
                let ChoiceFlags { choices_field, chat } = &self.choices;
                let context = model.architecture.config.context;
                let seq_len = self.seq_len.map_or(Ok(context), |len| check_length(len, context).map(|()| len))?;
                let (questions, examples) =
                    sources.multiple_choice(model.tokenizer()?, (choices_field, *chat), seq_len, most)?;
                Ok(Exam::Choices(questions, examples))
            }
            Material::Files(sources) if self.answers.generate => answers(sources, 0),
            Material::HeldOut(held_out) if self.answers.generate => answers(&held_out.sources, held_out.rows_before),
            Material::Files(sources) => {
                let seq_len = self.seq_len.unwrap_or(model.architecture.config.context.min(1024));
                sources.look_for_replies_within(seq_len);
                loss(&Dataset::read(sources, model.tokenizer.as_ref())?, seq_len)
            }
            Material::HeldOut(held_out) => {
                let tokenizers = model.tokenizer.as_ref().zip(first.tokenizer.as_ref());
                ensure!(
                    tokenizers.is_none_or(|(own, first)| own.has_tokens_of(first)),
                    Input,
                    "the two models have different tokens, and the run's held-out ones are its own; give --data"
                );
                loss(&held_out.data, self.seq_len.unwrap_or(held_out.seq_len))
            }
        }
    }
}

/// A score on what a model has seen proves little.
fn note_trained_files(origin: &Origin, sources: &Sources) {
    let trained: Vec<PathBuf> =
        origin.settings().remove("data").and_then(|paths| serde_json::from_value(paths).ok()).unwrap_or_default();
    let trained: HashSet<_> = trained.iter().filter_map(|path| path.canonicalize().ok()).collect();
    if let Some(path) = sources.paths().find(|path| path.canonicalize().is_ok_and(|path| trained.contains(&path))) {
        to_stderr(&format!("The run trained on {}. Without --data, it is judged on what it held out.", path.display()));
    }
}
