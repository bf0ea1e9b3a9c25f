//! tilegrad's comparisons with PyTorch, built without its window or GPU so that they can run under emulation.
#![cfg(all(target_arch = "aarch64", target_os = "linux"))]

#[allow(dead_code)]
#[path = "../../../tests/suite/common/library.rs"]
mod common;
#[allow(dead_code)]
#[path = "../../../tests/suite/pytorch.rs"]
mod pytorch;

#[used]
#[allow(unsafe_code)]
#[unsafe(link_section = ".init_array")]
static GO_TO_THE_FIXTURES: extern "C" fn() = {
    extern "C" fn go() {
        std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
    }
    go
};
