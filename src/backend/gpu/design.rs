//! The choices that are compiled into a matmul kernel.

use crate::backend::{Activation, Form};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Design {
    Naive,
    /// `side`² invocations, each with `blocks`² blocks of 4 × 4 sums, staging `depth` of k at a time.
    Tiled {
        side: usize,
        blocks: usize,
        depth: usize,
        half: bool,
    },
    /// A square `tile`, on `side` × `side` cooperative matrices.
    Cooperative {
        tile: usize,
        side: usize,
        threads: usize,
        half: bool,
    },
    /// So many blocks of 4 × 4 sums, with `lanes` invocations along k for each.
    Thin {
        down: usize,
        across: usize,
        lanes: usize,
    },
    /// No product: adds up k matrices, with `lanes` invocations for each four values.
    Parts {
        lanes: usize,
    },
}

impl Design {
    /// The first is the untuned default: a 32 × 32 tile of 4 × 4 sums, as in ONNX Runtime and llama.cpp.
    pub const TILED: [Self; 6] = [
        Self::tiled(8, 1, 16, false),
        Self::tiled(8, 1, 8, false),
        Self::tiled(8, 1, 32, false),
        Self::tiled(16, 1, 16, false),
        Self::tiled(8, 2, 8, false),
        Self::tiled(8, 2, 0, false),
    ];
    pub const TILED_F16: [Self; 2] = [Self::tiled(8, 1, 16, true), Self::tiled(16, 2, 8, true)];
    /// For decoding. It skips the rows that a block lacks.
    pub const VECTOR: Self = Self::Thin { down: 1, across: 1, lanes: 64 };
    /// A result with no longer a side than this, as an adapter's have, is thin.
    const THIN_SIDE: usize = 16;
    const PARTS_THREADS: usize = 128;

    const fn tiled(side: usize, blocks: usize, depth: usize, half: bool) -> Self {
        Self::Tiled { side, blocks, depth, half }
    }

    /// The one for a result [m, n], if that is thin. Lanes read along rows of memory, unless both operands run across k.
    pub fn thin(form: Form, [m, n]: [usize; 2]) -> Option<Self> {
        match form {
            Form::WeightGradient if n <= Self::THIN_SIDE => Some(Self::Thin { down: 8, across: 2, lanes: 8 }),
            Form::WeightGradient if m <= Self::THIN_SIDE => Some(Self::Thin { down: 2, across: 8, lanes: 8 }),
            _ if n <= Self::THIN_SIDE => Some(Self::Thin { down: 1, across: 2, lanes: 32 }),
            _ => None,
        }
    }

    /// The one that adds up so many matrices.
    pub fn adding(count: usize) -> Self {
        Self::Parts { lanes: if count <= 8 { 1 } else { 16 } }
    }

    pub fn is_half(self) -> bool {
        matches!(self, Self::Tiled { half: true, .. } | Self::Cooperative { half: true, .. })
    }

    /// Whether it can sum the columns of a as it stages them.
    pub(super) fn stages(self) -> bool {
        matches!(self, Self::Tiled { depth: 1.., .. } | Self::Cooperative { .. })
    }

    /// The rows and columns of the result that one workgroup computes, and how much of k it takes in a turn.
    pub(super) fn tile(self) -> [usize; 3] {
        match self {
            Self::Naive => [8, 8, 1],
            Self::Tiled { side, blocks, depth, .. } => [4 * side * blocks, 4 * side * blocks, depth.max(4)],
            Self::Cooperative { tile, .. } => [tile, tile, 16],
            Self::Thin { down, across, lanes } => [4 * down, 4 * across, 4 * lanes],
            Self::Parts { lanes } => [1, 4 * Self::PARTS_THREADS / lanes, lanes],
        }
    }

    /// How many of those cover a result, down and across.
    pub(super) fn tiles(self, [m, n]: [usize; 2]) -> [usize; 2] {
        let [rows, cols, _] = self.tile();
        match self {
            Self::Parts { .. } => [1, (m * n.next_multiple_of(4)).div_ceil(cols)],
            _ => [m.div_ceil(rows), n.div_ceil(cols)],
        }
    }

