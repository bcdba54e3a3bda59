//! The table of C functions through which the shim and the runtime call each other.
//!
//! `make header` writes it out as `shim/table.h`. No exception and no panic crosses it: a function
//! that can fail returns a [`Status`].

use std::ffi::{c_char, c_void};

/// It changes whenever anything below does. Each side refuses any other.
pub const TABLE_VERSION: u32 = 18;
/// Deferred storages have addresses from here on, where no memory can be.
pub const NOWHERE: u64 = 0x4000_0000_0000_0000;
/// Smaller copies are not offered to `copy_staged`: they would end before its threads had started.
#[allow(dead_code, reason = "only the shim reads it")]
pub const SMALLEST_STAGED_COPY: u64 = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Outcome {
    Done,
    OutOfMemory,
    Failed,
}

#[repr(C)]
pub struct Status {
    pub outcome: Outcome,
    /// Null if it is done. It is valid until this thread's next call.
    pub message: *const c_char,
}

/// PyTorch's name for a private pool, of which one half is zero. Both are for no pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct PoolId {
    pub of_graph: u64,
    pub of_user: u64,
}

#[allow(dead_code, reason = "only the shim makes them")]
#[repr(C)]
pub enum PoolSetting {
    OwnAllocator,
    LastResort,
    NoLastResort,
    NeverSplit,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct JobStream {
    pub handle: u64,
    /// Whether it may be another library's. PyTorch never destroys its own.
    pub is_foreign: bool,
}

#[repr(C)]
pub struct Request {
    pub size: u64,
    pub device: u32,
    pub stream: JobStream,
    pub pool: PoolId,
    /// The address in the pool that the block must have, or zero for any.
    pub address: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Count {
    pub current: u64,
    pub peak: u64,
    pub added: u64,
    pub removed: u64,
}

/// One device's figures. A tensor that is in the host tier does not count.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Statistics {
    pub blocks: Count,
    pub allocated: Count,
    pub requested: Count,
    pub reserved: Count,
    /// Those from the pools' own allocators.
    pub segments: Count,
    pub maps: u64,
    pub unmaps: u64,
    pub refusals: u64,
}

/// A part of a segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Piece {
    /// Zero if it is free.
    pub object: u64,
    pub address: u64,
    pub size: u64,
    pub requested: u64,
    pub stream: u64,
}

/// A range of mapped addresses.
#[repr(C)]
pub struct Segment {
    pub device: u32,
    pub pool: PoolId,
    /// From one, in the order in which a pool got it from outside the heap. Otherwise zero.
    pub number: u32,
    /// They cover it, in order.
    pub pieces: *const Piece,
    pub piece_count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum EventKind {
    Allocated,
    Freed,
    /// An object that was allocated earlier came to the device.
    Arrived,
    /// It was moved away or dropped, and lives on.
    Left,
    Mapped,
    Unmapped,
    /// As `Mapped`, for a segment from outside the heap.
    SegmentAdded,
    SegmentRemoved,
}

/// A change to a device's memory.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Event {
    pub kind: EventKind,
    pub device: u32,
    pub pool: PoolId,
    /// Its size is zero for an object that is allocated or freed while it is not on the device.
    pub piece: Piece,
    /// The device's bytes afterwards.
    pub allocated: u64,
    pub reserved: u64,
}

#[repr(C)]
pub struct CopyRequest {
    pub to: u64,
    pub to_device: u32,
    pub from: u64,
    pub from_device: u32,
    pub size: u64,
    pub stream: u64,
    pub stream_device: u32,
    /// Whether the two devices have access to each other.
    pub is_granted: bool,
}

/// What another process needs to map a block. The lists are valid until this thread's next call.
#[repr(C)]
pub struct Shared {
    /// Of the block within the first page.
    pub offset: u64,
    pub page_size: u64,
    /// This process's file descriptor for each page.
    pub files: *const i32,
    pub file_count: usize,
    /// With this, halomem in the other process gets the descriptors without tracing rights.
    pub ticket: *const u8,
    pub ticket_size: usize,
}

/// A storage's fields.
#[repr(C)]
pub struct StorageView {
    pub data: u64,
    /// What our deleter will be called with, or zero if it has another deleter.
    pub context: u64,
    pub size: u64,
    pub device: u32,
}

