//! A GPU's memory through CUDA's virtual memory calls, over pinned host memory.

mod capture;
pub(super) mod driver;
mod expanding;
mod extra_tiers;
mod fingerprint;
mod gate;
pub(super) mod library;
mod module;
mod pages;
mod peering;
mod pinned;
mod slab_kernels;
mod stopwatch;

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::extra_tier::ExtraTier;
use super::limits::{Room, host_room};
use super::{
    Backend, Event, Fingerprint, Peering, SharedWords, SlabKernels, Spec, Stopwatch, Stream,
};
use crate::units::Span;
use crate::{Addr, Bytes, Result, Tier};
use driver::{Context, Device, handle};
use expanding::Expander;
use fingerprint::Kernels;
use gate::Gate;
use library::{CudaVersion, cu};
use pages::Pages;
use pinned::{Pinned, PinnedWords};

/// Kept free for what the driver and libraries take outside any allocator, such as kernels that
/// load at their first launch.
const LIBRARY_MARGIN: Bytes = Bytes::mib(768);
/// The release that added mapped pages of host memory, and the calls that steer managed memory.
const CUDA_12_2: CudaVersion = CudaVersion(12020);

pub(super) struct Cuda {
    spec: Spec,
    memory_speed: f64,
    context: Arc<Context>,
    pages: Arc<Pages>,
    pinned: Mutex<BTreeMap<Addr, Pinned>>,
    /// The fingerprint and copy kernels, and the one that expands. Each is loaded at its first use.
    kernels: Mutex<Option<Arc<Kernels>>>,
    expander: Mutex<Option<Expander>>,
    /// The most device memory that managed allocations may take.
    managed_cap: Mutex<Bytes>,
}

impl Cuda {
    pub fn open(index: u32) -> Result<Self> {
        let device = Device::get(index)?;
        library::check_driver()?;
        device.check()?;
        let context = Arc::new(Context::new(device)?);
        let pages = Arc::new(Pages::new(context.clone()));
        let spec = Spec {
            name: context.device.name.clone(),
            kind: "cuda",
            fast_name: "device",
            fast_total: context.device.total,
            slow_total: host_room().total,
            granularity: pages.granularity()?,
            shares_pages: true,
        };
        let (pinned, kernels, expander, managed_cap) = Default::default();
        let memory_speed = context.device.memory_speed()?;
        Ok(Self { spec, memory_speed, context, pages, pinned, kernels, expander, managed_cap })
    }

    fn kernels(&self) -> Result<Arc<Kernels>> {
        Ok(match &mut *self.kernels.lock() {
            Some(kernels) => kernels.clone(),
            none => none.insert(Arc::new(Kernels::load(self.context.clone())?)).clone(),
        })
    }
}

fn free_memory(context: &Context) -> Result<Bytes> {
    let _entered = context.enter()?;
    let (mut free, mut total) = (0, 0);
    // SAFETY: both pointers are to locals.
    unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut total))? };
    Ok(Bytes(free as u64))
}

/// The card's free memory, less the margin.
fn room(context: &Context) -> Result<Bytes> {
    Ok(free_memory(context)?.saturating_sub(LIBRARY_MARGIN))
}

impl Backend for Cuda {
    fn spec(&self) -> &Spec {
        &self.spec
    }

    fn fast_free(&self) -> Result<Bytes> {
        free_memory(&self.context)
    }

    fn memory_speed(&self) -> f64 {
        self.memory_speed
    }

    fn fast_margin(&self) -> Bytes {
        LIBRARY_MARGIN
    }

    fn fast_promised(&self) -> Bytes {
        *self.managed_cap.lock()
    }

    fn slow_room(&self) -> Room {
        host_room()
    }

    fn captures(&self) -> Option<&dyn super::Captures> {
        Some(self)
    }

    fn peering(&self) -> Option<&dyn Peering> {
        Some(self)
    }

    fn reserve(&self, len: Bytes, page: Bytes) -> Result<Addr> {
        self.pages.reserve(len, page)
    }

    fn unreserve(&self, span: Span) -> Result<()> {
        self.pages.unreserve(span)
    }

    fn commit(&self, span: Span, page: Bytes) -> Result<bool> {
        self.pages.commit(span, page, Tier::Fast)
    }

    fn decommit(&self, span: Span, page: Bytes) -> Result<()> {
        self.pages.decommit(span, page)
    }

    fn remap(&self, spans: &[Span], page: Bytes) -> Result<Addr> {
        self.pages.remap(spans, page)
    }

    fn undo_remap(&self, span: Span) -> Result<()> {
        self.pages.undo_remap(span)
    }

