//! Other programs' traces: clean, as spreadsheets save them, and damaged.

use std::path::PathBuf;

use halomem::policy::Registry;
use halomem::trace::{Action, Replay, Trace};
use halomem::{Bytes, Config};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const LIFETIMES: &str = include_str!("data/lifetimes.csv");
const RMM: &str = include_str!("data/rmm.log");
const UMPIRE: &str = include_str!("data/umpire.stats");
const OLD_UMPIRE: &str = include_str!("data/umpire.replay");
/// A small PyTorch job in version 1 of the format, which every later release has to read.
const OURS: &[u8] = include_bytes!("data/job.trace");
const SNAPSHOT: &[u8] = include_bytes!("data/snapshot.pickle");

fn figures(bytes: impl AsRef<[u8]>) -> (usize, u64) {
    let trace = Trace::parse(bytes.as_ref(), "t").unwrap();
    (trace.allocations(), trace.peak.0)
}

fn error(bytes: impl AsRef<[u8]>) -> String {
    Trace::parse(bytes.as_ref(), "t").map(drop).unwrap_err().to_string()
}

#[test]
fn each_format_is_told_by_its_content() {
    assert_eq!(figures(OURS), (38, 2_293_768));
    assert_eq!(figures(LIFETIMES), (4, 1_252_048));
    assert_eq!(figures(RMM), (3, 1_050_624));
    assert_eq!(figures(UMPIRE), (4, 700));
    assert_eq!(figures(OLD_UMPIRE), (2, 384));
    assert_eq!(figures(SNAPSHOT), (2, 1000 + 2000 + 40_000));
}

#[test]
fn a_snapshot_gives_its_start_its_stacks_its_streams_and_its_steps() {
    let trace = Trace::parse(SNAPSHOT, "t").unwrap();
    let objects: Vec<_> = trace.objects.iter().map(|it| (it.size.0, it.inherited)).collect();
    assert_eq!(objects, [(1000, true), (2000, true), (40_000, false), (300, false)]);
    assert_eq!(
        trace.stack(&trace.objects[2]).collect::<Vec<_>>(),
        ["model.py:7 forward", "train.py:30 main"]
    );
    assert_eq!(trace.streams, 2);
    assert_eq!(trace.events.iter().filter(|event| event.action == Action::Step).count(), 1);
}

#[test]
fn umpire_backtraces_lose_their_absolute_addresses() {
    let trace = Trace::parse(UMPIRE.as_bytes(), "t").unwrap();
    let object = &trace.objects[1];
    assert_eq!(trace.stack(object).collect::<Vec<_>>(), ["mesh(build+0x1c)", "mesh(main+0x40)"]);
    assert_eq!(object.predicted_permanent, Some(true));
}

#[test]
fn csv_reads_the_same_as_a_spreadsheet_saves_it() {
    let utf16 = |text: &str| -> Vec<u8> {
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
    };
    for clean in [LIFETIMES, RMM] {
        let quoted = clean.lines().map(|line| format!("\"{}\"\n", line.replace(',', "\",\"")));
        let variants = [
            clean.replace(',', ";"),
            clean.replace(',', " , "),
            format!("\u{feff}{}", clean.to_uppercase().replace('\n', "\r\n")),
            format!("Buffers, run 3\n\n{}", clean.replace('\n', "\n,,,\n\n")),
            format!("sep=;\r{}", clean.replace(',', ";").replace('\n', ";;\r")),
            quoted.collect(),
        ];
        variants
            .iter()
            .for_each(|variant| assert_eq!(figures(variant), figures(clean), "{variant}"));
        assert_eq!(figures(utf16(&clean.replace(',', "\t"))), figures(clean));
    }
    for size in ["\"1,250,000\"", "1250000.0", "1 250 000", "\"1,250,000.00\""] {
        assert_eq!(figures(LIFETIMES.replace("1250000", size)), figures(LIFETIMES));
    }
    assert_eq!(figures(format!("{LIFETIMES}Total,9,27,1257143")), figures(LIFETIMES));
    assert_eq!(figures(format!("{LIFETIMES}total,0,1,8")).0, 5);
    assert_eq!(figures(format!("{}# a, b", RMM.replacen("41", "#DIV/0!", 1))), figures(RMM));
    assert_eq!(figures("size;upper;lower\n1.250.000,00;2;1"), (1, 1_250_000));
}

