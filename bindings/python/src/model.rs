//! Platforms, loaded artifacts, and calls.

use std::path::PathBuf;

use pyo3::{
    prelude::*,
    types::{PyDict, PyString, PyTuple},
};
use zmlc_runtime::internal::{Input, SharedBuffer};
use zmlc_runtime::{
    Artifact, LoadOptions, LoadedArtifact, PlatformOptions, Role, Shape, Weights, shapes::Escaped,
};

use crate::{
    arrays::{Buffer, Donation, Host, numpy_name, take},
    error::{ArgumentError, Failure, Result, log_warnings, released, wrong},
    ops::{Op, bindings},
};

#[pyclass(frozen, module = "zmlc._native")]
pub(crate) struct Platform(zmlc_runtime::Platform);

#[pymethods]
impl Platform {
    /// It keeps the GIL, so that no Python thread changes the environment, or forks, while the plugin loads and reads it.
    #[new]
    fn new(py: Python<'_>, kind: Option<&str>, threads: Option<usize>) -> Result<Platform> {
        let kind = kind.map(str::parse).transpose().map_err(wrong)?;
        let options = kind.into_iter().fold(PlatformOptions::default(), PlatformOptions::kind);
        let platform = zmlc_runtime::Platform::new(
            &threads.into_iter().fold(options, PlatformOptions::threads),
        );
        log_warnings(py)?;
        Ok(Platform(platform?))
    }
}

#[pyclass(frozen, module = "zmlc._native")]
pub(crate) struct Model(pub LoadedArtifact);

/// A name, a dtype, sizes, and whether it is donated.
type Parameter = (String, String, Vec<usize>, bool);

#[pymethods]
impl Model {
    #[new]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        platform: &Platform,
        device: usize,
        strict: bool,
        weights: Option<PathBuf>,
        state: (Option<u64>, Vec<Op>),
    ) -> Result<Model> {
        let (seed, ops) = (state.0, bindings(state.1));
        released(py, || {
            let weights = weights.map(Weights::open).transpose()?;
            let options = weights
                .iter()
                .fold(LoadOptions::default().strict(strict).bind_ops(&ops), LoadOptions::weights);
            let options = seed.into_iter().fold(options, LoadOptions::seed);
            zmlc_bindings::load(&Artifact::open(path)?, &platform.0, device, options).map(Model)
        })
    }

    fn platform(&self) -> &'static str {
        self.0.platform().kind().name()
    }

    fn entries(&self) -> Vec<&str> {
        self.0.artifact().entries().map(|it| it.name()).collect()
    }

    fn upload(&self, array: &Bound<'_, PyAny>) -> Result<Buffer> {
        let host = Host::of(array, || None)?;
        let (shape, bytes) = (host.shape(), host.bytes());
        released(array.py(), || SharedBuffer::upload(&self.0.device(), shape, bytes).map(Buffer))
    }
}

#[pyclass(frozen, module = "zmlc._native")]
pub(crate) struct Caller {
    model: LoadedArtifact,
    caller: zmlc_runtime::internal::Caller,
    /// The names of each of its signatures' outputs.
    outputs: Vec<Vec<Py<PyString>>>,
}

