//! Ways to see which memory a job uses, when it gives no hints.

mod perf;
mod referenced;

use parking_lot::Mutex;

use crate::backend::sysfs::root;
use crate::config::numa::SamplerKind;
use crate::units::Span;
use perf::{FirstTouch, Hardware};
use referenced::Referenced;

pub(crate) trait Sampler: Send {
    /// How much each range has been used lately, relative to its size, or `None` for a range that was not
    /// sampled. Readings of different samplers are not comparable. The call may sleep briefly.
    ///
    /// `spans` are in address order, and each has mapped memory right in front of it. `fast_share`
    /// of their bytes fit in the fast tier, so that is where the readings should tell them apart.
    fn sample(&mut self, spans: &[Span], fast_share: f64) -> Vec<Option<f64>>;
}

/// The sampler, or why it doesn't work here.
pub(crate) fn open(kind: SamplerKind) -> Result<Box<dyn Sampler>, String> {
    Ok(match kind {
        SamplerKind::Hardware => Box::new(Hardware::open(&root())?),
        SamplerKind::Referenced => Box::new(Referenced::open()?),
        SamplerKind::Faults => Box::new(FirstTouch::open()?),
    })
}

#[derive(Default)]
pub(super) struct Choice {
    pub kind: Option<SamplerKind>,
    /// The chosen sampler, kept open for the sampling thread, since opening it again could fail unnoticed.
    pub sampler: Mutex<Option<Box<dyn Sampler>>>,
    /// A note for the user, if a better sampler failed unexpectedly.
    pub problem: Option<String>,
}

/// The first of `kinds` that works.
pub(super) fn choose(kinds: &[SamplerKind]) -> Choice {
    let mut problem = None;
    for &kind in kinds {
        match open(kind) {
            Ok(it) => return Choice { kind: Some(kind), sampler: Some(it).into(), problem },
            // Most machines have no counters for it, and referenced bits serve nearly as well.
            Err(_) if kind == SamplerKind::Hardware => {}
            Err(why) => problem = problem.or(Some(format!("no `{}` sampler: {why}", kind.name()))),
        }
    }
    Choice { problem, ..Choice::default() }
}

/// The index of the range that holds `addr`, of ranges in address order.
fn index_of(spans: &[Span], addr: u64) -> Option<usize> {
    let index = spans.partition_point(|span| span.end().0 <= addr);
    spans.get(index).filter(|span| span.start.0 <= addr).map(|_| index)
}

#[cfg(test)]
mod tests;