    /// In a workgroup.
    pub(super) fn invocations(self) -> usize {
        match self {
            Self::Naive => 64,
            Self::Tiled { side, .. } => side * side,
            Self::Cooperative { threads, .. } => threads,
            Self::Thin { down, across, lanes } => down * across * lanes,
            Self::Parts { .. } => Self::PARTS_THREADS,
        }
    }

    /// Read by an invocation in its multiplying loop, from any memory.
    pub(super) fn bytes_per_fma(self) -> f64 {
        match self {
            Self::Naive => 8.0,
            Self::VECTOR => 5.0,
            Self::Tiled { blocks, half, .. } => (if half { 1.0 } else { 2.0 }) / blocks as f64,
            Self::Thin { .. } => 2.0,
            Self::Cooperative { .. } | Self::Parts { .. } => 0.0,
        }
    }

    /// What `--kernel` takes, for those that it can name.
    pub fn name(self) -> String {
        let [tile, _, depth] = self.tile();
        match self {
            Self::Naive => "naive".to_owned(),
            Self::VECTOR => "vector".to_owned(),
            Self::Thin { .. } => "thin".to_owned(),
            Self::Parts { .. } => "parts".to_owned(),
            Self::Tiled { half: true, blocks: 1, .. } => "tiled-f16".to_owned(),
            Self::Tiled { half: true, .. } => format!("tiled-{tile}x{tile}-f16"),
            Self::Tiled { depth: 0, .. } => "tiled-direct".to_owned(),
            Self::Tiled { .. } => format!("tiled-{tile}x{tile}x{depth}"),
            Self::Cooperative { half: false, .. } => "cooperative".to_owned(),
            Self::Cooperative { tile: 64, .. } => "cooperative-f16".to_owned(),
            Self::Cooperative { .. } => format!("cooperative-{tile}x{tile}-f16"),
        }
    }
}

/// The shapes of product that may each have a design of their own.
#[derive(Clone, Copy)]
pub(super) enum Class {
    Small,
    /// The result has enough 64 × 64 tiles to fill a GPU.
    Large,
    /// A small result whose k is split across workgroups.
    Deep,
}

impl Class {
    /// A shorter k is never split.
    pub const SPLIT_DEPTH: usize = 1024;

    pub fn of(results: usize, k: usize) -> Self {
        match (results >= 1 << 19, k >= Self::SPLIT_DEPTH) {
            (true, _) => Self::Large,
            (false, true) => Self::Deep,
            (false, false) => Self::Small,
        }
    }
}

/// The designs that a GPU uses.
#[derive(Clone, Copy)]
pub(super) struct Choices {
    /// By form, then class.
    pub designs: [[Design; 3]; 3],
    /// Unless they have failed their checks, these take decoding's products and thin ones.
    pub has_vector: bool,
    pub has_thin: bool,
    /// The time of an operation in f16, over one's in f32.
    pub cost_of_f16: f64,
}

impl Choices {
    pub fn all(design: Design) -> Self {
        let is_fast = design != Design::Naive;
        Self { designs: [[design; 3]; 3], has_vector: is_fast, has_thin: is_fast, cost_of_f16: 1.0 }
    }
}

/// What a kernel does to its sums: `THEN` and `ACTIVATION` of matmul.wgsl.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Epilogue {
    #[default]
    Store,
    Add,
    Activate(Activation),
    /// Activates, and keeps the values from before.
    Keep(Activation),
    Slope(Activation),
    /// Also sums the columns of a.
    SumColumns,
    /// In decoding: activates, and multiplies by the next job's result.
    Gate(Activation),
    /// In decoding: turns each head.
    Turn,
}

impl Epilogue {
    pub(super) fn variables(self) -> (&'static str, Option<Activation>) {
        match self {
            Self::Store => ("", None),
            Self::Add => ("add", None),
            Self::Activate(activation) => ("activate", Some(activation)),
            Self::Keep(activation) => ("keep", Some(activation)),
            Self::Slope(activation) => ("slope", Some(activation)),
            Self::SumColumns => ("sum_columns", None),
            Self::Gate(activation) => ("gate", Some(activation)),
            Self::Turn => ("turn", None),
        }
    }

    /// Whether a workgroup computes a second block beside each, which the first needs.
    pub(super) fn has_partners(self) -> bool {
        matches!(self, Self::Gate(_) | Self::Turn)
    }
}