/// Who can reach a storage.
#[repr(C)]
pub struct StorageUsers {
    /// Tensors and other C++ objects. Zero once its memory has passed to another owner.
    pub count: u32,
    /// Whether there are weak references beside ours, or Python code is known to hold it.
    pub has_others: bool,
    /// Its Python object, or null.
    pub python_object: *mut c_void,
}

/// What an operator may do to a storage, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Access {
    Read,
    /// It declares no write, but it is not PyTorch's own.
    Unknown,
    Write,
    /// It may go on using the address after it has returned.
    Keep,
}

/// Whose C++ takes an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Taker {
    PyTorch,
    /// An extension that is known to keep no address after its call.
    Borrower,
    Extension,
}

/// What the calling thread is doing.
#[allow(dead_code, reason = "only the shim makes some")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Phase {
    /// Autograd records its operators.
    Forward,
    Backward,
    Other,
}

/// Whose hooks get what autograd saves on the calling thread.
#[allow(dead_code, reason = "only the shim makes some")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Saver {
    /// Nothing is saved.
    Nobody,
    Us,
    Others,
}

/// How a saved tensor is kept.
#[repr(C)]
pub enum Keeping {
    /// With no hooks.
    AsStock,
    /// Our hooks in Python get it.
    InPython,
    /// As another tensor on its storage. That keeps no cycle through its node, and lets it be parked.
    Alias,
}

/// One tensor among an operator's arguments.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Operand {
    /// As in `StorageView`.
    pub context: u64,
    pub access: Access,
    /// Whether the results depend on its content, so that a replay needs it.
    pub is_input: bool,
    /// Whether every byte of its storage is written, with no regard to what was there.
    pub is_filled: bool,
    pub requires_grad: bool,
}

impl Operand {
    pub(crate) fn new(context: u64, access: Access) -> Self {
        Self { context, access, is_input: true, is_filled: false, requires_grad: false }
    }
}

/// An operator's call, kept so that it can be made again.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Recording {
    /// The runtime owns it, and gives it to `forget_call` in the end.
    pub call: *mut c_void,
    /// Null, or likewise a call that gives the one input back from the one result.
    pub inverse: *mut c_void,
    /// Its cost, as the bytes that the device's memory could move in the same time.
    pub work: u64,
    /// For a cast, a hash of all that decides its result beside the input's content. Otherwise zero.
    pub cast: u64,
    /// If each thread has to build a plan for these shapes before it can make the call, a hash of them.
    pub plan: u64,
    /// How many of the last results the call does not make, but takes after its other inputs.
    pub reused: usize,
}

impl Recording {
    /// For a call that is not the shim's.
    pub(crate) fn of_work(work: u64) -> Self {
        let (call, inverse) = (std::ptr::null_mut(), std::ptr::null_mut());
        Self { call, inverse, work, cast: 0, plan: 0, reused: 0 }
    }
}

/// Where the rows of a tensor lie in its storage, in bytes. They come in runs of `run` rows.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Rows {
    pub offset: u64,
    pub size: u64,
    pub stride: u64,
    pub run: u64,
    /// With one run, it is `stride` times `run`.
    pub run_stride: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct RowInput {
    pub storage: *mut c_void,
    pub rows: Rows,
}

/// What a row-wise operator makes of a matrix.
#[allow(dead_code, reason = "only the shim makes them")]
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub enum RowKind {
    /// Another of its shape.
    Map,
    Softmax,
    InPlace,
    /// A matrix of zeros, with its rows among them.
    Spread,
    /// A few values for each row.
    Reduce,
    /// Likewise, by way of a temporary as large as the matrix.
    LogSumExp,
    /// One number, for which it needs the matrix whole.
    Total,
}

/// A call of an operator that gives the same bits on a tile of rows as on the whole.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RowWise {
    pub kind: RowKind,
    pub device: u32,
    /// The matrix, in elements, and the fewest rows that a tile should have.
    pub rows: u64,
    pub width: u64,
    pub least_rows: u64,
    /// The bytes of the result for each row.
    pub row_size: u64,
    /// Null for a spread or a total. The runtime gives it to `forget_row_call` in the end.
    pub call: *mut c_void,
    pub inputs: *const RowInput,
    pub input_count: usize,
    /// How many rows a spread's input has, and where they go.
    pub spread_rows: u64,
    pub spread: Rows,
}

