//! The record of all that happens from the end of one pass to the end of the next.
//!
//! Time is counted in allocations. An object that is allocated in the cycle is identified by the index of its
//! allocation, which is the same in each repeat.

use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::policy::halo::record::{Gap, Habit, Name, PassRecord, Signature, Slot};
use crate::policy::{Object, View};
use crate::{Bytes, Kind, ObjectId, SiteId, Tier};

/// A job that never ends a pass must not grow its record for ever.
const LONGEST_CYCLE: usize = 1 << 17;
/// The accesses assumed for an object without hints: one write and one read.
const UNANNOUNCED: u32 = 2;
/// An object whose sampled score has an upper bound under this counts as unused.
const IDLE: f64 = 0.05;

/// An object that wants fast memory.
pub(super) struct Item {
    pub id: ObjectId,
    pub size: Bytes,
    kind: Kind,
    site: Option<SiteId>,
    pub pin: Option<Tier>,
    /// How often all of it is read or written.
    pub accesses: u32,
    pub alive: Range<usize>,
    /// For an object that outlives the cycle: the time in the next cycle at which it should die, judging by
    /// its counterpart in the previous cycle.
    pub lingers_until: usize,
    /// How long it lived, on the runtime's clock.
    pub lifetime: u64,
    /// Whether it lived through the whole cycle.
    pub is_resident: bool,
    pub is_fast: bool,
}

pub(super) struct Cycle {
    /// The cycle's signature at each allocation.
    pub signatures: Vec<Signature>,
    /// The allocations in order, then the older objects that could move.
    pub items: Vec<Item>,
    /// The fast memory that the items can have.
    pub room: Bytes,
    length: u64,
}

impl Item {
    fn of(object: Object, view: &View<'_>, alive: Range<usize>) -> Self {
        Self {
            id: object.id,
            size: view.footprint(object.size),
            kind: object.kind,
            site: object.site,
            pin: object.pin,
            accesses: 1,
            alive,
            lingers_until: 0,
            lifetime: 0,
            is_resident: false,
            is_fast: object.in_fast,
        }
    }

    fn update(&mut self, object: Object, now: u64) {
        (self.kind, self.site, self.pin) = (object.kind, object.site, object.pin);
        (self.lifetime, self.is_fast) = (now - object.born + object.size.0, object.in_fast);
    }

    pub fn traffic(&self) -> f64 {
        self.size.0 as f64 * f64::from(self.accesses)
    }
}

impl Cycle {
    pub fn residents(&self) -> &[Item] {
        &self.items[self.signatures.len()..]
    }

    /// The bytes read and written.
    pub fn traffic(&self) -> f64 {
        self.items.iter().map(Item::traffic).sum()
    }

    /// The cycle as a `PassRecord` for ranking: each item is one gap,
    /// idle for its mean time between accesses.
    pub fn as_trace(&self) -> PassRecord {
        let slot = |item: &Item| {
            let Item { size, kind, site, accesses, .. } = *item;
            let lifetime = (!item.is_resident).then_some(item.lifetime);
            let name = Name::Bound(item.id);
            Slot {
                name,
                size,
                kind,
                habit: Habit::Saved,
                site,
                accesses,
                was_fetched: true,
                was_last_written: false,
                lifetime,
            }
        };
        let gap = |(slot, item): (usize, &Item)| Gap {
            slot,
            after_accesses: 0,
            start: item.alive.start,
            end: item.alive.end,
            fetched: true,
            idle: item.lifetime / u64::from(item.accesses.max(1)),
            wraps_from: None,
        };
        PassRecord {
            slots: self.items.iter().map(slot).collect(),
            gaps: self.items.iter().enumerate().map(gap).collect(),
            length: self.length,
            ..PassRecord::default()
        }
    }
}

