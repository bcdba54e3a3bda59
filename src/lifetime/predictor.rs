//! Predicts lifetimes while a job runs: a first guess, which observed lifetimes can overturn.
//!
//! The guess comes from a model. With no model, whatever the first step allocates outside its forward and
//! backward is guessed to be permanent. A replay also uses stacks to recognise the forward and backward.
//! Lifetimes are counted for each *site*, which here is a combination of origin, size class and guess.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::features::{History, Measures, size_class};
use super::{Model, Origin};
use crate::Bytes;
use crate::trace::stacks::{StackId, Stacks, is_of_a_pass};

/// A site's counts are halved when they reach this sum, so that the prediction follows a change in
/// behaviour.
const MEMORY: u32 = 1024;
/// An *epoch* is normally a step. In a program without steps, one ends each time that the number of
/// allocations doubles, starting from this many.
const FIRST_EPOCH: u64 = 1024;
/// Limits the table, since each new thread brings new stack heights. Further sites keep their first guess.
const MOST_SITES: usize = 1 << 18;

/// What an object carries for the predictor.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Birth {
    /// The index of the predictor's site, or 0 if the object is not followed.
    site: u32,
    epoch: u32,
    pub permanent: bool,
}

#[derive(Default)]
struct Site {
    /// Objects that died before two epochs ended, and those that didn't.
    young: u32,
    old: u32,
    /// The objects that are too young to classify, indexed by the parity of the epoch in which they were
    /// born.
    undecided: [u32; 2],
    is_listed: bool,
}

pub(crate) struct Predictor {
    is_on: bool,
    model: Option<Consulted>,
    stacks: Arc<Mutex<Stacks>>,
    /// For each stack so far, whether it is inside a forward or a backward.
    are_of_passes: Vec<bool>,
    /// Each site's index, by origin, size class and guess, packed into one word.
    index: FxHashMap<usize, u32>,
    sites: Vec<Site>,
    /// The sites that may have undecided objects.
    listed: Vec<u32>,
    epoch: u32,
    allocations: u64,
    has_steps: bool,
    is_training: bool,
}

struct Consulted {
    model: Arc<Model>,
    stacks: Arc<Mutex<Stacks>>,
    history: History,
    verdicts: FxHashMap<(StackId, Measures), bool>,
}

impl Predictor {
    pub fn new(is_on: bool, model: Option<Arc<Model>>, stacks: &Arc<Mutex<Stacks>>) -> Self {
        let model = model.map(|model| {
            let (history, verdicts) = Default::default();
            Consulted { model, stacks: stacks.clone(), history, verdicts }
        });
        let (index, listed, epoch, allocations, has_steps, is_training) = Default::default();
        let sites = vec![Site::default()];
        let (stacks, are_of_passes) = (stacks.clone(), Vec::new());
        Self {
            is_on,
            model,
            stacks,
            are_of_passes,
            index,
            sites,
            listed,
            epoch,
            allocations,
            has_steps,
            is_training,
        }
    }

    /// Predicts whether a new object is permanent. `in_pass` says whether anything is saved for backward.
    #[inline]
    pub fn predict(&mut self, origin: Origin, size: Bytes, in_pass: bool) -> Birth {
        let (key, stack) = match origin {
            Origin::Known(permanent) => return Birth { permanent, ..Birth::default() },
            _ if !self.is_on => return Birth::default(),
            Origin::Height(height) | Origin::Traced(height, _) => (height, StackId::default()),
            Origin::Stack(stack) => (stack.0 as usize, stack),
        };
        self.allocations += 1;
        self.is_training |= in_pass;
        if !self.is_training
            && self.allocations >= FIRST_EPOCH
            && self.allocations.is_power_of_two()
        {
            self.end_epoch();
        }
        let guess = match &mut self.model {
            Some(model) => model.verdict(stack, size),
            None => !self.has_steps && !in_pass,
        };
        let (guess, class) = match origin {
            // A stack identifies one source line, whose objects have similar lifetimes whatever their size.
            Origin::Stack(_) if self.model.is_none() && self.has_stacks() => {
                (guess && !self.is_of_a_pass(stack), 0)
            }
            _ => (guess, size_class(size)),
        };
        let Some(index) = self.site(key << 8 | usize::from(class) << 1 | usize::from(guess)) else {
            return Birth { permanent: guess, ..Birth::default() };
        };
        let site = &mut self.sites[index as usize];
        let permanent = match guess {
            true => site.young <= site.old + site.undecided[0] + site.undecided[1],
            false => site.old > site.young,
        };
        site.undecided[self.epoch as usize % 2] += 1;
        if !std::mem::replace(&mut site.is_listed, true) {
            self.listed.push(index);
        }
        Birth { site: index, epoch: self.epoch, permanent }
    }

