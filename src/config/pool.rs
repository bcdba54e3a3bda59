//! The `[pool]` and `[trace]` tables.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Config, Params, Size};
use crate::Result;
use crate::lifetime::Model;

#[derive(Clone, Debug)]
pub(crate) struct PoolSettings {
    /// Whether the heap remaps its holes before it grows. Otherwise it does so only at the budget.
    pub compact: bool,
    /// What the heap keeps mapped at the end of a step. `None` for all.
    pub release_threshold: Option<Size>,
    pub predict: bool,
    pub model: Option<Arc<Model>>,
    pub trace: Option<PathBuf>,
    /// Whether a traced job binds its state from the start, so that the trace has every access.
    pub trace_state: bool,
    /// Whether the trace is only for a report. It then has no stacks, and a bounded length.
    pub trace_is_light: bool,
}

impl Default for PoolSettings {
    fn default() -> Self {
        let (compact, release_threshold, model, trace, trace_is_light) = Default::default();
        Self {
            compact,
            release_threshold,
            predict: true,
            model,
            trace,
            trace_state: false,
            trace_is_light,
        }
    }
}

impl PoolSettings {
    pub(super) fn read(top: &mut Params) -> Result<Self> {
        let (mut pool, mut trace, default) =
            (top.table("pool")?, top.table("trace")?, Self::default());
        let model = pool.text("model")?.map(Model::load).transpose();
        let settings = Self {
            compact: pool.flag("compact")?.unwrap_or(default.compact),
            release_threshold: pool.size("release_threshold")?,
            predict: pool.flag("predict")?.unwrap_or(default.predict),
            model: model.map_err(|error| pool.invalid("model", error))?.map(Arc::new),
            trace: trace.text("file")?.map(PathBuf::from),
            trace_state: trace.flag("state")?.unwrap_or(default.trace_state),
            trace_is_light: false,
        };
        pool.finish()?;
        trace.finish()?;
        Ok(settings)
    }
}

impl Config {
    /// Records a trace to this file. It replaces no file but an earlier trace.
    pub fn with_trace(mut self, path: impl AsRef<Path>) -> Self {
        self.pool.trace = Some(path.as_ref().into());
        self
    }

    /// Predicts lifetimes with a model, and not only from what the run has shown so far.
    pub fn with_model(mut self, model: Model) -> Self {
        (self.pool.model, self.pool.predict) = (Some(Arc::new(model)), true);
        self
    }
}
