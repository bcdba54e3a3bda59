//! Writes a trace while a job runs.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::fs::{FlockOperation, flock};
use xxhash_rust::xxh3::xxh3_64;

use super::format::{self, MAGIC, VERSION, put, put_text};
use super::stacks::{StackId, Stacks};
use super::{Action, Run, Totals};
use crate::error::tell;
use crate::stats::curve::Curve;
use crate::{Bytes, Error, ObjectId, Result, SiteId, Stream, Tier};

/// Records are written out when there are this many bytes, when the oldest is this old, and at the
/// end of each step. A crash loses only the rest.
const BATCH: usize = 64 << 10;
const LONGEST_WAIT: Duration = Duration::from_millis(100);

pub(crate) struct Recorder {
    /// The trace's file, or `None` once writing has failed.
    file: Option<File>,
    path: PathBuf,
    batch: Vec<u8>,
    /// The fields of the record that is being made.
    fields: Vec<u8>,
    began: Instant,
    last_event: Duration,
    last_write: Duration,
    /// The index of each live object.
    objects: FxHashMap<ObjectId, u32>,
    streams: Vec<Stream>,
    allocations: u32,
    /// How many sites, frames and stacks have been written.
    sites: u32,
    frames: usize,
    stacks: usize,
}

impl Recorder {
    /// Starts a trace at `path` or, while another runtime is writing there, at `path.1`,
    /// `path.2` and so on.
    pub fn create(path: &Path, run: &Run) -> Result<Self> {
        let (mut file, path) = claim(path)?;
        // A pipe or a device has no length.
        _ = file.set_len(0).and_then(|()| file.rewind());
        let (fields, last_event, last_write, objects, streams) = Default::default();
        let (allocations, sites, frames, stacks) = Default::default();
        let mut recorder = Self {
            file: Some(file),
            path,
            batch: [MAGIC, &[VERSION]].concat(),
            fields,
            began: Instant::now(),
            last_event,
            last_write,
            objects,
            streams,
            allocations,
            sites,
            frames,
            stacks,
        };
        for text in [&run.hardware, &run.fast_name, &run.policy] {
            put_text(&mut recorder.fields, text);
        }
        recorder.numbers(&[run.budget.0, run.granularity.0, run.began.as_nanos() as u64]);
        recorder.end_record(format::RUN);
        recorder.write_out();
        Ok(recorder)
    }

    /// Finds out now whether [`create`](Self::create) would work.
    #[cfg(feature = "python")]
    pub fn check(path: &Path) -> Result<()> {
        claim(path).map(drop)
    }

    /// Writes all records out, and returns their file.
    pub fn flush(&mut self) -> &Path {
        if !self.batch.is_empty() {
            self.write_out();
        }
        &self.path
    }

    pub fn site(&mut self, site: SiteId, name: &str) {
        if site.0 == self.sites {
            self.sites += 1;
            put_text(&mut self.fields, name);
            self.end_record(format::SITE);
        }
    }

    /// Writes the frames and the stacks that are new.
    pub fn stacks(&mut self, all: &Stacks) {
        for name in &all.frames[self.frames..] {
            put_text(&mut self.fields, name);
            self.end_record(format::FRAME);
        }
        for frames in &all.stacks[self.stacks..] {
            put(&mut self.fields, frames.len() as u64);
            frames.iter().for_each(|frame| put(&mut self.fields, frame.0.into()));
            self.end_record(format::STACK);
        }
        (self.frames, self.stacks) = (all.frames.len(), all.stacks.len());
    }

    pub fn allocated(
        &mut self,
        (id, tier): (ObjectId, Tier),
        size: Bytes,
        stream: Stream,
        stack: StackId,
        permanent: bool,
    ) {
        self.objects.insert(id, self.allocations);
        self.allocations = self.allocations.wrapping_add(1);
        let more = [size.0, stack.0.into(), permanent.into()];
        self.write_event(Action::Allocate(tier), 0, Some(stream), &more);
    }

