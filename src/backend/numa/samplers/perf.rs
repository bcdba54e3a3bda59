//! Sampled addresses from `perf_event_open`: of loads where the CPU can do that, and of page faults.

use std::io;
use std::path::Path;

use perf_event::data::Record;
use perf_event::events::{Dynamic, Software};
use perf_event::{Builder, Counter, SampleFlag, SampleSkid};
use rustc_hash::FxHashMap;

use super::{Sampler, index_of};
use crate::backend::mapping::SMALL_PAGE;
use crate::units::Span;
use crate::{Addr, Bytes};

/// Samples in a second, for each thread. Each sample takes a few microseconds.
const FREQUENCY: u64 = 1000;
const BUFFER: Bytes = Bytes::kib(16);
/// The most threads that are sampled. Each takes a file descriptor, and the job may need the rest.
const MOST_THREADS: usize = 128;
/// Loads that take fewer cycles were served by a cache, and gain nothing from fast memory.
const LEAST_LATENCY: u64 = 64;

/// One perf event, opened separately in each thread, since an inherited event can't have a sample buffer.
struct Threads {
    event: Builder<'static>,
    /// The group leader that the event needs, if any.
    leader: Option<Builder<'static>>,
    open: FxHashMap<i32, (perf_event::Sampler, Option<Counter>)>,
}

impl Threads {
    fn new(mut event: Builder<'static>, leader: Option<Builder<'static>>) -> Result<Self, String> {
        event.sample(SampleFlag::ADDR | SampleFlag::PERIOD).sample_frequency(FREQUENCY);
        let threads = Self { event, leader, open: FxHashMap::default() };
        threads.attach(0).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => format!(
                "the kernel refused perf_event_open: {error}; see kernel.perf_event_paranoid"
            ),
            _ => format!("the kernel refused perf_event_open: {error}"),
        })?;
        Ok(threads)
    }

    fn attach(&self, thread: i32) -> io::Result<(perf_event::Sampler, Option<Counter>)> {
        let of_thread = |event: &Builder<'static>| {
            let mut event = event.clone();
            event.observe_pid(thread).enabled(true);
            event
        };
        let mut leader = self.leader.as_ref().map(|event| of_thread(event).build()).transpose()?;
        let counter = match &mut leader {
            Some(leader) => of_thread(&self.event).build_with_group(leader)?,
            None => of_thread(&self.event).build()?,
        };
        Ok((counter.sampled(BUFFER.usize())?, leader))
    }

    /// For each range, the events per page since the last call.
    fn rates(&mut self, spans: &[Span]) -> Vec<f64> {
        let mut rates = vec![0.0; spans.len()];
        for (ring, _) in self.open.values_mut() {
            while let Some(record) = ring.next_record() {
                if let Ok(Record::Sample(sample)) = record.parse_record()
                    && let Some(index) = sample.addr().and_then(|addr| index_of(spans, addr))
                {
                    let pages = spans[index].len.0 as f64 / SMALL_PAGE.0 as f64;
                    rates[index] += sample.period().unwrap_or(1) as f64 / pages;
                }
            }
        }
        self.follow_threads();
        rates
    }

    fn follow_threads(&mut self) {
        let tasks = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        let threads: Vec<i32> =
            tasks.filter_map(|task| task.file_name().to_str()?.parse().ok()).collect();
        self.open.retain(|thread, _| threads.contains(thread));
        for thread in threads {
            if self.open.len() < MOST_THREADS && !self.open.contains_key(&thread) {
                // A failure is ignored: the thread may have ended, or lockable memory may have run out.
                self.open.extend(self.attach(thread).ok().map(|rings| (thread, rings)));
            }
        }
    }
}

/// Intel's load-latency sampling, or AMD's instruction-based sampling.
pub(super) struct Hardware(Threads);

