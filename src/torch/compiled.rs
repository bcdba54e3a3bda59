//! Saving a compiled forward's tensors while it runs.
//!
//! Autograd is given those tensors only once the graph has returned, after its peak. So each call of a graph
//! records which buffers are saved, and at which operators they are last written and last used. The next call
//! saves and parks them at those operators. The first call guesses that a long-idle buffer is saved.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::extensions;
use super::process::Device;
use super::table::Access;
use crate::{ObjectId, Result, SiteId};

/// A graph's first call parks a buffer that has been unused for this many operators.
const IDLE: u32 = 32;

/// A point in a graph's call: the number of operators run so far, and the id of the latest.
type Moment = (u32, u64);

#[derive(Clone, Copy, Default, PartialEq)]
struct Life {
    written: Moment,
    used: Moment,
}

/// The buffers of a graph that are saved, by their place among its inputs and what it allocates.
type Saved = FxHashMap<usize, (Life, SiteId)>;

/// The buffers that each graph is known to save, by a hash of its code.
static LEARNED: Mutex<Option<FxHashMap<u64, Arc<Saved>>>> = Mutex::new(None);

/// One call of a graph.
pub(crate) struct GraphCall {
    key: u64,
    device: &'static Device,
    site: SiteId,
    known: Option<Arc<Saved>>,
    now: Moment,
    inputs: usize,
    lives: Vec<Life>,
    places: FxHashMap<ObjectId, usize>,
    /// In a graph's first call, each recent use of a buffer, with the operator count at that time.
    uses: VecDeque<(u32, ObjectId)>,
}

/// A call that has returned, until autograd has saved what it wants of its results.
struct Ended {
    run: GraphCall,
    /// The sequence number of autograd's next node. Whatever is saved before that node exists is saved for
    /// this graph.
    next_node: u64,
    /// How many of the results lie on each storage and have not been saved.
    unsaved: FxHashMap<ObjectId, u32>,
}

thread_local! {
    static ENDED: RefCell<Option<Ended>> = const { RefCell::new(None) };
}

impl GraphCall {
    pub fn begin(
        key: u64,
        device: &'static Device,
        site: SiteId,
        inputs: &[Option<ObjectId>],
    ) -> Result<Self> {
        let known = LEARNED.lock().get_or_insert_default().get(&key).cloned();
        let (now, lives, places, uses) = Default::default();
        let mut run =
            Self { key, device, site, known, now, inputs: inputs.len(), lives, places, uses };
        inputs.iter().for_each(|&id| run.add(id));
        inputs.iter().flatten().try_for_each(|&id| run.follow(id))?;
        Ok(run)
    }

    pub fn device(&self) -> usize {
        self.device.index
    }

    fn add(&mut self, id: Option<ObjectId>) {
        id.map(|id| self.places.entry(id).or_insert(self.lives.len()));
        self.lives.push(Life { written: self.now, used: self.now });
    }

    /// Records the buffers that an operator of the graph used and made, and saves or parks those due.
    pub(super) fn note(
        &mut self,
        operator: u64,
        uses: &[(ObjectId, Access)],
        born: &[ObjectId],
    ) -> Result<()> {
        self.now = (self.now.0 + 1, operator);
        born.iter().for_each(|&id| self.add(Some(id)));
        for (id, access) in uses {
            let Some(life) = self.places.get(id).map(|&place| &mut self.lives[place]) else {
                continue;
            };
            life.used = self.now;
            life.written = if *access == Access::Read { life.written } else { self.now };
        }
        let mut touched = uses.iter().map(|used| used.0).chain(born.iter().copied());
        if self.known.is_some() {
            return touched.try_for_each(|id| self.follow(id));
        }
        self.uses.extend(touched.map(|id| (self.now.0, id)));
        self.park_the_idle()
    }

    /// Saves or parks a buffer, if earlier calls showed that this operator is its last write or use.
    fn follow(&self, id: ObjectId) -> Result<()> {
        let Some(&place) = self.places.get(&id) else { return Ok(()) };
        let Some(&(life, site)) = self.known.as_ref().and_then(|it| it.get(&place)) else {
            return Ok(());
        };
        if life.written == self.now {
            self.device.save_for_graph(id, site, self.device.current_stream()?)?;
        }
        // The caller still has the inputs.
        if life.used == self.now && place >= self.inputs {
            self.device.park_for_graph(id)
        } else {
            Ok(())
        }
    }

    fn park_the_idle(&mut self) -> Result<()> {
        while let Some(&(then, id)) = self.uses.front().filter(|it| it.0 + IDLE <= self.now.0) {
            self.uses.pop_front();
            let is_idle = |&place: &usize| place >= self.inputs && self.lives[place].used.0 == then;
            // The buffer may be a result for the script, which an extension could read without our knowing.
            if self.places.get(&id).is_some_and(is_idle) && !extensions::are_any_plain() {
                self.device.save_for_graph(id, self.site, self.device.current_stream()?)?;
                self.device.park_for_graph(id)?;
            }
        }
        Ok(())
    }

    pub fn end(self, results: impl Iterator<Item = ObjectId>, next_node: u64) {
        LEARNED.lock().get_or_insert_default().entry(self.key).or_default();
        let mut unsaved = FxHashMap::default();
        results.for_each(|id| *unsaved.entry(id).or_default() += 1);
        ENDED.set(Some(Ended { run: self, next_node, unsaved }));
    }

    /// Records, for the graph's later calls, that only autograd gets this buffer.
    fn learn(&self, id: ObjectId) {
        let Some(&place) = self.places.get(&id) else { return };
        let life = self.lives[place];
        if self.known.as_ref().and_then(|it| it.get(&place)).is_some_and(|it| it.0 == life) {
            return;
        }
        // Buffers between the same two kernels share a site, as those of one line do.
        let is_alike = |it: &Life| (it.written.1, it.used.1) == (life.written.1, life.used.1);
        let first = self.lives.iter().position(is_alike).unwrap_or(place);
        let runtime = &self.device.runtime;
        let site = runtime.site(&format!("{}, buffer {first}", runtime.site_name(self.site)));
        let mut learned = LEARNED.lock();
        let saved = learned.get_or_insert_default().entry(self.key).or_default();
        Arc::make_mut(saved).insert(place, (life, site));
    }
}

pub(crate) fn has_returned(next_node: u64) -> bool {
    ENDED.with_borrow(|ended| ended.as_ref().is_some_and(|it| it.next_node == next_node))
}

/// Notes that a custom `Function` saved an object, which may be a result of the graph that just returned.
pub(crate) fn note_saved(device: &Device, id: ObjectId, next_node: u64) -> Result<()> {
    let is_last = ENDED.with_borrow_mut(|ended| {
        ended.take_if(|it| it.next_node != next_node);
        let Ended { run, unsaved, .. } =
            ended.as_mut().filter(|it| it.run.device() == device.index)?;
        let count = unsaved.get_mut(&id).filter(|count| **count > 0)?;
        *count -= 1;
        (*count == 0).then(|| run.learn(id))
    });
    is_last.map_or(Ok(()), |()| device.end_loan(id))
}
