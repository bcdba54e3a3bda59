//! The work that operators do across the link, on objects in the slow tier: how much, and why.
//! The operator with the largest working set gives the least budget that avoids such work.
#![cfg_attr(not(feature = "python"), allow(dead_code))]

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Runtime, State};
use crate::object::Object;
use crate::stats::curve::Floor;
use crate::stats::recent::{Circumstances, CrossingReason, TENSORS_NAMED};
use crate::trace::Action;
use crate::{Bytes, Crossing, ObjectId, SiteId, Tier};

/// Flags that say what to report about each operator. They are read without the lock.
#[derive(Default)]
pub(super) struct Alarms {
    /// Whether an object that can be used may be in the slow tier, or a trace is being recorded.
    may_cross: AtomicBool,
    /// Whether an object was used in the slow tier in a recent round, or a trace is being recorded.
    wants_lines: AtomicBool,
}

impl Alarms {
    pub fn new(is_recording: bool, copies: bool) -> Self {
        Self { may_cross: (is_recording && copies).into(), wants_lines: is_recording.into() }
    }
}

/// The uses of objects in the slow tier during one round.
#[derive(Default)]
pub(super) struct Crossings {
    /// The bytes used, by the reason, the object's site and the operator's line.
    bytes: FxHashMap<(CrossingReason, Option<SiteId>, Option<SiteId>), Bytes>,
    /// The latest operator, and the operator with the largest working set.
    latest: Operator,
    largest: Operator,
    fixed: Bytes,
    /// The fast memory that rules held at the round's first use for which there was no room.
    kept_by_rules: Option<Bytes>,
    /// Whether a request found no room only because nothing could be switched just then.
    pub was_interrupted: bool,
    /// Whether a request found no room because the slow tier was too full to take a victim.
    pub was_host_full: bool,
}

#[derive(Clone, Default)]
struct Operator {
    line: Option<SiteId>,
    /// The bytes of its operands, and the most by which the job's memory has grown since it began.
    operands: Bytes,
    growth: Bytes,
    /// The job's live bytes when the operator began, or `None` if its start was not reported.
    live_before: Option<Bytes>,
    /// The bytes of its operands that are fixed.
    fixed: Bytes,
    /// The largest of its operands and results.
    tensors: SmallVec<[(Bytes, SiteId); TENSORS_NAMED + 1]>,
}

impl Operator {
    fn bytes(&self) -> Bytes {
        self.operands + self.growth
    }
}

fn is_in_slow(object: &Object) -> bool {
    matches!(object.live(), Some((_, Tier::Slow)))
}

impl Runtime {
    /// Whether [`note_operands`](Self::note_operands) and [`note_result`](Self::note_result) are wanted.
    pub(crate) fn may_cross(&self) -> bool {
        self.alarms.may_cross.load(Ordering::Relaxed)
    }

    /// Whether operators' source lines are wanted, for `note_operands` and [`describe`](Self::describe).
    pub(crate) fn wants_lines(&self) -> bool {
        self.alarms.wants_lines.load(Ordering::Relaxed)
    }

    /// Notes an operator's operands, each with whether it is fixed.
    /// `fixed` is the size of all fixed objects.
    pub(crate) fn note_operands(
        &self,
        operands: &[(ObjectId, bool)],
        line: Option<&str>,
        fixed: Bytes,
    ) {
        let state = &mut *self.state.lock();
        let (line, live_before) = (line.map(|line| state.site(line)), Some(state.counts.live));
        state.crossings.latest = Operator { line, live_before, ..Operator::default() };
        state.crossings.fixed = state.crossings.fixed.max(fixed);
        for &(id, is_fixed) in operands {
            let size = state.objects.get(id).map_or(Bytes::ZERO, |object| object.size);
            state.crossings.latest.operands += size;
            state.crossings.latest.fixed += if is_fixed { size } else { Bytes::ZERO };
            state.note_use(id, is_fixed);
        }
    }

    /// Notes an object that was allocated by the latest operator or, if not `is_inside`, after it.
    pub(crate) fn note_result(&self, id: ObjectId, is_inside: bool) {
        let state = &mut *self.state.lock();
        let (live, latest) = (state.counts.live, &mut state.crossings.latest);
        if !is_inside {
            *latest = Operator::default();
        }
        let size = state.objects.get(id).map_or(Bytes::ZERO, |object| object.size);
        let before = *latest.live_before.get_or_insert(live.saturating_sub(size));
        latest.growth = latest.growth.max(live.saturating_sub(before));
        state.note_use(id, false);
    }
}

impl State {
    /// Turns on the reporting of operands. Call it when a usable object is left in the slow tier.
    pub(super) fn expect_crossing(&self) {
        self.alarms.may_cross.store(self.residency.copies(), Ordering::Relaxed);
    }

