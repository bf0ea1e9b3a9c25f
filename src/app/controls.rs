//! Every setting that the app has. Each is a flag of the command line under a name for people, and has no default here.

use crate::{BlockKind, DataFormat, OptimizerKind, Precision, Schedule, WeightType};
use clap::ValueEnum;

pub(super) struct Control {
    pub flag: &'static str,
    pub label: &'static str,
    pub kind: Kind,
    pub group: Group,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Whole,
    Number,
    /// A short one, and one of any length.
    Word,
    Text,
    /// Typed, with commas between them.
    Names,
    /// Picked one by one.
    List,
    Switch,
    OneOf(fn() -> Vec<String>),
}

/// Where a control is shown.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Group {
    /// Each has a widget of its own.
    Picked,
    Reading,
    /// For a model that has been trained.
    Adapting,
    MoreAdapting,
    /// For a preset.
    Shaping,
    Training,
    MoreTraining,
    /// The rest are no part of a run.
    Resuming,
    Judging,
    Talking,
    Exporting,
}

fn names<T: ValueEnum>() -> Vec<String> {
    T::value_variants().iter().filter_map(T::to_possible_value).map(|value| value.get_name().to_owned()).collect()
}

fn tokenizers() -> Vec<String> {
    ["byte", "char", "bpe", "gpt2"].map(str::to_owned).into()
}

use Group::*;
use Kind::*;

const fn of(group: Group, flag: &'static str, label: &'static str, kind: Kind) -> Control {
    Control { flag, label, kind, group }
}

pub(super) const CONTROLS: &[Control] = &[
    of(Picked, "data", "Data", List),
    of(Picked, "val-data", "Validation file", List),
    of(Picked, "prompt-field", "Prompt", List),
    of(Picked, "reply-field", "Reply", Word),
    of(Picked, "text-field", "Text", Word),
    of(Picked, "model", "Model", Word),
    of(Picked, "device", "Device", Word),
    of(Reading, "data-format", "Read as", OneOf(names::<DataFormat>)),
    of(Reading, "encoding", "Encoding", Word),
    of(Reading, "seq-len", "Sequence length", Whole),
    of(Reading, "val-fraction", "Share held out", Number),
    of(Reading, "skip-bad-rows", "Skip bad rows", Switch),
    of(Reading, "literal-special-tokens", "Special tokens are text", Switch),
    of(Reading, "system", "System message", Text),
    of(Adapting, "lora-rank", "LoRA rank", Whole),
    of(Adapting, "weights", "Frozen weights", OneOf(names::<WeightType>)),
    of(MoreAdapting, "lora-alpha", "LoRA alpha", Number),
    of(MoreAdapting, "lora-layers", "Blocks to adapt", Whole),
    of(MoreAdapting, "lora-targets", "Layers to adapt", Names),
    of(MoreAdapting, "train-embeddings", "Train embeddings", Switch),
    of(MoreAdapting, "base", "Adapters' base", Word),
    of(Shaping, "block", "Architecture", OneOf(names::<BlockKind>)),
    of(Shaping, "layers", "Blocks", Whole),
    of(Shaping, "heads", "Heads", Whole),
    of(Shaping, "width", "Width", Whole),
    of(Shaping, "context", "Context", Whole),
    of(Shaping, "tokenizer", "Tokenizer", OneOf(tokenizers)),
    of(Shaping, "vocab-size", "Vocabulary", Whole),
    of(Training, "steps", "Steps", Whole),
    of(Training, "epochs", "Epochs", Number),
    of(Training, "minutes", "Minutes", Number),
    of(Training, "batch-size", "Batch size", Whole),
    of(Training, "lr", "Learning rate", Number),
    of(Training, "precision", "Precision", OneOf(names::<Precision>)),
    of(MoreTraining, "optimizer", "Optimiser", OneOf(names::<OptimizerKind>)),
    of(MoreTraining, "schedule", "Schedule", OneOf(names::<Schedule>)),
    of(MoreTraining, "warmup", "Warm-up steps", Whole),
    of(MoreTraining, "min-lr", "Last rate", Number),
    of(MoreTraining, "grad-accum", "Batches a step", Whole),
    of(MoreTraining, "pass-tokens", "Tokens a pass", Whole),
    of(MoreTraining, "weight-decay", "Weight decay", Number),
    of(MoreTraining, "grad-clip", "Gradient clip", Number),
    of(MoreTraining, "dropout", "Dropout", Number),
    of(MoreTraining, "momentum", "Momentum", Number),
    of(MoreTraining, "beta1", "Beta 1", Number),
    of(MoreTraining, "beta2", "Beta 2", Number),
    of(MoreTraining, "dpo-beta", "DPO beta", Number),
    of(MoreTraining, "patience", "Patience", Whole),
    of(MoreTraining, "eval-every", "Validate every", Whole),
    of(MoreTraining, "eval-examples", "Validation size", Whole),
    of(MoreTraining, "eval-batches", "Validation batches", Whole),
    of(MoreTraining, "sample-every", "Sample every", Whole),
    of(MoreTraining, "save-every", "Save every", Whole),
    of(MoreTraining, "seed", "Seed", Whole),
    of(MoreTraining, "recompute", "Recompute", Switch),
    of(MoreTraining, "overfit-batch", "Overfit one batch", Switch),
    of(Resuming, "until", "Until step", Whole),
    of(Picked, "test-data", "Test file", List),
    of(Judging, "limit", "Examples", Whole),
    of(Judging, "max-tokens", "Longest answer", Whole),
    of(Judging, "extract", "Pattern to compare", Word),
    of(Talking, "temperature", "Temperature", Number),
    of(Talking, "max-tokens", "Longest reply", Whole),
    of(Talking, "top-k", "Top k", Whole),
    of(Talking, "top-p", "Top p", Number),
    of(Talking, "seed", "Seed", Whole),
    of(Talking, "system", "System message", Text),
    of(Exporting, "out", "Save as", Text),
    of(Exporting, "weights", "Weights", OneOf(names::<WeightType>)),
    of(Exporting, "overwrite", "Replace existing files", Switch),
];

impl Control {
    /// Where two groups have the flag, that of `group`, or else the first.
    pub fn of_flag(flag: &str, group: Group) -> Option<&'static Self> {
        let all = || CONTROLS.iter().filter(|control| control.flag == flag);
        all().find(|control| control.group == group).or_else(|| all().next())
    }
}
