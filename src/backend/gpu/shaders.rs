//! The WGSL of each kernel's variants.

use super::attention::{Pass, SPAN, TILE_THREADS};
use super::design::{Design, Epilogue};
use super::queue::MAX_JOBS;
use crate::Result;
use crate::backend::{Activation, Form, Number, PackedMoments};
use crate::error::error;
use minijinja::{Environment, context};
use std::sync::LazyLock;

/// One compiled variant of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Shader {
    /// A file of wgsl/, and its `PASS`.
    Plain(&'static str, &'static str),
    /// The lookup, in a table of this number type.
    Embedding(Number),
    /// AdamW on packed moments.
    PackedAdamW,
    Gated {
        activation: Activation,
        backward: bool,
    },
    Norm {
        pass: &'static str,
        threads: usize,
    },
    /// `aligned` heads are whole fours of values.
    Attention {
        pass: Pass,
        blocks: usize,
        aligned: bool,
    },
    /// Attention in decoding: over spans of keys, or joining those.
    Decoding {
        joins: bool,
        aligned: bool,
    },
    /// `aligned` operands start, and have rows that start, on multiples of four values.
    Matmul {
        design: Design,
        form: Form,
        number: Number,
        aligned: bool,
        low_rank: bool,
        epilogue: Epilogue,
    },
}

static TEMPLATES: LazyLock<Environment> = LazyLock::new(|| {
    macro_rules! files {
        ($($name:literal)*) => { [$(($name, include_str!(concat!("../../../wgsl/", $name, ".wgsl")))),*] };
    }
    let files = files!(
        "activation" "adamw" "adamw8" "attention" "attention_decoding" "bfs" "common" "copy" "counter" "dropout" "embedding"
        "gated" "heads" "jobs" "loss" "matmul" "matmul_cooperative" "matmul_naive" "matmul_parts" "matmul_thin"
        "matmul_tiled" "muon" "norm" "reduce" "rotary" "sequence" "sum" "weights"
    );
    let mut templates = Environment::new();
    templates.set_syntax(
        minijinja::syntax::SyntaxConfig::builder().line_statement_prefix("#").build().expect("the syntax is valid"),
    );
    templates.set_keep_trailing_newline(true);
    templates.add_global("MAX_JOBS", MAX_JOBS);
    for (name, source) in files {
        templates.add_template(name, source).expect("the tests compile every kernel");
    }
    templates
});

