//! The side of a policy that trades memory for compute. Only the PyTorch adapter can rebuild an
//! object, so this is no part of the public API.

use super::View;
use crate::timing::Cost;
use crate::{Bytes, ObjectId};

/// What it takes to rebuild an object.
#[derive(Clone, Debug)]
pub struct Quote {
    /// Equal for recipes with the same operators.
    pub signature: u64,
    pub inputs: Vec<ObjectId>,
    pub cost: Cost,
    /// The most that the rebuild has allocated at once, the result included.
    pub peak: Bytes,
}

#[derive(Clone, Copy, Default)]
pub struct Answer {
    /// Whether the object may be dropped, so that its recipe has to be kept.
    pub is_accepted: bool,
    /// Whether the recipe differs from the one that the policy knew for this object.
    pub is_news: bool,
}

pub trait Recomputer {
    /// Whether the policy wants to know what it takes to rebuild an object that has just been saved.
    fn wants_quote(&mut self, id: ObjectId, view: &View<'_>) -> bool;
    /// Gives the policy the quote that it asked for, or `None` if the object can't be rebuilt.
    fn quoted(&mut self, id: ObjectId, quote: Option<&Quote>, view: &View<'_>) -> Answer;
    /// An object to drop for room that is needed now, if dropping is cheaper than evicting the policy's
    /// victim. `is_host_full` says that an eviction has just failed for lack of room in the slow tier.
    fn victim_to_drop(&mut self, is_host_full: bool, view: &View<'_>) -> Option<ObjectId>;
}
