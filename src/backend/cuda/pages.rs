//! Physical pages, the addresses at which they are mapped, and the GPUs that may use them.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUmemLocation};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::driver::Context;
use super::gate::Gate;
use super::library::{answer, cu, had_memory};
use crate::backend::peering::{Exported, ExportedPage, Imported};
use crate::units::Span;
use crate::{Addr, Bytes, Error, Result, Tier};

type Physical = sys::CUmemGenericAllocationHandle;

const AS_FILE: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

pub(super) struct Pages {
    context: Arc<Context>,
    can_export: bool,
    /// Whether a network card may reach the pages, as NCCL and GPUDirect ask.
    has_rdma: bool,
    table: Mutex<Table>,
    /// The gate for copies. It is made at the first copy, since it needs pinned memory.
    pub gate: OnceLock<Option<Gate>>,
}

struct Table {
    /// Each mapping of a page, with the page's size. A page that has been remapped appears
    /// twice.
    mapped: BTreeMap<Addr, (Physical, Bytes)>,
    /// The GPUs that may use the mappings, the owner first.
    users: Vec<sys::CUmemAccessDesc>,
    exported: FxHashMap<Physical, Arc<ExportedPage>>,
}

fn access(location: CUmemLocation) -> sys::CUmemAccessDesc {
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    sys::CUmemAccessDesc { location, flags }
}

pub(super) fn on_device(device: sys::CUdevice) -> CUmemLocation {
    CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device }
}

fn release(pages: impl IntoIterator<Item = Physical>) -> Result<()> {
    // SAFETY: each handle is released once.
    pages.into_iter().try_for_each(|page| unsafe { cu!(cuMemRelease(page)) })
}

impl Pages {
    pub fn new(context: Arc<Context>) -> Self {
        let has = |attribute| context.device.attribute(attribute).is_ok_and(|value| value != 0);
        let (mapped, exported) = Default::default();
        let users = vec![access(on_device(context.device.handle))];
        Self {
            can_export: has(
                Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
            ),
            has_rdma: has(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
            table: Mutex::new(Table { mapped, users, exported }),
            gate: OnceLock::new(),
            context,
        }
    }

    fn host_location(&self) -> CUmemLocation {
        let id = self.context.device.numa_node.unwrap_or(0) as i32;
        CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA, id }
    }

    fn properties(&self, tier: Tier) -> sys::CUmemAllocationProp {
        // SAFETY: zero is a valid value of each field.
        let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        if tier == Tier::Slow {
            return sys::CUmemAllocationProp { location: self.host_location(), ..properties };
        }
        properties.location = on_device(self.context.device.handle);
        properties.allocFlags.gpuDirectRDMACapable = self.has_rdma.into();
        if self.can_export {
            properties.requestedHandleTypes = AS_FILE;
        }
        properties
    }

    pub fn granularity(&self) -> Result<Bytes> {
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let (properties, mut granularity) = (self.properties(Tier::Fast), 0);
        // SAFETY: both pointers are to locals.
        unsafe { cu!(cuMemGetAllocationGranularity(&mut granularity, &properties, minimum))? };
        Ok(Bytes(granularity as u64))
    }

