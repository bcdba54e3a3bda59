//! A GPU's memory through CUDA's virtual memory calls, over pinned host memory.

mod annexes;
mod capture;
mod chores;
pub(super) mod driver;
mod fingerprint;
mod gate;
mod stopwatch;
mod words;

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cudarc::driver::sys::{self, CUmemGenericAllocationHandle};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::annex::Annex;
use super::limits::{Room, host_room};
use super::mapping::{self, HUGE_PAGE, pointer};
use super::{Backend, Chores, Event, Fingerprint, SharedWords, Spec, Stopwatch, Stream};
use crate::units::Span;
use crate::{Addr, Bytes, Error, Result, Tier};
use driver::{Context, Device, cu, had_memory, handle};
use fingerprint::Kernels;
use gate::Gate;

/// Kept free for what the driver and libraries take outside any allocator, such as kernels that
/// load at their first launch.
const LIBRARY_MARGIN: Bytes = Bytes::mib(768);

pub(super) struct Cuda {
    spec: Spec,
    context: Arc<Context>,
    properties: Properties,
    /// The physical page behind each committed address.
    pages: Mutex<FxHashMap<Addr, CUmemGenericAllocationHandle>>,
    /// Loaded at their first use.
    kernels: Mutex<Option<Arc<Kernels>>>,
    /// What managed memory may come to take of the card.
    managed_cap: Mutex<Bytes>,
    /// Made at the first copy, since it is pinned.
    gate: OnceLock<Option<Gate>>,
}

struct Properties(sys::CUmemAllocationProp);

// SAFETY: the only pointer in it is null.
unsafe impl Send for Properties {}
// SAFETY: as above.
unsafe impl Sync for Properties {}

impl Cuda {
    pub fn open(index: u32) -> Result<Self> {
        let context = Arc::new(Context::new(Device::get(index)?)?);
        let device = &context.device;
        // SAFETY: zero is a valid value of each field.
        let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        properties.location.id = device.handle;
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let mut granularity = 0;
        // SAFETY: both pointers are to locals.
        unsafe { cu!(cuMemGetAllocationGranularity(&mut granularity, &properties, minimum)) }
            .map_err(|error| {
                Error::NoGpu(format!("{} lacks virtual memory management: {error}", device.name))
            })?;
        let spec = Spec {
            name: device.name.clone(),
            kind: "cuda",
            fast_name: "device",
            fast_total: device.total,
            slow_total: host_room().total,
            granularity: Bytes(granularity as u64),
            shares_pages: true,
        };
        Ok(Self {
            spec,
            context,
            properties: Properties(properties),
            pages: Mutex::default(),
            kernels: Mutex::default(),
            managed_cap: Mutex::default(),
            gate: OnceLock::new(),
        })
    }

    /// Maps `pages` one after the other into `span`, all or none.
    fn map(&self, span: Span, page: Bytes, pages: &[CUmemGenericAllocationHandle]) -> Result<()> {
        let access = sys::CUmemAccessDesc {
            location: self.properties.0.location,
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let mut mapped = Bytes::ZERO;
        // SAFETY: the span is reserved and unmapped, and each handle is one page.
        unsafe {
            pages
                .iter()
                .try_for_each(|&physical| {
                    cu!(cuMemMap((span.start + mapped).0, page.usize(), 0, physical, 0))?;
                    mapped += page;
                    Ok(())
                })
                .and_then(|()| {
                    self.ahead_of_copies(|| {
                        cu!(cuMemSetAccess(span.start.0, span.len.usize(), &access, 1))
                    })
                })
                .inspect_err(|_| _ = self.unmap(span.prefix(mapped)))
        }
    }

    fn ahead_of_copies<T>(&self, mapping: impl FnOnce() -> T) -> T {
        match self.gate.get() {
            Some(Some(gate)) => gate.closed_for(mapping),
            _ => mapping(),
        }
    }

    fn create(&self, span: Span, page: Bytes, kind: &sys::CUmemAllocationProp) -> Result<bool> {
        let _entered = self.context.enter()?;
        let mut pages = Vec::new();
        let mut create_and_map = || {
            for _ in span.pages(page) {
                let mut physical = 0;
                // SAFETY: both pointers are valid for the call.
                let answer = unsafe { sys::cuMemCreate(&mut physical, page.usize(), kind, 0) };
                if !had_memory("cuMemCreate", answer)? {
                    return Ok(false);
                }
                pages.push(physical);
            }
            self.map(span, page, &pages).map(|()| true)
        };
        let committed = create_and_map();
        match committed {
            Ok(true) => self.pages.lock().extend(span.pages(page).zip(pages)),
            _ => release(pages)?,
        }
        committed
    }

    /// The physical pages behind committed ranges.
    fn handles(&self, spans: &[Span], page: Bytes) -> Vec<CUmemGenericAllocationHandle> {
        let committed = self.pages.lock();
        spans.iter().flat_map(|span| span.pages(page)).map(|start| committed[&start]).collect()
    }

    fn host_location(&self) -> sys::CUmemLocation {
        let mut location = self.properties.0.location;
        location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA;
        location.id = self.context.device.numa_node.unwrap_or(0) as i32;
        location
    }

    /// The driver may copy to and from host pages with the CPU. Kernels don't need this.
    fn let_the_cpu_in(&self, span: Span) {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: self.host_location(), flags };
        // SAFETY: the span is mapped, and the pointer is to a local.
        unsafe { sys::cuMemSetAccess(span.start.0, span.len.usize(), &access, 1) };
    }

