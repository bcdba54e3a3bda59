//! The simple policies that `halo` is measured against.

use super::{Params, Policy, Request, View};
use crate::{Bytes, ObjectId, Result, Tier};

/// Fills the fast tier, then spills. Nothing ever moves.
pub(super) struct PreferFast;

impl Policy for PreferFast {
    fn promote(&mut self, _heat: f64, _displaced: Option<f64>) -> bool {
        false
    }

    fn place(&mut self, request: Request, _view: &View<'_>) -> Tier {
        if request.fetching.is_some() { Tier::Slow } else { Tier::Fast }
    }
}

pub(super) struct SlowOnly;

impl Policy for SlowOnly {
    fn promote(&mut self, _heat: f64, _displaced: Option<f64>) -> bool {
        false
    }

    fn place(&mut self, _request: Request, _view: &View<'_>) -> Tier {
        Tier::Slow
    }
}

/// Deals new objects to the tiers so that a set share of all bytes goes to the fast one.
pub(super) struct Interleave {
    fast_share: f64,
    fast: Bytes,
    all: Bytes,
}

impl Interleave {
    pub fn new(params: &mut Params) -> Result<Self> {
        let fast_share = params.number("fast_share")?.unwrap_or(0.5);
        if !(0.0..=1.0).contains(&fast_share) {
            return Err(params.invalid("fast_share", "expected a number from 0 to 1"));
        }
        Ok(Self { fast_share, fast: Bytes::ZERO, all: Bytes::ZERO })
    }
}

impl Policy for Interleave {
    fn promote(&mut self, _heat: f64, _displaced: Option<f64>) -> bool {
        false
    }

    fn place(&mut self, request: Request, _view: &View<'_>) -> Tier {
        if request.fetching.is_some() {
            return Tier::Slow;
        }
        self.all += request.size;
        if (self.fast + request.size / 2).0 as f64 > self.all.0 as f64 * self.fast_share {
            return Tier::Slow;
        }
        self.fast += request.size;
        Tier::Fast
    }
}

/// Evicts the least recently used object, and copies only on demand.
pub(super) struct Lru;

impl Policy for Lru {
    fn victim(&mut self, view: &View<'_>) -> Option<ObjectId> {
        view.movable().min_by_key(|object| object.last_access).map(|object| object.id)
    }

    fn counts_on_copy(&self, _id: ObjectId) -> bool {
        false
    }
}
