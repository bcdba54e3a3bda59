//! SyncMalloc: the host's side of `malloc` and `free` in GPU threads. `kernels/include` is the
//! device's.
//!
//! Small blocks are slots in 1 MiB *slabs*. The lanes of a warp share one atomic increment, whose result
//! picks a slab and a slot. A free sets a bit, and freed slots are used before fresh ones. Kernels request
//! slabs and large blocks from the service thread, which maps pages ahead of demand. Those pages are
//! lent by the runtime's fast heap, and mapped a second time.
//!
//! The policy's `place` chooses the tier of new pages, and its `promote` chooses the pages that a
//! rebalancing moves. The runtime can block the service until a kernel times out in only two cases: after a
//! failed driver call, and with `runtime.verify` set. After a timeout, other requests fail at once until
//! the service answers again, and the service takes back what it granted too late. On driver 580 the heap
//! can grow while the program waits in `cudaDeviceSynchronize`, `cudaMemcpy` or `cudaFree`;
//! `syncmalloc beside-calls` tests those.
//!
//! `make test-kernels` runs the checks with CPU fibers as lanes, which can't show a missing fence.
//! `make test-kernels-gpu` runs them on a GPU, with 100 million tagged allocations and memcheck.

mod copies;
mod frames;
mod launchers;
mod layout;
mod rebalance;
mod region;
mod ring;
mod server;
mod space;
mod spares;
#[cfg(test)]
mod tests;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard, RwLock};
use serde::Serialize;

use crate::backend::{SlabKernel, SlabKernels};
use crate::units::Span;
use crate::{Addr, Bytes, Error, Failure, Reason, Result, Runtime, Stream};
use frames::{Frames, SharedRuntime};
use launchers::Launchers;
pub use layout::Handle;
use layout::{Layout, SLAB};
use ring::{Ring, Unit};
use server::{RequestServer, SharedServer};
use space::Space;
use spares::Recall;

const MAY_LAUNCH: &str = "pages can't move while another thread may launch a kernel on this heap; \
    have each thread check the heap for failures after its last launch";

/// How a [`KernelHeap`] is opened.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct KernelHeapOptions {
    /// Memory for small blocks that is mapped at once, and stays on the device until a trim. Within
    /// it, no kernel waits for the host. None by default.
    pub reserve: Bytes,
    /// How long a GPU thread waits for the host: 30 s by default, and at most a day.
    pub timeout: Duration,
    /// Whether every free is checked in full, and waits for the verdict.
    pub checked: bool,
}

impl Default for KernelHeapOptions {
    fn default() -> Self {
        Self { reserve: Bytes::ZERO, timeout: Duration::from_secs(30), checked: false }
    }
}

/// A snapshot of a [`KernelHeap`]'s figures.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct KernelHeapStats {
    /// Its pages in the fast tier.
    pub device_bytes: Bytes,
    /// Its pages in the host's memory.
    pub host_bytes: Bytes,
    /// The most that those two have added up to.
    pub peak_bytes: Bytes,
    /// Its tables. Each slab in use also has a bitmap, of at most 0.8% of it.
    pub table_bytes: Bytes,
    /// The slabs that the device has, empty ones included.
    pub slab_bytes: Bytes,
    /// The large blocks, and those that the host allocated.
    pub block_bytes: Bytes,
    /// Bytes copied between tiers.
    pub bytes_moved: Bytes,
    /// Requests from the device.
    pub requests: u64,
    /// The batches that they were served in.
    pub batches: u64,
    /// Those that a thread gave up waiting for.
    pub cancelled: u64,
    /// How often the service has grown the runtime's memory for a host thread, for this heap or any other
    /// use.
    pub host_requests: u64,
}

/// Memory that GPU threads and the host allocate and free, out of a runtime's heap and budgets.
///
/// Blocks keep their address for life. Past the budget, they are backed by the host's memory.
/// Dropping the heap waits for the device, and frees them all.
pub struct KernelHeap {
    runtime: SharedRuntime,
    shared: Arc<SharedServer>,
    slab_kernels: Option<Arc<dyn SlabKernels>>,
    layout: Layout,
    handle: Handle,
    /// The stream for our own copies. It never waits for a kernel.
    stream: Stream,
    /// Locked for writing while pages move between tiers. Copies, and callers of `handle`, wait for that.
    pages_stay: RwLock<()>,
    launchers: Launchers,
}

impl KernelHeap {
    /// Opens a heap. `runtime` is an `Arc<Runtime>` or the like.
    pub fn open(
        runtime: impl Deref<Target = Runtime> + Send + Sync + 'static,
        options: &KernelHeapOptions,
    ) -> Result<Self> {
        let slab_kernels = runtime.backend().slab_kernels()?.map(Arc::from);
        Self::open_with(Arc::new(runtime), options, slab_kernels)
    }

