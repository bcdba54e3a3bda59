//! Dropping saved tensors, and replaying operators to get them back.
//!
//! A recipe's pointwise operators are not fused into one kernel. Most of their results are saved tensors
//! themselves, so fusing would save only about 1% of a transformer's step.

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::lineage::Standing;
use super::process::{self, Device};
use super::program::Program;
use super::storage::Retained;
use super::storage_table::{Claim, Input, Offer, StorageTable};
use super::{changes, claims};
use super::{gil, threads};
use crate::policy::recompute::Quote;
use crate::timing::Cost;
use crate::{Addr, Bytes, Error, ObjectId, Result, Runtime, Stream};

/// The host's time for one replayed call, where it only queues the work.
const SECONDS_TO_QUEUE: f64 = 30e-6;

impl Device {
    /// Offers the runtime a recipe for an object that has just been saved. The returned references have to
    /// be dropped outside the lock.
    pub(super) fn offer(&self, storages: &mut StorageTable, id: ObjectId) -> Result<Vec<Retained>> {
        let program = self.program(storages, id).filter(|it| storages.streaks.allow(it));
        let retain = |input| storages.claims.get(input)?.storage.retain();
        let inputs = program.iter().flat_map(|program| &program.inputs);
        let retained: Vec<Retained> = inputs.filter_map(retain).collect();
        let program = program.filter(|program| program.inputs.len() == retained.len());
        let quote = program.as_ref().map(|program| self.price(program));
        let is_accepted = self.runtime.offer(id, quote.as_ref())?;
        let Some(program) = program.filter(|_| is_accepted) else { return Ok(retained) };
        for &input in &program.inputs {
            storages.hold(input);
            storages.claims.entry(input).and_modify(|claim| claim.readers.push(id));
        }
        let inputs =
            retained.into_iter().map(|storage| Input { storage, copied_on: None }).collect();
        let offer = Some(Box::new(Offer { program, inputs, outlasts_a_graph: false }));
        storages.claims.entry(id).and_modify(|claim| claim.offer = offer);
        Ok(Vec::new())
    }

    fn program(&self, storages: &StorageTable, id: ObjectId) -> Option<Program> {
        let standing = |object, value| match storages.claims.get(&object) {
            Some(claim) if claim.value != Some(value) => Standing::Gone,
            Some(Claim { offer: Some(offer), .. }) if offer.outlasts_a_graph => Standing::Passing,
            Some(claim) if claim.holds > 0 || claim.size < self.min_object => Standing::Kept,
            Some(claim) if claim.born_in != storages.lineage.epoch() => Standing::Lasting,
            Some(_) => Standing::Passing,
            None => Standing::Gone,
        };
        let claim = storages.claims.get(&id).filter(|claim| claim.offer.is_none())?;
        storages.lineage.program(claim.value?, standing)
    }

    fn seconds_for(&self, program: &Program) -> f64 {
        program.work as f64 / self.runtime.backend().memory_speed()
    }

    fn price(&self, program: &Program) -> Quote {
        let backend = self.runtime.backend();
        let calls = program.steps.len().max(1) as f64;
        let cost = Cost {
            device: self.seconds_for(program),
            host: backend.host_clock().map_or(0.0, |_| calls * SECONDS_TO_QUEUE),
        };
        let inputs = program.inputs.clone();
        Quote { signature: program.signature, cost, peak: program.peak(), inputs }
    }

    /// Ends an object's offer, and the offers of inputs that only it held. They are put in `ended`, which
    /// has to be dropped outside the lock.
    pub(super) fn withdraw(
        &self,
        storages: &mut StorageTable,
        id: ObjectId,
        ended: &mut Vec<Offer>,
    ) -> Result<()> {
        let mut waiting = SmallVec::<[_; 4]>::from_slice(&[id]);
        while let Some(id) = waiting.pop() {
            let Some(offer) = storages.claims.get_mut(&id).and_then(|it| it.offer.take()) else {
                continue;
            };
            let held: Vec<ObjectId> = offer.held().collect();
            ended.push(*offer);
            self.runtime.withdraw(id)?;
            for input in held {
                storages.claims.entry(input).and_modify(|it| it.readers.retain(|it| *it != id));
                if storages.release(input) {
                    self.runtime.unsave(input)?;
                    waiting.push(input);
                }
            }
        }
        Ok(())
    }

