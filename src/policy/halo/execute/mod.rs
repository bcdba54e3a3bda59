//! The pass that is running: following its plan, stretching that to other sizes, or doing without.

mod gauge;
mod pass;
mod prefetching;
mod recipes;

pub(super) use pass::{Pass, coldest};
