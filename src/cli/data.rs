//! `tilegrad data`.

use super::Out;
use super::flags::{DATA_HELP, MODEL_HELP, StoredFlags, TextFlags, limit_threads};
use crate::progress::{ends, printable};
use crate::train::{Request, Stretch, Survey};
use crate::{Progress, Result, TrainOptions};
use std::io::IsTerminal;
use std::path::PathBuf;

#[derive(clap::Args)]
pub(super) struct Data {
    #[arg(long, help = MODEL_HELP)]
    model: String,
    #[command(flatten)]
    stored: StoredFlags,
    #[arg(long, required = true, num_args = 1.., value_name = "PATH", help = DATA_HELP)]
    data: Vec<PathBuf>,
    /// Data to validate on, instead of the end of the data
    #[arg(long, num_args = 1.., value_name = "PATH", conflicts_with = "val_fraction")]
    val_data: Vec<PathBuf>,
    /// The share of the data, from its end, held out for validation; 0 is none
    #[arg(long, value_name = "F", default_value_t = TrainOptions::default().val_fraction)]
    val_fraction: f64,
    /// Tokens in one sequence (default: as for train)
    #[arg(long, value_name = "T")]
    seq_len: Option<usize>,
    /// As for train: read the rows as preferences, even where they have other replies too
    #[arg(long, value_name = "BETA")]
    dpo_beta: Option<f64>,
    /// How many examples to show
    #[arg(long, value_name = "N", default_value_t = 3)]
    show: usize,
    /// CPU threads (default: one for each core)
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    #[command(flatten)]
    text: TextFlags,
}

impl Data {
    pub fn run(self, out: Out) -> Result<()> {
        limit_threads(self.threads)?;
        let Self { model, stored, data, val_data, val_fraction, seq_len, dpo_beta, show, text, .. } = self;
        let options = TrainOptions { val_fraction, seq_len, dpo_beta, ..TrainOptions::default() };
        let (model, model_options) = (stored.choose(&model)?, stored.options());
        let request = Request {
            model,
            model_options,
            data,
            val_data,
            data_options: text.options(),
            options,
            ..Request::default()
        };
        let survey = Survey::of(request, show, &Progress::default())?;
        let lines = survey.lines().into_iter().map(|(label, text)| format!("{label:12}{text}"));
        out.result(&survey, Vec::from_iter(lines).join("\n"))?;
        let in_colour = std::io::stdout().is_terminal() && cfg!(unix) && std::env::var_os("NO_COLOR").is_none();
        survey.samples.iter().filter(|_| !out.json).enumerate().try_for_each(|(index, sample)| {
            let text = |sample: &[Stretch]| String::from_iter(sample.iter().map(|stretch| marked(stretch, in_colour)));
            out.write(format!("\nExample {}, with what is learned in ⟦ ⟧:\n{}\n", index + 1, text(sample)))?;
            survey.rejected.get(index).map_or(Ok(()), |side| out.write(format!("Its rejected side:\n{}\n", text(side))))
        })
    }
}

fn marked(stretch: &Stretch, in_colour: bool) -> String {
    let text = ends(&printable(&stretch.text));
    match (stretch.learned, in_colour) {
        (false, _) => text,
        (true, false) => format!("⟦{text}⟧"),
        (true, true) => format!("\x1b[32m⟦{text}⟧\x1b[0m"),
    }
}
