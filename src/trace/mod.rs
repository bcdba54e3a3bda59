//! Allocation traces: halomem's own, and those of PyTorch, Umpire, RMM and static planners.
//!
//! ```
//! use halomem::trace::{Replay, Trace};
//! use halomem::{Bytes, Config, policy::Registry};
//!
//! let trace = Trace::parse(b"id,lower,upper,size\na,0,2,4096\nb,1,3,8192\n", "two.csv")?;
//! let outcome = Replay::new(&Config::default()).run(&trace, &Registry::default())?;
//! assert_eq!((outcome.allocations, outcome.peak_live_bytes), (2, Bytes::kib(12)));
//! # Ok::<(), halomem::Error>(())
//! ```

mod builder;
mod files;
mod format;
mod import;
mod reader;
mod recorder;
pub(crate) mod stacks;

use std::path::Path;
use std::time::Duration;

pub(crate) use files::{read_file, write_file};
pub(crate) use recorder::Recorder;
// `replay` depends on the runtime, so it is a separate, higher module. Its public types are exported here.
pub use crate::replay::{Lifetimes, Outcome, Pool, Replay, Speeds, Step};
use stacks::{StackId, Stacks};

use crate::stats::curve::Curve;
use crate::{Bytes, Error, Kind, Result, SiteId, Tier};

const LARGEST_FILE: Bytes = Bytes::gib(2);

/// What a program allocated and did, in order. Every event names an object that is alive.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Trace {
    /// The format that it was read from, for people.
    pub format: &'static str,
    /// The run, if halomem recorded it.
    pub run: Option<Run>,
    /// The objects, in the order of their allocation.
    pub objects: Vec<Object>,
    /// The events.
    pub events: Vec<Event>,
    /// The runtime's figures at the end of each step, and of the run.
    pub totals: Vec<Totals>,
    /// The most bytes that were alive at once, as they were requested.
    pub peak: Bytes,
    /// The number of streams.
    pub streams: usize,
    /// What a reader should know, such as that the file was cut short.
    pub notes: Vec<String>,
    /// For a PyTorch snapshot: the GPU that this is of.
    pub device: Option<u32>,
    /// For a PyTorch snapshot: each of its GPUs, with its peak.
    pub peaks: Vec<(u32, Bytes)>,
    /// For a PyTorch snapshot: the latest request on this GPU that ran out of memory.
    pub refusal: Option<Refusal>,
    /// The planner's forecast for other budgets, as the run ended.
    #[cfg_attr(not(feature = "python"), allow(dead_code))]
    pub(crate) curve: Option<Curve>,
    pub(crate) sites: Vec<String>,
    pub(crate) stacks: Stacks,
}

/// The settings that a trace was recorded under.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Run {
    /// The hardware, for people.
    pub hardware: String,
    /// `device` or `hbm`.
    pub fast_name: String,
    /// The policy's name.
    pub policy: String,
    /// The fast tier's budget.
    pub budget: Bytes,
    /// The backend's smallest page.
    pub granularity: Bytes,
    /// When recording began, since the Unix epoch.
    pub began: Duration,
}

/// A request that ran out of memory.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Refusal {
    /// Its size.
    pub bytes: Bytes,
    /// What the card had free, if that is known.
    pub free_bytes: Option<Bytes>,
    /// Its innermost line of Python, if that is known.
    pub line: Option<String>,
}

/// One allocation.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Object {
    /// The bytes requested.
    pub size: Bytes,
    /// What it was last bound or described as.
    pub kind: Kind,
    /// Where it was first saved, or the name that it was last bound or described by.
    pub site: Option<SiteId>,
    /// The line that allocated it.
    pub origin: Option<SiteId>,
    /// The index of its allocation among the events.
    pub born: usize,
    /// The index of its free, if the trace has one.
    pub died: Option<usize>,
    /// Whether it was alive before the trace began. It counts as no allocation.
    pub inherited: bool,
    /// Whether the recording allocator expected it to be permanent, if it said.
    pub predicted_permanent: Option<bool>,
    pub(crate) stack: StackId,
}

/// Something that happened.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Event {
    /// Nanoseconds of wall-clock time since the trace began; 0 in a format without times.
    pub nanos: u64,
    /// What happened.
    pub action: Action,
    /// The index of the object that it happened to.
    pub object: Option<u32>,
    /// The stream, numbered from 0 in order of appearance. 0 for an action that has none.
    pub stream: u16,
}

/// A call of the [`Runtime`](crate::Runtime) method of that name or, from `Copy` on, what the
/// runtime did about one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Action {
    /// An allocation, with the tier that served it. It comes after the evictions that made room for it.
    Allocate(Tier),
    Free,
    RecordStream,
    Save(SiteId),
    Unsave,
    Park,
    Fetch,
    Bind(Kind, SiteId),
    Pin(Tier),
    /// One of the bound objects of the next `Switch`.
    Use {
        writes: bool,
    },
    Switch,
    Settle,
    Step,
    EndIdlePass,
    /// A forward has followed a backward, while the pass still had saved objects.
    Overlap,
    Trim(Tier),
    /// The object was bound by an owner that sees each use, and lets any allocation evict it.
    Enlist,
    /// The object is no longer bound, and stays where it is.
    Unbind,
    /// The uses of the last `Switch` have ended.
    EndUses,
    /// A copy of the object to this tier was queued. It holds memory there from now on.
    Copy(Tier),
    /// The object gave up its fast memory.
    Evict,
    /// So many bytes were served from the slow tier for want of room.
    Spill(Bytes),
    /// An operator read or made the object in the slow tier.
    UseInHost,
    /// The line that allocated the object or, with a kind, its name. The policy did not hear of it.
    Describe(Option<Kind>, SiteId),
}

