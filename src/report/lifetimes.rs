//! How long objects lived, beside how long the allocator expected them to.

use serde::Serialize;

use super::Timeline;
use crate::lifetime::Score;

const BINS: usize = 16;

#[derive(Serialize)]
pub(super) struct Lifetimes {
    /// How good the predictions were, or `None` if the trace has none.
    score: Option<Score>,
    /// A histogram of lifetimes, shortest first. Each bin's limit is twice the one before, and the last is
    /// the trace's length.
    bins: Vec<Bin>,
}

#[derive(Default, Serialize)]
struct Bin {
    up_to: f64,
    predicted_temporary: u64,
    predicted_permanent: u64,
    unpredicted: u64,
}

impl Lifetimes {
    pub fn of(timeline: &Timeline<'_>, permanence: &[Option<bool>]) -> Self {
        let (objects, whole) =
            (&timeline.trace.objects, timeline.time(usize::MAX) - timeline.time(0));
        let bin = |halvings| Bin { up_to: whole / f64::from(1 << halvings), ..Bin::default() };
        let mut bins: Vec<Bin> = (0..BINS).rev().map(bin).collect();
        // An object that is alive at the end, and not yet permanent, has no lifetime to show.
        for (object, _) in objects.iter().zip(permanence).filter(|(_, truth)| truth.is_some()) {
            let time =
                timeline.time(object.died.unwrap_or(usize::MAX)) - timeline.time(object.born);
            let index = bins.partition_point(|bin| bin.up_to < time).min(BINS - 1);
            match object.predicted_permanent {
                Some(false) => bins[index].predicted_temporary += 1,
                Some(true) => bins[index].predicted_permanent += 1,
                None => bins[index].unpredicted += 1,
            }
        }
        let judged = objects.iter().zip(permanence);
        let score: Score =
            judged.filter_map(|(it, &truth)| it.predicted_permanent.zip(truth)).collect();
        Self { score: (score.objects > 0).then_some(score), bins }
    }
}
