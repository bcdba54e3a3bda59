//! Fingerprints and copies on the GPU, by the kernels of `kernels/fingerprint.cu`.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUmodule};
use parking_lot::Mutex;

use super::driver::{Context, handle};
use super::library::{answer, cu};
use crate::backend::Fingerprint;
use crate::units::Span;
use crate::{Addr, Result, Stream};

const PTX: &str = concat!(include_str!("../../../kernels/fingerprint.ptx"), "\0");
const THREADS: u64 = 512;
/// The most thread blocks in a launch: enough to fill a large GPU twice over.
const MOST_BLOCKS: u64 = 1056;
/// The kernels work on pairs of 64-bit words. A fingerprint's slot is one pair: its stored checksum, and
/// the current one.
const PAIR: u64 = 16;
const SLOTS_PER_SLAB: u64 = 1 << 14;

pub(super) struct Kernels {
    context: Arc<Context>,
    module: CUmodule,
    fingerprint: CUfunction,
    copy_if_changed: CUfunction,
    copy_bytes: CUfunction,
    slots: Mutex<Slots>,
}

#[derive(Default)]
struct Slots {
    slabs: Vec<u64>,
    spare: Vec<u64>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Kernels {}
// SAFETY: as above.
unsafe impl Sync for Kernels {}

impl Kernels {
    pub fn load(context: Arc<Context>) -> Result<Self> {
        let _entered = context.enter()?;
        let mut module = null_mut();
        let [mut fingerprint, mut copy_if_changed, mut copy_bytes] = [null_mut(); 3];
        // SAFETY: the texts end in NUL, and the other pointers are to locals.
        unsafe {
            cu!(cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            cu!(cuModuleGetFunction(&mut fingerprint, module, c"fingerprint".as_ptr()))?;
            cu!(cuModuleGetFunction(&mut copy_if_changed, module, c"copy_if_changed".as_ptr()))?;
            cu!(cuModuleGetFunction(&mut copy_bytes, module, c"copy_bytes".as_ptr()))?;
        }
        let slots = Mutex::default();
        Ok(Self { context, module, fingerprint, copy_if_changed, copy_bytes, slots })
    }

    pub fn copy(&self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        let _entered = self.context.enter()?;
        self.launch(self.copy_bytes, from, [from.len.0, to.0, 0], stream)
    }

    pub fn new_fingerprint(self: &Arc<Self>) -> Result<Box<dyn Fingerprint>> {
        let mut slots = self.slots.lock();
        loop {
            if let Some(slot) = slots.spare.pop() {
                return Ok(Box::new(GpuFingerprint { kernels: self.clone(), slot }));
            }
            let (_entered, mut slab) = (self.context.enter()?, 0);
            // SAFETY: the pointer is to a local.
            unsafe { cu!(cuMemAlloc_v2(&mut slab, (SLOTS_PER_SLAB * PAIR) as usize))? };
            slots.slabs.push(slab);
            slots.spare.extend((0..SLOTS_PER_SLAB).map(|index| slab + index * PAIR));
        }
    }

    /// Launches a kernel over `span`, whose parameters are the span's start and `rest`.
    fn launch(&self, kernel: CUfunction, span: Span, rest: [u64; 3], stream: Stream) -> Result<()> {
        let blocks = span.len.0.div_ceil(PAIR * THREADS).clamp(1, MOST_BLOCKS) as u32;
        let mut values = [span.start.0, rest[0], rest[1], rest[2]];
        let mut parameters = values.each_mut().map(|value| (value as *mut u64).cast::<c_void>());
        let (parameters, threads) = (parameters.as_mut_ptr(), THREADS as u32);
        // SAFETY: each kernel takes at most four 64-bit parameters, and stays within the span.
        unsafe {
            cu!(cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                handle(stream),
                parameters,
                null_mut()
            ))
        }
    }

    fn sum(&self, span: Span, into: u64, stream: Stream) -> Result<()> {
        // SAFETY: `into` is one word of a slot.
        unsafe { cu!(cuMemsetD8Async(into, 0, 8, handle(stream)))? };
        self.launch(self.fingerprint, span, [span.len.0 / PAIR, into, 0], stream)
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        let Ok(_entered) = self.context.enter() else { return };
        // SAFETY: each fingerprint holds the kernels, so none is left. Both calls wait for the GPU.
        unsafe {
            for &slab in &self.slots.get_mut().slabs {
                answer!(cuMemFree_v2(slab));
            }
            answer!(cuModuleUnload(self.module));
        }
    }
}

struct GpuFingerprint {
    kernels: Arc<Kernels>,
    slot: u64,
}

impl Fingerprint for GpuFingerprint {
    fn take(&mut self, of: Span, stream: Stream) -> Result<()> {
        let _entered = self.kernels.context.enter()?;
        self.kernels.sum(of, self.slot, stream)
    }

    fn copy_if_changed(&mut self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        let _entered = self.kernels.context.enter()?;
        self.kernels.sum(from, self.slot + 8, stream)?;
        let rest = [from.len.0 / PAIR, self.slot, to.0];
        self.kernels.launch(self.kernels.copy_if_changed, from, rest, stream)
    }
}

impl Drop for GpuFingerprint {
    fn drop(&mut self) {
        // A late write to the slot can only make its next user see a change, and copy.
        self.kernels.slots.lock().spare.push(self.slot);
    }
}
