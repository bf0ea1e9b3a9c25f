//! The commands that wait for the engine. Work looks among them for a reason to stop.

use crate::app::Command;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};

/// Clones share it.
#[derive(Clone, Default)]
pub struct Inbox(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    commands: VecDeque<Command>,
    waker: Option<Waker>,
    is_closed: bool,
}

impl Inbox {
    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut Contents)) {
        let mut contents = self.contents();
        change(&mut contents);
        let waker = contents.waker.take();
        drop(contents);
        waker.into_iter().for_each(Waker::wake);
    }

    pub fn push(&self, command: Command) {
        self.change(|contents| contents.commands.push_back(command));
    }

    /// The interface has gone.
    pub fn close(&self) {
        self.change(|contents| contents.is_closed = true);
    }

    pub(super) fn is_closed(&self) -> bool {
        self.contents().is_closed
    }

    /// Once it is closed, that counts as any command.
    pub(super) fn has(&self, is_wanted: impl Fn(&Command) -> bool) -> bool {
        let contents = self.contents();
        contents.is_closed || contents.commands.iter().any(is_wanted)
    }

    pub(super) fn take(&self) -> Option<Command> {
        self.contents().commands.pop_front()
    }

    /// Until it has a command, or is closed.
    pub(super) async fn wait(&self) {
        std::future::poll_fn(|context| {
            let mut contents = self.contents();
            contents.waker = Some(context.waker().clone());
            if contents.commands.is_empty() && !contents.is_closed { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }
}
