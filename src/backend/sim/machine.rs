//! The simulated machine: frames of real bytes, a page table, and streams with vector clocks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::backend::peering::ExportedPage;
use crate::units::Span;
use crate::{Addr, Bytes, Error, Result, Stream};

/// A moment: its virtual time, and how many operations of each stream are known to precede it.
#[derive(Clone, Debug, Default)]
pub(super) struct VectorClock {
    pub time: Duration,
    counts: Vec<u64>,
}

impl VectorClock {
    pub fn join(&mut self, other: &Self) {
        self.time = self.time.max(other.time);
        self.counts.resize(self.counts.len().max(other.counts.len()), 0);
        for (mine, theirs) in self.counts.iter_mut().zip(&other.counts) {
            *mine = (*mine).max(*theirs);
        }
    }

    fn follows(&self, access: &Access) -> bool {
        self.counts.get(access.stream).is_some_and(|&count| count >= access.count)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Read,
    Write,
    /// A read that may race with a later write without that being a fault.
    Peek,
}

struct Access {
    bytes: Range<usize>,
    /// The start of the mapping that it went through.
    through: Addr,
    stream: usize,
    count: u64,
    mode: Mode,
}

/// Physical memory: one page, or one pinned range.
struct Frame {
    bytes: Vec<u8>,
    accesses: Vec<Access>,
    mappings: usize,
    /// The GPU that mapped it. `None` for memory that every GPU reaches.
    owner: Option<u32>,
}

#[derive(Default)]
pub(super) struct Machine {
    pub host: VectorClock,
    streams: Vec<VectorClock>,
    /// The GPU of each stream.
    pub stream_owners: Vec<u32>,
    pub destroyed: Vec<Stream>,
    pub gpus: Gpus,
    frames: FxHashMap<Addr, Frame>,
    /// Each mapping's frame, which is named by the address where it was first mapped.
    page_table: BTreeMap<Addr, Addr>,
    next_address: u64,
    pub faults: Vec<String>,
}

impl Machine {
    pub fn add_stream(&mut self, gpu: u32) -> Stream {
        self.stream_owners.push(gpu);
        self.streams.push(VectorClock::default());
        Stream(self.streams.len() as u64 - 1)
    }

    /// The end of what is queued on `stream`. Work queued now also follows what the host has seen.
    pub fn tail(&mut self, stream: Stream) -> Result<&mut VectorClock> {
        let tail = self.streams.get_mut(stream.0 as usize);
        let tail = tail.ok_or_else(|| Error::backend("sim", "no such stream"))?;
        tail.join(&self.host);
        Ok(tail)
    }

    /// Queues an operation. The accesses that follow belong to it.
    pub fn begin(&mut self, stream: Stream, time: Duration) -> Result<()> {
        let index = stream.0 as usize;
        let tail = self.tail(stream)?;
        tail.counts.resize(tail.counts.len().max(index + 1), 0);
        tail.counts[index] += 1;
        tail.time += time;
        Ok(())
    }

    pub fn end_of_all(&self) -> VectorClock {
        let mut end = self.host.clone();
        self.streams.iter().for_each(|tail| end.join(tail));
        end
    }

    pub fn drain(&mut self) {
        self.host = self.end_of_all();
    }

    pub fn addresses(&mut self, len: Bytes, align: Bytes) -> Addr {
        let start = (self.next_address + 1).next_multiple_of(align.0);
        self.next_address = start + len.0;
        Addr(start)
    }

    pub fn create(&mut self, span: Span, owner: Option<u32>) {
        let bytes = vec![0xa5; span.len.usize()];
        let frame = Frame { bytes, accesses: vec![], mappings: 1, owner };
        self.frames.insert(span.start, frame);
        self.page_table.insert(span.start, span.start);
    }

    pub fn owner_at(&self, addr: Addr) -> Option<u32> {
        self.frames[self.page_table.range(..=addr).next_back()?.1].owner
    }

    /// The mappings that `span` lies in, each with the name of its frame.
    pub fn mappings_over(&self, span: Span) -> Vec<(Span, Addr)> {
        let first = self.page_table.range(..=span.start).next_back().map_or(span.start, |it| *it.0);
        let len = |frame| Bytes(self.frames[frame].bytes.len() as u64);
        let mappings = self.page_table.range(first..span.end());
        mappings.map(|(&at, frame)| (Span::new(at, len(frame)), *frame)).collect()
    }

