//! How long the job's own work takes between one access and the next.
//!
//! Plans have only the first steps to go by, and those are slow. So the timer pauses whenever the runtime may
//! stall the stream, and work that repeats, as in each layer, counts at its best time. A stream that has run
//! dry (emptied its queue) would be timed at the host's pace, so it is delayed to give the host
//! a *head start*.

mod times;

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxBuildHasher;

use crate::Stream;
use crate::backend::{Backend, Stopwatch};
use crate::order::ForeignStreams;
pub use times::Cost;
use times::{HEAD_START, Measurement};
pub(crate) use times::{Times, WorkKey};

/// The most laps (timed stretches between pauses) after timing is turned on, in case a pass never ends.
const MOST_LAPS: usize = 1 << 17;
/// The most head starts in a pass. They cost nothing where the host is the bottleneck anyway.
const MOST_HEAD_STARTS: u32 = 128;
/// For this long after the stream has run dry, its queue can't be full. After that the host may be blocked on
/// a full queue, so the host's time doesn't count.
const SHORT_QUEUE: Duration = Duration::from_millis(20);

type Laps = Vec<Box<dyn Stopwatch>>;

pub(crate) struct Timer {
    backend: Arc<dyn Backend>,
    /// Foreign streams are not timed, since one may be destroyed before a lap ends.
    foreign: Arc<ForeignStreams>,
    /// The hashes of the last three named marks, and how many unnamed marks have come since.
    named: [u64; 3],
    unnamed: u32,
    /// A hash of the operators that have run since the latest mark, if the owner tells of them.
    pub operators: u64,
    /// How many results have gone unwatched since the latest mark, and so make no marks. The count tells a
    /// long stretch of unwatched layers from the short work between the same two sites.
    pub unwatched: u32,
    /// Whether the latest access was a fetch, not a save. It tells a checkpoint's recomputation from the
    /// forward, which makes the same marks.
    pub is_backward: bool,
    /// The work that the latest mark ended.
    pub latest: WorkKey,
    /// The stream of the latest mark, while timing.
    stream: Option<Stream>,
    laps_left: usize,
    running: Option<Box<dyn Stopwatch>>,
    /// The stopwatches of the current piece of work, one for each stretch between pauses.
    laps: Laps,
    /// The host's seconds in those laps, or infinity if they don't count.
    host: f64,
    /// On the host's clock: when the latest lap began, and when the stream last ran dry.
    began: Duration,
    ran_dry: Option<Duration>,
    wants_head_start: bool,
    head_starts_left: u32,
    /// How often timing has been turned on or off, which numbers the passes.
    pass: u64,
    /// The pieces of work whose laps have not been read yet, and so lack the device's time.
    unread: VecDeque<(Measurement, Laps)>,
    pub times: Times,
}

impl Timer {
    pub fn new(backend: Arc<dyn Backend>, foreign: Arc<ForeignStreams>) -> Self {
        let (named, latest, running, laps, unread, times) = Default::default();
        let (unnamed, stream, laps_left, pass) = Default::default();
        let (is_backward, host, began, ran_dry, wants_head_start, head_starts_left) =
            Default::default();
        Self {
            operators: 0,
            unwatched: 0,
            is_backward,
            host,
            began,
            ran_dry,
            wants_head_start,
            head_starts_left,
            backend,
            foreign,
            named,
            unnamed,
            latest,
            stream,
            laps_left,
            running,
            laps,
            unread,
            times,
            pass,
        }
    }

    /// Times the work from the next mark on, or none from now on.
    pub fn set(&mut self, is_on: bool) {
        self.laps_left = if is_on { MOST_LAPS } else { 0 };
        (self.head_starts_left, self.pass) = (MOST_HEAD_STARTS, self.pass + 1);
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
        let between = (std::mem::take(&mut self.operators), std::mem::take(&mut self.unwatched));
        let before = (self.named, self.unnamed, between);
        match name {
            Some(name) => {
                self.named = [self.named[1], self.named[2], FxBuildHasher.hash_one(name)];
                self.unnamed = 0;
            }
            None => self.unnamed = self.unnamed.wrapping_add(1),
        }
        self.latest = WorkKey(FxBuildHasher.hash_one((
            before,
            self.named[2],
            self.unnamed,
            self.is_backward,
        )));
        self.pause();
        let cost = Cost { device: 0.0, host: std::mem::take(&mut self.host) };
        if self.stream.is_some() {
            let measurement = Measurement { work: self.latest, pass: self.pass, cost };
            self.unread.push_back((measurement, std::mem::take(&mut self.laps)));
        }
        self.stream = (self.laps_left > 0 && !self.foreign.has(stream)).then_some(stream);
    }

    #[inline]
    pub fn pause(&mut self) {
        if let Some(lap) = self.running.take() {
            self.end_lap(lap);
        }
    }

    /// Pauses without counting a lap, since no work has been queued since it resumed.
    pub fn take_back_resume(&mut self) {
        self.running = None;
    }

    fn end_lap(&mut self, mut lap: Box<dyn Stopwatch>) {
        if let Some(now) = self.backend.host_clock() {
            self.wants_head_start = lap.has_begun();
            self.ran_dry = self.wants_head_start.then_some(now).or(self.ran_dry);
            let counts = self.ran_dry.is_some_and(|then| now - then < SHORT_QUEUE);
            self.host += if counts { (now - self.began).as_secs_f64() } else { f64::INFINITY };
        }
        lap.stop();
        self.laps.push(lap);
    }

    #[inline]
    pub fn resume(&mut self) {
        if let Some(stream) = self.stream
            && self.running.is_none()
        {
            if std::mem::take(&mut self.wants_head_start) && self.head_starts_left > 0 {
                self.head_starts_left -= 1;
                // A failure only makes the time rougher.
                _ = self.backend.pause(stream, HEAD_START);
            }
            self.running = self.backend.stopwatch(stream).filter(|_| self.laps_left > 0);
            self.began = self.backend.host_clock().unwrap_or_default();
            self.laps_left = self.laps_left.saturating_sub(1);
            if self.running.is_none() {
                self.set(false);
            }
        }
    }

    /// Reads the stopwatches of the work that has finished, and adds their times to `times`.
    pub fn read(&mut self) {
        let mut finished = Vec::new();
        while let Some((it, laps)) = self.unread.front()
            && let Some(device) = laps.iter().map(|lap| lap.seconds()).sum::<Option<f64>>()
        {
            finished.push(Measurement { cost: Cost { device, ..it.cost }, ..*it });
            self.unread.pop_front();
        }
        self.times.add(&finished);
    }
}
