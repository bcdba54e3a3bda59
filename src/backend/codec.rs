//! A lossless code for bfloat16, whose exponents vary little between neighbours.
//!
//! Each *chunk* is compressed in place into its first [`KEPT`] bytes, so neither direction needs other memory.
//! Those bytes are, in this order:
//!
//! - for each element, a byte with its sign and its mantissa
//! - for each element, four bits that say how far its exponent is below its group's, or [`FAR`]
//! - for each group, its highest exponent
//! - the *exceptions*: for each `FAR` element whose exponent is not zero, its 16-bit index, and then 16 bits
//!   that hold only its exponent, placed as in a bfloat16. Unused entries are zero.
//!
//! A chunk with too many exceptions stays as it is, as chunks of any other dtype do. `kernels/expand.cu` reads
//! the same layout.

use std::ops::Range;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::threads;
use crate::Bytes;
use crate::units::Span;

const ELEMENTS: usize = 16384;
const GROUP: usize = 256;
const GROUPS: usize = ELEMENTS / GROUP;
const MOST_EXCEPTIONS: usize = 112;
const FAR: u8 = 15;
const CODES_AT: usize = ELEMENTS;
const HIGHEST_AT: usize = CODES_AT + ELEMENTS / 2;
const EXCEPTIONS_AT: usize = HIGHEST_AT + GROUPS;
const KEPT_BYTES: usize = EXCEPTIONS_AT + MOST_EXCEPTIONS * 4;

pub(super) const CHUNK: Bytes = Bytes(ELEMENTS as u64 * 2);
pub(super) const KEPT: Bytes = Bytes(KEPT_BYTES as u64);

/// The most *runs*, or stretches of compressed chunks, in one object. Each costs a copy and a kernel launch.
const MOST_RUNS: usize = 4;
/// A thread takes this many chunks at a time.
const BATCH: usize = 32;

type Chunk = [u8; ELEMENTS * 2];

/// The runs of an object's chunks that are compressed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Runs(SmallVec<[Range<u32>; 1]>);

impl Runs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The compressed parts of an object that lies at `whole`.
    pub fn within(&self, whole: Span) -> impl Iterator<Item = Span> {
        let part = move |run: &Range<u32>| {
            whole.skip(CHUNK * u64::from(run.start)).prefix(CHUNK * run.len() as u64)
        };
        self.0.iter().map(part)
    }

    fn contains(&self, chunk: usize) -> bool {
        self.0.iter().any(|run| run.contains(&(chunk as u32)))
    }
}

/// The compressed size of `len` bytes of whole chunks.
pub(crate) fn kept(len: Bytes) -> Bytes {
    len * KEPT.0 / CHUNK.0
}

/// The seconds that a device takes to expand `len` bytes. `memory_speed` is in bytes a second.
pub(crate) fn expansion_time(len: Bytes, memory_speed: f64) -> f64 {
    (kept(len) + len).0 as f64 / memory_speed
}

/// Compresses the longest runs of compressible chunks, or nothing if those runs cover under half of the
/// chunks.
pub(crate) fn compress(bytes: &mut [u8]) -> Runs {
    let fitted = on_threads(bytes, |_, chunk| compress_chunk(chunk));
    let (mut runs, mut start) = (SmallVec::<[Range<u32>; 1]>::new(), 0);
    for alike in fitted.chunk_by(bool::eq) {
        let end = start + alike.len() as u32;
        runs.extend(alike[0].then_some(start..end));
        start = end;
    }
    runs.sort_by_key(|run| std::cmp::Reverse(run.len()));
    runs.truncate(MOST_RUNS);
    runs.sort_by_key(|run| run.start);
    let kept: usize = runs.iter().map(Range::len).sum();
    let is_worth_it = kept * 2 >= fitted.len();
    let runs = Runs(if is_worth_it { runs } else { SmallVec::new() });
    if !is_worth_it || kept < fitted.iter().filter(|&&it| it).count() {
        let is_left_over = |index: usize| fitted[index] && !runs.contains(index);
        on_threads(bytes, |index, chunk| is_left_over(index).then(|| expand_chunk(chunk)));
    }
    runs
}

