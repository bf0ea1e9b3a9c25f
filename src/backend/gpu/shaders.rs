//! The WGSL of each kernel's variants.

use super::design::{Design, Epilogue};
use crate::Result;
use crate::backend::{Activation, Form, Number};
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
    Gated {
        activation: Activation,
        backward: bool,
    },
    Attention {
        pass: &'static str,
        head: usize,
        tile: usize,
    },
    /// `aligned` operands start, and have rows that start, on multiples of four values.
    Matmul {
        design: Design,
        form: Form,
        number: Number,
        aligned: bool,
        epilogue: Epilogue,
    },
}

static TEMPLATES: LazyLock<Environment> = LazyLock::new(|| {
    macro_rules! files {
        ($($name:literal)*) => { [$(($name, include_str!(concat!("../../../wgsl/", $name, ".wgsl")))),*] };
    }
    let files = files!(
        "activation" "adamw" "attention" "bfs" "column_sums" "common" "copy" "counter" "dropout" "embedding" "gated" "loss" "matmul" "matmul_cooperative"
        "matmul_naive" "matmul_tiled" "matmul_vector" "norm" "reduce" "rotary" "sequence" "sum" "weights"
    );
    let mut templates = Environment::new();
    templates.set_syntax(
        minijinja::syntax::SyntaxConfig::builder().line_statement_prefix("#").build().expect("the syntax is valid"),
    );
    templates.set_keep_trailing_newline(true);
    for (name, source) in files {
        templates.add_template(name, source).expect("the tests compile every kernel");
    }
    templates
});

impl Shader {
    pub fn source(self) -> Result<String> {
        let mut enables = String::new();
        let (file, variables) = match self {
            Self::Plain(file, pass) => (file, context!(PASS => pass)),
            Self::Attention { pass, head, tile } => ("attention", context!(PASS => pass, HEAD => head, TILE => tile)),
            Self::Gated { activation, backward } => {
                ("gated", context!(ACTIVATION => format!("{activation:?}"), BACKWARD => backward))
            }
            Self::Embedding(number) => ("embedding", context!(PASS => "forward", NUMBER => format!("{number:?}"))),
            Self::Matmul { design, form, number, aligned, epilogue } => {
                let (file, sizes) = match design {
                    Design::Naive => ("matmul_naive", context!()),
                    Design::Vector => ("matmul_vector", context!()),
                    Design::Tiled { side, blocks, depth, .. } => {
                        ("matmul_tiled", context!(SIDE => side, BLOCKS => blocks, DEPTH => depth))
                    }
                    Design::Cooperative { side, threads, .. } => {
                        enables += "enable wgpu_cooperative_matrix;\n";
                        ("matmul_cooperative", context!(SIDE => side, THREADS => threads))
                    }
                };
                enables += if design.is_half() { "enable f16;\n" } else { "" };
                let variables = context!(
                    A_ALONG_K => form != Form::WeightGradient,
                    B_ALONG_K => form == Form::Forward,
                    NUMBER => format!("{number:?}"),
                    ALIGNED => aligned,
                    HALF => design.is_half(),
                    LOW_RANK => epilogue.low_rank,
                    THEN => epilogue.then,
                    ACTIVATION => epilogue.activation.map(|activation| format!("{activation:?}")),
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
            ("column_sums", ""),
            ("column_sums", "norm"),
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
            ("norm", "forward"),
            ("norm", "backward"),
            ("loss", ""),
            ("sum", ""),
        ];
        let mut variants = plain.map(|(file, pass)| Self::Plain(file, pass)).to_vec();
        for activation in [Silu, GeluTanh] {
            variants.extend([false, true].map(|backward| Self::Gated { activation, backward }));
        }
        let numbers = [Number::F32, Number::F16, Number::Bf16].into_iter().chain(Number::BLOCKED);
        variants.extend(numbers.clone().map(Self::Embedding));
        let mut numbers = numbers.flat_map(|number| [Number::F32, number]).chain([Number::Q8]).cycle();
        for (head, tile) in [(11, 16), (64, 12), (160, 4), (256, 2)] {
            variants.extend(["forward", "queries", "keys"].map(|pass| Self::Attention { pass, head, tile }));
        }
        let cooperative = [(8, false), (8, true), (16, false), (16, true)].map(|(side, half)| Design::Cooperative {
            side,
            threads: 128,
            half,
        });
        let epilogues = [
            ("", None),
            ("add", None),
            ("activate", Some(Relu)),
            ("keep", Some(GeluTanh)),
            ("slope", Some(GeluErf)),
            ("slope", Some(Sigmoid)),
            ("", None),
        ];
        let epilogue = |((then, activation), low_rank)| Epilogue { low_rank, then, activation };
        let mut epilogues = epilogues.into_iter().cycle().zip([false, true, false].into_iter().cycle()).map(epilogue);
        for design in
            [Design::Naive, Design::Vector, Design::TILED_F16].into_iter().chain(Design::TILED).chain(cooperative)
        {
            for form in Form::ALL.into_iter().filter(|&form| design != Design::Vector || form == Form::Forward) {
                let layouts = [false, design != Design::Naive].into_iter().zip(&mut epilogues).zip(&mut numbers);
                variants.extend(layouts.map(|((aligned, epilogue), number)| Self::Matmul {
                    design,
                    form,
                    number,
                    aligned,
                    epilogue,
                }));
            }
        }
        variants
    }
}
