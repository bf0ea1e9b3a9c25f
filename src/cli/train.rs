//! `tilegrad train`.

use super::Out;
use super::flags::{DATA_HELP, DeviceFlags, LoraFlags, MODEL_HELP, StoredFlags, TextFlags, is_given, output_path};
use super::signals::Signals;
use super::summary::{self, Outlook, quoted};
use crate::error::error;
use crate::formats::run_folder::RunFolder;
use crate::model::load::is_preset;
use crate::progress::to_stderr;
use crate::train::mpi::with_ranks;
use crate::train::{Host, Piece, Planned, Ranks, Request, StoredRun};
use crate::{BlockKind, ErrorKind, Event, ModelOptions, Progress, Result, TrainOptions, Trainer};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

/// What may change when a run is resumed. The rest would make it another run.
const ON_RESUME: [&str; 25] = [
    "resume",
    "dry_run",
    "json",
    "device",
    "adapter",
    "gpu_limits",
    "kernel",
    "threads",
    "max_memory",
    "max_disk",
    "data",
    "val_data",
    "base",
    "steps",
    "epochs",
    "patience",
    "batch_size",
    "grad_accum",
    "pass_tokens",
    "recompute",
    "eval_every",
    "eval_examples",
    "eval_batches",
    "sample_every",
    "save_every",
];

#[derive(clap::Args)]
pub(super) struct Train {
    #[arg(long, required_unless_present_any = ["resume", "block", "layers", "heads", "width"], help = MODEL_HELP)]
    model: Option<String>,
    #[command(flatten)]
    stored: StoredFlags,
    /// Take settings from a TOML file, with the flags' names as keys, or from an earlier run; flags override them
    #[arg(long, value_name = "FILE", conflicts_with = "resume")]
    config: Option<PathBuf>,
    #[arg(long, required_unless_present = "resume", num_args = 1.., value_name = "PATH", help = DATA_HELP)]
    data: Vec<PathBuf>,
    /// Data to validate on, instead of a folder's validation files or the end of the data
    #[arg(long, num_args = 1.., value_name = "PATH", conflicts_with_all = ["val_fraction", "overfit_batch"])]
    val_data: Vec<PathBuf>,
    /// The folder for checkpoints and metrics; without it nothing is written
    #[arg(long, value_name = "RUN", value_parser = output_path())]
    out: Option<PathBuf>,
    /// Continue this run from its latest checkpoint, with its own settings
    #[arg(long, value_name = "RUN")]
    resume: Option<PathBuf>,
    /// Replace the run that is in the folder
    #[arg(long, requires = "out")]
    overwrite: bool,
    /// The most disk to plan for, in MiB (default: what is free)
    #[arg(long, value_name = "MIB")]
    max_disk: Option<u64>,
    /// Print the plan and stop
    #[arg(long)]
    dry_run: bool,
    #[command(flatten, next_help_heading = "Training")]
    options: TrainOptions,
    #[command(flatten)]
    lora: LoraFlags,
    #[command(flatten)]
    scratch: ScratchFlags,
    #[command(flatten)]
    text: TextFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "From scratch (with a preset, or alone to change tiny)")]
struct ScratchFlags {
    /// The architecture (default: gpt2; for quick, qwen3)
    #[arg(long, ignore_case = true)]
    block: Option<BlockKind>,
    /// Blocks
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// Attention heads, which must divide the width
    #[arg(long, value_name = "N")]
    heads: Option<usize>,
    /// The width of the residual stream
    #[arg(long, value_name = "C")]
    width: Option<usize>,
    /// The longest sequence that the model will take (default: the sequence length; 1024 for d12)
    #[arg(long, value_name = "T")]
    context: Option<usize>,
    /// char, byte, bpe (learned from the data), gpt2, or another model's (default: byte; gpt2 for d12 and token files)
    #[arg(long, value_name = "KIND")]
    tokenizer: Option<String>,
    /// Tokens in a learned BPE (default: 4096)
    #[arg(long, value_name = "V")]
    vocab_size: Option<usize>,
}

