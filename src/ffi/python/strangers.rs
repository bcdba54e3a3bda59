//! Telling a *stranger*, Python code that may keep an address, from the libraries that only borrow one.
//!
//! An operator, a launch or a function that saves a model may call the script's own code: an implementation, a
//! grid, a hook or a `__getstate__`. That code may keep an address. So every frame counts, back to the one
//! that began the borrowing. The innermost alone would not do, since a script can take an address through,
//! say, `Tensor.__dlpack__`.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyDict;
use pyo3::{ffi, intern};

use crate::torch::operators::{self, Manner};

/// The packages whose operators are known to keep no address.
const LIBRARIES: &[&str] = &["torch", "bitsandbytes", "torchao"];
/// The module that calls an operator's Python implementation.
const CALLER_OF_OPERATORS: &str = "torch._ops";
/// The further packages that run inside the functions that save a model.
const SAVERS: &[&str] = &[
    "safetensors",
    "huggingface_hub",
    "transformers",
    "peft",
    "diffusers",
    "accelerate",
    "halomem",
    "contextlib",
    "copy",
    "functools",
    "pickle",
    "dill",
    "cloudpickle",
    "typing_extensions",
    "warnings",
];
/// The packages that launch kernels. They do so through generated functions, which have no module.
const LAUNCHERS: &[&str] = &["triton", "torch._inductor"];
/// Our wrappers that begin a borrowing.
const WRAPPERS: &[&str] =
    &["halomem._torch.borrowers", "halomem._torch.compiled", "halomem._torch.launches"];

/// Whether code that may keep an address is taking one, inside something that would only borrow it.
pub(super) fn is_a_stranger_inside() -> bool {
    let Some(manner) = operators::innermost() else { return false };
    let in_operator = |module: Option<&str>| match module {
        Some(CALLER_OF_OPERATORS) => Some(false),
        _ => module.is_none_or(|it| !is_in(it, LIBRARIES)).then_some(true),
    };
    let mut has_met_generated = false;
    let elsewhere = |module: Option<&str>| match module {
        None => {
            has_met_generated = true;
            None
        }
        Some(module) if is_in(module, LAUNCHERS) => Some(false),
        Some(_) if has_met_generated => Some(true),
        Some(module) if is_in(module, WRAPPERS) => Some(false),
        Some(module) => (!is_in(module, LIBRARIES) && !is_in(module, SAVERS)).then_some(true),
    };
    let look = |py: Python<'_>| match manner {
        Manner::Operator => find_in_frames(py, in_operator),
        _ => find_in_frames(py, elsewhere),
    };
    Python::try_attach(look).flatten().unwrap_or(true)
}

fn is_in(module: &str, packages: &[&str]) -> bool {
    let is_inside = |rest: &str| rest.is_empty() || rest.starts_with('.');
    packages.iter().any(|package| module.strip_prefix(package).is_some_and(is_inside))
}

/// The first answer that `ask` gives for the module of one of this thread's frames, from the innermost on.
fn find_in_frames(
    py: Python<'_>,
    mut ask: impl FnMut(Option<&str>) -> Option<bool>,
) -> Option<bool> {
    // SAFETY: we hold the GIL, and the result is a borrowed reference or null.
    let mut frame = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) }?;
    loop {
        let globals = frame.getattr(intern!(py, "f_globals")).ok()?.cast_into::<PyDict>().ok()?;
        let name = globals.get_item(intern!(py, "__name__")).ok()?;
        let module: Option<PyBackedStr> = name.and_then(|name| name.extract().ok());
        if let Some(answer) = ask(module.as_deref()) {
            return Some(answer);
        }
        frame = frame.getattr(intern!(py, "f_back")).ok()?;
    }
}
