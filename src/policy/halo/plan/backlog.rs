//! The write-backs that are due when a plan is taken up, started at the pace of the link.
//!
//! Queueing them all at once would block the host just when the device is idle: a stream accepts only so many
//! commands, and most jobs have just synchronized to read their loss.

use std::collections::VecDeque;

use super::moves::Plan;
use crate::Bytes;
use crate::policy::halo::record::{Habit, PassRecord, Slot};
use crate::timing::Cost;

/// The seconds of copying that are kept queued.
const LEAD: f64 = 0.02;

/// For each interval, the bytes whose write-back should have started by then. `link` is in bytes a second.
pub(crate) fn pace(costs: &[Cost], link: f64) -> Vec<Bytes> {
    let ends = costs.iter().scan(LEAD, |seconds, cost| {
        *seconds += cost.device;
        Some(Bytes((*seconds * link) as u64))
    });
    ends.collect()
}

/// The pace for a pass that has not been timed, as at new sizes. The write-backs are spread evenly over the
/// first half of the time until their room is needed. They can't all start at once: a new size often loads a
/// kernel in the first layer, and loading waits for all queued work.
pub(crate) fn even_pace(plan: &Plan) -> Vec<Bytes> {
    let Plan { record: PassRecord { slots, demand, .. }, write_backs, ceiling, .. } = plan;
    let is_due = |&(index, slot): &(usize, &Slot)| {
        slot.habit == Habit::Updated && write_backs.contains(&(index, 0))
    };
    let total: Bytes = slots.iter().enumerate().filter(is_due).map(|(_, slot)| slot.size).sum();
    let fitting = demand.iter().take_while(|demand| demand.0 as i64 <= *ceiling).count() as u64;
    (0..fitting / 2).map(|interval| total * (interval + 1) / (fitting / 2)).collect()
}

pub(crate) struct Backlog<T> {
    waiting: VecDeque<(T, Bytes)>,
    started: Bytes,
}

impl<T> Default for Backlog<T> {
    fn default() -> Self {
        Self { waiting: VecDeque::new(), started: Bytes::ZERO }
    }
}

impl<T> Backlog<T> {
    /// Starts a backlog at the given interval of the plan.
    pub fn new(pace: &[Bytes], interval: usize) -> Self {
        let passed = pace.get(interval).zip(pace.first()).map(|(&now, &first)| now - first);
        Self { started: passed.unwrap_or_default(), ..Self::default() }
    }

    pub fn push(&mut self, item: T, size: Bytes) {
        self.waiting.push_back((item, size));
    }

    /// Takes the next item, if `pace` says that the link is ready for it.
    /// Past the end of `pace` it always is.
    pub fn pop_due(&mut self, pace: &[Bytes], interval: usize) -> Option<T> {
        if pace.get(interval).is_some_and(|&bytes| self.started >= bytes) {
            return None;
        }
        let (item, size) = self.waiting.pop_front()?;
        self.started += size;
        Some(item)
    }

    /// Takes the first usable item out of turn, because its room is needed. The job will wait for it, so
    /// it does not delay the others.
    pub fn pop_needed(&mut self, is_usable: impl Fn(&T) -> bool) -> Option<T> {
        let index = self.waiting.iter().position(|(item, _)| is_usable(item))?;
        Some(self.waiting.remove(index)?.0)
    }

    pub fn bytes(&self) -> Bytes {
        self.waiting.iter().map(|it| it.1).sum()
    }

    pub fn has(&self, is_usable: impl Fn(&T) -> bool) -> bool {
        self.waiting.iter().any(|(item, _)| is_usable(item))
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        self.waiting.retain(|(item, _)| keep(item));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_times_they_are_spread_over_half_of_the_way_to_the_first_excess() {
        let mut record = PassRecord::stack(&[10; 12]);
        (0..3).for_each(|slot| record.slots[slot].habit = Habit::Updated);
        let write_backs = [(0, 0), (2, 0), (3, 0)].into_iter().collect();
        let plan = Plan { record, write_backs, ceiling: 80, ..Plan::default() };
        assert_eq!(even_pace(&plan), [5, 10, 15, 20].map(Bytes));
    }

    #[test]
    fn copies_start_as_the_link_gets_to_them() {
        let pace = pace(&[Cost { device: 1.0, host: 0.0 }; 4], 100.0);
        let mut backlog = Backlog::new(&pace, 0);
        (0..9).for_each(|item| backlog.push(item, Bytes(60)));
        let due = |backlog: &mut Backlog<i32>, interval| {
            std::iter::from_fn(|| backlog.pop_due(&pace, interval)).collect::<Vec<_>>()
        };
        assert_eq!(due(&mut backlog, 0), [0, 1]);
        assert_eq!(backlog.pop_needed(|&item| item != 2), Some(3));
        assert_eq!(due(&mut backlog, 1), [2, 4]);
        assert_eq!(due(&mut backlog, 1), [0; 0]);
        assert_eq!(due(&mut backlog, 4), [5, 6, 7, 8]);
    }
}
