//! Which chains of row-wise operators are worth deferring, by the length of their rows.
//!
//! A chain pays if it ends in a loss, since its tensors then never exist whole. Its first operator
//! doesn't show that, so each new width is tried once.

use rustc_hash::FxHashMap;

use super::table::{Phase, RowKind};

/// The most widths remembered. Sequence lengths can be widths too, so there could be any number.
const MOST_WIDTHS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ChainEnd {
    /// The chain was needed whole before it reached a softmax. With `Softmax`, it was needed whole after one.
    Plain,
    Softmax,
    Loss,
}

#[derive(Default)]
pub(crate) struct Widths(FxHashMap<u64, ChainEnd>);

impl Widths {
    pub fn note_loss(&mut self, width: u64) {
        self.note(width, ChainEnd::Loss);
    }

    pub fn note_materialized(&mut self, width: u64, has_softmax: bool) {
        self.note(width, if has_softmax { ChainEnd::Softmax } else { ChainEnd::Plain });
    }

    fn note(&mut self, width: u64, outcome: ChainEnd) {
        if self.0.len() >= MOST_WIDTHS {
            self.0.retain(|_, it| *it == ChainEnd::Loss);
        }
        let known = self.0.entry(width).or_insert(outcome);
        *known = outcome.max(*known);
    }

    pub fn is_of_a_loss(&self, width: u64) -> bool {
        self.0.get(&width) == Some(&ChainEnd::Loss)
    }

    /// Whether an operator on tensors that have memory may be the first of a chain.
    pub fn may_start(&self, width: u64, kind: RowKind, phase: Phase) -> bool {
        let known = self.0.get(&width).copied();
        match (kind, phase) {
            (RowKind::InPlace | RowKind::Reduce | RowKind::Total, _) => false,
            (RowKind::LogSumExp, _) => true,
            (_, Phase::Backward) => known == Some(ChainEnd::Loss),
            (RowKind::Spread, _) => false,
            (RowKind::Softmax, _) => known != Some(ChainEnd::Softmax),
            (RowKind::Map, _) => known.is_none_or(|it| it == ChainEnd::Loss),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_width_is_tried_until_its_chain_is_needed_whole_and_a_loss_is_never_forgotten() {
        let mut widths = Widths::default();
        let answers = |widths: &Widths| {
            let (map, softmax) = (RowKind::Map, RowKind::Softmax);
            [(map, Phase::Forward), (softmax, Phase::Forward), (map, Phase::Backward)]
                .map(|(kind, phase)| widths.may_start(7, kind, phase))
        };
        assert_eq!(answers(&widths), [true, true, false]);
        widths.note_materialized(7, false);
        assert_eq!(answers(&widths), [false, true, false]);
        widths.note_materialized(7, true);
        assert_eq!(answers(&widths), [false; 3]);
        widths.note_loss(7);
        (0..2 * MOST_WIDTHS as u64).for_each(|width| widths.note_materialized(width, true));
        assert_eq!(answers(&widths), [true; 3]);
    }
}
