//! The contract between the driver and a micro-kernel, and the micro-kernel of every vector instruction set.

use super::integer::Signs;
use super::lookahead::Span;
use crate::arch::prefetch;
use crate::numbers::Number;
use crate::simd::{Simd, Vector};
use crate::{Kernel, MatMut, MatRef};

/// What an instruction set contributes to the matmul.
#[derive(Clone, Copy)]
pub(crate) struct Micro {
    /// The tile is at most `mr` rows by `nr` columns.
    pub mr: usize,
    pub nr: usize,
    /// Rows in a packed panel of A: a multiple of `mr`.
    pub a_panel: usize,
    /// Rows of A that pass over one panel of B before the next: `mr`, or a multiple of `a_panel` if the nearest
    /// cache holds a panel of B.
    pub strip: usize,
    /// The type of both operands, and how many values adjacent in k make up one item. On an integer micro-kernel it is
    /// the type of B, and a step is a whole block.
    pub input: Number,
    pub group: usize,
    pub signs: Signs,
    /// Whether it reads operands at any strides. If not, it gets whole, aligned, zero-padded panels.
    pub strided: bool,
    /// The most of k that one call should take. It fixes the order of the sums, so no cache has a say in it.
    pub kc: usize,
    /// The bytes of B that a task takes at a time, given those of the second-level cache.
    pub block_bytes: fn(usize) -> usize,
    pub run: unsafe fn(&Tile),
    /// Unless it is for f32 or a matrix unit: so many turns of its arithmetic on registers. It counts the operations.
    pub peak: Option<unsafe fn(usize) -> f64>,
}

/// The micro-kernels of one way to multiply 8-bit integers.
pub(crate) struct Integers {
    pub name: &'static str,
    /// Whether they do more in a cycle than the f32 one of the same vectors.
    pub outruns_f32: fn() -> bool,
    /// For each of [`Number::BLOCKED`].
    pub micros: [Micro; Number::BLOCKED.len()],
}

const VECTOR_ROWS: usize = 6;

impl Micro {
    /// A micro-kernel made from [`vector_tile`].
    pub const fn vector(nr: usize, run: unsafe fn(&Tile)) -> Self {
        Self {
            mr: VECTOR_ROWS,
            nr,
            a_panel: 24,
            strip: 48,
            input: Number::F32,
            group: 1,
            signs: Signs::Offset(0),
            strided: true,
            kc: 384,
            // A panel serves a whole strip from the nearest cache, so the third level is quick enough for the block.
            block_bytes: |cache| (cache / 2).max(768 << 10),
            run,
            peak: None,
        }
    }

    /// A micro-kernel made from [`integer_tile`](super::integer::integer_tile). A is rounded again for each block of
    /// B, so those are wide.
    pub const fn integer(nr: usize, run: unsafe fn(&Tile)) -> Self {
        let block_bytes = |cache: usize| cache.max(1 << 20);
        Self { a_panel: 12, strip: 96, input: Number::Q8, kc: 768, block_bytes, ..Self::vector(nr, run) }
    }

    /// Such a panel of B streams from the second-level cache. A narrower one stays in the first for a whole strip.
    pub const fn has_wide_panels(&self) -> bool {
        self.strided && self.nr > 32
    }

    pub const fn item_bytes(&self) -> usize {
        self.input.bytes() * self.group
    }

    /// How much of k one step takes.
    pub const fn step_depth(&self) -> usize {
        if self.input.is_blocked() { self.input.block_len() } else { self.group }
    }

    /// The bytes of one step of a panel of B.
    pub const fn step_bytes(&self, width: usize) -> usize {
        width * if self.input.is_blocked() { self.input.run_at(self.input.runs()) } else { self.item_bytes() }
    }
}

/// The micro-kernel that takes both operands as they are, or else the one for f32.
pub(crate) fn pick_micro(kernel: Kernel, a: Number, b: Number) -> &'static Micro {
    let native = |micro: &&Micro| {
        if kernel.rounds_to_bf16 { micro.input == Number::Bf16 } else { micro.input == a && micro.input == b }
    };
    match kernel.unit {
        _ if b.is_blocked() => &kernel.integers.micros[b as usize],
        Some(unit) => unit.micros.iter().find(native).unwrap_or(&unit.micros[0]),
        None => kernel.bf16.filter(native).unwrap_or(kernel.f32),
    }
}

