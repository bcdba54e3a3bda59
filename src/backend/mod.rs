//! The only code that calls CUDA or the kernel.

mod capture;
pub(crate) mod codec;
#[cfg(test)]
mod conformance;
mod cpu;
mod cuda;
pub(crate) mod extra_tier;
pub(crate) mod limits;
mod mapping;
pub(crate) mod numa;
pub(crate) mod peering;
mod platform;
mod repeatable;
pub(crate) mod sim;
pub(crate) mod sysfs;
pub(crate) mod threads;
pub(crate) mod topology;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use crate::config::numa::Numa;
use crate::units::Span;
use crate::{Addr, BackendKind, Bytes, Error, Result, Stream, Tier};
pub(crate) use capture::Captures;
use extra_tier::ExtraTier;
use limits::Room;
pub(crate) use peering::Peering;
#[cfg(feature = "python")]
pub(crate) use {
    cuda::driver::check_capability, cuda::library::check_driver, platform::check_platform,
};

/// The CPU backend: on this machine's nodes if they can be tiered, or else on two arenas.
pub(crate) fn open_cpu(settings: &Numa) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(match numa::open(settings)? {
        Ok(chain) => cpu::Cpu::on(chain),
        Err(why) => cpu::Cpu::without_nodes(&why),
    }))
}

/// The largest possible size of the CPU's fast tier, and its name for messages. Fails on a wrong setting.
#[cfg(feature = "python")]
pub(crate) fn cpu_fast_memory(settings: &Numa) -> Result<(Bytes, String)> {
    let backend = open_cpu(settings)?;
    let name = if backend.chain().is_some() { "the hbm tier's nodes" } else { "this machine" };
    Ok((backend.spec().fast_total, name.into()))
}

/// A point in a stream.
pub(crate) trait Signal: Send + Sync {
    /// Makes later work on `stream` wait for this point.
    fn hold_back(&self, stream: Stream) -> Result<()>;
    fn is_done(&self) -> Result<bool>;
    /// Blocks the caller until the point is reached.
    fn synchronize(&self) -> Result<()>;
    /// Blocks until the point is reached and says when that was, on the backend's clock. It is for
    /// statistics, and orders nothing.
    fn observe(&self) -> Result<Duration>;
}

pub(crate) type Event = Arc<dyn Signal>;

/// Times a stream from one point to a later one.
pub(crate) trait Stopwatch: Send {
    fn stop(&mut self);
    /// The time from start to stop, or `None` until the stream has reached the stop.
    fn seconds(&self) -> Option<f64>;
    /// Whether the stream has reached the start, on a backend whose work the host queues ahead.
    fn has_begun(&self) -> bool {
        false
    }
}

/// A checksum of fast memory, taken and compared in stream order. Lengths are multiples of 16.
pub(crate) trait Fingerprint: Send {
    fn take(&mut self, of: Span, stream: Stream) -> Result<()>;
    /// Copies `from` unless it still has the content of the last `take`.
    fn copy_if_changed(&mut self, from: Span, to: Addr, stream: Stream) -> Result<()>;
}

/// Zeroed words of host memory that running kernels can read and write, at the same address.
pub(crate) type SharedWords = Box<dyn Deref<Target = [AtomicU64]> + Send + Sync>;

/// Work on a kernel heap's slabs that only the device can do.
#[derive(Clone, Copy)]
pub(crate) enum SlabKernel {
    Free(Addr),
    /// Sends the host every slab that holds no block.
    Sweep,
    /// As `Sweep`, but leaves the reserve, and the slabs that kernels are still allocating from.
    RecallSpares,
}

/// The kernels of `kernels/syncmalloc.cu`.
pub(crate) trait SlabKernels: Send + Sync {
    fn launch(&self, which: SlabKernel, handle: [u64; 8], stream: Stream) -> Result<()>;
    /// Waits for all work on the device, whoever queued it.
    fn wait_for_device(&self) -> Result<()>;
}

/// What does not change about a backend.
pub(crate) struct Spec {
    /// The hardware, for people.
    pub name: String,
    pub kind: &'static str,
    /// `device` or `hbm`.
    pub fast_name: &'static str,
    pub fast_total: Bytes,
    pub slow_total: Bytes,
    /// The smallest page.
    pub granularity: Bytes,
    /// Whether a remap maps the same pages at both addresses. If not, it takes them from their
    /// old address, which loses its content at once and is usable again after `undo_remap`.
    pub shares_pages: bool,
}

