//! Recording a job, reading the file back however it ends, and replaying it.

mod common;

use std::path::Path;

use common::{Job, model, total};
use halomem::policy::Registry;
use halomem::trace::{Action, Lifetimes, Outcome, Pool, Replay, Speeds, Trace};
use halomem::{Bytes, Config, Size, Stream, Tier};

const STEPS: usize = 5;
/// The magic line and the version.
const HEADER: usize = 16;

fn record(path: &Path, budget: Bytes) -> halomem::Stats {
    let job = Job::with(&Config::default().with_budget(budget.into()).with_trace(path));
    job.filled(Bytes(5000), 1).unwrap();
    (0..STEPS).for_each(|_| _ = job.step(&model(6, 16)));
    job.runtime.finish();
    job.runtime.stats()
}

fn recorded(budget: Bytes) -> (Vec<u8>, halomem::Stats) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let stats = record(file.path(), budget);
    (std::fs::read(file.path()).unwrap(), stats)
}

fn parse(bytes: &[u8]) -> Trace {
    Trace::parse(bytes, "t").unwrap()
}

fn replay(trace: &Trace, config: &Config) -> Outcome {
    Replay::new(config).run(trace, &Registry::default()).unwrap()
}

#[test]
fn a_trace_has_the_calls_and_what_the_runtime_did() {
    let (bytes, stats) = recorded(Bytes::kib(320));
    let trace = parse(&bytes);
    assert_eq!(trace.notes, [""; 0]);
    assert_eq!(trace.allocations(), 1 + STEPS * 18 * 3);
    assert_eq!(trace.run.as_ref().unwrap().budget, Bytes::kib(320));
    assert!(trace.events.is_sorted_by_key(|event| event.nanos) && trace.events[9].nanos > 0);
    assert_eq!(trace.totals.len(), STEPS + 1);
    assert_eq!(trace.totals[STEPS].stalls, stats.stalls.count);

    let copied = |tier| {
        let copies = trace.events.iter().filter(|event| event.action == Action::Copy(tier));
        let size = |index: u32| trace.objects[index as usize].size.0.next_multiple_of(512);
        Bytes(copies.map(|event| size(event.object.unwrap())).sum())
    };
    assert!(stats.bytes_written_back > Bytes::ZERO);
    assert_eq!(
        (copied(Tier::Slow), copied(Tier::Fast)),
        (stats.bytes_written_back, stats.bytes_fetched)
    );

    let (kept, output) = (&trace.objects[0], &trace.objects[2]);
    assert_eq!((kept.size, kept.died, kept.predicted_permanent), (Bytes(5000), None, Some(true)));
    assert_eq!(trace.site_name(output.site.unwrap()), "op 0");
    let permanent = trace.permanence().into_iter().filter(|label| *label == Some(true));
    assert_eq!(permanent.count(), 1);
}

#[test]
fn native_stacks_tell_callers_apart_and_name_no_absolute_address() {
    let trace = parse(&recorded(Bytes::mib(4)).0);
    let stack = |index: usize| trace.stack(&trace.objects[index]).collect::<Vec<_>>();
    assert!(stack(0) != stack(1) && stack(1) != stack(2));
    assert_eq!(stack(5), stack(7));
    let offset = stack(0)[0].strip_prefix("traces-").unwrap().split("+0x").nth(1).unwrap();
    assert!(u64::from_str_radix(offset, 16).unwrap() < 1 << 30);
}

#[test]
fn a_trace_that_is_cut_anywhere_reads_up_to_its_last_whole_record() {
    let bytes = recorded(Bytes::kib(320)).0;
    let (whole, mut before) = (parse(&bytes), 0);
    for len in (HEADER..bytes.len()).step_by(7) {
        let cut = parse(&bytes[..len]);
        assert!(cut.notes[0].contains("did not end in order"));
        assert!((before..=before + 2).contains(&cut.events.len()));
        assert!(cut.events.iter().zip(&whole.events).all(|(a, b)| a.action == b.action));
        before = cut.events.len();
    }
    assert_eq!(before, whole.events.len());
    let padded = [&bytes[..bytes.len() - 17], &[0; 4096]].concat();
    assert_eq!(parse(&padded).events.len(), before);
}

