//! Getting spare slabs back, with this thread in the place of the device. `tests/kernels` has the real one.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;

use super::*;
use crate::policy::Registry;
use crate::{Config, Sim, SimSpec, Tier};

/// A fake device that keeps every slab as a spare, and sends them back when it is asked to.
#[derive(Default)]
struct Device {
    spares: Mutex<Vec<u64>>,
    boxes_used: AtomicU64,
    recalls: AtomicU64,
}

impl SlabKernels for Device {
    fn launch(&self, which: SlabKernel, handle: [u64; 8], _stream: Stream) -> Result<()> {
        assert!(matches!(which, SlabKernel::RecallSpares));
        self.recalls.fetch_add(1, Ordering::Relaxed);
        for offset in self.spares.lock().drain(..) {
            let index = self.boxes_used.fetch_add(1, Ordering::Relaxed) as usize;
            // SAFETY: the handle ends with the address of the boxes, which outlive a launch.
            let request = unsafe { &*(handle[7] as *const AtomicU64).add(index) };
            request.store(1 << 56 | ring::GIVE_SLAB << 52 | offset, Ordering::Release);
        }
        Ok(())
    }

    fn wait_for_device(&self) -> Result<()> {
        Ok(())
    }
}

/// A heap whose tables and spares take all of a budget of 16 MiB.
fn full_of_spares() -> (Arc<Runtime>, KernelHeap, Arc<Device>) {
    let sim = Sim::new(SimSpec { fast: Bytes::mib(64), slow: Bytes::mib(64), link: Bytes::gib(1) });
    let config = Config::parse("[tiers.device]\nbudget = '16MiB'\npage_size = '1MiB'", "test");
    let runtime =
        Arc::new(Runtime::simulated(&config.unwrap(), &Registry::default(), &sim).unwrap());
    let (device, options) = (Arc::new(Device::default()), KernelHeapOptions::default());
    let heap =
        KernelHeap::open_with(Arc::new(runtime.clone()), &options, Some(device.clone())).unwrap();
    let mut server = heap.server();
    for _ in 0..15 {
        let slab = server.take(Unit::Slab, SLAB, true).unwrap();
        device.spares.lock().push((slab - server.base()).0);
    }
    server.ring.has_spares().store(1, Ordering::Release);
    drop(server);
    (runtime, heap, device)
}

#[test]
fn the_runtime_gets_the_spares_when_it_needs_the_room() {
    let (runtime, heap, device) = full_of_spares();
    // The service thread has the heap's lock now and then, and the runtime waits for it only briefly.
    heap.runtime.service.remove(&*heap.shared);
    assert_eq!(runtime.allocate(Bytes::mib(15), Stream::DEFAULT).unwrap().tier, Tier::Fast);
    assert_eq!(runtime.allocate(Bytes::mib(1), Stream::DEFAULT).unwrap().tier, Tier::Slow);
    assert_eq!((heap.stats().slab_bytes, device.recalls.load(Ordering::Relaxed)), (Bytes::ZERO, 1));
}

#[test]
fn a_large_block_gets_the_spares_and_not_host_pages() {
    let (_runtime, heap, _) = full_of_spares();
    heap.allocate(Bytes::mib(15)).unwrap();
    assert_eq!((heap.stats().slab_bytes, heap.stats().host_bytes), (Bytes::ZERO, Bytes::ZERO));
}

#[test]
fn another_heap_gets_the_spares() {
    let (runtime, heap, _) = full_of_spares();
    heap.runtime.service.remove(&*heap.shared);
    let other = KernelHeap::open(runtime, &KernelHeapOptions::default()).unwrap();
    other.allocate(Bytes::mib(14)).unwrap();
    assert_eq!((heap.stats().slab_bytes, other.stats().host_bytes), (Bytes::ZERO, Bytes::ZERO));
}
