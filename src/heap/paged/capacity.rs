//! How much of the card the fast tier may hold: its budget, less what others need.
//!
//! NCCL, cuBLAS and kernels that load late take memory from the driver, past any allocator, and
//! fail if it has none. So the heap leaves a margin free, and when they have eaten into that, it
//! lowers its capacity and gives pages back until the margin is whole again.

use std::time::Duration;

use super::PagedHeap;
use crate::units::Span;
use crate::{Bytes, Result};

/// With less than this free beyond the margin, allocations recheck the card's free memory.
const NEAR: Bytes = Bytes::gib(4);
/// Those checks take at most one part in this many of the host's time.
const TIME_SHARE: u32 = 200;

#[derive(Default)]
pub(super) struct Margin {
    /// The margin on top of the backend's own.
    extra: Bytes,
    is_near: bool,
    possible: Bytes,
    /// When the card may be checked again, on the host's clock.
    next_look: Duration,
}

impl PagedHeap {
    /// Changes the most that the budget can be set to. [`set_budget`](Self::set_budget) must follow.
    pub fn set_largest_budget(&mut self, budget: Bytes) -> Result<()> {
        let budget = budget.round_down(self.page).max(self.page);
        if self.usable_windows().all(|window| window.len < budget) {
            let len = budget + self.page * 2;
            self.windows.push(Span::new(self.backend.reserve(len, self.page)?, len));
            self.usable_windows().last().inspect(|&window| self.unbacked.give(window));
        }
        self.largest_budget = budget;
        Ok(())
    }

    /// The windows, with a page cut from both ends of all but the first, so that no block can span two.
    pub(super) fn usable_windows(&self) -> impl Iterator<Item = Span> + use<> {
        let (page, mut windows) = (self.page, self.windows.clone());
        windows[1..].iter_mut().for_each(|it| *it = it.skip(page).prefix(it.len - page * 2));
        windows.into_iter()
    }

    /// Sets the budget, which can't exceed the largest.
    pub fn set_budget(&mut self, budget: Bytes) -> Result<()> {
        self.budget = budget.min(self.largest_budget).round_down(self.page);
        self.measure_capacity()
    }

    pub fn widen_margin(&mut self, extra: Bytes) -> Result<()> {
        self.margin.extra = self.margin.extra.max(extra);
        self.measure_capacity()
    }

    /// Looks whether others have taken memory, or given some up.
    pub fn recheck_capacity(&mut self) -> Result<()> {
        if self.capacity < self.budget || self.backend.fast_margin() > Bytes::ZERO {
            self.measure_capacity()?;
        }
        Ok(())
    }

    /// Whether an allocation should call [`look_at_the_card`](Self::look_at_the_card).
    #[inline]
    pub fn is_cramped(&self) -> bool {
        self.margin.is_near || self.committed() > self.capacity
    }

    /// Measures the capacity again. False, and no measurement, if the last was too recent.
    pub fn look_at_the_card(&mut self) -> Result<bool> {
        let Some(began) = self.backend.host_clock() else {
            return self.measure_capacity().map(|()| true);
        };
        if began < self.margin.next_look {
            return Ok(false);
        }
        self.measure_capacity()?;
        let took = self.backend.host_clock().unwrap_or(began) - began;
        self.margin.next_look = began + took * TIME_SHARE;
        Ok(true)
    }

    /// The capacity that the heap could have with no budget, as it was last measured.
    pub fn possible_budget(&self) -> Bytes {
        self.margin.possible
    }

    /// The mapped bytes beyond the capacity.
    pub fn overdraft(&self) -> Bytes {
        self.committed().saturating_sub(self.capacity)
    }

    pub fn measure_capacity(&mut self) -> Result<()> {
        let (free, held) = (self.backend.fast_free()?, self.committed());
        let margin = self.backend.fast_margin() + self.margin.extra;
        let room = free.saturating_sub(margin + self.backend.fast_promised());
        // The driver's page tables grow and shrink, so ignore a small dent in the margin.
        let missing = Some(margin.saturating_sub(free)).filter(|&missing| missing > margin / 8);
        // Keep 3/4 of the peak, or a process that takes all free memory would get the whole heap bit by bit.
        let least = held.min(Bytes(self.usage.reserved.high_water) * 3 / 4);
        let kept = held.saturating_sub(missing.unwrap_or_default().round_up(self.page));
        let kept = kept.max(least.round_down(self.page));
        self.margin.possible = kept + room.round_down(self.page);
        self.capacity = self.budget.min(self.margin.possible);
        self.margin.is_near = margin > Bytes::ZERO && room < NEAR;
        Ok(())
    }
}
