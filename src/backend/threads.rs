//! Sharing work that one core is too slow for, such as filling memory, among several threads.

use std::sync::OnceLock;
use std::thread;

/// More threads than this gain nothing, since memory can't keep up with them.
const MOST: usize = 16;

fn most() -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    *CORES.get_or_init(|| thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST)))
}

/// Runs `work` on up to `threads` threads, this one included, and passes each its index. Fewer threads may
/// start, so `work` has to take its items from a shared queue and not choose them by index.
pub(crate) fn in_parallel<T: Send>(threads: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let work = &work;
        let start = |index| thread::Builder::new().spawn_scoped(scope, move || work(index));
        let others: Vec<_> = (1..threads.min(most())).flat_map(start).collect();
        let end = |it: thread::Result<T>| it.unwrap_or_else(|it| std::panic::resume_unwind(it));
        [work(0)].into_iter().chain(others.into_iter().map(|other| end(other.join()))).collect()
    })
}
