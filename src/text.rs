//! Turning a file's bytes into text.

use std::borrow::Cow;

/// Decodes UTF-8, or the encoding that a byte-order mark names, and says whether any bytes were invalid.
pub(crate) fn decode(bytes: &[u8]) -> (Cow<'_, str>, bool) {
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(bytes);
    (text, has_errors)
}
