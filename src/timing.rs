//! How long the job's own work takes between one access and the next.
//!
//! The first steps are all there is to go by, and they are slow. So the watch stops whenever the
//! runtime may hold the stream up, and work that repeats, as in each layer, counts at its best time.
//! A stream that has caught up with the host would be timed at the host's pace, so it is held back.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::Stream;
use crate::backend::{Backend, Stopwatch};
use crate::order::ForeignStreams;

/// The most laps in one spell of timing, in case the job's passes never end.
const MOST_LAPS: usize = 1 << 17;
/// How long a stream that has run dry is held back, and how often in a pass at most. That costs
/// nothing where the host is the slower anyway.
const HEAD_START: Duration = Duration::from_millis(3);
const MOST_HEAD_STARTS: u32 = 128;
/// For this long after the stream has run dry, its queue is too short to be full. Later the host
/// may be waiting for room there, so its time doesn't count.
const SHORT_QUEUE: Duration = Duration::from_millis(20);
/// What the host's pace in one pass weighs a pass later.
const HOST_DECAY: f64 = 0.25;

/// The seconds that some work takes the device to do, and the host to queue.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    pub device: f64,
    pub host: f64,
}

impl Cost {
    /// The smaller of each time.
    pub(crate) fn min(self, other: Self) -> Self {
        Self { device: self.device.min(other.device), host: self.host.min(other.host) }
    }

    /// The host's time in a measurement. Any beyond a head start was spent waiting for earlier work.
    fn host_time(self) -> f64 {
        let most = self.device + HEAD_START.as_secs_f64();
        if self.host.is_finite() { self.host.min(most) } else { 0.0 }
    }
}

/// Identifies the work between two marks. Equal values had the same marks before and after them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Work(u64);

type Laps = Vec<Box<dyn Stopwatch>>;

pub(crate) struct Timer {
    backend: Arc<dyn Backend>,
    /// These are not timed, since one may be gone by the end of a lap.
    foreign: Arc<ForeignStreams>,
    /// The latest marks that tell work apart, and how many others have come since.
    named: [u64; 3],
    unnamed: u32,
    /// A hash of the operators that have run since the latest mark, if the owner tells of them.
    pub operators: u64,
    /// Whether the latest activation was fetched. A checkpoint makes a forward's marks in backward.
    pub is_backward: bool,
    /// The work that the latest mark ended.
    pub latest: Work,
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
    /// The pieces of work whose laps have not been read yet, each with the host's seconds.
    unread: VecDeque<(Work, Laps, f64)>,
    best: FxHashMap<Work, Cost>,
    /// The host's seconds in the recent laps, and what they would have been at each one's best.
    host_sums: (f64, f64),
    /// Bumped whenever a new measurement is read, since that could change a time.
    pub edition: u64,
}

impl Timer {
    pub fn new(backend: Arc<dyn Backend>, foreign: Arc<ForeignStreams>) -> Self {
        let (named, latest, running, laps, unread, best) = Default::default();
        let (unnamed, stream, laps_left, edition) = Default::default();
        let (is_backward, host, began, ran_dry, wants_head_start, head_starts_left) =
            Default::default();
        Self {
            operators: 0,
            host_sums: (0.0, 0.0),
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
            best,
            edition,
        }
    }

    /// Times the work from the next mark on, or none from now on.
    pub fn set(&mut self, is_on: bool) {
        self.laps_left = if is_on { MOST_LAPS } else { 0 };
        self.head_starts_left = MOST_HEAD_STARTS;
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
        let before = (self.named, self.unnamed, std::mem::take(&mut self.operators));
        match name {
            Some(name) => {
                self.named = [self.named[1], self.named[2], FxBuildHasher.hash_one(name)];
                self.unnamed = 0;
            }
            None => self.unnamed = self.unnamed.wrapping_add(1),
        }
        self.latest =
            Work(FxBuildHasher.hash_one((before, self.named[2], self.unnamed, self.is_backward)));
        self.pause();
        let host = std::mem::take(&mut self.host);
        if self.stream.is_some() {
            self.unread.push_back((self.latest, std::mem::take(&mut self.laps), host));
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

    /// Takes in the times of the work that has finished.
    pub fn read(&mut self) {
        let mut decay = HOST_DECAY;
        while let Some((work, laps, host)) = self.unread.front()
            && let Some(device) = laps.iter().map(|lap| lap.seconds()).sum::<Option<f64>>()
        {
            let cost = Cost { device, host: *host };
            let best = self.best.entry(*work).or_insert(cost);
            *best = best.min(cost);
            if host.is_finite() {
                let (weight, (all, least)) = (std::mem::replace(&mut decay, 1.0), self.host_sums);
                self.host_sums =
                    (all * weight + cost.host_time(), least * weight + best.host_time());
            }
            self.unread.pop_front();
            self.edition += 1;
        }
    }

    pub fn cost(&self, work: Work) -> Option<Cost> {
        self.best.get(&work).map(|best| Cost { host: best.host_time(), ..*best })
    }

    /// How many times longer than at its best the host has taken of late.
    pub fn host_pace(&self) -> f64 {
        let (all, least) = self.host_sums;
        if least > 0.0 { (all / least).max(1.0) } else { 1.0 }
    }
}
