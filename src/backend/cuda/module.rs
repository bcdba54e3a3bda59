//! Loads the PTX of `kernels/` into a context, and launches its kernels.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUmodule};

use super::driver::{Context, handle};
use super::library::{answer, cu};
use crate::{Result, Stream};

/// The PTX of a file in `kernels/`, as the C string that the driver takes.
macro_rules! ptx {
    ($file:literal) => {
        match std::ffi::CStr::from_bytes_with_nul(
            concat!(include_str!(concat!("../../../kernels/", $file)), "\0").as_bytes(),
        ) {
            Ok(text) => text,
            Err(_) => panic!("the PTX holds a zero byte"),
        }
    };
}
pub(super) use ptx;

/// Loaded PTX. It is unloaded when this and all of its kernels are gone.
pub(super) struct Module {
    context: Arc<Context>,
    handle: CUmodule,
}

pub(super) struct Kernel {
    module: Arc<Module>,
    handle: CUfunction,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}
// SAFETY: as above.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Module {
    /// Loading may wait for the kernels that are running on the device.
    pub fn load(context: &Arc<Context>, ptx: &CStr) -> Result<Arc<Self>> {
        let (_entered, mut handle) = (context.enter()?, null_mut());
        // SAFETY: the text ends in NUL, and the other pointer is to a local.
        unsafe { cu!(cuModuleLoadData(&mut handle, ptx.as_ptr().cast()))? };
        Ok(Arc::new(Self { context: context.clone(), handle }))
    }

    pub fn kernel(self: &Arc<Self>, name: &CStr) -> Result<Kernel> {
        let (_entered, mut handle) = (self.context.enter()?, null_mut());
        // SAFETY: the module is loaded, the name ends in NUL, and the other pointer is to a local.
        unsafe { cu!(cuModuleGetFunction(&mut handle, self.handle, name.as_ptr()))? };
        Ok(Kernel { module: self.clone(), handle })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let Ok(_entered) = self.context.enter() else { return };
        // SAFETY: no `Kernel` is left, and the call waits for those that are running.
        unsafe { answer!(cuModuleUnload(self.handle)) };
    }
}

impl Kernel {
    /// Launches `blocks` thread blocks of `threads` threads. Each parameter is given as its 64-bit words.
    ///
    /// # Safety
    /// `parameters` begins with those that the kernel declares, and the memory that they make it use stays
    /// mapped until it has run.
    pub unsafe fn launch<const N: usize>(
        &self,
        (blocks, threads): (u32, u32),
        parameters: [&[u64]; N],
        stream: Stream,
    ) -> Result<()> {
        let _entered = self.module.context.enter()?;
        let mut pointers = parameters.map(|words| words.as_ptr().cast_mut().cast::<c_void>());
        let (kernel, stream, values) = (self.handle, handle(stream), pointers.as_mut_ptr());
        // SAFETY: the driver only reads the parameters, and the caller vouches for them.
        unsafe {
            cu!(cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, values, null_mut()))
        }
    }
}
