//! What a policy may see of a CPU with several kinds of memory.
//!
//! There the memory is a chain of *levels*, fastest first: level 0 is the fast tier, and the others
//! are the host tier. All of it is usable in place, and an object keeps its address when it moves.

use super::View;
use crate::hotness::Score;
use crate::{Bytes, ObjectId};

/// An object that has pages of its own, so that it can move at any time.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Resident {
    /// The object.
    pub id: ObjectId,
    /// The memory that its pages take.
    pub size: Bytes,
    /// Where it is.
    pub level: usize,
    /// Its use, as sampled.
    pub score: Score,
    /// Whether it may move now: it is not moving, and the cooldown after its last move has ended. That
    /// cooldown grows for an object that keeps moving.
    pub is_settled: bool,
}

impl View<'_> {
    /// The number of levels, or 0 if objects move by being copied, as on a GPU.
    pub fn levels(&self) -> usize {
        self.levels.map_or(0, |levels| levels.extents.depth())
    }

    /// The bytes that could still move to a level.
    pub fn room_on(&self, level: usize) -> Bytes {
        let Some(levels) = self.levels.filter(|_| level < self.levels()) else {
            return Bytes::ZERO;
        };
        let on_nodes = levels.extents.room(level);
        if level > 0 {
            return on_nodes;
        }
        let padding = levels.extents.padding();
        on_nodes.min(self.capacity().saturating_sub(self.used() + padding))
    }

    /// The objects that can move between levels.
    pub fn residents(&self) -> impl Iterator<Item = Resident> {
        self.levels.into_iter().flat_map(|levels| {
            levels.extents.iter().filter_map(move |extent| {
                Some(Resident {
                    id: extent.owner?,
                    size: extent.span.len,
                    level: extent.level,
                    score: extent.score,
                    is_settled: !extent.is_moving && extent.cools_until <= levels.round,
                })
            })
        })
    }

    /// The memory that an object of this size takes.
    pub(crate) fn footprint(&self, size: Bytes) -> Bytes {
        let pages = self.levels.filter(|levels| size >= levels.least);
        pages.map_or(size, |levels| size.round_up(levels.extents.unit()))
    }
}
