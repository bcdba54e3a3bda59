//! Allocating and freeing PyTorch's blocks, and fixing them where they are.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::MutexGuard;

use super::claims::decode;
use super::lines::{self, Line};
use super::pools;
use super::process::{self, Device};
use super::storage_table::{Reach, StorageTable};
use super::table::Request;
use crate::{Addr, Allocation, Bytes, ObjectId, Result, Tier};

/// How many blocks have been allocated, on any device.
static BLOCKS: AtomicU64 = AtomicU64::new(0);

pub(super) fn so_far() -> u64 {
    BLOCKS.load(Ordering::Relaxed)
}

/// Frees the object that a deleter's context names. False if it is not ours.
pub(crate) fn free(context: u64) -> Result<bool> {
    if let Some((device, id)) = decode(context) {
        return device.free(device.storages.lock(), id).map(|()| true);
    }
    for device in process::open_devices() {
        let mut storages = device.storages.lock();
        match storages.at_address.remove(&Addr(context)) {
            Some((id, Some(_never_claimed))) => return device.runtime.free(id).map(|()| true),
            Some((id, None)) => return device.free(storages, id).map(|()| true),
            None => {}
        }
    }
    Ok(false)
}

impl Device {
    /// Allocates a block for PyTorch. `frames` lists the Python stack. `operator` is `Some` inside an
    /// operator, and holds that operator's source line if it is known.
    pub fn allocate(
        &self,
        request: &Request,
        frames: fn() -> Vec<&'static str>,
        operator: Option<Option<Line>>,
    ) -> Result<Allocation> {
        let (size, stream) = (Bytes(request.size), self.stream_for(request.stream, self.index)?);
        let origin = self.runtime.origins.here(size, frames);
        let wants_line = self.runtime.wants_lines();
        let line =
            wants_line.then(|| operator.flatten().or_else(|| lines::current(false))).flatten();
        let mut storages = self.storages.lock();
        if size >= self.min_object {
            let is_short =
                storages.reachable.has_lingering() && !self.runtime.can_make_room(size * 2);
            self.park_unreachable(&mut storages, is_short)?;
        }
        let object = match request.pool.key() {
            None => {
                self.runtime.allocate_from(origin, size, stream, Some(&mut storages.owner()))?
            }
            Some(pool) => MutexGuard::unlocked(&mut storages, || {
                pools::allocate(&self.runtime, pool, origin, request)
            })?,
        };
        let number = BLOCKS.fetch_add(1, Ordering::Relaxed);
        storages.at_address.insert(object.addr, (object.id, (!object.is_pooled).then_some(number)));
        line.map_or(Ok(()), |line| self.runtime.describe(object.id, None, line))?;
        if self.runtime.may_cross() {
            self.runtime.note_result(object.id, operator.is_some());
        }
        if object.tier == Tier::Slow {
            storages.widen(Reach::Unsaved);
        }
        if size >= self.min_object
            && !process::is_watching()
            && self.runtime.fast_used() > storages.rest.limit
        {
            storages.rest = Default::default();
            process::wake();
        }
        Ok(object)
    }

    fn free(&self, mut storages: MutexGuard<'_, StorageTable>, id: ObjectId) -> Result<()> {
        let mut ended = Vec::new();
        // A resize frees the object while autograd still holds it, so it may still have an offer.
        let outcome = self.withdraw(&mut storages, id, &mut ended);
        let claim = storages.remove_claim(id);
        let outcome = self.runtime.free(id).and(outcome);
        // Unlock first, since dropping the last reference to a storage may take the GIL.
        drop((storages, claim, ended));
        outcome
    }

    /// Keeps a reachable object at one address for the rest of its life. Its writes go unseen from now on. It
    /// is first brought to fast memory if `must` is set, or if fixed objects would still take at most
    /// half of that.
    pub fn fix(&'static self, id: ObjectId, must: bool) -> Result<()> {
        let stream = self.current_stream()?;
        self.take_back(id, stream)?;
        self.before_write(id, stream)?;
        let storages = &mut *self.storages.lock();
        let Some(claim) = storages.claims.get(&id) else { return Ok(()) };
        let (size, is_spilled) =
            (claim.size, || self.runtime.whereabouts(id).map(|it| it.0 == Tier::Slow));
        if must && claim.may_move && is_spilled()? {
            if !claim.is_bound {
                self.enlist(storages, id, stream)?;
            }
            self.runtime.pin(id, Tier::Fast)?;
        }
        if storages.claims.get(&id).is_some_and(|claim| claim.is_bound) {
            let has_room = storages.fixed_bytes + size <= self.runtime.capacity() / 2;
            if must || has_room {
                self.runtime.bring_in_bound(&[id], stream, &mut storages.owner_for(id))?;
            }
            self.reveal(storages, id)?;
            self.runtime.unbind(id, stream)?;
            storages.period.forget(id);
        }
        storages.unclaim(id);
        Ok(())
    }
}