#[test]
fn a_changed_byte_is_found() {
    let bytes = recorded(Bytes::kib(320)).0;
    for at in (HEADER..bytes.len() - 17).step_by(5) {
        let mut damaged = bytes.clone();
        damaged[at] ^= 1 << (at % 8);
        let error = Trace::parse(&damaged, "t").map(drop).expect_err(&at.to_string()).to_string();
        assert!(error.starts_with("t: at offset "), "{error}");
    }
}

#[test]
fn a_length_that_reaches_into_the_last_record_is_found() {
    let bytes = recorded(Bytes::kib(320)).0;
    let (before, end) = bytes.split_at(bytes.len() - 17);
    for len in 1..=30 {
        let damaged = [before, &[20, len], end].concat();
        assert!(Trace::parse(&damaged, "t").is_err(), "{len}");
    }
}

#[test]
fn later_records_and_fields_are_skipped_but_a_later_version_is_refused() {
    let header = b"halomem trace\n\0\x01";
    let (stack, unknown, unknown_event) = ([4, 1, 0], [20, 2, 9, 9], [90, 4, 5, 0, 0, 1]);
    let allocation_with_one_more_field = [32, 8, 2, 0, 0, 0, 100, 0, 0, 7];
    let bytes =
        [header, &stack[..], &unknown, &unknown_event, &allocation_with_one_more_field].concat();
    let trace = parse(&bytes);
    assert_eq!((trace.peak, trace.events.len(), trace.events[0].nanos), (Bytes(100), 1, 7));
    assert!(trace.notes[1].ends_with("left out: 2"));
    let error = Trace::parse(b"halomem trace\n\0\x02", "t").unwrap_err().to_string();
    assert!(error.contains("version 2") && error.contains("upgrade"), "{error}");
}

#[test]
fn recording_overwrites_only_an_idle_trace() {
    let folder = tempfile::tempdir().unwrap();
    let (script, path) = (folder.path().join("train.py"), folder.path().join("t"));
    std::fs::write(&script, "print(1)").unwrap();
    let config = Config::default().with_backend(halomem::BackendKind::Cpu).with_trace(&script);
    let error = halomem::Runtime::open(&config, &Registry::default(), 0).map(drop).unwrap_err();
    assert!(error.to_string().contains("not a trace, so it is not overwritten"));
    assert_eq!(std::fs::read(&script).unwrap(), b"print(1)");

    record(&path, Bytes::mib(4));
    let first = Job::with(&Config::default().with_trace(&path));
    first.filled(Bytes(1), 0).unwrap();
    record(&path, Bytes::mib(4));
    drop(first);
    let count = |path: &Path| Trace::open(path).unwrap().allocations();
    assert_eq!((count(&path), count(&folder.path().join("t.1"))), (1, 1 + STEPS * 18 * 3));
}

#[test]
fn a_full_disk_ends_the_trace_and_not_the_job() {
    assert_eq!(record(Path::new("/dev/full"), Bytes::mib(4)).steps, STEPS as u64);
}

#[test]
fn a_replay_decides_as_the_live_run_did_whatever_the_recording_moved() {
    let budget = Bytes::kib(320);
    let ((roomy, _), (tight, live)) = (recorded(Bytes::mib(4)), recorded(budget));
    for bytes in [roomy, tight] {
        let outcome = replay(&parse(&bytes), &Config::default().with_budget(budget.into()));
        assert_eq!((outcome.bytes_moved, outcome.remaps), (live.bytes_moved, live.remaps));
        assert_eq!(outcome.peak_reserved_bytes.0, live.fast.reserved.high_water);
    }
}

#[test]
fn every_policy_keeps_the_budget_on_both_pools_and_halo_is_the_fastest() {
    let (trace, registry) = (parse(&recorded(Bytes::mib(4)).0), Registry::default());
    assert!(trace.peak > total(&model(6, 16)));
    for pool in [Pool::Halomem, Pool::Quick(Size::Percent(70.0))] {
        let last_step = |policy: &str| {
            let config = Config::default().with_policy(policy).with_budget(Size::Percent(70.0));
            let mut replay = Replay::new(&config);
            replay.pool = pool;
            replay.speeds =
                Speeds { fast: Bytes::mib(8), slow: Bytes::kib(256), link: Bytes::mib(1) };
            let outcome = replay.run(&trace, &registry).unwrap();
            assert!(outcome.peak_reserved_bytes <= trace.peak * 7 / 10);
            outcome.steps[STEPS - 1].simulated_seconds
        };
        let times: Vec<f64> = registry.names().map(last_step).collect();
        assert!(times.iter().all(|&time| time <= last_step("slow-only")));
        if pool == Pool::Halomem {
            assert!(last_step("halo") < last_step("lru").min(last_step("prefer-fast")));
        }
    }
}

