//! Estimates the running pass's size relative to the known pass whose plan it follows.

use crate::policy::halo::plan::Rung;
use crate::policy::halo::record::PassRecord;
use crate::{Bytes, Kind};

/// Compares the bytes that the two passes have saved in the current forward. Earlier forwards are left
/// out, since accumulated batches differ in size.
#[derive(Default)]
pub(super) struct SizeEstimate {
    /// The first slot of that forward.
    first: usize,
    ours: Bytes,
    known: Bytes,
    pub is_backward: bool,
}

impl SizeEstimate {
    /// Notes that the pass has saved the object in `slot`.
    pub fn saved(&mut self, slot: usize, so_far: &PassRecord, known: Option<&PassRecord>) {
        if self.is_backward {
            *self = Self { first: so_far.slots.len() - 1, ..Self::default() };
        }
        known.inspect(|known| self.add(slot, so_far, known));
    }

    /// Recomputes the ratio against another known pass, over the whole forward so far: a single tensor could
    /// give any ratio.
    pub fn start_over(&mut self, so_far: &PassRecord, known: &PassRecord) {
        (self.ours, self.known) = Default::default();
        (self.first..so_far.slots.len()).for_each(|slot| self.add(slot, so_far, known));
    }

    fn add(&mut self, slot: usize, so_far: &PassRecord, known: &PassRecord) {
        let ours = so_far.slots[slot];
        if let Some(known) = known.slots.get(slot).filter(|_| ours.kind == Kind::Activation) {
            (self.ours, self.known) = (self.ours + ours.size, self.known + known.size);
        }
    }

    pub fn fetched(&mut self) {
        self.is_backward = true;
    }

    /// The demand to expect at a rung's peak, less the bound objects that are away then.
    pub fn peak(&self, rung: Rung, so_far: &PassRecord, known: &PassRecord) -> Bytes {
        let Some(now) = so_far.demand_at.len().checked_sub(1) else { return Bytes::ZERO };
        let rise = rung.peak.saturating_sub(known.demand_at.get(now).copied().unwrap_or(rung.peak));
        (so_far.demand_at[now] + self.scaled(rise)).saturating_sub(rung.covered)
    }

    /// Scales bytes of the known pass to the running one.
    pub fn scaled(&self, bytes: Bytes) -> Bytes {
        match self.known {
            Bytes::ZERO => bytes,
            known => Bytes((bytes.0 as f64 * self.ours.0 as f64 / known.0 as f64) as u64),
        }
    }
}
