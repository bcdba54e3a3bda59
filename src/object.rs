//! The object table.

use std::collections::BTreeSet;

use smallvec::SmallVec;

use crate::backend::Fingerprint;
use crate::backend::codec::Runs;
use crate::heap::{Block, Placement};
use crate::hotness::Heat;
use crate::ids::ObjectMap;
use crate::lifetime::Birth;
use crate::order::{Fence, Mark};
use crate::units::Span;
use crate::{Bytes, Error, Kind, ObjectId, Result, SiteId, Stream, Tier};

const MOST_SPARE: usize = 1024;

/// One allocation. An object in use has exactly one block, unless it is bound. A parked one may have both,
/// with the same content.
#[derive(Default)]
pub(crate) struct Object {
    pub requested: Bytes,
    pub size: Bytes,
    pub fast: Option<Block>,
    pub slow: Option<Block>,
    /// The stream that it was allocated or last fetched on.
    pub home: Stream,
    pub other_streams: SmallVec<[Stream; 1]>,
    /// While it is parked, the end of its last use.
    pub parked: Option<Fence>,
    /// Whether parking was put off because a CUDA graph or a private pool holds the object's address.
    pub is_held: bool,
    /// The end of the object's latest copy, unless its user has waited for that. Earlier copies end before
    /// it.
    pub copy: Option<Mark>,
    pub binding: Option<Binding>,
    /// The tier that it must be kept in.
    pub pin: Option<Tier>,
    /// While the object is saved for backward, the pass in which it was saved.
    pub saved_in: Option<u64>,
    pub site: Option<SiteId>,
    /// The line that allocated it, or its name, if a report or a warning may want that.
    pub origin: Option<SiteId>,
    pub born: u64,
    pub birth: Birth,
    pub last_access: u64,
    pub heat: Heat,
    pub was_fetched: bool,
    /// Whether its owner could rebuild it. Once dropped it has no block.
    pub may_drop: bool,
    pub role: Role,
    pub groups: Groups,
}

/// Whether an object is in use by the job or by a rebuild. Only the job's uses are reported and traced.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Role {
    #[default]
    Job,
    /// Allocated by a rebuild.
    Scratch,
    /// Fetched by a rebuild, and parked before that.
    Input,
}

/// The state of a bound object, which its owner can reach at any time.
pub(crate) struct Binding {
    pub kind: Kind,
    /// The tier of the block that the owner points at. The other block, if any, is a copy.
    pub live: Tier,
    /// Whether no announced use is under way, so that the owner may be pointed at another block.
    pub idle: bool,
    /// Whether the fast block differs, or is about to differ, from the slow one.
    pub changed: bool,
    /// Whether its latest announced use writes it.
    pub is_written: bool,
    /// Whether the policy has asked for its write-back since its latest use.
    pub is_leaving: bool,
    /// The fast block's checksum when it last matched the slow one. It is kept only if the object may be
    /// written without notice.
    pub fingerprint: Option<Box<dyn Fingerprint>>,
    pub form: CopyForm,
}

/// The form of a bound object's content in the slow tier.
#[derive(Default)]
pub(crate) struct CopyForm {
    /// The compressed chunks of the slow block, and those of the fast block that are still to be expanded.
    pub runs: Runs,
    pub arriving: Runs,
    /// The pass in which the copy took this form, and how many passes must follow before it is compressed.
    pub since: u64,
    pub wait: u64,
}

impl Object {
    /// Whether nothing has happened to it since the job allocated it in fast memory.
    #[inline]
    pub fn is_plain(&self) -> bool {
        // The pattern has no `..`, so a new field must be handled here, and can't leak into a recycled
        // object.
        let Self {
            requested: _,
            size: _,
            fast: _,
            home: _,
            origin: _,
            born: _,
            birth: _,
            last_access: _,
            slow: None,
            parked: None,
            copy: None,
            binding: None,
            pin: None,
            saved_in: None,
            site: None,
            is_held: false,
            was_fetched: false,
            may_drop: false,
            role: Role::Job,
            groups: Groups { movable: false, switchable: false, bound: false },
            heat,
            other_streams,
        } = self
        else {
            return false;
        };
        heat.is_cold() && other_streams.is_empty()
    }

    /// The work that a copy or a new use of this parked object must wait for.
    pub fn busy_until(&self) -> Fence {
        match self.copy {
            Some(copy) => Fence::from_slice(&[copy]),
            None => self.parked.clone().unwrap_or_default(),
        }
    }

    pub fn is_pooled(&self) -> bool {
        self.fast.as_ref().is_some_and(|block| block.pool().is_some())
    }

    /// Where its fast block is, if it has one.
    pub fn place(&self) -> Option<Placement> {
        let block = self.fast.as_ref()?;
        let span = Span::new(block.addr()?, block.len());
        Some(Placement { span, requested: self.requested, stream: self.home, pool: block.pool() })
    }

    pub fn is_idle(&self) -> bool {
        self.parked.is_some() || self.binding.as_ref().is_some_and(|binding| binding.idle)
    }

