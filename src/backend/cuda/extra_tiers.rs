//! Managed memory, and the memory of other GPUs.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUmem_advise, CUmemLocation, CUmemLocationType, CUresult};

use super::driver::{Context, Device, handle};
use super::library::{answer, cu, had_memory};
use super::pages::on_device;
use super::room;
use crate::backend::extra_tier::{Advice, ExtraTier};
use crate::units::Span;
use crate::{Addr, Bytes, Error, Result, Stream};

fn free(context: &Context, span: Span) -> Result<()> {
    let _entered = context.enter()?;
    // SAFETY: the span came from `get`, and the work on it has finished.
    unsafe { cu!(cuMemFree_v2(span.start.0)) }
}

pub(super) struct Managed {
    context: Arc<Context>,
}

impl Managed {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
        if context.device.attribute(attribute)? == 0 {
            let name = &context.device.name;
            return Err(Error::Config(format!(
                "{name} can't prefetch managed memory; remove [tiers.unified]"
            )));
        }
        Ok(Self { context })
    }

    fn device(&self) -> CUmemLocation {
        on_device(self.context.device.handle)
    }

    fn set(&self, span: Span, advice: CUmem_advise, location: CUmemLocation) -> Result<()> {
        // SAFETY: the span is managed memory, and advice changes no content.
        unsafe { cu!(cuMemAdvise_v2(span.start.0, span.len.usize(), advice, location)) }
    }
}

const HOST: CUmemLocation =
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST, id: 0 };

impl ExtraTier for Managed {
    fn is_reachable(&self) -> bool {
        true
    }

    fn total(&self) -> Bytes {
        self.context.device.total
    }

    fn room(&self) -> Result<Bytes> {
        room(&self.context)
    }

    fn get(&self, len: Bytes) -> Result<Option<Addr>> {
        let (_entered, mut start) = (self.context.enter()?, 0);
        let global = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        // SAFETY: the pointer is to a local.
        if !had_memory("cuMemAllocManaged", unsafe {
            answer!(cuMemAllocManaged(&mut start, len.usize(), global))
        })? {
            return Ok(None);
        }
        // Kernels then read what is on the host in place, instead of faulting on each page.
        let span = Span::new(Addr(start), len);
        self.set(span, CUmem_advise::CU_MEM_ADVISE_SET_ACCESSED_BY, self.device())
            .inspect_err(|_| _ = self.put(span))?;
        Ok(Some(span.start))
    }

    fn put(&self, span: Span) -> Result<()> {
        free(&self.context, span)
    }

    fn advise(&self, span: Span, advice: Advice, stream: Stream) -> Result<()> {
        let _entered = self.context.enter()?;
        let location = if advice == Advice::Needed { self.device() } else { HOST };
        self.set(span, CUmem_advise::CU_MEM_ADVISE_SET_PREFERRED_LOCATION, location)?;
        if advice == Advice::Idle {
            return Ok(());
        }
        // SAFETY: the span is managed memory, and a prefetch changes no content.
        unsafe {
            cu!(cuMemPrefetchAsync_v2(span.start.0, span.len.usize(), location, 0, handle(stream)))
        }
    }
}

/// Another GPU's memory. With peer access a copy goes from card to card, and otherwise through the host.
pub(super) struct Peer {
    context: Context,
    is_reachable: bool,
}

impl Peer {
    pub fn open(own: &Context, ordinal: u32) -> Result<Self> {
        let context = Context::new(Device::get(ordinal)?)?;
        let _entered = own.enter()?;
        let is_reachable = own.device.reaches(&context.device)?
            && matches!(
                // SAFETY: both contexts are retained.
                unsafe { answer!(cuCtxEnablePeerAccess(context.raw, 0)) },
                CUresult::CUDA_SUCCESS | CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
            );
        Ok(Self { context, is_reachable })
    }
}

impl ExtraTier for Peer {
    fn is_reachable(&self) -> bool {
        self.is_reachable
    }

    fn total(&self) -> Bytes {
        self.context.device.total
    }

    fn room(&self) -> Result<Bytes> {
        room(&self.context)
    }

    fn get(&self, len: Bytes) -> Result<Option<Addr>> {
        let (_entered, mut start) = (self.context.enter()?, 0);
        // SAFETY: the pointer is to a local.
        let answer = unsafe { answer!(cuMemAlloc_v2(&mut start, len.usize())) };
        Ok(had_memory("cuMemAlloc", answer)?.then_some(Addr(start)))
    }

    fn put(&self, span: Span) -> Result<()> {
        free(&self.context, span)
    }
}