/// Undoes [`compress`].
pub(crate) fn expand(bytes: &mut [u8], runs: &Runs) {
    on_threads(bytes, |index, chunk| runs.contains(index).then(|| expand_chunk(chunk)));
}

/// Expands one run.
pub(super) fn expand_run(bytes: &mut [u8]) {
    bytes.as_chunks_mut().0.iter_mut().for_each(expand_chunk);
}

/// The results of `work` for each whole chunk and its index.
fn on_threads<T: Copy + Default + Send>(
    bytes: &mut [u8],
    work: impl Fn(usize, &mut Chunk) -> T + Sync,
) -> Vec<T> {
    let chunks: &mut [Chunk] = bytes.as_chunks_mut().0;
    let (mut results, threads) = (vec![T::default(); chunks.len()], chunks.len() / BATCH / 2);
    let batches = Mutex::new(chunks.chunks_mut(BATCH).zip(results.chunks_mut(BATCH)).enumerate());
    threads::in_parallel(threads, |_| {
        for (batch, (chunks, results)) in std::iter::from_fn(|| batches.lock().next()) {
            for (index, (chunk, result)) in (batch * BATCH..).zip(chunks.iter_mut().zip(results)) {
                *result = work(index, chunk);
            }
        }
    });
    results
}

/// Compresses a chunk in place. False, with the chunk unchanged, if it has too many exceptions.
fn compress_chunk(chunk: &mut Chunk) -> bool {
    let (mut kept, mut exceptions) = ([0; KEPT_BYTES], 0);
    for (group, elements) in chunk.as_chunks::<{ GROUP * 2 }>().0.iter().enumerate() {
        let (first, elements) = (group * GROUP, elements.as_chunks::<2>().0);
        let (mut exponents, mut codes) = ([0; GROUP], [0; GROUP]);
        for ((&element, exponent), low) in
            elements.iter().zip(&mut exponents).zip(&mut kept[first..])
        {
            let bits = u16::from_le_bytes(element);
            (*exponent, *low) = ((bits >> 7) as u8, (bits >> 8 & 0x80 | bits & 0x7f) as u8);
        }
        let highest = exponents.iter().fold(0, |highest, &it| it.max(highest));
        kept[HIGHEST_AT + group] = highest;
        codes.iter_mut().zip(&exponents).for_each(|(code, it)| *code = (highest - it).min(FAR));
        for (&pair, both) in codes.as_chunks::<2>().0.iter().zip(&mut kept[CODES_AT + first / 2..])
        {
            let pair = u16::from_le_bytes(pair);
            *both = (pair | pair >> 4) as u8;
        }
        // Most groups have no exception, and this test needs no branch for each element.
        let is_exception = |(&code, &exponent): (&u8, &u8)| (code == FAR) & (exponent != 0);
        if !codes.iter().zip(&exponents).fold(false, |any, it| any | is_exception(it)) {
            continue;
        }
        for at in (0..GROUP).filter(|&at| is_exception((&codes[at], &exponents[at]))) {
            let Some(place) = kept[EXCEPTIONS_AT..].as_chunks_mut().0.get_mut(exceptions) else {
                return false;
            };
            *place = ((first + at) as u32 | u32::from(exponents[at]) << 23).to_le_bytes();
            exceptions += 1;
        }
    }
    chunk[..KEPT_BYTES].copy_from_slice(&kept);
    true
}

