//! The plain twin of each kernel: the definition, in f64, with no regard for speed.
//! Tests and `tilegrad doctor` hold the fast kernels to these. Not public API.

use crate::Activation;
use crate::internal::{AdamW, AttentionShape, Lookup, Muon, Number, PackedMoments, Ragged, Sequence, WeightDropout};

pub fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

/// `count` values in [-1, 1), the same for the same seed.
pub fn noise(count: usize, seed: u64) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..count).map(|_| next()).collect()
}

/// The largest difference, over the largest expected magnitude or 1 if that is more. NaN counts as infinite.
pub fn error(actual: &[f32], expected: &[f64]) -> f64 {
    if actual.len() != expected.len() || !expected.iter().all(|x| x.is_finite()) || actual.iter().any(|x| x.is_nan()) {
        return f64::INFINITY;
    }
    let scale = expected.iter().fold(1.0, |largest: f64, x| largest.max(x.abs()));
    actual.iter().zip(expected).fold(0.0, |worst: f64, (&a, e)| worst.max((f64::from(a) - e).abs())) / scale
}

/// [m, n], from functions that give A(i, p) and B(p, j).
pub fn matmul(
    m: usize,
    n: usize,
    k: usize,
    a: impl Fn(usize, usize) -> f64,
    b: impl Fn(usize, usize) -> f64,
) -> Vec<f64> {
    (0..m * n).map(|index| (0..k).map(|p| a(index / n, p) * b(p, index % n)).sum()).collect()
}

/// The value and the slope at x.
pub fn activation(activation: Activation, x: f64) -> (f64, f64) {
    use std::f64::consts::PI;
    match activation {
        Activation::Relu => (x.max(0.0), f64::from(x > 0.0)),
        Activation::Sigmoid => {
            let value = 1.0 / (1.0 + (-x).exp());
            (value, value * (1.0 - value))
        }
        Activation::Silu => {
            let sigmoid = 1.0 / (1.0 + (-x).exp());
            (x * sigmoid, sigmoid + x * sigmoid * (1.0 - sigmoid))
        }
        Activation::GeluTanh => {
            let c = (2.0 / PI).sqrt();
            let tanh = (c * (x + 0.044715 * x.powi(3))).tanh();
            let tanh_slope = (1.0 - tanh * tanh) * c * (1.0 + 3.0 * 0.044715 * x * x);
            (0.5 * x * (1.0 + tanh), 0.5 * (1.0 + tanh) + 0.5 * x * tanh_slope)
        }
        Activation::GeluErf => {
            // The distribution is 1/2 + density × (x + x³/3 + x⁵/15 + …), and is flat in f64 beyond ±9.
            let density = |x: f64| (-0.5 * x * x).exp() / (2.0 * PI).sqrt();
            let near = x.clamp(-9.0, 9.0);
            let (mut term, mut series) = (near, near);
            for n in 1..200 {
                term *= near * near / f64::from(2 * n + 1);
                series += term;
            }
            let distribution = if near == x { 0.5 + density(x) * series } else { f64::from(x > 0.0) };
            (x * distribution, distribution + x * density(x))
        }
    }
}

/// The output, then the gradients of the gate and of `up`.
pub fn gated(function: Activation, gate: &[f64], up: &[f64], d_out: &[f64]) -> [Vec<f64>; 3] {
    let mut results = [vec![], vec![], vec![]];
    for ((&gate, up), d_out) in gate.iter().zip(up).zip(d_out) {
        let (value, slope) = activation(function, gate);
        let values = [value * up, d_out * up * slope, d_out * value];
        results.iter_mut().zip(values).for_each(|(result, value)| result.push(value));
    }
    results
}

/// Rows of whole heads, each turned by its position's row of `angles` [positions, head_size]; a `sign` of -1 turns back.
pub fn rotary(x: &[f64], positions: &[u32], angles: &[f64], head_size: usize, sign: f64) -> Vec<f64> {
    let width = x.len() / positions.len().max(1);
    let turned = |at: usize| {
        let (half, angles) = (head_size / 2, &angles[positions[at / width] as usize * head_size..]);
        let (cos, sin) = (angles[at % half], sign * angles[half + at % half]);
        if at % head_size < half { x[at] * cos - x[at + half] * sin } else { x[at] * cos + x[at - half] * sin }
    };
    (0..x.len()).map(turned).collect()
}

