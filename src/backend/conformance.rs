//! One suite for every backend.

use std::sync::Arc;
use std::time::Duration;

use super::sim::{Sim, SimSpec};
use super::{Backend, Stream, codec};
use crate::policy::Registry;
use crate::units::Span;
use crate::{Addr, BackendKind, Bytes, Config, Runtime, Tier};

const PAUSE: Duration = Duration::from_millis(30);

fn pattern(len: Bytes, seed: u64) -> Vec<u8> {
    (0..len.0).map(|i| ((i + seed * 977).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8).collect()
}

fn read(backend: &dyn Backend, span: Span, stream: Stream) -> Vec<u8> {
    let mut bytes = vec![0; span.len.usize()];
    backend.read(span.start, &mut bytes, stream).unwrap();
    bytes
}

fn committed(backend: &dyn Backend, pages: u64) -> (Span, Bytes) {
    let page = backend.spec().granularity;
    let span = Span::new(backend.reserve(page * pages, page).unwrap(), page * pages);
    assert!(backend.commit(span, page).unwrap());
    (span, page)
}

fn release(backend: &dyn Backend, span: Span) {
    backend.decommit(span, backend.spec().granularity).unwrap();
    backend.unreserve(span).unwrap();
}

fn pages_hold_bytes_and_can_be_committed_again(backend: Arc<dyn Backend>) {
    let (span, page) = committed(&*backend, 3);
    assert_eq!(span.whole_pages(page), span);
    for seed in 0..2 {
        backend.write(&pattern(span.len, seed), span.start, Stream::DEFAULT).unwrap();
        assert!(read(&*backend, span, Stream::DEFAULT) == pattern(span.len, seed));
        backend.decommit(span.skip(page), page).unwrap();
        assert!(read(&*backend, span.prefix(page), Stream::DEFAULT) == pattern(page, seed));
        assert!(backend.commit(span.skip(page), page).unwrap());
    }
    release(&*backend, span);
}

fn a_remap_is_one_range_and_spares_the_pages_between(backend: Arc<dyn Backend>) {
    let (span, page) = committed(&*backend, 4);
    let between = span.skip(page).prefix(page);
    backend.write(&pattern(page, 1), between.start, Stream::DEFAULT).unwrap();
    let start = backend.remap(&[span.skip(page * 2), span.prefix(page)], page).unwrap();
    let remap = Span::new(start, page * 3);
    backend.write(&pattern(remap.len, 2), start, Stream::DEFAULT).unwrap();
    assert!(read(&*backend, remap, Stream::DEFAULT) == pattern(remap.len, 2));
    assert!(read(&*backend, between, Stream::DEFAULT) == pattern(page, 1));
    backend.undo_remap(remap).unwrap();
    backend.write(&pattern(span.len, 3), span.start, Stream::DEFAULT).unwrap();
    assert!(read(&*backend, span, Stream::DEFAULT) == pattern(span.len, 3));
    release(&*backend, span);
}

fn an_alias_joins_pages_of_both_tiers(backend: Arc<dyn Backend>) {
    let (fast, page) = committed(&*backend, 1);
    let all = Span::new(backend.reserve(page * 3, page).unwrap(), page * 3);
    let (joined, host) = (all.prefix(page * 2), all.skip(page * 2));
    assert!(backend.commit_host(host, page).unwrap());
    backend.alias(joined.prefix(page), &[host], page).unwrap();
    backend.alias(joined.skip(page), &[fast], page).unwrap();
    let (halves, content) = ([joined.prefix(page), joined.skip(page)], pattern(joined.len, 6));
    for (half, bytes) in halves.iter().zip(content.chunks(page.usize())) {
        backend.write(bytes, half.start, Stream::DEFAULT).unwrap();
    }
    assert!(halves.map(|span| read(&*backend, span, Stream::DEFAULT)).concat() == content);
    backend.unalias(joined, page).unwrap();
    if backend.spec().shares_pages {
        assert!(
            [host, fast].map(|span| read(&*backend, span, Stream::DEFAULT)).concat() == content
        );
    }
    backend.decommit_host(host, page).unwrap();
    backend.unreserve(all).unwrap();
    release(&*backend, fast);
}

fn events_order_a_round_trip_between_slow_streams(backend: Arc<dyn Backend>) {
    let (span, page) = committed(&*backend, 2);
    let host = Span::new(backend.pin(page).unwrap().unwrap(), page);
    let (out, back) = (backend.create_stream().unwrap(), backend.create_stream().unwrap());
    backend.write(&pattern(page, 4), span.start, Stream::DEFAULT).unwrap();

    let began = backend.record(out).unwrap();
    backend.pause(out, PAUSE).unwrap();
    backend.copy(span.prefix(page), host.start, out).unwrap();
    let written = backend.record(out).unwrap();
    written.hold_back(back).unwrap();
    backend.copy(host, span.start + page, back).unwrap();
    backend.record(back).unwrap().hold_back(Stream::DEFAULT).unwrap();

    assert!(read(&*backend, span.skip(page), Stream::DEFAULT) == pattern(page, 4));
    assert!(written.is_done().unwrap());
    assert!(began.observe().unwrap() <= written.observe().unwrap());
    backend.unpin(host).unwrap();
    release(&*backend, span);
}

fn a_fingerprint_copies_only_what_has_changed(backend: Arc<dyn Backend>) {
    let (span, _) = committed(&*backend, 8);
    let (data, stream) = (span.prefix(span.len - Bytes(512)), Stream::DEFAULT);
    let host = Span::new(backend.pin(span.len).unwrap().unwrap(), data.len);
    let (original, untouched) = (pattern(data.len, 5), vec![0; data.len.usize()]);
    let mut fingerprint = backend.fingerprint().unwrap();
    let changes: [fn(&mut [u8]); 4] = [
        |_| {},
        |bytes| bytes[0] ^= 1,
        |bytes| bytes[bytes.len() - 1] ^= 0x80,
        |bytes| bytes[..32].rotate_left(16),
    ];
    for change in changes {
        backend.write(&untouched, host.start, stream).unwrap();
        backend.write(&original, data.start, stream).unwrap();
        fingerprint.take(data, stream).unwrap();
        let mut content = original.clone();
        change(&mut content);
        backend.write(&content, data.start, stream).unwrap();
        fingerprint.copy_if_changed(data, host.start, stream).unwrap();
        let expected = if content == original { &untouched } else { &content };
        assert!(read(&*backend, host, stream) == *expected);
    }
    backend.unpin(Span::new(host.start, span.len)).unwrap();
    release(&*backend, span);
}

fn compressed_chunks_cross_and_expand_in_place(backend: Arc<dyn Backend>) {
    let original = codec::tests::weights(7, &[0, 2, 9000, 1, 0].repeat(2));
    let many = codec::tests::weights(8, &[0; 200]);
    let (span, page) = committed(&*backend, Bytes::mib(8).0 / backend.spec().granularity.0);
    let (pinned, stream) = (backend.pin(span.len).unwrap().unwrap(), Stream::DEFAULT);
    for original in [original, many] {
        // Both start off a chunk's boundary, and the target spans pages.
        let len = Bytes(original.len() as u64);
        let (host, mut runs) = (Span::new(pinned + Bytes(1536), len), codec::Runs::default());
        let fast = Span::new(span.start + (page.min(Bytes::mib(1)) - Bytes(512)), len);
        backend.write(&original, fast.start, stream).unwrap();
        let mut compress = |bytes: &mut [u8]| {
            bytes.copy_from_slice(&original);
            runs = codec::compress(bytes);
        };
        backend.edit_pinned(host, &mut compress).unwrap();
        assert!(!runs.is_empty());
        for (from, to) in runs.within(host).zip(runs.within(fast)) {
            backend.write(&pattern(to.len, 9), to.start, stream).unwrap();
            backend.copy_compressed(from, to.start, stream).unwrap();
            backend.expand(to, stream).unwrap();
        }
        assert!(read(&*backend, fast, stream) == original);
    }
    backend.unpin(Span::new(pinned, span.len)).unwrap();
    release(&*backend, span);
}

fn pinned_ranges_are_never_adjacent(backend: Arc<dyn Backend>) {
    let len = Bytes::mib(2);
    let starts: Vec<Addr> = (0..8).map(|_| backend.pin(len).unwrap().unwrap()).collect();
    assert!(starts.iter().all(|&start| !starts.contains(&(start + len))));
    starts.into_iter().for_each(|start| backend.unpin(Span::new(start, len)).unwrap());
}

fn every_policy_returns_every_byte_within_the_budget(backend: Arc<dyn Backend>) {
    let (page, registry) = (backend.spec().granularity, Registry::default());
    for policy in registry.names() {
        let config = Config::default().with_policy(policy).with_budget((page * 12).into());
        let runtime = Runtime::new(&config, &registry, backend.clone()).unwrap();
        runtime.delay_copies(Duration::from_millis(1), Duration::from_millis(1));
        let (stream, site) = (runtime.create_stream().unwrap(), runtime.site("layer"));
        let contents: Vec<_> =
            (0..10).map(|i| pattern(page * (i % 4 + 1) - Bytes(i * 100), i)).collect();
        for _ in 0..3 {
            let save = |content: &Vec<u8>| {
                let id = runtime.allocate(Bytes(content.len() as u64), stream).unwrap().id;
                runtime.write(id, content, stream).unwrap();
                runtime.save(id, site, stream).unwrap();
                runtime.park(id).unwrap();
                id
            };
            let ids: Vec<_> = contents.iter().map(save).collect();
            for (&id, content) in ids.iter().zip(&contents).rev() {
                runtime.fetch(id, stream).unwrap();
                assert!(runtime.read(id, stream).unwrap() == *content, "{policy} lost bytes");
                runtime.free(id).unwrap();
            }
        }
        runtime.trim(Tier::Fast).unwrap();
        runtime.trim(Tier::Slow).unwrap();
        let stats = runtime.stats();
        assert!(stats.fast.reserved.high_water <= (page * 12).0 && stats.slow.used.high_water > 0);
        assert_eq!((stats.fast.reserved.current, stats.slow.reserved.current), (0, 0));
    }
}

/// A ring buffer in shared words wraps at their end, and the device computes that end from the count.
fn shared_words_are_as_many_as_asked_for(backend: Arc<dyn Backend>) {
    assert_eq!(backend.shared_words(1001).unwrap().len(), 1001);
}

macro_rules! suite {
    ($name:ident, $open:expr $(, #[$attribute:meta])?) => {
        mod $name {
            use super::*;
            suite!(@each $open, [$(#[$attribute])?],
                pages_hold_bytes_and_can_be_committed_again,
                a_remap_is_one_range_and_spares_the_pages_between,
                an_alias_joins_pages_of_both_tiers,
                events_order_a_round_trip_between_slow_streams,
                a_fingerprint_copies_only_what_has_changed,
                compressed_chunks_cross_and_expand_in_place,
                pinned_ranges_are_never_adjacent,
                shared_words_are_as_many_as_asked_for,
                every_policy_returns_every_byte_within_the_budget);
        }
    };
    (@each $open:expr, $attributes:tt, $($check:ident),*) => {
        $(suite!(@one $open, $attributes, $check);)*
    };
    (@one $open:expr, [$(#[$attribute:meta])?], $check:ident) => {
        #[test]
        $(#[$attribute])?
        fn $check() {
            super::$check($open);
        }
    };
}

fn sim() -> Sim {
    Sim::new(SimSpec { fast: Bytes::mib(64), slow: Bytes::mib(64), link: Bytes::mib(100) })
}

suite!(on_sim, Arc::new(sim()));
suite!(on_cpu, crate::backend::open(BackendKind::Cpu, 0).unwrap());
suite!(on_cuda, crate::backend::open(BackendKind::Cuda, 0).unwrap(), #[ignore = "needs a GPU: make test-gpu"]);

#[test]
fn the_sim_reports_a_race_also_through_a_remap() {
    let sim = sim();
    let (span, page) = committed(&sim, 2);
    let remap = sim.remap(&[span.skip(page)], page).unwrap();
    let side = sim.create_stream().unwrap();
    sim.fill(span.start + page, page, 1, Stream::DEFAULT, PAUSE).unwrap();
    assert!(sim.load(remap, page, side, PAUSE).unwrap_err().to_string().contains("race"));
    sim.wait_stream(side, Stream::DEFAULT).unwrap();
    assert_eq!(sim.load(remap, Bytes(2), side, PAUSE).unwrap(), [1, 1]);
    assert!(sim.undo_remap(Span::new(remap, page)).unwrap_err().to_string().contains("may use it"));
    assert_eq!(sim.faults().len(), 2);
}
