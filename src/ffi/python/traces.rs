//! `halomem replay` and `halomem train`.

use std::ops::ControlFlow;
use std::path::PathBuf;

use pyo3::prelude::*;

use super::guards::guarded;
use super::settings::Settings;
use crate::config::unknown;
use crate::lifetime::Training;
use crate::policy::Registry;
use crate::trace::{Lifetimes, Pool, Replay, Trace};
use crate::{Bytes, Error, Result, Size};

/// What Umpire starts a QuickPool with.
const FIRST_BLOCK: Bytes = Bytes::mib(512);

/// Replays a trace, and returns the outcome as a table and as data. `progress` is called with the events
/// done and their total.
#[pyfunction]
#[pyo3(signature = (trace, settings, *, device, pool, first_block, lifetimes, speeds, ult, progress))]
#[allow(clippy::too_many_arguments)]
pub(super) fn replay<'py>(
    trace: PathBuf,
    settings: &Settings,
    device: Option<u32>,
    pool: &str,
    first_block: Option<&str>,
    lifetimes: &str,
    speeds: [Option<String>; 3],
    ult: Option<PathBuf>,
    progress: &Bound<'py, PyAny>,
) -> PyResult<(String, Bound<'py, PyAny>)> {
    let (py, mut replay) = (progress.py(), Replay::new(&settings.0));
    let refuse = |problem: String| PyErr::from(Error::Config(problem));
    replay.keeps_curves = ult.is_some();
    replay.pool = match (pool, first_block) {
        ("halomem", None) => Pool::Halomem,
        ("numa", None) => Pool::Numa,
        ("halomem" | "numa", Some(_)) => {
            return Err(refuse("--first-block needs --pool quickpool".into()));
        }
        ("quickpool", size) => Pool::Quick(size.map_or(Ok(FIRST_BLOCK.into()), str::parse)?),
        _ => return Err(refuse(unknown("pool", pool, &["halomem", "quickpool", "numa"]))),
    };
    replay.lifetimes = match lifetimes {
        "predicted" => Lifetimes::Predicted,
        "ignored" => Lifetimes::Ignored,
        "oracle" => Lifetimes::Oracle,
        _ => {
            return Err(refuse(unknown(
                "source of lifetimes",
                lifetimes,
                &["predicted", "ignored", "oracle"],
            )));
        }
    };
    let model = &mut replay.speeds;
    for (speed, typed) in
        [&mut model.fast, &mut model.slow, &mut model.link].into_iter().zip(speeds)
    {
        match typed.map(|typed| typed.trim().trim_end_matches("/s").parse()).transpose()? {
            Some(Size::Exact(bytes)) => *speed = bytes,
            Some(Size::Percent(_)) => {
                return Err(refuse("a speed is like 50GB/s, not a percentage".into()));
            }
            None => {}
        }
    }

    let mut interruption = None;
    let outcome = guarded(|| {
        let trace = Trace::open_device(trace, device)?;
        replay.run_watched(&trace, &Registry::default(), |done| {
            interruption = progress.call1((done, trace.events.len())).err();
            if interruption.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })
    });
    interruption.map_or(Ok(()), Err)?;
    // Don't raise a full tier as `torch.OutOfMemoryError` here, since PyTorch need not be installed.
    let outcome = outcome.map_err(|error| refuse(error.to_string()))?;
    ult.map_or(Ok(()), |path| outcome.save_ult(path))?;
    Ok((outcome.to_string(), pythonize::pythonize(py, &outcome)?))
}

/// Trains a lifetime model on all traces, writes it, and returns a report as text and as data. With several
/// traces, the report's scores come from training on all but the last, and testing on the last.
#[pyfunction]
pub(super) fn train(
    py: Python<'_>,
    traces: Vec<PathBuf>,
    output: PathBuf,
) -> PyResult<(String, Bound<'_, PyAny>)> {
    let training = guarded(|| {
        let traces: Vec<Trace> = traces.iter().map(Trace::open).collect::<Result<_>>()?;
        let whole = Training::run(&traces, None)?;
        whole.model.save(output)?;
        match traces.split_last() {
            Some((last, others @ [_, ..])) => Training::run(others, Some(last)),
            _ => Ok(whole),
        }
    })?;
    Ok((training.to_string(), pythonize::pythonize(py, &training)?))
}
