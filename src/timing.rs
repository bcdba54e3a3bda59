//! How long the job's own work takes between one access and the next.
//!
//! The first steps are all there is to go by, and they are slow. So the watch stops whenever the
//! runtime may hold the stream up, and work that repeats, as in each layer, counts at its best time.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::Stream;
use crate::backend::{Backend, Stopwatch};

/// Bounds what one spell of timing costs a job whose passes never end.
const MOST_LAPS: usize = 1 << 17;

/// What was done between two marks. Equal ones had the same marks before and after them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Work(u64);

type Laps = Vec<Box<dyn Stopwatch>>;

pub(crate) struct Timer {
    backend: Arc<dyn Backend>,
    /// The latest marks that tell work apart, and how many others have come since.
    named: [u64; 3],
    unnamed: u32,
    /// The work that the latest mark ended.
    pub latest: Work,
    /// The stream of the latest mark, while timing.
    stream: Option<Stream>,
    laps_left: usize,
    running: Option<Box<dyn Stopwatch>>,
    /// Those of the current work.
    laps: Laps,
    unread: VecDeque<(Work, Laps)>,
    best: FxHashMap<Work, f64>,
    /// It changes when a time might.
    pub edition: u64,
}

impl Timer {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        let (named, latest, running, laps, unread, best) = Default::default();
        let (unnamed, stream, laps_left, edition) = Default::default();
        Self {
            backend,
            named,
            unnamed,
            latest,
            stream,
            laps_left,
            running,
            laps,
            unread,
            best,
            edition,
        }
    }

    /// Times the work from the next mark on, or none from now on.
    pub fn set(&mut self, is_on: bool) {
        self.laps_left = if is_on { MOST_LAPS } else { 0 };
        if !is_on {
            (self.stream, self.running) = (None, None);
            self.laps.clear();
        }
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Ends one piece of work and pauses before the next, which is on `stream`.
    pub fn mark(&mut self, name: Option<impl Hash>, stream: Stream) {
        let before = (self.named, self.unnamed);
        match name {
            Some(name) => {
                self.named = [self.named[1], self.named[2], FxBuildHasher.hash_one(name)];
                self.unnamed = 0;
            }
            None => self.unnamed = self.unnamed.wrapping_add(1),
        }
        self.latest = Work(FxBuildHasher.hash_one((before, self.named[2], self.unnamed)));
        self.pause();
        if self.stream.is_some() {
            self.unread.push_back((self.latest, std::mem::take(&mut self.laps)));
        }
        self.stream = (self.laps_left > 0).then_some(stream);
    }

    #[inline]
    pub fn pause(&mut self) {
        if let Some(mut lap) = self.running.take() {
            lap.stop();
            self.laps.push(lap);
        }
    }

    #[inline]
    pub fn resume(&mut self) {
        if let Some(stream) = self.stream
            && self.running.is_none()
        {
            self.running = self.backend.stopwatch(stream).filter(|_| self.laps_left > 0);
            self.laps_left = self.laps_left.saturating_sub(1);
            if self.running.is_none() {
                self.set(false);
            }
        }
    }

    /// Takes in the times of the work that has finished.
    pub fn read(&mut self) {
        while let Some((work, laps)) = self.unread.front()
            && let Some(seconds) = laps.iter().map(|lap| lap.seconds()).sum::<Option<f64>>()
        {
            let best = self.best.entry(*work).or_insert(seconds);
            *best = best.min(seconds);
            self.unread.pop_front();
            self.edition += 1;
        }
    }

    pub fn seconds(&self, work: Work) -> Option<f64> {
        self.best.get(&work).copied()
    }
}
