//! The tasks on images and speech.

use std::{path::PathBuf, sync::Mutex};

use numpy::{PyArray2, PyReadonlyArray1};
use pyo3::prelude::*;
use zmlc_bindings::Process;
use zmlc_media::{Audio, TranscribeOptions};

use crate::{
    error::{Result, released, wrong},
    model::Model,
    text::{Label, alone, labels, matrix},
};

#[pyclass(frozen, module = "zmlc._native")]
pub(crate) struct Image(zmlc_media::Image);

#[pymethods]
impl Image {
    #[staticmethod]
    fn open(py: Python<'_>, path: PathBuf) -> Result<Image> {
        released(py, || zmlc_media::Image::open(path).map(Image))
    }

    #[staticmethod]
    fn decode(py: Python<'_>, data: &[u8]) -> Result<Image> {
        released(py, || zmlc_media::Image::decode(data).map(Image))
    }

    #[staticmethod]
    fn from_rgb(width: u32, height: u32, data: &[u8]) -> Result<Image> {
        Ok(Image(zmlc_media::Image::from_rgb(width, height, data.into())?))
    }
}

#[pyclass(frozen, module = "zmlc._native")]
pub(crate) struct ImageClassifier(zmlc_media::ImageClassifier);

#[pymethods]
impl ImageClassifier {
    #[new]
    fn new(py: Python<'_>, model: &Model) -> Result<ImageClassifier> {
        released(py, || zmlc_media::ImageClassifier::new(&model.0).map(ImageClassifier))
    }

    fn largest_batch(&self) -> usize {
        self.0.largest_batch()
    }

    fn classify(&self, py: Python<'_>, images: Vec<Py<Image>>) -> Result<Vec<Vec<Label>>> {
        released(py, || self.0.classify(images.iter().map(|it| &it.get().0)).map(labels))
    }
}

#[pyclass(frozen, module = "zmlc._native")]
pub(crate) struct ImageEmbedder(zmlc_media::ImageEmbedder);

#[pymethods]
impl ImageEmbedder {
    #[new]
    fn new(py: Python<'_>, model: &Model) -> Result<ImageEmbedder> {
        released(py, || zmlc_media::ImageEmbedder::new(&model.0).map(ImageEmbedder))
    }

    fn largest_batch(&self) -> usize {
        self.0.largest_batch()
    }

    fn dimension(&self) -> usize {
        self.0.dimension()
    }

    fn embed<'py>(
        &self,
        py: Python<'py>,
        images: Vec<Py<Image>>,
    ) -> Result<Bound<'py, PyArray2<f32>>> {
        let rows = released(py, || self.0.embed(images.iter().map(|it| &it.get().0)))?;
        matrix(py, rows, self.0.dimension())
    }
}

#[pyclass(frozen, module = "zmlc._native")]
pub(crate) struct Transcriber(zmlc_media::Transcriber);

#[derive(FromPyObject)]
enum Recording<'py> {
    Samples(PyReadonlyArray1<'py, f32>, u32),
    Encoded(Bound<'py, pyo3::types::PyBytes>),
    File(PathBuf),
}

#[pymethods]
impl Transcriber {
    #[new]
    fn new(py: Python<'_>, model: &Model) -> Result<Transcriber> {
        released(py, || zmlc_media::Transcriber::new(&model.0).map(Transcriber))
    }

    fn sample_rate(&self) -> u32 {
        self.0.sample_rate()
    }

    fn start(
        &self,
        py: Python<'_>,
        recording: Recording<'_>,
        language: Option<String>,
        translate: bool,
        timestamps: bool,
    ) -> Result<Transcription> {
        let rate = self.0.sample_rate();
        let audio = match recording {
            Recording::Samples(samples, own) => {
                let samples = samples.as_slice().map_err(wrong)?;
                released(py, || Audio::from_samples(samples, own)?.resampled(rate))?
            }
            Recording::Encoded(bytes) => {
                let bytes = bytes.as_bytes();
                released(py, || Audio::decode(bytes, rate))?
            }
            Recording::File(path) => released(py, || Audio::open(path, rate))?,
        };
        let options = TranscribeOptions::default().translate(translate).timestamps(timestamps);
        let options = language.into_iter().fold(options, TranscribeOptions::language);
        released(py, || {
            self.0
                .start(&audio, &options)
                .map(|it| Transcription((Process::current(), Mutex::new(it))))
        })
    }
}

#[pyclass(frozen, module = "zmlc._native")]
pub(crate) struct Transcription((Process, Mutex<zmlc_media::Transcription>));

#[pymethods]
impl Transcription {
    /// The start, end and text of each segment in the next window.
    fn advance(&self, py: Python<'_>) -> Result<Option<Vec<(f64, f64, String)>>> {
        let window = alone(py, &self.0, |it| it.next().transpose())?;
        Ok(window.map(|all| all.into_iter().map(|it| (it.start, it.end, it.text)).collect()))
    }

    /// The text so far, the language, and the recording's seconds.
    fn transcript(&self, py: Python<'_>) -> Result<(String, Option<String>, f64)> {
        alone(py, &self.0, |it| it.transcript().map(|it| (it.text, it.language, it.duration)))
    }
}
