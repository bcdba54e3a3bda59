//! Fingerprints and copies on the GPU, by the kernels of `kernels/fingerprint.cu`.

use std::ffi::CStr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::driver::{Context, handle};
use super::library::{answer, cu};
use super::module::{Kernel, Module, ptx};
use crate::backend::Fingerprint;
use crate::units::Span;
use crate::{Addr, Result, Stream};

const PTX: &CStr = ptx!("fingerprint.ptx");
const THREADS: u64 = 512;
/// The most thread blocks in a launch: enough to fill a large GPU twice over.
const MOST_BLOCKS: u64 = 1056;
/// The kernels work on pairs of 64-bit words. A fingerprint's slot is one pair: its stored checksum, and
/// the current one.
const PAIR: u64 = 16;
const SLOTS_PER_SLAB: u64 = 1 << 14;

pub(super) struct Kernels {
    context: Arc<Context>,
    fingerprint: Kernel,
    copy_if_changed: Kernel,
    copy_bytes: Kernel,
    slots: Mutex<Slots>,
}

#[derive(Default)]
struct Slots {
    slabs: Vec<u64>,
    spare: Vec<u64>,
}

/// Launches a kernel over `span`, whose parameters are the span's start and `rest`.
fn launch(kernel: &Kernel, span: Span, rest: [u64; 3], stream: Stream) -> Result<()> {
    let blocks = span.len.0.div_ceil(PAIR * THREADS).clamp(1, MOST_BLOCKS) as u32;
    let parameters = [span.start.0, rest[0], rest[1], rest[2]];
    let parameters = parameters.each_ref().map(std::slice::from_ref);
    // SAFETY: each kernel takes at most four 64-bit parameters, and stays within the span.
    unsafe { kernel.launch((blocks, THREADS as u32), parameters, stream) }
}

impl Kernels {
    pub fn load(context: Arc<Context>) -> Result<Self> {
        let module = Module::load(&context, PTX)?;
        Ok(Self {
            context,
            fingerprint: module.kernel(c"fingerprint")?,
            copy_if_changed: module.kernel(c"copy_if_changed")?,
            copy_bytes: module.kernel(c"copy_bytes")?,
            slots: Mutex::default(),
        })
    }

    pub fn copy(&self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        launch(&self.copy_bytes, from, [from.len.0, to.0, 0], stream)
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

    fn sum(&self, span: Span, into: u64, stream: Stream) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: `into` is one word of a slot.
        unsafe { cu!(cuMemsetD8Async(into, 0, 8, handle(stream)))? };
        launch(&self.fingerprint, span, [span.len.0 / PAIR, into, 0], stream)
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        let Ok(_entered) = self.context.enter() else { return };
        for &slab in &self.slots.get_mut().slabs {
            // SAFETY: each fingerprint holds the kernels, so none is left. The call waits for the GPU.
            unsafe { answer!(cuMemFree_v2(slab)) };
        }
    }
}

struct GpuFingerprint {
    kernels: Arc<Kernels>,
    slot: u64,
}

impl Fingerprint for GpuFingerprint {
    fn take(&mut self, of: Span, stream: Stream) -> Result<()> {
        self.kernels.sum(of, self.slot, stream)
    }

    fn copy_if_changed(&mut self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        self.kernels.sum(from, self.slot + 8, stream)?;
        let rest = [from.len.0 / PAIR, self.slot, to.0];
        launch(&self.kernels.copy_if_changed, from, rest, stream)
    }
}

impl Drop for GpuFingerprint {
    fn drop(&mut self) {
        // A late write to the slot can only make its next user see a change, and copy.
        self.kernels.slots.lock().spare.push(self.slot);
    }
}