    fn open_with(
        runtime: SharedRuntime,
        options: &KernelHeapOptions,
        slab_kernels: Option<Arc<dyn SlabKernels>>,
    ) -> Result<Self> {
        let (terms, backend) = (runtime.terms(), runtime.backend().clone());
        let layout = Layout::new(terms.page, terms.budget, terms.host_budget, options.reserve);
        let stream = backend.create_stream()?;
        let ring =
            Ring::new(backend.shared_words(ring::WORDS + layout.late_places())?, ring::BOXES);

        let homes = terms.host_budget.round_up(layout.page).max(layout.page);
        let base = backend.reserve(layout.len() + homes, layout.page)?;
        let handle = layout.handle(base, Addr(ring.address()), options, slab_kernels.is_some());
        let homes = Span::new(base + layout.len(), homes);
        let frames = Frames::new(runtime.clone(), layout.page, terms.page, homes);
        let mut space = Space::new(frames, layout.regions(base));
        let recall =
            slab_kernels.clone().map(|slab_kernels| Recall::new(slab_kernels, handle, &*backend));
        let recall = recall.transpose().inspect_err(|_| space.close())?;
        let server = Mutex::new(RequestServer::new(ring, space, recall));
        let shared = Arc::new(SharedServer { server, expects_work: false.into() });
        let heap = Self {
            runtime,
            shared,
            slab_kernels,
            layout,
            handle,
            stream,
            pages_stay: RwLock::default(),
            launchers: Launchers::default(),
        };
        heap.start(options.reserve).map(|()| heap)
    }

