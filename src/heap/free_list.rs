//! Free ranges, merged with their neighbours and indexed by size.

use super::sorted::{Pair, Position, Sorted};
use crate::units::{Span, Spans, prefix};
use crate::{Addr, Bytes};

#[derive(Default)]
pub(crate) struct FreeList {
    by_start: Sorted,
    by_len: Sorted,
    total: Bytes,
}

impl FreeList {
    pub fn total(&self) -> Bytes {
        self.total
    }

    /// The holes in address order.
    pub fn holes(&self) -> impl Iterator<Item = Span> {
        self.by_start.from(self.by_start.find((0, 0))).map(from_start)
    }

    /// The holes of at least `len`, smallest first.
    pub fn holes_from(&self, len: Bytes) -> impl DoubleEndedIterator<Item = Span> {
        self.by_len.from(self.by_len.find((len.0, 0))).map(from_len)
    }

    /// The runs of whole pages, those in the smallest holes first.
    pub fn page_runs(&self, page: Bytes) -> impl Iterator<Item = Span> {
        let runs = self.holes_from(page).map(move |hole| hole.whole_pages(page));
        runs.filter(|run| run.len > Bytes::ZERO)
    }

    pub fn hole_ending_at(&self, end: Addr) -> Option<Span> {
        self.last_hole_before(end).filter(|hole| hole.end() == end)
    }

    pub fn contains(&self, span: Span) -> bool {
        self.last_hole_before(span.start + Bytes(1)).is_some_and(|hole| span.end() <= hole.end())
    }

    pub fn give(&mut self, span: Span) {
        if span.len == Bytes::ZERO {
            return;
        }
        self.total += span.len;
        let next = self.by_start.find((span.start.0, 0));
        let after = self.by_start.get(next).map(from_start).filter(|it| it.start == span.end());
        let before = self.by_start.before(next).map(|(place, hole)| (place, from_start(hole)));
        let (place, old, merged) = match (before.filter(|it| it.1.end() == span.start), after) {
            (None, None) => {
                self.by_start.insert(next, by_start(span));
                return self.by_len.insert(self.by_len.find(by_len(span)), by_len(span));
            }
            (None, Some(after)) => (next, after, Span::new(span.start, span.len + after.len)),
            (Some((place, before)), after) => {
                let end = after.unwrap_or(span).end();
                if let Some(after) = after {
                    self.by_start.remove(next);
                    self.by_len.remove(self.by_len.find(by_len(after)));
                }
                (place, before, Span::new(before.start, end - before.start))
            }
        };
        self.by_start.set(place, by_start(merged));
        self.by_len.replace(self.by_len.find(by_len(old)), by_len(merged));
    }

    /// Takes a range that is free.
    pub fn take(&mut self, span: Span) {
        let hole = self.last_hole_before(span.start + Bytes(1));
        let hole = hole.filter(|hole| span.end() <= hole.end()).expect("the span is free");
        let rest = hole.skip(span.end() - hole.start);
        self.shrink(self.by_len.find(by_len(hole)), hole, rest);
        self.give(hole.prefix(span.start - hole.start));
    }

    /// Takes whatever is free within `span`, and returns that.
    pub fn remove(&mut self, span: Span) -> Spans {
        let mut taken = Spans::new();
        while let Some(part) = self.last_hole_before(span.end()).and_then(|it| it.overlap(span)) {
            self.take(part);
            taken.push(part);
        }
        taken
    }

    /// Takes `len` bytes from the smallest hole that holds them.
    pub fn take_best(&mut self, len: Bytes) -> Option<Span> {
        let place = self.by_len.find((len.0, 0));
        let hole = from_len(self.by_len.get(place)?);
        self.shrink(place, hole, hole.skip(len));
        Some(hole.prefix(len))
    }

    /// Takes `len` bytes in as few pieces as possible, if there are that many.
    pub fn take_scattered(&mut self, len: Bytes) -> Option<Spans> {
        let largest_first = self.holes_from(Bytes::ZERO).rev();
        let spans: Spans = (len <= self.total).then(|| prefix(largest_first, len).collect())?;
        spans.iter().for_each(|&span| self.take(span));
        Some(spans)
    }

    fn last_hole_before(&self, addr: Addr) -> Option<Span> {
        self.by_start.before(self.by_start.find((addr.0, 0))).map(|(_, hole)| from_start(hole))
    }

    /// Shrinks `hole`, which is at `place` in `by_len`, to `rest`.
    #[inline(always)]
    fn shrink(&mut self, place: Position, hole: Span, rest: Span) {
        self.total -= hole.len - rest.len;
        let in_order = self.by_start.find(by_start(hole));
        if rest.len == Bytes::ZERO {
            self.by_start.remove(in_order);
            self.by_len.remove(place);
        } else {
            self.by_start.set(in_order, by_start(rest));
            self.by_len.replace(place, by_len(rest));
        }
    }
}

fn by_start(span: Span) -> Pair {
    (span.start.0, span.len.0)
}

fn by_len(span: Span) -> Pair {
    (span.len.0, span.start.0)
}

fn from_start((start, len): Pair) -> Span {
    Span::new(Addr(start), Bytes(len))
}

fn from_len((len, start): Pair) -> Span {
    Span::new(Addr(start), Bytes(len))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn it_agrees_with_a_bitmap(ops in prop::collection::vec((0..3, 1..40u64), 1..200)) {
            let mut list = FreeList::default();
            list.give(Span::new(Addr(0), Bytes(256)));
            let mut free = [true; 256];
            let mut taken: Vec<Span> = vec![];
            for (op, n) in ops {
                let longest = free.split(|free| !free).map(<[bool]>::len).max().unwrap() as u64;
                let total = list.total().0;
                let got = match op {
                    0 => list.take_best(Bytes(n)).map(|span| vec![span]),
                    1 => list.take_scattered(Bytes(n)).map(|spans| spans.to_vec()),
                    _ if taken.is_empty() => continue,
                    _ => {
                        let span = taken.swap_remove(n as usize % taken.len());
                        free[span.start.0 as usize..span.end().0 as usize].fill(true);
                        list.give(span);
                        continue;
                    }
                };
                prop_assert_eq!(got.is_some(), n <= if op == 0 { longest } else { total });
                for span in got.into_iter().flatten() {
                    for byte in span.start.0..span.end().0 {
                        prop_assert!(std::mem::take(&mut free[byte as usize]));
                    }
                    taken.push(span);
                }
                prop_assert_eq!(list.total().0 as usize, free.iter().filter(|&&free| free).count());
            }
        }
    }
}
