//! Predicting whether an allocation is temporary or permanent, from what is known as it is made.
//!
//! A permanent object outlives two ends of steps. The heap keeps such objects apart, so that they
//! don't split the holes that temporary ones leave.

mod features;
mod forest;
mod model;
mod origin;
mod predictor;
mod score;
#[allow(unsafe_code)]
mod stack;
mod training;

pub use model::Model;
pub(crate) use origin::{Origin, Origins};
pub(crate) use predictor::{Birth, Predictor};
pub use score::Score;
pub use training::{Importance, Training};
