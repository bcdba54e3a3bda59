//! The driver, its devices, and contexts and events that clean up after themselves.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUcontext, CUdevice, CUevent, CUevent_flags, CUresult, CUstream};
use parking_lot::Mutex;

use crate::backend::{Signal, Stream};
use crate::{Bytes, Error, Result};

const POLL: Duration = Duration::from_micros(50);

/// Calls a driver function, and names it if it fails. The caller supplies the `unsafe` block.
macro_rules! cu {
    ($call:ident($($argument:expr),*)) => {
        cudarc::driver::sys::$call($($argument),*)
            .result()
            .map_err($crate::backend::cuda::driver::failed(stringify!($call)))
    };
}
pub(super) use cu;

pub(super) fn failed(call: &'static str) -> impl Fn(DriverError) -> Error {
    move |error| Error::backend(call, describe(error))
}

fn describe(error: DriverError) -> String {
    let text = error.error_string().unwrap_or_default().to_string_lossy();
    format!("{text} ({:?})", error.0)
}

/// False for "out of memory", which callers can work around.
pub(super) fn had_memory(call: &'static str, answer: CUresult) -> Result<bool> {
    match answer {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(false),
        answer => answer.result().map(|()| true).map_err(failed(call)),
    }
}

pub(super) fn handle(stream: Stream) -> CUstream {
    stream.0 as CUstream
}

/// Starts the driver and counts the GPUs that this process may use.
pub(in crate::backend) fn device_count() -> Result<u32> {
    // SAFETY: this loads NVIDIA's library, if there is one. Without it cudarc would panic.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::NoGpu("NVIDIA's driver (libcuda.so) is not installed".into()));
    }
    let count = result::init().and_then(|()| result::device::get_count());
    count.map(|count| count as u32).map_err(|error| Error::NoGpu(describe(error)))
}

/// One GPU. Looking at it creates no context.
pub(in crate::backend) struct Device {
    pub(super) handle: CUdevice,
    pub(super) ordinal: u32,
    pub name: String,
    pub total: Bytes,
    pub numa_node: Option<u32>,
}

impl Device {
    pub fn get(index: u32) -> Result<Self> {
        let count = device_count()?;
        if index >= count {
            return Err(Error::NoGpu(format!("there is no GPU {index}; {count} are visible")));
        }
        let handle = result::device::get(index as i32).map_err(failed("cuDeviceGet"))?;
        let name = result::device::get_name(handle).map_err(failed("cuDeviceGetName"))?;
        let (mut total, mut bus) = (0, [0 as c_char; 32]);
        // SAFETY: the handle is valid, and the driver ends the text within the length given.
        let bus = unsafe {
            cu!(cuDeviceTotalMem_v2(&mut total, handle))?;
            cu!(cuDeviceGetPCIBusId(bus.as_mut_ptr(), 31, handle))?;
            CStr::from_ptr(bus.as_ptr()).to_string_lossy().to_lowercase()
        };
        let node = std::fs::read_to_string(format!("/sys/bus/pci/devices/{bus}/numa_node"));
        let numa_node = node.ok().and_then(|node| node.trim().parse().ok());
        Ok(Self { handle, ordinal: index, name, total: Bytes(total as u64), numa_node })
    }

    /// Whether it can reach another GPU's memory without the host.
    pub fn reaches(&self, other: &Self) -> Result<bool> {
        let mut can = 0;
        // SAFETY: the handles are valid, and the pointer is to a local.
        unsafe { cu!(cuDeviceCanAccessPeer(&mut can, self.handle, other.handle))? };
        Ok(can != 0)
    }

    /// The other visible GPUs that it [`reaches`](Self::reaches).
    pub fn peers(&self) -> Result<Vec<u32>> {
        let mut peers = Vec::new();
        for ordinal in (0..device_count()?).filter(|&ordinal| ordinal != self.ordinal) {
            if self.reaches(&Self::get(ordinal)?)? {
                peers.push(ordinal);
            }
        }
        Ok(peers)
    }
}

/// A device's primary context, which PyTorch and CUDA's runtime use too.
pub(super) struct Context {
    pub device: Device,
    pub raw: CUcontext,
    spare_events: Mutex<Vec<CUevent>>,
    streams: Mutex<Vec<CUstream>>,
    pub epoch: Instant,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// Keeps a context current on this thread.
pub(super) struct Entered;

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this pops what `Context::enter` pushed.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

impl Context {
    pub fn new(device: Device) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the handle is valid.
        unsafe { cu!(cuDevicePrimaryCtxRetain(&mut raw, device.handle))? };
        let (spare_events, streams) = Default::default();
        Ok(Self { device, raw, spare_events, streams, epoch: Instant::now() })
    }

    /// Frees arrive on any thread, where another context or none may be current.
    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: the context is retained.
        unsafe { cu!(cuCtxPushCurrent_v2(self.raw)).map(|()| Entered) }
    }

    pub fn create_stream(&self) -> Result<Stream> {
        let _entered = self.enter()?;
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking)
            .map_err(failed("cuStreamCreate"))?;
        self.streams.lock().push(stream);
        Ok(Stream(stream as u64))
    }

    pub fn record(self: &Arc<Self>, stream: Stream) -> Result<CudaEvent> {
        let _entered = self.enter()?;
        let mut raw = self.spare_events.lock().pop().unwrap_or(null_mut());
        if raw.is_null() {
            // SAFETY: the context is current.
            unsafe { cu!(cuEventCreate(&mut raw, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))? };
        }
        let event = CudaEvent { raw, context: self.clone() };
        // SAFETY: the event and the stream belong to the current context.
        unsafe { cu!(cuEventRecord(raw, handle(stream)))? };
        Ok(event)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: each event holds the context, so all are spare by now, and nobody has a stream.
        unsafe {
            for &event in self.spare_events.get_mut().iter() {
                sys::cuEventDestroy_v2(event);
            }
            for &stream in self.streams.get_mut().iter() {
                sys::cuStreamDestroy_v2(stream);
            }
            sys::cuDevicePrimaryCtxRelease_v2(self.device.handle);
        }
    }
}

pub(super) struct CudaEvent {
    raw: CUevent,

    context: Arc<Context>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaEvent {}
// SAFETY: as above.
unsafe impl Sync for CudaEvent {}

impl Signal for CudaEvent {
    fn hold_back(&self, stream: Stream) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the event and the stream belong to the current context.
        unsafe { cu!(cuStreamWaitEvent(handle(stream), self.raw, 0)) }
    }

    fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { sys::cuEventQuery(self.raw) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            answer => answer.result().map(|()| true).map_err(failed("cuEventQuery")),
        }
    }

    fn synchronize(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is alive.
        unsafe { cu!(cuEventSynchronize(self.raw)) }
    }

    /// It polls, since a thread that waits in the driver holds up those that queue work.
    fn observe(&self) -> Result<Duration> {
        let _entered = self.context.enter()?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local. Otherwise a query would end another thread's capture.
        unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut mode))? };
        while !self.is_done()? {
            std::thread::sleep(POLL);
        }
        Ok(self.context.epoch.elapsed())
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // Recording it again does not disturb the streams that already wait for it.
        self.context.spare_events.lock().push(self.raw);
    }
}
