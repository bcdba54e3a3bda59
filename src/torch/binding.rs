//! Binding the storages that the script can reach, and telling the runtime of their uses.

use std::cell::Cell;
use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::ledger::{Ledger, Reach};
use super::period::Moment;
use super::process::{self, Device};
use super::shim;
use super::table::Phase;
use crate::{Bytes, Kind, ObjectId, Result, Stream, Tier};

/// An operator on lists runs in pieces of this part of the fast tier.
const PIECES_PER_BUDGET: u64 = 64;

thread_local! {
    static IS_OF_THE_JOB: Cell<bool> = const { Cell::new(false) };
}

/// Only the operators of the job's own threads age storages. Those of a loader or a collective come
/// at any time, and would make each pass look new.
pub(crate) fn join_the_job() {
    IS_OF_THE_JOB.set(true);
}

pub(super) fn is_of_the_job() -> bool {
    IS_OF_THE_JOB.get()
}

impl Device {
    /// Before an operator on these large objects, each with whether it is written. Their claims count
    /// it as entering.
    pub(super) fn before_operator(
        &self,
        ledger: &mut Ledger,
        operator: u64,
        large: &[(ObjectId, bool)],
        stream: Stream,
    ) -> Result<()> {
        if ledger.reach == Reach::Nothing {
            ledger.tick += 1;
            return Ok(());
        }
        let (phase, claims) = (shim::current_phase(), &ledger.claims);
        let is_free = |id| claims.get(id).is_some_and(|it| it.is_bound && it.users == it.entering);
        if !is_of_the_job() && phase != Phase::Backward && !large.iter().any(|it| is_free(&it.0)) {
            return Ok(());
        }
        join_the_job();
        ledger.tick += 1;
        self.bind_the_old(ledger, ledger.tick, phase, stream)?;
        let (mut uses, mut bytes) = (SmallVec::<[_; 8]>::new(), Bytes::ZERO);
        for &(id, writes) in large {
            let Some(claim) = ledger.claims.get(&id).filter(|it| it.is_bound) else { continue };
            uses.push((id, writes));
            bytes += claim.size;
            if writes && phase == Phase::Backward {
                ledger.period.note_gradient(id, claim.size);
            }
        }
        let Some(oldest) = uses.iter().map(|&(id, _)| id).min() else {
            ledger.operators = FxBuildHasher.hash_one((ledger.operators, operator));
            return match std::mem::take(&mut ledger.has_uses_to_end) {
                true => self.runtime.end_uses(stream, &mut ledger.owner()),
                false => Ok(()),
            };
        };
        self.follow_the_period(ledger, (operator, oldest), phase, &uses, bytes);
        self.switch(ledger, &uses, stream).map(|()| ledger.operators = operator)
    }

    pub(super) fn switch(
        &self,
        ledger: &mut Ledger,
        uses: &[(ObjectId, bool)],
        stream: Stream,
    ) -> Result<()> {
        self.park_unreachable(ledger, false)?;
        ledger.has_uses_to_end = false;
        let operators = std::mem::take(&mut ledger.operators);
        self.runtime.switch_after(operators, uses, stream, &mut ledger.owner())
    }

    /// Ends the pass if another begins with this moment.
    pub(super) fn follow_the_period(
        &self,
        ledger: &mut Ledger,
        what: impl Hash,
        phase: Phase,
        uses: &[(ObjectId, bool)],
        bytes: Bytes,
    ) {
        let moment =
            Moment { token: FxBuildHasher.hash_one((what, phase as u8)), phase, uses, bytes };
        if ledger.period.starts_over(&moment, self.runtime.scale())
            && self.runtime.end_pass_if_idle()
        {
            ledger.period.end_pass(false);
            process::ON_PERIOD.lock().take().inspect(|callback| callback());
        }
        ledger.period.note(&moment);
    }

    /// Binds what is old by `tick`.
    pub(super) fn bind_the_old(
        &self,
        ledger: &mut Ledger,
        tick: u64,
        phase: Phase,
        stream: Stream,
    ) -> Result<()> {
        while let Some(&(id, _)) = ledger.young.front().filter(|(_, old_at)| *old_at <= tick) {
            ledger.young.pop_front();
            if ledger.claims.get(&id).is_some_and(|claim| claim.holds > 0) {
                self.park_unreachable(ledger, ledger.reach == Reach::All)?;
            }
            let claim = ledger.claims.get(&id).filter(|it| ledger.is_within(ledger.reach, it));
            let Some(size) = claim.map(|claim| claim.size) else { continue };
            if phase == Phase::Backward {
                ledger.period.note_gradient(id, size);
            }
            self.enlist(ledger, id, stream)?;
        }
        Ok(())
    }

    pub(super) fn enlist(&self, ledger: &mut Ledger, id: ObjectId, stream: Stream) -> Result<()> {
        ledger.mark_bound(&[id]);
        self.runtime.enlist(id, stream, &mut ledger.owner())
    }

    /// Binds a reachable object, with a kind and a site for reports, and maybe a tier to stay in.
    pub fn label(&self, id: ObjectId, kind: Kind, site: &str, tier: Option<Tier>) -> Result<()> {
        let (stream, ledger) = (shim::current_stream(self.index)?, &mut *self.ledger.lock());
        let site = self.runtime.site(site);
        let Some(claim) = ledger.claims.get_mut(&id).filter(|it| it.may_move) else {
            return Ok(());
        };
        if claim.label.replace(site) == Some(site) && tier.is_none() {
            return Ok(());
        }
        if !claim.is_bound {
            ledger.widen(Reach::Unsaved);
            self.enlist(ledger, id, stream)?;
        }
        ledger.has_uses_to_end = true;
        self.runtime.bind(id, kind, site)?;
        tier.map_or(Ok(()), |tier| self.runtime.pin(id, tier))
    }

    /// Whether storages that the script can reach move too.
    pub fn is_binding(&self) -> bool {
        self.ledger.lock().reach > Reach::Nothing
    }

    pub fn is_bound(&self, id: ObjectId) -> bool {
        self.ledger.lock().claims.get(&id).is_some_and(|claim| claim.is_bound)
    }

    /// The bytes of the pieces for work on lists that makes `new` bytes, unless it should run whole.
    pub fn piece_size(&self, new: Bytes) -> Option<Bytes> {
        if !process::is_watching() || self.is_capturing() {
            return None;
        }
        let is_short = self.is_binding() || (new > Bytes::ZERO && new > self.runtime.room());
        is_short.then(|| (self.runtime.scale() / PIECES_PER_BUDGET).max(Bytes(1)))
    }
}
