//! A trained forest, and its file.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::features::Measures;
use super::forest::{self, Tree};
use crate::trace::read_file;
use crate::{Bytes, Error, Result, text};

const VERSION: u32 = 1;
const LARGEST_FILE: Bytes = Bytes::mib(64);
const START: &[u8] = b"{\"halomem_model\":";

/// Tells permanent allocations from temporary ones. [`Training`](super::Training) makes one.
#[derive(Debug)]
pub struct Model(Stored);

#[derive(Debug, Serialize, Deserialize)]
struct Stored {
    halomem_model: u32,
    /// The names of the frames, sorted. The trees refer to them by index.
    frames: Vec<String>,
    trees: Vec<Tree>,
}

#[derive(Deserialize)]
struct Version {
    halomem_model: u32,
}

impl Model {
    pub(super) fn new(frames: Vec<String>, trees: Vec<Tree>) -> Self {
        Self(Stored { halomem_model: VERSION, frames, trees })
    }

    /// Reads a file of at most 64 MiB.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::parse(&read_file(path, LARGEST_FILE, "model", |_| None)?, &path.display().to_string())
    }

    /// Reads a model from memory. Errors call it `name`.
    pub fn parse(bytes: &[u8], name: &str) -> Result<Self> {
        let refuse = |why: String| Error::File(format!("{name}: {why}"));
        let invalid = |error: serde_json::Error| {
            let (line, column) = (error.line(), error.column());
            refuse(format!("line {line}, column {column}: this is no model from `halomem train`"))
        };
        let (text, _) = text::decode(bytes);
        let version = serde_json::from_str::<Version>(&text).map_err(invalid)?.halomem_model;
        if version != VERSION {
            return Err(refuse(format!(
                "the model has version {version}, and this halomem reads {VERSION}; train it again"
            )));
        }
        let stored: Stored = serde_json::from_str(&text).map_err(invalid)?;
        if let Some(tree) = stored.trees.iter().position(|tree| !forest::is_sound(tree)) {
            return Err(refuse(format!("tree {tree} of the model is damaged")));
        }
        if !stored.frames.is_sorted() {
            return Err(refuse("the model's frames are damaged".into()));
        }
        Ok(Self(stored))
    }

    /// Writes it as JSON. It replaces no file but an earlier model.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let json = serde_json::to_vec(&self.0).expect("a model is plain data");
        crate::trace::write_file(path.as_ref(), &json, START, "model")
    }

    /// The frames that the model knows, by their index, in order.
    pub(super) fn encode<'a>(&self, stack: impl Iterator<Item = &'a str>) -> Vec<u32> {
        encode(&self.0.frames, stack)
    }

    pub(super) fn is_permanent(&self, frames: &[u32], figures: Measures) -> bool {
        forest::vote(&self.0.trees, frames, figures)
    }
}

pub(super) fn encode<'a>(known: &[String], stack: impl Iterator<Item = &'a str>) -> Vec<u32> {
    let index = |name: &str| known.binary_search_by(|known| known.as_str().cmp(name)).ok();
    let mut frames: Vec<u32> = stack.filter_map(index).map(|index| index as u32).collect();
    frames.sort_unstable();
    frames.dedup();
    frames
}
