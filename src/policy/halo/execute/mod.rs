//! The pass that is running: following its plan, stretching that to other sizes, or doing without.

mod pass;
mod prefetches;
mod recipes;
mod returning;
mod size_estimate;
mod victims;

pub(super) use pass::RunningPass;
pub(super) use victims::coldest;