    /// The block that kernels use, with its tier.
    pub fn live(&self) -> Option<(&Block, Tier)> {
        let in_slow = self.binding.as_ref().is_some_and(|binding| binding.live == Tier::Slow);
        let fast = self.fast.as_ref().filter(|_| !in_slow).map(|block| (block, Tier::Fast));
        fast.or(self.slow.as_ref().map(|block| (block, Tier::Slow)))
    }
}

/// The groups that an object is in. With these flags, a group's set is searched only when membership
/// changes.
#[derive(Default)]
pub(crate) struct Groups {
    movable: bool,
    switchable: bool,
    bound: bool,
}

/// Some objects, and their bytes.
#[derive(Default)]
pub(crate) struct Group {
    pub ids: BTreeSet<ObjectId>,
    pub bytes: Bytes,
}

impl Group {
    #[inline]
    fn set(&mut self, id: ObjectId, size: Bytes, was_member: &mut bool, is_member: bool) {
        match (std::mem::replace(was_member, is_member), is_member) {
            (false, true) if self.ids.insert(id) => self.bytes += size,
            (true, false) if self.ids.remove(&id) => self.bytes -= size,
            _ => {}
        }
    }
}

#[derive(Default)]
pub(crate) struct Objects {
    table: ObjectMap<Box<Object>>,
    /// Freed plain objects, for reuse. Filling one in costs less than moving a new one into place.
    #[expect(clippy::vec_box)]
    spare: Vec<Box<Object>>,
    /// The parked objects that could give up fast memory.
    pub movable: Group,
    /// The bound objects that could give up fast memory in a call that has access to their owner.
    pub switchable: Group,
    pub bound: Group,
    last_id: u64,
}

impl Objects {
    /// A new object, which is plain and has no block. Its sizes and times are yet to be set.
    #[inline]
    pub fn create(&mut self) -> (ObjectId, &mut Object) {
        self.last_id += 1;
        let (id, object) = (ObjectId(self.last_id), self.spare.pop().unwrap_or_default());
        (id, self.table.entry(id).or_insert(object))
    }

    /// Keeps for reuse a plain object whose block has been freed.
    #[inline]
    pub fn recycle(&mut self, object: Box<Object>) {
        if self.spare.len() < MOST_SPARE {
            self.spare.push(object);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Object> {
        self.table.values().map(Box::as_ref)
    }

    pub fn get(&self, id: ObjectId) -> Result<&Object> {
        self.table.get(&id).map(Box::as_ref).ok_or_else(|| gone(id))
    }

    pub fn get_mut(&mut self, id: ObjectId) -> Result<&mut Object> {
        self.table.get_mut(&id).map(Box::as_mut).ok_or_else(|| gone(id))
    }

    /// The object, which must not be parked.
    pub fn in_use(&mut self, id: ObjectId) -> Result<&mut Object> {
        let object = self.get_mut(id)?;
        match object.parked {
            Some(_) => Err(Error::Object { id, problem: "is parked; fetch it first" }),
            None => Ok(object),
        }
    }

    /// The object, which must not be bound.
    pub fn unbound(&mut self, id: ObjectId) -> Result<&mut Object> {
        let object = self.get_mut(id)?;
        match object.binding {
            Some(_) => Err(Error::Object { id, problem: "is bound; it moves only at a switch" }),
            None => Ok(object),
        }
    }

    pub fn binding(&mut self, id: ObjectId) -> Result<&mut Binding> {
        self.get_mut(id)?.binding.as_mut().ok_or(Error::Object { id, problem: "is not bound" })
    }

    #[inline]
    pub fn remove(&mut self, id: ObjectId) -> Result<Box<Object>> {
        let mut object = self.table.remove(&id).ok_or_else(|| gone(id))?;
        let Object { size, groups, .. } = &mut *object;
        self.movable.set(id, *size, &mut groups.movable, false);
        self.switchable.set(id, *size, &mut groups.switchable, false);
        self.bound.set(id, *size, &mut groups.bound, false);
        Ok(object)
    }

    /// Updates the groups that an object is in. Call it when its idleness, binding or fast block changes.
    pub fn reindex(&mut self, id: ObjectId) {
        let object = self.table.get_mut(&id).expect("the object is alive");
        let is_free = object.is_idle() || object.fast.as_ref().is_some_and(Block::is_extent);
        let may_leave = is_free && object.fast.is_some() && object.pin != Some(Tier::Fast);
        let (size, is_bound, groups) = (object.size, object.binding.is_some(), &mut object.groups);
        self.movable.set(id, size, &mut groups.movable, may_leave && !is_bound);
        self.switchable.set(id, size, &mut groups.switchable, may_leave && is_bound);
        self.bound.set(id, size, &mut groups.bound, is_bound);
    }

    pub fn unbind(&mut self, id: ObjectId) -> Result<()> {
        self.get_mut(id)?.binding = None;
        self.reindex(id);
        Ok(())
    }
}

fn gone(id: ObjectId) -> Error {
    Error::Object { id, problem: "has been freed, or is not this runtime's" }
}
