//! The side of a policy that trades memory for compute. Only the PyTorch adapter can rebuild an
//! object, so this is no part of the public API.

use crate::timing::Cost;
use crate::{Bytes, ObjectId};

/// How an object is rebuilt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Way {
    /// By the few operators that lead to it from other saved objects.
    Operators,
    /// By running its block of the model again, which rebuilds those saved before it there too.
    Block,
}

impl Way {
    /// That of a recipe which repeats this call of a block, or none.
    pub fn of(block: Option<u64>) -> Self {
        block.map_or(Self::Operators, |_| Self::Block)
    }
}

/// What the policy wants to know of an object that has just been saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wish {
    Nothing,
    /// Others may be rebuilt from it.
    Remember,
    /// A recipe, to be tried out against the real content when that is fetched.
    Trial(Way),
    /// A recipe, so that it can be dropped.
    Recipe(Way),
}

/// A recipe that gave an object's very bits.
#[derive(Clone, Debug)]
pub struct Proof {
    /// Equal for recipes with the same operators.
    pub signature: u64,
    /// Equal for the objects that one run of a block rebuilds.
    pub block: Option<u64>,
    pub inputs: Vec<ObjectId>,
    /// The host's is for making it and for running it.
    pub cost: Cost,
    /// The most that it had allocated at once, the result included.
    pub peak: Bytes,
}

pub trait Recomputer {
    fn wish(&mut self, id: ObjectId) -> Wish;
    /// As a block is called: whether it may be wished to run again.
    fn may_want_blocks(&self) -> bool;
    /// A recipe has been made. True if the object may be dropped for it.
    fn offered(&mut self, id: ObjectId, way: Way, signature: u64) -> bool;
    /// The outcome of a trial.
    fn tried(&mut self, id: ObjectId, way: Way, proof: Option<Proof>);
}
