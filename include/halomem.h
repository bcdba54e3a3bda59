// halomem's C API. See docs/kernels.md.
// Generated from src/ffi/c/mod.rs by `make header`.

#ifndef HALOMEM_H
#define HALOMEM_H

#include <stdint.h>

// The size of a `halomem_handle`.
#define HALOMEM_HANDLE_BYTES 64

// How a call ended. After anything but `HALOMEM_OK`, `halomem_last_error` says more.
typedef enum halomem_status {
  // It worked.
  HALOMEM_OK = 0,
  // Neither the budget nor the host's limit has room.
  HALOMEM_FULL = 1,
  // The service did not answer a kernel in time.
  HALOMEM_TIMEOUT = 2,
  // The service has stopped.
  HALOMEM_STOPPED = 3,
  // The block was free already.
  HALOMEM_DOUBLE_FREE = 4,
  // The address is not that of a block of this heap.
  HALOMEM_FOREIGN_FREE = 5,
  // A kernel was built for another version of halomem.
  HALOMEM_BAD_HANDLE = 6,
  // There is no usable GPU, or the driver refused a call.
  HALOMEM_DRIVER = 7,
  // An argument or a setting is wrong.
  HALOMEM_INVALID = 8,
} halomem_status;

// What a kernel takes by value. `halomem.cuh` defines it, also as `halomem::Heap`.
typedef struct halomem_handle halomem_handle;

// A heap, with a runtime of its own. Any thread may use it.
typedef struct halomem_heap halomem_heap;

// Start from all zeros, which are the defaults. These override the environment, and that the file.
typedef struct halomem_options {
  // The path of a TOML file. By default `HALOMEM_CONFIG`, if that is set.
  const char *config;
  // The most GPU memory to use, like "24GiB" or "80%". By default, what is free.
  const char *budget;
  // The most host memory to use past the budget. By default, what is available.
  const char *host_budget;
  // Bytes for small blocks that are mapped at once. Within them, no kernel waits for the host.
  uint64_t reserve;
  // How long a GPU thread waits for the host, in microseconds. By default 30 s.
  uint64_t timeout_us;
  // The CUDA ordinal.
  uint32_t device;
  // If not zero, every free is checked in full and waits for the verdict.
  uint32_t checked;
} halomem_options;

// A heap's figures.
typedef struct halomem_stats {
  // Its pages on the GPU.
  uint64_t device_bytes;
  // Its pages in the host's memory.
  uint64_t host_bytes;
  // The most that those two have added up to.
  uint64_t peak_bytes;
  // Its tables. Each slab in use also has a bitmap, of at most 0.8% of it.
  uint64_t table_bytes;
  // The slabs that the device has, empty ones included.
  uint64_t slab_bytes;
  // The large blocks, and those that the host allocated.
  uint64_t block_bytes;
  // Bytes copied between tiers.
  uint64_t bytes_moved;
  // Requests from the device.
  uint64_t requests;
  // The batches that they were served in.
  uint64_t batches;
  // Those that a thread gave up waiting for.
  uint64_t cancelled;
} halomem_stats;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Opens a heap and starts its service. `options` may be null. On failure `*heap` is null.
enum halomem_status halomem_open(const struct halomem_options *options, struct halomem_heap **heap);

// Waits for the device, and frees the heap with all its blocks. Null is ignored.
void halomem_close(struct halomem_heap *heap);

// Gives the handle for kernels. It never changes, but call this before each launch, on its thread.
enum halomem_status halomem_prepare(const struct halomem_heap *heap, struct halomem_handle *handle);

// Gives a block, aligned to 512 bytes, that any stream may use at once and any GPU thread may free.
// On failure `*block` is null.
enum halomem_status halomem_malloc(const struct halomem_heap *heap, uint64_t size, void **block);

// Frees a block, whoever allocated it, after the work now queued on `stream`, a `cudaStream_t`.
// Null is ignored. A kernel's small block is freed by a kernel, so `halomem_check` tells of a mistake.
enum halomem_status halomem_free(const struct halomem_heap *heap,
                                 void *block,
                                 void *stream);

// Copies from a block to the caller's host memory, and waits for `stream`. Unlike `cudaMemcpy`, it
// is safe while another thread rebalances.
enum halomem_status halomem_read(const struct halomem_heap *heap,
                                 void *to,
                                 const void *from,
                                 uint64_t size,
                                 void *stream);

// Copies from the caller's host memory to a block, and waits for `stream`.
enum halomem_status halomem_write(const struct halomem_heap *heap,
                                  void *to,
                                  const void *from,
                                  uint64_t size,
                                  void *stream);

// Reports `accesses` to `size` bytes of large blocks, as `halomem::touch` does in a kernel.
enum halomem_status halomem_touch(const struct halomem_heap *heap,
                                  const void *start,
                                  uint64_t size,
                                  uint64_t accesses);

// Waits for `stream` and all other work on the GPU, and moves pages of large blocks between the GPU
// and the host as the policy decides. Addresses stay. `halomem_prepare` waits until it has ended.
// It is refused between another thread's `halomem_prepare` and that thread's `halomem_check`.
enum halomem_status halomem_rebalance(const struct halomem_heap *heap, void *stream);

// Waits for `stream`, and gives the system every page that holds no block, the reserve too.
enum halomem_status halomem_trim(const struct halomem_heap *heap, void *stream);

// Gives the reason for a failure in a kernel, and forgets it. Call again for one of another kind.
enum halomem_status halomem_check(const struct halomem_heap *heap);

// Gives the heap's figures.
enum halomem_status halomem_get_stats(const struct halomem_heap *heap, struct halomem_stats *stats);

// Stops the service. Blocks stay valid, and a kernel that needs the host gets null at once.
enum halomem_status halomem_stop(const struct halomem_heap *heap);

// The text of this thread's latest error. It is valid until the next one, and never null.
const char *halomem_last_error(void);

// Gives a block, aligned to 512 bytes, for later work on `stream`, as `cudaMallocAsync` does. It
// may be one that this stream has only just freed, and during a capture it is the graph's. Only
// `halomem_free` frees it, and CUDA's own calls copy it. On failure `*block` is null.
enum halomem_status halomem_malloc_async(const struct halomem_heap *heap,
                                         uint64_t size,
                                         void *stream,
                                         void **block);

// Call it just before `cudaStreamBeginCapture`. It waits for the device. Graphs with the same
// `pool`, which is any number, share memory and must not run at the same time.
enum halomem_status halomem_begin_capture(const struct halomem_heap *heap, uint64_t pool);

// Call it just after `cudaStreamEndCapture`, also if the capture failed.
enum halomem_status halomem_end_capture(const struct halomem_heap *heap);

// Says that one of the pool's graphs will not be launched again. After the last, it waits for the
// device, and the pool's memory returns to the heap.
enum halomem_status halomem_release_graph(const struct halomem_heap *heap, uint64_t pool);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* HALOMEM_H */