    fn has_stacks(&mut self) -> bool {
        if self.are_of_passes.is_empty() {
            self.read_stacks();
        }
        self.are_of_passes.len() > 1
    }

    fn is_of_a_pass(&self, stack: StackId) -> bool {
        self.are_of_passes.get(stack.0 as usize) == Some(&true)
    }

    /// Finds the stacks that are inside a pass. Only a replay needs that,
    /// and it has all stacks from the start.
    #[cold]
    fn read_stacks(&mut self) {
        let stacks = self.stacks.lock();
        let of_a_pass = |id| stacks.names(StackId(id as u32)).any(is_of_a_pass);
        let count = if stacks.are_real() { stacks.stacks.len() } else { 1 };
        self.are_of_passes = (0..count).map(of_a_pass).collect();
        // Stack 0 is the empty stack. Count it as inside a pass, since autograd's threads have no Python
        // frames.
        self.are_of_passes[0] = self.are_of_passes.contains(&true);
    }

    pub fn died(&mut self, birth: Birth) {
        if birth.site != 0 && self.epoch.wrapping_sub(birth.epoch) < 2 {
            let site = &mut self.sites[birth.site as usize];
            site.undecided[birth.epoch as usize % 2] -= 1;
            site.young += 1;
            site.forget();
        }
    }

    pub fn step(&mut self) {
        (self.has_steps, self.is_training) = (true, true);
        if let Some(model) = &mut self.model {
            model.history.steps += 1;
        }
        self.end_epoch();
    }

    #[cold]
    fn end_epoch(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
        self.listed.retain(|&index| {
            let site = &mut self.sites[index as usize];
            site.old += std::mem::take(&mut site.undecided[self.epoch as usize % 2]);
            site.forget();
            site.is_listed = site.undecided != [0, 0];
            site.is_listed
        });
    }

    #[inline]
    fn site(&mut self, key: usize) -> Option<u32> {
        self.index.get(&key).copied().or_else(|| self.add_site(key))
    }

    #[cold]
    fn add_site(&mut self, key: usize) -> Option<u32> {
        let index = (self.sites.len() < MOST_SITES).then_some(self.sites.len() as u32)?;
        self.sites.push(Site::default());
        self.index.insert(key, index);
        Some(index)
    }
}

impl Site {
    fn forget(&mut self) {
        if self.young + self.old >= MEMORY {
            (self.young, self.old) = (self.young / 2, self.old / 2);
        }
    }
}

impl Consulted {
    #[inline(never)]
    fn verdict(&mut self, stack: StackId, size: Bytes) -> bool {
        let figures = self.history.allocate(stack, size);
        *self.verdicts.entry((stack, figures)).or_insert_with(|| {
            let frames = self.model.encode(self.stacks.lock().names(stack));
            self.model.is_permanent(&frames, figures)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: Bytes = Bytes::kib(4);
    const HERE: Origin = Origin::Height(1);

    fn predictor() -> Predictor {
        Predictor::new(true, None, &Arc::default())
    }

    #[test]
    fn a_permanent_guess_is_dropped_when_the_object_dies() {
        let mut predictor = predictor();
        let first = predictor.predict(HERE, SIZE, false);
        assert!(first.permanent);
        predictor.died(first);
        assert!(!predictor.predict(HERE, SIZE, false).permanent);
        assert!(predictor.predict(Origin::Height(2), SIZE, false).permanent);
    }

    #[test]
    fn a_site_that_hoards_is_learnt_in_two_steps_and_unlearnt_when_it_stops() {
        let mut predictor = predictor();
        predictor.step();
        let mut step = |frees: bool| {
            let birth = predictor.predict(HERE, SIZE, true);
            if frees {
                predictor.died(birth);
            }
            predictor.step();
            birth.permanent
        };
        assert_eq!([(); 3].map(|()| step(false)), [false, false, true]);
        assert_eq!([(); 4].map(|()| step(true)), [true, true, true, false]);
    }
}
