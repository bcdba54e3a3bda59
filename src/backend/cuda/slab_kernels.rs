//! Launches the kernels of `kernels/syncmalloc.cu`.

use std::ffi::CStr;
use std::sync::Arc;

use super::driver::Context;
use super::module::{Kernel, Module, ptx};
use crate::backend::{SlabKernel, SlabKernels};
use crate::{Addr, Result, Stream};

const PTX: &CStr = ptx!("syncmalloc.ptx");
const SWEEPERS: u32 = 512;

pub(super) struct CudaSlabKernels {
    context: Arc<Context>,
    free_block: Kernel,
    close_shards: Kernel,
    return_reserve: Kernel,
    recall_spares: Kernel,
}

impl CudaSlabKernels {
    /// Loading may wait for the device, so call this before any kernel can wait for the host.
    pub fn load(context: Arc<Context>) -> Result<Self> {
        let module = Module::load(&context, PTX)?;
        Ok(Self {
            context,
            free_block: module.kernel(c"free_block")?,
            close_shards: module.kernel(c"close_shards")?,
            return_reserve: module.kernel(c"return_reserve")?,
            recall_spares: module.kernel(c"recall_spares")?,
        })
    }
}

impl SlabKernels for CudaSlabKernels {
    fn launch(&self, which: SlabKernel, heap: [u64; 8], stream: Stream) -> Result<()> {
        let run = |kernel: &Kernel, threads, Addr(block)| {
            // SAFETY: each kernel takes the handle, and one takes an address, which it checks.
            unsafe { kernel.launch((1, threads), [&heap, &[block]], stream) }
        };
        match which {
            SlabKernel::Free(block) => run(&self.free_block, 1, block),
            SlabKernel::Sweep => {
                run(&self.close_shards, SWEEPERS, Addr(0))?;
                run(&self.return_reserve, SWEEPERS, Addr(0))?;
                run(&self.recall_spares, SWEEPERS, Addr(0))
            }
            SlabKernel::RecallSpares => run(&self.recall_spares, SWEEPERS, Addr(0)),
        }
    }

    fn wait_for_device(&self) -> Result<()> {
        self.context.synchronize()
    }
}