#[test]
fn the_cost_model_charges_a_write_and_a_read_at_the_tiers_speed() {
    let trace = parse(b"id,lower,upper,size\na,0,2,65536\nb,1,3,65536\n");
    let mut replay = Replay::new(&Config::default().with_budget(Size::Percent(50.0)));
    replay.speeds = Speeds { fast: Bytes::kib(64), slow: Bytes::kib(16), link: Bytes(1) };
    let outcome = replay.run(&trace, &Registry::default()).unwrap();
    assert_eq!((outcome.simulated_seconds, outcome.bytes_spilled), (2.0 + 8.0, Bytes::kib(64)));
}

#[test]
fn streams_are_recorded() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let job = Job::with(&Config::default().with_trace(file.path()));
    let side = job.runtime.create_stream().unwrap();
    let id = job.runtime.allocate(Bytes(1), Stream::DEFAULT).unwrap().id;
    job.runtime.record_stream(id, side).unwrap();
    job.runtime.free(id).unwrap();
    assert!(job.runtime.park(id).is_err());
    drop(job);
    let trace = Trace::open(file.path()).unwrap();
    let events: Vec<_> = trace.events.iter().map(|event| (event.action, event.stream)).collect();
    assert_eq!(
        events,
        [(Action::Allocate(Tier::Fast), 0), (Action::RecordStream, 1), (Action::Free, 0)]
    );
}

#[test]
fn quickpool_follows_its_rules() {
    let reserved = |rows: &str, first_block: Bytes, lifetimes| {
        let mut replay = Replay::new(&Config::default());
        (replay.pool, replay.lifetimes) = (Pool::Quick(first_block.into()), lifetimes);
        let trace = parse(format!("lower,upper,size\n{}", rows.replace('M', "000000")).as_bytes());
        replay.run(&trace, &Registry::default()).unwrap().peak_reserved_bytes.0
    };
    let plain = |rows| reserved(rows, Bytes(32), Lifetimes::Ignored);
    assert_eq!(reserved("0,1,1", Bytes::mib(512), Lifetimes::Ignored), 512 << 20);
    assert_eq!(plain("0,1,1\n0,1,16"), 32, "sizes round to 16");
    assert_eq!(plain("0,1,17\n0,1,1"), 32 + (1 << 20), "a later block is at least 1 MiB");
    assert_eq!(plain("0,9,32\n0,1,2M\n0,1,2M\n1,2,4M"), 8_000_032, "blocks don't merge");
    assert_eq!(plain("0,1,2M\n0,1,2M\n1,2,4M"), 4_000_000, "a free pool coalesces");
    let pinned_by_a_survivor = "0,1,8M\n1,99,2M\n2,3,8M\n4,5,16\n5,6,16\n6,7,16\n7,8,16";
    assert_eq!(plain(pinned_by_a_survivor), 16_000_000);
    assert_eq!(reserved(pinned_by_a_survivor, Bytes(32), Lifetimes::Oracle), 10_000_000);
}

#[test]
fn curves_are_written_for_pydv() {
    let mut replay = Replay::new(&Config::default());
    (replay.pool, replay.keeps_curves) = (Pool::Quick(Bytes(64).into()), true);
    let outcome = replay.run(&parse(b"lower,upper,size\n0,1,16"), &Registry::default()).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    (0..2).for_each(|_| outcome.save_ult(file.path()).unwrap());
    let expected = "# quickpool current_size\n0 16\n1 0\n# quickpool actual_size\n0 64\n1 64\n\
        # quickpool hwm\n0 16\n1 16\n";
    assert_eq!(std::fs::read_to_string(file.path()).unwrap(), expected);
    std::fs::write(file.path(), "notes").unwrap();
    assert!(outcome.save_ult(file.path()).is_err());
}
