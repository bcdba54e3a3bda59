//! Order between streams. A point in a stream costs no driver call until somebody waits for it.

mod foreign;

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::backend::{Backend, Event};
use crate::{Result, Stream};
pub(crate) use foreign::ForeignStreams;

/// Finished events are dropped once a stream has this many.
const KEPT_EVENTS: usize = 64;

/// A point in a stream: the first event recorded on it afterwards, by its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mark {
    pub stream: Stream,
    number: u64,
}

/// Points that must all be passed.
pub(crate) type Fence = SmallVec<[Mark; 2]>;

#[derive(Default)]
struct StreamEvents {
    /// The number of the first of `events`. All before it have finished.
    first: u64,
    events: VecDeque<Event>,
    /// For each other stream, the latest event that this one waits for.
    awaited: FxHashMap<Stream, u64>,
}

pub(crate) struct Order {
    backend: Arc<dyn Backend>,
    pub foreign: Arc<ForeignStreams>,
    timelines: FxHashMap<Stream, StreamEvents>,
}

impl Order {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        let foreign = Arc::new(ForeignStreams::new(backend.clone()));
        Self { backend, foreign, timelines: FxHashMap::default() }
    }

    /// An event after all the work now queued on `stream`.
    pub fn record(&self, stream: Stream) -> Result<Event> {
        self.backend.record(self.foreign.usable(stream)?)
    }

    /// A point at or after all the work now queued on `stream`.
    pub fn mark(&mut self, stream: Stream) -> Mark {
        let timeline = self.timelines.entry(stream).or_default();
        Mark { stream, number: timeline.first + timeline.events.len() as u64 }
    }

    /// Records an event now, so that the point covers no later work.
    pub fn seal(&mut self, stream: Stream) -> Result<Mark> {
        let (mark, event) = (self.mark(stream), self.record(stream)?);
        let timeline = self.timelines.entry(stream).or_default();
        timeline.events.push_back(event);
        while timeline.events.len() > KEPT_EVENTS && timeline.events[0].is_done()? {
            timeline.events.pop_front();
            timeline.first += 1;
        }
        Ok(mark)
    }

    /// As `seal`, for a caller that must not fail. If no event can be recorded,
    /// the point covers more work.
    pub fn seal_if_possible(&mut self, stream: Stream) -> Mark {
        self.seal(stream).unwrap_or_else(|_| self.mark(stream))
    }

    /// The event for `mark`, unless it is known to have finished.
    pub fn event(&mut self, mark: Mark) -> Result<Option<Event>> {
        let timeline = &self.timelines[&mark.stream];
        let Some(index) = mark.number.checked_sub(timeline.first) else { return Ok(None) };
        match timeline.events.get(index as usize) {
            Some(event) => Ok(Some(event.clone())),
            None => self.seal(mark.stream).and_then(|mark| self.event(mark)),
        }
    }

    /// The event that `stream` would have to wait for, unless it follows `mark` already.
    pub fn pending(&mut self, stream: Stream, mark: Mark) -> Result<Option<Event>> {
        let awaited = self.timelines.entry(stream).or_default().awaited.get(&mark.stream);
        if stream == mark.stream || awaited.is_some_and(|&number| number >= mark.number) {
            return Ok(None);
        }
        self.event(mark)
    }

    /// Makes later work on `stream` follow `fence`.
    pub fn wait(&mut self, stream: Stream, fence: &[Mark]) -> Result<()> {
        for &mark in fence {
            if let Some(event) = self.pending(stream, mark)? {
                event.hold_back(self.foreign.usable(stream)?)?;
                self.timelines.entry(stream).or_default().awaited.insert(mark.stream, mark.number);
            }
        }
        Ok(())
    }

    /// Makes later work on `stream` follow all that is now queued on `other`.
    pub fn follow(&mut self, stream: Stream, other: Stream) -> Result<()> {
        let mark = self.mark(other);
        self.wait(stream, &[mark])
    }

    pub fn is_done(&mut self, fence: &[Mark]) -> Result<bool> {
        for &mark in fence {
            if !self.event(mark)?.map_or(Ok(true), |event| event.is_done())? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Blocks the caller until all the work now queued on `stream` is done.
    pub fn drain(&mut self, stream: Stream) -> Result<()> {
        self.record(stream)?.synchronize()
    }

    /// Drains every stream that has been seen.
    pub fn drain_all(&mut self) -> Result<()> {
        let streams: Vec<Stream> = self.timelines.keys().copied().collect();
        streams.into_iter().try_for_each(|stream| self.drain(stream))
    }
}