    fn note_use(&mut self, id: ObjectId, is_fixed: bool) {
        let Ok(object) = self.objects.get(id) else { return };
        let (size, site) = (object.size, object.site.or(object.origin));
        let Crossings { latest, largest, .. } = &mut self.crossings;
        latest.tensors.extend(site.map(|site| (size, site)));
        latest.tensors.sort_by_key(|tensor| Reverse(tensor.0));
        latest.tensors.truncate(TENSORS_NAMED);
        if latest.bytes() > largest.bytes() {
            *largest = latest.clone();
        }
        if !is_in_slow(object) {
            return;
        }
        let reason = match object.pin {
            Some(Tier::Slow) => CrossingReason::Rule,
            _ if is_fixed && object.size <= self.fast.capacity() => CrossingReason::Fixed,
            _ => CrossingReason::NoRoom,
        };
        if reason == CrossingReason::NoRoom {
            // An object that is neither bound nor saved is pinned only because it was fixed.
            let is_ruled = |it: &&Object| it.binding.is_some() || it.saved_in.is_some();
            let is_kept = |it: &&Object| it.pin == Some(Tier::Fast) && it.fast.is_some();
            let kept = self.objects.iter().filter(is_ruled).filter(is_kept);
            self.crossings.kept_by_rules.get_or_insert_with(|| kept.map(|it| it.size).sum());
        }
        let line = self.crossings.latest.line;
        *self.crossings.bytes.entry((reason, site, line)).or_default() += size;
        self.counts.across_link += size;
        self.observers.note(Action::UseInHost, Some(id), None);
    }

    /// Returns the crossings of the round that is ending, and updates the alarms for the next.
    pub(super) fn take_crossings(&mut self) -> Crossings {
        let Alarms { may_cross, wants_lines } = &*self.alarms;
        let crossed = !self.crossings.bytes.is_empty();
        // Between two steps every lasting object that could move is bound, so the rest counts as fixed.
        if self.switching.is_attended && self.counts.steps > 0 {
            let busy = self.switching.busy.iter().filter_map(|&id| self.objects.get(id).ok());
            let busy = busy.filter(|it| it.fast.is_some()).map(|it| it.size).sum();
            self.crossings.fixed = self.crossings.fixed.max(self.unmovable().saturating_sub(busy));
        }
        let has_crossed = crossed || self.rounds.recent_crossings().any(|it| !it.bytes.is_empty());
        wants_lines.store(has_crossed || self.observers.is_recording(), Ordering::Relaxed);
        if !crossed && !self.observers.is_recording() && may_cross.load(Ordering::Relaxed) {
            let is_stuck = |it: &Object| is_in_slow(it) && !it.is_idle();
            may_cross.store(self.objects.iter().any(is_stuck), Ordering::Relaxed);
        }
        std::mem::take(&mut self.crossings)
    }

    pub(super) fn floor(&self) -> Option<Floor> {
        let round = self.rounds.recent_crossings().max_by_key(|round| round.largest.bytes())?;
        let Crossings { largest, fixed, .. } = round;
        let name = |site| self.sites.name(site).to_owned();
        Some(Floor {
            bytes: largest.bytes() + fixed.saturating_sub(largest.fixed),
            fixed_bytes: *fixed,
            line: largest.line.map(name),
            tensors: largest.tensors.iter().map(|&(size, site)| (name(site), size)).collect(),
        })
    }

    pub(super) fn explain(&self) -> Crossing {
        let rounds = self.rounds.recent_crossings();
        let all = || rounds.clone().flat_map(|round| &round.bytes);
        let reason = ranked(all().map(|(key, &bytes)| (key.0, bytes))).next();
        let reason = reason.unwrap_or(CrossingReason::NoRoom);
        let ours = || all().filter(|(key, _)| key.0 == reason);
        let named = |site: Option<SiteId>, bytes| Some((self.sites.name(site?), bytes));
        let tensors = ranked(ours().filter_map(|(key, &bytes)| named(key.1, bytes)));
        let line = ranked(ours().filter_map(|(key, &bytes)| named(key.2, bytes))).next();
        let most = |of: fn(&Crossings) -> Bytes| rounds.clone().map(of).max().unwrap_or_default();
        let (cause, cure) = reason.explain(&Circumstances {
            capacity: self.fast.capacity(),
            can_grow: self.can_grow(),
            was_interrupted: rounds.clone().any(|round| round.was_interrupted),
            was_host_full: rounds.clone().any(|round| round.was_host_full),
            policy: &self.policy_name,
            largest_operator: most(|round| round.largest.bytes()),
            fixed: most(|round| round.fixed).min(self.fast.capacity()),
            kept_by_rules: most(|round| round.kept_by_rules.unwrap_or_default()),
        });
        let tensors = tensors.take(TENSORS_NAMED).map(String::from).collect();
        Crossing { tensors, line: line.map(String::from), cause, cure }
    }
}

/// The keys, with the most bytes first.
fn ranked<K: Ord>(parts: impl Iterator<Item = (K, Bytes)>) -> impl Iterator<Item = K> {
    let mut sums = BTreeMap::<K, Bytes>::new();
    parts.for_each(|(key, bytes)| *sums.entry(key).or_default() += bytes);
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_by_key(|sum| Reverse(sum.1));
    sums.into_iter().map(|sum| sum.0)
}
