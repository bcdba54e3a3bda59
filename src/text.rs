//! Turning a file's bytes into text.

use std::borrow::Cow;

/// UTF-8, or what a byte-order mark names, and whether any of it had to be replaced.
pub(crate) fn decode(bytes: &[u8]) -> (Cow<'_, str>, bool) {
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(bytes);
    (text, has_errors)
}