/// The first of some rows in a storage, and the bytes from each to the next.
#[repr(C)]
pub struct Place {
    pub storage: *mut c_void,
    pub offset: u64,
    pub stride: u64,
}

/// What a new storage holds.
#[repr(C)]
pub enum Content {
    Any,
    Zeros,
    /// Nothing: it has no memory.
    Deferred,
}

/// What the shim calls.
#[repr(C)]
pub struct RuntimeCalls {
    /// The address is zero in a forked child, which allocates as stock PyTorch does.
    pub allocate: extern "C" fn(request: &Request, address: &mut u64) -> Status,
    /// Takes an address, or the context that a storage was given. False if it is not ours.
    pub free: extern "C" fn(context: u64) -> bool,
    /// Before an operator. Unless it fails, its storages are disarmed and stay where they are until
    /// this thread's matching `end_operator`. Its id is equal for all its calls.
    pub begin_operator: unsafe extern "C" fn(
        id: u64,
        operands: *const Operand,
        count: usize,
        wants_recording: &mut bool,
    ) -> Status,
    /// Takes the storages of its results, of which some may be null, and a recording or null.
    pub end_operator: unsafe extern "C" fn(
        results: *const *mut c_void,
        count: usize,
        recording: *const Recording,
    ),
    /// Before `end_operator`, for a collective that may go on after it. The runtime owns `work`, which
    /// is null if there is none to ask.
    pub outlast_operator: unsafe extern "C" fn(
        operands: *const Operand,
        count: usize,
        work: *mut c_void,
        is_async: bool,
    ) -> Status,
    /// Before an operator, waits while another thread runs `alone`. True if `leave_operator` has to follow it.
    pub enter_operator: extern "C" fn() -> bool,
    pub leave_operator: extern "C" fn(),
    /// Calls `work` while no other thread runs Python or an operator.
    pub alone: unsafe extern "C" fn(
        work: unsafe extern "C" fn(*mut c_void),
        argument: *mut c_void,
    ) -> Status,
    /// Until this thread gives `guard` to `unlock_generators`, no other thread's operator draws random
    /// numbers. With `stops_python`, no other thread runs Python either.
    pub lock_generators: extern "C" fn(stops_python: bool, guard: &mut *mut c_void) -> Status,
    pub unlock_generators: unsafe extern "C" fn(guard: *mut c_void),
    /// Whether an extension may use a generator with neither an operator nor the GIL.
    pub has_drawing_extension: extern "C" fn() -> bool,
    /// The bytes of the pieces in which an operator on lists should run, or zero to run it whole.
    pub piece_size: extern "C" fn(device: u32, new_bytes: u64) -> u64,
    /// How many of the last bytes of an optimizer's update to offer for postponing.
    pub tail_of_update: extern "C" fn(device: u32, total: u64) -> u64,
    /// Offers a recorded call that has not been made, with an operand and a storage for each of its inputs.
    /// The runtime owns the call, whether or not it takes the offer.
    pub postpone: unsafe extern "C" fn(
        call: *mut c_void,
        operands: *const Operand,
        storages: *const *mut c_void,
        count: usize,
        is_taken: &mut bool,
    ) -> Status,
    /// Whether to describe a call, of which only the fields up to `least_rows` are set. It `goes_on` with a
    /// chain if one of its tensors is deferred.
    pub wants_row_wise: extern "C" fn(wise: &RowWise, goes_on: bool) -> bool,
    /// Takes over the call. It gives a strong reference to its result's storage, or null to have it run whole.
    pub run_row_wise: unsafe extern "C" fn(wise: &RowWise, result: &mut *mut c_void) -> Status,
    /// The barrier: something takes an armed storage's address. Unless it fails, it disarms that.
    pub expose: extern "C" fn(context: u64) -> Status,
    /// On whose behalf the code at `caller` takes a tensor's address, or else its storage.
    pub find_taker: extern "C" fn(caller: u64, takes_storage: bool) -> Taker,
    /// Before an extension takes a storage's address, armed or not.
    pub give_address: extern "C" fn(context: u64, taker: Taker) -> Status,
    /// The tensor with this Python object may be about to get another's `.data`, or another shape.
    pub before_new_data: extern "C" fn(python_object: *mut c_void),
    /// Whether a new tensor could take the place of the one with this Python object, which may be null.
    pub is_replaceable: unsafe extern "C" fn(python_object: *mut c_void) -> bool,
    /// The shim has made `successor` the input wherever a tensor that has died was saved.
    pub note_successor: unsafe extern "C" fn(dead: *mut c_void, successor: *mut c_void),
    /// For a dense tensor's Python object and storage, of which either may be null. An alias is a hold on
    /// the storage, whose context the next three take.
    pub how_to_keep: unsafe extern "C" fn(
        python_object: *mut c_void,
        storage: *mut c_void,
        context: &mut u64,
    ) -> Keeping,
    /// Whether a compiled forward has returned on this thread, with no node of autograd's made since.
    pub has_graph_returned: extern "C" fn(next_node: u64) -> bool,
    /// Once the alias exists. It counts even if this fails.
    pub hold: extern "C" fn(context: u64) -> Status,
    /// Makes the storage usable. The caller has a tensor on it that is no hold.
    pub unpack: extern "C" fn(context: u64) -> Status,
    /// Before the alias dies.
    pub release: extern "C" fn(context: u64),
    pub record_stream: extern "C" fn(address: u64, stream: JobStream, stream_device: u32) -> Status,
    /// The block that holds an address. Its object is zero if there is none.
    pub block_at: extern "C" fn(address: u64, device: &mut u32) -> Piece,
    pub empty_cache: extern "C" fn(pools_only: bool) -> Status,
    pub room_for_scratch: extern "C" fn(device: u32, size: &mut u64) -> Status,
    pub set_fraction: extern "C" fn(device: u32, fraction: f64) -> Status,
    pub fraction: extern "C" fn(device: u32) -> f64,
    pub statistics: extern "C" fn(device: u32) -> Statistics,
    pub pool_statistics: extern "C" fn(
        device: u32,
        visit: extern "C" fn(visitor: *mut c_void, pool: PoolId, reserved: Count),
        visitor: *mut c_void,
    ),
    /// The peaks, or else the totals.
    pub reset_statistics: extern "C" fn(device: u32, peaks: bool),
    /// Those of one pool, or with none, all.
    pub segments: extern "C" fn(
        pool: PoolId,
        visit: extern "C" fn(visitor: *mut c_void, segment: &Segment),
        visitor: *mut c_void,
    ),
    pub retain_pool: extern "C" fn(device: u32, pool: PoolId) -> Status,
    pub release_pool: extern "C" fn(device: u32, pool: PoolId) -> Status,
    pub pool_users: extern "C" fn(device: u32, pool: PoolId) -> u32,
    pub set_pool: extern "C" fn(device: u32, pool: PoolId, setting: PoolSetting) -> Status,
    pub begin_capture: extern "C" fn(device: u32, pool: PoolId) -> Status,
    /// Once the last of the device's captures has ended.
    pub end_capture: extern "C" fn(device: u32) -> Status,
    /// Lets `user` use the memory of `owner`.
    pub grant_access: extern "C" fn(user: u32, owner: u32) -> Status,
    /// Queues a copy that needs special care, and sets `is_queued`. Any other is left to the shim.
    pub copy: extern "C" fn(request: &CopyRequest, is_queued: &mut bool) -> Status,
    /// Inside an operator, may copy pageable memory to one of its operands, and wait for the current stream.
    /// `is_done` says whether it has made the copy.
    pub copy_staged: unsafe extern "C" fn(
        from: *const u8,
        size: usize,
        to: u64,
        device: u32,
        is_done: &mut bool,
    ) -> Status,
    pub share: extern "C" fn(address: u64, shared: &mut Shared) -> Status,
    /// Takes bytes that may end in a ticket. The address is zero if they don't.
    pub open_shared: unsafe extern "C" fn(
        bytes: *const u8,
        size: usize,
        device: u32,
        address: &mut u64,
    ) -> Status,
    pub close_shared: extern "C" fn(address: u64),
}