    /// Ends an object's offer, after rebuilding the object if it has been dropped.
    pub(super) fn end_offer(
        &'static self,
        storages: MutexGuard<'_, StorageTable>,
        id: ObjectId,
    ) -> Result<()> {
        let is_missing = self.keep_unless_dropped(&storages, id);
        drop(storages);
        if is_missing {
            gil::with(|| self.restore(id))?;
        }
        let mut ended = Vec::new();
        let mut storages = self.storages.lock();
        self.withdraw(&mut storages, id, &mut ended)
    }

    /// Prepares for a write to an object: dropped or deferred tensors that depend on it get a copy of it.
    pub(super) fn before_write(&self, id: ObjectId, stream: Stream) -> Result<()> {
        let mut storages = self.storages.lock();
        let Some(claim) = storages.claims.get_mut(&id) else { return Ok(()) };
        claim.value = None;
        let (is_needed, replayed_on) = (claim.is_needed_to_rebuild(), claim.replayed_on.take());
        let is_leaf = claim.leaf.strong_count() > 0;
        drop(storages);
        if is_leaf {
            self.replace_leaf(id, stream)?;
        }
        if is_needed {
            self.free_from_offers(id, stream)?;
        }
        replayed_on.map_or(Ok(()), |other| self.runtime.follow(stream, other))
    }

    fn free_from_offers(&self, id: ObjectId, stream: Stream) -> Result<()> {
        let (mut ended, mut replaced) = (Vec::new(), Vec::new());
        let _rebuilding = threads::lock(&self.rebuilding);
        let mut storages = self.storages.lock();
        self.withdraw(&mut storages, id, &mut ended)?;
        let readers =
            |storages: &StorageTable| storages.claims.get(&id).map(|claim| claim.readers.clone());
        for reader in readers(&storages).unwrap_or_default() {
            if !self.runtime.is_dropped(reader) {
                self.withdraw(&mut storages, reader, &mut ended)?;
            }
        }
        let needed = storages.claims.get(&id).filter(|claim| !claim.readers.is_empty());
        let Some(original) = needed.and_then(|claim| claim.storage.retain()) else { return Ok(()) };
        // Keep the original in use, since the copy allocates before it reads the address.
        storages.claims.entry(id).and_modify(Claim::begin_use);
        let copy = MutexGuard::unlocked(&mut storages, || {
            let original = original;
            let copy = self.runtime.refuse_in_capture(id).and_then(|()| original.storage().copy());
            // Claim the copy so that it can move: it may last for steps, and every weight may get one.
            copy.inspect(|copy| _ = claims::claim_if_new(copy.storage(), 0, false))
        });
        storages.end_use(id, false);
        let copy = copy?;
        for reader in readers(&storages).unwrap_or_default() {
            let offer = storages.claims.get_mut(&reader).and_then(|claim| claim.offer.as_mut());
            let Some(Offer { program, inputs, .. }) = offer.map(Box::as_mut) else { continue };
            for (_, input) in program.inputs.iter().zip(inputs).filter(|it| *it.0 == id) {
                let copy = Input { storage: copy.clone(), copied_on: Some(stream) };
                replaced.push(std::mem::replace(input, copy));
            }
            if storages.release(id) {
                self.runtime.unsave(id)?;
            }
        }
        storages.claims.entry(id).and_modify(|claim| claim.readers.clear());
        drop(storages);
        Ok(())
    }

    /// Keeps an object from being dropped. True if it has been dropped already. It needs the storage table's
    /// lock, under which any thread's allocation may drop an object.
    pub(super) fn keep_unless_dropped(&self, _: &StorageTable, id: ObjectId) -> bool {
        self.runtime.withdraw(id).is_ok_and(|is_there| !is_there)
    }

    /// Rebuilds a dropped object, after its dropped inputs.
    pub(super) fn restore(&'static self, id: ObjectId) -> Result<()> {
        self.runtime.refuse_in_capture(id)?;
        let _rebuilding = threads::lock(&self.rebuilding);
        let mut chain = vec![id];
        while let Some(&id) = chain.last() {
            let storages = self.storages.lock();
            let offer = storages.claims.get(&id).and_then(|claim| claim.offer.as_ref());
            let missing = offer
                .and_then(|offer| offer.held().find(|&it| self.keep_unless_dropped(&storages, it)));
            drop(storages);
            match missing {
                Some(input) => chain.push(input),
                None => chain.pop().map_or(Ok(()), |ready| self.rebuild(ready))?,
            }
        }
        Ok(())
    }

