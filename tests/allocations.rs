//! A steady step allocates no buffers. This is a program of its own because it replaces the allocator.
#![allow(unsafe_code)]

#[allow(dead_code)]
#[path = "suite/common/library.rs"]
mod library;
#[path = "suite/common/llama.rs"]
mod llama;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use tilegrad::{DataOptions, Dataset, Device, Event, Model, ModelOptions, TrainOptions, Trainer};

struct Counting;

static BYTES: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES.fetch_add(layout.size(), SeqCst);
        // SAFETY: the caller's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn check(model: Model, data: Dataset, dropout: f64) {
    let (mut options, what) = (TrainOptions::default(), format!("{model:?} on {data:?}"));
    (options.steps, options.grad_accum, options.dropout) = (Some(8), 2, dropout);
    BYTES.store(0, SeqCst);
    let (mut trainer, mut steady) = (Trainer::new(model, data, None, options).unwrap(), 0);
    assert!(BYTES.load(SeqCst) > 1 << 20, "the counter sees the plan's buffers");
    loop {
        BYTES.store(0, SeqCst);
        match trainer.next().transpose().unwrap() {
            // What remains is rayon's queue, which grows a block now and then.
            Some(Event::Step { step: 2.., .. }) => assert!(BYTES.load(SeqCst) < 2048, "{BYTES:?} bytes in {what}"),
            Some(_) => continue,
            None => break,
        }
        steady += 1;
    }
    assert_eq!(steady, 7);
}

/// One test, since the counter sees every thread.
#[test]
fn a_steady_step_allocates_no_buffers() {
    let (device, folder) = (Device::cpu().unwrap(), tempfile::tempdir().unwrap());
    let tales = |model: &Model| Dataset::from_text(tilegrad::TALES, model.tokenizer().unwrap()).unwrap();
    let gpt2 = Model::load("tiny", &device).unwrap();
    let data = tales(&gpt2);
    check(gpt2, data, 0.1);
    let quick = Model::load("quick", &device).unwrap();
    let data = tales(&quick);
    check(quick, data, 0.0);

    llama::write_llama(folder.path());
    let (chat, line) = (folder.path().join("chat.jsonl"), |i: usize| {
        let prompt = format!("Spell this out in full: {}", "ab".repeat(i % 7 * 5));
        format!("{}\n", serde_json::json!({ "prompt": prompt, "completion": "xyz".repeat(1 + i * i % 23) }))
    });
    std::fs::write(&chat, (0..80).map(line).collect::<String>()).unwrap();
    for (lora_rank, is_chat, dropout) in
        [(None, false, 0.0), (Some(4), false, 0.1), (Some(4), true, 0.0), (None, true, 0.1)]
    {
        let mut options = ModelOptions::default();
        options.lora_rank = lora_rank;
        let model = Model::load_with(folder.path().to_str().unwrap(), &device, &options).unwrap();
        let examples = || Dataset::load(&[&chat], model.tokenizer().ok(), &DataOptions::default()).unwrap();
        let data = if is_chat { examples() } else { tales(&model) };
        check(model, data, dropout);
    }

    let text = std::fs::read_to_string(&chat).unwrap();
    std::fs::write(&chat, text.replace("\"completion\"", "\"rejected\":\"xy\",\"chosen\"")).unwrap();
    let model = Model::load(folder.path().to_str().unwrap(), &device).unwrap();
    let pairs = Dataset::load(&[&chat], model.tokenizer().ok(), &DataOptions::default()).unwrap();
    check(model, pairs, 0.0);
}
