//! The host's end of the request and reply rings. `kernels/include/halomem/ring.cuh` is the other.
//!
//! Atomic operations don't work across the link, so each word has one writer. A *box* is a request word,
//! which the device writes, and a reply word, which the host writes. GPU threads take turns at a box, using
//! a lock in device memory. Requests are numbered within their box, and a reply repeats the number.
//!
//! The host answers boxes in any order, so a thread that gives up holds nobody back. Such a thread
//! overwrites its request with a cancellation, and the host takes back whatever it granted.
//!
//! A free that finds no box in time goes into the *late queue*, whose places are written in turn by
//! the device and cleared by the host.

use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Reason;

#[cfg(test)]
mod model;

pub(super) const BOXES: usize = 1024;
/// Offsets of the words that follow the requests and replies. Word 0 is the *pulse*, the host's heartbeat.
const FAILURES: usize = 16;
const LATE_READ: usize = 1;
const HAS_SPARES: usize = FAILURES + 8;
const LATE: usize = FAILURES + 16;
/// The number of shared words, without the late queue.
pub(super) const WORDS: usize = 2 * BOXES + LATE;
const STOPPED: u64 = u64::MAX;
const VALUE: u64 = (1 << 52) - 1;
const TAKE_SLAB: u64 = 1;
const TAKE_BLOCK: u64 = 2;
pub(super) const GIVE_SLAB: u64 = 3;
const GIVE_BLOCK: u64 = 4;
const CANCEL: u64 = 5;
/// Flags in a failure's word: that there is a failure, and that it is about a free.
const REPORTED: u64 = 1 << 63;
const OF_A_FREE: u64 = 1 << 62;

/// An atomic word, or the model checker's stand-in for one.
pub(super) trait Word {
    fn read(&self) -> u64;
    fn write(&self, value: u64);
    fn take(&self) -> u64;
}

macro_rules! word {
    ($atomic:ty) => {
        impl Word for $atomic {
            fn read(&self) -> u64 {
                self.load(Ordering::Acquire)
            }
            fn write(&self, value: u64) {
                self.store(value, Ordering::Release);
            }
            fn take(&self) -> u64 {
                self.swap(0, Ordering::AcqRel)
            }
        }
    };
}
word!(AtomicU64);
#[cfg(test)]
word!(loom::sync::atomic::AtomicU64);

/// The two kinds of memory that the host hands out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unit {
    Slab,
    Block,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ask {
    /// An allocation, with the block's size.
    Take(Unit, u64),
    /// A free, with the offset from the heap's base.
    Give(Unit, u64),
    /// A cancellation, with what the cancelled request was granted, if anything.
    Cancel(Option<(Unit, u64)>),
    Unknown,
}

pub(super) struct RingRequest {
    index: usize,
    number: u8,
    pub ask: Ask,
}

pub(super) struct Ring<W> {
    words: Box<dyn Deref<Target = [W]> + Send + Sync>,
    /// For each box, the number of its latest request and what that was granted.
    latest: Vec<(u8, Option<(Unit, u64)>)>,
    pulse: u64,
    late_read: u64,
}

impl<W: Word> Ring<W> {
    pub fn new(words: Box<dyn Deref<Target = [W]> + Send + Sync>, boxes: usize) -> Self {
        Self { words, latest: vec![(0, None); boxes], pulse: 0, late_read: 0 }
    }

    pub fn address(&self) -> u64 {
        self.words.as_ptr() as u64
    }

    /// The new requests, with those that give memory back first. Each must be answered before the
    /// next call.
    pub fn collect(&mut self) -> Vec<RingRequest> {
        let mut batch = self.scan(|_| true);
        if batch.iter().any(|request| matches!(request.ask, Ask::Take(..))) {
            // Scan again for frees: one that was sent before these requests may be in a box that the scan
            // had passed.
            batch.extend(self.collect_frees());
            batch.sort_by_key(|request| matches!(request.ask, Ask::Take(..)));
        }
        batch
    }