    fn start(&self, reserve: Bytes) -> Result<()> {
        self.runtime.add_holder(Arc::downgrade(&self.shared) as _)?;
        if reserve > self.layout.kept() {
            return Err(self.server().failure(Reason::Full, reserve.0, false).into());
        }
        let base = self.take(Unit::Slab, self.layout.kept())?;
        self.write(base, &self.layout.first_tables(), self.stream)?;
        self.runtime.service.add(self.shared.clone());
        Ok(())
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// The handle for kernels. It never changes, but call this before each launch, on the thread that
    /// launches. It wakes the service, lets the kernel have what the runtime's other users have freed, and
    /// keeps other threads from [rebalancing](Self::rebalance).
    pub fn handle(&self) -> Result<Handle> {
        let staying = self.pages_stay.read();
        self.launchers.add_this_thread();
        drop(staying);
        self.wake()
    }

    fn wake(&self) -> Result<Handle> {
        self.runtime.offer_freed()?;
        self.shared.expects_work.store(true, Ordering::Relaxed);
        self.runtime.service.wake();
        Ok(self.handle)
    }

    /// A block, aligned to 512 bytes, that any stream may use at once and any GPU thread may free.
    pub fn allocate(&self, size: Bytes) -> Result<Addr> {
        self.take(Unit::Block, size)
    }

    fn take(&self, unit: Unit, len: Bytes) -> Result<Addr> {
        self.shared.expects_work.store(true, Ordering::Relaxed);
        let attempt = || {
            let mut server = self.server();
            if server.may_have_spares() {
                match server.take(unit, len, true) {
                    Ok(start) => return Ok(start),
                    Err(_) => server.recall_spares(),
                }
            }
            server.take(unit, len, false).map_err(|reason| server.failure(reason, len.0, false))
        };
        if self.server().space.region(unit).would_grow(len) {
            self.runtime.offer_freed()?;
        }
        match attempt() {
            // Unlike a kernel, the host can wait for frees that are still in flight.
            Err(Failure { reason: Reason::Full, .. }) => {
                let freed: Vec<_> =
                    self.server().freed.iter().map(|freed| freed.1.clone()).collect();
                freed.iter().try_for_each(|event| event.synchronize())?;
                self.runtime.wait_for_streams()?;
                Ok(attempt()?)
            }
            taken => Ok(taken?),
        }
    }

    /// Frees a block, whoever allocated it, after the work now queued on `stream`. A small block
    /// from a kernel is freed by a kernel, so a mistake there shows in [`failures`](Self::failures).
    pub fn free(&self, block: Addr, stream: Stream) -> Result<()> {
        if let Some(slab_kernels) = &self.slab_kernels
            && self.server().space.region(Unit::Slab).contains(block)
        {
            return slab_kernels.launch(SlabKernel::Free(block), self.handle.0, stream);
        }
        let (last_use, mut server) = (self.runtime.backend().record(stream)?, self.server());
        let is_pending = server.freed.iter().any(|freed| freed.0.start == block);
        let span = if is_pending {
            Err(Reason::DoubleFree)
        } else {
            server.space.forget(Unit::Block, block)
        };
        let span = span.map_err(|reason| server.failure(reason, block.0, true))?;
        server.freed.push((span, last_use));
        Ok(())
    }

    /// Reports `accesses` to `len` bytes of large blocks, as `halomem::touch` does in a kernel.
    pub fn touch(&self, start: Addr, len: Bytes, accesses: u64) {
        let space = &mut self.server().space;
        let region = space.region(Unit::Block);
        if region.contains(start) && len > Bytes::ZERO {
            space.touch(Span::new(start, len.min(region.span.end() - start)), accesses);
        }
    }

    /// Moves pages of large blocks between the tiers as the policy decides, and returns the bytes moved.
    ///
    /// It first waits for `stream` and all other work on the device, and [`handle`](Self::handle) waits
    /// until it has ended. It is refused while a graph is captured, and while another thread may be about
    /// to launch: from that thread's call of `handle` until it ends or looks for [failures](Self::check).
    pub fn rebalance(&self, stream: Stream) -> Result<Bytes> {
        // Wait before locking out `handle`: a running kernel may be waiting for one that is not launched
        // yet.
        self.runtime.wait_for_all_work(stream)?;
        let _alone = self.pages_stay.write();
        if self.launchers.remove_this_thread() {
            return Err(Error::Config(MAY_LAUNCH.into()));
        }
        self.runtime.offer_freed()?;
        self.runtime.wait_for_all_work(stream)?;
        let table = self.layout.heats(self.server().base());
        let mut counts = vec![0; table.len.usize()];
        self.runtime.backend().read(table.start, &mut counts, self.stream)?;
        self.runtime.backend().write(&vec![0; counts.len()], table.start, self.stream)?;
        let mut server = self.server();
        if server.space.frames.fast.0 < server.space.frames.held.current {
            server.recall_spares();
        }
        server.space.add_heats(counts.as_chunks().0);
        let moved = server.space.rebalance(self.stream)?;
        server.counts.moved += moved;
        Ok(moved)
    }

    /// Waits for `stream`, and gives the runtime every page that holds no block, the reserve too.
    pub fn trim(&self, stream: Stream) -> Result<()> {
        if let Some(slab_kernels) = &self.slab_kernels {
            slab_kernels.launch(SlabKernel::Sweep, self.wake()?.0, stream)?;
        }
        self.runtime.backend().record(stream)?.synchronize()?;
        self.server().space.release_all()
    }

    /// The latest failure of each kind in kernels, since the last call.
    pub fn failures(&self) -> Vec<Failure> {
        self.launchers.remove_this_thread();
        Reason::ALL.into_iter().filter_map(|reason| self.take_failure(reason)).collect()
    }

    /// Fails with one of the [`failures`](Self::failures), if there are any, and leaves the others.
    pub fn check(&self) -> Result<()> {
        self.launchers.remove_this_thread();
        let failure = Reason::ALL.into_iter().find_map(|reason| self.take_failure(reason));
        failure.map_or(Ok(()), |failure| Err(Error::Heap(failure)))
    }

    fn take_failure(&self, reason: Reason) -> Option<Failure> {
        let server = self.server();
        let (about, was_free) = server.ring.take_failure(reason)?;
        Some(server.failure(reason, about, was_free))
    }

    /// The figures so far.
    pub fn stats(&self) -> KernelHeapStats {
        let RequestServer { space, counts, .. } = &*self.server();
        let (held, tables) = (space.frames.held, self.layout.metadata());
        KernelHeapStats {
            device_bytes: space.frames.fast,
            host_bytes: Bytes(held.current) - space.frames.fast,
            peak_bytes: Bytes(held.high_water),
            table_bytes: tables,
            slab_bytes: (space.region(Unit::Slab).used() - tables).round_down(SLAB),
            block_bytes: space.region(Unit::Block).used(),
            bytes_moved: counts.moved,
            requests: counts.requests,
            batches: counts.batches,
            cancelled: counts.cancelled,
            host_requests: self.runtime.service.orders_done(),
        }
    }

    /// Stops serving kernels' requests. Blocks stay valid, and a kernel that needs the host gets null at
    /// once.
    pub fn stop(&self) {
        self.runtime.service.remove(&*self.shared);
        self.shared.server.lock().ring.stop();
    }

    /// Locks the request server, and first has it answer all that kernels have sent.
    fn server(&self) -> MutexGuard<'_, RequestServer> {
        let mut server = self.shared.server.lock();
        server.serve();
        server
    }
}

impl Drop for KernelHeap {
    fn drop(&mut self) {
        // Keep serving until the queued kernels have ended, since they may need the host.
        if let Some(slab_kernels) = &self.slab_kernels {
            _ = slab_kernels.wait_for_device();
        }
        self.stop();
        let mut server = self.shared.server.lock();
        server.freed.drain(..).for_each(|(_, last_use)| _ = last_use.synchronize());
        server.recall = None;
        server.space.close();
    }
}
