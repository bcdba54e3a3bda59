//! What watches the job's calls: the lifetime predictor and, if there is one, the trace's recorder.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::{Mutex, MutexGuard};

use super::owner::At;
use super::{Allocation, Owner, Runtime, State};
use crate::backend::Spec;
use crate::heap::PagedHeap;
use crate::lifetime::{Birth, Origin, Origins, Predictor};
use crate::stats::curve::Curve;
use crate::trace::stacks::Stacks;
use crate::trace::{Action, Recorder, Run, Totals};
use crate::{Bytes, Config, Kind, ObjectId, Result, SiteId, Stream, Tier};

/// A light trace ends after this many objects, which keeps its file and its analysis small.
const MOST_LIGHTLY_TRACED: u64 = 500_000;

pub(super) struct Observers {
    /// The number of the latest object.
    pub newest: u64,
    predictor: Predictor,
    recorder: Option<Box<Recorder>>,
    /// The trace's path, kept even after the recorder has ended.
    #[cfg_attr(not(feature = "python"), allow(dead_code))]
    file: Option<PathBuf>,
    is_light: bool,
    stacks: Arc<Mutex<Stacks>>,
}

impl Observers {
    pub fn new(config: &Config, spec: &Spec, budget: Bytes) -> Result<(Self, Origins)> {
        let (pool, is_light) = (&config.pool, config.pool.trace_is_light);
        let origins =
            Origins::new(pool.trace.is_some() && !is_light, pool.predict && pool.model.is_some());
        let run = Run {
            hardware: spec.name.clone(),
            fast_name: spec.fast_name.into(),
            policy: config.policy.clone(),
            budget,
            granularity: spec.granularity,
            began: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        };
        let recorder = pool.trace.as_ref().map(|path| Recorder::create(path, &run).map(Box::new));
        let predictor = Predictor::new(pool.predict, pool.model.clone(), &origins.stacks);
        let stacks = origins.stacks.clone();
        let mut recorder = recorder.transpose()?;
        let file = recorder.as_mut().map(|recorder| recorder.flush().to_owned());
        Ok((Self { newest: 0, predictor, recorder, file, is_light, stacks }, origins))
    }

    #[inline]
    pub fn note(&mut self, action: Action, id: Option<ObjectId>, stream: Option<Stream>) {
        if let Some(recorder) = &mut self.recorder {
            recorder.event(action, id, stream);
        }
    }

    pub fn is_recording(&self) -> bool {
        self.recorder.is_some()
    }

    /// Whether it records a trace that outlasts the job.
    pub fn is_kept(&self) -> bool {
        self.is_recording() && !self.is_light
    }

    #[inline]
    pub fn freed(&mut self, traced: Option<ObjectId>, birth: Birth) {
        self.predictor.died(birth);
        if traced.is_some() {
            self.note(Action::Free, traced, None);
        }
    }

    #[inline]
    pub fn allocated(
        &mut self,
        object: Allocation,
        size: Bytes,
        stream: Stream,
        origin: Origin,
        birth: Birth,
    ) {
        self.newest = object.id.0;
        if let Some(recorder) = &mut self.recorder {
            recorder.stacks(&self.stacks.lock());
            recorder.allocated(
                (object.id, object.tier),
                size,
                stream,
                origin.stack(),
                birth.permanent,
            );
            if self.is_light && self.newest >= MOST_LIGHTLY_TRACED {
                self.recorder = None;
            }
        }
    }
}

impl State {
    pub(super) fn site(&mut self, name: &str) -> SiteId {
        let site = self.sites.intern(name);
        self.observers.recorder.iter_mut().for_each(|recorder| recorder.site(site, name));
        site
    }

    /// Predicts a new object's lifetime, which picks its pool.
    #[inline]
    pub(super) fn predict(&mut self, origin: Origin, requested: Bytes) -> Birth {
        if self.graphs.is_capturing() {
            return Birth::default();
        }
        let birth = self.observers.predictor.predict(origin, requested, self.pass.saved > 0);
        self.fast.serves_permanent = birth.permanent;
        birth
    }

