//! The functions that the shim calls. `crate::torch::table` describes each.

use std::cell::RefCell;
use std::ffi::c_void;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::guards::{report_once, status};
use super::{deferring, frames, keeping, originals};
use crate::runtime::PoolOption;
use crate::torch::collectives::Work;
use crate::torch::generators::GeneratorGuard;
use crate::torch::operators::{self, Manner};
use crate::torch::process::{self, Device};
use crate::torch::program::Call;
use crate::torch::recording::Recorded;
use crate::torch::sharing::{Imports, Server};
use crate::torch::storage::Storage;
use crate::torch::table::{
    CopyRequest, Count, JobStream, Operand, Outcome, Piece, PoolId, PoolSetting, Recording,
    Request, RuntimeCalls, Segment, Shared, Statistics, Status, Taker,
};
use crate::torch::{blocks, claims, deferred, extensions, pools, postponed, threads};
use crate::units::Span;
use crate::{Addr, Bytes, Error, GraphPool, Result, Runtime, Stream, Tier};

pub(super) static CALLS: RuntimeCalls = RuntimeCalls {
    allocate,
    free,
    begin_operator,
    end_operator,
    outlast_operator,
    enter_operator,
    leave_operator,
    alone,
    lock_generators,
    unlock_generators,
    has_drawing_extension,
    piece_size,
    tail_of_update: deferring::tail_of_update,
    postpone: deferring::postpone,
    wants_row_wise: deferring::wants_row_wise,
    run_row_wise: deferring::run_row_wise,
    expose,
    find_taker,
    give_address,
    before_new_data,
    is_replaceable: keeping::is_replaceable,
    note_successor: keeping::note_successor,
    how_to_keep: keeping::how_to_keep,
    has_graph_returned: keeping::has_graph_returned,
    hold: keeping::hold,
    unpack: keeping::unpack,
    release: keeping::release,
    record_stream,
    block_at,
    empty_cache,
    room_for_scratch,
    set_fraction,
    fraction,
    statistics,
    pool_statistics,
    reset_statistics,
    segments,
    retain_pool,
    release_pool,
    pool_users,
    set_pool,
    begin_capture,
    end_capture,
    grant_access,
    copy,
    copy_staged,
    share,
    open_shared,
    close_shared,
};

static SERVER: Mutex<Option<Server>> = Mutex::new(None);
static IMPORTS: LazyLock<Imports> = LazyLock::new(Imports::default);

thread_local! {
    /// The descriptors and the ticket that this thread's latest `Shared` points into.
    static SHARED: RefCell<(Vec<i32>, Vec<u8>)> = RefCell::default();
}

fn runtime(device: u32) -> Result<&'static Runtime> {
    process::device(device as usize).map(|device| &device.runtime)
}

fn with_pool(
    device: u32,
    pool: PoolId,
    work: impl FnOnce(&Runtime, GraphPool) -> Result<()>,
) -> Status {
    let nameless = || Error::Config("a private pool can't have the id (0, 0)".into());
    status(|| work(runtime(device)?, pool.key().ok_or_else(nameless)?))
}

/// Asks something of a device. Gives the default value if the device is not open, or after a panic.
fn ask<T: Default>(device: u32, question: impl FnOnce(&Device) -> T) -> T {
    let device = process::open_device(device as usize);
    device.and_then(|device| report_once(|| Ok(question(device)))).unwrap_or_default()
}

extern "C" fn allocate(request: &Request, address: &mut u64) -> Status {
    if process::is_forked() {
        *address = 0;
        return Status::DONE;
    }
    let answer = status(|| {
        let device = process::device(request.device as usize)?;
        *address = device.allocate(request, frames::python, operators::line())?.addr.0;
        Ok(())
    });
    if answer.outcome == Outcome::OutOfMemory {
        ask(request.device, |device| device.occupancy.count_refusal());
    }
    answer
}

