//! Where things lie in the heap's addresses. `kernels/include/halomem/layout.cuh` is the device's
//! side of this.
//!
//! The addresses hold the slabs and then the large blocks. The first slabs hold the tables.

use std::time::Duration;

use super::KernelHeapOptions;
use crate::units::Span;
use crate::{Addr, Bytes};

const VERSION: u64 = 0x484d_0002;
pub(super) const SLAB: Bytes = Bytes::mib(1);
const CLASSES: u64 = 55;
const CONTROL: u64 = 320 << 10;
const MOST_SHARDS: u64 = 8;
/// Slab numbers have 20 bits, and some values are reserved as error codes.
const MOST_SLABS: u64 = 1 << 19;
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);
/// Keeps each table a whole number of cache lines long.
const SLAB_MULTIPLE: u64 = 2048;
/// A kernel counts one in this many of its reported accesses.
pub(super) const SAMPLING: f64 = 64.0;

/// What a kernel takes, by value, as its `halomem::Heap` parameter.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Handle(pub [u64; 8]);

#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// The unit in which memory is mapped, lent and moved: the runtime's page, but at least a slab.
    pub page: Bytes,
    slabs: u64,
    large_pages: u64,
    reserve: u64,
    shards: u64,
}

impl Layout {
    pub fn new(page: Bytes, budget: Bytes, host_budget: Bytes, reserve: Bytes) -> Self {
        let (page, all) = (page.max(SLAB), budget + host_budget);
        let slabs = all.0.div_ceil(SLAB.0).min(MOST_SLABS);
        Self {
            page,
            slabs: slabs.next_multiple_of(SLAB_MULTIPLE.max(page.0 / SLAB.0)),
            // Reserve addresses for twice the memory, so that fragmentation rarely refuses a block that
            // would fit.
            large_pages: 2 * all.0.div_ceil(page.0),
            reserve: reserve.0.div_ceil(SLAB.0).min(MOST_SLABS),
            // Each shard of each size class in use holds a slab, so a small budget gets fewer shards.
            shards: 1 << (budget.0 / Bytes::gib(1).0).clamp(1, MOST_SHARDS).ilog2(),
        }
    }

    pub fn len(&self) -> Bytes {
        SLAB * self.slabs + self.page * self.large_pages
    }

    /// The addresses of the slabs and of the large blocks.
    pub fn regions(&self, base: Addr) -> [Span; 2] {
        let all = Span::new(base, self.len());
        [all.prefix(SLAB * self.slabs), all.skip(SLAB * self.slabs)]
    }

    /// The offsets of the device's tables: the two bitmaps of empty slabs, the pages' access counts, the
    /// slabs' states, each size class's list of slabs with freed slots, and the end.
    fn offsets(&self) -> [u64; 5] {
        let heats = (4 * self.large_pages).next_multiple_of(128);
        let mut end = 0;
        [CONTROL, self.slabs / 4, heats, 4 * self.slabs, CLASSES * self.slabs / 8].map(|len| {
            end += len;
            end
        })
    }

    /// A 32-bit count for each page of large blocks.
    pub fn heats(&self, base: Addr) -> Span {
        Span::new(base + Bytes(self.offsets()[1]), Bytes(4 * self.large_pages))
    }

    pub fn metadata(&self) -> Bytes {
        Bytes(self.offsets()[4]).round_up(SLAB)
    }

    /// The tables and the slabs that the device starts with.
    pub fn kept(&self) -> Bytes {
        (SLAB * self.reserve).max(self.metadata()).min(SLAB * self.slabs)
    }

    /// The length of the late queue (see `ring.rs`): at least one entry for each 256 KiB of slabs.
    pub fn late_places(&self) -> usize {
        4 * self.slabs.next_power_of_two() as usize
    }

    /// The tables of a new heap.
    pub fn first_tables(&self) -> Vec<u8> {
        let [stock, .., end] = self.offsets().map(|offset| offset as usize);
        let stocked = self.metadata().usize() / SLAB.usize()..self.kept().usize() / SLAB.usize();
        let mut tables = vec![0; end];
        tables[..4].copy_from_slice(&(stocked.len() as u32).to_le_bytes());
        stocked.for_each(|slab| tables[stock + slab / 8] |= 1 << (slab % 8));
        tables
    }

    /// With `keeps_spares`, empty slabs stay on the device until the host asks for them.
    pub fn handle(
        &self,
        base: Addr,
        mail: Addr,
        options: &KernelHeapOptions,
        keeps_spares: bool,
    ) -> Handle {
        let [stock, heats, states, lists, _] = self.offsets();
        let flags = [
            self.page.0.ilog2() as u8,
            self.shards as u8 - 1,
            options.checked.into(),
            keeps_spares.into(),
        ];
        let flags = u32::from_le_bytes(flags).into();
        let pair = |low: u64, high: u64| low | high << 32;
        Handle([
            pair(VERSION, self.slabs),
            pair(self.large_pages, self.kept().0 / SLAB.0),
            pair(flags, stock),
            pair(heats, states),
            pair(lists, self.metadata().0),
            options.timeout.min(LONGEST_TIMEOUT).as_nanos() as u64,
            base.0,
            mail.0,
        ])
    }
}