    fn unmap(&self, span: Span) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: by the trait's contract the work on this range has finished.
        self.ahead_of_copies(|| unsafe { cu!(cuMemUnmap(span.start.0, span.len.usize())) })
    }
}

/// The card's free memory, less the margin.
fn room(context: &Context) -> Result<Bytes> {
    let _entered = context.enter()?;
    let (mut free, mut total) = (0, 0);
    // SAFETY: both pointers are to locals.
    unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut total))? };
    Ok(Bytes(free as u64).saturating_sub(LIBRARY_MARGIN))
}

fn unpin(context: &Context, span: Span) -> Result<()> {
    let _entered = context.enter()?;
    // SAFETY: the span came from `pin`, and the work on it has finished.
    unsafe { cu!(cuMemHostUnregister(pointer(span.start)))? };
    mapping::unmap(span)
}

fn release(pages: impl IntoIterator<Item = CUmemGenericAllocationHandle>) -> Result<()> {
    // SAFETY: each handle is released once.
    pages.into_iter().try_for_each(|page| unsafe { cu!(cuMemRelease(page)) })
}

impl Backend for Cuda {
    fn spec(&self) -> &Spec {
        &self.spec
    }

    fn fast_room(&self) -> Result<Bytes> {
        Ok(room(&self.context)?.saturating_sub(*self.managed_cap.lock()))
    }

    fn slow_room(&self) -> Room {
        host_room()
    }

    fn captures(&self) -> Option<&dyn super::Captures> {
        Some(self)
    }