/// One call of a micro-kernel: `C = alpha * A B + beta * C`, on `rows` × `cols` of C.
///
/// With strides in bytes, item (i, p) of A is at `a + i * a_stride + p * a_step`, and the items (p, 0..)
/// of B lie side by side at `b + p * b_step`, for each p below `steps`. B is readable up to a whole
/// number of vectors. C is not read when `beta` is zero. `rows`, `cols` and `steps` are never zero.
/// A strided micro-kernel takes any number of rows, a tile at a time.
pub(crate) struct Tile<'a> {
    pub rows: usize,
    pub cols: usize,
    pub steps: usize,
    pub a: *const u8,
    pub a_stride: usize,
    pub a_step: usize,
    /// Only for a whole number of rows and panels, on a micro-kernel from [`vector_tile`]: A is the transpose of a
    /// packed B. Its items (i, p..p + nr) lie side by side, and `a_step` leads to the next such run.
    pub a_in_panels: bool,
    pub b: *const u8,
    pub b_step: usize,
    /// Not on a matrix unit: more terms for the same sums, in f32.
    pub tail: Tail,
    /// Memory that later tiles will need.
    pub ahead: &'a [Span],
    pub c: *mut f32,
    /// In values.
    pub c_stride: usize,
    pub alpha: f32,
    pub beta: f32,
}

/// A second pair of operands, laid out as a [`Tile`]'s are. It may have no steps.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tail {
    pub steps: usize,
    pub a: *const u8,
    pub a_stride: usize,
    pub a_step: usize,
    pub b: *const u8,
    pub b_step: usize,
}

impl Tail {
    /// For all the rows of `a`, which is f32, and a packed panel of B.
    #[inline(always)]
    pub fn of(a: MatRef, panel: &[f32], width: usize) -> Self {
        let (a_stride, a_step) = (4 * a.shape.row_stride, 4 * a.shape.col_stride);
        Self { steps: a.cols(), a: a.start, a_stride, a_step, b: panel.as_ptr().cast(), b_step: 4 * width }
    }

    /// For a tile this many rows further down, and panels further along.
    #[inline(always)]
    pub fn moved(self, rows: usize, panels: usize) -> Self {
        Self {
            a: self.a.wrapping_add(rows * self.a_stride),
            b: self.b.wrapping_add(panels * self.steps * self.b_step),
            ..self
        }
    }
}

impl Tile<'_> {
    /// One that overwrites `c`, with its operands still to be filled in.
    #[inline(always)]
    pub fn of(c: MatMut) -> Self {
        let (a, b, c_stride) = (std::ptr::null(), std::ptr::null(), c.shape.row_stride);
        let (rows, cols, c) = (c.rows(), c.cols(), c.start);
        Self {
            rows,
            cols,
            steps: 0,
            a,
            a_stride: 0,
            a_step: 0,
            a_in_panels: false,
            b,
            b_step: 0,
            tail: Tail::default(),
            ahead: &[],
            c,
            c_stride,
            alpha: 1.0,
            beta: 0.0,
        }
    }
}

/// Tiles of `MR` rows, which is 4 or 6, by `VECTORS` vectors, summed in registers by `mul_add(a, b, sum)`.
///
/// # Safety
/// `tile` keeps its contract, with 4-byte items.
#[inline(always)]
pub(crate) unsafe fn vector_tile<S: Simd, const MR: usize, const VECTORS: usize>(
    s: S,
    tile: &Tile,
    mul_add: impl Fn(S::V, S::V, S::V) -> S::V + Copy,
) {
    let (whole, mut ahead) = (tile.rows / MR * MR, tile.ahead);
    // An edge tile gets code of its own size, so it neither wastes work nor reads past an operand.
    macro_rules! with_vectors {
        ($n:literal) => {
            // SAFETY: the sizes are the tile's own.
            unsafe {
                for row in (0..whole).step_by(MR) {
                    match tile.a_in_panels {
                        true => sized_tile::<S, MR, $n, false, VECTORS>(s, tile, row, &mut ahead, mul_add),
                        _ if $n == VECTORS => sized_tile::<S, MR, $n, true, 0>(s, tile, row, &mut ahead, mul_add),
                        _ => sized_tile::<S, MR, $n, false, 0>(s, tile, row, &mut ahead, mul_add),
                    }
                }
                match tile.rows - whole {
                    1 => sized_tile::<S, 1, $n, false, 0>(s, tile, whole, &mut ahead, mul_add),
                    2 => sized_tile::<S, 2, $n, false, 0>(s, tile, whole, &mut ahead, mul_add),
                    3 => sized_tile::<S, 3, $n, false, 0>(s, tile, whole, &mut ahead, mul_add),
                    4 if MR > 4 => sized_tile::<S, 4, $n, false, 0>(s, tile, whole, &mut ahead, mul_add),
                    5 if MR > 5 => sized_tile::<S, 5, $n, false, 0>(s, tile, whole, &mut ahead, mul_add),
                    _ => {}
                }
            }
        };
    }
    match tile.cols.div_ceil(S::LANES) {
        4 if VECTORS == 4 => with_vectors!(4),
        3 if VECTORS == 4 => with_vectors!(3),
        2 => with_vectors!(2),
        _ => with_vectors!(1),
    }
    ahead.iter().for_each(|span| span.prefetch());
}

