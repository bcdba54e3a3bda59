//! The owner of the bound objects, and what a call may ask of it.

use crate::{Addr, ObjectId, Stream};

/// Whoever holds the addresses of bound objects. It is called under the runtime's lock.
pub trait Owner {
    /// Whether [`rebind`](Self::rebind) would reach every holder of the object's address.
    fn can_rebind(&mut self, id: ObjectId) -> bool;
    /// Whether the object may have been written since this was last asked. An unreported write is lost only
    /// if it comes between a prefetch and the next [`settle`](crate::Runtime::settle).
    fn was_written(&mut self, id: ObjectId) -> bool;
    /// Points all later work at `addr`.
    fn rebind(&mut self, id: ObjectId, addr: Addr);

    /// Whether [`was_written`](Self::was_written) may miss a write to the object. If so, a fingerprint
    /// is compared before a copy is trusted. Once true for an object, it has to stay true.
    fn hides_writes(&mut self, _id: ObjectId) -> bool {
        true
    }

    /// Whether the owner calls `Runtime::reveal` before any use that no switch point announces. Only then may
    /// an object be concealed, that is, given an address at which nothing is mapped.
    #[doc(hidden)]
    fn hears_all_reads(&mut self) -> bool {
        false
    }

    /// Whether the code that is running may hold any address, so that nothing can be switched now.
    #[doc(hidden)]
    fn is_interrupting(&mut self) -> bool {
        false
    }

    /// Called when no room can be made. Returns the further objects that the owner now wants bound.
    #[doc(hidden)]
    fn enlist_more(&mut self) -> Vec<ObjectId> {
        Vec::new()
    }
}

/// The context of a call: its stream and, if the caller passed it, the owner of the bound objects.
pub(super) struct At<'a> {
    pub stream: Stream,
    pub owner: Option<&'a mut dyn Owner>,
    /// CUDA graphs may hold the address of any object with an id up to this one.
    pub newest_held: u64,
}

impl At<'_> {
    pub fn on(stream: Stream) -> Self {
        Self { stream, owner: None, newest_held: 0 }
    }

    pub fn can_rebind(&mut self, id: ObjectId) -> bool {
        id.0 > self.newest_held && self.owner.as_mut().is_some_and(|owner| owner.can_rebind(id))
    }

    /// Whether any bound object can be switched now. This call is slow.
    pub fn can_switch(&mut self) -> bool {
        self.owner.as_mut().is_some_and(|owner| !owner.is_interrupting())
    }

    pub fn was_written(&mut self, id: ObjectId) -> bool {
        self.owner.as_mut().is_none_or(|owner| owner.was_written(id))
    }

    pub fn hides_writes(&mut self, id: ObjectId) -> bool {
        self.owner.as_mut().is_none_or(|owner| owner.hides_writes(id))
    }

    pub fn hears_all_reads(&mut self) -> bool {
        self.owner.as_mut().is_some_and(|owner| owner.hears_all_reads())
    }

    pub fn rebind(&mut self, id: ObjectId, addr: Addr) {
        self.owner.as_mut().expect("bound objects switch only beside their owner").rebind(id, addr);
    }
}