    /// Records an action. An action on an object that is not alive is left out, since that call will fail.
    pub fn event(&mut self, action: Action, id: Option<ObjectId>, stream: Option<Stream>) {
        let index = match id {
            Some(id) if action == Action::Free => self.objects.remove(&id),
            Some(id) => self.objects.get(&id).copied(),
            None => Some(self.allocations),
        };
        if let Some(index) = index {
            self.write_event(action, self.allocations.wrapping_sub(index), stream, &[]);
        }
    }

    pub fn totals(&mut self, totals: Totals) {
        let nanos = |time: Duration| time.as_nanos() as u64;
        self.numbers(&[
            nanos(self.began.elapsed()),
            totals.fast_reserved.0,
            totals.slow_reserved.0,
            totals.remaps,
            totals.stalls,
            nanos(totals.stalled),
            nanos(totals.writing_back),
            nanos(totals.fetching),
        ]);
        self.end_record(format::TOTALS);
        self.write_out();
    }

    pub fn curve(&mut self, curve: &Curve) {
        self.fields = serde_json::to_vec(curve).expect("it is plain data");
        self.end_record(format::CURVE);
    }

    /// Writes an event. `age` identifies its object by counting back, with 1 for the latest allocation,
    /// which keeps the number small.
    fn write_event(&mut self, action: Action, age: u32, stream: Option<Stream>, more: &[u64]) {
        let now = self.began.elapsed();
        let stream = stream.map_or(0, |stream| {
            self.streams.iter().position(|&known| known == stream).unwrap_or_else(|| {
                self.streams.push(stream);
                self.streams.len() - 1
            })
        });
        self.numbers(&[(now - self.last_event).as_nanos() as u64, age.into(), stream as u64]);
        let tag = format::encode(action, &mut self.fields);
        self.numbers(more);
        self.end_record(tag);
        self.last_event = now;
        if self.batch.len() >= BATCH || now >= self.last_write + LONGEST_WAIT {
            self.write_out();
        }
    }

    fn numbers(&mut self, numbers: &[u64]) {
        numbers.iter().for_each(|&number| put(&mut self.fields, number));
    }

    fn end_record(&mut self, tag: u64) {
        put(&mut self.batch, tag);
        put(&mut self.batch, self.fields.len() as u64);
        self.batch.append(&mut self.fields);
    }

    fn write_out(&mut self) {
        self.fields.extend(xxh3_64(&self.batch).to_le_bytes());
        self.end_record(format::CHECK);
        self.write_batch();
    }

    /// Writes the batch to the file. A failure only ends the recording, and the job goes on.
    fn write_batch(&mut self) {
        if let Some(Err(error)) = self.file.as_mut().map(|file| file.write_all(&self.batch)) {
            tell(format_args!("the trace {} ends here: {error}", self.path.display()));
            self.file = None;
        }
        self.batch.clear();
        self.last_write = self.last_event;
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.write_out();
        self.fields.extend(MAGIC);
        self.end_record(format::END);
        self.write_batch();
    }
}

/// Opens and locks the first free one of `wanted`, `wanted.1` and so on, and changes nothing in it.
fn claim(wanted: &Path) -> Result<(File, PathBuf)> {
    let mut path = wanted.to_owned();
    for number in 1.. {
        let refuse = |why: String| Error::File(format!("{}: {why}", path.display()));
        let failed = |error: io::Error| refuse(format!("can't write the trace: {error}"));
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).open(&path).map_err(failed)?;
        if flock(&file, FlockOperation::NonBlockingLockExclusive) != Err(rustix::io::Errno::AGAIN) {
            let mut start = Vec::new();
            if file.metadata().map_err(failed)?.is_file() {
                (&file).take(MAGIC.len() as u64).read_to_end(&mut start).map_err(failed)?;
            }
            // `halomem run --trace train.py` must not destroy the script.
            if !MAGIC.starts_with(&start) {
                return Err(refuse("this file is not a trace, so it is not overwritten".into()));
            }
            return Ok((file, path));
        }
        let mut name = wanted.as_os_str().to_owned();
        name.push(format!(".{number}"));
        path = name.into();
    }
    unreachable!("a process can't hold a lock on every name")
}