    pub fn reserve(&self, len: Bytes, page: Bytes) -> Result<Addr> {
        let (_entered, mut start) = (self.context.enter()?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuMemAddressReserve(&mut start, len.usize(), page.usize(), 0, 0))? };
        Ok(Addr(start))
    }

    pub fn unreserve(&self, span: Span) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the span came from `reserve` and nothing is mapped in it.
        unsafe { cu!(cuMemAddressFree(span.start.0, span.len.usize())) }
    }

    /// Backs reserved addresses with new pages of `tier`. False if there is not enough memory.
    pub fn commit(&self, span: Span, page: Bytes, tier: Tier) -> Result<bool> {
        let _entered = self.context.enter()?;
        let (kind, mut pages) = (self.properties(tier), Vec::new());
        let mut create_and_map = || {
            for _ in span.pages(page) {
                let mut physical = 0;
                // SAFETY: both pointers are valid for the call.
                let answer = unsafe { answer!(cuMemCreate(&mut physical, page.usize(), &kind, 0)) };
                if !had_memory("cuMemCreate", answer)? {
                    return Ok(false);
                }
                pages.push(physical);
            }
            self.map(span, page, &pages).map(|()| true)
        };
        let committed = create_and_map();
        if !matches!(committed, Ok(true)) {
            release(pages)?;
        }
        committed
    }

    pub fn decommit(&self, span: Span, page: Bytes) -> Result<()> {
        let (_entered, pages) = (self.context.enter()?, self.behind(&[span], page));
        self.unmap(span)?;
        let exported = &mut self.table.lock().exported;
        pages.iter().for_each(|physical| _ = exported.remove(physical));
        // An error from here on would tell the caller that the range is still usable.
        _ = release(pages);
        Ok(())
    }

    /// Maps committed pages a second time, at reserved addresses.
    pub fn alias(&self, at: Span, spans: &[Span], page: Bytes) -> Result<()> {
        let _entered = self.context.enter()?;
        self.map(at, page, &self.behind(spans, page))
    }

    /// Maps committed pages a second time, at new addresses.
    pub fn remap(&self, spans: &[Span], page: Bytes) -> Result<Addr> {
        let _entered = self.context.enter()?;
        self.map_anew(&self.behind(spans, page), page).map(|span| span.start)
    }

    pub fn undo_remap(&self, span: Span) -> Result<()> {
        self.unmap(span).map(|()| _ = self.unreserve(span))
    }

    pub fn unmap(&self, span: Span) -> Result<()> {
        let _entered = self.context.enter()?;
        let removed: Vec<_> = {
            let mapped = &mut self.table.lock().mapped;
            let starts: Vec<Addr> = mapped.range(span.start..span.end()).map(|it| *it.0).collect();
            starts.iter().filter_map(|start| mapped.remove_entry(start)).collect()
        };
        // SAFETY: by the backend's contract the work on this range has finished.
        self.ahead_of_copies(|| unsafe { cu!(cuMemUnmap(span.start.0, span.len.usize())) })
            .inspect_err(|_| self.table.lock().mapped.extend(removed))
    }

    /// Lets another GPU use every mapping, now and later.
    pub fn grant(&self, device: sys::CUdevice) -> Result<()> {
        let (_entered, mut table) = (self.context.enter()?, self.table.lock());
        if table.users[1..].iter().any(|user| user.location.id == device) {
            return Ok(());
        }
        let user = access(on_device(device));
        self.ahead_of_copies(|| {
            table.mapped.iter().try_for_each(|(start, (_, page))| {
                // SAFETY: the page is mapped, and the pointer is to a local.
                unsafe { cu!(cuMemSetAccess(start.0, page.usize(), &user, 1)) }
            })
        })?;
        table.users.push(user);
        Ok(())
    }

    pub fn export(&self, span: Span) -> Result<Option<Exported>> {
        if !self.can_export {
            let name = &self.context.device.name;
            return Err(Error::Config(format!(
                "{name} can't share mapped memory between processes"
            )));
        }
        let (_entered, mut table) = (self.context.enter()?, self.table.lock());
        let Table { mapped, exported, .. } = &mut *table;
        let holder = mapped.range(..=span.start).next_back();
        let Some((&first, &(_, page))) = holder.filter(|it| span.start < *it.0 + it.1.1) else {
            return Ok(None);
        };
        let mut pages = Vec::new();
        for (_, &(physical, _)) in mapped.range(first..span.end()) {
            if let std::collections::hash_map::Entry::Vacant(entry) = exported.entry(physical) {
                let mut file = -1;
                // SAFETY: the driver writes a new descriptor, which nothing else owns, to the local.
                entry.insert(ExportedPage::new(unsafe {
                    cu!(cuMemExportToShareableHandle(
                        (&raw mut file).cast(),
                        physical,
                        AS_FILE,
                        0
                    ))?;
                    OwnedFd::from_raw_fd(file)
                }));
            }
            pages.push(exported[&physical].clone());
        }
        Ok(Some(Exported { pages, page, offset: span.start - first }))
    }

    pub fn import(self: &Arc<Self>, files: &[OwnedFd], page: Bytes) -> Result<Imported> {
        struct Mapping(Arc<Pages>, Span);
        impl Drop for Mapping {
            fn drop(&mut self) {
                // Nothing tells us which streams have used it.
                _ = self.0.context.synchronize().and_then(|()| self.0.undo_remap(self.1));
            }
        }
        let (_entered, mut pages) = (self.context.enter()?, Vec::new());
        let imported = files.iter().try_for_each(|file| {
            let (mut physical, file) = (0, file.as_raw_fd() as usize as *mut _);
            // SAFETY: the driver checks what the descriptor is, and the pointer is to a local.
            unsafe { cu!(cuMemImportFromShareableHandle(&mut physical, file, AS_FILE))? };
            pages.push(physical);
            Ok(())
        });
        let span = imported.and_then(|()| self.map_anew(&pages, page));
        // A mapping keeps its page alive.
        _ = release(pages);
        let span = span?;
        Ok(Imported { start: span.start, _mapping: Box::new(Mapping(self.clone(), span)) })
    }

    fn behind(&self, spans: &[Span], page: Bytes) -> Vec<Physical> {
        let mapped = &self.table.lock().mapped;
        spans.iter().flat_map(|span| span.pages(page)).map(|start| mapped[&start].0).collect()
    }

    fn map_anew(&self, pages: &[Physical], page: Bytes) -> Result<Span> {
        let len = page * pages.len() as u64;
        let span = Span::new(self.reserve(len, page)?, len);
        self.map(span, page, pages).inspect_err(|_| _ = self.unreserve(span))?;
        Ok(span)
    }

    /// Maps `pages` one after the other into `span`, all or none. The context must be current.
    ///
    /// The CPU gets no access, even to host pages. With access, the driver would use the CPU for any copy
    /// that includes a host page, and crash at the first device page.
    fn map(&self, span: Span, page: Bytes, pages: &[Physical]) -> Result<()> {
        let (start, len, mut mapped) = (span.start.0, span.len.usize(), Bytes::ZERO);
        let mut map_and_open = || {
            for &physical in pages {
                // SAFETY: the span is reserved and unmapped, and each handle is one page.
                unsafe { cu!(cuMemMap(start + mapped.0, page.usize(), 0, physical, 0))? };
                mapped += page;
            }
            let table = &mut *self.table.lock();
            let (users, count) = (table.users.as_ptr(), table.users.len());
            // SAFETY: the span is mapped, and the list has that many entries.
            self.ahead_of_copies(|| unsafe { cu!(cuMemSetAccess(start, len, users, count)) })?;
            table.mapped.extend(span.pages(page).zip(pages.iter().map(|&it| (it, page))));
            Ok(())
        };
        map_and_open().inspect_err(|_: &Error| _ = self.unmap(span.prefix(mapped)))
    }

    fn ahead_of_copies<T>(&self, mapping: impl FnOnce() -> T) -> T {
        match self.gate.get() {
            Some(Some(gate)) => gate.closed_for(mapping),
            _ => mapping(),
        }
    }
}
