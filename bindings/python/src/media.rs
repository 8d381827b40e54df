//! The tasks on images and speech.

use std::{path::PathBuf, sync::Mutex};

use numpy::{PyArray2, PyReadonlyArray1};
use pyo3::prelude::*;
use zmlc_media::{Audio, TranscribeOptions};
use zmlc_runtime::internal::Process;

use crate::{
    error::{Result, released, wrong},
    model::Model,
    text::{Candidates, Label, LogProbs, Options, alone, flattened, labels, matrix},
};

#[pyclass(frozen, module = "zmlc._native")]
pub(crate) struct Image(pub zmlc_media::Image);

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
pub(crate) struct ZeroShotClassifier(zmlc_media::ZeroShotClassifier);

#[pymethods]
impl ZeroShotClassifier {
    #[new]
    fn new(py: Python<'_>, model: &Model, candidates: Candidates) -> Result<ZeroShotClassifier> {
        released(py, || {
            zmlc_media::ZeroShotClassifier::new(&model.0, &candidates.parsed())
                .map(ZeroShotClassifier)
        })
    }

    fn largest_batch(&self) -> usize {
        self.0.largest_batch()
    }

    fn classify(&self, py: Python<'_>, images: Vec<Py<Image>>) -> Result<Vec<Vec<Label>>> {
        released(py, || self.0.classify(images.iter().map(|it| &it.get().0)).map(labels))
    }
}

#[pyclass(frozen, module = "zmlc._native")]
pub(crate) struct Detector(zmlc_media::Detector);

/// A label, its index, its score and its edges.
type Detection = (String, usize, f32, (f32, f32, f32, f32));

#[pymethods]
impl Detector {
    #[new]
    fn new(py: Python<'_>, model: &Model) -> Result<Detector> {
        released(py, || zmlc_media::Detector::new(&model.0).map(Detector))
    }

    fn detect(&self, py: Python<'_>, image: &Image, threshold: f32) -> Result<Vec<Detection>> {
        let found = released(py, || self.0.detect(&image.0, threshold))?;
        Ok(found.into_iter().map(|it| (it.label, it.index, it.score, it.edges.into())).collect())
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
        prompt: String,
        switches: (bool, bool, bool),
        decoding: Options,
    ) -> Result<Transcription> {
        let (translate, timestamps, words) = switches;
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
        let options = TranscribeOptions::default()
            .translate(translate)
            .timestamps(timestamps)
            .words(words)
            .prompt(prompt);
        let options = language.into_iter().fold(options, TranscribeOptions::language);
        let options = decoding.max_tokens.into_iter().fold(options, TranscribeOptions::max_tokens);
        released(py, || {
            let options = options.decoding(decoding.parsed(|schema| self.0.json_schema(schema))?);
            Result::Ok(Transcription((
                Process::current(),
                Mutex::new(self.0.start(&audio, &options)?),
            )))
        })
    }
}

#[pyclass(frozen, module = "zmlc._native")]
pub(crate) struct Transcription((Process, Mutex<zmlc_media::Transcription>));

/// Its start, its end, its text, its tokens' log-probabilities, and the first three for each word.
type Segment = (f64, f64, String, Vec<LogProbs>, Vec<(f64, f64, String)>);

#[pymethods]
impl Transcription {
    /// The segments of the next window.
    fn advance(&self, py: Python<'_>) -> Result<Option<Vec<Segment>>> {
        let window = alone(py, &self.0, |it| it.next().transpose())?;
        Ok(window.map(|all| {
            all.into_iter()
                .map(|it| {
                    (
                        it.start,
                        it.end,
                        it.text,
                        it.log_probs.iter().map(flattened).collect(),
                        it.words.into_iter().map(|it| (it.start, it.end, it.text)).collect(),
                    )
                })
                .collect()
        }))
    }

    /// The text so far, the language, and the recording's seconds.
    fn transcript(&self, py: Python<'_>) -> Result<(String, Option<String>, f64)> {
        alone(py, &self.0, |it| it.transcript().map(|it| (it.text, it.language, it.duration)))
    }
}