/// What `values` become when they are stored as `number`.
pub fn stored_as(number: Number, values: &[f32]) -> Vec<f32> {
    let in_blocks = |block: &[f32]| {
        let extreme = block.iter().rev().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap_or(0.0);
        let step = if number == Number::Q8 { extreme.abs() / 127.0 } else { extreme / -8.0 };
        let steps = |value: f32| if step == 0.0 { 0.0 } else { value * (1.0 / step) };
        let integer = |value| {
            if number == Number::Q8 { steps(value).round() } else { (steps(value) + 8.5).floor().min(15.0) - 8.0 }
        };
        block.iter().map(|&value| integer(value) * half::f16::from_f32(step).to_f32()).collect::<Vec<_>>()
    };
    match number {
        Number::F32 => values.to_vec(),
        Number::F16 => values.iter().map(|&value| half::f16::from_f32(value).to_f32()).collect(),
        Number::Bf16 => values.iter().map(|&value| half::bf16::from_f32(value).to_f32()).collect(),
        Number::Q8 | Number::Q4 => values.chunks(32).flat_map(in_blocks).collect(),
        // No formula says which blocks a search finds. Tests hold those to llama.cpp's.
        _ => {
            let mut blocks = vec![0; number.bytes_of(values.len() as u64) as usize];
            crate::numbers::encode(crate::Kernel::best(), number, &mut blocks, values).expect("rows are whole blocks");
            values_of(number, &blocks)
        }
    }
}

/// The values that GGUF's `blocks` stand for.
pub fn values_of(number: Number, blocks: &[u8]) -> Vec<f32> {
    let value = |block: &[u8], i: usize| {
        let half = |at: usize| half::f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
        let bits = |at: usize, shift: usize, count: usize| f32::from(block[at] >> shift & ((1 << count) - 1));
        let nibble = |at: usize| bits(at + i % 16, i / 16 * 4, 4);
        let (run, within) = (i / 32, i % 32);
        // The six bits of a run's scale, or of its minimum.
        let factor = |which: usize| match run {
            0..4 => bits(4 + 4 * which + run, 0, 6),
            _ => bits(8 + run, 4 * which, 4) + 16.0 * bits(4 * which + run, 6, 2),
        };
        match number {
            Number::Q8 => half(0) * f32::from(block[2 + i] as i8),
            Number::Q4 => half(0) * (nibble(2) - 8.0),
            Number::Q4_1 => half(0) * nibble(4) + half(2),
            Number::Q5_0 => half(0) * (nibble(6) + 16.0 * bits(2 + i / 8, i % 8, 1) - 16.0),
            Number::Q5_1 => half(0) * (nibble(8) + 16.0 * bits(4 + i / 8, i % 8, 1)) + half(2),
            Number::Q4K | Number::Q5K => {
                let fifth = if number == Number::Q5K { bits(16 + within, run, 1) } else { 0.0 };
                let low = bits(block.len() - 128 + run / 2 * 32 + within, run % 2 * 4, 4);
                half(0) * factor(0) * (low + 16.0 * fifth) - half(2) * factor(1)
            }
            Number::Q6K => {
                let low = bits(run / 4 * 64 + run % 2 * 32 + within, run % 4 / 2 * 4, 4);
                let high = bits(128 + run / 4 * 32 + within, run % 4 * 2, 2);
                half(208) * f32::from(block[192 + i / 16] as i8) * (low + 16.0 * high - 32.0)
            }
            Number::Fp4 => {
                let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][nibble(1) as usize % 8];
                2f32.powi(i32::from(block[0]) - 127) * if nibble(1) < 8.0 { size } else { -size }
            }
            Number::F32 | Number::F16 | Number::Bf16 => panic!("floats are not in blocks"),
        }
    };
    blocks
        .chunks(number.block_bytes())
        .flat_map(|block| (0..number.block_len()).map(move |i| value(block, i)))
        .collect()
}

/// What the rows of a product's A become on their way to an integer micro-kernel: in each 32 values, whole 127ths of
/// the largest.
pub fn rounded_to_int8(values: &[f32], cols: usize) -> Vec<f64> {
    let in_block = |block: &[f32]| {
        let step = block.iter().fold(1e-30f32, |most, value| most.max(value.abs())) / 127.0;
        let steps = |value: f32| (f64::from(value) * f64::from(1.0 / step)).round_ties_even();
        block.iter().map(|&value| steps(value) * f64::from(step)).collect::<Vec<_>>()
    };
    values.chunks(cols.max(1)).flat_map(|row| row.chunks(32)).flat_map(in_block).collect()
}