    pub(super) fn note_step(&mut self, origins: &Origins) -> Result<()> {
        self.observers.predictor.step();
        origins.step(self.counts.steps);
        self.observers.note(Action::Step, None, None);
        self.note_totals();
        let stream = self.streams.first().filter(|_| !self.graphs.is_capturing());
        let Some(&stream) = stream else { return Ok(()) };
        self.repay(&mut At::on(stream))?;
        self.fast.release_excess(stream, &mut self.order)
    }

    /// Completes the trace's file. What the job does later is not in it.
    pub(super) fn end_trace(&mut self, curve: Option<Curve>) {
        self.note_totals();
        if let Some((mut recorder, curve)) = self.observers.recorder.take().zip(curve) {
            recorder.curve(&curve);
        }
    }

    fn note_totals(&mut self) {
        let Some(recorder) = &mut self.observers.recorder else { return };
        let (stalls, time) = (self.engine.stalls(), Duration::from_secs_f64);
        recorder.totals(Totals {
            fast_reserved: Bytes(self.fast.usage.reserved.current),
            slow_reserved: Bytes(self.slow.usage.reserved.current),
            remaps: self.fast.remaps(),
            stalls: stalls.count,
            stalled: time(stalls.seconds),
            writing_back: time(self.engine.outbound.latency().seconds),
            fetching: time(self.engine.inbound.latency().seconds),
            ..Totals::default()
        });
    }
}

impl Runtime {
    /// Locks the state, and records in the trace the call that is about to be made on it.
    #[inline]
    pub(super) fn noting(
        &self,
        action: Action,
        id: Option<ObjectId>,
        stream: Option<Stream>,
    ) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.observers.note(action, id, stream);
        state
    }

    pub(super) fn noting_switch(
        &self,
        uses: &[(ObjectId, bool)],
        stream: Stream,
    ) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        for &(id, writes) in uses {
            state.observers.note(Action::Use { writes }, Some(id), Some(stream));
        }
        state.observers.note(Action::Switch, None, Some(stream));
        state
    }

    /// Allocates an object. If `owner` is given, bound objects can be evicted to make room.
    pub(crate) fn allocate_from(
        &self,
        origin: Origin,
        size: Bytes,
        stream: Stream,
        mut owner: Option<&mut dyn Owner>,
    ) -> Result<Allocation> {
        let state = &mut self.state.lock();
        self.insist(state, |state| state.allocate(size, stream, origin, owner.as_deref_mut()))
    }

    /// Records the line that allocated an object or, with a `kind`, what the object is. Only
    /// reports use this.
    #[cfg_attr(not(feature = "python"), allow(dead_code))]
    pub(crate) fn describe(&self, id: ObjectId, kind: Option<Kind>, name: &str) -> Result<()> {
        let state = &mut *self.state.lock();
        let site = state.site(name);
        if state.objects.get_mut(id)?.origin.replace(site) != Some(site) {
            state.observers.note(Action::Describe(kind, site), Some(id), None);
        }
        Ok(())
    }

    #[cfg_attr(not(feature = "python"), allow(dead_code))]
    pub(crate) fn is_recording(&self) -> bool {
        self.state.lock().observers.is_recording()
    }

    /// Flushes the trace, if there is one, and returns its path.
    #[cfg(feature = "python")]
    pub(crate) fn flush_trace(&self) -> Option<PathBuf> {
        let observers = &mut self.state.lock().observers;
        observers.recorder.iter_mut().for_each(|recorder| _ = recorder.flush());
        observers.file.clone()
    }

    /// An object's tier, and whether it was predicted to be permanent.
    pub(crate) fn whereabouts(&self, id: ObjectId) -> Result<(Tier, bool)> {
        let state = self.state.lock();
        let object = state.objects.get(id)?;
        Ok((object.live().map_or(Tier::Slow, |(_, tier)| tier), object.birth.permanent))
    }

    /// Runs `work` on the fast heap, so that a replay can swap its rules and read its figures.
    pub(crate) fn with_fast_heap<T>(&self, work: impl FnOnce(&mut PagedHeap) -> T) -> T {
        work(&mut self.state.lock().fast)
    }
}
