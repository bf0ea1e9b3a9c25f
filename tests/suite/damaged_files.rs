//! Every reader, on truncated and mutated files: an error or a result, never a panic or a huge allocation.

use crate::common::{Folder, SMALL, cpu, token_file};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use tilegrad::{DataOptions, Dataset, Model, Progress, Tokenizer};

thread_local!(static LARGEST: Cell<usize> = const { Cell::new(0) });

/// Notes each thread's largest request.
struct Watching;

#[allow(unsafe_code)]
// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        // SAFETY: the caller's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watching = Watching;

/// Feeds `read` 300 damaged copies of the file `name`, most of them damaged near the start.
pub fn survives(folder: &Folder, name: &str, read: impl Fn() -> bool) {
    let (original, mut refused) = (folder.read(name), 0);
    assert!(read(), "{name} is readable before it is damaged");
    for seed in 0..300 {
        let (mut bytes, dice) = (original.clone(), tilegrad_native::plain::noise(3, seed));
        let below = |die: usize, count: usize| ((f64::from(dice[die].abs()) * count as f64) as usize).min(count - 1);
        let at = below(0, bytes.len().min([32, 2000, usize::MAX][below(1, 3)]));
        match seed % 5 {
            0 => bytes.truncate(at),
            1 => bytes[at] ^= 1 << below(2, 8),
            2 => bytes.iter_mut().skip(at / 4 * 4).zip([0xff, 0xff, 0xff, 0x7f]).for_each(|(byte, huge)| *byte = huge),
            3 => bytes[at] = b"09-.e\"{[\n\0"[below(2, 10)],
            _ => {
                let digit = at + bytes[at..].iter().position(u8::is_ascii_digit).unwrap_or(0);
                bytes.splice(digit..digit, vec![b'9'; 2 + below(2, 18)]);
            }
        }
        folder.write(name, bytes);
        LARGEST.set(0);
        refused += usize::from(!read());
        assert!(LARGEST.get() < 32 << 20, "{name} with seed {seed} asked for {} bytes", LARGEST.get());
    }
    assert!(refused > 0, "no damage to {name} was noticed");
    folder.write(name, original);
}

#[test]
fn model_files() {
    let (folder, device) = (Folder::new(), cpu(None, 1));
    folder.run(&format!("train {SMALL} --data tales --steps 1 --out run")).succeeds();
    folder.run("export --model run --format hf --out hf").succeeds();
    folder.run("export --model run --format llmc --out llmc.bin").succeeds();
    for file in ["hf/config.json", "hf/model.safetensors", "hf/tokenizer.json", "run/latest.safetensors", "llmc.bin"] {
        let model = folder.path(file.split('/').next().unwrap());
        survives(&folder, file, || Model::load(model.to_str().unwrap(), &device).is_ok());
    }
}

#[test]
fn data_files() {
    let (folder, tokenizer, mut options) = (Folder::new(), Tokenizer::bytes(), DataOptions::default());
    options.progress = Progress::silent();
    let text = "{\"text\":\"Grüße, 東京 1\",\"n\":[2]}\r\n".repeat(9);
    let utf16: Vec<_> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files = [
        ("a.txt", text.clone().into()),
        ("b.jsonl", text.clone().into()),
        ("c.gz", crate::common::gzip(text.as_bytes())),
        ("d.txt", utf16),
        ("e.bin", token_file(&[7; 50])),
    ];
    for (name, bytes) in files {
        let path = folder.write(name, bytes);
        survives(&folder, name, || {
            Dataset::load(&[&path], Some(&tokenizer), &options)
                .is_ok_and(|data| data.tokens(0..u64::MAX).count() as u64 == data.len())
        });
    }
}

#[test]
fn run_settings() {
    let folder = Folder::new();
    folder.write("text", &tilegrad::TALES[..900]);
    folder.run(&format!("train {SMALL} --data text --steps 1 --out run")).succeeds();
    survives(&folder, "run/run.json", || {
        let code = folder.run("train --resume run --dry-run --device cpu").code;
        assert!(matches!(code, Some(0..=2)));
        code == Some(0)
    });
}
