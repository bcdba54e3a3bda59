//! The storages that deferred operators have yet to read, and those that they write to.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::claims::{self, DEFERRED};
use super::process::Device;
use super::storage::{Retained, Storage};
use super::storage_table::Claim;
use super::tiles::Leaf;
use crate::{Addr, ObjectId, Result, Stream};

impl Device {
    /// An object's content as it is now, unless it could change unseen.
    pub(super) fn leaf(&self, id: ObjectId) -> Option<Arc<Leaf>> {
        let storages = &mut *self.storages.lock();
        let claim = storages.claims.get_mut(&id).filter(|it| it.users == 0)?;
        let new = || Some(Arc::new(Leaf(Mutex::new(claim.storage.retain()?))));
        claim.leaf.upgrade().or_else(new).inspect(|leaf| claim.leaf = Arc::downgrade(leaf))
    }

    /// Gives the deferred operators that read an object a copy of it.
    pub(super) fn replace_leaf(&self, id: ObjectId, stream: Stream) -> Result<()> {
        let _alone = self.rebuilding.lock();
        let leaf = self.storages.lock().claims.get(&id).and_then(|claim| claim.leaf.upgrade());
        let Some(leaf) = leaf else { return Ok(()) };
        self.runtime.refuse_in_capture(id)?;
        let original = leaf.0.lock().clone();
        // The copy reads its address once it has allocated.
        self.storages.lock().claims.entry(id).and_modify(Claim::begin_use);
        let copy = self.runtime.among_all_streams(stream, || original.storage().copy());
        self.storages.lock().end_use(id, false);
        *leaf.0.lock() = copy?;
        self.storages.lock().claims.entry(id).and_modify(|claim| claim.leaf = Weak::new());
        Ok(())
    }

    /// A leaf's storage, to be written, if nothing else can reach that.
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

    /// Gives a deferred storage the block of one that nothing will use again.
    pub(super) fn hand_over(&self, from: Retained, to: Storage) -> Addr {
        let mut storages = self.storages.lock();
        let view = from.storage().view();
        // No object has the context that it dies with.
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
