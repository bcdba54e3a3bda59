//! A sorted set of pairs, in short arrays.
//!
//! An allocation changes a hole or two and their neighbours. Here one search finds all of them, and they can
//! be changed in place with no further search. The standard B-tree needs a search for each.

pub(super) type Pair = (u64, u64);

/// A longer array is split in two.
const LONGEST: usize = 32;

/// An item's array, and its index there. The end is one past the last array's last item.
#[derive(Clone, Copy)]
pub(super) struct Position(usize, usize);

/// The set. It always has an array, which can be empty only if it is the only one. A pair is packed into
/// one number, which compares without a branch.
pub(super) struct Sorted {
    arrays: Vec<Vec<u128>>,
    /// The last item of each array but the last, so that a search reads only one array.
    bounds: Vec<u128>,
}

impl Default for Sorted {
    fn default() -> Self {
        Self { arrays: vec![Vec::new()], bounds: Vec::new() }
    }
}

impl Sorted {
    /// The place of the first item that is not below `pair`.
    #[inline]
    pub fn find(&self, pair: Pair) -> Position {
        let key = pack(pair);
        let array = self.bounds.partition_point(|&bound| bound < key);
        Position(array, self.arrays[array].partition_point(|&item| item < key))
    }

    #[inline]
    pub fn get(&self, Position(array, index): Position) -> Option<Pair> {
        self.arrays[array].get(index).copied().map(unpack)
    }

    #[inline]
    pub fn before(&self, Position(array, index): Position) -> Option<(Position, Pair)> {
        let place = match index.checked_sub(1) {
            Some(index) => Position(array, index),
            None => Position(array.checked_sub(1)?, self.arrays[array - 1].len() - 1),
        };
        Some((place, self.get(place)?))
    }

    /// The items from `place` on.
    pub fn from(&self, Position(array, index): Position) -> impl DoubleEndedIterator<Item = Pair> {
        let later = self.arrays[array + 1..].iter().flatten();
        self.arrays[array][index..].iter().chain(later).copied().map(unpack)
    }

    /// Replaces an item with one that has the same neighbours.
    #[inline]
    pub fn set(&mut self, Position(array, index): Position, pair: Pair) {
        self.arrays[array][index] = pack(pair);
        self.update_bound(array);
    }

    /// Replaces an item with any other.
    #[inline]
    pub fn replace(&mut self, place @ Position(array, index): Position, pair: Pair) {
        let (items, key) = (&mut self.arrays[array], pack(pair));
        let follows = if index > 0 { items[index - 1] < key } else { array == 0 || items[0] < key };
        let precedes = items.get(index + 1).map(|&next| key < next);
        if follows && precedes.unwrap_or(key < items[index] || array + 1 == self.arrays.len()) {
            self.set(place, pair);
        } else {
            self.relocate(place, pair);
        }
    }

    #[inline(never)]
    fn relocate(&mut self, place: Position, pair: Pair) {
        self.remove(place);
        self.insert(self.find(pair), pair);
    }

    /// Inserts a pair at the place where [`find`](Self::find) says that it belongs.
    #[inline]
    pub fn insert(&mut self, Position(array, index): Position, pair: Pair) {
        let items = &mut self.arrays[array];
        items.insert(index, pack(pair));
        if items.len() > LONGEST {
            let upper = items.split_off(LONGEST / 2);
            self.bounds.insert(array, items[items.len() - 1]);
            self.arrays.insert(array + 1, upper);
        }
    }

    #[inline]
    pub fn remove(&mut self, Position(array, index): Position) {
        self.arrays[array].remove(index);
        if self.arrays[array].is_empty() && self.arrays.len() > 1 {
            self.arrays.remove(array);
            self.bounds.remove(array.min(self.bounds.len() - 1));
        } else {
            self.update_bound(array);
        }
    }

    #[inline]
    fn update_bound(&mut self, array: usize) {
        if let Some(bound) = self.bounds.get_mut(array) {
            *bound = self.arrays[array][self.arrays[array].len() - 1];
        }
    }
}

fn pack((high, low): Pair) -> u128 {
    u128::from(high) << 64 | u128::from(low)
}

fn unpack(key: u128) -> Pair {
    ((key >> 64) as u64, key as u64)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_b_tree_as_it_grows_and_shrinks() {
        let (mut ours, mut reference) = (Sorted::default(), BTreeSet::new());
        for step in 0..40_000u64 {
            let random = xxhash_rust::xxh3::xxh3_64(&step.to_le_bytes());
            let (pair, other) = ((random % 997, step), ((random % 997) ^ (random >> 61), step));
            let place = ours.find(pair);
            let next = ours.get(place);
            assert_eq!(next, reference.range(pair..).next().copied());
            assert_eq!(
                ours.before(place).map(|it| it.1),
                reference.range(..pair).next_back().copied()
            );
            let grows = step / 2000 % 2 == 0;
            match (next, (random >> 32) % 4) {
                (Some(next), 0) => {
                    ours.replace(place, other);
                    assert!(reference.remove(&next) && reference.insert(other));
                }
                (Some(next), choice) if !grows || choice == 1 => {
                    ours.remove(place);
                    reference.remove(&next);
                }
                _ => {
                    ours.insert(place, pair);
                    reference.insert(pair);
                }
            }
        }
        assert!(ours.from(ours.find((0, 0))).eq(reference));
    }
}