pub fn log_sum_exp(row: &[f64]) -> f64 {
    let largest = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    largest + row.iter().map(|x| (x - largest).exp()).sum::<f64>().ln()
}

pub fn softmax(row: &[f64]) -> Vec<f64> {
    let log_sum = log_sum_exp(row);
    row.iter().map(|x| (x - log_sum).exp()).collect()
}

pub fn column_sums(matrix: &[f64], cols: usize) -> Vec<f64> {
    (0..cols).map(|j| matrix.iter().skip(j).step_by(cols).sum()).collect()
}

pub fn embedding(table: &[f64], Lookup { ids, scale, .. }: Lookup, width: usize) -> Vec<f64> {
    ids.iter().flat_map(|&id| &table[id as usize * width..][..width]).map(|value| f64::from(scale) * value).collect()
}

pub fn embedding_backward(
    d_out: &[f64],
    Lookup { ids, scale, padding }: Lookup,
    entries: usize,
    width: usize,
) -> Vec<f64> {
    let slope = |entry, i: usize| f64::from(scale) * f64::from(ids[i] as usize == entry && Some(ids[i]) != padding);
    matmul(entries, width, ids.len(), slope, |i, j| d_out[i * width + j])
}

/// The output, then the gradients of x and the weight. With no bias, it is RMS norm.
pub fn norm(x: &[f64], weight: &[f64], bias: Option<&[f64]>, epsilon: f64, d_out: &[f64]) -> [Vec<f64>; 3] {
    let width = weight.len();
    let mean_of = |value: &dyn Fn(usize) -> f64| (0..width).map(value).sum::<f64>() / width as f64;
    let (mut out, mut d_x, mut d_weight) = (vec![], vec![], vec![0.0; width]);
    for (x, d_out) in x.chunks(width.max(1)).zip(d_out.chunks(width.max(1))) {
        let mean = bias.map_or(0.0, |_| mean_of(&|j| x[j]));
        let deviation = (mean_of(&|j| (x[j] - mean).powi(2)) + epsilon).sqrt();
        let normalized = |j: usize| (x[j] - mean) / deviation;
        let shift = bias.map_or(0.0, |_| mean_of(&|j| d_out[j] * weight[j]));
        let scaling = mean_of(&|j| d_out[j] * weight[j] * normalized(j));
        for j in 0..width {
            out.push(normalized(j) * weight[j] + bias.map_or(0.0, |bias| bias[j]));
            d_x.push((d_out[j] * weight[j] - shift - normalized(j) * scaling) / deviation);
            d_weight[j] += d_out[j] * normalized(j);
        }
    }
    [out, d_x, d_weight]
}

/// Sequences of so many shared positions and rows, and their target rows: those that `is_target` picks.
pub fn sequences(sizes: &[(u32, u32)], is_target: impl Fn(u32) -> bool) -> (Vec<Sequence>, Vec<u32>) {
    let (mut end, mut target_rows) = (0, Vec::new());
    let sequence = |&(shared, rows): &(u32, u32)| {
        let (first_row, first_target) = (end, target_rows.len() as u32);
        end += rows;
        target_rows.extend((first_row..end).filter(|&row| is_target(row)));
        let targets = target_rows.len() as u32 - first_target;
        Sequence { first_row, rows, shared, first_target, targets, ..Sequence::default() }
    };
    (sizes.iter().map(sequence).collect(), target_rows)
}

