//! Finds the matrix units of a 64-bit Arm chip, without ever risking the process.

use super::apple::{Amx, Sysctl, Units};
use super::{amx, sme};
use crate::Kernel;
use crate::kernel::MatrixUnit;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;

static PRETENDED: OnceLock<Sysctl> = OnceLock::new();

/// For tests under emulation: detection, if it has not yet run, takes this for the chip. The probe
/// then leaves SIGILL's handler in place, since that is what emulates AMX.
pub fn pretend_chip(chip: Sysctl) {
    // SME has no probe, so only the system may vouch for it.
    let _ = PRETENDED.set(Sysctl { sme: 0, ..chip });
}

fn reported() -> Units {
    #[cfg(target_os = "macos")]
    return Sysctl::read().units();
    #[cfg(not(target_os = "macos"))]
    {
        const HWCAP2_SME: u64 = 1 << 23;
        // SAFETY: `getauxval` only reads. Linux does not enable AMX, even on Apple's hardware.
        let sme = unsafe { libc::getauxval(libc::AT_HWCAP2) } & HWCAP2_SME != 0;
        Units { amx: None, sme, clusters: 1 }
    }
}

/// `neon` with each unit that works here, slowest first.
pub(super) fn matrix_kernels(neon: Kernel) -> impl Iterator<Item = Kernel> {
    let units = PRETENDED.get().map_or_else(reported, Sysctl::units);
    // One thread can fill a unit, but only while it is not packing; a second fills those gaps.
    let with =
        move |name, micros| Kernel { name, unit: Some(MatrixUnit { micros, threads: 2 * units.clusters }), ..neon };
    let amx = units.amx.filter(|&generation| amx_works(generation));
    let amx = amx.map(|generation| with("amx", if generation == Amx::M1 { &amx::M1[..] } else { &amx::M2[..] }));
    // SAFETY: the system reports SME.
    let sme = (units.sme && unsafe { sme::vector_bytes() } == 64).then(|| with("sme", &sme::MICROS[..]));
    amx.into_iter().chain(sme)
}

/// Tries AMX in a child process, so that an illegal instruction or a hang costs only the child.
fn amx_works(generation: Amx) -> bool {
    extern "C" fn leave(_: libc::c_int) {
        // SAFETY: `_exit` may be called from a signal handler.
        unsafe { libc::_exit(1) }
    }
    const PATIENCE_MS: libc::c_int = 5000;
    // The answer comes by pipe: a program that ignores or reaps its children would swallow an exit status.
    let Ok((mut reader, writer)) = std::io::pipe() else { return false };
    // SAFETY: the child allocates nothing, takes no lock and leaves by `_exit`. The parent signals it only
    // while its end of the pipe is open, so the id is still the child's.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            if PRETENDED.get().is_none() {
                // A quiet exit, with no crash report.
                libc::signal(libc::SIGILL, leave as extern "C" fn(libc::c_int) as libc::sighandler_t);
            }
            let answer = u8::from(amx::known_answer(generation != Amx::M1));
            libc::write(writer.as_raw_fd(), (&raw const answer).cast(), 1);
            libc::_exit(0);
        }
        drop(writer);
        if child < 0 {
            return false;
        }
        let (mut ready, mut answer) = (libc::pollfd { fd: reader.as_raw_fd(), events: libc::POLLIN, revents: 0 }, [0]);
        let interrupted = || std::io::Error::last_os_error().kind() == std::io::ErrorKind::Interrupted;
        while libc::poll(&mut ready, 1, PATIENCE_MS) < 0 && interrupted() {}
        if ready.revents == 0 {
            libc::kill(child, libc::SIGKILL);
        }
        let answered = ready.revents != 0 && reader.read_exact(&mut answer).is_ok();
        while libc::waitpid(child, std::ptr::null_mut(), 0) < 0 && interrupted() {}
        answered && answer == [1]
    }
}