#[test]
fn umpires_files_read_the_same_however_they_were_saved() {
    for clean in [UMPIRE, OLD_UMPIRE] {
        let marked = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let utf16 = |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect();
        let spaced = format!("\n{}", clean.replace('\n', " \n\n\t"));
        for bytes in [
            marked.clone().into_bytes(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
            clean.replace('\n', "\r").into_bytes(),
            spaced.into_bytes(),
        ] {
            assert_eq!(figures(bytes), figures(clean));
        }
    }
}

/// A log of two lasting objects, and then of so many rounds in which one lasts until the next.
fn rounds(count: u64) -> Trace {
    let mut log = String::from("Action,Pointer,Size\nallocate,1,70\nallocate,2,70\n");
    for round in 0..count {
        log += &format!("allocate,{},8\nfree,{},8\n", 100 + round, 99 + round);
        log += &"allocate,3,16\nallocate,4,32\nfree,3,16\nfree,4,32\n".repeat(5);
    }
    Trace::parse(log.as_bytes(), "t").unwrap()
}

#[test]
fn steps_are_found_from_the_outermost_period() {
    let trace = rounds(6);
    let steps = trace.events.iter().enumerate().filter(|(_, it)| it.action == Action::Step);
    let steps: Vec<_> = steps.map(|(index, _)| index).collect();
    assert_eq!(steps, [23, 46, 69, 92, 115, 138]);
    for object in &trace.objects {
        assert!(matches!(trace.events[object.born].action, Action::Allocate(_)));
        assert!(object.died.is_none_or(|died| trace.events[died].action == Action::Free));
    }
    let permanent = trace.permanence().into_iter().filter(|&it| it == Some(true));
    assert_eq!(permanent.count(), 2);
}

#[test]
fn a_file_with_nothing_to_go_by_gets_no_prediction() {
    for (text, note) in [
        (LIFETIMES, "no stacks and no steps"),
        (
            "Action,Pointer,Size\nallocate,1,8\nallocate,2,16\nallocate,3,8",
            "no allocation's lifetime",
        ),
    ] {
        let trace = Trace::parse(text.as_bytes(), "t").unwrap();
        let outcome = Replay::new(&Config::default()).run(&trace, &Registry::default()).unwrap();
        assert!(outcome.prediction.is_none() && outcome.notes[0].contains(note));
    }
}

#[test]
fn damage_is_reported_with_its_line() {
    for (text, expected) in [
        ("", "t:1: the file is empty"),
        ("name,age\nAda,36", "t:1: the format is unknown"),
        ("title\r\nlower,upper,size\r\n\r\n0,1,big", "t:4: size is \"big\"; expected a whole"),
        ("lower,upper,size\n0,1,1.25E+06", "t:2: size is \"1.25E+06\"; expected a number with all"),
        ("lower,upper,size\n0,1,1.000", "t:2: size is \"1.000\""),
        ("lower,upper,size\n0,1,-4", "t:2: size is \"-4\""),
        ("lower,upper,size\n0,1", "t:2: size is \"\""),
        ("lower,upper,size\n0,1,1,250", "t:2: the row has more cells"),
        ("lower,upper,size\n5,1,8", "t:2: upper is \"1\"; expected at least the lower bound, 5"),
        ("lower,upper,size,Size\n0,1,8,9", "t:1: two columns stand for \"size\""),
        ("lower,upper,size\n0,1,8\n0,1,18446744073709551615", "t:3: with "),
        ("Action,Pointer,Size\nresize,0x1,8", "t:2: action is \"resize\""),
        ("Action,Pointer,Size\nfree,1.4E+14,8", "t:2: pointer is \"1.4E+14\""),
        ("{\"name\":\"version\"}\n{\"name\":\"alloc", "t:2: expected an Umpire event"),
        ("{\"name\":\"allocate\"}", "t:1: allocate has no allocator_ref"),
        ("{\"traceEvents\":[]}", "t:1: this is no Umpire event"),
    ] {
        assert!(error(text).starts_with(expected), "{text:?} gave {}", error(text));
    }
    assert!(error([0x1f, 0x8b, 8]).contains("unpacked first"));
}

#[test]
fn a_pickle_that_would_call_code_is_refused() {
    for call in
        [&b"\x80\x02cbuiltins\nprint\n)R."[..], b"\x80\x04\x8c\x08builtins\x8c\x05print\x93)R."]
    {
        assert!(error(call).contains("would call code"));
    }
    assert_eq!(error(&SNAPSHOT[..5]), "t: at offset 2: the pickle is cut short");
    assert!(error(b"\x80\x04].").contains("no memory snapshot"));
}

#[test]
fn size_and_nesting_have_limits() {
    assert!(error([b"\x80\x04", &[b'('; 100][..]].concat()).contains("nested more than 64 deep"));
    // Tuples nest without marks, and nothing recurses over them.
    assert!(
        error([b"\x80\x04N", &[0x85; 200_000][..], b"."].concat()).contains("no memory snapshot")
    );
    assert!(error(format!("{{\"name\":{}", "[".repeat(100_000))).starts_with("t:1: "));
    assert!(error(format!("{{{}", " ".repeat(2 << 20) + "}")).contains("at most 1.00 MiB"));
    let streams: String = (0..2000).map(|n| format!("allocate,{n},1,{n}\n")).collect();
    assert_eq!(
        error(format!("Action,Pointer,Size,Stream\n{streams}")),
        "t:1026: a trace has at most 1024 streams"
    );
    let long_row = format!("lower,upper,size\n0,1,8\n{}", ",".repeat(2 << 20));
    assert_eq!(error(long_row), "t:3: a row is at most 1.00 MiB");
    let long_gap = format!("lower,upper,size\n0,1,8{}0,1,8", "\n".repeat(2 << 20));
    assert!(error(long_gap).contains("may be empty"));
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(3 << 30).unwrap();
    assert!(Trace::open(file.path()).unwrap_err().to_string().ends_with("at most 2.00 GiB"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

    #[test]
    fn a_mutated_file_is_read_or_refused_with_a_place(
        sample in prop::sample::select(vec![LIFETIMES.as_bytes(), RMM.as_bytes(), UMPIRE.as_bytes(), OLD_UMPIRE.as_bytes(), SNAPSHOT, OURS]),
        edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>(), 0..3usize), 1..4),
    ) {
        let mut bytes = sample.to_vec();
        for (at, byte, copies) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..=at, vec![byte; copies]);
        }
        match Trace::parse(&bytes, "t") {
            Ok(trace) => {
                let outcome = Replay::new(&Config::default()).run(&trace, &Registry::default()).unwrap();
                prop_assert!(outcome.peak_reserved_bytes >= trace.peak);
            }
            Err(error) => prop_assert!(error.to_string().starts_with("t:")),
        }
    }
}