impl Train {
    pub async fn run(self, out: Out, flags: &clap::ArgMatches, signals: &Signals) -> Result<()> {
        self.options.check()?;
        with_ranks(async |ranks| self.run_as(Out { muted: !ranks.leads(), ..out }, flags, signals, ranks).await).await
    }

    async fn run_as(self, out: Out, flags: &clap::ArgMatches, signals: &Signals, ranks: Ranks) -> Result<()> {
        let (folder, overwrite, dry_run) = (self.resume.clone().or(self.out.clone()), self.overwrite, self.dry_run);
        match (&self.resume, &self.out) {
            (Some(_), _) => check_resume_flags(flags)?,
            _ if out.muted => {}
            (None, Some(folder)) => RunFolder::at(folder).check_free(overwrite)?,
            (None, None) if dry_run => {}
            (None, None) => to_stderr("There is no --out, so nothing will be saved."),
        }
        let progress = if out.muted { Progress::silent() } else { Progress::default() };
        let disk_limit = self.max_disk.map(|mib| mib.saturating_mul(1 << 20));
        let host = Host {
            ranks,
            owns_process: true,
            saves: folder.is_some(),
            disk_limit,
            ..Host::alone(self.device.open_with(&progress).await?, progress)
        };
        let mut stored = self.resume.as_ref().map(|run| StoredRun::open(run, host.clone())).transpose()?;
        let (model, planned) = match &mut stored {
            Some(stored) => self.change(stored, flags).and_then(|()| stored.plan(None))?,
            None => Planned::of(self.into_request()?, host)?,
        };
        folder.iter().filter(|_| !out.muted).try_for_each(|folder| planned.check_folder(folder, overwrite))?;
        if dry_run {
            let plan = Event::Plan(planned.plan);
            return out.result(&plan, &plan);
        }
        let new_run = folder.as_deref().filter(|_| stored.is_none() && !out.muted);
        let mut trainer = match stored {
            Some(stored) => stored.resume(&model, planned)?,
            None => Trainer::start(&model, planned, None)?,
        };
        drop(model); // its files are closed, so that a checkpoint can replace them
        new_run.map_or(Ok(()), |folder| trainer.begin_run(folder, "", overwrite))?;
        crate::backend::return_freed_memory(); // the plan does not count what loading has left behind
        signals.hold();
        follow(&mut trainer, out, folder.as_deref(), signals).await
    }

    fn into_request(self) -> Result<Request> {
        let ScratchFlags { block, layers, heads, width, context, tokenizer, vocab_size } = self.scratch;
        let model = self.stored.choose(self.model.as_deref().unwrap_or("tiny"))?;
        Ok(Request {
            model,
            model_options: ModelOptions {
                block,
                layers,
                heads,
                width,
                context,
                base: self.stored.base,
                ..self.lora.options()
            },
            tokenizer,
            vocab_size,
            data: self.data,
            val_data: self.val_data,
            data_options: self.text.options(),
            options: self.options,
            ..Request::default()
        })
    }

    /// Applies the flags given beside `--resume`.
    fn change(self, stored: &mut StoredRun, flags: &clap::ArgMatches) -> Result<()> {
        let new = self.options;
        stored.split_batch(new.batch_size, is_given(flags, "grad_accum").then_some(new.grad_accum))?;
        stored.end_at(new.steps, new.epochs);
        stored.change_options(|old| old.patience = new.patience.or(old.patience));
        let Request { options: old, data, val_data, model_options, .. } = stored.request();
        model_options.base = self.stored.base;
        // A folder that gave the validation files too has taken them along.
        for (old, moved) in data.iter().zip(&self.data) {
            val_data.iter_mut().filter(|path| *path == old).for_each(|path| path.clone_from(moved));
        }
        for (stored, given) in [(data, self.data), (val_data, self.val_data)] {
            if !given.is_empty() {
                *stored = given;
            }
        }
        old.pass_tokens = new.pass_tokens.or(old.pass_tokens);
        old.recompute |= new.recompute;
        old.eval_every = new.eval_every.or(old.eval_every);
        (old.eval_examples, old.eval_batches) = (new.eval_examples.or(old.eval_examples), new.eval_batches);
        old.sample_every = new.sample_every.or(old.sample_every);
        old.save_every = new.save_every.or(old.save_every);
        Ok(())
    }
}

