//! With `storage`, all that leans on PyTorch's C++ ABI (Itanium, libstdc++): throwing its
//! exceptions, and standing in for its CPU allocator. The adapter tests both when it starts.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use libloading::Library;

use super::{allocator, process};
use crate::Stream;

pub(super) enum Failure {
    OutOfMemory(String),
    Other(String),
}

#[repr(C)]
struct SourceLocation {
    function: *const c_char,
    file: *const c_char,
    line: u32,
}

/// `c10::DataPtr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct DataPtr {
    pub data: *mut c_void,
    pub deleter: Deleter,
    pub context: *mut c_void,
    device_type: i8,
    pub device_index: i8,
}

pub(super) type Deleter = unsafe extern "C" fn(*mut c_void);
type Allocator = *const &'static AllocatorMethods;

/// The virtual methods of `c10::Allocator`.
#[derive(Clone, Copy)]
#[repr(C)]
struct AllocatorMethods {
    destructors: [usize; 2],
    allocate: unsafe extern "C-unwind" fn(Allocator, usize) -> DataPtr,
    is_simple_data_ptr: usize,
    raw_deleter: unsafe extern "C" fn(Allocator) -> Deleter,
    copy_data: usize,
}

/// A vtable: the offset to the top and the type's info come before the methods.
#[derive(Clone, Copy)]
#[repr(C)]
struct Vtable([usize; 2], AllocatorMethods);

struct Torch {
    check_fail: unsafe extern "C-unwind" fn(*const c_char, *const c_char, u32, *const c_char) -> !,
    set_cpu_allocator: unsafe extern "C" fn(Allocator, u8),
    stock_allocator: Allocator,
    our_allocator: Allocator,
    out_of_memory: Option<OutOfMemory>,
}

// SAFETY: the pointers are to immutable statics.
unsafe impl Send for Torch {}
// SAFETY: as above.
unsafe impl Sync for Torch {}

struct OutOfMemory {
    new_string: unsafe extern "C" fn(*mut [usize; 4], *const c_char, *const u8),
    drop_string: unsafe extern "C" fn(*mut [usize; 4]),
    new_error: unsafe extern "C" fn(*mut c_void, SourceLocation, *mut [usize; 4]),
    allocate_exception: unsafe extern "C" fn(usize) -> *mut c_void,
    throw: unsafe extern "C-unwind" fn(*mut c_void, *const c_void, usize) -> !,
    vtable: *const usize,
    type_info: *const c_void,
}

static TORCH: OnceLock<Torch> = OnceLock::new();
static TIERS_THE_CPU: AtomicBool = AtomicBool::new(false);
static THROWS_PLAINLY: AtomicBool = AtomicBool::new(false);

thread_local! {
    static PROBING: Cell<bool> = const { Cell::new(false) };
}

/// Finds what we need through PyTorch's `libtorch_python.so`.
pub(super) fn load(path: &str) -> Result<(), libloading::Error> {
    if TORCH.get().is_some() {
        return Ok(());
    }
    // SAFETY: the library is loaded already, the adapter has checked its version, and each type is
    // that of the C++ declaration that the name spells.
    let torch = unsafe {
        let library: &Library = Box::leak(Box::new(Library::new(path)?));
        let stock_allocator =
            library.get::<unsafe extern "C" fn() -> Allocator>(b"_ZN3c1015GetCPUAllocatorEv")?();
        let mut vtable = *(*stock_allocator.cast::<*const usize>()).sub(2).cast::<Vtable>();
        (vtable.1.allocate, vtable.1.raw_deleter) = (cpu_allocate, cpu_raw_deleter);
        let methods: &'static AllocatorMethods = &Box::leak(Box::new(vtable)).1;
        let out_of_memory = || {
            let string = "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE";
            let error = "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";
            Some(OutOfMemory {
                new_string: *library.get(format!("{string}C1EPKcRKS3_").as_bytes()).ok()?,
                drop_string: *library.get(format!("{string}D1Ev").as_bytes()).ok()?,
                new_error: *library.get(error.as_bytes()).ok()?,
                allocate_exception: *library.get(b"__cxa_allocate_exception").ok()?,
                throw: *library.get(b"__cxa_throw").ok()?,
                vtable: *library.get(b"_ZTVN3c1016OutOfMemoryErrorE").ok()?,
                type_info: *library.get(b"_ZTIN3c1016OutOfMemoryErrorE").ok()?,
            })
        };
        Torch {
            check_fail: *library.get(b"_ZN3c106detail14torchCheckFailEPKcS2_jS2_")?,
            set_cpu_allocator: *library.get(b"_ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh")?,
            stock_allocator,
            our_allocator: Box::into_raw(Box::new(methods)),
            out_of_memory: out_of_memory(),
        }
    };
    TORCH.get_or_init(|| torch);
    Ok(())
}

