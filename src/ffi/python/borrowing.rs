//! Python functions that count as operators, so that the addresses they take are only borrowed.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use super::guards::guarded;
use super::torch_api::api;
use crate::torch::operators::{self, Manner};
use crate::torch::process::{self, Device};
use crate::torch::storage::Storage;
use crate::torch::table::{Access, Operand};
use crate::torch::{claims, deferred};

// As in `compat.Use`.
pub(super) const READS: u8 = 0;
pub(super) const FILLS: u8 = 2;

/// The storages among some values, and in their lists.
pub(super) fn storages(values: &Bound<'_, PyAny>, found: &mut Vec<Storage>) -> PyResult<()> {
    if values.is_instance_of::<PyList>() || values.is_instance_of::<PyTuple>() {
        return values.try_iter()?.try_for_each(|value| storages(&value?, found));
    }
    found.extend(api().any_storage(values));
    Ok(())
}

struct Call<'a, 'py> {
    function: &'a Bound<'py, PyAny>,
    arguments: &'a Bound<'py, PyTuple>,
    keywords: &'a Bound<'py, PyDict>,
}

impl<'py> Call<'_, 'py> {
    /// Makes the call as an operator. `access` gives, for each argument's position, whether its storages
    /// are read or written. New storages among the arguments and results are watched afterwards.
    fn run(
        self,
        operator: u64,
        manner: Manner,
        access: impl Fn(usize) -> Access,
    ) -> PyResult<Bound<'py, PyAny>> {
        let Self { function, arguments, keywords } = self;
        if process::is_forked() {
            return function.call(arguments, Some(keywords));
        }
        let (mut found, mut operands) = (Vec::new(), Vec::new());
        for (place, argument) in arguments.iter().chain(keywords.values()).enumerate() {
            let access = access(place);
            storages(&argument, &mut found)?;
            let operand = |it: &Storage| Operand::new(it.view().context, access);
            operands.extend(found[operands.len()..].iter().map(operand));
        }
        guarded(|| deferred::begin(operator, manner, &operands, false))?;
        let result = function.call(arguments, Some(keywords));
        // List the storages again: the call may have emptied a list, or given a tensor another storage.
        found.clear();
        let listed = result.as_ref().map_or(Ok(()), |result| {
            storages(result, &mut found)?;
            if manner == Manner::Launch { storages(arguments, &mut found) } else { Ok(()) }
        });
        guarded(|| {
            operators::end(&found.into_iter().map(Some).collect::<Vec<_>>(), None);
            Ok(())
        })?;
        listed.and(result)
    }
}

/// Calls a function that launches `kernel`. The kernel may write to any storage whose address it takes, and
/// to any argument that `uses` does not mark as only read.
#[pyfunction]
pub(super) fn call_kernel<'py>(
    kernel: &Bound<'py, PyAny>,
    uses: &[u8],
    function: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyTuple>,
    keywords: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    let access = |place| if uses.get(place) == Some(&READS) { Access::Read } else { Access::Write };
    Call { function, arguments, keywords }.run(kernel.as_ptr() as u64, Manner::Launch, access)
}

/// Fixes a storage, even inside a function that would only borrow its address.
#[pyfunction]
pub(super) fn fix_address(storage: &Bound<'_, PyAny>) -> PyResult<()> {
    if process::is_forked() {
        return Ok(());
    }
    let context = api().any_storage(storage).map_or(0, |it| it.view().context);
    Ok(guarded(|| operators::keep(deferred::materialize(context)?))?)
}

/// Fixes a storage, in fast memory if room can be made, whatever a rule says.
#[pyfunction]
pub(super) fn fix_in_fast(storage: &Bound<'_, PyAny>) -> PyResult<()> {
    let context = api().any_storage(storage).map_or(0, |it| it.view().context);
    let fix = |(device, id): (&'static Device, _)| device.fix(id, true);
    Ok(guarded(|| claims::decode(deferred::materialize(context)?).map_or(Ok(()), fix))?)
}

/// Calls a function that only reads the storages whose addresses it takes.
#[pyfunction]
pub(super) fn call_reader<'py>(
    function: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyTuple>,
    keywords: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    Call { function, arguments, keywords }.run(0, Manner::Reader, |_| Access::Read)
}