impl Hardware {
    pub fn open(root: &Path) -> Result<Self, String> {
        let units = root.join("sys/bus/event_source/devices");
        let has = |unit: &Path, event: &str| unit.join("events").join(event).exists();
        let intel = ["cpu", "cpu_core"].map(|name| units.join(name));
        let threads = if let Some(unit) = intel.iter().find(|unit| has(unit, "mem-loads")) {
            let mut loads = event(unit, Some("mem-loads"), &[("ldlat", LEAST_LATENCY)])?;
            loads.precise_ip(SampleSkid::RequestZero);
            // From Sapphire Rapids on, the kernel demands this auxiliary event as the group's leader.
            let helper =
                has(unit, "mem-loads-aux").then(|| event(unit, Some("mem-loads-aux"), &[]));
            Threads::new(loads, helper.transpose()?)
        } else if units.join("ibs_op").exists() {
            // IBS can leave out the kernel's own work only with this filter, and never a hypervisor's.
            let mut ops = event(&units.join("ibs_op"), None, &[("swfilt", 1)])?;
            ops.exclude_hv(false);
            Threads::new(ops, None)
        } else {
            Err("the CPU offers no mem-loads or IBS events, as in most virtual machines".into())
        };
        threads.map(Self)
    }
}

/// The event as sysfs describes it, with those of `settings` that the unit knows.
fn event(
    unit: &Path,
    name: Option<&str>,
    settings: &[(&str, u64)],
) -> Result<Builder<'static>, String> {
    let describe = || -> Result<Dynamic, Box<dyn std::error::Error>> {
        let mut event = Dynamic::builder(unit)?;
        if let Some(name) = name {
            event.event(name)?;
        }
        for unset in event.params().map(String::from).collect::<Vec<_>>() {
            event.field(&unset, 0)?;
        }
        for &(field, value) in settings {
            _ = event.field(field, value);
        }
        Ok(event.build()?)
    };
    describe().map(Builder::new).map_err(|error| format!("can't read {}: {error}", unit.display()))
}

impl Sampler for Hardware {
    fn sample(&mut self, spans: &[Span], _fast_share: f64) -> Vec<Option<f64>> {
        let rates = self.0.rates(spans);
        // Rounds differ in length, so a reading is a multiple of the round's mean.
        let sum = |weight: &dyn Fn(usize) -> f64| -> f64 {
            spans.iter().enumerate().map(|(index, span)| weight(index) * span.len.0 as f64).sum()
        };
        let mean = sum(&|index| rates[index]) / sum(&|_| 1.0);
        rates.iter().map(|rate| (mean > 0.0).then(|| rate / mean)).collect()
    }
}

pub(super) struct Faults(Threads);

impl Faults {
    pub fn open() -> Result<Self, String> {
        Threads::new(Builder::new(Software::PAGE_FAULTS), None).map(Self)
    }

    /// Estimates the share of each range that was first touched since the last call. It assumes small
    /// pages, so a huge page counts as a single small one.
    pub fn shares(&mut self, spans: &[Span]) -> Vec<f64> {
        self.0.rates(spans)
    }
}

/// A sampler of page faults alone. They only tell memory that has been used from memory that never was.
pub(super) struct FirstTouch {
    faults: Faults,
    touched: FxHashMap<Addr, Bytes>,
}

impl FirstTouch {
    pub fn open() -> Result<Self, String> {
        Ok(Self { faults: Faults::open()?, touched: FxHashMap::default() })
    }
}

impl Sampler for FirstTouch {
    fn sample(&mut self, spans: &[Span], _fast_share: f64) -> Vec<Option<f64>> {
        let before = std::mem::take(&mut self.touched);
        let reading = |(span, share): (&Span, f64)| {
            let is_touched = share > 0.0 || before.get(&span.start) == Some(&span.len);
            self.touched.extend(is_touched.then_some((span.start, span.len)));
            Some(f64::from(is_touched))
        };
        spans.iter().zip(self.faults.shares(spans)).map(reading).collect()
    }
}
