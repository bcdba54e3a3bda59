//! Binding the storages that the script can reach, and telling the runtime of their uses.

use std::cell::Cell;
use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::period::Moment;
use super::process::{self, Device};
use super::shim;
use super::storage_table::{Reach, StorageTable};
use super::table::Phase;
use crate::{Bytes, Kind, ObjectId, Result, Stream, Tier};

/// An operator on lists runs in pieces of the budget divided by this.
const PIECES_PER_BUDGET: u64 = 64;

thread_local! {
    static IS_OF_THE_JOB: Cell<bool> = const { Cell::new(false) };
}

/// Marks this thread as one of the job's own. Only their operators age storages: those of a data loader or
/// a collective come at any time, and would make each pass look new.
pub(crate) fn join_the_job() {
    IS_OF_THE_JOB.set(true);
}

pub(super) fn is_of_the_job() -> bool {
    IS_OF_THE_JOB.get()
}

impl Device {
    /// Binds the storages that have grown old, and brings in an operator's bound operands. `large` has its
    /// movable operands, each with whether it is written; their claims already count it as entering.
    pub(super) fn before_operator(
        &self,
        storages: &mut StorageTable,
        operator: u64,
        large: &[(ObjectId, bool)],
        stream: Stream,
    ) -> Result<()> {
        if storages.reach == Reach::Nothing {
            storages.tick += 1;
            return Ok(());
        }
        let (phase, claims) = (shim::current_phase(), &storages.claims);
        let is_free = |id| claims.get(id).is_some_and(|it| it.is_bound && it.users == it.entering);
        if !is_of_the_job() && phase != Phase::Backward && !large.iter().any(|it| is_free(&it.0)) {
            return Ok(());
        }
        join_the_job();
        storages.tick += 1;
        self.bind_the_old(storages, storages.tick, phase, stream)?;
        let (mut uses, mut bytes) = (SmallVec::<[_; 8]>::new(), Bytes::ZERO);
        for &(id, writes) in large {
            let Some(claim) = storages.claims.get(&id).filter(|it| it.is_bound) else { continue };
            uses.push((id, writes));
            bytes += claim.size;
            if writes && phase == Phase::Backward {
                storages.period.note_gradient(id, claim.size);
            }
        }
        let Some(oldest) = uses.iter().map(|&(id, _)| id).min() else {
            storages.operators = FxBuildHasher.hash_one((storages.operators, operator));
            return match std::mem::take(&mut storages.has_uses_to_end) {
                true => self.runtime.end_uses(stream, &mut storages.owner()),
                false => Ok(()),
            };
        };
        self.follow_the_period(storages, (operator, oldest), phase, &uses, bytes);
        self.switch(storages, &uses, stream).map(|()| storages.operators = operator)
    }

    pub(super) fn switch(
        &self,
        storages: &mut StorageTable,
        uses: &[(ObjectId, bool)],
        stream: Stream,
    ) -> Result<()> {
        self.park_unreachable(storages, false)?;
        storages.has_uses_to_end = false;
        let operators = std::mem::take(&mut storages.operators);
        self.runtime.switch_after(operators, uses, stream, &mut storages.owner())
    }

    /// Records an operator or a save, and first ends the pass if the job starts over with it.
    pub(super) fn follow_the_period(
        &self,
        storages: &mut StorageTable,
        what: impl Hash,
        phase: Phase,
        uses: &[(ObjectId, bool)],
        bytes: Bytes,
    ) {
        let moment =
            Moment { token: FxBuildHasher.hash_one((what, phase as u8)), phase, uses, bytes };
        if storages.period.starts_over(&moment, self.runtime.scale())
            && self.runtime.end_pass_if_idle()
        {
            Self::start_over(storages);
        }
        storages.period.note(&moment);
    }

    /// Begins a new pass after one has ended at a place that the job did not mark.
    pub(super) fn start_over(storages: &mut StorageTable) {
        storages.period.end_pass(false);
        process::ON_PERIOD.lock().take().inspect(|callback| callback());
    }

    /// Binds the storages that count as old at `tick`.
    pub(super) fn bind_the_old(
        &self,
        storages: &mut StorageTable,
        tick: u64,
        phase: Phase,
        stream: Stream,
    ) -> Result<()> {
        while let Some(&(id, _)) = storages.young.front().filter(|(_, old_at)| *old_at <= tick) {
            storages.young.pop_front();
            if storages.claims.get(&id).is_some_and(|claim| claim.holds > 0) {
                self.park_unreachable(storages, storages.reach == Reach::All)?;
            }
            let claim =
                storages.claims.get(&id).filter(|it| storages.is_within(storages.reach, it));
            let Some(size) = claim.map(|claim| claim.size) else { continue };
            if phase == Phase::Backward {
                storages.period.note_gradient(id, size);
            }
            self.enlist(storages, id, stream)?;
        }
        Ok(())
    }

    pub(super) fn enlist(
        &self,
        storages: &mut StorageTable,
        id: ObjectId,
        stream: Stream,
    ) -> Result<()> {
        storages.mark_bound(&[id]);
        self.runtime.enlist(id, stream, &mut storages.owner())
    }

    /// Binds a reachable object, with a kind and a site for reports, and maybe a tier to stay in.
    pub fn label(&self, id: ObjectId, kind: Kind, site: &str, tier: Option<Tier>) -> Result<()> {
        let (stream, storages) = (self.current_stream()?, &mut *self.storages.lock());
        let site = self.runtime.site(site);
        let Some(claim) = storages.claims.get_mut(&id).filter(|it| it.may_move) else {
            return Ok(());
        };
        if claim.label.replace(site) == Some(site) && tier.is_none() {
            return Ok(());
        }
        if !claim.is_bound {
            storages.widen(Reach::Unsaved);
            self.enlist(storages, id, stream)?;
        }
        storages.has_uses_to_end = true;
        self.runtime.bind(id, kind, site)?;
        tier.map_or(Ok(()), |tier| self.runtime.pin(id, tier))
    }

    /// Whether storages that the script can reach move too.
    pub fn is_binding(&self) -> bool {
        self.storages.lock().reach > Reach::Nothing
    }

    pub fn is_bound(&self, id: ObjectId) -> bool {
        self.storages.lock().claims.get(&id).is_some_and(|claim| claim.is_bound)
    }

    /// The piece size for an operator on lists that allocates `new` bytes, or `None` to run it whole.
    pub fn piece_size(&self, new: Bytes) -> Option<Bytes> {
        if !process::is_watching() || self.is_capturing() {
            return None;
        }
        let is_short = self.is_binding() || (new > Bytes::ZERO && !self.runtime.has_room_for(new));
        is_short.then(|| (self.runtime.scale() / PIECES_PER_BUDGET).max(Bytes(1)))
    }
}
