// The activation's value and slope. Metal's tanh is NaN beyond 44, which GELU reaches at 10, and pow of a
// negative base is NaN anywhere: so inputs are clamped, tanh is a sigmoid, and powers are products.

// Beyond this GELU is exactly x or 0 in f32.
const GELU_FLAT = 15.0;

fn sigmoid(x: vec4f) -> vec4f {
    return 1.0 / (1.0 + exp(clamp(-x, vec4f(-80.0), vec4f(80.0))));
}

// Column 0 is the value, and column 1 the slope.
fn activate(input: vec4f) -> mat2x4f {
#if ACTIVATION == "Relu"
    return mat2x4f(max(input, vec4f()), select(vec4f(), vec4f(1.0), input > vec4f()));
#elif ACTIVATION == "Sigmoid"
    let value = sigmoid(input);
    return mat2x4f(value, value * (1.0 - value));
#elif ACTIVATION == "Silu"
    let x = max(input, vec4f(-80.0));
    let gate = sigmoid(x);
    return mat2x4f(x * gate, gate * (1.0 + min(x, vec4f(80.0)) * (1.0 - gate)));
#else
    let x = clamp(input, vec4f(-GELU_FLAT), vec4f(GELU_FLAT));
#if ACTIVATION == "GeluTanh"
    let gate = sigmoid(1.5957692 * x * (1.0 + 0.044715 * x * x));
    let gate_slope = 1.5957692 * (1.0 + 3.0 * 0.044715 * x * x) * gate * (1.0 - gate);
#else
    // The normal distribution, by formula 26.2.17 of Abramowitz and Stegun.
    let gate_slope = 0.3989423 * exp(-0.5 * x * x);
    let t = 1.0 / (1.0 + 0.2316419 * abs(x));
    let tail = gate_slope * t * (0.31938153 + t * (-0.35656378 + t * (1.7814779 + t * (-1.8212559 + t * 1.3302745))));
    let gate = select(1.0 - tail, tail, x < vec4f());
#endif
    return mat2x4f(max(input, vec4f(-GELU_FLAT)) * gate, gate + x * gate_slope);
#endif
}
