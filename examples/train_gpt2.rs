//! Fine-tunes GPT-2 124M as llm.c does: 40 steps of 4 × 64 tokens, with AdamW at 1e-4.
//!
//!     cargo run --example train_gpt2
//!     cargo run --example train_gpt2 -- --data my_notes.txt

use clap::Parser;
use std::path::PathBuf;
use std::process::ExitCode;
use tilegrad::{
    DataOptions, Dataset, Device, DeviceKind, DeviceOptions, ErrorKind, Model, TrainOptions, Trainer, block_on,
};

#[derive(Parser)]
#[command(about = "Fine-tunes GPT-2 124M as llm.c does")]
struct Arguments {
    /// A text file or an llm.c token file; `tales` is the built-in corpus
    #[arg(long, default_value = "tales")]
    data: PathBuf,
    /// Where to compute
    #[arg(long, default_value = "auto")]
    device: DeviceKind,
    /// Show the run in a window
    #[cfg(feature = "gui")]
    #[arg(long)]
    gui: bool,
}

fn train(arguments: Arguments) -> tilegrad::Result<()> {
    let mut device = DeviceOptions::default();
    device.kind = arguments.device;
    let device = block_on(Device::open(&device))?;

    let mut options = TrainOptions::default();
    options.steps = Some(40);
    options.batch_size = Some(4);
    options.seq_len = Some(64);
    options.beta2 = 0.999;
    options.grad_clip = 0.0;
    options.eval_batches = Some(5);

    let model = match Model::load("gpt2", &device) {
        Err(error) if error.kind() == ErrorKind::Offline => {
            eprintln!(
                "GPT-2 is not cached and cannot be downloaded ({error}).\nTraining the `tiny` preset from scratch instead."
            );
            options.steps = Some(400);
            Model::load("tiny", &device)?
        }
        loaded => {
            options.lr = Some(1e-4);
            loaded?
        }
    };

    let data = Dataset::load(&[arguments.data], Some(model.tokenizer()?), &DataOptions::default())?;
    let trainer = Trainer::new(model, data, None, options)?;
    #[cfg(feature = "gui")]
    if arguments.gui {
        return trainer.show_in_window();
    }
    // The events: the plan, the validation loss before, each step, the validation loss after, and a sample.
    for event in trainer {
        println!("{}", event?);
    }
    Ok(())
}

fn main() -> ExitCode {
    train(Arguments::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
