//! `zmlc._native`, on which the Python module's classes are built. `zmlc/_native.pyi` has its types.
//!
//! Whatever may wait goes through [`error::released`], and so lets other Python threads run.

#[allow(unsafe_code)]
mod arrays;
#[allow(unsafe_code)]
mod dlpack;
mod error;
mod media;
mod model;
mod ops;
mod text;

#[pyo3::pymodule(name = "_native")]
mod native {
    use std::path::PathBuf;

    use pyo3::prelude::*;
    use zmlc_runtime::{PlatformKind, plugins};

    #[pymodule_export]
    use crate::{
        arrays::{Buffer, Donation, read_arrays},
        media::{
            Detector, Image, ImageClassifier, ImageEmbedder, Transcriber, Transcription,
            ZeroShotClassifier,
        },
        model::{Caller, Model, Platform},
        text::{Classifier, Embedder, Generation, Generator},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Has the CPU's plugin looked for in these folders of packages too. Gives it if that is where it is found.
    #[pyfunction]
    fn search_packages(folders: Vec<PathBuf>) -> Option<PathBuf> {
        plugins::internal::search_packages(folders);
        let found = plugins::locate(PlatformKind::Cpu).ok();
        found.filter(|it| it.origin == plugins::Origin::Package).map(|it| it.path)
    }

    #[pymodule_init]
    fn start(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        zmlc_bindings::forward_warnings(crate::error::keep_warning);
        Ok(())
    }
}
