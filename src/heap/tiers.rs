//! The slow tiers as one: the host, and managed memory and other GPUs where they are configured.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::pools::Pools;
use super::{ALIGNMENT, Block, PinnedHeap, Release, Source, Usage};
use crate::backend::extra_tier::{Advice, ExtraTier};
use crate::config::others::{Others, Peers};
use crate::order::Order;
use crate::service::Service;
use crate::stats::TierStats;
use crate::units::Span;
use crate::{Addr, Bytes, Error, Result, Stream};

/// The most that a segment is rounded up to.
const LARGEST_STEP: Bytes = Bytes::mib(256);

struct OtherTier {
    memory: Arc<dyn ExtraTier>,
    service: Arc<Service>,
    is_managed: bool,
    budget: Bytes,
    granularity: Bytes,
    segments: Vec<Span>,
    pools: Pools,
    usage: Usage,
}

/// The part of a segment that blocks may use. The unused tail keeps a block from spanning adjacent segments.
fn usable(segment: Span) -> Span {
    segment.prefix(segment.len - ALIGNMENT)
}

impl OtherTier {
    fn new(
        memory: Box<dyn ExtraTier>,
        is_managed: bool,
        budget: Bytes,
        service: &Arc<Service>,
    ) -> Self {
        let (segments, pools, usage) = Default::default();
        Self {
            memory: memory.into(),
            service: service.clone(),
            is_managed,
            budget,
            granularity: service.backend().spec().granularity,
            segments,
            pools,
            usage,
        }
    }

    fn owns(&self, block: &Block) -> bool {
        self.segments
            .iter()
            .any(|segment| (segment.start..segment.end()).contains(&block.spans[0].start))
    }

    fn allocate(&mut self, len: Bytes, stream: Stream, order: &mut Order) -> Result<Option<Block>> {
        if Bytes(self.usage.used.current) + len > self.budget {
            return Ok(None);
        }
        while self.pools.of(stream).holes_from(len).next().is_none() {
            if !self.pools.claim_next(stream, order)? && !self.grow(len, stream)? {
                return Ok(None);
            }
        }
        let source = if self.memory.is_reachable() { Source::Main } else { Source::Remote };
        let block = self.pools.of(stream).take_best(len).map(|span| Block::new(span, source));
        Ok(block.inspect(|block| self.usage.hand_out(block)))
    }

    fn grow(&mut self, len: Bytes, stream: Stream) -> Result<bool> {
        let (held, least) =
            (Bytes(self.usage.reserved.current), (len + ALIGNMENT).round_up(self.granularity));
        if held + least > self.budget {
            return Ok(false);
        }
        // Managed memory may all be on the host now, and come to the card at any time. More of it
        // than the card has free can hang the GPU.
        let room =
            self.memory.room()?.saturating_sub(if self.is_managed { held } else { Bytes::ZERO });
        let room = room.min(self.budget - held).round_down(self.granularity);
        let step = (self.budget / 4).min(LARGEST_STEP).min(room).round_down(self.granularity);
        let len = least.max(step);
        if len > room {
            return Ok(false);
        }
        let memory = self.memory.clone();
        let Some(start) = self.service.order(move |_| memory.get(len))? else { return Ok(false) };
        self.segments.push(Span::new(start, len));
        self.pools.of(stream).give(usable(Span::new(start, len)));
        self.usage.reserved.add(len.0);
        Ok(true)
    }

    fn trim(&mut self, stream: Stream, order: &mut Order) -> Result<()> {
        self.pools.claim_all(stream, order)?;
        let pool = self.pools.of(stream);
        while let Some(index) =
            self.segments.iter().position(|&segment| pool.contains(usable(segment)))
        {
            order.drain(stream)?;
            self.memory.put(self.segments[index])?;
            let segment = self.segments.swap_remove(index);
            pool.take(usable(segment));
            self.usage.reserved.remove(segment.len.0);
        }
        Ok(())
    }
}

impl Drop for OtherTier {
    /// Releases all segments. The runtime has drained the streams before this.
    fn drop(&mut self) {
        self.segments.iter().for_each(|&segment| _ = self.memory.put(segment));
    }
}

/// The `unified` tier, if there is one, and then the GPUs.
pub(crate) struct OtherTiers(Vec<OtherTier>);

