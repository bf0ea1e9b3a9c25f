//! The model against independent test vectors, and its strictness.

use amx_model::{Chip, Memory, NAMES, SET_OR_CLR, Unit};

struct Page([u8; 4096]);

impl Memory for Page {
    fn read(&self, address: u64) -> [u8; 64] {
        self.0[address as usize..][..64].try_into().unwrap()
    }
    fn write(&mut self, address: u64, bytes: [u8; 64]) {
        self.0[address as usize..][..64].copy_from_slice(&bytes);
    }
}

#[test]
fn misuse_is_refused() {
    let (mut unit, page) = (Unit::new(Chip::M1), &mut Page([0; 4096]));
    assert!(unit.execute(0, 0, page).unwrap_err().contains("without set"));
    unit.execute(SET_OR_CLR, 0, page).unwrap();
    assert!(unit.execute(SET_OR_CLR, 0, page).unwrap_err().contains("while the unit is on"));
    for op in 0..6 {
        assert!(unit.execute(op, 1 << 62 | 64, page).unwrap_err().contains("multiple of 128"));
        unit.execute(op, 1 << 62 | 128, page).unwrap();
        unit.execute(op, 4, page).unwrap();
    }
    assert!(unit.execute(21, 1 << 42, page).unwrap_err().contains("bf16 on an M1"));
    unit.execute(SET_OR_CLR, 1, page).unwrap();
    assert!(unit.execute(12, 0, page).unwrap_err().contains("without set"));
}

fn fill(state: &mut u64, bytes: &mut [u8], kind: &str) {
    let (and, or): (u64, u64) = match kind {
        "f32" => (0x83ff_ffff_83ff_ffff, 0x3c00_0000_3c00_0000),
        "f16" => (0x8fff_8fff_8fff_8fff, 0x3000_3000_3000_3000),
        "bf16" => (0x83ff_83ff_83ff_83ff, 0x3c00_3c00_3c00_3c00),
        "tiny32" => (0x80ff_ffff_80ff_ffff, 0),
        "tiny16" => (0x87ff_87ff_87ff_87ff, 0),
        other => panic!("unknown fill {other}"),
    };
    for word in bytes.as_chunks_mut::<8>().0 {
        *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let v = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let v = (v ^ v >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        *word = ((v ^ v >> 31) & and | or).to_le_bytes();
    }
}

fn regions<'a>(unit: &'a mut Unit, page: &'a mut Page) -> [&'a mut [u8]; 4] {
    [unit.x.as_flattened_mut(), unit.y.as_flattened_mut(), unit.z.as_flattened_mut(), &mut page.0]
}

#[test]
#[ignore = "needs reference/amx-vectors.jsonl beside TILEGRAD_TEST_DATA"]
fn reproduces_every_test_vector() {
    let path = std::env::var("TILEGRAD_TEST_DATA").expect("TILEGRAD_TEST_DATA") + "/../reference/amx-vectors.jsonl";
    let vectors = std::fs::read_to_string(path).unwrap();
    assert_eq!(vectors.lines().count(), 2623);
    for line in vectors.lines() {
        let vector: serde_json::Value = serde_json::from_str(line).unwrap();
        let text = |field: &str| vector[field].as_str().unwrap();
        let chip = [Chip::M1, Chip::M2, Chip::M3].into_iter().find(|chip| format!("{chip:?}") == text("chip")).unwrap();
        let (mut unit, mut page, mut state) =
            (Unit { is_on: true, ..Unit::new(chip) }, Page([0; 4096]), vector["seed"].as_u64().unwrap());
        regions(&mut unit, &mut page)
            .into_iter()
            .zip(text("init").split(','))
            .for_each(|(bytes, kind)| fill(&mut state, bytes, kind));
        let steps =
            if text("op") == "seq" { text("steps").to_owned() } else { format!("{}:{}", text("op"), text("operand")) };
        for (name, operand) in steps.split(' ').map(|step| step.split_once(':').unwrap()) {
            let op = NAMES.iter().position(|known| *known == name).unwrap() as u32;
            unit.execute(op, u64::from_str_radix(operand, 16).unwrap(), &mut page)
                .unwrap_or_else(|fault| panic!("{fault}: {line}"));
        }
        for (bytes, field) in regions(&mut unit, &mut page).into_iter().zip(["x", "y", "z", "mem"]) {
            let hash = bytes
                .iter()
                .fold(0xcbf2_9ce4_8422_2325u64, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
            assert_eq!(format!("{hash:016x}"), text(field), "{field} of {line}");
        }
    }
}
