//! The table that maps PyTorch's storages to the runtime's objects.
//!
//! A storage that an operator has allocated is *claimed*: the context of its deleter then names the
//! object, so that its address can change, and its barrier is armed whenever no operator uses it. A
//! saved one is parked once only its *holds* can reach it: the references of autograd and of recipes. Any
//! other is bound once it is old.

use std::collections::VecDeque;
use std::sync::Weak;

use rustc_hash::FxHashMap;

use super::changes::Streaks;
use super::ease::Ease;
use super::lineage::{Lineage, ValueId};
use super::period::Period;
use super::program::{Call, Program};
use super::reachable::Reachable;
use super::storage::{Claimed, Retained, UserCounter};
use super::table::NOWHERE;
use super::tiles::Leaf;
use super::widths::Widths;
use crate::ids::ObjectMap;
use crate::runtime::Pressure;
use crate::{Addr, Bytes, ObjectId, SiteId, Stream};

/// A storage that outlives this many operators on large tensors is no temporary.
const OLD_AGE: u64 = 32;

/// The address of a parked storage. Nothing is mapped there; null would make the storage look empty.
const PARKED: Addr = Addr(NOWHERE - 512);

#[derive(Default)]
pub(crate) struct StorageTable {
    /// The object at each address, with its block's serial number if it may still be claimed.
    pub at_address: FxHashMap<Addr, (ObjectId, Option<u64>)>,
    pub claims: ObjectMap<Claim>,
    /// The saved storages that are not parked, each with how many of its references are holds.
    pub reachable: Reachable<(UserCounter, u32)>,
    /// How many claims have holds.
    pub held: usize,
    pub reach: Reach,
    /// The job's operators on large tensors so far.
    pub tick: u64,
    /// A hash of the operators since the latest switch point.
    pub operators: u64,
    /// The claims that may be bound later, each with the tick at which it is old.
    pub young: VecDeque<(ObjectId, u64)>,
    /// Whether an operator has let go of a bound object since the runtime was last told.
    pub has_uses_to_end: bool,
    /// The bytes of the claims that may move, of those among them that are parked, and of those that are fixed.
    pub movable_bytes: Bytes,
    pub parked_bytes: Bytes,
    pub fixed_bytes: Bytes,
    pub period: Period,
    /// Whether anything has been unpacked since a forward last saved.
    pub has_unpacked: bool,
    pub lineage: Lineage<Call>,
    /// Small storages that the lineage keeps alive.
    pub kept: Vec<Retained>,
    pub kept_bytes: Bytes,
    pub streaks: Streaks,
    pub latest_stream: Option<Stream>,
    /// The runtime's figures at the end of the latest step.
    pub pressure: Pressure,
    pub rest: Rest,
    pub ease: Ease,
    pub widths: Widths,
}

/// Which of the storages that the script can reach are bound. It only ever widens.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    #[default]
    Nothing,
    /// All except the storages that the current forward has made and saved, which can be rebuilt once parked.
    Unsaved,
    All,
}

#[derive(Default)]
pub(crate) struct Rest {
    /// The memory use that ends a rest, since the job has then outgrown its earlier peak.
    pub limit: Bytes,
    pub calm_steps: u32,
}

/// What is known of one claimed storage. The storage's deleter removes it.
pub(crate) struct Claim {
    pub storage: Claimed,
    pub size: Bytes,
    /// The storage's address, or `None` while it is parked.
    pub addr: Option<Addr>,
    /// Whether it is large enough to move, and not fixed.
    pub may_move: bool,
    /// Whether it is large enough, but fixed.
    pub is_fixed: bool,
    /// The number of its holds: the tensors on it that autograd keeps through our hooks, and the offers that
    /// read it.
    pub holds: u32,
    /// A compiled graph's loan of the storage, which counts as one of `holds`.
    pub loan: Option<Loan>,
    /// How many running operators use the storage, and how many of those have yet to read its address.
    pub users: u32,
    pub entering: u32,
    /// The users that are collectives, and have taken its address already.
    pub served: u32,
    pub is_bound: bool,
    pub label: Option<SiteId>,
    /// Whether it has been written since the runtime last asked.
    pub was_written: bool,
    /// Whether it has ever been given to an operator that may write without saying so.
    pub hides_writes: bool,
    /// The lineage's epoch, and the table's `tick`, when the storage was claimed.
    pub born_in: u32,
    pub born_at: u64,
    pub value: Option<ValueId>,
    pub offer: Option<Box<Offer>>,
    /// Whether a thread has taken the offer out to replay it.
    pub is_being_rebuilt: bool,
    /// The objects whose offers read it.
    pub readers: Vec<ObjectId>,
    /// The stream of a rebuild that has read it, which the job does not know to wait for.
    pub replayed_on: Option<Stream>,
    /// The handle through which deferred operators read the storage.
    pub leaf: Weak<Leaf>,
}

