//! Applies each AMX instruction that the process meets to its thread's model, and steps over it.
#![allow(unsafe_code)]

use crate::{Chip, INSTRUCTIONS, Memory, SET_OR_CLR, Unit};
use std::cell::RefCell;
use std::sync::OnceLock;
use tilegrad_native::internal::{CoreLevel, Sysctl, pretend_chip};

static CHIP: OnceLock<Chip> = OnceLock::new();
thread_local!(static UNIT: RefCell<Unit> = const { RefCell::new(Unit::new(Chip::M1)) });

/// Runs before `main`, and so before any test detects its kernels.
#[used]
#[unsafe(link_section = ".init_array")]
static INSTALL: extern "C" fn() = install;

extern "C" fn install() {
    let Ok(name) = std::env::var("TILEGRAD_AMX_MODEL") else { return };
    // The family that the chip reports, and what it then does. The last two lie.
    let (family, chip) = match name.as_str() {
        "M1" => (0x1b58_8bb3, Some(Chip::M1)),
        "M2" => (0xda33_d83d, Some(Chip::M2)),
        "M3" => (0xfa33_415e, Some(Chip::M3)),
        "M4" => (0x6f51_29ac, Some(Chip::M3)),
        "absent" => (0x1b58_8bb3, None),
        "older" => (0xda33_d83d, Some(Chip::M1)),
        _ => panic!("TILEGRAD_AMX_MODEL is `{name}`, not M1, M2, M3, M4, absent or older"),
    };
    let levels = vec![CoreLevel { name: "Performance".to_owned(), cores: 8, cores_per_cluster: 4 }];
    pretend_chip(Sysctl { family, levels, ..Sysctl::default() });
    let Some(chip) = chip else { return };
    CHIP.get_or_init(|| chip);
    // SAFETY: the action is zeroed but for a handler of the three-argument kind.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (emulate as *const () as usize, libc::SA_SIGINFO);
        assert_eq!(libc::sigaction(libc::SIGILL, &action, std::ptr::null_mut()), 0);
    }
}

struct Process;

impl Memory for Process {
    fn read(&self, address: u64) -> [u8; 64] {
        // SAFETY: the code under test vouches for the address, as it does to the hardware.
        unsafe { std::ptr::with_exposed_provenance::<[u8; 64]>(address as usize).read() }
    }

    fn write(&mut self, address: u64, bytes: [u8; 64]) {
        // SAFETY: as in `read`.
        unsafe { std::ptr::with_exposed_provenance_mut::<[u8; 64]>(address as usize).write(bytes) }
    }
}

extern "C" fn emulate(_: libc::c_int, _: *mut libc::siginfo_t, context: *mut libc::ucontext_t) {
    // SAFETY: the system passes the interrupted thread's context, whose `pc` is at an instruction.
    let (word, machine) = unsafe { (((*context).uc_mcontext.pc as *const u32).read(), &mut (*context).uc_mcontext) };
    assert!(word & !0x3ff == 0x0020_1000, "{word:#010x} is illegal, and not AMX");
    let (op, register) = (word >> 5 & 31, word as usize & 31);
    let operand = if op == SET_OR_CLR { register as u64 } else { machine.regs.get(register).copied().unwrap_or(0) };
    let result = UNIT.with_borrow_mut(|unit| {
        unit.chip = *CHIP.wait();
        unit.execute(op, operand, &mut Process)
    });
    // A panic cannot leave a signal handler, so this aborts the test with the reason.
    result.unwrap_or_else(|fault| panic!("AMX instruction {op} with operand {operand:#018x}: {fault}"));
    INSTRUCTIONS.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    machine.pc += 4;
}
