//! The C API. `make header` generates `include/halomem.h` from this file.
#![allow(non_camel_case_types)]

mod streams;

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::policy::Registry;
use crate::{
    Addr, Bytes, Config, Error, KernelHeap, KernelHeapOptions, ObjectId, Reason, Result, Runtime,
    Stream,
};

/// The size of a `halomem_handle`.
pub const HALOMEM_HANDLE_BYTES: usize = 64;
const _: () = assert!(HALOMEM_HANDLE_BYTES == size_of::<crate::Handle>());

/// A heap, with a runtime of its own. Any thread may use it.
pub struct halomem_heap {
    kernels: KernelHeap,
    /// The blocks from `halomem_malloc_async`.
    ordered: Mutex<FxHashMap<Addr, ObjectId>>,
}

/// What a kernel takes by value. `halomem.cuh` defines it, also as `halomem::Heap`.
pub struct halomem_handle;

/// How a call ended. After anything but `HALOMEM_OK`, `halomem_last_error` says more.
#[repr(C)]
pub enum halomem_status {
    /// It worked.
    HALOMEM_OK = 0,
    /// Neither the budget nor the host's limit has room.
    HALOMEM_FULL = 1,
    /// The service did not answer a kernel in time.
    HALOMEM_TIMEOUT = 2,
    /// The service has stopped.
    HALOMEM_STOPPED = 3,
    /// The block was free already.
    HALOMEM_DOUBLE_FREE = 4,
    /// The address is not that of a block of this heap.
    HALOMEM_FOREIGN_FREE = 5,
    /// A kernel was built for another version of halomem.
    HALOMEM_BAD_HANDLE = 6,
    /// There is no usable GPU, or the driver refused a call.
    HALOMEM_DRIVER = 7,
    /// An argument or a setting is wrong.
    HALOMEM_INVALID = 8,
}

/// Start from all zeros, which are the defaults. These override the environment, and that the file.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct halomem_options {
    /// The path of a TOML file. By default `HALOMEM_CONFIG`, if that is set.
    pub config: *const c_char,
    /// The most GPU memory to use, like "24GiB" or "80%". By default, what is free.
    pub budget: *const c_char,
    /// The most host memory to use past the budget. By default, what is available.
    pub host_budget: *const c_char,
    /// Bytes for small blocks that are mapped at once. Within them, no kernel waits for the host.
    pub reserve: u64,
    /// How long a GPU thread waits for the host, in microseconds. By default 30 s.
    pub timeout_us: u64,
    /// The CUDA ordinal.
    pub device: u32,
    /// If not zero, every free is checked in full and waits for the verdict.
    pub checked: u32,
}

/// A heap's figures.
#[repr(C)]
pub struct halomem_stats {
    /// Its pages on the GPU.
    pub device_bytes: u64,
    /// Its pages in the host's memory.
    pub host_bytes: u64,
    /// The most that those two have added up to.
    pub peak_bytes: u64,
    /// Its tables. Each slab in use also has a bitmap, of at most 0.8% of it.
    pub table_bytes: u64,
    /// The slabs that the device has, empty ones included.
    pub slab_bytes: u64,
    /// The large blocks, and those that the host allocated.
    pub block_bytes: u64,
    /// Bytes copied between tiers.
    pub bytes_moved: u64,
    /// Requests from the device.
    pub requests: u64,
    /// The batches that they were served in.
    pub batches: u64,
    /// Those that a thread gave up waiting for.
    pub cancelled: u64,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Turns an error or a panic into a status, and keeps its text.
fn status(work: impl FnOnce() -> Result<()>) -> halomem_status {
    use halomem_status::*;
    let bug = |_| Err(Error::backend("the runtime", "a bug in halomem, described above"));
    let Err(error) = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(bug) else {
        return HALOMEM_OK;
    };
    let text = CString::new(error.to_string().replace('\0', "\\0")).unwrap_or_default();
    _ = LAST_ERROR.try_with(|last| last.replace(text));
    match error {
        Error::Heap(failure) => match failure.reason {
            Reason::Full => HALOMEM_FULL,
            Reason::Timeout => HALOMEM_TIMEOUT,
            Reason::Stopped => HALOMEM_STOPPED,
            Reason::DoubleFree => HALOMEM_DOUBLE_FREE,
            Reason::ForeignFree => HALOMEM_FOREIGN_FREE,
            Reason::BadHandle => HALOMEM_BAD_HANDLE,
            Reason::Driver => HALOMEM_DRIVER,
        },
        Error::OutOfMemory { .. } => HALOMEM_FULL,
        Error::NoGpu(_) | Error::Backend { .. } => HALOMEM_DRIVER,
        _ => HALOMEM_INVALID,
    }
}

fn given<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| Error::Config(format!("the argument `{name}` is null")))
}

