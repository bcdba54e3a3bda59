//! The driver, its devices, and contexts and events that clean up after themselves.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use cudarc::driver::sys::{self, CUcontext, CUdevice, CUevent, CUevent_flags, CUresult, CUstream};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::library::{CudaVersion, answer, check, cu, describe};
use crate::backend::Signal;
use crate::{Bytes, Error, Result, Stream};

const POLL: Duration = Duration::from_micros(50);

pub(super) fn handle(stream: Stream) -> CUstream {
    stream.raw() as CUstream
}

/// Starts the driver and counts the GPUs that this process may use.
pub(in crate::backend) fn device_count() -> Result<u32> {
    let (_, mut count) = (CudaVersion::of_driver()?, 0);
    // SAFETY: the pointer is to a local.
    unsafe {
        match answer!(cuInit(0)) {
            CUresult::CUDA_SUCCESS => cu!(cuDeviceGetCount(&mut count)).map(|()| count as u32),
            error => Err(Error::NoGpu(describe(error))),
        }
    }
}

/// Refuses a card whose compute capability is too low for the PTX in `kernels/`.
pub(crate) fn check_capability(name: &str, (major, minor): (i32, i32)) -> Result<()> {
    if major >= 7 {
        return Ok(());
    }
    Err(Error::Config(format!(
        "{name} has compute capability {major}.{minor}, and halomem needs 7.0 (Volta) or later"
    )))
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
        let (mut handle, mut total) = (0, 0);
        let (mut name, mut bus) = ([0 as c_char; 256], [0 as c_char; 32]);
        // SAFETY: the pointers are to locals, and the driver ends each text within the length given.
        let (name, bus) = unsafe {
            cu!(cuDeviceGet(&mut handle, index as i32))?;
            cu!(cuDeviceGetName(name.as_mut_ptr(), 255, handle))?;
            cu!(cuDeviceTotalMem_v2(&mut total, handle))?;
            cu!(cuDeviceGetPCIBusId(bus.as_mut_ptr(), 31, handle))?;
            let text = |text: &[c_char]| CStr::from_ptr(text.as_ptr()).to_string_lossy();
            (text(&name).into_owned(), text(&bus).to_lowercase())
        };
        let node = std::fs::read_to_string(format!("/sys/bus/pci/devices/{bus}/numa_node"));
        let numa_node = node.ok().and_then(|node| node.trim().parse().ok());
        Ok(Self { handle, ordinal: index, name, total: Bytes(total as u64), numa_node })
    }

    pub(super) fn attribute(&self, attribute: Attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the handle is valid, and the pointer is to a local.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, self.handle)) }.map(|()| value)
    }

    /// The speed of the card's memory in bytes a second. It is two thirds of the bus's peak, which is about
    /// what PyTorch's kernels reach.
    pub(super) fn memory_speed(&self) -> Result<f64> {
        let kilohertz = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
        let bits = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?;
        let bus = f64::from(kilohertz) * 2e3 * f64::from(bits) / 8.0;
        // Some drivers give no clock.
        Ok((bus * 2.0 / 3.0).max(100e9))
    }

    /// Refuses a card that halomem can't work on.
    pub(super) fn check(&self) -> Result<()> {
        let major = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        check_capability(&self.name, (major, minor))?;
        match self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? {
            0 => Err(Error::Config(format!(
                "{} lacks CUDA's virtual memory management, which halomem needs",
                self.name
            ))),
            _ => Ok(()),
        }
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
    /// The contexts of the other GPUs whose streams have used this one's memory, by ordinal.
    others: Mutex<FxHashMap<u32, Arc<Context>>>,
    pub epoch: Instant,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// Keeps a context current on this thread.
pub(super) struct Entered {
    has_pushed: bool,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.has_pushed {
            // SAFETY: this pops what `Context::enter` pushed.
            unsafe { answer!(cuCtxPopCurrent_v2(&mut null_mut())) };
        }
    }
}

