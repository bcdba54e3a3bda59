//! A number for each interval of a pass, with fast range additions and range minima.

use std::ops::Range;

const BLOCK: usize = 64;

#[derive(Clone)]
pub(crate) struct MemoryProfile {
    values: Vec<i64>,
    /// For each block of values: what has been added to all of them, and the least without that.
    blocks: Vec<(i64, i64)>,
}

impl MemoryProfile {
    pub fn new(values: Vec<i64>) -> Self {
        let blocks = values.chunks(BLOCK).map(|block| (0, least(block))).collect();
        Self { values, blocks }
    }

    pub fn len(&self) -> usize {
        self.values.len()
    }

    pub fn add(&mut self, range: Range<usize>, amount: i64) {
        for (block, part) in parts(range) {
            if part.len() == BLOCK {
                self.blocks[block].0 += amount;
            } else {
                self.values[part].iter_mut().for_each(|value| *value += amount);
                self.blocks[block].1 = least(self.values.chunks(BLOCK).nth(block).unwrap_or(&[]));
            }
        }
    }

    /// The least value in the range, or `i64::MAX` if that is empty.
    pub fn min(&self, range: Range<usize>) -> i64 {
        let of_part = |(block, part): (usize, Range<usize>)| {
            let (added, of_block) = self.blocks[block];
            added + if part.len() == BLOCK { of_block } else { least(&self.values[part]) }
        };
        parts(range).map(of_part).min().unwrap_or(i64::MAX)
    }

    pub fn into_values(self) -> Vec<i64> {
        let added = |index: usize| self.blocks[index / BLOCK].0;
        self.values.iter().enumerate().map(|(index, value)| value + added(index)).collect()
    }
}

fn least(values: &[i64]) -> i64 {
    values.iter().copied().min().unwrap_or(i64::MAX)
}

/// Each block that the range touches, with the part of the range that lies in it.
fn parts(range: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let blocks = range.start / BLOCK..range.end.div_ceil(BLOCK);
    let part =
        move |block: usize| range.start.max(block * BLOCK)..range.end.min((block + 1) * BLOCK);
    blocks.map(move |block| (block, part(block))).filter(|(_, part)| !part.is_empty())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

        #[test]
        fn it_agrees_with_a_plain_array(ops in prop::collection::vec((0..=500usize, 0..=500usize, -9..9i64), 1..50)) {
            let mut plain: Vec<i64> = (0..500).map(|i| i * 7 % 31).collect();
            let mut levels = MemoryProfile::new(plain.clone());
            for (start, end, amount) in ops {
                let expected = plain.get(start..end).map_or(i64::MAX, least);
                prop_assert_eq!(levels.min(start..end), expected);
                levels.add(start..end, amount);
                plain.iter_mut().take(end).skip(start).for_each(|value| *value += amount);
            }
            prop_assert_eq!(levels.into_values(), plain);
        }
    }
}