/// Memory, streams and copies.
///
/// Nothing here checks its addresses, which is why the trait is private: the heap and the engine
/// pass only ranges that they own, and release a range only when the work on it has finished. A call
/// that fails leaves memory mapped as it was.
pub(crate) trait Backend: Send + Sync {
    fn spec(&self) -> &Spec;
    /// The fast memory that nobody holds now.
    fn fast_free(&self) -> Result<Bytes>;
    /// How much of the free fast memory is left to libraries that allocate from the driver.
    fn fast_margin(&self) -> Bytes {
        Bytes::ZERO
    }
    /// How much more of the free fast memory is kept for managed memory.
    fn fast_promised(&self) -> Bytes {
        Bytes::ZERO
    }
    /// Fast memory that can be committed now.
    fn fast_room(&self) -> Result<Bytes> {
        Ok(self.fast_free()?.saturating_sub(self.fast_margin() + self.fast_promised()))
    }
    fn slow_room(&self) -> Room;
    /// About how many bytes simple kernels read and write in a second, in fast memory.
    fn memory_speed(&self) -> f64 {
        10e9
    }
    /// Whether this backend only models time, as in a replay, with no memory behind its addresses.
    fn is_model(&self) -> bool {
        false
    }
    /// The backend's support for capturing graphs, if it has any.
    fn captures(&self) -> Option<&dyn Captures> {
        None
    }
    /// The backend's support for other GPUs and processes, or `None` if this is no GPU.
    fn peering(&self) -> Option<&dyn Peering> {
        None
    }
    /// The levels of memory, if pages move between them in place.
    fn chain(&self) -> Option<Arc<dyn numa::NodeChain>> {
        None
    }

    /// Reserves page-aligned addresses for fast memory.
    fn reserve(&self, len: Bytes, page: Bytes) -> Result<Addr>;
    fn unreserve(&self, span: Span) -> Result<()>;
    /// Backs reserved pages: all of them, or none and false if there is not enough memory.
    fn commit(&self, span: Span, page: Bytes) -> Result<bool>;
    fn decommit(&self, span: Span, page: Bytes) -> Result<()>;
    /// Makes one new range out of committed pages whose content doesn't matter.
    fn remap(&self, spans: &[Span], page: Bytes) -> Result<Addr>;
    fn undo_remap(&self, span: Span) -> Result<()>;

    /// Like [`commit`](Self::commit), with pages of the host's memory.
    fn commit_host(&self, span: Span, page: Bytes) -> Result<bool> {
        self.commit(span, page)
    }
    fn decommit_host(&self, span: Span, page: Bytes) -> Result<()> {
        self.decommit(span, page)
    }
    /// Maps committed pages a second time, at the reserved addresses `at`. A backend that can't share pages
    /// decommits them, and commits new ones at `at`.
    fn alias(&self, at: Span, spans: &[Span], page: Bytes) -> Result<()> {
        spans.iter().try_for_each(|&span| self.decommit(span, page))?;
        let backed = self.commit(at, page)?;
        backed.then_some(()).ok_or_else(|| Error::backend("mapping pages", "there is no memory"))
    }
    fn unalias(&self, span: Span, page: Bytes) -> Result<()> {
        self.decommit(span, page)
    }
    fn shared_words(&self, count: usize) -> Result<SharedWords> {
        Ok(Box::new((0..count).map(|_| AtomicU64::new(0)).collect::<Vec<_>>()))
    }
    /// Loads a kernel heap's helper kernels. `None` if the backend runs no kernels.
    fn slab_kernels(&self) -> Result<Option<Box<dyn SlabKernels>>> {
        Ok(None)
    }

    /// Managed memory, for which `cap` of the fast memory is kept free from now on. `None` if the
    /// backend has no such thing.
    fn unified(&self, _cap: Bytes) -> Result<Option<Box<dyn ExtraTier>>> {
        Ok(None)
    }
    /// The ordinals of the other GPUs, or `None` if this is no GPU.
    fn peers(&self) -> Result<Option<Vec<u32>>> {
        Ok(None)
    }
    /// The memory of one of the [`peers`](Self::peers).
    fn peer(&self, ordinal: u32) -> Result<Box<dyn ExtraTier>> {
        Err(Error::NoGpu(format!("there is no GPU {ordinal}")))
    }

