//! Copies compressed chunks to the GPU, and expands them with the kernel of `kernels/expand.cu`.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUDA_MEMCPY2D, CUfunction, CUmemorytype, CUmodule};

use super::driver::{Context, handle};
use super::library::{answer, cu};
use crate::backend::codec::{CHUNK, KEPT};
use crate::units::Span;
use crate::{Addr, Result, Stream};

const PTX: &str = concat!(include_str!("../../../kernels/expand.ptx"), "\0");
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

pub(super) struct Expander {
    context: Arc<Context>,
    module: CUmodule,
    kernel: CUfunction,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Expander {}

impl Expander {
    pub fn load(context: Arc<Context>) -> Result<Self> {
        let (_entered, mut module, mut kernel) = (context.enter()?, null_mut(), null_mut());
        // SAFETY: the texts end in NUL, and the other pointers are to locals.
        unsafe {
            cu!(cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            cu!(cuModuleGetFunction(&mut kernel, module, c"expand".as_ptr()))?;
        }
        Ok(Self { context, module, kernel })
    }

    pub fn launch(&self, Span { start: Addr(mut start), len }: Span, stream: Stream) -> Result<()> {
        let (_entered, mut parameter) = (self.context.enter()?, (&raw mut start).cast::<c_void>());
        let (kernel, chunks, stream) = (self.kernel, (len.0 / CHUNK.0) as u32, handle(stream));
        let (parameters, extra) = (&raw mut parameter, null_mut());
        // SAFETY: the kernel takes one address, and each thread block stays within its chunk.
        unsafe {
            cu!(cuLaunchKernel(kernel, chunks, 1, 1, THREADS, 1, 1, 0, stream, parameters, extra))
        }
    }
}

impl Drop for Expander {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the module is ours, and the call waits for the GPU.
            unsafe { answer!(cuModuleUnload(self.module)) };
        }
    }
}
