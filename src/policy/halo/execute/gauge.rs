//! How large the running pass is, beside the known one whose plan it follows.

use crate::Bytes;
use crate::policy::halo::plan::Rung;
use crate::policy::halo::record::Trace;

/// The bytes that each has saved in the current forward. Accumulated batches differ in size.
#[derive(Default)]
pub(super) struct Gauge {
    ours: Bytes,
    known: Bytes,
    pub is_backward: bool,
}

impl Gauge {
    pub fn saved(&mut self, ours: Bytes, known: Bytes) {
        if self.is_backward {
            *self = Self::default();
        }
        (self.ours, self.known) = (self.ours + ours, self.known + known);
    }

    pub fn fetched(&mut self) {
        self.is_backward = true;
    }

    /// The demand to expect at a rung's peak, less the bound objects that are away then.
    pub fn peak(&self, rung: Rung, so_far: &Trace, known: &Trace) -> Bytes {
        let Some(now) = so_far.demand_at.len().checked_sub(1) else { return Bytes::ZERO };
        let rise = rung.peak.saturating_sub(known.demand_at.get(now).copied().unwrap_or(rung.peak));
        (so_far.demand_at[now] + self.scaled(rise)).saturating_sub(rung.covered)
    }

    /// What bytes of the known pass come to in this one.
    pub fn scaled(&self, bytes: Bytes) -> Bytes {
        match self.known {
            Bytes::ZERO => bytes,
            known => Bytes((bytes.0 as f64 * self.ours.0 as f64 / known.0 as f64) as u64),
        }
    }
}
