//! What the job does: the accesses of each pass, and what it takes to rebuild each saved object.

mod costs;
mod pass_record;
mod recorder;

pub(crate) use costs::{Rebuild, RebuildCosts};
pub(crate) use pass_record::{Gap, Habit, Name, PassRecord, Signature, Slot};
pub(crate) use recorder::PassRecorder;
