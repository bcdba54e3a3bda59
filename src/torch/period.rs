//! Finding the pass boundaries of a job that does not mark its steps, from where its operators
//! start to repeat.

use rustc_hash::{FxHashMap, FxHashSet};

use super::table::Phase;
use crate::{Bytes, ObjectId};

/// A job that never repeats itself must not grow the record for ever.
const MOST_TOKENS: usize = 1 << 18;
/// A job has stopped taking steps once it has run twice the batches of its latest one, and at least this many.
const FEWEST_BATCHES: u64 = 8;
/// The same limit before the job's first step. It is more batches than most jobs accumulate.
const FEWEST_FIRST_BATCHES: u64 = 64;

/// An operator on bound objects or, if `uses` is empty, the saving of a tensor.
pub(super) struct Moment<'a> {
    /// Equal for one operator on one object, or for saves at one site.
    pub token: u64,
    pub phase: Phase,
    /// The bound objects that it uses, each with whether it is written.
    pub uses: &'a [(ObjectId, bool)],
    pub bytes: Bytes,
}

#[derive(Default)]
pub(crate) struct Period {
    pass: PassSoFar,
    /// Whether the job has ever marked a step, and the token with which a marked step usually begins.
    is_hinted: bool,
    usual_opening: Option<u64>,
    /// The number of backwards since the latest step, marked or not, and the number that that step had.
    batches: u64,
    batches_per_step: Option<u64>,
    awaits_backward: bool,
}

#[derive(Default)]
struct PassSoFar {
    opening: Option<u64>,
    /// Whether this pass began at a step that the job marked.
    follows_hint: bool,
    /// The bytes used so far, and that figure at each token's latest moment.
    clock: Bytes,
    seen: FxHashMap<u64, Bytes>,
    has_backward: bool,
    /// The objects that a forward read before any backward, and the living ones among them that were
    /// written after it. (FSDP writes and frees its gathered weights for each batch.)
    weights: FxHashSet<ObjectId>,
    updated: FxHashSet<ObjectId>,
    /// What backward has made or written, and is still alive.
    gradients: FxHashMap<ObjectId, Bytes>,
    gradient_bytes: Bytes,
}

impl Period {
    /// Whether a new pass begins with this moment, in a fast tier of `capacity`.
    pub(super) fn starts_over(&self, moment: &Moment<'_>, capacity: Bytes) -> bool {
        let pass = &self.pass;
        if moment.phase == Phase::Backward || pass.opening.is_none() {
            return false;
        }
        // A loop over less than half of the capacity fits, and needs no plan.
        let since = pass.seen.get(&moment.token).map(|&then| pass.clock - then);
        let repeats = since.is_some_and(|since| since >= capacity / 2);
        let is_save = moment.uses.is_empty();
        if !pass.has_backward {
            // What came before the usual opening, such as an evaluation, is no part of the step.
            let opens = self.usual_opening == Some(moment.token) && since.is_none();
            return opens || (repeats && !is_save);
        }
        let only_reads = moment.uses.iter().all(|&(_, writes)| !writes);
        let is_forward = moment.phase == Phase::Forward && (is_save || (repeats && only_reads));
        // While gradients are being accumulated, the step goes on.
        let accumulates = self.is_hinted || pass.gradient_bytes >= capacity / 8;
        is_forward && (!pass.updated.is_empty() || !accumulates || self.has_stopped_stepping())
    }

    /// Whether the job runs backwards with no optimizer step, as for attributions or Fisher information.
    fn has_stopped_stepping(&self) -> bool {
        let most = |usual: u64| FEWEST_BATCHES.max(2 * usual);
        self.batches >= self.batches_per_step.map_or(FEWEST_FIRST_BATCHES, most)
    }

    pub(super) fn note(&mut self, moment: &Moment<'_>) {
        self.note_phase(moment.phase);
        let pass = &mut self.pass;
        if pass.seen.len() == MOST_TOKENS {
            pass.seen.clear();
        }
        pass.opening.get_or_insert(moment.token);
        pass.seen.insert(moment.token, pass.clock);
        pass.clock += moment.bytes;
        pass.has_backward |= moment.phase == Phase::Backward;
        for &(id, writes) in moment.uses {
            if !pass.has_backward && moment.phase == Phase::Forward && !writes {
                pass.weights.insert(id);
            } else if pass.has_backward && writes && pass.weights.contains(&id) {
                pass.updated.insert(id);
            }
        }
    }

    fn note_phase(&mut self, phase: Phase) {
        match phase {
            Phase::Forward => self.awaits_backward = true,
            Phase::Backward => self.batches += u64::from(std::mem::take(&mut self.awaits_backward)),
            Phase::Other => {}
        }
    }

