//! The interfaces to other languages.

mod c;
#[cfg(feature = "python")]
mod python;
