//! The choices that are compiled into a matmul kernel.

use crate::backend::Activation;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Design {
    Naive,
    Vector,
    /// `side`² invocations, each with `blocks`² blocks of 4 × 4 sums, staging `depth` of k at a time.
    Tiled {
        side: usize,
        blocks: usize,
        depth: usize,
        half: bool,
    },
    /// On `side` × `side` cooperative matrices.
    Cooperative {
        side: usize,
        threads: usize,
        half: bool,
    },
}

impl Design {
    /// The first is the untuned default: a 32 × 32 tile of 4 × 4 sums, as in ONNX Runtime and llama.cpp.
    pub const TILED: [Self; 6] = [
        Self::tiled(8, 1, 16),
        Self::tiled(8, 1, 8),
        Self::tiled(8, 1, 32),
        Self::tiled(16, 1, 16),
        Self::tiled(8, 2, 8),
        Self::tiled(8, 2, 0),
    ];
    pub const TILED_F16: Self = Self::Tiled { side: 8, blocks: 1, depth: 16, half: true };

    const fn tiled(side: usize, blocks: usize, depth: usize) -> Self {
        Self::Tiled { side, blocks, depth, half: false }
    }

    pub fn is_half(self) -> bool {
        matches!(self, Self::Tiled { half: true, .. } | Self::Cooperative { half: true, .. })
    }

    /// The rows and columns of the result that one workgroup computes.
    pub(super) fn tile(self) -> (usize, usize) {
        match self {
            Self::Naive => (8, 8),
            Self::Vector => (1, 4),
            Self::Tiled { side, blocks, .. } => (4 * side * blocks, 4 * side * blocks),
            Self::Cooperative { .. } => (64, 64),
        }
    }

    /// What `--kernel` takes.
    pub fn name(self) -> String {
        match self {
            Self::Naive => "naive".to_owned(),
            Self::Vector => "vector".to_owned(),
            Self::Tiled { half: true, .. } => "tiled-f16".to_owned(),
            Self::Tiled { depth: 0, .. } => "tiled-direct".to_owned(),
            Self::Tiled { depth, .. } => format!("tiled-{0}x{0}x{depth}", self.tile().0),
            Self::Cooperative { half, .. } => if half { "cooperative-f16" } else { "cooperative" }.to_owned(),
        }
    }
}

/// The part of an epilogue that is compiled in: `LOW_RANK`, `THEN` and `ACTIVATION` of matmul.wgsl.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Epilogue {
    pub low_rank: bool,
    pub then: &'static str,
    pub activation: Option<Activation>,
}