    /// Whether no request has come in since the last were collected.
    pub fn is_quiet(&self) -> bool {
        self.words
            .iter()
            .zip(&self.latest)
            .all(|(word, latest)| (word.read() >> 56) as u8 == latest.0)
    }

    pub fn collect_frees(&mut self) -> Vec<RingRequest> {
        self.scan(|op| op == GIVE_SLAB || op == GIVE_BLOCK)
    }

    /// The next free in the late queue, with its offset.
    pub fn next_late(&mut self) -> Option<(Unit, u64)> {
        let after_boxes = &self.words[2 * self.latest.len()..];
        let queue = &after_boxes[LATE..];
        let place = &queue[self.late_read as usize % queue.len()];
        let word = Some(place.read()).filter(|&word| word != 0)?;
        place.write(0);
        self.late_read += 1;
        after_boxes[LATE_READ].write(self.late_read);
        Some((if word >> 52 == GIVE_SLAB { Unit::Slab } else { Unit::Block }, word & VALUE))
    }

    /// The word that the device sets when it gets a spare slab and had none.
    pub fn has_spares(&self) -> &W {
        &self.words[2 * self.latest.len() + HAS_SPARES]
    }

    fn scan(&mut self, wanted: impl Fn(u64) -> bool) -> Vec<RingRequest> {
        let mut batch = Vec::new();
        for (index, (word, latest)) in self.words.iter().zip(&mut self.latest).enumerate() {
            let word = word.read();
            let (number, op, value) = ((word >> 56) as u8, word >> 52 & 15, word & VALUE);
            if number == latest.0 || !wanted(op) {
                continue;
            }
            let (before, granted) = std::mem::replace(latest, (number, None));
            let ask = match op {
                TAKE_SLAB => Ask::Take(Unit::Slab, value),
                TAKE_BLOCK => Ask::Take(Unit::Block, value),
                GIVE_SLAB => Ask::Give(Unit::Slab, value),
                GIVE_BLOCK => Ask::Give(Unit::Block, value),
                // If the host never saw the cancelled request, then `granted` is an earlier request's, and
                // stays.
                CANCEL => Ask::Cancel(granted.filter(|_| before.wrapping_add(1) == number)),
                _ => Ask::Unknown,
            };
            batch.push(RingRequest { index, number, ask });
        }
        batch
    }

    /// Answers with an offset, or with a reason.
    pub fn answer(&mut self, request: RingRequest, outcome: Result<u64, Reason>) {
        if let (Ask::Take(unit, _), Ok(offset)) = (request.ask, outcome) {
            self.latest[request.index].1 = Some((unit, offset));
        }
        let body = outcome.unwrap_or_else(|reason| (reason as u64) << 52);
        self.words[self.latest.len() + request.index].write(u64::from(request.number) << 56 | body);
    }

    /// Shows the device that the service is alive.
    pub fn beat(&mut self) {
        self.pulse = self.pulse.saturating_add(1);
        self.words[2 * self.latest.len()].write(self.pulse);
    }

    pub fn stop(&mut self) {
        self.pulse = STOPPED;
        self.beat();
    }

    pub fn has_stopped(&self) -> bool {
        self.pulse == STOPPED
    }

    /// Notes a wrong free whose caller isn't waiting to hear of it.
    pub fn report_free(&self, reason: Reason, address: u64) {
        self.failure(reason).write(address | REPORTED | OF_A_FREE);
    }

    /// What the latest failure of this kind was about, and whether it was a free.
    pub fn take_failure(&self, reason: Reason) -> Option<(u64, bool)> {
        let word = self.failure(reason).take();
        (word != 0).then_some((word & (OF_A_FREE - 1), word & OF_A_FREE != 0))
    }

    fn failure(&self, reason: Reason) -> &W {
        &self.words[2 * self.latest.len() + FAILURES + reason as usize]
    }
}
