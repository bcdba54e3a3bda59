//! The snapshots that `torch.cuda.memory._dump_snapshot` writes.
//!
//! A snapshot's history often starts in mid-run. The objects that were alive by then are inferred: those
//! that the history frees without allocating, and the blocks of the final state that it never mentions.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::pickle::{Pickle, Value};
use crate::Bytes;
use crate::trace::builder::{Addresses, Builder};
use crate::trace::stacks::{DEEPEST_STACK, FrameId, LONGEST_NAME, StackId, source_frame};
use crate::trace::{Action, Damage, Refusal, Trace};

const MOST_DEVICES: usize = 64;

/// An allocation or a free in the history, or a block of the final state.
struct Entry {
    source: Value,
    allocates: bool,
    address: i64,
    size: Bytes,
    stream: u64,
    micros: i64,
}

struct Importer<'a> {
    pickle: &'a Pickle<'a>,
    builder: Builder,
    live: Addresses<i64>,
    frames: FxHashMap<Value, FrameId>,
    stacks: FxHashMap<Value, StackId>,
}

/// Reads the trace of the `wanted` GPU, if the snapshot has it.
pub(super) fn read(bytes: &[u8], wanted: Option<u32>) -> Result<Trace, Damage> {
    let pickle = &Pickle::parse(bytes)?;
    let segments = pickle.list(pickle.root, "segments").ok_or_else(|| {
        Damage::Offset(0, "this pickle has no \"segments\", so it is no memory snapshot".into())
    })?;
    let histories = pickle.list(pickle.root, "device_traces").unwrap_or_default();
    let history = |device: u32| histories.get(device as usize).and_then(|&it| pickle.items(it));
    let history = |device| history(device).unwrap_or_default();
    let of_segment = |&segment| u32::try_from(pickle.int(segment, "device").unwrap_or(0)).ok();
    let mut devices: BTreeSet<u32> = segments.iter().filter_map(of_segment).collect();
    devices.extend((0..histories.len() as u32).filter(|&device| !history(device).is_empty()));
    if devices.len() > MOST_DEVICES {
        return Err(Damage::Offset(0, format!("a snapshot has at most {MOST_DEVICES} devices")));
    }

    let (mut peaks, mut refusals, mut chosen) = (Vec::new(), Vec::new(), None);
    for &device in &devices {
        let mut trace = read_device(pickle, segments, history(device), device.into())?;
        let refused =
            history(device).iter().rfind(|&&it| pickle.text(it, "action", 8) == Some("oom"));
        (trace.device, trace.refusal) = (Some(device), refused.map(|&it| refusal(pickle, it)));
        peaks.push((device, trace.peak));
        refusals.extend(trace.refusal.as_ref().map(|it| describe(device, it)));
        let refused_at = refused.map(|&event| pickle.int(event, "time_us"));
        let rank = (wanted == Some(device), refused_at, trace.peak);
        if chosen.as_ref().is_none_or(|(best, _)| rank > *best) {
            chosen = Some((rank, trace));
        }
    }
    let mut trace = chosen.map_or_else(|| read_device(pickle, segments, &[], 0), |it| Ok(it.1))?;
    if let Some(device) = trace.device.filter(|_| peaks.len() > 1) {
        let all: Vec<_> = peaks.iter().map(|(it, peak)| format!("cuda:{it} {peak}")).collect();
        let note = format!(
            "this is cuda:{device}; --device picks another. Their peaks: {}",
            all.join(", ")
        );
        trace.notes.push(note);
    }
    trace.notes.extend(refusals);
    Ok(Trace { peaks, ..trace })
}

fn refusal(pickle: &Pickle<'_>, event: Value) -> Refusal {
    let size = |key| pickle.int(event, key).and_then(|it| u64::try_from(it).ok()).map(Bytes);
    let frames = pickle.list(event, "frames").unwrap_or_default().iter().take(DEEPEST_STACK);
    let line = frames.map(|&frame| frame_name(pickle, frame)).find(|name| name.contains(".py:"));
    Refusal { bytes: size("size").unwrap_or_default(), free_bytes: size("device_free"), line }
}

fn describe(device: u32, Refusal { bytes, free_bytes, line }: &Refusal) -> String {
    let free = free_bytes.map_or(String::new(), |free| format!(", with {free} free"));
    let line = line.as_ref().map_or(String::new(), |line| format!(" at {}", line.escape_debug()));
    format!("cuda:{device} ran out of memory: a request for {bytes}{line} failed{free}")
}

fn frame_name(pickle: &Pickle<'_>, frame: Value) -> String {
    let text = |key| pickle.text(frame, key, LONGEST_NAME).unwrap_or("");
    source_frame(text("filename"), pickle.int(frame, "line").unwrap_or(0), text("name"))
}

fn read_device(
    pickle: &Pickle<'_>,
    segments: &[Value],
    history: &[Value],
    device: i64,
) -> Result<Trace, Damage> {
    let (builder, live) = (Builder::new("PyTorch snapshot"), Addresses::new());
    let (frames, stacks) = Default::default();
    let mut importer = Importer { pickle, builder, live, frames, stacks };
    let note =
        history.is_empty().then(|| "the snapshot has no history, only its final state".into());
    importer.builder.trace.notes.extend(note);
    let history = importer.history(history)?;
    importer.inherit(&history, segments, device)?;

    let (began, mut steps) = (history.first().map_or(0, |it| it.micros), step_ends(pickle, device));
    for entry in &history {
        while steps.pop_if(|end| *end < entry.micros).is_some() {
            importer.builder.push(Action::Step, None, 0);
        }
        let nanos = entry.micros.saturating_sub(began).saturating_mul(1000).max(0);
        importer.builder.nanos = importer.builder.nanos.max(nanos as u64);
        importer.add(entry, false)?;
    }
    steps.iter().for_each(|_| importer.builder.push(Action::Step, None, 0));
    Ok(importer.live.finish(importer.builder))
}

