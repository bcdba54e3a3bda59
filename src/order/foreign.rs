//! Streams that another library made, and may destroy without notice.
//!
//! Such a stream is known to exist only while it is the calling thread's current one, or its call's
//! argument. At any other time a stream of ours, the *stand-in*, takes its place. The stand-in waits for all
//! work on the device if the foreign stream has been given any, and the foreign stream waits for the stand-in
//! at its next use. All foreign streams share one stand-in, so we make only one however many the job makes.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::backend::Backend;
use crate::{Result, Stream};

/// Whether a stream is the calling thread's current one. It is called under the runtime's lock.
pub(crate) type IsCurrent = Box<dyn Fn() -> bool + Send>;

thread_local! {
    /// The stream that this thread's running call was given.
    static GIVEN: Cell<Option<Stream>> = const { Cell::new(None) };
}

struct Foreign {
    is_current: IsCurrent,
    /// Whether this stream may have work that the stand-in has not waited for.
    is_ahead: bool,
    /// Whether the stand-in may have been given waits that this stream has yet to catch up with.
    is_behind: bool,
}

pub(crate) struct ForeignStreams {
    backend: Arc<dyn Backend>,
    has_any: AtomicBool,
    /// The stand-in is created at its first use, which is never during a graph's capture.
    stand_in: OnceLock<Stream>,
    all: Mutex<FxHashMap<Stream, Foreign>>,
}

impl ForeignStreams {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self { backend, has_any: false.into(), stand_in: OnceLock::new(), all: Mutex::default() }
    }

    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Acquire)
    }

    pub fn has(&self, stream: Stream) -> bool {
        self.has_any() && self.all.lock().contains_key(&stream)
    }

    /// Registers a foreign stream. Its handle stays foreign for good, even if the driver reuses it.
    pub fn add(&self, stream: Stream, is_current: IsCurrent) {
        let foreign = Foreign { is_current, is_ahead: true, is_behind: false };
        self.all.lock().entry(stream).or_insert(foreign);
        self.has_any.store(true, Ordering::Release);
    }

    /// Prepares a stream that is known to exist for more work.
    #[inline]
    pub fn enter(&self, stream: Stream) -> Result<()> {
        self.with(stream, |foreign| self.catch_up(stream, foreign)).unwrap_or(Ok(()))
    }

    /// Runs a call that was given `stream`, which its caller may destroy afterwards.
    pub fn during<T>(&self, stream: Stream, call: impl FnOnce() -> Result<T>) -> Result<T> {
        if stream != Stream::DEFAULT && !self.has(stream) {
            self.add(stream, Box::new(move || GIVEN.get() == Some(stream)));
        }
        GIVEN.set(Some(stream));
        let outcome = self.enter(stream).and_then(|()| call());
        GIVEN.set(None);
        outcome
    }

    /// Says that a stream, which may be gone by now, may have been given work unseen.
    #[inline]
    pub fn assume_work(&self, stream: Stream) {
        self.with(stream, |foreign| foreign.is_ahead = true);
    }

    /// The stream to pass to the driver to record an event or wait on `stream`: itself, or the stand-in.
    #[inline]
    pub fn usable(&self, stream: Stream) -> Result<Stream> {
        let choose = |foreign: &mut Foreign| {
            if (foreign.is_current)() {
                return self.catch_up(stream, foreign).map(|()| stream);
            }
            let made = self.stand_in.get().copied();
            let stand_in = made.map_or_else(|| self.backend.create_stream(), Ok)?;
            self.stand_in.get_or_init(|| stand_in);
            if foreign.is_ahead {
                self.backend.record_all(stream)?.hold_back(stand_in)?;
            }
            (foreign.is_ahead, foreign.is_behind) = (false, true);
            Ok(stand_in)
        };
        self.with(stream, choose).unwrap_or(Ok(stream))
    }

    /// Says that the device is idle, so that no stream has anything to wait for.
    pub fn note_idle(&self) {
        self.all.lock().values_mut().for_each(|foreign| foreign.is_behind = false);
    }

    fn catch_up(&self, stream: Stream, foreign: &mut Foreign) -> Result<()> {
        if let Some(&stand_in) = self.stand_in.get().filter(|_| foreign.is_behind) {
            self.backend.record(stand_in)?.hold_back(stream)?;
        }
        (foreign.is_ahead, foreign.is_behind) = (true, false);
        Ok(())
    }

    #[inline]
    fn with<T>(&self, stream: Stream, work: impl FnOnce(&mut Foreign) -> T) -> Option<T> {
        self.has_any().then(|| self.all.lock().get_mut(&stream).map(work)).flatten()
    }
}