fn check_resume_flags(flags: &clap::ArgMatches) -> Result<()> {
    // Each flattened struct is a group, whose id is its capitalised name.
    let mut given =
        flags.ids().map(clap::Id::as_str).filter(|id| id.starts_with(char::is_lowercase) && is_given(flags, id));
    given.find(|id| !ON_RESUME.contains(id)).map_or(Ok(()), |id| {
        Err(error!(
            Usage,
            "--{} cannot change in a resumed run; to start a new run from its weights, give the run as --model",
            id.replace('_', "-")
        ))
    })
}

/// Prints the run's events: a bar on a terminal, and plain lines anywhere else.
async fn follow(trainer: &mut Trainer, out: Out, folder: Option<&Path>, signals: &Signals) -> Result<()> {
    let style =
        ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left").expect("the template is valid");
    // It appears with the first step, since what comes before may have a bar of its own.
    let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::hidden()).with_style(style);
    let bar_suffices = !ProgressDrawTarget::stderr().is_hidden() && !out.json && std::io::stdout().is_terminal();
    let (mut announced, mut unread, mut done) = (false, None, None);
    loop {
        let event = match trainer.next_piece().await.inspect_err(|_| bar.finish_and_clear())? {
            Piece::Event(event) => Some(event),
            Piece::Silent => None,
            Piece::Ended => break,
        };
        if let Some(Event::Step { step, loss, tokens_per_second, accuracy, .. }) = event {
            let is_first = bar.length().is_none();
            let ranked = accuracy.map_or(String::new(), |share| format!("  {:.0}% ranked rightly", 100.0 * share));
            bar.set_message(format!("loss {loss:.4}{ranked}  {tokens_per_second:.0} tokens/s"));
            bar.set_length(trainer.plan().steps);
            bar.set_position(step);
            if is_first && !out.muted {
                bar.reset_eta();
                bar.set_draw_target(ProgressDrawTarget::stderr());
            }
        }
        let is_shown = |event: &&Event| !(bar_suffices && matches!(event, Event::Step { .. })) && unread.is_none();
        if let Some(event) = event.as_ref().filter(is_shown) {
            unread = bar.suspend(|| out.result(event, event)).err();
        }
        if (signals.ask_to_stop() || unread.is_some()) && !std::mem::replace(&mut announced, true) {
            trainer.stop();
            folder
                .filter(|_| !out.muted)
                .inspect(|_| bar.suspend(|| to_stderr("Saving, then stopping. Press Ctrl-C again to stop at once.")));
        }
        done = event;
    }
    bar.finish_and_clear();
    if let Some(done @ Event::Done { interrupted: false, .. }) = done {
        let unread = unread.or_else(|| summarise(trainer, &done, out).err());
        return unread.filter(|error| error.kind() != ErrorKind::Interrupted).map_or(Ok(()), Err);
    }
    let remedy = trainer.folder().or(folder).map_or(String::new(), |folder| {
        format!("; continue with: tilegrad train --resume {}", quoted(&folder.to_string_lossy()))
    });
    let cause = unread.unwrap_or_else(|| error!(Interrupted, "interrupted"));
    Err(crate::Error::new(cause.kind(), format!("{cause}{remedy}")))
}

fn summarise(trainer: &Trainer, done: &Event, out: Out) -> Result<()> {
    let (request, plan) = (trainer.request(), trainer.plan());
    let outlook = Outlook {
        folder: trainer.folder(),
        is_chat: plan.examples.is_some(),
        has_pairs: plan.dpo_beta.is_some(),
        has_base: !is_preset(&request.model),
        has_held_out: plan.validation_tokens > 0 && request.has_data_in_files(),
        system: request.data_options.system.as_deref(),
        fits_gguf: trainer.model().fits_gguf(),
    };
    summary::warning(done)
        .filter(|_| out.json && !out.muted)
        .inspect(|warning| to_stderr(&format!("warning: {warning}")));
    out.text(format_args!("\n{}", summary::lines(done, &outlook).join("\n")))
}
