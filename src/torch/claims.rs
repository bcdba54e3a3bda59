//! Claiming storages, finding their claims, and parking and fetching those that are saved.

use super::ease::UnwatchedIf;
use super::process::{self, Device, MOST_DEVICES};
use super::storage::Storage;
use super::storage_table::{Reach, StorageTable};
use super::table::{Phase, Saver, StorageView};
use super::{binding, shim};
use crate::{Addr, Allocation, Bytes, ObjectId, Owner, Result, Runtime, Stream};

/// The device index in the context of a deferred storage.
pub(super) const DEFERRED: usize = MOST_DEVICES;
/// A recomputed storage is large if it is more than the budget divided by this.
const RECOMPUTED_PER_BUDGET: u64 = 32;
const OWNERS: u64 = 2 * MOST_DEVICES as u64;

pub(super) type Fetch =
    fn(&Runtime, ObjectId, Stream, Option<&mut dyn Owner>) -> Result<Allocation>;

/// The device and the object of a claimed storage.
pub(crate) fn claimed(storage: Storage) -> Option<(&'static Device, ObjectId)> {
    decode(storage.view().context)
}

/// The device and the object of a claimed storage, if it is large enough to move.
pub(crate) fn movable(storage: Storage) -> Option<(&'static Device, ObjectId)> {
    movable_context(storage).and_then(decode)
}

pub(crate) fn movable_context(storage: Storage) -> Option<u64> {
    let view = storage.view();
    decode(view.context).filter(|it| Bytes(view.size) >= it.0.min_object).map(|_| view.context)
}

/// The device and the object that a deleter's context names. A claimed storage's context is odd; any other
/// storage's is its address, which is even.
pub(crate) fn decode(context: u64) -> Option<(&'static Device, ObjectId)> {
    let (device, id) = split(context);
    Some((process::open_device(device).filter(|_| context & 1 == 1)?, id))
}

/// Splits a claimed storage's context into its device index and its object.
pub(crate) fn split(context: u64) -> (usize, ObjectId) {
    (((context >> 1) % OWNERS) as usize, ObjectId((context >> 1) / OWNERS))
}

pub(super) fn context(device: usize, id: ObjectId) -> u64 {
    (id.0 * OWNERS + device as u64) << 1 | 1
}

pub(crate) fn object_at(addr: Addr) -> Option<(&'static Device, ObjectId)> {
    process::open_devices().find_map(|device| Some((device, device.object_at(addr)?)))
}

/// Claims a storage and arms its barrier, unless its block is among the first `older` ever allocated. A
/// short-lived storage (`is_passing`) may be left unclaimed while the job is at ease.
pub(super) fn claim_if_new(
    storage: Storage,
    older: u64,
    is_passing: bool,
) -> Option<(&'static Device, ObjectId, Bytes)> {
    let view = storage.view();
    let device =
        process::open_device(view.device as usize).filter(|_| view.data == view.context)?;
    let size = Bytes(view.size);
    // A small storage is watched only so that a recipe can read it.
    if size < device.min_object
        && shim::current_phase() == Phase::Backward
        && shim::current_saver() == Saver::Nobody
    {
        return None;
    }
    let storages = &mut *device.storages.lock();
    // Checked under the lock, so that no claim is made after a rest has begun and given up all claims.
    if !process::is_watching() || (is_passing && device.can_leave_alone(storages, &view, older)) {
        return None;
    }
    let id = device.claim(storages, storage, (Addr(view.data), size), older)?;
    // What a checkpoint recomputes is used at once. Binding it would make nearly every operator of the
    // backward a switch point, so unless it is large it is bound only when nothing else can move.
    let is_recomputed = || {
        shim::current_phase() == Phase::Backward
            && shim::current_saver() == Saver::Others
            && size <= device.runtime.scale() / RECOMPUTED_PER_BUDGET
    };
    if binding::is_of_the_job()
        && size >= device.min_object
        && storages.reach > Reach::Nothing
        && !is_recomputed()
    {
        storages.let_age(id);
    }
    Some((device, id, size))
}

/// Keeps the block at this address from ever being claimed.
pub(super) fn never_claim(addr: Addr) {
    for device in process::open_devices() {
        device.storages.lock().at_address.entry(addr).and_modify(|entry| entry.1 = None);
    }
}

impl Device {
    fn can_leave_alone(&self, storages: &mut StorageTable, view: &StorageView, older: u64) -> bool {
        let (size, block) = (Bytes(view.size), storages.at_address.get(&Addr(view.data)));
        // Only new blocks count as results, since an in-place operator also returns its
        // old, unclaimed storage.
        if storages.reach > Reach::Nothing || block.is_none_or(|it| it.1 < Some(older)) {
            return false;
        }
        let doing = (shim::current_phase(), shim::current_saver());
        if storages.ease.begins_step(doing.0) {
            storages.ease.begin_step(self.runtime.demand());
            self.runtime.set_watched_results(storages.ease.watched_results());
        }
        let Some(condition) = storages.ease.covers(doing, size, storages.parked_bytes) else {
            return false;
        };
        let before = storages.pressure;
        self.runtime.try_to_leave_unwatched(size, storages.movable_bytes, |now| match condition {
            UnwatchedIf::NothingLeaves => now.work() == before.work(),
            UnwatchedIf::NothingSpills => now.spilled == before.spilled,
        })
    }

    pub(super) fn claim(
        &self,
        storages: &mut StorageTable,
        storage: Storage,
        at: (Addr, Bytes),
        older: u64,
    ) -> Option<ObjectId> {
        let &mut (id, ref mut number) = storages.at_address.get_mut(&at.0)?;
        number.take_if(|number| *number >= older)?;
        let storage = storage.claim(context(self.index, id));
        storage.set_barrier(true);
        storages.add_claim(id, storage, at, at.1 >= self.min_object);
        Some(id)
    }

    pub fn object_at(&self, addr: Addr) -> Option<ObjectId> {
        self.storages.lock().at_address.get(&addr).map(|entry| entry.0)
    }

    /// Makes a held storage usable on `stream`. The caller must have a tensor on it that is not one of the
    /// holds, so that it stays unparked.
    pub(super) fn fetch(&self, id: ObjectId, stream: Stream, how: Fetch) -> Result<()> {
        let storages = &mut *self.storages.lock();
        self.park_unreachable(storages, false)?;
        let Some(claim) = storages.claims.get(&id).filter(|it| !it.is_bound) else { return Ok(()) };
        let was_parked = claim.addr.is_none();
        let object = how(&self.runtime, id, stream, Some(&mut storages.owner()))?;
        if was_parked {
            storages.repoint(id, Some(object.addr));
            storages.update_reachable(id, false);
        }
        Ok(())
    }

    /// Parks the saved storages that the script has let go of. Unless `is_thorough`, it checks only the
    /// recently saved ones and a sample of the rest.
    pub(super) fn park_unreachable(
        &self,
        storages: &mut StorageTable,
        is_thorough: bool,
    ) -> Result<()> {
        let let_go =
            storages.reachable.take(is_thorough, |&(it, holds)| it.is_only_reached_by(holds));
        let park = |id| {
            storages.repoint(id, None);
            self.runtime.park(id)
        };
        // Try every one even after a failure, since they have all been taken out of `reachable`.
        let_go.into_iter().map(park).fold(Ok(()), Result::and)
    }
}
