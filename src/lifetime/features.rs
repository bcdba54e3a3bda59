//! What is known about an allocation as it is made, besides its stack.
//!
//! Each figure is a small whole number that rarely changes, so that a verdict can be cached.

use crate::Bytes;
use crate::trace::stacks::StackId;

/// Steps from this number on are not told apart.
const LAST_DISTINCT_STEP: u64 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Measures {
    /// The steps that have ended.
    pub step: u8,
    /// The bit length of the number of earlier allocations.
    pub time: u8,
    /// The bit length of the number of earlier allocations from the same stack.
    pub frequency: u8,
    /// The bit length of the size.
    pub size: u8,
}

/// The history that the figures come from. Training and prediction share it, so they agree.
#[derive(Default)]
pub(super) struct History {
    pub steps: u64,
    allocations: u64,
    by_stack: Vec<u64>,
}

impl History {
    pub fn allocate(&mut self, stack: StackId, size: Bytes) -> Measures {
        let index = stack.0 as usize;
        self.by_stack.resize(self.by_stack.len().max(index + 1), 0);
        let figures = Measures {
            step: self.steps.min(LAST_DISTINCT_STEP) as u8,
            time: bits(self.allocations),
            frequency: bits(self.by_stack[index]),
            size: size_class(size),
        };
        self.allocations += 1;
        self.by_stack[index] += 1;
        figures
    }
}

pub(super) fn size_class(size: Bytes) -> u8 {
    bits(size.0)
}

fn bits(number: u64) -> u8 {
    (u64::BITS - number.leading_zeros()) as u8
}
