//! What the job does: the accesses of each pass, and what it takes to rebuild each saved object.

mod book;
mod recorder;
mod trace;

pub(crate) use book::{Book, Rebuild};
pub(crate) use recorder::Recorder;
pub(crate) use trace::{Gap, Habit, Name, Signature, Slot, Trace};
