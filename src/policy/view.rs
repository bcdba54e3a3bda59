//! What a policy may see of the runtime.

use std::num::NonZeroUsize;

use crate::heap::{Extents, PagedHeap};
use crate::hotness::Sites;
use crate::object::Objects;
use crate::timing::Timer;
use crate::{Bytes, Kind, ObjectId, SiteId, Tier};

/// What is known about an object. Times are on [`View::now`]'s clock.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Object {
    /// Its id.
    pub id: ObjectId,
    /// The memory that it takes.
    pub size: Bytes,
    /// What it is to the job.
    pub kind: Kind,
    /// Where it was first saved, or bound.
    pub site: Option<SiteId>,
    /// When it was allocated.
    pub born: u64,
    /// When it was last allocated, saved or fetched.
    pub last_access: u64,
    /// The number of its saves and fetches, with those of earlier passes decayed.
    pub heat: f64,
    /// Whether it holds fast memory.
    pub in_fast: bool,
    /// Whether the slow tier has its content, as far as is known.
    pub in_slow: bool,
    /// Whether it is out of use, so that it may move.
    pub parked: bool,
    /// The tier that a rule keeps it in.
    pub pin: Option<Tier>,
    /// Whether its latest use, as a bound object, writes it.
    pub(crate) is_written: bool,
    /// Whether its owner could rebuild it.
    pub(crate) may_drop: bool,
}

impl Object {
    /// The view of an object in `tier` that has only been allocated: never saved or bound.
    #[inline]
    pub(crate) fn plain(id: ObjectId, object: &crate::object::Object, tier: Tier) -> Self {
        Self {
            id,
            size: object.size,
            kind: Kind::Activation,
            site: None,
            born: object.born,
            last_access: object.born,
            heat: 0.0,
            in_fast: tier == Tier::Fast,
            in_slow: tier == Tier::Slow,
            parked: false,
            pin: None,
            is_written: false,
            may_drop: false,
        }
    }

    #[inline(always)]
    pub(crate) fn of(id: ObjectId, object: &crate::object::Object, pass: u64) -> Self {
        let binding = object.binding.as_ref();
        let changed = binding.is_some_and(|binding| binding.live == Tier::Fast && binding.changed);
        Self {
            id,
            size: object.size,
            kind: binding.map_or(Kind::Activation, |binding| binding.kind),
            site: object.site,
            born: object.born,
            last_access: object.last_access,
            heat: object.heat.at(pass),
            in_fast: object.fast.is_some(),
            in_slow: object.slow.is_some() && !changed,
            parked: object.is_idle(),
            pin: object.pin,
            is_written: binding.is_some_and(|binding| binding.is_written),
            may_drop: object.may_drop,
        }
    }
}

/// Why a victim is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Need {
    /// An object is needed now. With no victim it spills.
    Use,
    /// The policy's own prefetch needs room. With no victim it is skipped.
    Prefetch,
    /// To keep the policy's [`room`](super::Policy::room) free.
    Room,
}

/// The runtime's state, as a policy may see it.
pub struct View<'a> {
    pub(crate) objects: &'a Objects,
    pub(crate) sites: &'a Sites,
    pub(crate) fast: &'a PagedHeap,
    pub(crate) clock: u64,
    pub(crate) pass: u64,
    pub(crate) cautious_room: Bytes,
    pub(crate) link: Option<f64>,
    /// As in `Backend::memory_speed`.
    pub(crate) memory_speed: f64,
    /// Whether any copy is compressed.
    pub(crate) has_compressed: bool,
    /// Whether an allocation can evict bound objects.
    pub(crate) is_attended: bool,
    /// Whether the job runs only to show what other budgets would do.
    pub(crate) is_survey: bool,
    /// Whether any operator has run in tiles.
    pub(crate) has_tiles: bool,
    /// The number of results in a forward's *head*, if saves are reported only for those first results.
    pub(crate) head: Option<NonZeroUsize>,
    /// How much the slow tier can hold, and how much it holds.
    pub(crate) host_limit: Bytes,
    pub(crate) host_used: Bytes,
    /// The bytes that have found no room so far.
    pub(crate) spilled: Bytes,
    pub(crate) timer: &'a Timer,
    pub(crate) need: Need,
    /// While a victim is chosen, a size for which the slow tier has just had no room.
    pub(crate) too_large: Option<Bytes>,
    pub(crate) at_switch_point: bool,
    pub(crate) levels: Option<Placed<'a>>,
}

impl View<'_> {
    /// The time, counted in bytes allocated, and bound bytes used, since the start.
    pub fn now(&self) -> u64 {
        self.clock
    }

    /// What the fast tier can hold.
    pub fn capacity(&self) -> Bytes {
        self.fast.capacity()
    }

    /// What the fast tier holds.
    pub fn used(&self) -> Bytes {
        self.fast.used()
    }

    /// What the fast tier can hold now, whatever the sizes: its capacity less the fragments of pages.
    pub(crate) fn usable(&self) -> Bytes {
        self.fast.used() + self.fast.assured_room()
    }

    /// Whether `demand` is within [`usable`](Self::usable), which this avoids the cost of computing.
    pub(crate) fn holds(&self, demand: Bytes) -> bool {
        self.fast.has_room_for(demand.saturating_sub(self.fast.used()))
    }

    /// Why [`Policy::victim`](super::Policy::victim) is being asked.
    pub fn need(&self) -> Need {
        self.need
    }

    /// An object, if it is alive.
    #[inline(always)]
    pub fn object(&self, id: ObjectId) -> Option<Object> {
        self.objects.get(id).ok().map(|object| Object::of(id, object, self.pass))
    }

    /// The objects that could give up fast memory now: parked ones, then bound ones, oldest first.
    pub fn movable(&self) -> impl Iterator<Item = Object> {
        self.groups()
            .flatten()
            .filter(|&&id| self.has_a_place(id))
            .filter_map(|&id| self.object(id))
    }

    /// Whether the object is among [`movable`](Self::movable).
    pub fn may_evict(&self, id: ObjectId) -> bool {
        self.groups().any(|group| group.contains(&id)) && self.has_a_place(id)
    }

    /// All bound objects, oldest first.
    pub fn bound(&self) -> impl Iterator<Item = Object> {
        self.objects.bound.ids.iter().filter_map(|&id| self.object(id))
    }

    /// The share of a site's recent bytes that were fetched again before they died; 1 if unknown.
    pub fn reuse(&self, site: Option<SiteId>) -> f64 {
        self.sites.reuse(site)
    }

    /// Whether the slow tier may be able to take the object.
    fn has_a_place(&self, id: ObjectId) -> bool {
        let fits =
            |limit| self.objects.get(id).is_ok_and(|it| it.size < limit || it.slow.is_some());
        self.too_large.is_none_or(fits)
    }

    fn groups(&self) -> impl Iterator<Item = &std::collections::BTreeSet<ObjectId>> {
        // A parked object can leave later, inside the allocation that needs its room.
        let parked = (self.need != Need::Room).then_some(&self.objects.movable.ids);
        parked.into_iter().chain(self.at_switch_point.then_some(&self.objects.switchable.ids))
    }
}

/// The objects that lie on a chain of NUMA nodes.
#[derive(Clone, Copy)]
pub(crate) struct Placed<'a> {
    pub extents: &'a Extents,
    /// The smallest object that gets an extent.
    pub least: Bytes,
    /// The current round, which times an extent's cooldown after a move.
    pub round: u64,
}