#[derive(Default)]
pub(super) struct CycleRecorder {
    began: u64,
    signatures: Vec<Signature>,
    items: Vec<Item>,
    /// The frees and accesses so far, which tell passes apart when their sizes can't.
    events: u64,
    /// The live objects that were allocated in this cycle, and in the previous one, with their indices.
    new: FxHashMap<ObjectId, usize>,
    previous: FxHashMap<ObjectId, usize>,
    /// The accesses of older objects.
    accesses: FxHashMap<ObjectId, u32>,
    /// For each of `previous` that died: its number, when it died, and its accesses.
    lingered: Vec<(usize, usize, u32)>,
}

impl CycleRecorder {
    /// The number and the signature that the next allocation would have.
    pub fn next(&self, size: Bytes) -> (usize, Signature) {
        let before = self.signatures.last().copied().unwrap_or_default();
        let shape = FxBuildHasher.hash_one((before.shape, self.events, self.items.len()));
        let exact = FxBuildHasher.hash_one((before.exact, shape, size));
        (self.items.len(), Signature { exact, shape })
    }

    pub fn is_new(&self, id: ObjectId) -> bool {
        self.new.contains_key(&id)
    }

    pub fn allocated(&mut self, object: Object, view: &View<'_>) {
        if self.items.len() == LONGEST_CYCLE {
            *self = Self { began: view.now(), ..Self::default() };
        }
        let (index, signature) = self.next(object.size);
        self.signatures.push(signature);
        self.items.push(Item::of(object, view, index..usize::MAX));
        self.new.insert(object.id, index);
    }

    pub fn accessed(&mut self, object: Object) {
        self.events += 1;
        // An optimizer writes the state that it reads.
        let count = 1 + u32::from(object.kind == Kind::State);
        match self.new.get(&object.id) {
            Some(&index) => self.items[index].accesses += count,
            None => *self.accesses.entry(object.id).or_default() += count,
        }
    }

    pub fn freed(&mut self, object: Object, now: u64) {
        self.events += 1;
        let (end, accesses) = (self.items.len(), self.accesses.remove(&object.id).unwrap_or(0));
        if let Some(index) = self.new.remove(&object.id) {
            self.items[index].alive.end = end;
            self.items[index].update(object, now);
        } else if let Some(index) = self.previous.remove(&object.id) {
            self.lingered.push((index, end, accesses));
        }
    }

    /// Ends the cycle, and starts the next.
    pub fn finish(&mut self, view: &View<'_>) -> Cycle {
        let next = Self { began: view.now(), previous: self.new.clone(), ..Self::default() };
        let Self { began, signatures, mut items, new, accesses, lingered, .. } =
            std::mem::replace(self, next);
        let (end, length) = (items.len(), view.now() - began);
        // The room includes what the items hold now. The rest is held by small, old objects.
        let mut room = view.room_on(0);
        for object in new.keys().filter_map(|&id| view.object(id)) {
            let item = &mut items[new[&object.id]];
            item.alive.end = end;
            item.update(object, view.now());
            room += if object.in_fast { item.size } else { Bytes::ZERO };
        }
        for (index, died, accesses) in lingered {
            if let Some(item) = items.get_mut(index).filter(|item| new.contains_key(&item.id)) {
                (item.lingers_until, item.accesses) = (died, item.accesses + accesses);
            }
        }
        items.iter_mut().for_each(|item| item.accesses = item.accesses.max(UNANNOUNCED));
        let mut residents: Vec<_> = view.residents().filter(|r| !new.contains_key(&r.id)).collect();
        residents.sort_by_key(|resident| resident.id);
        for resident in residents {
            let Some(object) = view.object(resident.id) else { continue };
            // An object with no hints is assumed to be in use, unless its samples say otherwise.
            let assumed = u32::from(object.site.is_none() && resident.score.at_most() > IDLE);
            items.push(Item {
                accesses: accesses.get(&object.id).copied().unwrap_or(assumed * UNANNOUNCED),
                lifetime: length,
                is_resident: true,
                ..Item::of(object, view, 0..end)
            });
            room += if object.in_fast { resident.size } else { Bytes::ZERO };
        }
        Cycle { signatures, items, room, length }
    }
}
