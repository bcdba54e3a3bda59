//! The C API's stream-ordered blocks, and CUDA graphs.

use std::ffi::c_void;

use super::{given, halomem_heap, halomem_status, put, status, with_heap};
use crate::{Bytes, GraphPool, Stream};

/// Gives a block, aligned to 512 bytes, for later work on `stream`, as `cudaMallocAsync` does. It
/// may be one that this stream has only just freed, and during a capture it is the graph's. Only
/// `halomem_free` frees it, and CUDA's own calls copy it. On failure `*block` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halomem_malloc_async(
    heap: Option<&halomem_heap>,
    size: u64,
    stream: *mut c_void,
    block: *mut *mut c_void,
) -> halomem_status {
    // SAFETY: the caller gives a place for the address.
    status(|| unsafe {
        put(block, "block", std::ptr::null_mut())?;
        let halomem_heap { kernels, ordered } = given(heap, "heap")?;
        let (runtime, stream) = (kernels.runtime(), Stream(stream as u64));
        let allocate = || runtime.allocate(Bytes(size), stream);
        let object = runtime.foreign_streams.during(stream, allocate)?;
        ordered.lock().insert(object.addr, object.id);
        put(block, "block", object.addr.0 as *mut c_void)
    })
}

/// Call it just before `cudaStreamBeginCapture`. It waits for the device. Graphs with the same
/// `pool`, which is any number, share memory and must not run at the same time.
#[unsafe(no_mangle)]
pub extern "C" fn halomem_begin_capture(heap: Option<&halomem_heap>, pool: u64) -> halomem_status {
    with_heap(heap, |heap| heap.runtime().begin_capture(GraphPool(pool)))
}

/// Call it just after `cudaStreamEndCapture`, also if the capture failed.
#[unsafe(no_mangle)]
pub extern "C" fn halomem_end_capture(heap: Option<&halomem_heap>) -> halomem_status {
    with_heap(heap, |heap| heap.runtime().end_capture())
}

/// Says that one of the pool's graphs will not be launched again. After the last, it waits for the
/// device, and the pool's memory returns to the heap.
#[unsafe(no_mangle)]
pub extern "C" fn halomem_release_graph(heap: Option<&halomem_heap>, pool: u64) -> halomem_status {
    with_heap(heap, |heap| heap.runtime().release_graph(GraphPool(pool)))
}
