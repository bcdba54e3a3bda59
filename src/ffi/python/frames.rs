//! The Python frames of the thread that is allocating.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::{ffi, intern};
use rustc_hash::FxHashMap;

use super::guards::inside_operator;
use crate::trace::stacks::{DEEPEST_STACK, source_frame};

/// Frames' names, by the address of a code object (which is kept alive) and a line. `None` for halomem's
/// frames.
type Names = FxHashMap<(usize, i32), Option<&'static str>>;
static NAMES: Mutex<Option<Names>> = Mutex::new(None);

/// The names of this thread's Python frames, innermost first. It takes the GIL, as PyTorch's own memory
/// history does, so the caller must hold none of our locks.
pub(super) fn python() -> Vec<&'static str> {
    inside_operator(walk).unwrap_or_default()
}

fn walk(py: Python<'_>) -> PyResult<Vec<&'static str>> {
    let mut names = Vec::new();
    // SAFETY: we hold the GIL, and the result is a borrowed reference or null.
    let mut next = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
    while let Some(frame) = next.filter(|frame| !frame.is_none() && names.len() < DEEPEST_STACK) {
        // SAFETY: it is a frame, and its code is a new reference.
        let (code, line) = unsafe {
            let raw = frame.as_ptr().cast();
            let code = Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(raw).cast());
            (code, ffi::PyFrame_GetLineNumber(raw))
        };
        let key = (code.as_ptr() as usize, line);
        let known = NAMES.lock().get_or_insert_default().get(&key).copied();
        names.extend(match known {
            Some(name) => name,
            None => {
                let name = name(&code, line)?;
                std::mem::forget(code);
                *NAMES.lock().get_or_insert_default().entry(key).or_insert(name)
            }
        });
        next = Some(frame.getattr(intern!(py, "f_back"))?);
    }
    Ok(names)
}

fn name(code: &Bound<'_, PyAny>, line: i32) -> PyResult<Option<&'static str>> {
    let text = |name| code.getattr(name)?.str().map(|text| text.to_string_lossy().into_owned());
    let file = text("co_filename")?;
    // Leave out the frames that only start the script, so that stacks don't depend on how it was started.
    if ["/halomem/_", "/bin/halomem", "runpy"].iter().any(|ours| file.contains(ours)) {
        return Ok(None);
    }
    Ok(Some(source_frame(&file, line.into(), &text("co_name")?).leak()))
}
