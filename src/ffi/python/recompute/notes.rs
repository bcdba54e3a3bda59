//! What is known of a node of autograd's graph. It is kept in the node, and dies with the graph.

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyWeakrefReference};

use super::program::Geometry;
use crate::ffi::python::saved::Packed;

/// One of the node's outputs or, with the address of a dtype, a cast of it.
pub(super) type Key = (usize, Option<usize>);

#[derive(Default)]
#[pyclass(frozen, module = "halomem._native")]
pub(super) struct Notes(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    saved: Vec<(Key, Py<PyWeakrefReference>, Geometry)>,
    is_distrusted: bool,
}

impl Notes {
    pub fn of<'py>(node: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Self>> {
        let (py, key) = (node.py(), intern!(node.py(), "halomem"));
        let metadata = node.getattr(intern!(py, "metadata"))?.cast_into::<PyDict>()?;
        if let Some(notes) = metadata.get_item(key)? {
            return Ok(notes.cast_into()?);
        }
        let notes = Bound::new(py, Self::default())?;
        metadata.set_item(key, &notes).map(|()| notes)
    }

    pub fn add(&self, key: Key, packed: &Bound<'_, Packed>, geometry: Geometry) -> PyResult<()> {
        let packed = PyWeakrefReference::new(packed)?.unbind();
        let saved = &mut self.0.lock().saved;
        // Of casts the first counts, since the later ones are rebuilt from it.
        saved.retain(|entry| entry.0 != key || key.1.is_some());
        saved.push((key, packed, geometry));
        Ok(())
    }

    /// The first tensor that was saved as this and still is, and the view of its storage that is meant.
    pub fn saved<'py>(&self, py: Python<'py>, key: Key) -> Option<(Bound<'py, PyAny>, Geometry)> {
        let entries = self.0.lock();
        let mut alike = entries.saved.iter().filter(|entry| entry.0 == key);
        alike.find_map(|(_, packed, geometry)| Some((packed.bind(py).upgrade()?, geometry.clone())))
    }

    pub fn is_distrusted(&self) -> bool {
        self.0.lock().is_distrusted
    }
}

/// Notes that a node's outputs may no longer be what it computed.
#[pyfunction]
pub(in crate::ffi::python) fn distrust(node: &Bound<'_, PyAny>) -> PyResult<()> {
    Notes::of(node).map(|notes| notes.get().0.lock().is_distrusted = true)
}
