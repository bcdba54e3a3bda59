//! Swapping objects between levels by sampled hotness, so that hotter ones end up on faster levels.

use crate::policy::{Move, Resident};
use crate::{Bytes, ObjectId};

/// To displace an object, another's score must have a lower bound this many times the first's upper bound.
const MARGIN: f64 = 1.25;

/// Asks for moves that swap hot objects with colder ones above them. `rooms` has the free bytes on each
/// level. Only objects that `may_change_tier` enter or leave level 0.
pub(super) fn exchange(
    mut objects: Vec<Resident>,
    mut rooms: Vec<Bytes>,
    may_change_tier: impl Fn(ObjectId) -> bool,
    moves: &mut Vec<Move>,
) {
    objects.sort_by(|a, b| b.score.mean().total_cmp(&a.score.mean()));
    for level in 0..rooms.len().saturating_sub(1) {
        let free = objects.iter().filter(|object| level > 0 || may_change_tier(object.id));
        let (mut here, below): (Vec<Resident>, Vec<Resident>) =
            free.filter(|object| object.level >= level).partition(|object| object.level == level);
        here.sort_by(|a, b| b.score.at_most().total_cmp(&a.score.at_most()));
        let first = moves.len();
        for hot in below.iter().filter(|object| object.score.at_least() > 0.0) {
            let Some(count) = victims(hot, &here, rooms[level]) else { continue };
            for cold in here.drain(here.len() - count..) {
                moves.push(Move::Relocate(cold.id, level + 1));
                rooms[level] += cold.size;
            }
            moves.push(Move::Relocate(hot.id, level));
            rooms[level] -= hot.size;
        }
        // These moves change the free room on the lower levels, so leave those for the next call.
        if moves.len() > first {
            return;
        }
    }
}

/// How many objects from the cold end of `here` have to leave for `hot`. `None` if that isn't worth it.
fn victims(hot: &Resident, here: &[Resident], mut room: Bytes) -> Option<usize> {
    let (least, mut lost) = (hot.score.at_least() / MARGIN, 0.0);
    let mut coldest = here.iter().rev().take_while(|cold| cold.score.at_most() < least);
    let mut count = 0;
    while room < hot.size {
        let cold = coldest.next()?;
        (room, count) = (room + cold.size, count + 1);
        lost += cold.score.mean() * cold.size.0 as f64;
    }
    // Swap only if traffic is gained: a small, hot object may get less than the large one that it displaces.
    (lost < hot.score.mean() * hot.size.0 as f64).then_some(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A hundred objects of one size on levels of 20, 30 and 50, seen through one referenced bit each.
    struct Machine {
        objects: Vec<Resident>,
        random: u64,
    }

    impl Machine {
        fn new(seed: u64) -> Self {
            let object = |id| Resident {
                id: ObjectId(id),
                size: Bytes(1),
                level: usize::from(id >= 20) + usize::from(id >= 50),
                score: Default::default(),
                is_settled: true,
            };
            Self { objects: (0..100).map(object).collect(), random: seed }
        }

        /// Runs rounds of sampling and exchange, and returns the number of moves.
        fn run(&mut self, rounds: usize, chance: impl Fn(u64) -> f64) -> usize {
            let mut count = 0;
            for _ in 0..rounds {
                for object in &mut self.objects {
                    self.random = xxhash_rust::xxh3::xxh3_64(&self.random.to_le_bytes());
                    let is_set = (self.random as f64) < chance(object.id.0) * u64::MAX as f64;
                    object.score.add(f64::from(is_set));
                }
                let room = |level, all: u64| Bytes(all - self.on(level).len() as u64);
                let (rooms, mut moves) = (vec![room(0, 20), room(1, 30), room(2, 100)], vec![]);
                exchange(self.objects.clone(), rooms, |_| true, &mut moves);
                count += moves.len();
                for wanted in moves {
                    let Move::Relocate(id, level) = wanted else { unreachable!() };
                    let is_full = level == 1 && self.on(1).len() == 30;
                    self.objects[id.0 as usize].level = level + usize::from(is_full);
                    assert!(self.on(0).len() <= 20);
                }
            }
            count
        }

        fn on(&self, level: usize) -> Vec<u64> {
            self.objects.iter().filter(|object| object.level == level).map(|o| o.id.0).collect()
        }
    }

    #[test]
    fn each_level_gets_its_class_and_then_nothing_moves() {
        let classes = |id| [0.01, 0.4, 0.98][usize::from(id >= 50) + usize::from(id >= 80)];
        for seed in 0..5 {
            let mut machine = Machine::new(seed);
            machine.run(400, classes);
            assert!(machine.on(0).into_iter().eq(80..100));
            assert!(machine.on(1).into_iter().eq(50..80));
            assert_eq!(machine.run(400, classes), 0);
            let changed = |id| if id < 20 { 0.95 } else { 0.02 };
            machine.run(30, changed);
            assert!(machine.on(0).iter().filter(|&&id| id < 20).count() >= 18);
            machine.run(100, changed);
            assert!(machine.on(0).into_iter().eq(0..20));
        }
    }

    #[test]
    fn objects_that_are_used_alike_hardly_move() {
        for chance in [0.2, 0.5, 0.9] {
            let moves = Machine::new(1).run(1000, |_| chance);
            assert!(moves <= 10, "{moves} moves at {chance}");
        }
    }
}
