//! Python functions as custom ops.

use pyo3::{prelude::*, types::PyByteArray};
use zmlc_runtime::{DType, internal::ffi::Bindings};

use crate::arrays::numpy_name;

/// A name, a version, a bit for each output that is in place, and what `zmlc._ops` made of the function.
pub(crate) type Op = (String, u32, u64, Py<PyAny>);

pub(crate) fn bindings(ops: Vec<Op>) -> Bindings {
    let mut all = Bindings::default();
    for (name, version, in_place, function) in ops {
        all.insert_fn(
            (name, version),
            in_place,
            move |inputs, outputs, attributes: serde_json::Value| {
                let call = |py: Python<'_>| {
                    // Copies, because the function could keep a view for longer than XLA keeps its memory.
                    let copy = |dtype: DType, dims: &[usize], bytes: &[u8]| {
                        (numpy_name(dtype), dims.to_vec(), PyByteArray::new(py, bytes))
                    };
                    let read = Vec::from_iter(
                        inputs.iter().map(|it| copy(it.dtype(), it.dims(), it.bytes())),
                    );
                    let old = Vec::from_iter(outputs.iter_mut().map(|it| {
                        let (dtype, dims) = (it.dtype(), it.dims().to_vec());
                        copy(dtype, &dims, it.bytes_mut())
                    }));
                    let new: Vec<Bound<'_, pyo3::types::PyBytes>> =
                        function.bind(py).call1((read, old, attributes.to_string()))?.extract()?;
                    outputs
                        .iter_mut()
                        .zip(new)
                        .for_each(|(out, new)| out.bytes_mut().copy_from_slice(new.as_bytes()));
                    PyResult::Ok(())
                };
                let outcome = Python::try_attach(|py| {
                    let mut call = call;
                    call(py).map_err(|error| error.to_string())
                });
                Ok(outcome.ok_or("Python is shutting down")??)
            },
        );
    }
    all
}
