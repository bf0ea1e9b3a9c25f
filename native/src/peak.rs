//! The arithmetic that benchmarks measure against.

use crate::Kernel;
use crate::buffer::with_scratch;
use crate::matmul::micro::{Micro, Tile, pick_micro};
use crate::numbers::Number;
use crate::simd::{Simd, Vector, vectorize};
use std::hint::black_box;

/// Chains of multiply-adds that keep four pipes of latency four busy, with room to spare; or two.
pub(crate) const CHAINS: usize = if cfg!(target_arch = "aarch64") { 24 } else { 12 };

/// Runs independent multiply-adds on operands of type `number`, or on what the kernel widens those to, and returns how
/// many operations that was. Vector kernels use registers alone; a matrix unit, which cannot, multiplies one small panel
/// by itself.
pub fn multiply_add_loop(kernel: Kernel, number: Number, iterations: usize) -> f64 {
    let micro = pick_micro(kernel, number, number);
    match micro.peak {
        // SAFETY: detection chose the micro-kernel.
        Some(peak) => unsafe { peak(iterations) },
        None if !micro.strided => panel_loop(micro, iterations),
        None => vectorize!(kernel, |s| floats(s, iterations)),
    }
}

#[inline(always)]
fn floats<S: Simd>(s: S, iterations: usize) -> f64 {
    // Unfused, a product of two constants would be hoisted out of the loop.
    chains::<S, CHAINS>(s, iterations, |a, b, sum| if S::FUSED { a.mul_add(b, sum) } else { sum.mul_add(a, b) })
}

fn panel_loop(micro: &Micro, iterations: usize) -> f64 {
    let (rows, cols, steps) = (micro.mr, micro.nr, micro.kc / micro.group);
    let (calls, step) = (iterations.div_ceil(steps), cols * micro.item_bytes());
    with_scratch(|scratch| {
        let (c, panel) = scratch.split_at_mut(rows * cols);
        let panel = &mut panel[..steps * step / 4];
        panel.fill(-0.987_654_3);
        let (a, c) = (panel.as_ptr().cast(), c.as_mut_ptr());
        let tile = Tile {
            rows,
            cols,
            steps,
            a,
            a_stride: micro.item_bytes(),
            a_in_panels: false,
            tail: Default::default(),
            ahead: &[],
            a_step: step,
            b: a,
            b_step: step,
            c,
            c_stride: cols,
            alpha: 1.0,
            beta: 0.0,
        };
        // SAFETY: the panel is aligned and as wide as the tile, which is no taller than it is wide.
        (0..calls).for_each(|_| unsafe { (micro.run)(&tile) });
    });
    2.0 * (rows * cols * steps * micro.group) as f64 * calls as f64
}

/// Repeats `sum = step(a, b, sum)` on many sums, and counts one multiply-add for each lane of each.
#[inline(always)]
pub(crate) fn chains<S: Simd, const CHAINS: usize>(
    s: S,
    iterations: usize,
    step: impl Fn(S::V, S::V, S::V) -> S::V,
) -> f64 {
    // Full mantissas: zeros draw less power, and would let the clock run higher than any real product does.
    let (a, b) = (s.splat(black_box(-0.987_654_3)), s.splat(black_box(1.234_567e-3)));
    let mut sums = [a; CHAINS];
    for (i, sum) in sums.iter_mut().enumerate() {
        *sum = s.splat(black_box(i as f32));
    }
    for _ in 0..iterations {
        for sum in &mut sums {
            *sum = step(a, b, *sum);
        }
    }
    // Whole vectors leave. Given sums across lanes, the compiler would regroup `portable`'s, and shuffle in the loop.
    for sum in sums {
        black_box(sum);
    }
    2.0 * (CHAINS * S::LANES) as f64 * iterations as f64
}