enum Given<'py> {
    Host(Host<'py>),
    Device(Bound<'py, Buffer>),
    Donation(Bound<'py, Donation>),
}

#[pymethods]
impl Caller {
    #[new]
    fn new(py: Python<'_>, model: &Model, name: &str) -> Result<Caller> {
        let caller = zmlc_runtime::internal::Caller::new(&model.0, name)?;
        let names = |it: &zmlc_runtime::Signature| {
            it.outputs().iter().map(|output| PyString::intern(py, &output.name).unbind()).collect()
        };
        Ok(Caller {
            model: model.0.clone(),
            outputs: caller.signatures.iter().map(names).collect(),
            caller,
        })
    }

    fn signatures(&self) -> Vec<(Vec<Parameter>, Vec<Parameter>)> {
        let parameter = |name: &String, shape: &Shape, donated| {
            (name.clone(), numpy_name(shape.dtype()), shape.sizes().collect(), donated)
        };
        let all = self.caller.entry.entry().buckets().map(|bucket| bucket.signature()).map(|it| {
            let inputs =
                it.inputs().map(|it| parameter(&it.name, &it.shape, it.role == Role::Donated));
            (
                inputs.collect(),
                it.outputs().iter().map(|it| parameter(&it.name, &it.shape, false)).collect(),
            )
        });
        all.collect()
    }

    fn ranges(&self) -> Vec<(&str, usize, usize)> {
        self.caller.entry.entry().ranges().iter().map(|it| (&*it.name, it.least, it.most)).collect()
    }

    fn preload(&self, py: Python<'_>) -> Result<()> {
        released(py, || self.caller.entry.preload())
    }

    /// For each of these inputs of the first bucket.
    fn zeros(&self, py: Python<'_>, inputs: Vec<String>) -> Result<Vec<Buffer>> {
        released(py, || {
            let shapes =
                Vec::from_iter(self.caller.signatures[0].inputs().map(|it| it.shape.clone()));
            let program = self.model.entry_for(self.caller.entry.entry().name(), &shapes)?;
            let zeros = |name: &String| Ok(Buffer(program.zeros(name)?.into_buffer()?.into()));
            inputs.iter().map(zeros).collect::<zmlc_runtime::Result<_>>()
        })
    }

    #[pyo3(signature = (*positional, **named))]
    fn __call__<'py>(
        &self,
        positional: &Bound<'py, PyTuple>,
        named: Option<&Bound<'py, PyDict>>,
    ) -> Result<Bound<'py, PyDict>> {
        self.call(positional, named, false)
    }

    #[pyo3(signature = (*positional, **named))]
    fn on_device<'py>(
        &self,
        positional: &Bound<'py, PyTuple>,
        named: Option<&Bound<'py, PyDict>>,
    ) -> Result<Bound<'py, PyDict>> {
        self.call(positional, named, true)
    }
}

impl Caller {
    fn call<'py>(
        &self,
        positional: &Bound<'py, PyTuple>,
        named: Option<&Bound<'py, PyDict>>,
        on_device: bool,
    ) -> Result<Bound<'py, PyDict>> {
        let py = positional.py();
        let mut given = Vec::with_capacity(positional.len() + named.map_or(0, |it| it.len()));
        let all = positional
            .iter()
            .map(|value| (None, value))
            .chain(named.into_iter().flatten().map(|(name, value)| (Some(name), value)));
        for (at, (name, value)) in all.enumerate() {
            let name =
                name.map(|it| it.cast_into::<PyString>()).transpose().map_err(PyErr::from)?;
            let read = self.read(at, name.as_ref().map(|it| it.to_str()).transpose()?, value)?;
            given.push((name, read));
        }
        let inputs = given.iter().map(|(name, given)| {
            let input = match given {
                Given::Host(host) => Input::Host(host.shape(), host.bytes()),
                Given::Device(buffer) => Input::Device(&buffer.get().0),
                Given::Donation(donation) => Input::Donation(&donation.get().0.get().0),
            };
            Ok((name.as_ref().map(|it| it.to_str()).transpose()?, input))
        });
        let inputs = inputs.collect::<PyResult<_>>()?;
        let (signature, buffers) = released(py, || self.caller.call(inputs))?;

        let results = PyDict::new(py);
        for (name, buffer) in self.outputs[signature].iter().zip(buffers) {
            match on_device {
                true => results.set_item(name, Buffer(buffer.into()))?,
                false => results.set_item(name, take(py, buffer)?)?,
            }
        }
        Ok(results)
    }

    /// The argument at `at`. An error says which input it was for.
    fn read<'py>(
        &self,
        at: usize,
        name: Option<&str>,
        value: Bound<'py, PyAny>,
    ) -> Result<Given<'py>> {
        let py = value.py();
        let input = || {
            let mut inputs = self.caller.signatures.iter().flat_map(|it| it.inputs().enumerate());
            inputs
                .find(|(place, it)| name.map_or(*place == at, |name| it.name == name))
                .map(|it| it.1)
        };
        let explain = |failure: Failure| match (PyErr::from(failure), input()) {
            (error, Some(input)) if error.is_instance_of::<ArgumentError>(py) => {
                wrong(format!("input `{}`: {}", Escaped(&input.name), error.value(py)))
            }
            (error, _) => error.into(),
        };
        if value.is_exact_instance_of::<Donation>() {
            return Ok(Given::Donation(value.cast_into().map_err(PyErr::from)?));
        }
        match value.cast_into::<Buffer>() {
            Ok(buffer) => Ok(Given::Device(buffer)),
            Err(other) => {
                let host = Host::of(&other.into_inner(), || input().map(|it| it.shape.dtype()));
                host.map(Given::Host).map_err(explain)
            }
        }
    }
}