fn buffer(start: *mut c_void, size: u64, name: &str) -> Result<NonNull<[u8]>> {
    let len =
        isize::try_from(size).map_err(|_| Error::Config(format!("no buffer has {size} bytes")))?;
    Ok(NonNull::slice_from_raw_parts(given(NonNull::new(start.cast()), name)?, len as usize))
}

fn with_heap(
    heap: Option<&halomem_heap>,
    work: impl FnOnce(&KernelHeap) -> Result<()>,
) -> halomem_status {
    status(|| work(&given(heap, "heap")?.kernels))
}

/// Writes to a caller's variable, which need not be initialised.
///
/// # Safety
/// `out` is null, or points at room for a `T`.
unsafe fn put<T>(out: *mut T, name: &str, value: T) -> Result<()> {
    // SAFETY: the caller's promise.
    given(NonNull::new(out), name).map(|out| unsafe { out.write_unaligned(value) })
}

/// # Safety
/// `text` is null, or ends in NUL.
unsafe fn string(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// Opens a heap and starts its service. `options` may be null. On failure `*heap` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halomem_open(
    options: Option<&halomem_options>,
    heap: *mut *mut halomem_heap,
) -> halomem_status {
    // SAFETY: zeros are valid options. The caller gives C strings, and a place for the heap.
    status(|| unsafe {
        put(heap, "heap", std::ptr::null_mut())?;
        let given = options.copied().unwrap_or(std::mem::zeroed());
        let from_env = || std::env::var("HALOMEM_CONFIG").ok().filter(|path| !path.is_empty());
        let file = string(given.config).or_else(from_env);
        let mut config = file.map_or_else(|| Ok(Config::default()), Config::load)?.with_env()?;
        if let Some(budget) = string(given.budget) {
            config = config.with_budget(budget.parse()?);
        }
        if let Some(budget) = string(given.host_budget) {
            config = config.with_host_budget(budget.parse()?);
        }
        let mut options = KernelHeapOptions {
            reserve: Bytes(given.reserve),
            checked: given.checked != 0,
            ..Default::default()
        };
        if given.timeout_us > 0 {
            options.timeout = Duration::from_micros(given.timeout_us);
        }
        let runtime = Arc::new(Runtime::open(&config, &Registry::default(), given.device)?);
        let kernels = KernelHeap::open(runtime, &options)?;
        let opened = halomem_heap { kernels, ordered: Mutex::default() };
        put(heap, "heap", Box::into_raw(Box::new(opened)))
    })
}

/// Waits for the device, and frees the heap with all its blocks. Null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn halomem_close(heap: Option<Box<halomem_heap>>) {
    _ = catch_unwind(AssertUnwindSafe(|| drop(heap)));
}

/// Gives the handle for kernels. It never changes, but call this before each launch, on its thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halomem_prepare(
    heap: Option<&halomem_heap>,
    handle: *mut halomem_handle,
) -> halomem_status {
    // SAFETY: the caller gives a place for the handle.
    with_heap(heap, |heap| unsafe { put(handle.cast(), "handle", heap.handle()?) })
}

/// Gives a block, aligned to 512 bytes, that any stream may use at once and any GPU thread may free.
/// On failure `*block` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halomem_malloc(
    heap: Option<&halomem_heap>,
    size: u64,
    block: *mut *mut c_void,
) -> halomem_status {
    // SAFETY: the caller gives a place for the address.
    status(|| unsafe {
        put(block, "block", std::ptr::null_mut())?;
        put(block, "block", given(heap, "heap")?.kernels.allocate(Bytes(size))?.0 as *mut c_void)
    })
}

/// Frees a block, whoever allocated it, after the work now queued on `stream`, a `cudaStream_t`.
/// Null is ignored. A kernel's small block is freed by a kernel, so `halomem_check` tells of a mistake.
#[unsafe(no_mangle)]
pub extern "C" fn halomem_free(
    heap: Option<&halomem_heap>,
    block: *mut c_void,
    stream: *mut c_void,
) -> halomem_status {
    status(|| {
        let halomem_heap { kernels, ordered } = given(heap, "heap")?;
        let (block, stream, runtime) =
            (Addr(block as u64), Stream(stream as u64), kernels.runtime());
        let object = ordered.lock().remove(&block);
        match object {
            Some(id) => runtime.foreign_streams.during(stream, || {
                runtime.record_stream(id, stream).and_then(|()| runtime.free(id))
            }),
            None if block.0 == 0 => Ok(()),
            None => kernels.free(block, stream),
        }
    })
}