extern "C" fn free(context: u64) -> bool {
    // A forked child can't tell which allocator owns the block, so it leaks the block.
    let free = || Ok(deferred::free(context) || blocks::free(context)?);
    process::is_forked() || report_once(free).unwrap_or(true)
}

unsafe extern "C" fn begin_operator(
    id: u64,
    operands: *const Operand,
    count: usize,
    wants_recording: &mut bool,
) -> Status {
    // SAFETY: the shim passes a vector's content.
    let operands = unsafe { std::slice::from_raw_parts(operands, count) };
    status(|| {
        *wants_recording = deferred::begin(id, Manner::Operator, operands, *wants_recording)?;
        Ok(())
    })
}

unsafe extern "C" fn end_operator(
    results: *const *mut c_void,
    count: usize,
    recording: *const Recording,
) {
    // SAFETY: the shim keeps that many storages alive, and gives up the recording's call.
    let (results, recording) = unsafe {
        let results: SmallVec<[_; 4]> =
            (0..count).map(|index| Storage::from_raw(*results.add(index))).collect();
        let adopt = |&figures: &Recording| {
            let inverse = Call::adopt(figures.inverse);
            Some(Recorded { call: Call::adopt(figures.call)?, inverse, figures })
        };
        (results, recording.as_ref().and_then(adopt))
    };
    report_once(|| Ok(operators::end(&results, recording)));
}

unsafe extern "C" fn outlast_operator(
    operands: *const Operand,
    count: usize,
    work: *mut c_void,
    is_async: bool,
) -> Status {
    // SAFETY: the shim passes a vector's content, and gives up the work.
    let (operands, work) =
        unsafe { (std::slice::from_raw_parts(operands, count), Work::adopt(work)) };
    status(|| operators::outlast(operands, work, is_async))
}

extern "C" fn enter_operator() -> bool {
    threads::enter_operator()
}

extern "C" fn leave_operator() {
    threads::leave_operator();
}

unsafe extern "C" fn alone(
    work: unsafe extern "C" fn(*mut c_void),
    argument: *mut c_void,
) -> Status {
    // SAFETY: the shim passes a function and its own argument.
    status(|| threads::alone(|| unsafe { work(argument) }))
}

extern "C" fn lock_generators(stops_python: bool, guard: &mut *mut c_void) -> Status {
    status(|| {
        *guard = Box::into_raw(Box::new(GeneratorGuard::take(stops_python))).cast();
        Ok(())
    })
}

unsafe extern "C" fn unlock_generators(guard: *mut c_void) {
    // SAFETY: `lock_generators` made it on this thread.
    drop(unsafe { Box::from_raw(guard.cast::<GeneratorGuard>()) });
}

extern "C" fn has_drawing_extension() -> bool {
    report_once(|| Ok(extensions::can_draw())).unwrap_or(true)
}

extern "C" fn piece_size(device: u32, new_bytes: u64) -> u64 {
    ask(device, |device| device.piece_size(Bytes(new_bytes)).unwrap_or_default().0)
}

extern "C" fn expose(context: u64) -> Status {
    status(|| operators::expose(deferred::materialize(context)?))
}

extern "C" fn find_taker(caller: u64, takes_storage: bool) -> Taker {
    let find = || Ok(extensions::find_taker(caller as usize, takes_storage));
    report_once(find).unwrap_or(Taker::Extension)
}

extern "C" fn give_address(context: u64, taker: Taker) -> Status {
    status(|| operators::give_address(deferred::materialize(context)?, taker))
}

extern "C" fn before_new_data(python_object: *mut c_void) {
    if !process::is_forked() {
        report_once(|| {
            originals::follow(python_object as usize);
            Ok(())
        });
    }
}

