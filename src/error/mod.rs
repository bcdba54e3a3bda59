//! What can go wrong.

mod failure;

use std::fmt::Display;
use std::io::{self, Write};

use crate::{Bytes, ObjectId};
pub use failure::{Failure, Reason};

/// A result whose error is halomem's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Every error names its cause and, where there is one, the next step.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is wrong. The text says where it was given.
    #[error("{0}")]
    Config(String),

    /// A trace or a model can't be read or written. The text names the file, and the place in it.
    #[error("{0}")]
    File(String),

    /// No tier has room. Nothing was lost, and a smaller request can succeed.
    #[error(
        "Tried to allocate {requested}. The {fast_name} tier holds {fast_used} of its \
         {fast_capacity}, and the host tier holds {slow_used} of {slow_limit}. \
         Neither has that much free in one piece. \
         Use a smaller batch, or raise the budget (--budget) or the host limit (--host-budget)."
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The size asked for.
        requested: Bytes,
        /// `device` or `hbm`.
        fast_name: &'static str,
        /// Bytes in use in the fast tier.
        fast_used: Bytes,
        /// The budget, less what other processes have taken of it.
        fast_capacity: Bytes,
        /// Bytes in use in the host tier.
        slow_used: Bytes,
        /// The host tier's limit and where it comes from.
        slow_limit: String,
    },

    /// The allocator that a private pool was made with has no memory.
    #[error("Tried to allocate {requested} from the pool's own allocator, which refused.")]
    #[non_exhaustive]
    PoolIsFull {
        /// The size of the segment asked for.
        requested: Bytes,
    },

    /// An operator that halomem called ran out of memory. It has the text of PyTorch's error.
    #[doc(hidden)]
    #[error("{0}")]
    NoRoomInPyTorch(String),

    /// The CUDA backend was asked for and can't start.
    #[error("no usable GPU: {0}")]
    NoGpu(String),

    /// The driver or the kernel refused a call.
    #[error("{call} failed: {detail}")]
    Backend {
        /// The call that failed.
        call: &'static str,
        /// What it answered.
        detail: String,
    },

    /// A call on a [`KernelHeap`](crate::KernelHeap) failed.
    #[error(transparent)]
    Heap(#[from] Failure),

    /// The caller named an object that can't be used in this way.
    #[error("{id} {problem}")]
    Object {
        /// The object.
        id: ObjectId,
        /// What is wrong.
        problem: &'static str,
    },
}

impl Error {
    #[cfg(feature = "python")]
    pub(crate) fn is_out_of_memory(&self) -> bool {
        matches!(
            self,
            Self::OutOfMemory { .. } | Self::PoolIsFull { .. } | Self::NoRoomInPyTorch(_)
        )
    }

    pub(crate) fn backend(call: &'static str, detail: impl ToString) -> Self {
        Self::Backend { call, detail: detail.to_string() }
    }
}

/// Prints a failure that can't be returned to a caller. It uses a single write, since ranks share stderr.
pub(crate) fn tell(message: impl Display) {
    _ = io::stderr().write_all(format!("halomem: {message}\n").as_bytes());
}