/// When the optimizer's steps ended, latest first.
fn step_ends(pickle: &Pickle<'_>, device: i64) -> Vec<i64> {
    let ends_step = |&&note: &&Value| {
        pickle.text(note, "stage", 8) == Some("END")
            && pickle.text(note, "name", 15) == Some("Optimizer.step#")
            && pickle.int(note, "device").is_none_or(|other| other == device)
    };
    let notes = pickle.list(pickle.root, "external_annotations").unwrap_or_default();
    let mut ends: Vec<i64> =
        notes.iter().filter(ends_step).filter_map(|&note| pickle.int(note, "time_us")).collect();
    ends.sort_unstable_by(|a, b| b.cmp(a));
    ends
}

impl Importer<'_> {
    fn history(&self, events: &[Value]) -> Result<Vec<Entry>, Damage> {
        let mut entries = Vec::new();
        for &event in events {
            let allocates = match self.pickle.text(event, "action", 32) {
                Some("alloc") => true,
                Some("free_requested") => false,
                Some(_) => continue,
                None => return Err(self.lacks(event, "action")),
            };
            entries.push(Entry {
                source: event,
                allocates,
                address: self.pickle.int(event, "addr").ok_or_else(|| self.lacks(event, "addr"))?,
                size: self.size(event, "size")?,
                stream: self.pickle.int(event, "stream").unwrap_or(0) as u64,
                micros: self.pickle.int(event, "time_us").unwrap_or(0),
            });
        }
        Ok(entries)
    }

    fn inherit(
        &mut self,
        history: &[Entry],
        segments: &[Value],
        device: i64,
    ) -> Result<(), Damage> {
        let (pickle, mut mentioned) = (self.pickle, FxHashSet::default());
        let firsts = history.iter().filter(|entry| mentioned.insert(entry.address));
        let freed: Vec<&Entry> = firsts.filter(|entry| !entry.allocates).collect();
        // Visit each list of blocks once, since one that many segments share would take quadratic time.
        let mut seen = FxHashSet::default();
        for &segment in segments {
            let blocks =
                pickle.get(segment, "blocks").ok_or_else(|| self.lacks(segment, "blocks"))?;
            if pickle.int(segment, "device").unwrap_or(0) != device || !seen.insert(blocks) {
                continue;
            }
            let stream = pickle.int(segment, "stream").unwrap_or(0) as u64;
            // Older releases give a block no address.
            let mut next = pickle.int(segment, "address").unwrap_or(0);
            for &block in pickle.items(blocks).unwrap_or_default() {
                let (address, taken) =
                    (pickle.int(block, "address").unwrap_or(next), self.size(block, "size")?);
                next = address.wrapping_add(taken.0 as i64);
                if pickle.text(block, "state", 32) == Some("active_allocated")
                    && mentioned.insert(address)
                {
                    let size = self.size(block, "requested_size").unwrap_or(taken);
                    let entry =
                        Entry { source: block, allocates: true, address, size, stream, micros: 0 };
                    self.add(&entry, true)?;
                }
            }
        }
        freed.into_iter().try_for_each(|entry| self.add(entry, true))
    }

    fn add(&mut self, entry: &Entry, inherited: bool) -> Result<(), Damage> {
        // The frames of a free are not those of its allocation.
        let stack = if entry.allocates { self.stack(entry.source) } else { StackId::default() };
        let Self { builder, live, .. } = self;
        let added = builder.stream(entry.stream).and_then(|stream| {
            if !entry.allocates && !inherited {
                return live.free(builder, entry.address, stream);
            }
            let index = live.allocate(builder, entry.address, entry.size, stack, stream)?;
            builder.object(index).inherited = inherited;
            Ok(())
        });
        added.map_err(|problem| Damage::Offset(self.pickle.offset(entry.source), problem))
    }

    fn stack(&mut self, source: Value) -> StackId {
        let (pickle, stacks) = (self.pickle, &mut self.builder.trace.stacks);
        let list = pickle.get(source, "frames").unwrap_or(Value::Other);
        *self.stacks.entry(list).or_insert_with(|| {
            let frame = |&frame: &Value| {
                *self
                    .frames
                    .entry(frame)
                    .or_insert_with(|| stacks.frame(&frame_name(pickle, frame)))
            };
            let frames = pickle.items(list).unwrap_or_default().iter().take(DEEPEST_STACK);
            let frames: Vec<FrameId> = frames.map(frame).collect();
            stacks.stack(&frames)
        })
    }

    fn size(&self, dict: Value, key: &str) -> Result<Bytes, Damage> {
        let size = self.pickle.int(dict, key).and_then(|size| u64::try_from(size).ok());
        size.map(Bytes).ok_or_else(|| self.lacks(dict, key))
    }

    fn lacks(&self, dict: Value, key: &str) -> Damage {
        Damage::Offset(self.pickle.offset(dict), format!("an entry has no valid {key:?}"))
    }
}
