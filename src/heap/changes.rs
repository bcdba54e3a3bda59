//! The changes to the fast tier's layout, reported to an observer that keeps statistics and snapshots.

use std::sync::Arc;

use super::GraphPool;
use crate::units::Span;
use crate::{Bytes, ObjectId, Stream};

/// An object's place in fast memory, or in a private pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    pub span: Span,
    pub requested: Bytes,
    pub stream: Stream,
    pub pool: Option<GraphPool>,
}

/// Why a range of addresses starts or stops being one that objects are placed in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MappingCause {
    /// The driver mapped or released it.
    Driver,
    /// The same memory passes to other addresses or another owner, through a remap or a private pool.
    Handover,
    /// The range is a private pool's, and no part of the fast tier.
    Outside,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Change {
    /// A new object, with its place unless it was put in the slow tier.
    Allocated(ObjectId, Option<Placement>),
    Arrived(ObjectId, Placement),
    /// The object was evicted or dropped, and lives on.
    Left(ObjectId),
    Freed(ObjectId),
    Gained(Span, Option<GraphPool>, MappingCause),
    Lost(Span, Option<GraphPool>, MappingCause),
}

/// Hears of each change to the fast tier. It is called under the runtime's lock, on any thread.
pub(crate) trait Observer: Send + Sync {
    fn changed(&self, change: Change);
}

#[derive(Default)]
pub(crate) struct Changes(pub Option<Arc<dyn Observer>>);

impl Changes {
    #[inline]
    pub fn tell(&self, change: impl FnOnce() -> Change) {
        if let Some(observer) = &self.0 {
            observer.changed(change());
        }
    }

    /// Tells that the memory of the ranges `from` is now reached through `to`.
    pub fn hand_over(&self, from: (&[Span], Option<GraphPool>), to: (&[Span], Option<GraphPool>)) {
        from.0
            .iter()
            .for_each(|&span| self.tell(|| Change::Lost(span, from.1, MappingCause::Handover)));
        to.0.iter()
            .for_each(|&span| self.tell(|| Change::Gained(span, to.1, MappingCause::Handover)));
    }
}