/// The output and the gradient of `qkv`, which is [rows, query_width + kv_width], with nothing cached.
pub fn attention(shape: AttentionShape, batch: Ragged, qkv: &[f64], d_out: &[f64]) -> [Vec<f64>; 2] {
    let AttentionShape { heads, kv_heads, head_size, .. } = shape;
    let (width, scale) = (shape.query_width(), f64::from(shape.scale));
    let (mut out, mut d_qkv) = (vec![0.0; batch.queries() * width], vec![0.0; qkv.len()]);
    // For each query, its sequence and the row at each position up to its own.
    let (mut text, mut queries) = (Vec::new(), Vec::new());
    for (index, sequence) in batch.sequences.iter().enumerate() {
        text.truncate(sequence.shared as usize);
        for row in sequence.own_rows() {
            text.push(row);
            queries.extend(
                batch.target_rows.is_none_or(|rows| rows.contains(&(row as u32))).then(|| (index, text.clone())),
            );
        }
    }
    for (query, head) in (0..queries.len()).flat_map(|query| (0..heads).map(move |head| (query, head))) {
        let ((sequence, text), kv_head) = (&queries[query], head / (heads / kv_heads));
        let at = |row: usize, head: usize| row * (width + shape.kv_width()) + head * head_size;
        let (q, o) = (at(text[text.len() - 1], head), query * width + head * head_size);
        let hidden = shape.window.map_or(0, |window| text.len().saturating_sub(window.keys()));
        let seen: Vec<_> =
            text[hidden..].iter().map(|&row| (at(row, heads + kv_head), at(row, heads + kv_heads + kv_head))).collect();
        let dot = |a: &[f64], b: &[f64]| (0..head_size).map(|c| a[c] * b[c]).sum::<f64>();
        let weights = softmax(&seen.iter().map(|&(k, _)| scale * dot(&qkv[q..], &qkv[k..])).collect::<Vec<_>>());
        let kept = |key: usize| {
            shape.dropout.map_or(1.0, |WeightDropout { mask, len, first_sequence }| {
                let index = (((first_sequence + sequence) * heads + head) * len + text.len() - 1) * len + hidden + key;
                f64::from(mask.factor(index as u32))
            })
        };
        let d_weights: Vec<_> = (0..seen.len()).map(|key| kept(key) * dot(&d_out[o..], &qkv[seen[key].1..])).collect();
        let mean: f64 = weights.iter().zip(&d_weights).map(|(w, d)| w * d).sum();
        for (key, &(k, v)) in seen.iter().enumerate() {
            let (weight, d_score) = (weights[key] * kept(key), weights[key] * (d_weights[key] - mean) * scale);
            for c in 0..head_size {
                out[o + c] += weight * qkv[v + c];
                d_qkv[v + c] += weight * d_out[o + c];
                d_qkv[q + c] += d_score * qkv[k + c];
                d_qkv[k + c] += d_score * qkv[q + c];
            }
        }
    }
    [out, d_qkv]
}

/// Each token's weighted loss, then the gradients of `hidden` and `head`, from the whole matrix of logits.
pub fn head_loss(
    hidden: &[f64],
    head: &[f64],
    vocabulary: usize,
    targets: &[u32],
    weights: &[f64],
    cap: Option<f32>,
) -> [Vec<f64>; 3] {
    let (tokens, width) = (targets.len(), head.len() / vocabulary);
    let logits = matmul(tokens, vocabulary, width, |i, c| hidden[i * width + c], |c, v| head[v * width + c]);
    let cap = cap.map(f64::from);
    let logits: Vec<_> = logits.iter().map(|&logit| cap.map_or(logit, |cap| cap * (logit / cap).tanh())).collect();
    let (mut losses, mut d_logits) = (vec![], vec![]);
    for ((row, &target), weight) in logits.chunks(vocabulary).zip(targets).zip(weights) {
        losses.push(weight * (log_sum_exp(row) - row[target as usize]));
        d_logits.extend(softmax(row).iter().enumerate().map(|(v, p)| weight * (p - f64::from(v == target as usize))));
    }
    for (d_logit, logit) in d_logits.iter_mut().zip(&logits) {
        *d_logit *= cap.map_or(1.0, |cap| 1.0 - (logit / cap).powi(2));
    }
    let d_hidden = matmul(tokens, width, vocabulary, |i, v| d_logits[i * vocabulary + v], |v, c| head[v * width + c]);
    let d_head = matmul(vocabulary, width, tokens, |v, i| d_logits[i * vocabulary + v], |i, c| hidden[i * width + c]);
    [losses, d_hidden, d_head]
}

/// The new values, first moments and second moments.
pub fn adamw(update: &AdamW, values: &[f64], gradient: &[f64], first: &[f64], second: &[f64]) -> [Vec<f64>; 3] {
    let AdamW { step, learning_rate, beta1, beta2, epsilon, weight_decay, gradient_scale } = *update;
    let mut results = [vec![], vec![], vec![]];
    for i in 0..values.len() {
        let g = gradient[i] * gradient_scale;
        let (m, v) = (beta1 * first[i] + (1.0 - beta1) * g, beta2 * second[i] + (1.0 - beta2) * g * g);
        let (m_hat, v_hat) = (m / (1.0 - beta1.powf(step as f64)), v / (1.0 - beta2.powf(step as f64)));
        let value = values[i] - learning_rate * (m_hat / (v_hat.sqrt() + epsilon) + weight_decay * values[i]);
        results.iter_mut().zip([value, m, v]).for_each(|(result, x)| result.push(x));
    }
    results
}