extern "C" fn record_stream(address: u64, stream: JobStream, stream_device: u32) -> Status {
    status(|| {
        let object = match deferred::context_at(address) {
            Some(context) => claims::decode(deferred::materialize(context)?),
            None => claims::object_at(Addr(address)),
        };
        let Some((device, id)) = object else { return Ok(()) };
        device.runtime.record_stream(id, device.stream_for(stream, stream_device as usize)?)
    })
}

extern "C" fn block_at(address: u64, index: &mut u32) -> Piece {
    let find = |device: &Device| {
        *index = device.index as u32;
        match device.object_at(Addr(address)) {
            Some(id) => device.occupancy.piece_of(id).or(Some(Piece {
                object: id.0,
                address,
                ..Piece::default()
            })),
            None => device.occupancy.piece_around(Addr(address)),
        }
    };
    report_once(|| Ok(process::open_devices().find_map(find))).flatten().unwrap_or_default()
}

extern "C" fn empty_cache(pools_only: bool) -> Status {
    status(|| {
        if !pools_only && !process::open_devices().any(Device::is_capturing) {
            postponed::run_all()?;
        }
        process::open_devices().try_for_each(|device| {
            pools::return_segments(&device.runtime, device.index)?;
            if pools_only { Ok(()) } else { device.runtime.trim(Tier::Fast) }
        })
    })
}

extern "C" fn room_for_scratch(device: u32, size: &mut u64) -> Status {
    status(|| runtime(device).map(|runtime| *size = runtime.room_for_scratch().0))
}

extern "C" fn set_fraction(device: u32, fraction: f64) -> Status {
    status(|| process::set_fraction(device as usize, fraction))
}

extern "C" fn fraction(device: u32) -> f64 {
    process::fraction(device as usize)
}

extern "C" fn statistics(device: u32) -> Statistics {
    ask(device, |device| device.occupancy.statistics())
}

extern "C" fn pool_statistics(
    device: u32,
    visit: extern "C" fn(*mut c_void, PoolId, Count),
    visitor: *mut c_void,
) {
    for (pool, reserved) in ask(device, |device| device.occupancy.reserved_by_pool()) {
        visit(visitor, pool, reserved);
    }
}

extern "C" fn reset_statistics(device: u32, peaks: bool) {
    ask(device, |Device { occupancy, runtime, .. }| {
        occupancy.reset(peaks);
        if peaks { runtime.reset_peaks() } else { runtime.reset_totals() }
    });
}

extern "C" fn segments(
    pool: PoolId,
    visit: extern "C" fn(*mut c_void, &Segment),
    visitor: *mut c_void,
) {
    for device in process::open_devices().map(|device| device.index as u32) {
        for layout in ask(device, |device| device.occupancy.layout(pool.key())) {
            let (pieces, piece_count) = (layout.pieces.as_ptr(), layout.pieces.len());
            visit(
                visitor,
                &Segment { device, pool: layout.pool, number: layout.number, pieces, piece_count },
            );
        }
    }
}

extern "C" fn retain_pool(device: u32, pool: PoolId) -> Status {
    with_pool(device, pool, |runtime, pool| {
        runtime.retain_pool(pool);
        Ok(())
    })
}

extern "C" fn release_pool(device: u32, pool: PoolId) -> Status {
    // A forked child's graphs die with it.
    if process::is_forked() {
        Status::DONE
    } else {
        with_pool(device, pool, Runtime::release_graph)
    }
}

extern "C" fn pool_users(device: u32, pool: PoolId) -> u32 {
    ask(device, |device| pool.key().map_or(0, |pool| device.runtime.pool_users(pool) as u32))
}

extern "C" fn set_pool(device: u32, pool: PoolId, setting: PoolSetting) -> Status {
    let option = match setting {
        PoolSetting::OwnAllocator => PoolOption::OwnAllocator,
        PoolSetting::LastResort => PoolOption::LastResort(true),
        PoolSetting::NoLastResort => PoolOption::LastResort(false),
        PoolSetting::NeverSplit => PoolOption::NeverSplit,
    };
    with_pool(device, pool, |runtime, pool| runtime.set_pool_option(pool, option))
}

