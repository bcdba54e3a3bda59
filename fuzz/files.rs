//! Every parser, and all that works on what they accept. `make fuzz` runs it under a memory limit.
#![no_main]

use halomem::lifetime::{Model, Training};
use halomem::policy::Registry;
use halomem::trace::{Pool, Replay, Trace};
use halomem::{Bytes, Config, Size};

const SMALL_TRACE: &[u8] = include_bytes!("../tests/data/umpire.stats");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let registry = Registry::default();
    if let Ok(model) = Model::parse(bytes, "model") {
        let trace = Trace::parse(SMALL_TRACE, "trace").unwrap();
        Replay::new(&Config::default().with_model(model)).run(&trace, &registry).unwrap();
    }
    let Ok(trace) = Trace::parse(bytes, "trace") else { return };
    // The length picks the settings, so that one input costs one replay.
    let (choice, mut config) = (bytes.len(), Config::default());
    if choice % 2 == 1 && trace.peak > Bytes::mib(8) {
        config = config.with_budget(Size::Percent(50.0));
    }
    let mut replay = Replay::new(&config);
    if choice % 3 == 1 {
        replay.pool = Pool::Quick(Bytes::kib(1).into());
    }
    let outcome = replay.run(&trace, &registry).unwrap();
    assert!(outcome.budget_bytes.is_none_or(|budget| outcome.peak_reserved_bytes <= budget));
    if choice % 16 == 0 {
        _ = Training::run(&[trace], None);
    }
});
