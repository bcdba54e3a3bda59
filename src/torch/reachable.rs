//! The saved storages that the script can still reach. Nothing reports when it lets go of one, so they are
//! polled. One round of polling is a *look*.
//!
//! Most are let go soon after they are saved. Those that linger, such as weights and autocast's casts,
//! are many, and tend to be let go all at once. So each look samples a few, and checks the rest only if one
//! of those has been let go.

use crate::ObjectId;

/// A new storage is checked in each of this many looks. After that it counts as lingering.
const YOUNG: u64 = 96;
const LINGERING_PER_LOOK: usize = 4;

/// The storages to check, oldest first, each with the number of the look at which it was added.
pub(crate) struct Reachable<T> {
    entries: Vec<(ObjectId, T, u64)>,
    looks: u64,
    /// The index of the next lingering storage to sample.
    turn: usize,
}

impl<T> Default for Reachable<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), looks: 0, turn: 0 }
    }
}

impl<T> Reachable<T> {
    pub fn add(&mut self, id: ObjectId, entry: T) {
        self.entries.push((id, entry, self.looks));
    }

    pub fn remove(&mut self, id: ObjectId) {
        if let Some(index) = self.entries.iter().rposition(|entry| entry.0 == id) {
            self.entries.remove(index);
        }
    }

    /// Restarts the rotation over the lingering storages, so that each pass checks them in the same order.
    pub fn start_over(&mut self) {
        self.turn = 0;
    }

    pub fn has_lingering(&self) -> bool {
        self.entries.first().is_some_and(|it| it.2 + YOUNG <= self.looks)
    }

    /// Removes and returns the storages found to be let go. With `is_thorough`, checks every one.
    pub fn take(&mut self, is_thorough: bool, is_let_go: impl Fn(&T) -> bool) -> Vec<ObjectId> {
        self.looks += 1;
        let lingering = self.entries.partition_point(|it| it.2 + YOUNG < self.looks);
        let mut sample =
            (0..LINGERING_PER_LOOK.min(lingering)).map(|nth| (self.turn + nth) % lingering);
        let takes_all = is_thorough || sample.any(|index| is_let_go(&self.entries[index].1));
        self.turn = (self.turn + LINGERING_PER_LOOK) % lingering.max(1);
        let first = if takes_all { 0 } else { lingering };
        self.entries.extract_if(first.., |it| is_let_go(&it.1)).map(|it| it.0).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_look_costs_little_however_many_linger_and_finds_them_when_they_go_together() {
        let (mut reachable, asked) = (Reachable::default(), Cell::new(0));
        (0..1000).for_each(|it| reachable.add(ObjectId(it), it));
        (0..YOUNG).for_each(|_| assert_eq!(reachable.take(false, |_| false), []));
        reachable.add(ObjectId(1000), 1000);
        let is_new = |&it: &u64| (asked.set(asked.get() + 1), it == 1000).1;
        assert_eq!(reachable.take(false, is_new), [ObjectId(1000)]);
        assert_eq!(asked.get(), LINGERING_PER_LOOK + 1);
        assert_eq!(reachable.take(true, |&it| it == 500), [ObjectId(500)]);
        assert_eq!(reachable.take(false, |&it| it % 3 > 0).len(), 665);
    }
}
