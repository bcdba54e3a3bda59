//! The referenced bits of the page tables: cleared with `MADV_COLD`, and read back from `smaps`.
//!
//! A bit tells only whether a page was used at all. So the *window*, the time between clearing and reading,
//! adapts until only the hottest ranges show as used. That window can be far shorter than it takes to read
//! all of `smaps`. But the kernel examines a mapping only when the reader gets to it, so the ranges are
//! cleared a few at a time, just ahead of the reader.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::time::{Duration, Instant};

use super::perf::Faults;
use super::{Sampler, index_of};
use crate::Bytes;
use crate::backend::mapping::{self, SMALL_PAGE};
use crate::units::Span;

const SHORTEST_WINDOW: f64 = 20e-6;
const LONGEST_WINDOW: f64 = 0.2;
/// Each range that is watched splits a mapping, and a process may have only 65,530.
const MOST_WATCHED: usize = 4096;
/// In a range larger than this, each round watches one piece of this size, and the next round the next.
const PIECE: Bytes = Bytes::mib(8);
/// The size of the read buffer. It is less than the text after `Referenced` in a mapping's record, so that
/// reading that line does not make the kernel examine the next mapping early.
const READ_AHEAD: usize = 256;
/// The size of the range that `open` tests. It has to far exceed the few dozen new pages that a CPU keeps off
/// the kernel's LRU lists: their bits can't be cleared from another CPU, and the thread may migrate at any
/// time.
pub(super) const PROBE: Bytes = Bytes::mib(1);

pub(super) struct Referenced {
    /// The seconds between clearing the bits and reading them.
    window: f64,
    round: u64,
    /// Where the next round starts, if there are too many ranges for one.
    next: usize,
    /// Page faults, which show a first touch that falls between two windows.
    faults: Option<Faults>,
}

impl Referenced {
    /// Opens the sampler after a trial on a few pages:
    /// a kernel or sandbox may only pretend to clear the bits.
    pub fn open() -> Result<Self, String> {
        let start = mapping::map(PROBE * 2, SMALL_PAGE).ok().flatten();
        let whole = Span::new(start.ok_or("there is no address space left")?, PROBE * 2);
        let probe = whole.skip(PROBE);
        mapping::advise(whole, libc::MADV_NOHUGEPAGE);
        mapping::touch(probe);
        let works = clears_bits(probe);
        _ = mapping::unmap(whole);
        match works {
            Ok(true) => Ok(Self { window: 0.002, round: 0, next: 0, faults: Faults::open().ok() }),
            Err(error) => Err(format!("can't read /proc/self/smaps: {error}")),
            Ok(false) => {
                Err("MADV_COLD clears no bits: it needs Linux 5.4 and unlocked memory".into())
            }
        }
    }
}

impl Sampler for Referenced {
    fn sample(&mut self, spans: &[Span], fast_share: f64) -> Vec<Option<f64>> {
        let first = if self.next < spans.len() { self.next } else { 0 };
        (self.next, self.round) = (spans.len().min(first + MOST_WATCHED), self.round + 1);
        let (watched, mut readings) = (&spans[first..self.next], vec![None; spans.len()]);
        let piece = |span: &Span| {
            span.skip(PIECE * (self.round % span.len.0.div_ceil(PIECE.0))).prefix(PIECE)
        };
        let pieces: Vec<Span> = watched.iter().map(piece).collect();
        let window = Duration::from_secs_f64(self.window);
        let Ok(referenced) = watch(&pieces, window, std::thread::sleep) else { return readings };

        let fresh = self.faults.as_mut().map(|faults| faults.shares(watched));
        let (mut seen, mut all) = (0.0, 0.0);
        for (index, (piece, bytes)) in pieces.iter().zip(referenced).enumerate() {
            let (share, size) = (bytes.0 as f64 / piece.len.0 as f64, watched[index].len.0 as f64);
            (seen, all) = (seen + share * size, all + size);
            let fresh = fresh.as_ref().map_or(0.0, |shares| shares[index]);
            readings[first + index] = Some(share.max(fresh).min(1.0));
        }
        // Adapt the window gently, or its own swings would drown the differences between ranges.
        let factor = (fast_share.clamp(0.15, 0.6) * all.max(1.0) / seen).sqrt().clamp(0.8, 1.25);
        self.window = (self.window * factor).clamp(SHORTEST_WINDOW, LONGEST_WINDOW);
        readings
    }
}