#[test]
fn the_public_traces_have_their_known_figures_and_fit_tightly() {
    let folder = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../shared/traces");
    if !folder.is_dir() {
        // Straight to the stream, which the harness doesn't capture.
        let note = b"skipped: there is no ../shared/traces\n";
        return std::io::Write::write_all(&mut std::io::stderr(), note).unwrap();
    }
    for (file, allocations, peak) in [
        ("pytorch/medium_128_inference_memory_snapshot.pickle", 1280, 1736962048),
        ("pytorch/medium_128_training_memory_snapshot.pickle", 6526, 7013335044),
        ("umpire/output.replay", 177, 304),
        ("umpire/tut_replay_log.json", 64, 32880),
        ("umpire/umpire.0000.replay", 11, 256),
        ("rmm/rmm_adaptor_test_log.txt", 1, 1024),
        ("lifetimes/A.1048576.csv", 154, 1048576),
        ("lifetimes/resnet50.csv", 1042, 1515472556),
        ("lifetimes/pangu_2.6B.csv", 18692, 5530099775),
        ("lifetimes/S_1.csv", 28526, 1498635932),
        ("lifetimes/bert_base.csv", 5620, 15734934689),
    ] {
        let trace = Trace::open(folder.join(file)).unwrap();
        let outcome = Replay::new(&Config::default()).run(&trace, &Registry::default()).unwrap();
        assert_eq!(
            (outcome.allocations, outcome.peak_live_bytes),
            (allocations, Bytes(peak)),
            "{file}"
        );
        let share = peak as f64 / outcome.peak_reserved_bytes.0 as f64;
        assert!(peak < 1 << 30 || share >= 0.97, "{file}: {share}");
        if file.starts_with("pytorch") {
            // The layers of one forward are no steps.
            assert!(outcome.steps.len() <= 1 && outcome.prediction.unwrap().false_alarms < 30);
        }
    }
}
