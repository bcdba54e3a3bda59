//! What `_torch/checkpoints.py` needs to have a checkpoint's recomputed tensors saved through us.

use pyo3::prelude::*;

use crate::Bytes;
use crate::torch::process;
use crate::torch::recording::IS_RECOMPUTING;

/// Whether a checkpointed region that saves this many bytes is large enough to be saved through our hooks.
#[pyfunction]
pub(super) fn is_short_of_room_for(bytes: u64) -> bool {
    process::is_watching()
        && process::open_devices().any(|device| Bytes(bytes) > device.runtime.capacity() / 2)
}

/// Sets whether this thread's innermost hooks pass what they get on to ours, and returns the old value.
#[pyfunction]
pub(super) fn pack_recomputed(is_on: bool) -> bool {
    IS_RECOMPUTING.replace(is_on)
}