fn lowercase(variant: impl std::fmt::Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

impl Shader {
    /// The kernel's, in a tally.
    pub fn name(self) -> String {
        match self {
            Self::Plain(file, pass) => format!("{file} {pass}").trim_end().to_owned(),
            Self::PackedAdamW => "adamw8".to_owned(),
            Self::Embedding(_) => "embedding".to_owned(),
            Self::Gated { backward, .. } => if backward { "gated backward" } else { "gated" }.to_owned(),
            Self::Norm { pass, .. } => if pass == "forward" { "norm" } else { "norm backward" }.to_owned(),
            Self::Attention { pass, .. } => format!("attention {}", lowercase(pass)),
            Self::Decoding { joins, .. } => if joins { "attention join" } else { "attention spans" }.to_owned(),
            Self::Matmul { design: Design::Parts { .. }, .. } => "sum of parts".to_owned(),
            Self::Matmul { design, form: Form::Forward, .. } => format!("{} forward", design.name()),
            Self::Matmul { design, form: Form::InputGradient, .. } => format!("{} input gradient", design.name()),
            Self::Matmul { design, form: Form::WeightGradient, .. } => format!("{} weight gradient", design.name()),
        }
    }

    /// In a workgroup.
    pub fn invocations(self) -> usize {
        match self {
            Self::Plain("counter", _) => 1,
            Self::Plain(..) | Self::Embedding(_) | Self::Gated { .. } => 256,
            Self::PackedAdamW => PackedMoments::BLOCK / 4,
            Self::Norm { threads, .. } => threads,
            Self::Attention { .. } => TILE_THREADS,
            Self::Decoding { .. } => SPAN,
            Self::Matmul { design, epilogue, .. } => design.invocations() << usize::from(epilogue.has_partners()),
        }
    }

    /// Read by an invocation in its multiplying loops, from any memory.
    pub fn bytes_per_fma(self) -> f64 {
        match self {
            Self::Matmul { design, .. } => design.bytes_per_fma(),
            Self::Attention { .. } => 2.0,
            _ => 8.0,
        }
    }

    pub fn source(self) -> Result<String> {
        let mut enables = String::new();
        let (file, variables) = match self {
            Self::Plain(file, pass) => (file, context!(PASS => pass)),
            Self::PackedAdamW => (
                "adamw8",
                context!(BLOCK => PackedMoments::BLOCK, DITHER => PackedMoments::DITHER, LEAST_SECOND_CODE => PackedMoments::LEAST_SECOND_CODE),
            ),
            Self::Norm { pass, threads } => ("norm", context!(PASS => pass, THREADS => threads)),
            Self::Attention { pass, blocks, aligned } => {
                ("attention", context!(PASS => lowercase(pass), BLOCKS => blocks, ALIGNED => aligned))
            }
            Self::Decoding { joins, aligned } => (
                "attention_decoding",
                context!(PASS => if joins { "join" } else { "spans" }, ALIGNED => aligned, SPAN => SPAN),
            ),
            Self::Gated { activation, backward } => {
                ("gated", context!(ACTIVATION => format!("{activation:?}"), BACKWARD => backward))
            }
            Self::Embedding(number) => ("embedding", context!(PASS => "forward", NUMBER => format!("{number:?}"))),
            Self::Matmul { design, form, number, aligned, low_rank, epilogue } => {
                let (file, sizes) = match design {
                    Design::Naive => ("matmul_naive", context!()),
                    Design::Parts { lanes } => ("matmul_parts", context!(LANES => lanes)),
                    Design::Thin { down, across, lanes } => (
                        "matmul_thin",
                        context!(DOWN => down, ACROSS => across, LANES => lanes, DECODES => design == Design::VECTOR),
                    ),
                    Design::Tiled { side, blocks, depth, .. } => {
                        ("matmul_tiled", context!(SIDE => side, BLOCKS => blocks, DEPTH => depth))
                    }
                    Design::Cooperative { tile, side, .. } => {
                        enables += "enable wgpu_cooperative_matrix;\n";
                        ("matmul_cooperative", context!(TILE => tile, SIDE => side))
                    }
                };
                enables += if design.is_half() { "enable f16;\n" } else { "" };
                let (then, activation) = epilogue.variables();
                let variables = context!(
                    THREADS => design.invocations(),
                    A_ALONG_K => form != Form::WeightGradient,
                    B_ALONG_K => form == Form::Forward,
                    NUMBER => format!("{number:?}"),
                    ALIGNED => aligned,
                    HALF => design.is_half(),
                    LOW_RANK => low_rank,
                    THEN => then,
                    ACTIVATION => activation.map(|activation| format!("{activation:?}")),
                    ..sizes
                );
                (file, variables)
            }
        };
        let render = |file| TEMPLATES.get_template(file).and_then(|template| template.render(&variables));
        let parts = render("common").and_then(|common| Ok([enables, common, render(file)?]));
        parts.map(|parts| parts.concat()).map_err(|cause| error!(Device, "cannot make the kernel {self:?}: {cause}"))
    }

    /// Every kernel in every design, with each layout and epilogue among them.
    #[cfg(any(test, target_arch = "wasm32"))]
    pub fn variants() -> Vec<Self> {
        use crate::backend::Activation::{GeluErf, GeluTanh, Relu, Sigmoid, Silu};
        let plain = [
            ("adamw", ""),
            ("copy", ""),
            ("copy", "clear"),
            ("copy", "add"),
            ("copy", "within"),
            ("copy", "cache"),
            ("bfs", "start"),
            ("bfs", "plan"),
            ("bfs", "expand"),
            ("bfs", "gather"),
            ("counter", ""),
            ("dropout", ""),
            ("rotary", ""),
            ("embedding", "backward"),
            ("loss", ""),
            ("sum", ""),
        ];
        let mut variants = plain.map(|(file, pass)| Self::Plain(file, pass)).to_vec();
        variants.extend(["average", "normalise", "mirror", "apply"].map(|pass| Self::Plain("muon", pass)));
        variants.push(Self::PackedAdamW);
        for activation in [Silu, GeluTanh] {
            variants.extend([false, true].map(|backward| Self::Gated { activation, backward }));
        }
        let numbers = [Number::F32, Number::F16, Number::Bf16].into_iter().chain(Number::BLOCKED);
        variants.extend(numbers.clone().map(Self::Embedding));
        let mut numbers = numbers.flat_map(|number| [Number::F32, number]).chain([Number::Q8]).cycle();
        for threads in [64, 128] {
            variants.extend(["forward", "backward", "parameters"].map(|pass| Self::Norm { pass, threads }));
        }
        for pass in [Pass::Forward, Pass::Queries, Pass::Keys] {
            let attention = |head: usize| Self::Attention { pass, blocks: pass.blocks(head), aligned: head > 1 };
            variants.extend([1, 32, 64, 128].map(attention));
        }
        for aligned in [false, true] {
            variants.extend([false, true].map(|joins| Self::Decoding { joins, aligned }));
        }

        let cooperative = [(64, 8, false), (64, 16, false), (64, 8, true), (64, 16, true), (128, 16, true)]
            .map(|(tile, side, half)| Design::Cooperative { tile, side, threads: 128, half });
        let general = [Design::Naive].into_iter().chain(Design::TILED).chain(Design::TILED_F16).chain(cooperative);
        let thin =
            Form::ALL.into_iter().flat_map(|form| [[1, 99], [99, 1]].map(|shape| (Design::thin(form, shape), form)));
        let kernels = general
            .flat_map(|design| Form::ALL.map(|form| (design, form)))
            .chain(thin.filter_map(|(design, form)| Some((design?, form))))
            .chain([(Design::VECTOR, Form::Forward)])
            .chain([1, 99].map(|count| (Design::adding(count), Form::WeightGradient)));
        use Epilogue::{Activate, Add, Gate, Keep, Slope, Store, SumColumns, Turn};
        let epilogues = [Store, Add, Activate(Relu), Keep(GeluTanh), Slope(GeluErf), Slope(Sigmoid), Store];
        let mut epilogues = epilogues.into_iter().cycle().zip([false, true, false].into_iter().cycle());
        for (design, form) in kernels {
            let own = match design {
                Design::VECTOR => vec![(Gate(Silu), true), (Turn, true), (Gate(GeluTanh), false), (Turn, false)],
                _ if design.stages() && form == Form::WeightGradient => vec![(SumColumns, false)],
                _ => Vec::new(),
            };
            let epilogues = own.into_iter().chain(epilogues.by_ref().take(2));
            for (((epilogue, low_rank), aligned), number) in
                epilogues.zip([false, true].into_iter().cycle()).zip(&mut numbers)
            {
                let aligned = aligned && design != Design::Naive;
                variants.push(Self::Matmul { design, form, number, aligned, low_rank, epilogue });
            }
        }
        variants
    }
}
