//! Carries out moves in the running pass: by its plan, by a plan scaled to other sizes, or with no plan.

mod pass;
mod prefetches;
mod recipes;
mod returning;
mod size_estimate;
mod victims;

pub(super) use pass::RunningPass;
pub(super) use victims::coldest;
