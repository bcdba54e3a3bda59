//! How an object gets from one tier to the other.
//!
//! A GPU's objects are *copied*, and get another address. On a chain of NUMA nodes they move *in place*.

mod copying;
mod in_place;

use super::State;
use super::owner::At;
use crate::heap::Block;
use crate::object::Object;
use crate::policy::{Event, Task};
use crate::{Bytes, ObjectId, Result, Stream, Tier};
pub(super) use copying::{Copying, Switching};
pub(crate) use in_place::NumaTiers;
pub(super) use in_place::{InPlace, NumaThreads};

/// A way to move objects: `Copying` or `InPlace`. Each method with a default is overridden by only
/// one of them.
pub(super) trait Residency: Sync {
    /// Whether an object leaves by a copy on a stream, so that its fast memory can be had at any time
    /// that it is out of use.
    fn copies(&self) -> bool;

    /// The block for a new object.
    fn place(&self, state: &mut State, size: Bytes, at: &mut At<'_>) -> Result<(Block, Tier)>;

    /// Tells the policy, and starts the moves that it asks for.
    fn notify(&self, state: &mut State, event: Event, stream: Stream) -> Result<()>;

    /// Prepares a parked object that has no fast block for use, bringing it in if the policy wants that.
    fn bring_back(&self, state: &mut State, id: ObjectId, at: &mut At<'_>) -> Result<()>;

    /// Handles a switch point. If it returns a task of the policy's,
    /// run that and then `State::end_switch`.
    fn switch(
        &self,
        state: &mut State,
        uses: &[(ObjectId, bool)],
        at: &mut At<'_>,
    ) -> Result<Option<Task>>;

    /// Ends the uses of the last switch point.
    fn end_uses(&self, _state: &mut State, _at: &mut At<'_>) -> Result<()> {
        Ok(())
    }

    /// Called when an object has been bound while it is out of use.
    fn enlist(&self, _state: &mut State, _id: ObjectId, _at: &mut At<'_>) -> Result<()> {
        Ok(())
    }

    /// Unbinds an object, which stays for good at the address that its owner has.
    fn unbind(&self, state: &mut State, id: ObjectId, _stream: Stream) -> Result<()> {
        state.forget_binding(id)
    }

    /// Repairs the state after a backend call has failed. The device is idle.
    fn recover(&self, _state: &mut State) -> Result<()> {
        Ok(())
    }

    /// Takes those of a dead object's blocks that belong to neither heap.
    fn free(&self, _state: &mut State, _object: &mut Object) {}

    /// Gives back a tier's unused memory that is in neither heap.
    fn trim(&self, _state: &mut State, _tier: Tier) {}
}