/// `ROWS` rows from `row` on. `A_PANEL` is the vectors in a panel if A is in panels, and otherwise zero.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // indexed loops over constants are what unrolls into registers
unsafe fn sized_tile<S: Simd, const ROWS: usize, const VECTORS: usize, const WHOLE: bool, const A_PANEL: usize>(
    s: S,
    tile: &Tile,
    row: usize,
    ahead: &mut &[Span],
    mul_add: impl Fn(S::V, S::V, S::V) -> S::V,
) {
    let &Tile { mut steps, a_stride, a_step, mut b, b_step, .. } = tile;
    let mut a = tile.a.wrapping_add(row * a_stride);
    prefetch_c::<S, ROWS, VECTORS>(tile, row);

    let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
    // One step: the items of A at `a(0..ROWS)` times the row of B at `b`.
    macro_rules! step {
        ($b:expr, |$i:ident| $a:expr) => {
            let mut b_row = [s.splat(0.0); VECTORS];
            for j in 0..VECTORS {
                // SAFETY: B is readable up to a whole number of vectors.
                b_row[j] = unsafe { s.read($b.cast::<f32>().add(j * S::LANES)) };
            }
            for $i in 0..ROWS {
                // SAFETY: the row is one of the tile's.
                let a_item = s.splat(unsafe { $a.cast::<f32>().read_unaligned() });
                for j in 0..VECTORS {
                    sums[$i][j] = mul_add(a_item, b_row[j], sums[$i][j]);
                }
            }
        };
    }
    let row_bytes = VECTORS.max(A_PANEL) * S::LANES * size_of::<f32>();
    // A span in every 16 steps is about what memory delivers.
    let mut ask_ahead = |fours_done: usize| {
        if let (0, [span, rest @ ..]) = (fours_done % 4, *ahead) {
            span.prefetch();
            *ahead = rest;
        }
    };
    // Most cores have no room for address arithmetic beside two multiply-adds a cycle. So a tile of whole height goes
    // four steps at a time, at fixed offsets, whether A's rows or its columns are contiguous.
    macro_rules! by_fours {
        ($b_step:expr) => {{
            let fours = steps / 4;
            if a_step == 4 {
                // Hidden from the compiler, which would otherwise derive each row from the one before, at every step.
                let rows: [*const u8; ROWS] =
                    std::hint::black_box(std::array::from_fn(|i| a.wrapping_add(i * a_stride)));
                for p in 0..fours {
                    ask_ahead(p);
                    for u in 0..4 {
                        step!(b.add(u * $b_step), |i| rows[i].add(16 * p + 4 * u));
                    }
                    b = b.wrapping_add(4 * $b_step);
                }
                a = a.wrapping_add(16 * fours);
            } else {
                for p in 0..fours {
                    ask_ahead(p);
                    for u in 0..4 {
                        step!(b.add(u * $b_step), |i| a.add(u * a_step + 4 * i));
                    }
                    (a, b) = (a.wrapping_add(4 * a_step), b.wrapping_add(4 * $b_step));
                }
            }
            steps -= 4 * fours;
        }};
    }
    if A_PANEL > 0 {
        for _ in 0..steps / (row_bytes / 4) {
            for p in 0..row_bytes / 16 {
                ask_ahead(p);
                for u in 0..4 {
                    step!(b.add(u * row_bytes), |i| a.add(i * row_bytes + 16 * p + 4 * u));
                }
                b = b.wrapping_add(4 * row_bytes);
            }
            a = a.wrapping_add(a_step);
        }
        steps = 0;
    } else if ROWS == VECTOR_ROWS && (a_step == 4 || a_stride == 4) {
        if WHOLE && b_step == row_bytes {
            by_fours!(row_bytes);
        } else {
            by_fours!(b_step);
        }
    }
    for _ in 0..steps {
        step!(b, |i| a.add(i * a_stride));
        (a, b) = (a.wrapping_add(a_step), b.wrapping_add(b_step));
    }
    // SAFETY: the caller's.
    unsafe { finish_tile(s, tile, row, sums) };
}