impl Context {
    pub fn new(device: Device) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the handle is valid.
        unsafe { cu!(cuDevicePrimaryCtxRetain(&mut raw, device.handle))? };
        let (spare_events, streams, others) = Default::default();
        Ok(Self { device, raw, spare_events, streams, others, epoch: Instant::now() })
    }

    /// The context of the GPU with this ordinal.
    pub fn other(&self, ordinal: u32) -> Result<Arc<Self>> {
        let mut others = self.others.lock();
        if let Some(context) = others.get(&ordinal) {
            return Ok(context.clone());
        }
        let context = Arc::new(Self::new(Device::get(ordinal)?)?);
        Ok(others.entry(ordinal).or_insert(context).clone())
    }

    /// Makes the context current. Frees arrive on any thread, where another context or none may be.
    pub fn enter(&self) -> Result<Entered> {
        let mut current = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuCtxGetCurrent(&mut current))? };
        if current != self.raw {
            // SAFETY: the context is retained.
            unsafe { cu!(cuCtxPushCurrent_v2(self.raw))? };
        }
        Ok(Entered { has_pushed: current != self.raw })
    }

    pub fn create_stream(&self) -> Result<Stream> {
        let (_entered, mut stream) = (self.enter()?, null_mut());
        let non_blocking = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current, and the pointer is to a local.
        unsafe { cu!(cuStreamCreate(&mut stream, non_blocking))? };
        self.streams.lock().push(stream);
        Ok(Stream(stream as u64))
    }

    /// Waits for all work on the device.
    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the context is current.
        unsafe { cu!(cuCtxSynchronize()) }
    }

    /// Records an event on one of this context's streams, for the backend whose context is `home`.
    pub fn record(self: &Arc<Self>, stream: Stream, home: &Arc<Self>) -> Result<CudaEvent> {
        let _entered = self.enter()?;
        let event = self.new_event(home)?;
        // SAFETY: the event and the stream belong to the current context.
        unsafe { cu!(cuEventRecord(event.raw, handle(stream)))? };
        Ok(event)
    }

    /// As `record`, but after the work on all of the context's streams. Before CUDA 12.5 this blocks until
    /// that work is done.
    pub fn record_all(self: &Arc<Self>, home: &Arc<Self>) -> Result<CudaEvent> {
        let _entered = self.enter()?;
        let event = self.new_event(home)?;
        // SAFETY: the event belongs to this context.
        match unsafe { answer!(cuCtxRecordEvent(self.raw, event.raw)) } {
            CUresult::CUDA_SUCCESS => Ok(event),
            _ => self.synchronize().and_then(|()| self.record(Stream::DEFAULT, home)),
        }
    }

    /// The context must be current.
    fn new_event(self: &Arc<Self>, home: &Arc<Self>) -> Result<CudaEvent> {
        let mut raw = self.spare_events.lock().pop().unwrap_or(null_mut());
        if raw.is_null() {
            // SAFETY: the pointer is to a local.
            unsafe { cu!(cuEventCreate(&mut raw, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))? };
        }
        Ok(CudaEvent { raw, context: self.clone(), home: home.clone() })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: each live event holds the context, so only spare events are left, and no stream is in
        // use.
        unsafe {
            for &event in self.spare_events.get_mut().iter() {
                answer!(cuEventDestroy_v2(event));
            }
            for &stream in self.streams.get_mut().iter() {
                answer!(cuStreamDestroy_v2(stream));
            }
            answer!(cuDevicePrimaryCtxRelease_v2(self.device.handle));
        }
    }
}

pub(super) struct CudaEvent {
    raw: CUevent,
    context: Arc<Context>,
    /// The backend's own context, to which a `Stream` belongs unless it names another GPU.
    home: Arc<Context>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaEvent {}
// SAFETY: as above.
unsafe impl Sync for CudaEvent {}

impl Signal for CudaEvent {
    fn hold_back(&self, stream: Stream) -> Result<()> {
        // Every GPU's default stream has the same handle, so the stream's context must be current.
        let other = stream.other_gpu().map(|ordinal| self.home.other(ordinal)).transpose()?;
        let _entered = other.as_ref().unwrap_or(&self.home).enter()?;
        // SAFETY: the stream belongs to the current context, and may wait for any context's event.
        unsafe { cu!(cuStreamWaitEvent(handle(stream), self.raw, 0)) }
    }

    fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { answer!(cuEventQuery(self.raw)) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            answer => check("cuEventQuery", answer).map(|()| true),
        }
    }

    fn synchronize(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is alive.
        unsafe { cu!(cuEventSynchronize(self.raw)) }
    }

    /// Polls the event, since a thread that waits in the driver holds up those that queue work.
    fn observe(&self) -> Result<Duration> {
        let _entered = self.context.enter()?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local. Without relaxed mode, a query would break another thread's
        // capture.
        unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut mode))? };
        while !self.is_done()? {
            std::thread::sleep(POLL);
        }
        Ok(self.home.epoch.elapsed())
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // Recording it again does not disturb the streams that already wait for it.
        self.context.spare_events.lock().push(self.raw);
    }
}
