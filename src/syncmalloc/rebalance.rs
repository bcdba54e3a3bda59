//! Moves the hottest pages of large blocks to the fast tier, and the coldest out, at the same address.
//!
//! Remapping is not atomic, and a kernel that touched a page meanwhile would kill the context. So
//! this runs only once the device is idle.

use super::layout::SAMPLING;
use super::region::Frame;
use super::ring::Unit;
use super::space::Space;
use crate::migrate::verify;
use crate::units::Span;
use crate::{Addr, Bytes, Result, Stream, Tier};

/// The factor by which a page's heat, its count of accesses, decays at each rebalancing.
const DECAY: f64 = 0.5;

impl Space {
    /// Spreads accesses evenly over a range.
    pub fn touch(&mut self, span: Span, accesses: u64) {
        let (size, region) = (self.frames.size, &mut self.regions[Unit::Block as usize]);
        let around = region.around(span);
        for (&start, page) in region.pages.range_mut(around.start..around.end()) {
            let overlap = (start + size).min(span.end()) - start.max(span.start);
            page.heat += accesses as f64 * overlap.0 as f64 / span.len.0 as f64;
        }
    }

    /// Adds the device's counts to the pages' heats.
    pub fn add_heats(&mut self, counts: &[[u8; 4]]) {
        let region = &mut self.regions[Unit::Block as usize];
        for (&start, page) in &mut region.pages {
            let index = (start - region.span.start).usize() / self.frames.size.usize();
            page.heat += f64::from(u32::from_le_bytes(counts[index])) * SAMPLING;
        }
    }

    /// Moves hot pages to the fast tier, and returns the bytes moved. A failure loses no page's content.
    pub fn rebalance(&mut self, stream: Stream) -> Result<Bytes> {
        self.release_all()?;
        let (hot, cold) = (self.take_heats(Tier::Slow), self.take_heats(Tier::Fast));
        let (mut cold, mut moved) = (cold.into_iter(), Bytes::ZERO);
        // Host frames are slow to create, so the one that a promoted page leaves is reused for the next
        // victim.
        let mut spare = None;
        let mut promote = |(page, heat)| {
            let runtime = self.frames.runtime.clone();
            if !runtime.promotes(heat, None) {
                return Ok(false);
            }
            let mut room = self.frames.get(Tier::Fast, 1)?.pop();
            if room.is_none()
                && let Some((victim, _)) =
                    cold.next().filter(|cold| runtime.promotes(heat, Some(cold.1)))
            {
                if spare.is_none() {
                    spare = self.frames.get(Tier::Slow, 1)?.pop();
                }
                room = spare.take().map(|frame| self.replace(victim, frame, stream)).transpose()?;
                moved += self.frames.size * u64::from(room.is_some());
            }
            let Some(room) = room else { return Ok(false) };
            let left = self.replace(page, room, stream)?;
            moved += self.frames.size;
            self.frames.put(spare.replace(left)).map(|()| true)
        };
        let last =
            hot.into_iter().rev().map(&mut promote).find(|promoted| !matches!(promoted, Ok(true)));
        self.frames.put(spare)?;
        last.transpose().map(|_| moved)
    }

    /// A tier's pages with their heats, coldest first. The stored heats are then decayed.
    fn take_heats(&mut self, tier: Tier) -> Vec<(Addr, f64)> {
        let mut heats = Vec::new();
        for (&start, page) in &mut self.regions[Unit::Block as usize].pages {
            if page.frame.tier == tier {
                heats.push((start, page.heat));
                page.heat *= DECAY;
            }
        }
        heats.sort_by(|a, b| a.1.total_cmp(&b.1));
        heats
    }

    /// Copies a page's content into `frame`, and maps `frame` at the page. Returns the page's old frame.
    fn replace(&mut self, start: Addr, frame: Frame, stream: Stream) -> Result<Frame> {
        let frames = &mut self.frames;
        let page = self.regions[Unit::Block as usize].pages.get_mut(&start).expect("it has a heat");
        let switch = || {
            let (backend, from, to) = (&*frames.backend, &page.frame.spans, &frame.spans);
            from.iter().zip(to).try_for_each(|(&from, to)| backend.copy(from, to.start, stream))?;
            backend.record(stream)?.synchronize()?;
            if frames.runtime.verifies {
                verify(backend, from, to, stream)?;
            }
            frames.unmap(start)?;
            let restore = |_: &_| _ = frames.map(start, std::slice::from_ref(&page.frame));
            frames.map(start, std::slice::from_ref(&frame)).inspect_err(restore)
        };
        // On a backend that can't share pages, the content stays at its address, and only the accounting
        // changes.
        if frames.backend.spec().shares_pages
            && let Err(error) = switch()
        {
            // A copy into the frame may be under way.
            _ = frames.backend.record(stream).and_then(|end| end.synchronize());
            return frames.put([frame]).and(Err(error));
        }
        let (none, size) = (Bytes::ZERO, frames.size);
        match frame.tier {
            Tier::Fast => frames.runtime.count_lent(none, none, size),
            Tier::Slow => frames.runtime.count_lent(none, size, none),
        }
        Ok(std::mem::replace(&mut page.frame, frame))
    }
}