impl OtherTiers {
    /// Opens the configured tiers. Managed memory takes from the same card as the fast tier, so this has
    /// to come before that is sized.
    pub fn open(settings: &Others, service: &Arc<Service>) -> Result<Self> {
        let (backend, mut tiers) = (service.backend(), Vec::new());
        if let Some((size, origin)) = &settings.unified {
            let (cap, room) = (size.of(backend.spec().fast_total), backend.fast_room()?);
            if let Some(memory) = backend.unified(cap.min(room))? {
                if cap > room {
                    return Err(Error::Config(format!(
                        "{origin}: {cap} is more than the {room} that the card has free. Oversubscribed \
                         managed memory can hang a GPU; lower it, and leave the rest to the host tier"
                    )));
                }
                tiers.push(OtherTier::new(memory, true, cap, service));
            }
        }
        if let Some(Peers { devices, budget, origin }) = &settings.peers
            && let Some(mut visible) = backend.peers()?
        {
            for ordinal in devices.clone().unwrap_or_else(|| visible.clone()) {
                let Some(index) = visible.iter().position(|&other| other == ordinal) else {
                    return Err(Error::Config(format!(
                        "{origin}: GPU {ordinal} is the job's own, is named twice, or is not visible. \
                         Ordinals count within CUDA_VISIBLE_DEVICES, which leaves {visible:?}"
                    )));
                };
                let memory = backend.peer(visible.remove(index))?;
                let budget =
                    budget.map_or_else(|| memory.room(), |size| Ok(size.of(memory.total())))?;
                tiers.push(OtherTier::new(memory, false, budget, service));
            }
        }
        Ok(Self(tiers))
    }

    pub fn before(self, host: PinnedHeap) -> SlowTiers {
        SlowTiers { host, others: self.0, advised: FxHashMap::default() }
    }
}

/// The host's heap and the other slow tiers. It derefs to the host's heap for what concerns only that.
pub(crate) struct SlowTiers {
    host: PinnedHeap,
    others: Vec<OtherTier>,
    /// The latest advice on each block of managed memory.
    advised: FxHashMap<Addr, Advice>,
}

impl SlowTiers {
    /// A contiguous block that the next work on `stream` may use, if there is room.
    pub fn allocate(
        &mut self,
        len: Bytes,
        stream: Stream,
        order: &mut Order,
    ) -> Result<Option<Block>> {
        match self.allocate_other(true, len, stream, order)? {
            None => self.host.allocate(len, stream, order),
            block => Ok(block),
        }
    }

    /// A block that the next copy on `stream` may write, if there is room.
    pub fn allocate_scattered(
        &mut self,
        len: Bytes,
        stream: Stream,
        order: &mut Order,
    ) -> Result<Option<Block>> {
        let mut block = self.allocate_other(true, len, stream, order)?;
        if block.is_none() {
            block = self.host.allocate_scattered(len, stream, order)?;
        }
        // A GPU that is reachable only by copies through the host is slower than the host, so it comes last.
        if block.is_none() { self.allocate_other(false, len, stream, order) } else { Ok(block) }
    }

    fn allocate_other(
        &mut self,
        reachable: bool,
        len: Bytes,
        stream: Stream,
        order: &mut Order,
    ) -> Result<Option<Block>> {
        let tiers = self.others.iter_mut().filter(|tier| tier.memory.is_reachable() == reachable);
        tiers.filter_map(|tier| tier.allocate(len, stream, order).transpose()).next().transpose()
    }

    pub fn free(&mut self, block: Block, release: Release) {
        let Some(tier) = self.others.iter_mut().find(|tier| tier.owns(&block)) else {
            return self.host.free(block, release);
        };
        self.advised.remove(&block.spans[0].start);
        tier.usage.take_back(&block);
        tier.pools.give(block.spans, release);
    }

    /// Gives the empty segments back, and says whether the host had any. It waits for `stream`.
    pub fn trim(&mut self, stream: Stream, order: &mut Order) -> Result<bool> {
        self.others.iter_mut().try_for_each(|tier| tier.trim(stream, order))?;
        self.host.trim(stream, order)
    }

    pub fn is_in_host(&self, block: &Block) -> bool {
        !self.others.iter().any(|tier| tier.owns(block))
    }

    pub fn has_managed(&self) -> bool {
        self.others.first().is_some_and(|tier| tier.is_managed)
    }

    /// Passes advice on, if the block is managed memory and the advice is new.
    pub fn advise(&mut self, block: &Block, advice: Advice, stream: Stream) -> Result<()> {
        match self.others.first().filter(|tier| tier.is_managed && tier.owns(block)) {
            Some(tier) if self.advised.insert(block.spans[0].start, advice) != Some(advice) => {
                tier.memory.advise(block.spans[0], advice, stream)
            }
            _ => Ok(()),
        }
    }

    pub fn others(&self) -> Vec<TierStats> {
        let stats = |tier: &OtherTier| {
            let (Usage { blocks, used, reserved }, budget) = (tier.usage, tier.budget);
            let name = if tier.is_managed { "unified" } else { "peer" };
            TierStats { name, budget, capacity: budget, blocks, used, reserved }
        };
        self.others.iter().map(stats).collect()
    }
}

impl Deref for SlowTiers {
    type Target = PinnedHeap;

    fn deref(&self) -> &PinnedHeap {
        &self.host
    }
}

impl DerefMut for SlowTiers {
    fn deref_mut(&mut self) -> &mut PinnedHeap {
        &mut self.host
    }
}