/// The codes of packed moments with rows of `cols`, each with its block's scale. The first moment's count from 128.
pub fn moment_codes(words: &[f32], cols: usize) -> [Vec<(f64, f64)>; 2] {
    let mut moments = [vec![], vec![]];
    for row in words.chunks(PackedMoments::row_words(cols)) {
        for (index, block) in row.chunks(PackedMoments::block_words(PackedMoments::BLOCK)).enumerate() {
            let bytes: Vec<u8> = block[2..].iter().flat_map(|word| word.to_le_bytes()).collect();
            let len = PackedMoments::BLOCK.min(cols - index * PackedMoments::BLOCK);
            for (moment, (codes, zero)) in bytes.chunks(bytes.len() / 2).zip([128.0, 0.0]).enumerate() {
                moments[moment].extend(codes[..len].iter().map(|&code| (f64::from(code) - zero, block[moment].into())));
            }
        }
    }
    moments
}

/// The new values, and by how many codes at most the packed moments `after` miss the new moments, or their scales miss
/// their blocks' largest. Up to 1 is right.
pub fn adamw8(
    update: &AdamW,
    values: &[f64],
    gradient: &[f64],
    [before, after]: [&[f32]; 2],
    cols: usize,
) -> (Vec<f64>, f64) {
    let [first, second] = moment_codes(before, cols).map(|codes| codes.into_iter().map(|(code, scale)| code * scale));
    let (first, second): (Vec<_>, Vec<_>) = (first.map(|t| t * t.abs()).collect(), second.map(|t| t.powi(4)).collect());
    let [values, first, second] = adamw(update, values, gradient, &first, &second);
    let roots: [Vec<_>; 2] =
        [first.iter().map(|m| m.abs().sqrt().copysign(*m)).collect(), second.iter().map(|v| v.powf(0.25)).collect()];
    let (ranges, mut worst) = ([[-127.0, 127.0], [PackedMoments::LEAST_SECOND_CODE.into(), 255.0]], 0.0);
    for ((roots, codes), [least, most]) in roots.iter().zip(moment_codes(after, cols)).zip(ranges) {
        let rows = roots.chunks(cols).zip(codes.chunks(cols));
        let blocks =
            rows.flat_map(|(roots, codes)| roots.chunks(PackedMoments::BLOCK).zip(codes.chunks(PackedMoments::BLOCK)));
        for (roots, codes) in blocks {
            let step = roots.iter().fold(f64::MIN_POSITIVE, |largest, root| largest.max(root.abs())) / most;
            for (root, (code, scale)) in roots.iter().zip(codes) {
                let miss = (code * scale / step - (root / step).max(least)).abs();
                worst = if miss.is_nan() { f64::INFINITY } else { miss.max(worst) };
            }
        }
    }
    (values, worst)
}

/// The new values and momentum of a matrix.
pub fn muon(update: &Muon, values: &[f64], gradient: &[f64], momentum: &[f64], cols: usize) -> [Vec<f64>; 2] {
    let (Muon { learning_rate, momentum: kept, weight_decay, gradient_scale }, rows) = (*update, values.len() / cols);
    let towards_gradient = |from: &[f64]| -> Vec<_> {
        from.iter().zip(gradient).map(|(old, g)| kept * old + (1.0 - kept) * g * gradient_scale).collect()
    };
    let momentum = towards_gradient(momentum);
    let mut x = towards_gradient(&momentum);
    let norm = x.iter().map(|x| x * x).sum::<f64>().sqrt().max(1e-7);
    x.iter_mut().for_each(|x| *x /= norm);
    // X Xᵀ X is the same from either side, so a tall matrix needs no turning.
    for _ in 0..5 {
        let gram = matmul(cols, cols, rows, |i, p| x[p * cols + i], |p, j| x[p * cols + j]);
        let times_gram = |y: &[f64]| matmul(rows, cols, cols, |i, p| y[i * cols + p], |p, j| gram[p * cols + j]);
        let cubic = times_gram(&x);
        let quintic = times_gram(&cubic);
        x = (0..x.len()).map(|i| 3.4445 * x[i] - 4.775 * cubic[i] + 2.0315 * quintic[i]).collect();
    }
    let stretch = 0.2 * (rows.max(cols) as f64).sqrt();
    [values.iter().zip(x).map(|(w, x)| w - learning_rate * (weight_decay * w + stretch * x)).collect(), momentum]
}