/// What the runtime calls. A tensor is a `TensorImpl`, and a storage a `StorageImpl`.
#[repr(C)]
pub struct ShimCalls {
    /// Takes the place of PyTorch's allocator, CUDA's or in a shim built without it the CPU's, and
    /// starts to watch its operators.
    pub install: unsafe extern "C" fn() -> Status,
    /// Whether operators are reported that have no watched storage, so that new ones can be watched.
    /// If not, and there are no claims, PyTorch's own operators skip the shim.
    pub set_watching: unsafe extern "C" fn(is_on: bool, has_claims: bool),
    /// Says that this thread's innermost saved-tensor hooks are ours.
    pub adopt_hooks: unsafe extern "C" fn(),
    pub current_stream: unsafe extern "C" fn(device: u32, stream: &mut JobStream) -> Status,
    pub current_phase: unsafe extern "C" fn() -> Phase,
    pub current_saver: unsafe extern "C" fn() -> Saver,
    /// The sequence number of the node that this thread makes next, or of the one that backward is
    /// running. That is `u64::MAX` for a node that no operator made, and for none.
    pub node_number: unsafe extern "C" fn(is_running: bool) -> u64,
    /// Whether PyTorch's own code on this thread may hold addresses beside those of its operands.
    pub hides_addresses: unsafe extern "C" fn() -> bool,
    /// Whether a collective has ended, on the device too. It may take the GIL.
    pub has_ended: unsafe extern "C" fn(work: *mut c_void) -> bool,
    /// It may free blocks, and take the GIL.
    pub forget_work: unsafe extern "C" fn(work: *mut c_void),
    /// Null if it has none that can be read.
    pub storage_of: unsafe extern "C" fn(tensor: *mut c_void) -> *mut c_void,
    pub view_storage: unsafe extern "C" fn(storage: *mut c_void) -> StorageView,
    /// Gives a storage with our deleter another context, and keeps a weak reference to it.
    pub claim_storage: unsafe extern "C" fn(storage: *mut c_void, context: u64),
    /// Drops that reference.
    pub forget_storage: unsafe extern "C" fn(storage: *mut c_void),
    /// Redirects every tensor on a storage, if it still has that context.
    pub repoint_storage: unsafe extern "C" fn(storage: *mut c_void, context: u64, data: u64),
    /// It may stop counting at one more than `most`.
    pub storage_users:
        unsafe extern "C" fn(storage: *mut c_void, context: u64, most: u32) -> StorageUsers,
    /// Arms or disarms the barrier of a storage, if it still has that context.
    pub set_barrier: unsafe extern "C" fn(storage: *mut c_void, context: u64, is_armed: bool),
    /// Disarms it for good. Its context is its address again.
    pub unclaim_storage: unsafe extern "C" fn(storage: *mut c_void, context: u64),
    /// Takes a strong reference to a claimed storage. False if it is dying.
    pub retain_storage: unsafe extern "C" fn(storage: *mut c_void) -> bool,
    /// Drops a strong reference. That may free its block, and take the GIL.
    pub release_storage: unsafe extern "C" fn(storage: *mut c_void),
    /// Gives a strong reference to a new storage with the same content.
    pub copy_storage: unsafe extern "C" fn(storage: *mut c_void, copy: &mut *mut c_void) -> Status,
    /// Makes a recorded call on other storages, one for each of its inputs. It gives a strong
    /// reference to the storage of each of its first `result_count` results, or null.
    pub replay: unsafe extern "C" fn(
        call: *mut c_void,
        inputs: *const *mut c_void,
        results: *mut *mut c_void,
        result_count: usize,
    ) -> Status,
    /// Whether a global setting that the call depends on has changed since it was recorded, or the call draws
    /// random numbers and an extension that does so too has been loaded.
    pub is_call_outdated: unsafe extern "C" fn(call: *mut c_void) -> bool,
    pub forget_call: unsafe extern "C" fn(call: *mut c_void),
    /// Gives a strong reference.
    pub new_storage: unsafe extern "C" fn(
        device: u32,
        size: u64,
        content: Content,
        made: &mut *mut c_void,
    ) -> Status,
    pub copy_rows: unsafe extern "C" fn(to: &Place, from: &Place, size: u64, rows: u64) -> Status,
    /// Makes a row-wise call on a tile of each input. It gives a strong reference to the result's storage.
    pub run_on_rows: unsafe extern "C" fn(
        call: *mut c_void,
        inputs: *const Place,
        rows: u64,
        result: &mut *mut c_void,
    ) -> Status,
    pub is_row_call_outdated: unsafe extern "C" fn(call: *mut c_void) -> bool,
    pub forget_row_call: unsafe extern "C" fn(call: *mut c_void),
    /// It is called under the runtime's locks.
    pub record: unsafe extern "C" fn(event: &Event),
    /// From the pool's own allocator. The address is zero if that has no memory.
    pub get_segment: unsafe extern "C" fn(request: &Request, address: &mut u64) -> Status,
    pub put_segment: unsafe extern "C" fn(device: u32, pool: PoolId, address: u64) -> Status,
    /// Has autograd keep a tensor itself, wherever it has saved it as an input. It needs the GIL.
    pub follow_saved: unsafe extern "C" fn(tensor: *mut c_void),
    /// Makes `successor` the input wherever a tensor that has died was saved. It needs the GIL.
    pub replace_saved: unsafe extern "C" fn(tensor: *mut c_void, successor: *mut c_void),
    /// Between these two, the script reads a node's saved tensors. They nest, and need the GIL.
    pub begin_asking: unsafe extern "C" fn(),
    pub end_asking: unsafe extern "C" fn(),
    /// The input for which `tensor` has been unpacked since `begin_asking`, or null. It lives until
    /// `end_asking`. If it has died, `tensor` takes its place.
    pub asked_input: unsafe extern "C" fn(tensor: *mut c_void) -> *mut c_void,
    /// Takes a weak reference to a tensor and notes its autograd history, until `forget_tensor`.
    pub remember_tensor: unsafe extern "C" fn(tensor: *mut c_void),
    pub forget_tensor: unsafe extern "C" fn(tensor: *mut c_void),
    /// Whether a tensor has more than one strong reference in C++. False for null.
    pub is_shared: unsafe extern "C" fn(tensor: *mut c_void) -> bool,
    /// Whether a tensor has autograd state that a successor would lack: a gradient, a call of `retain_grad`,
    /// or another history than when it was saved. False for null.
    pub has_own_state: unsafe extern "C" fn(tensor: *mut c_void) -> bool,
    /// The Python dictionary of the hooks that a tensor's node runs for it, as a borrowed reference, or null.
    pub backward_hooks: unsafe extern "C" fn(tensor: *mut c_void) -> *mut c_void,
    /// Fails as autograd does unless a saved tensor is at this version.
    pub check_saved: unsafe extern "C" fn(tensor: *mut c_void, version: u32) -> Status,
    /// Whether our pack hook has been given a result of the node that saves it. It answers once for each.
    pub packs_result: unsafe extern "C" fn() -> bool,
    /// Visits the Python objects of the saved inputs that autograd does not keep itself. It needs the GIL,
    /// and `visit` must call neither Python nor the shim.
    pub visit_saved: unsafe extern "C" fn(
        visit: extern "C" fn(visitor: *mut c_void, python_object: *mut c_void),
        visitor: *mut c_void,
    ),
    /// Describes a view and its base, without keeping their storage alive. `forget_outline` drops the result,
    /// which is null for a tensor that is no view.
    pub outline_view: unsafe extern "C" fn(view: *mut c_void) -> *mut c_void,
    /// Turns a tensor that autograd has just unpacked into that view, of `base` or, for null, of a tensor like
    /// the old base. It needs the GIL.
    pub restore_view: unsafe extern "C" fn(
        outline: *mut c_void,
        tensor: *mut c_void,
        base: *mut c_void,
    ) -> Status,
    pub forget_outline: unsafe extern "C" fn(outline: *mut c_void),
    /// Whether two tensors read the same elements of one storage, in the same way.
    pub is_same_view: unsafe extern "C" fn(one: *mut c_void, other: *mut c_void) -> bool,
}

/// The shim's one exported function, `halomem_connect`. It returns null for another version.
pub type Connect =
    unsafe extern "C" fn(version: u32, runtime: &'static RuntimeCalls) -> *const ShimCalls;
