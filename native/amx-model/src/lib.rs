//! A software model of Apple's AMX, so that the shipped machine code can be tested without a Mac.
//!
//! On 64-bit Arm Linux, a test that links this crate and runs with `TILEGRAD_AMX_MODEL` set to `M1`, `M2`, `M3`
//! or `M4` finds the `amx` kernel: each AMX instruction raises SIGILL, and a handler applies it to this model.
//! The model refuses whatever the hardware's behaviour is not known for.

#[cfg(all(target_arch = "aarch64", target_os = "linux"))]
mod trap;

/// The generations whose loads or number types differ. M4 is as M3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Chip {
    M1,
    M2,
    M3,
}

/// The instructions' names, by number.
pub const NAMES: [&str; 22] = [
    "ldx", "ldy", "stx", "sty", "ldz", "stz", "ldzi", "stzi", "extrx", "extry", "fma64", "fms64", "fma32", "fms32",
    "mac16", "fma16", "fms16", "set", "vecint", "vecfp", "matint", "matfp",
];

/// The number of `set`, whose operand is 0, and of `clr`, whose operand is 1.
pub const SET_OR_CLR: u32 = 17;

/// Why an instruction was refused.
pub type Fault = &'static str;

/// What loads and stores reach.
pub trait Memory {
    /// The 64 bytes at `address`.
    fn read(&self, address: u64) -> [u8; 64];
    /// Replaces them.
    fn write(&mut self, address: u64, bytes: [u8; 64]);
}

/// One thread's registers.
#[allow(missing_docs)]
pub struct Unit {
    pub chip: Chip,
    pub is_on: bool,
    pub x: [[u8; 64]; 8],
    pub y: [[u8; 64]; 8],
    pub z: [[u8; 64]; 64],
}

#[derive(Clone, Copy, PartialEq)]
enum Input {
    F32,
    /// An f16 in the low half of each 32-bit lane.
    SpacedF16,
    F16,
    Bf16,
}

/// The enabled lanes of one side of a product.
type Lanes = [Option<f32>; 32];

fn bits(operand: u64, low: u32, count: u32) -> usize {
    (operand >> low & ((1 << count) - 1)) as usize
}

/// Reads 64 bytes from a ring of registers, and drops the lanes that `mode` and `n` disable.
fn lanes(ring: &[[u8; 64]; 8], offset: usize, input: Input, (mode, n): (usize, usize)) -> Lanes {
    let count = if matches!(input, Input::F32 | Input::SpacedF16) { 16 } else { 32 };
    std::array::from_fn(|lane| {
        let byte = |index: usize| ring.as_flattened()[(offset + lane * 64 / count + index) % 512];
        let (first, last) = (lane < n % count, lane + n % count >= count);
        let enabled = match mode {
            0 => [true, lane % 2 == 1, lane % 2 == 0, false][n.min(3)],
            1 => lane == n % count,
            2 => first || n % count == 0,
            3 => last || n % count == 0,
            4 => first,
            5 => last,
            _ => false,
        };
        (lane < count && enabled).then(|| match input {
            Input::F32 => f32::from_le_bytes(std::array::from_fn(byte)),
            Input::SpacedF16 | Input::F16 => half::f16::from_le_bytes([byte(0), byte(1)]).to_f32_const(),
            Input::Bf16 => half::bf16::from_le_bytes([byte(0), byte(1)]).to_f32(),
        })
    })
}

impl Unit {
    /// A unit that is off.
    pub const fn new(chip: Chip) -> Self {
        Self { chip, is_on: false, x: [[0; 64]; 8], y: [[0; 64]; 8], z: [[0; 64]; 64] }
    }

    /// Applies instruction number `op`.
    pub fn execute(&mut self, op: u32, operand: u64, memory: &mut impl Memory) -> Result<(), Fault> {
        match (op, operand, self.is_on) {
            (SET_OR_CLR, 0, true) => return Err("set while the unit is on"),
            (SET_OR_CLR, 0, false) => *self = Self { is_on: true, ..Self::new(self.chip) },
            (_, _, false) => return Err("an instruction without set"),
            (SET_OR_CLR, 1, _) => self.is_on = false,
            (0..=5, ..) => self.transfer(op, operand, memory)?,
            (6 | 7, ..) => self.transfer_interleaved(op == 6, operand, memory),
            (12, ..) => self.fma(
                operand,
                [61, 60].map(|bit| if bits(operand, bit, 1) == 1 { Input::SpacedF16 } else { Input::F32 }),
            ),
            (15, ..) if bits(operand, 62, 2) == 1 => self.fma(operand, [Input::F16; 2]),
            (21, ..) => self.matfp(operand)?,
            _ => return Err("an instruction that is not modelled"),
        }
        Ok(())
    }

