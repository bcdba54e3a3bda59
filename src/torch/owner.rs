//! The storage table as the owner of the bound objects. Repointing a storage redirects every tensor on it,
//! so the user's objects stay what they were.

use super::storage_table::{Claim, Reach, StorageTable};
use super::{extensions, shim};
use crate::{Addr, ObjectId, Owner};

pub(super) struct StorageOwner<'a> {
    storages: &'a mut StorageTable,
    is_interrupting: Option<bool>,
    /// If so, the only object that can be switched.
    only: Option<ObjectId>,
}

fn has_unseen_addresses() -> bool {
    shim::hides_addresses() || extensions::is_on_the_stack()
}

impl StorageTable {
    /// For one call of the runtime's, on this thread.
    pub(super) fn owner(&mut self) -> StorageOwner<'_> {
        StorageOwner { storages: self, is_interrupting: None, only: None }
    }

    /// Likewise for a call that brings in one object, whose address is being asked for. An extension
    /// that does the asking may hold the addresses of others.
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
        claim.is_some_and(|claim| claim.may_move && claim.users == claim.entering)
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

    fn is_interrupting(&mut self) -> bool {
        *self.is_interrupting.get_or_insert_with(has_unseen_addresses)
    }

    /// The old ones first, then the young, and last what is saved but can still be reached.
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
