//! The pass that is running: following its plan, stretching that to other sizes, or doing without.

mod gauge;
mod pass;
mod prefetches;
mod recipes;
mod returning;
mod victims;

pub(super) use pass::Pass;
pub(super) use victims::coldest;
