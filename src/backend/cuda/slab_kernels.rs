//! Launches the kernels of `kernels/syncmalloc.cu`.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUmodule};

use super::driver::{Context, handle};
use super::library::{answer, cu};
use crate::backend::{SlabKernel, SlabKernels};
use crate::{Addr, Result, Stream};

const PTX: &str = concat!(include_str!("../../../kernels/syncmalloc.ptx"), "\0");
const SWEEPERS: u32 = 512;

pub(super) struct CudaSlabKernels {
    context: Arc<Context>,
    module: CUmodule,
    free_block: CUfunction,
    close_shards: CUfunction,
    return_reserve: CUfunction,
    recall_spares: CUfunction,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaSlabKernels {}
// SAFETY: as above.
unsafe impl Sync for CudaSlabKernels {}

impl CudaSlabKernels {
    /// Loads the kernels. That may wait for the device,
    /// so it is done before any kernel can wait for the host.
    pub fn load(context: Arc<Context>) -> Result<Self> {
        let (_entered, mut module) = (context.enter()?, null_mut());
        let [mut free_block, mut close_shards, mut return_reserve, mut recall_spares] =
            [null_mut(); 4];
        // SAFETY: the texts end in NUL, and the other pointers are to locals.
        unsafe {
            cu!(cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            cu!(cuModuleGetFunction(&mut free_block, module, c"free_block".as_ptr()))?;
            cu!(cuModuleGetFunction(&mut close_shards, module, c"close_shards".as_ptr()))?;
            cu!(cuModuleGetFunction(&mut return_reserve, module, c"return_reserve".as_ptr()))?;
            cu!(cuModuleGetFunction(&mut recall_spares, module, c"recall_spares".as_ptr()))?;
        }
        Ok(Self { context, module, free_block, close_shards, return_reserve, recall_spares })
    }
}

impl SlabKernels for CudaSlabKernels {
    fn launch(&self, which: SlabKernel, mut heap: [u64; 8], stream: Stream) -> Result<()> {
        let _entered = self.context.enter()?;
        let mut run = |kernel, threads, Addr(mut block)| {
            let mut parameters: [*mut c_void; 2] =
                [(&raw mut heap).cast(), (&raw mut block).cast()];
            let (parameters, stream) = (parameters.as_mut_ptr(), handle(stream));
            // SAFETY: each kernel takes the handle, and one takes an address, which it checks.
            unsafe {
                cu!(cuLaunchKernel(
                    kernel,
                    1,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    stream,
                    parameters,
                    null_mut()
                ))
            }
        };
        match which {
            SlabKernel::Free(block) => run(self.free_block, 1, block),
            SlabKernel::Sweep => {
                run(self.close_shards, SWEEPERS, Addr(0))?;
                run(self.return_reserve, SWEEPERS, Addr(0))?;
                run(self.recall_spares, SWEEPERS, Addr(0))
            }
            SlabKernel::RecallSpares => run(self.recall_spares, SWEEPERS, Addr(0)),
        }
    }

    fn wait_for_device(&self) -> Result<()> {
        self.context.synchronize()
    }
}

impl Drop for CudaSlabKernels {
    fn drop(&mut self) {
        let Ok(_entered) = self.context.enter() else { return };
        // SAFETY: the module is loaded, and the call waits for its kernels.
        unsafe { answer!(cuModuleUnload(self.module)) };
    }
}
