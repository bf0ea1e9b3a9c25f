//! A steady step allocates no buffers. This is a program of its own because it replaces the allocator.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use tilegrad::{Dataset, Device, Event, Model, TrainOptions, Trainer};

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

#[test]
fn a_steady_step_allocates_no_buffers() {
    let model = Model::load("tiny", &Device::cpu().unwrap()).unwrap();
    let data = Dataset::from_text(tilegrad::TALES, model.tokenizer().unwrap()).unwrap();
    let mut options = TrainOptions::default();
    (options.steps, options.grad_accum, options.dropout) = (Some(8), 2, 0.1);
    let (mut trainer, mut steady) = (Trainer::new(model, data, None, options).unwrap(), 0);
    assert!(BYTES.load(SeqCst) > 10 << 20, "the counter sees the plan's buffers");
    loop {
        BYTES.store(0, SeqCst);
        match trainer.next().transpose().unwrap() {
            // The smallest tensor of a batch is 3 KiB. What remains is rayon's queue, which grows a block now and then.
            Some(Event::Step { step: 2.., .. }) => assert!(BYTES.load(SeqCst) < 2048, "{BYTES:?} bytes"),
            Some(_) => continue,
            None => break,
        }
        steady += 1;
    }
    assert_eq!(steady, 7);
}