    fn commit_host(&self, span: Span, page: Bytes) -> Result<bool> {
        self.pages.commit(span, page, Tier::Slow)
    }

    fn alias(&self, at: Span, spans: &[Span], page: Bytes) -> Result<()> {
        self.pages.alias(at, spans, page)
    }

    fn unalias(&self, span: Span, _page: Bytes) -> Result<()> {
        self.pages.unmap(span)
    }

    fn shared_words(&self, count: usize) -> Result<SharedWords> {
        Ok(Box::new(PinnedWords::new(&self.context, count)?))
    }

    fn slab_kernels(&self) -> Result<Option<Box<dyn SlabKernels>>> {
        CUDA_12_2.is_needed_by("allocation from GPU threads")?;
        Ok(Some(Box::new(slab_kernels::CudaSlabKernels::load(self.context.clone())?)))
    }

    fn unified(&self, cap: Bytes) -> Result<Option<Box<dyn ExtraTier>>> {
        CUDA_12_2.is_needed_by("[tiers.unified]")?;
        let managed = extra_tiers::Managed::new(self.context.clone())?;
        *self.managed_cap.lock() += cap;
        Ok(Some(Box::new(managed)))
    }

    fn peers(&self) -> Result<Option<Vec<u32>>> {
        let own = self.context.device.ordinal;
        Ok(Some((0..driver::device_count()?).filter(|&ordinal| ordinal != own).collect()))
    }

    fn peer(&self, ordinal: u32) -> Result<Box<dyn ExtraTier>> {
        Ok(Box::new(extra_tiers::Peer::open(&self.context, ordinal)?))
    }

    fn pin(&self, len: Bytes) -> Result<Option<Addr>> {
        let Some(pinned) = Pinned::new(&self.context, len)? else { return Ok(None) };
        let start = pinned.span.start;
        self.pinned.lock().insert(start, pinned);
        Ok(Some(start))
    }

    fn unpin(&self, span: Span) -> Result<()> {
        // Releasing waits for the device, so the lock is not held meanwhile.
        let mut pinned = self.pinned.lock().remove(&span.start).expect("the span came from `pin`");
        pinned.release().inspect_err(|_| _ = self.pinned.lock().insert(span.start, pinned))
    }

    fn create_stream(&self) -> Result<Stream> {
        self.context.create_stream()
    }

    fn record(&self, stream: Stream) -> Result<Event> {
        Ok(Arc::new(match stream.other_gpu() {
            None => self.context.record(stream, &self.context)?,
            Some(ordinal) => self.context.other(ordinal)?.record(stream, &self.context)?,
        }))
    }

    fn record_all(&self, stream: Stream) -> Result<Event> {
        let other = stream.other_gpu().map(|ordinal| self.context.other(ordinal)).transpose()?;
        Ok(Arc::new(other.as_ref().unwrap_or(&self.context).record_all(&self.context)?))
    }

    fn copy(&self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: by the trait's contract both ranges stay mapped until the copy is done.
        unsafe { cu!(cuMemcpyAsync(to.0, from.start.0, from.len.usize(), handle(stream))) }
    }

    fn copy_compressed(&self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        expanding::copy_kept(&self.context, from, to, stream)
    }

    fn expand(&self, run: Span, stream: Stream) -> Result<()> {
        match &mut *self.expander.lock() {
            Some(expander) => expander,
            none => none.insert(Expander::load(&self.context)?),
        }
        .launch(run, stream)
    }

    fn give_way(&self, stream: Stream, to: Tier) {
        if let Some(gate) = self.pages.gate.get_or_init(|| Gate::new(&self.context).ok())
            && let Ok(_entered) = self.context.enter()
        {
            gate.check(stream, to);
        }
    }

    fn stopwatch(&self, stream: Stream) -> Option<Box<dyn Stopwatch>> {
        stopwatch::EventPair::start(self.context.clone(), stream).map(|pair| Box::new(pair) as _)
    }

    fn host_clock(&self) -> Option<Duration> {
        Some(self.context.epoch.elapsed())
    }

    fn fingerprint(&self) -> Result<Box<dyn Fingerprint>> {
        self.kernels()?.new_fingerprint()
    }

    fn pause(&self, stream: Stream, time: Duration) -> Result<()> {
        unsafe extern "C" fn sleep(micros: *mut c_void) {
            std::thread::sleep(Duration::from_micros(micros as u64));
        }
        let _entered = self.context.enter()?;
        let micros = time.as_micros() as usize as *mut c_void;
        // SAFETY: the callback dereferences nothing and makes no CUDA call.
        unsafe { cu!(cuLaunchHostFunc(handle(stream), Some(sleep), micros)) }
    }
}