#[inline(always)]
pub(super) fn prefetch_c<S: Simd, const ROWS: usize, const VECTORS: usize>(tile: &Tile, row: usize) {
    let mut c = tile.c.wrapping_add(row * tile.c_stride);
    for _ in 0..ROWS {
        (0..VECTORS * S::LANES).step_by(16).for_each(|j| prefetch(c.wrapping_add(j).cast()));
        c = c.wrapping_add(tile.c_stride);
    }
}

/// Adds a tile's tail to the sums of its rows from `row` on, and stores them.
///
/// # Safety
/// `tile` keeps its contract, and has those rows.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // indexed loops over constants are what unrolls into registers
pub(super) unsafe fn finish_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    s: S,
    tile: &Tile,
    row: usize,
    mut sums: [[S::V; VECTORS]; ROWS],
) {
    let &Tile { cols, c_stride, alpha, beta, ref tail, .. } = tile;
    let c = tile.c.wrapping_add(row * c_stride);
    for p in 0..tail.steps {
        // SAFETY: the tail has this step of each row, and of a panel that is padded to whole vectors.
        unsafe {
            let mut b_row = [s.splat(0.0); VECTORS];
            for j in 0..VECTORS {
                b_row[j] = s.read(tail.b.add(p * tail.b_step).cast::<f32>().add(j * S::LANES));
            }
            for i in 0..ROWS {
                let a_item = s.splat(tail.a.add((row + i) * tail.a_stride + p * tail.a_step).cast::<f32>().read());
                for j in 0..VECTORS {
                    sums[i][j] = a_item.mul_add(b_row[j], sums[i][j]);
                }
            }
        }
    }

    let last = cols.wrapping_sub((VECTORS - 1) * S::LANES);
    if (1..=S::LANES).contains(&last) && alpha == 1.0 && (beta == 0.0 || beta == 1.0) {
        for i in 0..ROWS {
            for j in 0..VECTORS {
                let lanes = if j + 1 < VECTORS { S::LANES } else { last };
                // SAFETY: the values lie inside the tile.
                let to = unsafe { std::slice::from_raw_parts_mut(c.add(i * c_stride + j * S::LANES), lanes) };
                s.store(to, if beta == 0.0 { sums[i][j] } else { sums[i][j] + s.load(to) });
            }
        }
    } else {
        let mut spilled = std::mem::MaybeUninit::<[[S::V; VECTORS]; ROWS]>::uninit();
        let spilled = spilled.write(sums).as_ptr().cast();
        // SAFETY: `spilled` holds the tile's sums.
        unsafe { store_tile(s, &Tile { rows: ROWS, c, ..*tile }, spilled, VECTORS * S::LANES) };
    }
}

/// Finishes a tile whose sums are in memory, for any size, `alpha` and `beta`.
///
/// # Safety
/// `tile` keeps its contract, and `sums` has its rows, `stride` apart and padded to whole vectors.
#[inline(never)]
pub(crate) unsafe fn store_tile<S: Simd>(s: S, tile: &Tile, sums: *const f32, stride: usize) {
    s.enter(
        #[inline(always)]
        || {
            for i in 0..tile.rows {
                // SAFETY: row i is one of the tile's.
                let row = unsafe { std::slice::from_raw_parts_mut(tile.c.add(i * tile.c_stride), tile.cols) };
                for j in s.steps(row.len()) {
                    // SAFETY: the rows of `sums` are padded.
                    let mut value = s.splat(tile.alpha) * unsafe { s.read(sums.add(i * stride + j)) };
                    if tile.beta != 0.0 {
                        value = s.splat(tile.beta).mul_add(s.load(&row[j..]), value);
                    }
                    s.store(&mut row[j..], value);
                }
            }
        },
    );
}
