//! NVIDIA's driver library, and calls into it.
//!
//! cudarc supplies the types and the signatures. Its own loader is not used, because it prefers
//! `libcuda.so`, which can be the toolkit's stub, and panics when a driver lacks a function.

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;

use cudarc::driver::sys::CUresult;
use libloading::Library;

use crate::{Error, Result};

/// The CUDA release of the oldest driver that can load the PTX in `kernels/`.
const OLDEST_DRIVER: CudaVersion = CudaVersion(12010);

/// Calls a driver function and gives its answer, which is "not found" if the driver lacks it.
/// The caller supplies the `unsafe` block.
macro_rules! answer {
    (@type $argument:expr) => { _ };
    ($call:ident($($argument:expr),*)) => {{
        use $crate::backend::cuda::library::{self, DriverFunction};
        static ADDRESS: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        let declared: unsafe fn($(library::answer!(@type $argument)),*) -> _ =
            cudarc::driver::sys::$call;
        match *ADDRESS.get_or_init(|| library::find(stringify!($call))) {
            Some(address) => declared.at(address)($($argument),*),
            None => cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_FOUND,
        }
    }};
}
pub(super) use answer;

/// Like [`answer`], with an error that names the function if it fails.
macro_rules! cu {
    ($call:ident($($argument:expr),*)) => {
        $crate::backend::cuda::library::check(
            stringify!($call),
            $crate::backend::cuda::library::answer!($call($($argument),*)),
        )
    };
}
pub(super) use cu;

/// The type of a function that cudarc declares.
pub(super) trait DriverFunction {
    type InC;
    /// # Safety
    /// `address` is that of a C function with these parameters.
    unsafe fn at(self, address: usize) -> Self::InC;
}

macro_rules! signatures {
    () => { signatures!(@one); };
    ($first:ident $($rest:ident)*) => {
        signatures!(@one $first $($rest)*);
        signatures!($($rest)*);
    };
    (@one $($parameter:ident)*) => {
        impl<$($parameter),*> DriverFunction for unsafe fn($($parameter),*) -> CUresult {
            type InC = unsafe extern "C" fn($($parameter),*) -> CUresult;
            unsafe fn at(self, address: usize) -> Self::InC {
                // SAFETY: the caller vouches for the address.
                unsafe { std::mem::transmute::<usize, Self::InC>(address) }
            }
        }
    };
}
signatures!(A B C D E F G H I J K);

fn library() -> Option<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: loading NVIDIA's library starts nothing.
    LIBRARY.get_or_init(|| unsafe { Library::new("libcuda.so.1") }.ok()).as_ref()
}

pub(super) fn find(name: &str) -> Option<usize> {
    // SAFETY: only the address is taken.
    unsafe { library()?.get::<*const ()>(name.as_bytes()) }.ok().map(|symbol| *symbol as usize)
}

pub(super) fn check(call: &'static str, answer: CUresult) -> Result<()> {
    match answer {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::backend(call, describe(answer))),
    }
}

/// As `check`, but gives false for "out of memory", which callers can work around.
pub(super) fn had_memory(call: &'static str, answer: CUresult) -> Result<bool> {
    match answer {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(false),
        answer => check(call, answer).map(|()| true),
    }
}

pub(super) fn describe(error: CUresult) -> String {
    let mut text = std::ptr::null();
    // SAFETY: the pointer is to a local, which stays null or comes to point at a static string.
    let text = unsafe {
        answer!(cuGetErrorString(error, &mut text));
        if text.is_null() { c"" } else { CStr::from_ptr(text) }
    };
    format!("{} ({error:?})", text.to_string_lossy())
}

/// A release of CUDA, as the driver numbers them: 12020 is 12.2.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct CudaVersion(pub c_int);

impl CudaVersion {
    /// The newest release that the driver supports. Asking does not start CUDA.
    pub fn of_driver() -> Result<Self> {
        let missing = || Error::NoGpu("NVIDIA's driver (libcuda.so.1) is not installed".into());
        let (_, mut release) = (library().ok_or_else(missing)?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuDriverGetVersion(&mut release)) }.map(|()| Self(release))
    }

    /// Refuses a driver that is older than this release, which `feature` needs.
    pub fn is_needed_by(self, feature: &str) -> Result<()> {
        match Self::of_driver()? {
            found if found >= self => Ok(()),
            found => Err(Error::Config(format!(
                "NVIDIA's driver here supports CUDA {found}, and {feature} needs {self} or later; \
                 update the driver"
            ))),
        }
    }
}

impl std::fmt::Display for CudaVersion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.0 / 1000, self.0 % 1000 / 10)
    }
}

/// Refuses a driver that is missing or too old, without starting CUDA.
pub(crate) fn check_driver() -> Result<()> {
    OLDEST_DRIVER.is_needed_by("halomem")
}
