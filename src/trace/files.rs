//! Whole files, with limits on what is read and on what is replaced.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{Bytes, Error, Result};

/// A large file's first this many bytes, and twice as many, are parsed to reject it before the rest is
/// read.
const START: usize = 2 << 20;

/// The content of a file that holds a `what`, unless it is larger than `limit` or its start rules it
/// out. `problem_of` says what is wrong with some bytes.
pub(crate) fn read_file(
    path: &Path,
    limit: Bytes,
    what: &str,
    problem_of: impl Fn(&[u8]) -> Option<String>,
) -> Result<Vec<u8>> {
    let refuse = |why: String| Error::File(format!("{}: {why}", path.display()));
    let unreadable = |error| refuse(format!("can't read the {what}: {error}"));
    let too_large = || refuse(format!("a {what} is at most {limit}"));
    let file = File::open(path).map_err(unreadable)?;
    let known = file.metadata().map_err(unreadable)?.len();
    if known > limit.0 {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    (&file).take(2 * START as u64).read_to_end(&mut bytes).map_err(unreadable)?;
    // A problem that is the same for both lengths was not caused by cutting the file short.
    if bytes.len() == 2 * START
        && let Some(problem) = problem_of(&bytes[..START])
        && problem_of(&bytes).as_ref() == Some(&problem)
    {
        return Err(Error::File(problem));
    }
    let rest = (known as usize).saturating_sub(bytes.len());
    bytes.try_reserve_exact(rest).map_err(|error| unreadable(error.into()))?;
    file.take(limit.0 + 1 - bytes.len() as u64).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() as u64 > limit.0 { Err(too_large()) } else { Ok(bytes) }
}

/// Writes a file that holds a `what`. An existing file is replaced only if it begins with `start`.
pub(crate) fn write_file(path: &Path, content: &[u8], start: &[u8], what: &str) -> Result<()> {
    let refuse = |why: String| Error::File(format!("{}: {why}", path.display()));
    let mut found = Vec::new();
    if path.is_file() {
        _ = File::open(path).and_then(|file| file.take(start.len() as u64).read_to_end(&mut found));
    }
    if !start.starts_with(&found) {
        return Err(refuse(format!("this file is not a {what}, so it is not overwritten")));
    }
    std::fs::write(path, content)
        .map_err(|error| refuse(format!("can't write the {what}: {error}")))
}