    fn reserve(&self, len: Bytes, page: Bytes) -> Result<Addr> {
        let _entered = self.context.enter()?;
        let mut start = 0;
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuMemAddressReserve(&mut start, len.usize(), page.usize(), 0, 0))? };
        Ok(Addr(start))
    }

    fn unreserve(&self, span: Span) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the span came from `reserve` and nothing is mapped in it.
        unsafe { cu!(cuMemAddressFree(span.start.0, span.len.usize())) }
    }

    fn commit(&self, span: Span, page: Bytes) -> Result<bool> {
        self.create(span, page, &self.properties.0)
    }

    fn decommit(&self, span: Span, page: Bytes) -> Result<()> {
        let _entered = self.context.enter()?;
        self.unmap(span)?;
        let mut pages = self.pages.lock();
        // An error from here on would tell the caller that the range is still usable.
        _ = release(span.pages(page).filter_map(|start| pages.remove(&start)));
        Ok(())
    }

    fn stitch(&self, spans: &[Span], page: Bytes) -> Result<Addr> {
        let _entered = self.context.enter()?;
        let pages = self.handles(spans, page);
        let len = page * pages.len() as u64;
        let span = Span::new(self.reserve(len, page)?, len);
        self.map(span, page, &pages).inspect_err(|_| _ = self.unreserve(span))?;
        Ok(span.start)
    }

    fn unstitch(&self, span: Span) -> Result<()> {
        self.unmap(span).map(|()| _ = self.unreserve(span))
    }

    fn commit_host(&self, span: Span, page: Bytes) -> Result<bool> {
        let _entered = self.context.enter()?;
        let kind = sys::CUmemAllocationProp { location: self.host_location(), ..self.properties.0 };
        let committed = self.create(span, page, &kind)?;
        if committed {
            self.let_the_cpu_in(span);
        }
        Ok(committed)
    }

    fn alias(&self, at: Span, spans: &[Span], tier: Tier, page: Bytes) -> Result<()> {
        let _entered = self.context.enter()?;
        self.map(at, page, &self.handles(spans, page))?;
        if tier == Tier::Slow {
            self.let_the_cpu_in(at);
        }
        Ok(())
    }

    fn unalias(&self, span: Span, _page: Bytes) -> Result<()> {
        self.unmap(span)
    }

    fn shared_words(&self, count: usize) -> Result<SharedWords> {
        Ok(Box::new(words::PinnedWords::new(self, count)?))
    }

    fn chores(&self) -> Result<Option<Box<dyn Chores>>> {
        Ok(Some(Box::new(chores::ChoreKernels::load(self.context.clone())?)))
    }

    fn unified(&self, cap: Bytes) -> Result<Option<Box<dyn Annex>>> {
        let managed = annexes::Managed::new(self.context.clone())?;
        *self.managed_cap.lock() += cap;
        Ok(Some(Box::new(managed)))
    }

    fn peers(&self) -> Result<Option<Vec<u32>>> {
        let own = self.context.device.ordinal;
        Ok(Some((0..driver::device_count()?).filter(|&ordinal| ordinal != own).collect()))
    }

    fn peer(&self, ordinal: u32) -> Result<Box<dyn Annex>> {
        Ok(Box::new(annexes::Peer::open(&self.context, ordinal)?))
    }

    fn pin(&self, len: Bytes) -> Result<Option<Addr>> {
        let _entered = self.context.enter()?;
        let Some(start) = mapping::map(len, HUGE_PAGE)? else { return Ok(None) };
        let span = Span::new(start, len);
        if let Some(node) = self.context.device.numa_node {
            mapping::prefer_node(span, node);
        }
        // A fork would otherwise copy every pinned page, at once.
        mapping::advise(span, libc::MADV_DONTFORK);
        mapping::populate(span);
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the range is mapped, and stays so until `unpin`.
        let answer = unsafe { sys::cuMemHostRegister_v2(pointer(start), len.usize(), flags) };
        let registered = had_memory("cuMemHostRegister", answer);
        if !matches!(registered, Ok(true)) {
            mapping::unmap(span)?;
            return registered.map(|_| None);
        }
        let mut seen_by_gpu = 0;
        // SAFETY: the range is registered.
        let asked =
            unsafe { cu!(cuMemHostGetDevicePointer_v2(&mut seen_by_gpu, pointer(start), 0)) };
        if asked.is_err() || seen_by_gpu != start.0 {
            self.unpin(span)?;
            let problem = "this GPU can't reach host memory at the CPU's address";
            return Err(Error::backend("cuMemHostRegister", problem));
        }
        Ok(Some(start))
    }

    fn unpin(&self, span: Span) -> Result<()> {
        unpin(&self.context, span)
    }

    fn create_stream(&self) -> Result<Stream> {
        self.context.create_stream()
    }

    fn record(&self, stream: Stream) -> Result<Event> {
        Ok(Arc::new(self.context.record(stream)?))
    }

    fn copy(&self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: by the trait's contract both ranges stay mapped until the copy is done.
        unsafe { cu!(cuMemcpyAsync(to.0, from.start.0, from.len.usize(), handle(stream))) }
    }

    fn give_way(&self, stream: Stream, to: Tier) {
        if let Some(gate) = self.gate.get_or_init(|| Gate::new(self).ok())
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
        match &mut *self.kernels.lock() {
            Some(kernels) => kernels.new_fingerprint(),
            none => none.insert(Arc::new(Kernels::load(self.context.clone())?)).new_fingerprint(),
        }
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
