// The C functions through which the shim and the runtime call each other.
// Generated from src/torch/table.rs by `make header`.

#pragma once

#include <cstddef>
#include <cstdint>

namespace halomem {

// It changes whenever anything below does. Each side refuses any other.
constexpr static const uint32_t TABLE_VERSION = 18;

// Deferred storages have addresses from here on, where no memory can be.
constexpr static const uint64_t NOWHERE = 4611686018427387904;

// Smaller copies are not offered to `copy_staged`: they would end before its threads had started.
constexpr static const uint64_t SMALLEST_STAGED_COPY = (8 << 20);

enum class Outcome {
  Done,
  OutOfMemory,
  Failed,
};

// What the calling thread is doing.
enum class Phase {
  // Autograd records its operators.
  Forward,
  Backward,
  Other,
};

// Whose hooks get what autograd saves on the calling thread.
enum class Saver {
  // Nothing is saved.
  Nobody,
  Us,
  Others,
};

// What a new storage holds.
enum class Content {
  Any,
  Zeros,
  // Nothing: it has no memory.
  Deferred,
};

enum class EventKind {
  Allocated,
  Freed,
  // An object that was allocated earlier came to the device.
  Arrived,
  // It was moved away or dropped, and lives on.
  Left,
  Mapped,
  Unmapped,
  // As `Mapped`, for a segment from outside the heap.
  SegmentAdded,
  SegmentRemoved,
};

// What an operator may do to a storage, from the least to the most.
enum class Access {
  Read,
  // It declares no write, but it is not PyTorch's own.
  Unknown,
  Write,
  // It may go on using the address after it has returned.
  Keep,
};

// What a row-wise operator makes of a matrix.
enum class RowKind {
  // Another of its shape.
  Map,
  Softmax,
  InPlace,
  // A matrix of zeros, with its rows among them.
  Spread,
  // A few values for each row.
  Reduce,
  // Likewise, by way of a temporary as large as the matrix.
  LogSumExp,
  // One number, for which it needs the matrix whole.
  Total,
};

// Whose C++ takes an address.
enum class Taker {
  PyTorch,
  // An extension that is known to keep no address after its call.
  Borrower,
  Extension,
};

// How a saved tensor is kept.
enum class Keeping {
  // With no hooks.
  AsStock,
  // Our hooks in Python get it.
  InPython,
  // As another tensor on its storage. That keeps no cycle through its node, and lets it be parked.
  Alias,
};

enum class PoolSetting {
  OwnAllocator,
  LastResort,
  NoLastResort,
  NeverSplit,
};

struct Status {
  Outcome outcome;
  // Null if it is done. It is valid until this thread's next call.
  const char *message;
};

struct JobStream {
  uint64_t handle;
  // Whether it may be another library's. PyTorch never destroys its own.
  bool is_foreign;
};

// A storage's fields.
struct StorageView {
  uint64_t data;
  // What our deleter will be called with, or zero if it has another deleter.
  uint64_t context;
  uint64_t size;
  uint32_t device;
};

// Who can reach a storage.
struct StorageUsers {
  // Tensors and other C++ objects. Zero once its memory has passed to another owner.
  uint32_t count;
  // Whether there are weak references beside ours, or Python code is known to hold it.
  bool has_others;
  // Its Python object, or null.
  void *python_object;
};

// The first of some rows in a storage, and the bytes from each to the next.
struct Place {
  void *storage;
  uint64_t offset;
  uint64_t stride;
};

// PyTorch's name for a private pool, of which one half is zero. Both are for no pool.
struct PoolId {
  uint64_t of_graph;
  uint64_t of_user;
};

// A part of a segment.
struct Piece {
  // Zero if it is free.
  uint64_t object;
  uint64_t address;
  uint64_t size;
  uint64_t requested;
  uint64_t stream;
};

// A change to a device's memory.
struct Event {
  EventKind kind;
  uint32_t device;
  PoolId pool;
  // Its size is zero for an object that is allocated or freed while it is not on the device.
  Piece piece;
  // The device's bytes afterwards.
  uint64_t allocated;
  uint64_t reserved;
};

struct Request {
  uint64_t size;
  uint32_t device;
  JobStream stream;
  PoolId pool;
  // The address in the pool that the block must have, or zero for any.
  uint64_t address;
};

// What the runtime calls. A tensor is a `TensorImpl`, and a storage a `StorageImpl`.
struct ShimCalls {
  // Takes the place of PyTorch's allocator, CUDA's or in a shim built without it the CPU's, and
  // starts to watch its operators.
  Status (*install)();
  // Whether operators are reported that have no watched storage, so that new ones can be watched.
  // If not, and there are no claims, PyTorch's own operators skip the shim.
  void (*set_watching)(bool is_on, bool has_claims);
  // Says that this thread's innermost saved-tensor hooks are ours.
  void (*adopt_hooks)();
  Status (*current_stream)(uint32_t device, JobStream *stream);
  Phase (*current_phase)();
  Saver (*current_saver)();
  // The sequence number of the node that this thread makes next, or of the one that backward is
  // running. That is `u64::MAX` for a node that no operator made, and for none.
  uint64_t (*node_number)(bool is_running);
  // Whether PyTorch's own code on this thread may hold addresses beside those of its operands.
  bool (*hides_addresses)();
  // Whether a collective has ended, on the device too. It may take the GIL.
  bool (*has_ended)(void *work);
  // It may free blocks, and take the GIL.
  void (*forget_work)(void *work);
  // Null if it has none that can be read.
  void *(*storage_of)(void *tensor);
  StorageView (*view_storage)(void *storage);
  // Gives a storage with our deleter another context, and keeps a weak reference to it.
  void (*claim_storage)(void *storage, uint64_t context);
  // Drops that reference.
  void (*forget_storage)(void *storage);
  // Redirects every tensor on a storage, if it still has that context.
  void (*repoint_storage)(void *storage, uint64_t context, uint64_t data);
  // It may stop counting at one more than `most`.
  StorageUsers (*storage_users)(void *storage, uint64_t context, uint32_t most);
  // Arms or disarms the barrier of a storage, if it still has that context.
  void (*set_barrier)(void *storage, uint64_t context, bool is_armed);
  // Disarms it for good. Its context is its address again.
  void (*unclaim_storage)(void *storage, uint64_t context);
  // Takes a strong reference to a claimed storage. False if it is dying.
  bool (*retain_storage)(void *storage);
  // Drops a strong reference. That may free its block, and take the GIL.
  void (*release_storage)(void *storage);
  // Gives a strong reference to a new storage with the same content.
  Status (*copy_storage)(void *storage, void **copy);
  // Makes a recorded call on other storages, one for each of its inputs. It gives a strong
  // reference to the storage of each of its first `result_count` results, or null.
  Status (*replay)(void *call, void *const *inputs, void **results, size_t result_count);
  // Whether a global setting that the call depends on has changed since it was recorded, or the call draws
  // random numbers and an extension that does so too has been loaded.
  bool (*is_call_outdated)(void *call);
  void (*forget_call)(void *call);
  // Gives a strong reference.
  Status (*new_storage)(uint32_t device, uint64_t size, Content content, void **made);
  Status (*copy_rows)(const Place *to, const Place *from, uint64_t size, uint64_t rows);
  // Makes a row-wise call on a tile of each input. It gives a strong reference to the result's storage.
  Status (*run_on_rows)(void *call, const Place *inputs, uint64_t rows, void **result);
  bool (*is_row_call_outdated)(void *call);
  void (*forget_row_call)(void *call);
  // It is called under the runtime's locks.
  void (*record)(const Event *event);
  // From the pool's own allocator. The address is zero if that has no memory.
  Status (*get_segment)(const Request *request, uint64_t *address);
  Status (*put_segment)(uint32_t device, PoolId pool, uint64_t address);
  // Has autograd keep a tensor itself, wherever it has saved it as an input. It needs the GIL.
  void (*follow_saved)(void *tensor);
  // Makes `successor` the input wherever a tensor that has died was saved. It needs the GIL.
  void (*replace_saved)(void *tensor, void *successor);
  // Between these two, the script reads a node's saved tensors. They nest, and need the GIL.
  void (*begin_asking)();
  void (*end_asking)();
  // The input for which `tensor` has been unpacked since `begin_asking`, or null. It lives until
  // `end_asking`. If it has died, `tensor` takes its place.
  void *(*asked_input)(void *tensor);
  // Takes a weak reference to a tensor and notes its autograd history, until `forget_tensor`.
  void (*remember_tensor)(void *tensor);
  void (*forget_tensor)(void *tensor);
  // Whether a tensor has more than one strong reference in C++. False for null.
  bool (*is_shared)(void *tensor);
  // Whether a tensor has autograd state that a successor would lack: a gradient, a call of `retain_grad`,
  // or another history than when it was saved. False for null.
  bool (*has_own_state)(void *tensor);
  // The Python dictionary of the hooks that a tensor's node runs for it, as a borrowed reference, or null.
  void *(*backward_hooks)(void *tensor);
  // Fails as autograd does unless a saved tensor is at this version.
  Status (*check_saved)(void *tensor, uint32_t version);
  // Whether our pack hook has been given a result of the node that saves it. It answers once for each.
  bool (*packs_result)();
  // Visits the Python objects of the saved inputs that autograd does not keep itself. It needs the GIL,
  // and `visit` must call neither Python nor the shim.
  void (*visit_saved)(void (*visit)(void *visitor, void *python_object), void *visitor);
  // Describes a view and its base, without keeping their storage alive. `forget_outline` drops the result,
  // which is null for a tensor that is no view.
  void *(*outline_view)(void *view);
  // Turns a tensor that autograd has just unpacked into that view, of `base` or, for null, of a tensor like
  // the old base. It needs the GIL.
  Status (*restore_view)(void *outline, void *tensor, void *base);
  void (*forget_outline)(void *outline);
  // Whether two tensors read the same elements of one storage, in the same way.
  bool (*is_same_view)(void *one, void *other);
};

// One tensor among an operator's arguments.
struct Operand {
  // As in `StorageView`.
  uint64_t context;
  Access access;
  // Whether the results depend on its content, so that a replay needs it.
  bool is_input;
  // Whether every byte of its storage is written, with no regard to what was there.
  bool is_filled;
  bool requires_grad;
};

// An operator's call, kept so that it can be made again.
struct Recording {
  // The runtime owns it, and gives it to `forget_call` in the end.
  void *call;
  // Null, or likewise a call that gives the one input back from the one result.
  void *inverse;
  // Its cost, as the bytes that the device's memory could move in the same time.
  uint64_t work;
  // For a cast, a hash of all that decides its result beside the input's content. Otherwise zero.
  uint64_t cast;
  // If each thread has to build a plan for these shapes before it can make the call, a hash of them.
  uint64_t plan;
  // How many of the last results the call does not make, but takes after its other inputs.
  size_t reused;
};

// Where the rows of a tensor lie in its storage, in bytes. They come in runs of `run` rows.
struct Rows {
  uint64_t offset;
  uint64_t size;
  uint64_t stride;
  uint64_t run;
  // With one run, it is `stride` times `run`.
  uint64_t run_stride;
};

struct RowInput {
  void *storage;
  Rows rows;
};

// A call of an operator that gives the same bits on a tile of rows as on the whole.
struct RowWise {
  RowKind kind;
  uint32_t device;
  // The matrix, in elements, and the fewest rows that a tile should have.
  uint64_t rows;
  uint64_t width;
  uint64_t least_rows;
  // The bytes of the result for each row.
  uint64_t row_size;
  // Null for a spread or a total. The runtime gives it to `forget_row_call` in the end.
  void *call;
  const RowInput *inputs;
  size_t input_count;
  // How many rows a spread's input has, and where they go.
  uint64_t spread_rows;
  Rows spread;
};

struct Count {
  uint64_t current;
  uint64_t peak;
  uint64_t added;
  uint64_t removed;
};

// One device's figures. A tensor that is in the host tier does not count.
struct Statistics {
  Count blocks;
  Count allocated;
  Count requested;
  Count reserved;
  // Those from the pools' own allocators.
  Count segments;
  uint64_t maps;
  uint64_t unmaps;
  uint64_t refusals;
};

// A range of mapped addresses.
struct Segment {
  uint32_t device;
  PoolId pool;
  // From one, in the order in which a pool got it from outside the heap. Otherwise zero.
  uint32_t number;
  // They cover it, in order.
  const Piece *pieces;
  size_t piece_count;
};

struct CopyRequest {
  uint64_t to;
  uint32_t to_device;
  uint64_t from;
  uint32_t from_device;
  uint64_t size;
  uint64_t stream;
  uint32_t stream_device;
  // Whether the two devices have access to each other.
  bool is_granted;
};

// What another process needs to map a block. The lists are valid until this thread's next call.
struct Shared {
  // Of the block within the first page.
  uint64_t offset;
  uint64_t page_size;
  // This process's file descriptor for each page.
  const int32_t *files;
  size_t file_count;
  // With this, halomem in the other process gets the descriptors without tracing rights.
  const uint8_t *ticket;
  size_t ticket_size;
};

// What the shim calls.
struct RuntimeCalls {
  // The address is zero in a forked child, which allocates as stock PyTorch does.
  Status (*allocate)(const Request *request, uint64_t *address);
  // Takes an address, or the context that a storage was given. False if it is not ours.
  bool (*free)(uint64_t context);
  // Before an operator. Unless it fails, its storages are disarmed and stay where they are until
  // this thread's matching `end_operator`. Its id is equal for all its calls.
  Status (*begin_operator)(uint64_t id, const Operand *operands, size_t count, bool *wants_recording);
  // Takes the storages of its results, of which some may be null, and a recording or null.
  void (*end_operator)(void *const *results, size_t count, const Recording *recording);
  // Before `end_operator`, for a collective that may go on after it. The runtime owns `work`, which
  // is null if there is none to ask.
  Status (*outlast_operator)(const Operand *operands, size_t count, void *work, bool is_async);
  // Before an operator, waits while another thread runs `alone`. True if `leave_operator` has to follow it.
  bool (*enter_operator)();
  void (*leave_operator)();
  // Calls `work` while no other thread runs Python or an operator.
  Status (*alone)(void (*work)(void*), void *argument);
  // Until this thread gives `guard` to `unlock_generators`, no other thread's operator draws random
  // numbers. With `stops_python`, no other thread runs Python either.
  Status (*lock_generators)(bool stops_python, void **guard);
  void (*unlock_generators)(void *guard);
  // Whether an extension may use a generator with neither an operator nor the GIL.
  bool (*has_drawing_extension)();
  // The bytes of the pieces in which an operator on lists should run, or zero to run it whole.
  uint64_t (*piece_size)(uint32_t device, uint64_t new_bytes);
  // How many of the last bytes of an optimizer's update to offer for postponing.
  uint64_t (*tail_of_update)(uint32_t device, uint64_t total);
  // Offers a recorded call that has not been made, with an operand and a storage for each of its inputs.
  // The runtime owns the call, whether or not it takes the offer.
  Status (*postpone)(void *call,
                     const Operand *operands,
                     void *const *storages,
                     size_t count,
                     bool *is_taken);
  // Whether to describe a call, of which only the fields up to `least_rows` are set. It `goes_on` with a
  // chain if one of its tensors is deferred.
  bool (*wants_row_wise)(const RowWise *wise, bool goes_on);
  // Takes over the call. It gives a strong reference to its result's storage, or null to have it run whole.
  Status (*run_row_wise)(const RowWise *wise, void **result);
  // The barrier: something takes an armed storage's address. Unless it fails, it disarms that.
  Status (*expose)(uint64_t context);
  // On whose behalf the code at `caller` takes a tensor's address, or else its storage.
  Taker (*find_taker)(uint64_t caller, bool takes_storage);
  // Before an extension takes a storage's address, armed or not.
  Status (*give_address)(uint64_t context, Taker taker);
  // The tensor with this Python object may be about to get another's `.data`, or another shape.
  void (*before_new_data)(void *python_object);
  // Whether a new tensor could take the place of the one with this Python object, which may be null.
  bool (*is_replaceable)(void *python_object);
  // The shim has made `successor` the input wherever a tensor that has died was saved.
  void (*note_successor)(void *dead, void *successor);
  // For a dense tensor's Python object and storage, of which either may be null. An alias is a hold on
  // the storage, whose context the next three take.
  Keeping (*how_to_keep)(void *python_object, void *storage, uint64_t *context);
  // Whether a compiled forward has returned on this thread, with no node of autograd's made since.
  bool (*has_graph_returned)(uint64_t next_node);
  // Once the alias exists. It counts even if this fails.
  Status (*hold)(uint64_t context);
  // Makes the storage usable. The caller has a tensor on it that is no hold.
  Status (*unpack)(uint64_t context);
  // Before the alias dies.
  void (*release)(uint64_t context);
  Status (*record_stream)(uint64_t address, JobStream stream, uint32_t stream_device);
  // The block that holds an address. Its object is zero if there is none.
  Piece (*block_at)(uint64_t address, uint32_t *device);
  Status (*empty_cache)(bool pools_only);
  Status (*room_for_scratch)(uint32_t device, uint64_t *size);
  Status (*set_fraction)(uint32_t device, double fraction);
  double (*fraction)(uint32_t device);
  Statistics (*statistics)(uint32_t device);
  void (*pool_statistics)(uint32_t device,
                          void (*visit)(void *visitor, PoolId pool, Count reserved),
                          void *visitor);
  // The peaks, or else the totals.
  void (*reset_statistics)(uint32_t device, bool peaks);
  // Those of one pool, or with none, all.
  void (*segments)(PoolId pool, void (*visit)(void *visitor, const Segment *segment), void *visitor);
  Status (*retain_pool)(uint32_t device, PoolId pool);
  Status (*release_pool)(uint32_t device, PoolId pool);
  uint32_t (*pool_users)(uint32_t device, PoolId pool);
  Status (*set_pool)(uint32_t device, PoolId pool, PoolSetting setting);
  Status (*begin_capture)(uint32_t device, PoolId pool);
  // Once the last of the device's captures has ended.
  Status (*end_capture)(uint32_t device);
  // Lets `user` use the memory of `owner`.
  Status (*grant_access)(uint32_t user, uint32_t owner);
  // Queues a copy that needs special care, and sets `is_queued`. Any other is left to the shim.
  Status (*copy)(const CopyRequest *request, bool *is_queued);
  // Inside an operator, may copy pageable memory to one of its operands, and wait for the current stream.
  // `is_done` says whether it has made the copy.
  Status (*copy_staged)(const uint8_t *from,
                        size_t size,
                        uint64_t to,
                        uint32_t device,
                        bool *is_done);
  Status (*share)(uint64_t address, Shared *shared);
  // Takes bytes that may end in a ticket. The address is zero if they don't.
  Status (*open_shared)(const uint8_t *bytes, size_t size, uint32_t device, uint64_t *address);
  void (*close_shared)(uint64_t address);
};

// The shim's one exported function, `halomem_connect`. It returns null for another version.
using Connect = const ShimCalls*(*)(uint32_t version, const RuntimeCalls *runtime);

}  // namespace halomem