    pub fn alias(&mut self, at: Addr, frame: Addr) -> Result<()> {
        let Some(shared) = self.frames.get_mut(&frame) else {
            return Err(self.fault(format!("{frame:x?} is remapped but not committed")));
        };
        shared.mappings += 1;
        self.page_table.insert(at, frame);
        Ok(())
    }

    /// Removes the mappings that start in `span`. The host must have seen their accesses finish.
    pub fn unmap(&mut self, span: Span) -> Result<()> {
        let mappings: Vec<_> = self
            .page_table
            .range(span.start..span.end())
            .map(|(&at, &frame)| (at, frame))
            .collect();
        for (at, name) in mappings {
            let frame = self.frames.get_mut(&name).expect("a mapping has a frame");
            if frame
                .accesses
                .iter()
                .any(|a| (a.through == at || at == name) && !self.host.follows(a))
            {
                return Err(self.fault(format!("{at:x?} is unmapped while a stream may use it")));
            }
            if at == name && frame.mappings > 1 {
                return Err(self.fault(format!("{at:x?} is released while it is remapped")));
            }
            frame.mappings -= 1;
            if at == name {
                self.frames.remove(&name);
                self.gpus.exported.remove(&name);
            }
            self.page_table.remove(&at);
        }
        Ok(())
    }

    /// Checks one access of the current operation for races, and shows `visit` its bytes in order.
    pub fn access(
        &mut self,
        mut span: Span,
        stream: Stream,
        mode: Mode,
        mut visit: impl FnMut(&mut [u8]),
    ) -> Result<()> {
        let (stream, writes) = (stream.0 as usize, mode == Mode::Write);
        while span.len > Bytes::ZERO {
            let mapping = self.page_table.range(..=span.start).next_back();
            let found = mapping.and_then(|(&through, name)| {
                let (frame, offset) = (self.frames.get_mut(name)?, (span.start - through).usize());
                let bytes = offset..frame.bytes.len().min(offset + span.len.usize());
                (!bytes.is_empty()).then_some((through, frame, bytes))
            });
            let Some((through, frame, bytes)) = found else {
                return Err(self.fault(format!("stream {stream} touches unmapped {span:x?}")));
            };
            let now = &self.streams[stream];
            let overlaps = |a: &Access| a.bytes.start < bytes.end && bytes.start < a.bytes.end;
            let rival = frame.accesses.iter().find(|a| {
                overlaps(a)
                    && (a.mode == Mode::Write || (writes && a.mode == Mode::Read))
                    && !now.follows(a)
            });
            if let Some(&Access { stream: rival, .. }) = rival {
                let race = format!("streams {rival} and {stream} race on {span:x?}");
                return Err(self.fault(race));
            }
            // Forget finished accesses, and those that this write covers and follows: whatever races with
            // one of those also races with this write.
            let covered = |a: &Access| {
                a.through == through && bytes.start <= a.bytes.start && a.bytes.end <= bytes.end
            };
            frame
                .accesses
                .retain(|a| !(self.host.follows(a) || (writes && covered(a) && now.follows(a))));
            visit(&mut frame.bytes[bytes.clone()]);
            span = span.skip(Bytes(bytes.len() as u64));
            frame.accesses.push(Access { bytes, through, stream, count: now.counts[stream], mode });
        }
        Ok(())
    }

    pub fn fault(&mut self, what: String) -> Error {
        self.faults.push(what.clone());
        Error::backend("sim", what)
    }
}

pub(super) struct Gpu {
    pub default_stream: usize,
    /// Whether it and the other such GPUs can reach each other's memory.
    pub is_linked: bool,
    /// The ordinals that may use its memory.
    pub granted: Vec<u32>,
}

#[derive(Default)]
pub(super) struct Gpus {
    pub all: Vec<Gpu>,
    /// The exported pages, by the address that names their frame.
    pub exported: FxHashMap<Addr, Arc<ExportedPage>>,
}
