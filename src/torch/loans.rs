//! Saved storages that a compiled graph can reach.
//!
//! A graph's code does nothing to a tensor but hand it to operators and kernels, all of which we see.
//! So it can be given a parked tensor, on *loan*. A loan counts as a hold but owns no reference, so it ends
//! when the storage dies, if not before.

use super::process::Device;
use super::storage_table::{Loan, StorageTable};
use crate::{ObjectId, Result, SiteId, Stream};

impl StorageTable {
    /// Puts a storage on loan to a graph. False if the storage can't be parked.
    fn lend(&mut self, id: ObjectId, loan: Loan) -> bool {
        let Some(claim) = self.claims.get_mut(&id).filter(|it| it.may_move && !it.is_bound) else {
            return false;
        };
        if claim.loan.replace(loan).is_none() {
            self.hold(id);
        }
        true
    }
}

impl Device {
    /// Saves a buffer that the graph goes on using.
    pub(super) fn save_for_graph(&self, id: ObjectId, site: SiteId, stream: Stream) -> Result<()> {
        let mut storages = self.storages.lock();
        let is_new = storages.claims.get(&id).is_some_and(|it| it.loan.is_none() && it.users == 0);
        if is_new && storages.lend(id, Loan::InUse) {
            self.announce(storages, id, site, stream)
        } else {
            Ok(())
        }
    }

    pub(super) fn park_for_graph(&self, id: ObjectId) -> Result<()> {
        let storages = &mut *self.storages.lock();
        let claim = storages.claims.get_mut(&id).filter(|it| it.can_be_bound() && it.users == 0);
        let Some(loan @ Loan::InUse) = claim.and_then(|it| it.loan.as_mut()) else { return Ok(()) };
        *loan = Loan::Idle;
        storages.reachable.remove(id);
        storages.repoint(id, None);
        self.runtime.park(id)
    }

    /// Lends a saved storage to a compiled backward instead of unpacking it. It is fetched at first use.
    pub fn lend_to_backward(&self, id: ObjectId) -> bool {
        !self.is_capturing() && self.storages.lock().lend(id, Loan::Idle)
    }

    /// Fetches a storage that is about to be used, if it may be parked.
    pub(super) fn take_back(&'static self, id: ObjectId, stream: Stream) -> Result<()> {
        if !self.storages.lock().is_away(id) {
            return Ok(());
        }
        self.unpack(id, stream).and_then(|()| self.end_loan(id))
    }

    pub(super) fn end_loan(&self, id: ObjectId) -> Result<()> {
        let mut storages = self.storages.lock();
        let loan = storages.claims.get_mut(&id).and_then(|claim| claim.loan.take());
        loan.map_or(Ok(()), |_| self.release_in(storages, id))
    }
}