    /// Rebuilds one dropped object, none of whose inputs may be dropped.
    fn rebuild(&'static self, id: ObjectId) -> Result<()> {
        let take =
            |claim: &mut Claim| claim.offer.take().inspect(|_| claim.is_being_rebuilt = true);
        let offer = self.storages.lock().claims.get_mut(&id).and_then(take);
        let Some(offer) = offer else { return Ok(()) };
        let mut in_use = Vec::new();
        self.runtime.begin_rebuild();
        let seconds = self.seconds_for(&offer.program);
        let outcome = self.replay(&offer, &mut in_use).and_then(|it| self.adopt(id, &it, seconds));
        self.runtime.end_rebuild();
        let mut ended = Vec::new();
        let mut storages = self.storages.lock();
        in_use.iter().for_each(|(input, _)| storages.end_use(*input, false));
        storages
            .claims
            .entry(id)
            .and_modify(|it| (it.offer, it.is_being_rebuilt) = (Some(offer), false));
        let outcome = outcome.and_then(|()| self.withdraw(&mut storages, id, &mut ended));
        drop(storages);
        outcome
    }

    /// Runs an offer's program. `in_use` gets a reference to each input, which keeps it from being parked.
    fn replay(
        &'static self,
        offer: &Offer,
        in_use: &mut Vec<(ObjectId, Retained)>,
    ) -> Result<Retained> {
        changes::check_replay(|| offer.program.is_outdated())?;
        let stream = self.current_stream()?;
        for (&id, Input { storage, copied_on }) in offer.program.inputs.iter().zip(&offer.inputs) {
            let claimed = claims::claimed(storage.storage()).map(|(_, id)| id);
            if copied_on.is_none() && claimed != Some(id) {
                return Err(Error::Object { id, problem: "was resized while a rebuild needed it" });
            }
            copied_on.map_or(Ok(()), |other| self.runtime.follow(stream, other))?;
            if let Some(id) = claimed {
                in_use.push((id, storage.clone()));
                self.use_input(id, stream)?;
            }
            if copied_on.is_some() {
                let copy = self.object_at(Addr(storage.storage().view().data));
                copy.map_or(Ok(()), |copy| self.runtime.record_stream(copy, stream))?;
            }
        }
        offer.program.run(&offer.inputs.iter().map(|input| &input.storage).collect::<Vec<_>>())
    }

    /// Brings in an input of a rebuild and marks it in use, without recording that in the pass.
    fn use_input(&self, id: ObjectId, stream: Stream) -> Result<()> {
        let mut storages = self.storages.lock();
        let Some(claim) = storages.claims.get_mut(&id) else { return Ok(()) };
        claim.begin_use();
        claim.replayed_on = Some(stream);
        if !claim.is_bound {
            drop(storages);
            return self.fetch(id, stream, Runtime::fetch_input);
        }
        claim.entering = 1;
        let outcome = self.runtime.bring_in_bound(&[id], stream, &mut storages.owner());
        storages.claims.entry(id).and_modify(|claim| claim.entering = 0);
        outcome.and_then(|()| self.reveal(&mut storages, id))
    }

    /// Gives a dropped object the memory of `rebuilt`, which must not be used again.
    fn adopt(&self, id: ObjectId, rebuilt: &Retained, seconds: f64) -> Result<()> {
        let foreign = Error::Object { id, problem: "was rebuilt in memory that is not ours" };
        let (view, storages) = (rebuilt.storage().view(), &mut *self.storages.lock());
        let at = (Addr(view.data), Bytes(view.size));
        let source = self.claim(storages, rebuilt.storage(), at, 0).ok_or(foreign)?;
        self.runtime.restore(id, source, seconds).map(|()| storages.repoint(source, None))
    }

    /// Forgets the lineage, which is needed only until the tensors that it describes have been saved.
    pub(super) fn end_epoch(&self, mut storages: MutexGuard<'_, StorageTable>) {
        storages.lineage.end_epoch();
        storages.reachable.start_over();
        storages.kept_bytes = Default::default();
        let kept = std::mem::take(&mut storages.kept);
        drop((storages, kept));
        process::record_lineage(self.index, self.runtime.may_rebuild());
    }
}