/// What a compiled graph is doing with a saved storage.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Loan {
    InUse,
    /// The graph is not using the storage, which has to be fetched before its next use.
    Idle,
}

/// An offer to rebuild a saved object. It lasts until the object's last hold ends, or it is unpacked.
pub(crate) struct Offer {
    pub program: Program,
    pub inputs: Vec<Input>,
    /// Whether the object, or one that it is rebuilt from, is kept only for the sake of other offers. No new
    /// offer may build on it, or a loop that feeds its output back in would keep every
    /// iteration's tensors alive.
    pub outlasts_a_graph: bool,
}

pub(crate) struct Input {
    pub storage: Retained,
    /// If the object has been written since, the storage is a copy that was made on this stream.
    /// Otherwise it counts among the object's holds.
    pub copied_on: Option<Stream>,
}

impl Offer {
    pub fn held(&self) -> impl Iterator<Item = ObjectId> {
        let inputs = self.program.inputs.iter().zip(&self.inputs);
        inputs.filter(|(_, input)| input.copied_on.is_none()).map(|(&id, _)| id)
    }
}

impl Claim {
    pub fn begin_use(&mut self) {
        self.users += 1;
        if self.users == self.served + 1 {
            self.storage.set_barrier(false);
        }
    }

    pub fn is_needed_to_rebuild(&self) -> bool {
        self.offer.is_some() || !self.readers.is_empty()
    }

    /// Whether anything has to be done before it is written.
    pub fn is_relied_on(&self) -> bool {
        self.is_needed_to_rebuild() || self.replayed_on.is_some() || self.leaf.strong_count() > 0
    }

    pub fn can_be_bound(&self) -> bool {
        self.may_move && !self.is_bound && self.addr.is_some()
    }
}

impl StorageTable {
    pub fn add_claim(&mut self, id: ObjectId, storage: Claimed, at: (Addr, Bytes), may_move: bool) {
        let claim = Claim {
            storage,
            size: at.1,
            addr: Some(at.0),
            may_move,
            is_fixed: false,
            holds: 0,
            loan: None,
            users: 0,
            entering: 0,
            served: 0,
            is_bound: false,
            label: None,
            was_written: false,
            hides_writes: false,
            born_in: self.lineage.epoch(),
            born_at: self.tick,
            value: None,
            offer: None,
            is_being_rebuilt: false,
            readers: Vec::new(),
            replayed_on: None,
            leaf: Weak::new(),
        };
        self.movable_bytes += if may_move { at.1 } else { Bytes::ZERO };
        self.claims.insert(id, claim);
    }

    /// Removes and returns an object's claim, which has to be dropped outside the lock.
    pub fn remove_claim(&mut self, id: ObjectId) -> Option<Claim> {
        let claim = self.claims.remove(&id)?;
        match claim.addr {
            Some(addr) => _ = self.at_address.remove(&addr),
            None => self.parked_bytes -= claim.size,
        }
        if claim.holds > 0 {
            self.held -= 1;
            self.reachable.remove(id);
        }
        if claim.is_bound {
            self.period.forget(id);
        }
        if claim.is_fixed {
            self.fixed_bytes -= claim.size;
        } else if claim.may_move {
            self.movable_bytes -= claim.size;
        }
        Some(claim)
    }

    pub fn end_use(&mut self, id: ObjectId, has_written: bool) {
        let Some(claim) = self.claims.get_mut(&id) else { return };
        claim.users -= 1;
        claim.was_written |= has_written;
        self.has_uses_to_end |= claim.is_bound;
        if claim.users == claim.served {
            claim.storage.set_barrier(true);
        }
    }

    /// Marks a use as a collective's that already has the address, so that the barrier can be armed again.
    /// Call it with `false` before that use ends.
    pub fn set_served(&mut self, id: ObjectId, is_served: bool) {
        let Some(claim) = self.claims.get_mut(&id) else { return };
        if is_served {
            claim.served += 1;
        } else {
            claim.served -= 1;
        }
        if is_served && claim.users == claim.served {
            claim.storage.set_barrier(true);
        }
    }

    /// Gives a claimed storage another address, or none.
    pub fn repoint(&mut self, id: ObjectId, addr: Option<Addr>) {
        let Some(claim) = self.claims.get_mut(&id) else { return };
        match std::mem::replace(&mut claim.addr, addr) {
            Some(old) => _ = self.at_address.remove(&old),
            None => self.parked_bytes -= claim.size,
        }
        match addr {
            Some(addr) => _ = self.at_address.insert(addr, (id, None)),
            None => self.parked_bytes += claim.size,
        }
        claim.storage.repoint(addr.unwrap_or(PARKED));
    }

    /// Whether a storage is parked or idle on loan, and so has to be fetched before an operator uses it.
    pub fn is_away(&self, id: ObjectId) -> bool {
        self.claims.get(&id).is_some_and(|it| it.addr.is_none() || it.loan == Some(Loan::Idle))
    }

