//! Copies compressed chunks to the GPU, and expands them with the kernel of `kernels/expand.cu`.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUDA_MEMCPY2D, CUmemorytype};

use super::driver::{Context, handle};
use super::library::cu;
use super::module::{Kernel, Module, ptx};
use crate::backend::codec::{CHUNK, KEPT};
use crate::units::Span;
use crate::{Addr, Result, Stream};

const PTX: &CStr = ptx!("expand.ptx");
const THREADS: u32 = 512;

/// Copies the kept part of each chunk, as the rows of a matrix.
pub(super) fn copy_kept(context: &Context, from: Span, to: Addr, stream: Stream) -> Result<()> {
    let (_entered, unified) = (context.enter()?, CUmemorytype::CU_MEMORYTYPE_UNIFIED);
    let copy = CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: unified,
        srcHost: null_mut(),
        srcDevice: from.start.0,
        srcArray: null_mut(),
        srcPitch: CHUNK.usize(),
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: unified,
        dstHost: null_mut(),
        dstDevice: to.0,
        dstArray: null_mut(),
        dstPitch: CHUNK.usize(),
        WidthInBytes: KEPT.usize(),
        Height: from.len.usize() / CHUNK.usize(),
    };
    // SAFETY: by the backend's contract both ranges stay mapped until the copy is done.
    unsafe { cu!(cuMemcpy2DAsync_v2(&copy, handle(stream))) }
}

pub(super) struct Expander(Kernel);

impl Expander {
    pub fn load(context: &Arc<Context>) -> Result<Self> {
        Module::load(context, PTX)?.kernel(c"expand").map(Self)
    }

    pub fn launch(&self, span: Span, stream: Stream) -> Result<()> {
        let chunks = (span.len.0 / CHUNK.0) as u32;
        // SAFETY: the kernel takes one address, and each thread block stays within its chunk.
        unsafe { self.0.launch((chunks, THREADS), [&[span.start.0]], stream) }
    }
}