    /// Notes that backward has made or written a bound object.
    pub(super) fn note_gradient(&mut self, id: ObjectId, size: Bytes) {
        self.pass.has_backward = true;
        if self.pass.gradients.insert(id, size).is_none() {
            self.pass.gradient_bytes += size;
        }
    }

    pub(super) fn forget(&mut self, id: ObjectId) {
        self.pass.weights.remove(&id);
        self.pass.updated.remove(&id);
        self.pass.gradient_bytes -= self.pass.gradients.remove(&id).unwrap_or_default();
    }

    /// Ends the pass. `is_hint` says that the job itself marked the end of a step.
    pub(super) fn end_pass(&mut self, is_hint: bool) {
        let ended = std::mem::take(&mut self.pass);
        if self.batches > 0 && (is_hint || !ended.updated.is_empty()) {
            self.batches_per_step = Some(std::mem::take(&mut self.batches));
        }
        if is_hint {
            (self.is_hinted, self.pass.follows_hint) = (true, true);
            self.usual_opening =
                ended.opening.filter(|_| ended.follows_hint).or(self.usual_opening);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYERS: u64 = 8;
    const SIZE: Bytes = Bytes(10);

    /// A model of twice the capacity. It records the part and the layer at which each pass begins.
    #[derive(Default)]
    struct Job {
        period: Period,
        starts: Vec<(&'static str, u64)>,
    }

    impl Job {
        fn each_layer(&mut self, part: &'static str, phase: Phase, writes: bool) -> &mut Self {
            for layer in 0..LAYERS {
                let token = layer << 16 | u64::from(part.as_bytes()[0]);
                let moment =
                    Moment { token, phase, uses: &[(ObjectId(layer), writes)], bytes: SIZE };
                if self.period.starts_over(&moment, SIZE * LAYERS / 2) {
                    self.period.end_pass(false);
                    self.starts.push((part, layer));
                }
                self.period.note(&moment);
            }
            self
        }

        fn train(&mut self, has_gradients: bool) -> &mut Self {
            self.each_layer("forward", Phase::Forward, false);
            for layer in (0..LAYERS).filter(|_| has_gradients) {
                self.period.note_gradient(ObjectId(LAYERS + layer), SIZE);
            }
            self.each_layer("backward", Phase::Backward, false)
        }
    }

    #[test]
    fn inference_starts_over_at_each_forward() {
        let mut job = Job::default();
        (0..4).for_each(|_| _ = job.each_layer("infer", Phase::Other, false));
        assert_eq!(job.starts, [("infer", 0); 3]);
    }

    #[test]
    fn a_step_takes_in_all_its_batches_and_its_update() {
        // An update through `.data` runs with gradients on.
        for phase in [Phase::Other, Phase::Forward] {
            let mut job = Job::default();
            for _ in 0..3 {
                job.train(true).train(true).each_layer("update", phase, true);
                job.each_layer("update", phase, true);
            }
            assert_eq!(job.starts, [("forward", 0); 2]);
        }
    }

    #[test]
    fn a_weight_that_is_written_and_freed_is_no_update() {
        let mut job = Job::default();
        job.train(true).each_layer("gather", Phase::Backward, true);
        (0..LAYERS).for_each(|layer| job.period.forget(ObjectId(layer)));
        job.train(true);
        assert_eq!(job.starts, []);
    }

    #[test]
    fn frozen_weights_repeat_with_each_batch_unless_the_job_marks_its_steps() {
        let mut job = Job::default();
        job.train(false).train(false).period.end_pass(true);
        job.train(false).train(false);
        assert_eq!(job.starts, [("forward", 0)]);
    }

    #[test]
    fn once_the_steps_have_stopped_each_batch_is_a_pass() {
        let mut job = Job::default();
        let mut passes_in = |batches| {
            (0..batches).for_each(|_| _ = job.train(true));
            job.period.end_pass(true);
            std::mem::take(&mut job.starts).len() + 1
        };
        assert_eq!([70, 70, 2, 12, 6, 12].map(&mut passes_in), [7, 1, 1, 5, 1, 1]);
    }

    #[test]
    fn what_comes_before_a_step_only_now_and_then_is_a_pass_of_its_own() {
        let mut job = Job::default();
        job.train(true).period.end_pass(true);
        job.train(true).period.end_pass(true);
        assert_eq!(job.starts, []);
        job.each_layer("log", Phase::Other, false).train(true);
        assert_eq!(job.starts, [("forward", 0)]);
    }
}