    fn transfer(&mut self, op: u32, operand: u64, memory: &mut impl Memory) -> Result<(), Fault> {
        let (address, pair) = (operand & ((1 << 56) - 1), bits(operand, 62, 1) == 1);
        if pair && address % 128 != 0 {
            return Err("a pair at an address that is not a multiple of 128");
        }
        let quad = pair && op < 2 && self.chip >= Chip::M2 && bits(operand, 60, 1) == 1;
        let spread = pair && op < 2 && self.chip >= Chip::M3 && bits(operand, 61, 1) == 1;
        let count = 1 << (usize::from(pair) + usize::from(quad));
        let registers = match op {
            0 | 2 => &mut self.x[..],
            1 | 3 => &mut self.y[..],
            _ => &mut self.z[..],
        };
        for k in 0..count {
            let register = (bits(operand, 56, 6) + k * if spread { 8 / count } else { 1 }) % registers.len();
            match op {
                0 | 1 | 4 => registers[register] = memory.read(address + 64 * k as u64),
                _ => memory.write(address + 64 * k as u64, registers[register]),
            }
        }
        Ok(())
    }

    fn transfer_interleaved(&mut self, is_load: bool, operand: u64, memory: &mut impl Memory) {
        let (address, half, pair) = (operand & ((1 << 56) - 1), bits(operand, 56, 1), bits(operand, 57, 5));
        let mut bytes = if is_load { memory.read(address) } else { [0; 64] };
        for (lane, value) in bytes.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let z = &mut self.z[2 * pair + lane % 2].as_chunks_mut::<4>().0[8 * half + lane / 2];
            if is_load { *z = *value } else { *value = *z }
        }
        if !is_load {
            memory.write(address, bytes);
        }
    }

    fn update(&mut self, row: usize, lane: usize, new: impl Fn(f32) -> f32) {
        let z = &mut self.z[row].as_chunks_mut::<4>().0[lane];
        *z = new(f32::from_le_bytes(*z)).to_le_bytes();
    }

    fn outer_product(&mut self, x: Lanes, y: Lanes, input: Input, tile: usize, new: impl Fn(f32, f32, f32) -> f32) {
        let enabled = |side: Lanes| side.into_iter().enumerate().filter_map(|(lane, value)| Some((lane, value?)));
        for (j, y) in enabled(y) {
            for (i, x) in enabled(x) {
                let (row, lane) = if matches!(input, Input::F16 | Input::Bf16) {
                    (2 * j + i % 2, i / 2)
                } else {
                    (4 * j + tile % 4, i)
                };
                self.update(row, lane, |z| new(x, y, z));
            }
        }
    }

    fn fma(&mut self, operand: u64, [x_input, y_input]: [Input; 2]) {
        let (field, is_vector) = (|low, count| bits(operand, low, count), operand >> 63 == 1);
        let x = lanes(&self.x, field(10, 9), x_input, (field(46, 2), field(41, 5)));
        let y = lanes(&self.y, field(0, 9), y_input, if is_vector { (0, 0) } else { (field(37, 2), field(32, 5)) });
        let new = |x: f32, y: f32, z: f32| match field(27, 3) {
            0 => x.mul_add(y, z),
            skipped => [x * y, x + z, x, y + z, y, z, 0.0][skipped - 1],
        };
        if !is_vector {
            return self.outer_product(x, y, x_input, field(20, 6), new);
        }
        for (lane, (x, y)) in x.into_iter().zip(y).enumerate().filter_map(|(lane, (x, y))| Some((lane, x.zip(y)?))) {
            self.update(field(20, 6), lane, |z| new(x, y, z));
        }
    }

    fn matfp(&mut self, operand: u64) -> Result<(), Fault> {
        let field = |low, count| bits(operand, low, count);
        let input = match field(42, 4) {
            4 => Input::F32,
            3 => Input::F16,
            1 if self.chip >= Chip::M2 => Input::Bf16,
            1 => return Err("bf16 on an M1, which would compute f16"),
            _ => return Err("a type of matfp that is not modelled"),
        };
        let sign = match field(47, 6) {
            _ if field(54, 3) != 0 => return Ok(()),
            _ if field(27, 4) != 0 || field(53, 1) != 0 => {
                return Err("a shuffle or indexed load, which are not modelled");
            }
            0 => 1.0,
            1 => -1.0,
            4 => return Err("a select, which is not modelled"),
            _ => return Ok(()),
        };
        // In mode 0, the values 3 to 5 enable every lane, and zero the result or this side's input.
        let enables = [(field(38, 3), field(32, 5)), (field(23, 3), field(58, 5))];
        let side = |ring, offset, enable| match enable {
            (0, 3..=5) => lanes(ring, offset, input, (0, 0)).map(|lane| lane.map(|_| 0.0)),
            _ => lanes(ring, offset, input, enable),
        };
        let (x, y) = (side(&self.x, field(10, 9), enables[0]), side(&self.y, field(0, 9), enables[1]));
        self.outer_product(x, y, input, field(20, 3), |x, y, z| {
            if enables.contains(&(0, 3)) { 0.0 } else { (sign * x).mul_add(y, z) }
        });
        Ok(())
    }
}

/// AMX instructions that this process has run on the model.
pub fn instructions_run() -> u64 {
    INSTRUCTIONS.load(std::sync::atomic::Ordering::Relaxed)
}

static INSTRUCTIONS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