fn torch() -> &'static Torch {
    TORCH.get().expect("callbacks are installed only after `load`")
}

/// Throws a `torch.OutOfMemoryError` or a `RuntimeError` into the PyTorch frame that called us.
pub(super) fn throw(failure: Failure) -> ! {
    let (message, typed) = match failure {
        Failure::OutOfMemory(message) if !THROWS_PLAINLY.load(Ordering::Relaxed) => {
            (message, torch().out_of_memory.as_ref())
        }
        Failure::OutOfMemory(message) | Failure::Other(message) => (message, None),
    };
    let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
    let (function, file) = (c"allocate".as_ptr(), c"halomem".as_ptr());
    // SAFETY: `OutOfMemoryError` adds nothing to `c10::Error`, which is far under 1 KiB, so one is
    // an `Error` with another vtable. The callers are `C-unwind`, and none catches.
    unsafe {
        let Some(cxx) = typed else { (torch().check_fail)(function, file, 0, message.as_ptr()) };
        let (exception, mut string) = ((cxx.allocate_exception)(1024), [0; 4]);
        let string = &raw mut string;
        (cxx.new_string)(string, message.as_ptr(), &0);
        (cxx.new_error)(exception, SourceLocation { function, file, line: 0 }, string);
        (cxx.drop_string)(string);
        let methods = cxx.vtable.add(2);
        *exception.cast::<*const usize>() = methods;
        (cxx.throw)(exception, cxx.type_info, *methods)
    }
}

/// Runs `allocate` while this thread's CPU allocations fail for want of memory.
pub(super) fn probe<T>(allocate: impl FnOnce() -> T) -> T {
    set_cpu_allocator(true);
    PROBING.set(true);
    let result = allocate();
    PROBING.set(false);
    set_cpu_allocator(TIERS_THE_CPU.load(Ordering::Relaxed));
    result
}

/// Falls back on a plain `RuntimeError` with the same text.
pub(super) fn throw_plainly() {
    THROWS_PLAINLY.store(true, Ordering::Relaxed);
}

pub(super) fn tier_the_cpu() {
    TIERS_THE_CPU.store(true, Ordering::Relaxed);
    set_cpu_allocator(true);
}

fn set_cpu_allocator(ours: bool) {
    let torch = torch();
    // SAFETY: both allocators live for ever.
    unsafe {
        (torch.set_cpu_allocator)(if ours { torch.our_allocator } else { torch.stock_allocator }, 0)
    };
}

unsafe extern "C-unwind" fn cpu_allocate(_this: Allocator, size: usize) -> DataPtr {
    if PROBING.get() {
        throw(Failure::OutOfMemory("halomem's self-test".into()));
    }
    if process::is_forked() || !TIERS_THE_CPU.load(Ordering::Relaxed) {
        let stock = torch().stock_allocator;
        // SAFETY: a virtual call on PyTorch's own allocator.
        return unsafe { ((*stock).allocate)(stock, size) };
    }
    let data = allocator::allocate(size, 0, Stream::DEFAULT);
    DataPtr { data, deleter: cpu_free, context: data, device_type: 0, device_index: -1 }
}

unsafe extern "C" fn cpu_free(data: *mut c_void) {
    allocator::free(data);
}

unsafe extern "C" fn cpu_raw_deleter(_this: Allocator) -> Deleter {
    /// A raw pointer comes without its deleter, and may be from before we were installed.
    unsafe extern "C" fn free(data: *mut c_void) {
        // A forked child can't tell whose it is, and leaks it.
        if !process::is_forked() && !allocator::free(data) {
            let stock = torch().stock_allocator;
            // SAFETY: what is not ours is the stock allocator's.
            unsafe { ((*stock).raw_deleter)(stock)(data) };
        }
    }
    free
}
