//! The storage table as the owner of the bound objects. Repointing a storage redirects every tensor on it,
//! so the script's tensor objects stay the same.

use super::storage_table::{Claim, Reach, StorageTable};
use super::{concealed, extensions, shim};
use crate::{Addr, ObjectId, Owner};

pub(super) struct StorageOwner<'a> {
    storages: &'a mut StorageTable,
    is_interrupting: Option<bool>,
    /// If set, the only object that can be switched.
    only: Option<ObjectId>,
}

fn has_unseen_addresses() -> bool {
    shim::hides_addresses() || extensions::is_on_the_stack()
}

impl StorageTable {
    /// The table as the `Owner` for one call into the runtime, on this thread.
    pub(super) fn owner(&mut self) -> StorageOwner<'_> {
        StorageOwner { storages: self, is_interrupting: None, only: None }
    }

    /// As `owner`, for a call that brings in one object whose address is being asked for. If an extension
    /// is asking, it may hold other addresses, so only that object may be switched.
    pub(super) fn owner_for(&mut self, id: ObjectId) -> StorageOwner<'_> {
        let only = has_unseen_addresses().then_some(id);
        StorageOwner { storages: self, is_interrupting: Some(false), only }
    }
}

impl StorageOwner<'_> {
    fn unbound(&self, is_wanted: impl Fn(&Claim) -> bool) -> Vec<ObjectId> {
        let storages = &*self.storages;
        let is_spare = |it: &Claim| it.users == 0 && storages.is_within(storages.reach, it);
        let spare = storages.claims.iter().filter(|(_, it)| is_spare(it) && is_wanted(it));
        let mut ids: Vec<_> = spare.map(|(&id, _)| id).collect();
        ids.sort();
        ids
    }
}

impl Owner for StorageOwner<'_> {
    fn can_rebind(&mut self, id: ObjectId) -> bool {
        let claim = self.storages.claims.get(&id).filter(|_| self.only.is_none_or(|it| it == id));
        claim.is_some_and(|claim| {
            claim.may_move
                && claim.users == claim.entering
                && !claim.storage.user_counter().may_have_been_read()
        })
    }

    fn was_written(&mut self, id: ObjectId) -> bool {
        self.storages.claims.get_mut(&id).is_none_or(|claim| std::mem::take(&mut claim.was_written))
    }

    fn rebind(&mut self, id: ObjectId, addr: Addr) {
        self.storages.repoint(id, Some(addr));
    }

    fn hides_writes(&mut self, id: ObjectId) -> bool {
        self.storages.claims.get(&id).is_none_or(|claim| claim.hides_writes)
    }

    fn hears_all_reads(&mut self) -> bool {
        concealed::are_allowed()
    }

    fn is_interrupting(&mut self) -> bool {
        *self.is_interrupting.get_or_insert_with(has_unseen_addresses)
    }

    /// Binds more storages: the old ones or, failing that, the young ones or, last, those that are saved but
    /// still reachable.
    fn enlist_more(&mut self) -> Vec<ObjectId> {
        self.storages.widen(Reach::Unsaved);
        if self.only.is_some() || self.is_interrupting() {
            return Vec::new();
        }
        let mut more = self.unbound(|claim| self.storages.is_old(claim));
        if more.is_empty() {
            more = self.unbound(|_| true);
        }
        if more.is_empty() {
            self.storages.widen(Reach::All);
            more = self.unbound(|_| true);
        }
        self.storages.mark_bound(&more);
        more
    }
}
