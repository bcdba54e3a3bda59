//! What a GPU's backend does for the other GPUs of its process, and for other processes.
#![cfg_attr(not(feature = "python"), allow(dead_code))]

use std::any::Any;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Stream;
use crate::units::Span;
use crate::{Addr, Bytes, Result};

/// A page of fast memory that another process can map, given this file descriptor.
pub(crate) struct ExportedPage {
    /// A number that no other page of this process has had.
    pub number: u64,
    pub file: OwnedFd,
}

impl ExportedPage {
    pub fn new(file: OwnedFd) -> Arc<Self> {
        static EXPORTED: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self { number: EXPORTED.fetch_add(1, Ordering::Relaxed), file })
    }
}

/// The pages that hold a range, in order. The backend keeps each open until it is released.
pub(crate) struct Exported {
    pub pages: Vec<Arc<ExportedPage>>,
    pub page: Bytes,
    /// Where the range starts within the first page.
    pub offset: Bytes,
}

/// Another process's pages, which stay mapped until this is dropped.
pub(crate) struct Imported {
    pub start: Addr,
    pub _mapping: Box<dyn Any + Send>,
}

pub(crate) trait Peering {
    fn ordinal(&self) -> u32;
    /// Lets the kernels and copies of GPU `ordinal` use all fast memory, now and later. False if
    /// that GPU can't reach this one.
    fn grant(&self, ordinal: u32) -> Result<bool>;
    /// Whether the address is in memory from [`pin`](super::Backend::pin).
    fn is_pinned(&self, addr: Addr) -> bool;
    /// A copy between the memories of two GPUs, by their ordinals, that needs no grant.
    fn copy_between(&self, from: (Span, u32), to: (Addr, u32), stream: Stream) -> Result<()>;
    /// A copy within pinned memory that only queues work. The driver's own copy would block the host.
    fn copy_pinned(&self, from: Span, to: Addr, stream: Stream) -> Result<()>;
    /// The pages under a range, for another process to map. `None` unless it is in fast memory.
    fn export(&self, span: Span) -> Result<Option<Exported>>;
    fn import(&self, pages: &[OwnedFd], page: Bytes) -> Result<Imported>;
}
