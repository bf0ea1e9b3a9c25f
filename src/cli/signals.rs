//! Ctrl-C, `kill` and a terminal that closes: each ends the process, or first lets it save.

use super::INTERRUPTED;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

pub(super) struct Signals {
    /// While this is set, Ctrl-C and SIGTERM end the process. While it is clear, they set it.
    ends_at_once: Arc<AtomicBool>,
    /// While this is set, SIGTERM ends it in any case.
    has_nothing_to_save: Arc<AtomicBool>,
    is_terminal_closed: Arc<AtomicBool>,
}

pub(super) struct CtrlC<'a>(&'a AtomicBool);

impl CtrlC<'_> {
    pub fn was_pressed(&self) -> bool {
        self.0.load(SeqCst)
    }
}

impl Drop for CtrlC<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

impl Signals {
    /// If a handler cannot be installed, its signal keeps its default meaning.
    pub fn watch() -> Self {
        let [ends_at_once, has_nothing_to_save, is_terminal_closed] =
            [true, true, false].map(|set| Arc::new(set.into()));
        let signals = Self { ends_at_once, has_nothing_to_save, is_terminal_closed };
        for signal in [SIGINT, SIGTERM] {
            let _ = flag::register_conditional_shutdown(signal, INTERRUPTED.into(), signals.ends_at_once.clone());
            let _ = flag::register(signal, signals.ends_at_once.clone());
        }
        let _ = flag::register_conditional_shutdown(SIGTERM, INTERRUPTED.into(), signals.has_nothing_to_save.clone());
        // A limit on file size is then an error like any full disk.
        #[cfg(unix)]
        let _ = flag::register(libc::SIGXFSZ, Arc::default());
        signals.watch_terminal();
        signals
    }

    /// From now on, the first signal only asks to stop.
    pub fn hold(&self) {
        self.has_nothing_to_save.store(false, SeqCst);
        self.ends_at_once.store(false, SeqCst);
    }

    /// For as long as the result lasts, the first Ctrl-C does not end the process.
    pub fn catch_ctrl_c(&self) -> CtrlC<'_> {
        self.ends_at_once.store(false, SeqCst);
        CtrlC(&self.ends_at_once)
    }

    /// Whether one has come since [`Signals::hold`].
    pub fn ask_to_stop(&self) -> bool {
        self.ends_at_once.load(SeqCst) || self.is_terminal_closed.load(SeqCst)
    }

    /// The shell and the system may each send SIGHUP, and then SIGTERM, and none of those may cut the save short.
    #[cfg(unix)]
    #[allow(unsafe_code)]
    fn watch_terminal(&self) {
        // SAFETY: zeros are a valid `sigaction`, and with no new action the call only reads the present one.
        let under_nohup = unsafe {
            let mut present: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut present) == 0 && present.sa_sigaction == libc::SIG_IGN
        };
        if !under_nohup {
            let _ = flag::register_conditional_default(libc::SIGHUP, self.has_nothing_to_save.clone());
            let _ = flag::register(libc::SIGHUP, self.is_terminal_closed.clone());
        }
    }

    /// Windows ends the process when this handler returns, and five seconds after the console closes in any case.
    #[cfg(windows)]
    #[allow(unsafe_code)]
    fn watch_terminal(&self) {
        use windows_sys::Win32::System::Console::{CTRL_CLOSE_EVENT, SetConsoleCtrlHandler};
        static FLAGS: std::sync::OnceLock<[Arc<AtomicBool>; 2]> = std::sync::OnceLock::new();
        extern "system" fn on_event(event: u32) -> i32 {
            if let Some([stop, has_nothing_to_save]) = FLAGS.get().filter(|_| event == CTRL_CLOSE_EVENT) {
                stop.store(true, SeqCst);
                while !has_nothing_to_save.load(SeqCst) {
                    std::thread::park(); // until the main thread has saved, and ends the process
                }
            }
            0
        }
        FLAGS.get_or_init(|| [self.is_terminal_closed.clone(), self.has_nothing_to_save.clone()]);
        // SAFETY: the handler is a plain function, which the system calls on a thread of its own.
        unsafe { SetConsoleCtrlHandler(Some(on_event), 1) };
    }
}