/// The runtime's figures at one moment. Times add up from the start of the run.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Totals {
    /// Nanoseconds since the trace began.
    pub nanos: u64,
    /// The fast memory that is mapped.
    pub fast_reserved: Bytes,
    /// The slow memory that is pinned.
    pub slow_reserved: Bytes,
    /// New mappings made to join scattered pages.
    pub remaps: u64,
    /// The job's waits for copies.
    pub stalls: u64,
    /// The total time of those waits.
    pub stalled: Duration,
    /// The time that copies to the slow tier took.
    pub writing_back: Duration,
    /// The time that copies to the fast tier took.
    pub fetching: Duration,
}

impl Trace {
    /// Reads a file of at most 2 GiB, in whichever format its content shows.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_device(path, None)
    }

    /// As [`open`](Self::open), for one GPU of a PyTorch snapshot. By default that is the one that ran out
    /// of memory, or else the one with the highest peak.
    pub fn open_device(path: impl AsRef<Path>, device: Option<u32>) -> Result<Self> {
        let (path, name) = (path.as_ref(), path.as_ref().display().to_string());
        let problem_of = |start: &[u8]| Self::parse(start, &name).err().map(|it| it.to_string());
        Self::read(&read_file(path, LARGEST_FILE, "trace", problem_of)?, &name, device)
    }

    /// Reads a trace from memory. Errors call it `name`.
    pub fn parse(bytes: &[u8], name: &str) -> Result<Self> {
        Self::read(bytes, name, None)
    }

    fn read(bytes: &[u8], name: &str, device: Option<u32>) -> Result<Self> {
        let read =
            if format::is_ours(bytes) { reader::read(bytes) } else { import::read(bytes, device) };
        let trace = read.map_err(|damage| Error::File(damage.describe(name)))?;
        let Some(device) = device.filter(|&it| trace.device != Some(it)) else { return Ok(trace) };
        let known: Vec<_> = trace.peaks.iter().map(|peak| format!("cuda:{}", peak.0)).collect();
        Err(Error::File(match known.is_empty() {
            true => format!("{name}: only a PyTorch snapshot has devices to choose from"),
            false => {
                format!("{name}: it has nothing on cuda:{device}, only on {}", known.join(", "))
            }
        }))
    }

    /// Whether it shows how long anything lives: it has allocations, and frees or three steps.
    pub fn has_lifetimes(&self) -> bool {
        let steps = || self.events.iter().filter(|event| event.action == Action::Step).count();
        self.allocations() > 0 && (self.objects.iter().any(|it| it.died.is_some()) || steps() >= 3)
    }

    /// The number of allocations, which leaves out what was alive at the start.
    pub fn allocations(&self) -> usize {
        self.objects.iter().filter(|object| !object.inherited).count()
    }

    /// A site's name. It is the job's text, and may hold any character.
    pub fn site_name(&self, site: SiteId) -> &str {
        self.sites.get(site.0 as usize).map_or("", String::as_str)
    }

    /// The call stack that allocated an object, innermost frame first.
    pub fn stack(&self, object: &Object) -> impl Iterator<Item = &str> {
        self.stacks.names(object.stack)
    }

    /// For each object, whether it is permanent: it outlives two ends of steps or, in a trace of
    /// fewer than three steps, half of the events. `None` if the trace ends too soon to tell.
    pub fn permanence(&self) -> Vec<Option<bool>> {
        if !self.has_lifetimes() {
            return vec![None; self.objects.len()];
        }
        let is_step = |&index: &usize| self.events[index].action == Action::Step;
        let steps: Vec<usize> = (0..self.events.len()).filter(is_step).collect();
        let label = |object: &Object| {
            let end = object.died.unwrap_or(self.events.len());
            let outlives = match steps.len() {
                0..3 => 2 * (end - object.born) > self.events.len(),
                _ => {
                    let next = steps.partition_point(|&step| step < object.born);
                    steps.get(next + 1).is_some_and(|&second| second < end)
                }
            };
            (outlives || object.died.is_some()).then_some(outlives)
        };
        self.objects.iter().map(label).collect()
    }
}

/// Why a file can't be read, and where.
#[derive(Debug)]
enum Damage {
    Line(usize, String),
    Offset(usize, String),
}

impl Damage {
    fn describe(&self, name: &str) -> String {
        match self {
            Self::Line(line, problem) => format!("{name}:{line}: {problem}"),
            Self::Offset(offset, problem) => format!("{name}: at offset {offset}: {problem}"),
        }
    }
}