/// Whether a range shows as less used when it is left alone than when it is touched.
pub(super) fn clears_bits(probe: Span) -> io::Result<bool> {
    let seen =
        |touch: bool| watch(&[probe], Duration::ZERO, |_| _ = touch.then(|| mapping::touch(probe)));
    Ok(seen(false)?[0] < seen(true)?[0])
}

/// The bytes of each range that are used within a `window`. `wait` sleeps for what is left of that.
fn watch(spans: &[Span], window: Duration, wait: impl Fn(Duration)) -> io::Result<Vec<Bytes>> {
    let smaps = BufReader::with_capacity(READ_AHEAD, File::open("/proc/self/smaps")?);
    // smaps has one total for each mapping, so each range must be its own mapping. The kernel never merges
    // neighbours with different advice, and this advice affects only swapping.
    let advice = [libc::MADV_RANDOM, libc::MADV_SEQUENTIAL].into_iter().cycle();
    spans.iter().zip(advice).for_each(|(&span, advice)| mapping::advise(span, advice));
    let referenced = read(smaps, spans, |ahead| {
        let (began, mut cleared) = (Instant::now(), 0);
        while cleared == 0 || (cleared < ahead.len() && began.elapsed() < window / 2) {
            mapping::advise(ahead[cleared], libc::MADV_COLD);
            cleared += 1;
        }
        // Sleep even if the window has passed, since the job may be waiting for this core.
        wait(window.saturating_sub(began.elapsed()).max(window / 2));
        cleared
    });
    spans.iter().for_each(|&span| mapping::advise(span, libc::MADV_NORMAL));
    referenced
}

/// Sums the referenced bytes of each range's mappings. Just before the reader reaches a range whose bits
/// are not cleared yet, it calls `clear`, which clears some of the ranges ahead and says how many.
pub(super) fn read(
    mut smaps: impl BufRead,
    spans: &[Span],
    mut clear: impl FnMut(&[Span]) -> usize,
) -> io::Result<Vec<Bytes>> {
    let (mut referenced, mut cleared) = (vec![Bytes::ZERO; spans.len()], 0);
    // Not a `String`: the name of a mapped file need not be UTF-8.
    let (mut line, mut start, mut end) = (Vec::new(), 0, 0);
    while smaps.read_until(b'\n', &mut line)? > 0 {
        if let Some(rest) = line.strip_prefix(b"Referenced:") {
            let kib = str::from_utf8(rest).ok().and_then(|rest| rest.split_whitespace().next());
            if let Some(index) = index_of(&spans[..cleared], start) {
                referenced[index] += Bytes::kib(kib.and_then(|kib| kib.parse().ok()).unwrap_or(0));
            }
            if spans.last().is_none_or(|last| last.end().0 <= end) {
                break;
            }
            if spans.get(cleared).is_some_and(|next| next.start.0 <= end) {
                cleared += clear(&spans[cleared..]);
            }
        } else if let Some(range) = range_of_mapping(&line) {
            (start, end) = range;
        }
        line.clear();
    }
    Ok(referenced)
}

fn range_of_mapping(line: &[u8]) -> Option<(u64, u64)> {
    let range = line.split(|&byte| byte == b' ').next()?;
    let (start, end) = str::from_utf8(range).ok()?.split_once('-')?;
    u64::from_str_radix(start, 16).ok().zip(u64::from_str_radix(end, 16).ok())
}
