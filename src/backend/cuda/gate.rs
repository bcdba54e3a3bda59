//! The gate: a word in pinned memory that our copy streams check between the pieces of a copy. They wait
//! while it is closed.
//!
//! A GPU's copy engine stays with one stream for as long as that stream has work. Each check lets the job's
//! own copies, such as that of `loss.item()`, go first. The driver also needs the device-to-host engine to
//! map pages, and would wait a millisecond for each page, so the gate holds our outbound stream meanwhile.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::Sender;
use cudarc::driver::sys;

use super::driver::{Context, handle};
use super::library::answer;
use super::pinned::PinnedWords;
use crate::backend::{self};
use crate::{Result, Stream, Tier};

/// A closed gate opens by itself after this long, in case the mapping call is waiting for the blocked
/// copies.
const LONGEST_CLOSURE: Duration = Duration::from_millis(50);
const OPEN: u64 = 0;
const CLOSED: u64 = 1;

pub(super) struct Gate {
    /// The outbound stream's word, and the inbound stream's, which always stays open.
    words: Arc<PinnedWords>,
    watchdog: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Gate {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let words = Arc::new(PinnedWords::new(context, 2)?);
        let (sender, closures) = crossbeam_channel::bounded(1);
        let watched = words.clone();
        let thread = backend::spawn("gate", move || {
            for () in closures {
                std::thread::sleep(LONGEST_CLOSURE);
                watched[0].store(OPEN, Ordering::SeqCst);
            }
        })?;
        Ok(Self { words, watchdog: Some((sender, thread)) })
    }

    /// Queues a check on a stream of copies to tier `to`. The context must be current.
    pub fn check(&self, stream: Stream, to: Tier) {
        let word = self.words[usize::from(to == Tier::Fast)].as_ptr() as u64;
        let equal = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_EQ as u32;
        // SAFETY: the word is pinned, and the streams are drained before it goes. A driver that
        // refuses the call costs only time.
        unsafe { answer!(cuStreamWaitValue32_v2(handle(stream), word, OPEN as u32, equal)) };
    }

    pub fn closed_for<T>(&self, work: impl FnOnce() -> T) -> T {
        self.words[0].store(CLOSED, Ordering::SeqCst);
        if let Some((sender, _)) = &self.watchdog {
            // If the channel is full, the watchdog is about to open the gate anyway.
            _ = sender.try_send(());
        }
        let outcome = work();
        self.words[0].store(OPEN, Ordering::SeqCst);
        outcome
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.watchdog.take() {
            drop(sender);
            _ = thread.join();
        }
    }
}