    /// Gets slow memory that kernels and copies can reach, or `None` if there is not enough. Two
    /// such ranges are never adjacent.
    fn pin(&self, len: Bytes) -> Result<Option<Addr>>;
    fn unpin(&self, span: Span) -> Result<()>;

    /// A stream that does not wait for the default one. It lives as long as the backend.
    fn create_stream(&self) -> Result<Stream>;
    fn record(&self, stream: Stream) -> Result<Event>;
    /// An event after all work on the device that `stream` belongs to. The stream may be gone.
    fn record_all(&self, _stream: Stream) -> Result<Event> {
        Err(Error::backend("waiting for a device", "there is none"))
    }
    /// Starts a stopwatch on `stream`. `None` if the backend can't time that stream.
    fn stopwatch(&self, _stream: Stream) -> Option<Box<dyn Stopwatch>> {
        None
    }
    /// A constant to use as the link's speed, in bytes a second. `None` if the speed should be measured.
    fn fixed_link(&self) -> Option<f64> {
        None
    }
    /// The host's clock, on a backend where the host queues work ahead of the device. `None` on any other.
    fn host_clock(&self) -> Option<Duration> {
        None
    }
    fn copy(&self, from: Span, to: Addr, stream: Stream) -> Result<()>;
    /// Lets other users of the link go before the next of `stream`'s copies to tier `to`.
    fn give_way(&self, _stream: Stream, _to: Tier) {}
    /// A copy whose source may be written meanwhile. The caller must detect such a write, and copy again.
    fn snapshot(&self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        self.copy(from, to, stream)
    }
    /// A copy from one range of the fast tier to another.
    fn copy_within(&self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        self.copy(from, to, stream)
    }
    /// Copies a run of compressed chunks, and leaves out the unused end of each if that saves time.
    fn copy_compressed(&self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        self.copy(from, to, stream)
    }
    /// Expands a run of compressed chunks in fast memory.
    fn expand(&self, _run: Span, _stream: Stream) -> Result<()> {
        Err(Error::backend("expanding a copy", "there is no memory behind the addresses"))
    }
    fn fingerprint(&self) -> Result<Box<dyn Fingerprint>>;
    /// Keeps `stream` busy for a while.
    fn pause(&self, stream: Stream, time: Duration) -> Result<()>;

    /// Lets the calling thread read and write pinned memory that no stream is using.
    fn edit_pinned(&self, span: Span, edit: &mut dyn FnMut(&mut [u8])) -> Result<()> {
        // SAFETY: by the trait's contract the range is the caller's, and pinned memory is the host's.
        edit(unsafe { mapping::bytes(span) });
        Ok(())
    }

    /// Copies from the caller's memory in stream order, and waits for it.
    fn write(&self, from: &[u8], to: Addr, stream: Stream) -> Result<()> {
        self.copy(Span::new(Addr(from.as_ptr() as u64), Bytes(from.len() as u64)), to, stream)?;
        self.record(stream)?.synchronize()
    }

    /// Copies to the caller's memory in stream order, and waits for it.
    fn read(&self, from: Addr, to: &mut [u8], stream: Stream) -> Result<()> {
        self.copy(Span::new(from, Bytes(to.len() as u64)), Addr(to.as_mut_ptr() as u64), stream)?;
        self.record(stream)?.synchronize()
    }
}

pub(crate) fn open(kind: BackendKind, device: u32) -> Result<Arc<dyn Backend>> {
    platform::check_platform()?;
    if kind != BackendKind::Cpu {
        match cuda::Cuda::open(device) {
            Err(Error::NoGpu(_)) if kind == BackendKind::Auto => {}
            opened => return Ok(Arc::new(opened?)),
        }
    }
    Ok(Arc::new(cpu::Cpu::new()))
}

/// Starts a named worker thread.
pub(crate) fn spawn(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<std::thread::JoinHandle<()>> {
    let builder = std::thread::Builder::new().name(format!("halomem-{name}"));
    builder.spawn(work).map_err(|error| Error::backend("starting a thread", error))
}