fn expand_chunk(chunk: &mut Chunk) {
    let kept: [u8; KEPT_BYTES] =
        *chunk.first_chunk().expect("a chunk is larger than its kept part");
    let elements: &mut [[u8; 2]] = chunk.as_chunks_mut().0;
    for (group, elements) in elements.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
        let (first, highest, mut codes) = (group * GROUP, kept[HIGHEST_AT + group], [0; GROUP]);
        for (pair, &both) in codes.as_chunks_mut().0.iter_mut().zip(&kept[CODES_AT + first / 2..]) {
            *pair = ((u16::from(both) | u16::from(both) << 4) & 0x0f0f).to_le_bytes();
        }
        for ((element, code), &low) in elements.iter_mut().zip(codes).zip(&kept[first..]) {
            let exponent = if code == FAR { 0 } else { highest.wrapping_sub(code) };
            let (exponent, low) = (u16::from(exponent), u16::from(low));
            *element = ((low & 0x80) << 8 | exponent << 7 | low & 0x7f).to_le_bytes();
        }
    }
    for &exception in kept[EXCEPTIONS_AT..].as_chunks().0 {
        let exception = u32::from_le_bytes(exception);
        let element = &mut elements[exception as usize % ELEMENTS];
        *element = (u16::from_le_bytes(*element) | (exception >> 16) as u16).to_le_bytes();
    }
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Addr;

    /// A chunk of weights for each entry of `strays`, with that many random outliers, and then a partial
    /// chunk.
    pub fn weights(seed: u64, strays: &[usize]) -> Vec<u8> {
        let mut count = 0u64;
        let mut random = || {
            count += 1;
            xxhash_rust::xxh3::xxh3_64_with_seed(&count.to_le_bytes(), seed)
        };
        let special = [0, 0x8000, 1, 0x7f80, 0xffff];
        let mut bytes = Vec::new();
        for &strays in strays.iter().chain([&0]) {
            let scale = 2f32.powi(random() as i32 % 120);
            let weight =
                |_| ((f32::from(random() as i16) / 32768.0 * scale).to_bits() >> 16) as u16;
            let mut chunk: Vec<u16> = (0..ELEMENTS).map(weight).collect();
            chunk.iter_mut().step_by(401).for_each(|tiny| *tiny &= 0x83ff);
            chunk[..GROUP].fill(0);
            chunk[..special.len()].copy_from_slice(&special);
            (0..strays).for_each(|_| chunk[random() as usize % ELEMENTS] = random() as u16);
            bytes.extend(chunk.into_iter().flat_map(u16::to_le_bytes));
        }
        bytes.truncate(bytes.len() - 512);
        bytes
    }

    /// Compresses, overwrites the unused end of each compressed chunk, and checks that expanding restores
    /// all.
    fn round_trip(original: &[u8]) -> Runs {
        let mut bytes = original.to_vec();
        let runs = compress(&mut bytes);
        for run in runs.within(Span::new(Addr(0), Bytes(bytes.len() as u64))) {
            let chunks =
                bytes[run.start.0 as usize..run.end().0 as usize].chunks_mut(CHUNK.usize());
            chunks.for_each(|chunk| chunk[KEPT_BYTES..].fill(0xa5));
        }
        expand(&mut bytes, &runs);
        assert!(bytes == original);
        runs
    }

    #[test]
    fn weights_are_one_run_and_noise_is_left_out() {
        let runs = |strays: &[usize]| round_trip(&weights(1, strays)).0.to_vec();
        assert_eq!(runs(&[0; 300]), [Range { start: 0, end: 300 }]);
        assert_eq!(runs(&[0, 0, 9000, 0]), [0..2, 3..4]);
        assert_eq!(runs(&[0, 9000, 9000]), []);
        assert_eq!(runs(&[]), []);
        assert_eq!(runs(&[0, 0, 0, 9000].repeat(5)), [0..3, 4..7, 8..11, 12..15]);
    }

    #[test]
    fn a_chunk_takes_as_many_exceptions_as_it_has_places_for() {
        let with_exceptions = |count: usize| {
            let element = |at| if at % 2 == 1 && at < count * 2 { 0x0080u16 } else { 0x3f80 };
            let chunk: Vec<u8> =
                (0..ELEMENTS).rev().map(element).flat_map(u16::to_le_bytes).collect();
            !round_trip(&chunk).is_empty()
        };
        assert_eq!([MOST_EXCEPTIONS, MOST_EXCEPTIONS + 1].map(with_exceptions), [true, false]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn any_bits_come_back(seed: u64, strays in prop::collection::vec(0..3usize, 0..24)) {
            round_trip(&weights(seed, &strays));
        }
    }
}
