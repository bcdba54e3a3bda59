//! Measuring a node where the firmware gives no figures.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::Node;
use crate::Bytes;
use crate::backend::mapping::{self, HUGE_PAGE, pointer};
use crate::units::Span;

/// The size of the buffer that is read: several times the largest caches.
const BUFFER: Bytes = Bytes::mib(512);
const LINE: usize = 64;
const HOPS: usize = 1 << 16;

/// If any usable node lacks a figure, measures them all: firmware's figures are peaks, and don't
/// compare with measured ones.
pub(super) fn fill_in(nodes: &mut [Node]) {
    let is_usable = |node: &Node| node.allowed && !node.near_cpus.is_empty();
    if nodes.iter().any(|node| is_usable(node) && node.bandwidth.and(node.latency_ns).is_none()) {
        for node in nodes.iter_mut().filter(|node| is_usable(node)) {
            if let Some((bandwidth, latency)) = measure(node) {
                (node.bandwidth, node.latency_ns) = (Some(bandwidth), Some(latency));
                node.measured = true;
            }
        }
    }
}

fn measure(node: &Node) -> Option<(Bytes, u64)> {
    let room = node.available_bytes.min(crate::backend::limits::host_room().free);
    let len = Some(BUFFER.min(room / 2).round_down(HUGE_PAGE)).filter(|&len| len > Bytes::ZERO)?;
    let span = Span::new(mapping::map(len, HUGE_PAGE).ok()??, len);
    let figures = mapping::prefer(span, &[node.id]).ok().and_then(|()| {
        mapping::populate(span);
        // SAFETY: the range is mapped, aligned and nobody else's until it is unmapped below.
        let words =
            unsafe { std::slice::from_raw_parts(pointer(span.start).cast(), len.usize() / 8) };
        let cpus = &node.near_cpus;
        let bandwidth = (0..3).filter_map(|_| bandwidth(words, cpus)).max()?;
        Some((bandwidth, on_each(&cpus[..1], |_| latency(words))?[0]))
    });
    _ = mapping::unmap(span);
    figures
}

/// Measures bandwidth on all `cpus` at once, since one core alone reads HBM no faster than DRAM.
fn bandwidth(words: &[u64], cpus: &[u32]) -> Option<Bytes> {
    let share = words.len() / cpus.len();
    // An agreed start time replaces a barrier, which would hang if a thread could not be made.
    let start = Instant::now() + Duration::from_micros(1000 + 50 * cpus.len() as u64);
    let ends = on_each(cpus, |index| {
        std::thread::sleep(start.saturating_duration_since(Instant::now()));
        let lines = words[index * share..][..share].iter().step_by(LINE / 8);
        black_box(lines.fold(0, |sum, word| sum ^ word));
        Instant::now()
    })?;
    let time = (ends.into_iter().max()? - start).as_secs_f64();
    Some(Bytes((size_of_val(words) as f64 / time) as u64))
}

/// Measures a read's nanoseconds. Each address depends on the word before, so reads can't overlap.
fn latency(words: &[u64]) -> u64 {
    let (began, mut state) = (thread_time(), 1u64);
    for _ in 0..HOPS {
        let index = ((state >> 32) * words.len() as u64) >> 32;
        state = (state + words[index as usize]).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ 1;
    }
    black_box(state);
    (thread_time() - began).as_nanos() as u64 / HOPS as u64
}

/// Runs `work` on a thread for each of the CPUs.
fn on_each<T: Send>(cpus: &[u32], work: impl Fn(usize) -> T + Sync) -> Option<Vec<T>> {
    std::thread::scope(|scope| {
        let start = |(index, &cpu): (usize, &u32)| {
            let work = &work;
            std::thread::Builder::new().spawn_scoped(scope, move || {
                run_on(cpu);
                work(index)
            })
        };
        let threads: Vec<_> = cpus.iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.ok()?.join().ok()).collect()
    })
}

fn run_on(cpu: u32) {
    let mut mask = vec![0u64; cpu as usize / 64 + 1];
    mask[cpu as usize / 64] = 1 << (cpu % 64);
    // SAFETY: the mask is as long as announced. A refusal costs only accuracy.
    unsafe { libc::syscall(libc::SYS_sched_setaffinity, 0, size_of_val(&*mask), mask.as_ptr()) };
}

/// The CPU time that this thread has used.
pub(crate) fn thread_time() -> Duration {
    cpu_time(libc::CLOCK_THREAD_CPUTIME_ID)
}

/// Reads a thread's CPU clock. Zero once that thread has ended.
pub(crate) fn cpu_time(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call only fills in `time`.
    unsafe { libc::clock_gettime(clock, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
