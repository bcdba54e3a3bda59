//! Keeping other threads away from PyTorch's default generators, whose state a recording copies and a replay swaps.
//!
//! PyTorch's random operators run one at a time, under a lock. Python code reads and sets a generator's state
//! with the GIL held, so recordings and replays take the GIL too. Neither lock stops an extension or a CUDA
//! graph that draws random numbers by itself, so once the job has either, no random operator is recorded.

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use super::{gil, process, threads};

static LOCK: ReentrantMutex<()> = ReentrantMutex::new(());

/// A guard that keeps other threads' operators from drawing random numbers.
pub(crate) struct GeneratorGuard {
    _gil: Option<gil::Held>,
    _lock: ReentrantMutexGuard<'static, ()>,
}

impl GeneratorGuard {
    /// Waits for the generators' lock. With `stops_python`, the guard holds the GIL too.
    pub fn take(stops_python: bool) -> Self {
        let lock = threads::lock(&LOCK);
        // Some kernels allocate under a generator's own lock, for which Python waits with the GIL held. An
        // allocation that records its Python stack needs the GIL, and would deadlock unless this thread has
        // it already.
        let takes_stacks = || process::open_devices().any(|it| it.runtime.origins.takes_stacks());
        Self { _gil: (stops_python || takes_stacks()).then(gil::hold).flatten(), _lock: lock }
    }
}