    /// Counts a hold on a claimed storage. The reference that it stands for must exist already.
    pub fn hold(&mut self, id: ObjectId) {
        let Some(claim) = self.claims.get_mut(&id) else { return };
        claim.holds += 1;
        let (is_first, is_parkable) = (claim.holds == 1, claim.can_be_bound());
        self.held += usize::from(is_first);
        self.update_reachable(id, is_parkable && !is_first);
    }

    /// Ends a hold, and says whether it was the last. Drop the hold's reference only afterwards, or a
    /// reference of the script's would be counted as the hold's.
    pub fn release(&mut self, id: ObjectId) -> bool {
        let Some(claim) = self.claims.get_mut(&id) else { return false };
        claim.holds -= 1;
        let (is_last, was_listed) = (claim.holds == 0, claim.can_be_bound());
        self.held -= usize::from(is_last);
        self.update_reachable(id, was_listed);
        if is_last && was_listed {
            self.let_age(id);
        }
        is_last
    }

    /// If only other offers still hold an object, sets `outlasts_a_graph` on its offer and all that
    /// build on it.
    pub fn note_if_abandoned(&mut self, id: ObjectId) {
        let is_abandoned = |it: &Claim| it.offer.is_some() && it.holds as usize == it.readers.len();
        let mut waiting =
            Vec::from_iter(self.claims.get(&id).is_some_and(is_abandoned).then_some(id));
        while let Some(id) = waiting.pop() {
            if let Some(Claim { offer: Some(offer), readers, .. }) = self.claims.get_mut(&id)
                && !std::mem::replace(&mut offer.outlasts_a_graph, true)
            {
                waiting.extend(&*readers);
            }
        }
    }

    /// Brings `reachable` up to date with a claim.
    pub fn update_reachable(&mut self, id: ObjectId, was_listed: bool) {
        if was_listed {
            self.reachable.remove(id);
        }
        if let Some(claim) = self.claims.get(&id).filter(|it| it.can_be_bound() && it.holds > 0) {
            let references = claim.holds - u32::from(claim.loan.is_some());
            self.reachable.add(id, (claim.storage.user_counter(), references));
        }
    }

    /// Queues a claim to be bound once it is old, if it lives that long.
    pub fn let_age(&mut self, id: ObjectId) {
        if self.reach > Reach::Nothing {
            self.young.push_back((id, self.tick + OLD_AGE));
        }
    }

    pub fn is_old(&self, claim: &Claim) -> bool {
        claim.is_bound || claim.born_at + OLD_AGE <= self.tick
    }

    /// Whether a claim could be bound, and is one of those that `reach` covers.
    pub fn is_within(&self, reach: Reach, claim: &Claim) -> bool {
        let is_unsaved = claim.holds == 0 || claim.born_in != self.lineage.epoch();
        claim.can_be_bound() && reach >= if is_unsaved { Reach::Unsaved } else { Reach::All }
    }

    /// Widens the reach. The storages that it now covers are bound as they grow old.
    pub fn widen(&mut self, reach: Reach) {
        if reach <= self.reach {
            return;
        }
        self.reach = reach;
        let unbound = self.claims.iter().filter(|(_, claim)| claim.can_be_bound());
        let mut young: Vec<_> = unbound.map(|(&id, claim)| (id, claim.born_at + OLD_AGE)).collect();
        young.sort();
        self.young = young.into();
    }

    /// Fixes every storage where it is. False, and no change, while any is held or bound.
    pub fn give_up_claims(&mut self) -> bool {
        if self.held > 0 || self.claims.values().any(|claim| claim.is_bound) {
            return false;
        }
        let ids: Vec<ObjectId> = self.claims.keys().copied().collect();
        ids.into_iter().for_each(|id| self.unclaim(id));
        true
    }

    /// Leaves a reachable storage as stock PyTorch would have it. The runtime must not have it bound.
    pub fn unclaim(&mut self, id: ObjectId) {
        let Some(claim) = self.claims.get_mut(&id) else { return };
        let was_listed = claim.may_move && claim.holds > 0;
        if std::mem::take(&mut claim.may_move) {
            claim.is_fixed = true;
            self.fixed_bytes += claim.size;
            self.movable_bytes -= claim.size;
        }
        (claim.is_bound, claim.value) = (false, None);
        claim.storage.unclaim();
        self.update_reachable(id, was_listed);
    }

    /// Marks claims as bound. The caller has the runtime bind them.
    pub fn mark_bound(&mut self, ids: &[ObjectId]) {
        for &id in ids {
            let Some(claim) = self.claims.get_mut(&id) else { continue };
            (claim.is_bound, self.has_uses_to_end) = (true, true);
            if claim.holds > 0 {
                self.reachable.remove(id);
            }
        }
    }
}
