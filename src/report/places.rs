//! Follows each object through the tiers, and tells from the order of events why it moved.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::trace::{Action, Object, Trace};
use crate::{Bytes, Kind, Tier};

/// Where an object is. One with a copy in both tiers counts as in the fast one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Whereabouts {
    Fast,
    Slow,
    /// It will be computed again.
    Dropped,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Class {
    Parameter,
    State,
    /// Not bound, but it outlives steps, like weights that never had to move.
    Permanent,
    Gradient,
    /// Saved for backward.
    Activation,
    Temporary,
    /// The trace shows no lifetimes.
    Unknown,
}

impl Class {
    pub const ALL: [Self; 7] = [
        Self::Parameter,
        Self::State,
        Self::Permanent,
        Self::Gradient,
        Self::Activation,
        Self::Temporary,
        Self::Unknown,
    ];

    fn of(object: &Object, is_permanent: bool, has_few_steps: bool) -> Self {
        match object.kind {
            Kind::Parameter => Self::Parameter,
            Kind::Gradient => Self::Gradient,
            Kind::State => Self::State,
            // Weights are saved too, so permanence comes first. But in a short trace an activation may seem
            // permanent.
            _ if is_permanent && !has_few_steps => Self::Permanent,
            _ if object.site.is_some() => Self::Activation,
            _ if is_permanent => Self::Permanent,
            _ => Self::Temporary,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Cause {
    WrittenAhead,
    /// Its room was taken right after the copy was queued.
    WrittenOnDemand,
    FetchedAhead,
    /// The copy was queued by the call that needed it.
    FetchedOnDemand,
    Rebuilt,
    SpilledNew,
    SpilledUse,
    /// An operator worked on it across the link.
    UsedInHost,
}

#[derive(Clone, Copy)]
pub(super) struct TracedMove {
    pub cause: Cause,
    pub object: Option<usize>,
    pub size: Bytes,
}

#[derive(Clone, Copy, Default)]
struct ObjectState {
    /// Where the object is, or `None` unless it is alive.
    place: Option<Whereabouts>,
    has_slow_copy: bool,
    is_bound: bool,
    /// The latest call that asked for it.
    needed_by: Option<usize>,
}

pub(super) struct Places<'a> {
    trace: &'a Trace,
    pub classes: Vec<Class>,
    /// The bytes that are alive, by place and then by class.
    pub bytes: [[u64; Class::ALL.len()]; 3],
    states: Vec<ObjectState>,
    /// The first event of the job's latest call.
    call: usize,
    /// Whether a copy event is a move, as between NUMA nodes, so that no eviction follows it.
    copies_move: bool,
}

impl<'a> Places<'a> {
    pub fn new(trace: &'a Trace, permanence: &[Option<bool>]) -> Self {
        let is_cpu = trace.run.as_ref().is_some_and(|run| run.fast_name == "hbm");
        let has_few_steps = trace.events.iter().filter(|it| it.action == Action::Step).count() < 3;
        let has_lifetimes = trace.has_lifetimes();
        let class = |(object, &truth)| match Class::of(object, truth == Some(true), has_few_steps) {
            Class::Temporary if !has_lifetimes => Class::Unknown,
            class => class,
        };
        Self {
            trace,
            classes: trace.objects.iter().zip(permanence).map(class).collect(),
            bytes: Default::default(),
            states: vec![ObjectState::default(); trace.objects.len()],
            call: 0,
            copies_move: is_cpu && trace.events.iter().all(|it| it.action != Action::Evict),
        }
    }

    pub fn of(&self, object: usize) -> Option<Whereabouts> {
        self.states[object].place
    }

    pub fn by_class(&self) -> BTreeMap<Class, u64> {
        let total = |class: Class| self.bytes.iter().map(|place| place[class as usize]).sum();
        Class::ALL.into_iter().map(|class| (class, total(class))).filter(|it| it.1 > 0).collect()
    }

    /// Applies one event, and returns the move that it shows, if any. Call it for each event in order.
    pub fn apply(&mut self, index: usize) -> Option<TracedMove> {
        let events = &self.trace.events;
        let (event, next) = (events[index], events.get(index + 1));
        match event.action {
            Action::Spill(size) => return Some(self.spill(index, size)),
            Action::Copy(_) | Action::Evict | Action::Enlist => {}
            Action::UseInHost | Action::Describe(..) => {}
            _ if index > 0 && matches!(events[index - 1].action, Action::Use { .. }) => {}
            _ => self.call = index,
        }
        let object = event.object? as usize;
        let before = self.states[object];
        let (mut state, mut cause) = (before, None);
        let is_read = matches!(event.action, Action::Fetch | Action::Copy(_));
        if is_read && before.place == Some(Whereabouts::Dropped) {
            (state.place, cause) = (Some(Whereabouts::Fast), Some(Cause::Rebuilt));
        }
        match event.action {
            Action::Allocate(Tier::Fast) => state.place = Some(Whereabouts::Fast),
            Action::Allocate(Tier::Slow) => {
                (state.place, state.has_slow_copy) = (Some(Whereabouts::Slow), true);
            }
            Action::Free => state.place = None,
            Action::UseInHost => cause = Some(Cause::UsedInHost),
            Action::Bind(..) | Action::Enlist => state.is_bound = true,
            Action::Use { .. } => state.needed_by = Some(self.call),
            Action::Fetch => {
                state.needed_by = Some(self.call);
                state.has_slow_copy = state.place == Some(Whereabouts::Slow);
            }
            Action::Copy(Tier::Fast) => {
                let is_late = state.needed_by == Some(self.call);
                (state.place, state.has_slow_copy) = (Some(Whereabouts::Fast), !is_late);
                cause = Some(if is_late { Cause::FetchedOnDemand } else { Cause::FetchedAhead });
            }
            Action::Copy(Tier::Slow) => {
                let is_late =
                    next.is_some_and(|it| (it.action, it.object) == (Action::Evict, event.object));
                state.has_slow_copy = true;
                state.place = if self.copies_move { Some(Whereabouts::Slow) } else { state.place };
                cause = Some(if is_late { Cause::WrittenOnDemand } else { Cause::WrittenAhead });
            }
            Action::Evict if state.has_slow_copy || state.is_bound => {
                state.place = Some(Whereabouts::Slow);
            }
            Action::Evict => state.place = Some(Whereabouts::Dropped),
            _ => {}
        }
        self.states[object] = state;
        let (size, class) = (self.trace.objects[object].size, self.classes[object] as usize);
        if let Some(place) = before.place {
            self.bytes[place as usize][class] -= size.0;
        }
        if let Some(place) = state.place {
            self.bytes[place as usize][class] += size.0;
        }
        cause.map(|cause| TracedMove { cause, object: Some(object), size })
    }

    /// The move for a spill. Its event names no object, so use the allocation that follows or the fetch in
    /// progress.
    fn spill(&self, index: usize, size: Bytes) -> TracedMove {
        let object_if = |event: usize, action: Action| {
            let event = self.trace.events.get(event).filter(|event| event.action == action)?;
            event.object.map(|object| object as usize)
        };
        match object_if(index + 1, Action::Allocate(Tier::Slow)) {
            None => {
                let fetched = object_if(self.call, Action::Fetch);
                let object = fetched.filter(|&object| self.of(object) == Some(Whereabouts::Slow));
                TracedMove { cause: Cause::SpilledUse, object, size }
            }
            object => TracedMove { cause: Cause::SpilledNew, object, size },
        }
    }
}

/// Whether the job reads or writes the event's object.
pub(super) fn is_access(action: Action) -> bool {
    matches!(action, Action::Save(_) | Action::Fetch | Action::Use { .. })
}
