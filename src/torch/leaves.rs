//! The storages that deferred operators have yet to read, and those that they write to.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::claims::{self, DEFERRED};
use super::process::Device;
use super::storage::{Retained, Storage};
use super::storage_table::Claim;
use super::threads;
use super::tiles::Leaf;
use crate::{Addr, ObjectId, Result, Stream};

impl Device {
    /// The leaf for an object's current content, or `None` if that could change unseen.
    pub(super) fn leaf(&self, id: ObjectId) -> Option<Arc<Leaf>> {
        let storages = &mut *self.storages.lock();
        let claim = storages.claims.get_mut(&id).filter(|it| it.users == 0)?;
        let new = || Some(Arc::new(Leaf(Mutex::new(claim.storage.retain()?))));
        claim.leaf.upgrade().or_else(new).inspect(|leaf| claim.leaf = Arc::downgrade(leaf))
    }

    /// Gives the deferred operators that read an object a copy of it.
    pub(super) fn replace_leaf(&self, id: ObjectId, stream: Stream) -> Result<()> {
        let _rebuilding = threads::lock(&self.rebuilding);
        let leaf = self.storages.lock().claims.get(&id).and_then(|claim| claim.leaf.upgrade());
        let Some(leaf) = leaf else { return Ok(()) };
        self.runtime.refuse_in_capture(id)?;
        let original = leaf.0.lock().clone();
        // Keep the original in use, since the copy allocates before it reads the address.
        self.storages.lock().claims.entry(id).and_modify(Claim::begin_use);
        let copy = self.runtime.among_all_streams(stream, || original.storage().copy());
        self.storages.lock().end_use(id, false);
        *leaf.0.lock() = copy?;
        self.storages.lock().claims.entry(id).and_modify(|claim| claim.leaf = Weak::new());
        Ok(())
    }

    /// Takes a leaf's storage so that it can be overwritten, if nothing else can reach it.
    pub(super) fn give_up_leaf(&self, leaf: &Leaf) -> Option<Retained> {
        let (_, id) = claims::claimed(leaf.0.lock().storage())?;
        let storages = &mut *self.storages.lock();
        let claim = storages
            .claims
            .get_mut(&id)
            .filter(|it| it.storage.user_counter().is_only_reached_by(1))?;
        claim.leaf = Weak::new();
        claim.storage.retain()
    }

    /// Moves the block of `from`, which nothing will use again, to the deferred storage `to`.
    pub(super) fn hand_over(&self, from: Retained, to: Storage) -> Addr {
        let mut storages = self.storages.lock();
        let view = from.storage().view();
        // Give the old storage a context that names no object, so that its death frees nothing.
        let emptied = from.storage().claim(claims::context(DEFERRED, ObjectId(0)));
        let mut claimed = to.claim(to.view().context);
        claimed.repoint(Addr(view.data));
        match claims::decode(view.context).and_then(|(_, id)| storages.claims.get_mut(&id)) {
            Some(claim) => {
                claimed = std::mem::replace(&mut claim.storage, to.claim(view.context));
                claim.storage.set_barrier(true);
            }
            None => claimed.unclaim(),
        }
        drop((storages, from, emptied, claimed));
        Addr(view.data)
    }
}