/// Copies from a block to the caller's host memory, and waits for `stream`. Unlike `cudaMemcpy`, it
/// is safe while another thread rebalances.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halomem_read(
    heap: Option<&halomem_heap>,
    to: *mut c_void,
    from: *const c_void,
    size: u64,
    stream: *mut c_void,
) -> halomem_status {
    with_heap(heap, |heap| {
        // SAFETY: the caller gives `size` bytes.
        let to = unsafe { buffer(to, size, "to")?.as_mut() };
        heap.read(Addr(from as u64), to, Stream(stream as u64))
    })
}

/// Copies from the caller's host memory to a block, and waits for `stream`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halomem_write(
    heap: Option<&halomem_heap>,
    to: *mut c_void,
    from: *const c_void,
    size: u64,
    stream: *mut c_void,
) -> halomem_status {
    with_heap(heap, |heap| {
        // SAFETY: the caller gives `size` bytes, which are only read.
        let from = unsafe { buffer(from.cast_mut(), size, "from")?.as_ref() };
        heap.write(Addr(to as u64), from, Stream(stream as u64))
    })
}

/// Reports `accesses` to `size` bytes of large blocks, as `halomem::touch` does in a kernel.
#[unsafe(no_mangle)]
pub extern "C" fn halomem_touch(
    heap: Option<&halomem_heap>,
    start: *const c_void,
    size: u64,
    accesses: u64,
) -> halomem_status {
    with_heap(heap, |heap| {
        heap.touch(Addr(start as u64), Bytes(size), accesses);
        Ok(())
    })
}

/// Waits for `stream` and all other work on the GPU, and moves pages of large blocks between the GPU
/// and the host as the policy decides. Addresses stay. `halomem_prepare` waits until it has ended.
/// It is refused between another thread's `halomem_prepare` and that thread's `halomem_check`.
#[unsafe(no_mangle)]
pub extern "C" fn halomem_rebalance(
    heap: Option<&halomem_heap>,
    stream: *mut c_void,
) -> halomem_status {
    with_heap(heap, |heap| heap.rebalance(Stream(stream as u64)).map(drop))
}

/// Waits for `stream`, and gives the system every page that holds no block, the reserve too.
#[unsafe(no_mangle)]
pub extern "C" fn halomem_trim(heap: Option<&halomem_heap>, stream: *mut c_void) -> halomem_status {
    with_heap(heap, |heap| {
        heap.trim(Stream(stream as u64))?;
        heap.runtime().trim(crate::Tier::Fast)
    })
}

/// Gives the reason for a failure in a kernel, and forgets it. Call again for one of another kind.
#[unsafe(no_mangle)]
pub extern "C" fn halomem_check(heap: Option<&halomem_heap>) -> halomem_status {
    with_heap(heap, KernelHeap::check)
}

/// Gives the heap's figures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halomem_get_stats(
    heap: Option<&halomem_heap>,
    stats: *mut halomem_stats,
) -> halomem_status {
    with_heap(heap, |heap| {
        let now = heap.stats();
        let figures = halomem_stats {
            device_bytes: now.device_bytes.0,
            host_bytes: now.host_bytes.0,
            peak_bytes: now.peak_bytes.0,
            table_bytes: now.table_bytes.0,
            slab_bytes: now.slab_bytes.0,
            block_bytes: now.block_bytes.0,
            bytes_moved: now.bytes_moved.0,
            requests: now.requests,
            batches: now.batches,
            cancelled: now.cancelled,
        };
        // SAFETY: the caller gives a place for the figures.
        unsafe { put(stats, "stats", figures) }
    })
}

/// Stops the service. Blocks stay valid, and a kernel that needs the host gets null at once.
#[unsafe(no_mangle)]
pub extern "C" fn halomem_stop(heap: Option<&halomem_heap>) -> halomem_status {
    with_heap(heap, |heap| {
        heap.stop();
        Ok(())
    })
}

/// The text of this thread's latest error. It is valid until the next one, and never null.
#[unsafe(no_mangle)]
pub extern "C" fn halomem_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