extern "C" fn begin_capture(device: u32, pool: PoolId) -> Status {
    with_pool(device, pool, |runtime, pool| {
        runtime.join_capture(pool)?;
        set_capturing(device, true)
    })
}

extern "C" fn end_capture(device: u32) -> Status {
    status(|| set_capturing(device, false).and(runtime(device)?.end_capture()))
}

fn set_capturing(device: u32, is_on: bool) -> Result<()> {
    process::device(device as usize).map(|it| it.is_capturing.store(is_on, Ordering::Relaxed))
}

extern "C" fn grant_access(user: u32, owner: u32) -> Status {
    status(|| match runtime(owner)?.grant_access(user)? {
        true => Ok(()),
        false => Err(Error::Config(format!("GPU {user} can't reach the memory of GPU {owner}"))),
    })
}

extern "C" fn copy(request: &CopyRequest, is_queued: &mut bool) -> Status {
    let &CopyRequest { to, to_device, from, from_device, size, stream, stream_device, is_granted } =
        request;
    status(|| {
        let ends = ((Addr(from), runtime(from_device)?), (Addr(to), runtime(to_device)?));
        *is_queued = runtime(stream_device)?.copy_specially(
            ends,
            Bytes(size),
            Stream(stream),
            is_granted,
        )?;
        Ok(())
    })
}

unsafe extern "C" fn copy_staged(
    from: *const u8,
    size: usize,
    to: u64,
    device: u32,
    is_done: &mut bool,
) -> Status {
    status(|| {
        // SAFETY: the operator's caller keeps the source alive.
        let from = unsafe { std::slice::from_raw_parts(from, size) };
        *is_done = process::device(device as usize)?.copy_staged(from, Addr(to))?;
        Ok(())
    })
}

extern "C" fn share(address: u64, shared: &mut Shared) -> Status {
    let refuse = |why: &str| Error::Config(format!("this tensor can't be shared: {why}"));
    status(|| {
        let (device, id) = claims::object_at(Addr(address))
            .ok_or_else(|| refuse("PyTorch did not allocate it"))?;
        device.fix(id, false)?;
        let in_host = || refuse("it is in host memory, since the budget had no room for it");
        let piece = device
            .occupancy
            .piece_of(id)
            .filter(|it| device.object_at(Addr(it.address)) == Some(id));
        let piece = piece.ok_or_else(in_host)?;
        let exported = device.runtime.export(Span::new(Addr(piece.address), Bytes(piece.size)))?;
        let exported =
            exported.ok_or_else(|| refuse("its pool's memory is not from the device tier"))?;
        let ticket = match &mut *SERVER.lock() {
            Some(server) => server.ticket(&exported),
            none => none.insert(Server::start()?).ticket(&exported),
        };
        SHARED.set((exported.pages.iter().map(|page| page.file.as_raw_fd()).collect(), ticket));
        SHARED.with_borrow(|(files, ticket)| {
            *shared = Shared {
                offset: exported.offset.0,
                page_size: exported.page.0,
                files: files.as_ptr(),
                file_count: files.len(),
                ticket: ticket.as_ptr(),
                ticket_size: ticket.len(),
            };
        });
        Ok(())
    })
}

unsafe extern "C" fn open_shared(
    bytes: *const u8,
    size: usize,
    device: u32,
    address: &mut u64,
) -> Status {
    // SAFETY: the shim passes a string's content.
    let handle = unsafe { std::slice::from_raw_parts(bytes, size) };
    status(|| {
        *address =
            IMPORTS.open(handle, device as usize, || runtime(device))?.map_or(0, |addr| addr.0);
        Ok(())
    })
}

extern "C" fn close_shared(address: u64) {
    if !process::is_forked() {
        report_once(|| {
            IMPORTS.close(Addr(address));
            Ok(())
        });
    }
}
