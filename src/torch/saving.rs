//! What autograd does to a storage that it keeps through our hooks.

use parking_lot::MutexGuard;

use super::process::{self, Device};
use super::shim;
use super::storage_table::{Reach, StorageTable};
use super::table::Phase;
use crate::{Bytes, ObjectId, Result, Runtime, SiteId, Stream};

impl Device {
    /// Tells the runtime that autograd has saved an object.
    pub fn save(&self, id: ObjectId, site: SiteId, stream: Stream) -> Result<()> {
        let mut storages = self.storages.lock();
        if storages.has_unpacked && shim::current_phase() != Phase::Backward {
            storages.has_unpacked = false;
            if self.runtime.begin_forward() {
                Self::start_over(&mut storages);
                self.end_epoch(storages);
                storages = self.storages.lock();
            }
        }
        // A storage that is on loan or parked has been saved already, by a compiled graph.
        let is_news =
            storages.claims.get(&id).is_some_and(|it| it.loan.is_none() && it.addr.is_some());
        if is_news { self.announce(storages, id, site, stream) } else { Ok(()) }
    }

    pub(super) fn announce(
        &self,
        guard: MutexGuard<'_, StorageTable>,
        id: ObjectId,
        site: SiteId,
        stream: Stream,
    ) -> Result<()> {
        let _unused;
        let mut guard = guard;
        let storages = &mut *guard;
        self.park_unreachable(storages, false)?;
        if storages.claims.get(&id).is_none_or(|claim| claim.is_bound) {
            return Ok(());
        }
        if storages.reach > Reach::Nothing && shim::current_phase() != Phase::Backward {
            self.follow_the_period(storages, site, Phase::Forward, &[], Bytes::ZERO);
        }
        self.runtime.save(id, site, stream)?;
        if !self.runtime.wants_quote(id) {
            return Ok(());
        }
        if process::records_lineage() {
            _unused = self.offer(storages, id)?;
        } else {
            // What exists now counts as lasting, so that recipes can start from it.
            self.end_epoch(guard);
            process::record_lineage(self.index, true);
        }
        Ok(())
    }

    /// Ends one of autograd's holds. The last one ends the object's offer.
    pub fn release(&self, id: ObjectId) -> Result<()> {
        self.release_in(self.storages.lock(), id)
    }

    pub(super) fn release_in(
        &self,
        storages: MutexGuard<'_, StorageTable>,
        id: ObjectId,
    ) -> Result<()> {
        let mut ended = Vec::new();
        let mut storages = storages;
        if storages.release(id) {
            self.withdraw(&mut storages, id, &mut ended)?;
            self.runtime.unsave(id)?;
            if storages.held == 0 {
                self.end_epoch(storages);
            }
        } else {
            storages.note_if_abandoned(id);
        }
        Ok(())
    }

    /// Fetches a held storage for autograd, which ends its offer.
    pub fn unpack(&'static self, id: ObjectId, stream: Stream) -> Result<()> {
        let mut storages = self.storages.lock();
        storages.has_unpacked = true;
        let Some(claim) = storages.claims.get(&id) else { return Ok(()) };
        let has_offer = claim.offer.is_some() || claim.is_being_rebuilt;
        // Once objects are bound, prefetches start only at a switch point, so make this one.
        if storages.reach > Reach::Nothing && !claim.is_bound {
            self.switch(&mut storages, &[], stream)?;
        }
        if has_offer {
            self.end_offer(storages, id)?;
        } else {
            drop(storages);
        }
        self.fetch(id, stream, Runtime::fetch_beside)
    }
}
