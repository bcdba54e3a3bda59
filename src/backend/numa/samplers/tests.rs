//! Each sampler on real memory. One that this machine refuses is skipped, and says so.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use super::referenced::{PROBE, clears_bits};
use super::*;
use crate::backend::mapping::{self, HUGE_PAGE};
use crate::{Addr, Bytes};

/// Three ranges side by side, of which a thread keeps using the middle one. With `refault`, each
/// use is a page fault. Returns the sum of each range's readings.
fn readings(mut sampler: impl Sampler, refault: bool) -> Vec<f64> {
    let whole = Span::new(mapping::map(HUGE_PAGE * 4, HUGE_PAGE).unwrap().unwrap(), HUGE_PAGE * 4);
    let spans: Vec<_> =
        whole.pages(HUGE_PAGE).skip(1).map(|start| Span::new(start, HUGE_PAGE)).collect();
    mapping::touch(whole);
    let (done, mut sums) = (AtomicBool::new(false), vec![0.0; 3]);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                if refault {
                    mapping::advise(spans[1], libc::MADV_DONTNEED);
                }
                mapping::touch(spans[1]);
            }
        });
        for _ in 0..2000 {
            let round = sampler.sample(&spans, 0.3);
            sums.iter_mut().zip(round).for_each(|(sum, reading)| *sum += reading.unwrap_or(0.0));
            if sums[1] >= 10.0 {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        done.store(true, Ordering::Relaxed);
    });
    mapping::unmap(whole).unwrap();
    sums
}

/// Asks the kernel itself, so that no failure of ours can pass for a machine that lacks the feature.
fn has_perf_events() -> bool {
    perf_event::Builder::new(perf_event::events::Software::PAGE_FAULTS).build().is_ok()
}

fn has_cold_advice() -> bool {
    // SAFETY: the range is empty.
    unsafe { libc::madvise(std::ptr::null_mut(), 0, libc::MADV_COLD) == 0 }
}

fn finds_the_hot_range(is_possible: bool, sampler: Result<impl Sampler, String>, refault: bool) {
    if !is_possible {
        // Straight to the stream, which the harness doesn't capture.
        return writeln!(std::io::stderr(), "skipped: {}", sampler.err().unwrap()).unwrap();
    }
    let sums = readings(sampler.unwrap(), refault);
    assert!(sums[1] >= 10.0 && sums[0] + sums[2] < 3.0, "{sums:?}");
}

#[test]
fn referenced_bits_tell_neighbours_apart() {
    finds_the_hot_range(has_cold_advice(), Referenced::open(), false);
}

#[test]
fn the_trial_of_referenced_bits_passes_after_a_move_to_another_cpu() {
    let allow = |cpu: usize| {
        // SAFETY: the mask is as long as announced.
        unsafe { libc::syscall(libc::SYS_sched_setaffinity, 0, 8, &(1u64 << cpu)) == 0 }
    };
    let trials = move || {
        let cpus: Vec<_> = (0..64).filter(|&cpu| allow(cpu)).collect();
        if cpus.len() < 2 || !has_cold_advice() {
            return writeln!(std::io::stderr(), "skipped: it needs two CPUs and MADV_COLD")
                .unwrap();
        }
        for _ in 0..20 {
            let whole = Span::new(mapping::map(PROBE * 2, PROBE).unwrap().unwrap(), PROBE * 2);
            mapping::advise(whole, libc::MADV_NOHUGEPAGE);
            assert!(allow(cpus[0]));
            mapping::touch(whole.skip(PROBE));
            assert!(allow(cpus[1]) && clears_bits(whole.skip(PROBE)).unwrap());
            mapping::unmap(whole).unwrap();
        }
    };
    std::thread::spawn(trials).join().unwrap();
}

#[test]
fn faults_show_a_first_touch() {
    finds_the_hot_range(has_perf_events(), FirstTouch::open(), true);
}

fn unit(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join("sys/bus/event_source/devices").join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    root
}

/// The files are laid out as on Sapphire Rapids, but name the kernel's software events: 2 is a page
/// fault, and 9 counts nothing. So real records go through the same grouping, buffers and decoding.
#[test]
fn the_hardware_path_decodes_the_addresses_of_a_stand_in_event() {
    let root = unit(&[
        ("cpu/type", "1\n"),
        ("cpu/format/event", "config:0-7\n"),
        ("cpu/format/umask", "config:8-15\n"),
        ("cpu/format/inv", "config:23\n"),
        ("cpu/format/ldlat", "config1:0-15\n"),
        ("cpu/events/mem-loads", "event=0x02,umask=0x0,ldlat=3\n"),
        ("cpu/events/mem-loads-aux", "event=0x09,umask=0x0\n"),
    ]);
    finds_the_hot_range(has_perf_events(), Hardware::open(root.path()), true);
}

#[test]
fn hardware_that_is_missing_or_refused_says_why() {
    let why = |files| Hardware::open(unit(files).path()).err().unwrap();
    assert!(why(&[]).contains("no mem-loads or IBS events"));
    assert!(why(&[("cpu/events/mem-loads", "")]).starts_with("can't read"));
    let unknown = [("ibs_op/type", "99999\n"), ("ibs_op/format/cnt_ctl", "config:19\n")];
    assert!(why(&unknown).starts_with("the kernel refused perf_event_open"));
}

#[test]
fn the_best_sampler_that_works_is_chosen() {
    let works = SamplerKind::ALL.into_iter().find(|&kind| open(kind).is_ok());
    for (kinds, best) in [(&SamplerKind::ALL[..], works), (&[], None)] {
        let Choice { kind, sampler, .. } = choose(kinds);
        assert_eq!((kind, sampler.lock().is_some()), (best, best.is_some()));
    }
}

#[test]
fn smaps_is_summed_over_each_ranges_mappings_once_they_are_cleared() {
    let smaps = b"1000-a000 r--p 0 fe:00 7 /lib/\xff\nReferenced: 4 kB\n\
        a000-c000 rw-p 0 00:00 0\nAnonymous: 8 kB\nReferenced:    8 kB\n\
        c000-e000 rw-p 0 00:00 0\nReferenced: 4 kB\n\
        e000-f000 rw-p 0 00:00 0\nReferenced: 4 kB\n\
        f000-10000 rw-p 0 00:00 0\nReferenced: 0 kB\n";
    let spans = [(0xa000, 16), (0xf000, 4)].map(|(at, kib)| Span::new(Addr(at), Bytes::kib(kib)));
    let mut cleared = Vec::new();
    let referenced = referenced::read(&smaps[..], &spans, |ahead| {
        cleared.push(ahead[0]);
        1
    });
    assert_eq!((referenced.unwrap(), cleared), (vec![Bytes::kib(12), Bytes::ZERO], spans.into()));
}
