//! The text tasks.

use std::{collections::BTreeMap, sync::Mutex};

use numpy::{PyArray1, PyArray2, PyArrayMethods};
use pyo3::prelude::*;
use serde_json::Value;
use zmlc_bindings::{finish_name, with_number};
use zmlc_runtime::internal::Process;
use zmlc_text::{
    ChatOptions, Constraint, Encoded, EngineOptions, GenerateOptions, Message, Tagged,
    internal::keep_long_integers,
};

use crate::{
    error::{Failure, Result, released, wrong},
    media::Image,
    model::Model,
};

/// Some of a caller's texts, after the place of the first among them all.
type Part<T> = (usize, Vec<T>);

/// Warns of each text that is cut, by its place.
fn encoded<T>(
    (first, texts): &Part<T>,
    encode: impl Fn(&T) -> zmlc_text::Result<Encoded>,
) -> zmlc_text::Result<Vec<Encoded>> {
    let each = texts.iter().zip(*first..).map(|(text, index)| {
        encode(text).inspect(|it| it.warn_if_cut(format_args!("texts[{index}]")))
    });
    each.collect()
}

/// A label, its index and its score.
pub(crate) type Label = (String, usize, f32);

pub(crate) fn labels(all: Vec<Vec<zmlc_text::Label>>) -> Vec<Vec<Label>> {
    let each = |labels: Vec<zmlc_text::Label>| {
        labels.into_iter().map(|it| (it.label, it.index, it.score)).collect()
    };
    all.into_iter().map(each).collect()
}

/// The labels, any template for them, and whether each is scored on its own.
#[derive(FromPyObject)]
pub(crate) struct Candidates(Vec<String>, Option<String>, bool);

impl Candidates {
    pub fn parsed(self) -> zmlc_text::Candidates {
        self.1.into_iter().fold(
            zmlc_text::Candidates::new(self.0).independent(self.2),
            zmlc_text::Candidates::template,
        )
    }
}

pub(crate) fn matrix(
    py: Python<'_>,
    rows: Vec<Vec<f32>>,
    width: usize,
) -> Result<Bound<'_, PyArray2<f32>>> {
    Ok(PyArray1::from_vec(py, rows.concat()).reshape([rows.len(), width])?)
}

#[pyclass(frozen, module = "zmlc._native")]
pub(crate) struct Generator(zmlc_text::Generator);

/// The module's `GenerateOptions`, with every key.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Options {
    numbers: BTreeMap<String, f64>,
    pub max_tokens: Option<usize>,
    speculate: Option<bool>,
    top_k: Option<usize>,
    seed: Option<u64>,
    log_probs: Option<usize>,
    sample: bool,
    stop: Vec<String>,
    logit_bias: BTreeMap<u32, f64>,
    json_schema: Option<String>,
}

impl Options {
    pub fn parsed<E: Into<Failure>>(
        self,
        constrain: impl FnOnce(&Value) -> std::result::Result<Constraint, E>,
    ) -> Result<GenerateOptions> {
        let (given, mut options) = (self, GenerateOptions::default());
        for (name, value) in given.numbers {
            options = with_number(options, &name, value)?;
        }
        options = given.max_tokens.into_iter().fold(options, GenerateOptions::max_tokens);
        options = given.top_k.into_iter().fold(options, GenerateOptions::top_k);
        options = given.seed.into_iter().fold(options, GenerateOptions::seed);
        options = given.log_probs.into_iter().fold(options, GenerateOptions::log_probs);
        options = given.stop.into_iter().fold(options, GenerateOptions::stop);
        options =
            given.logit_bias.into_iter().fold(options, |it, (id, bias)| it.logit_bias(id, bias));
        options = if given.sample { options.sample() } else { options };
        options = given.speculate.into_iter().fold(options, GenerateOptions::speculate);
        let schema =
            given.json_schema.map(|it| serde_json::from_str(&it)).transpose().map_err(wrong)?;
        let constraint = schema.as_ref().map(constrain).transpose().map_err(Into::into)?;
        Ok(constraint.iter().fold(options, GenerateOptions::constraint))
    }
}

#[pymethods]
impl Generator {
    #[new]
    fn new(
        py: Python<'_>,
        model: &Model,
        draft: Option<&Generator>,
        cache_memory: Option<u64>,
    ) -> Result<Generator> {
        let options = draft.iter().fold(EngineOptions::default(), |it, draft| it.draft(&draft.0));
        let options = cache_memory.into_iter().fold(options, EngineOptions::cache_memory);
        released(py, || zmlc_text::Generator::with_options(&model.0, &options).map(Generator))
    }

    fn capacity(&self) -> usize {
        self.0.capacity()
    }

    fn context(&self) -> usize {
        self.0.context()
    }

    fn warm_up(&self, py: Python<'_>) -> Result<()> {
        released(py, || self.0.warm_up())
    }

    fn encode(&self, py: Python<'_>, text: &str) -> Result<Vec<u32>> {
        released(py, || self.0.encode(text))
    }

    fn decode(&self, py: Python<'_>, ids: Vec<u32>) -> Result<String> {
        released(py, || self.0.decode(&ids))
    }

    fn prompt(&self, py: Python<'_>, text: &str) -> Result<Vec<u32>> {
        released(py, || self.0.prompt(text))
    }

    /// Answers a JSON array of the messages, the tools and the template's variables. Each message has `more` after its text: images, each with a text after it.
    fn chat(
        &self,
        py: Python<'_>,
        json: &str,
        more: Vec<Vec<(Py<Image>, String)>>,
        control_tokens: bool,
        given: Options,
    ) -> Result<Generation> {
        let (messages, tools, variables): (Vec<Message>, Vec<Value>, BTreeMap<String, Value>) =
            serde_json::from_str(&keep_long_integers(json))
                .map_err(|cause| wrong(format!("the messages are wrong: {cause}")))?;
        let options = ChatOptions::default().control_tokens(control_tokens).tools(tools);
        let options =
            variables.into_iter().fold(options, |it, (name, value)| it.variable(name, value));
        released(py, || {
            let whole = |(message, more): (Message, Vec<(Py<Image>, String)>)| {
                more.iter().fold(message, |it, (image, text)| {
                    it.and_image(image.get().0.clone()).and_text(text)
                })
            };
            let prompt = self.0.conversation(
                &Vec::from_iter(messages.into_iter().zip(more).map(whole)),
                &options,
            )?;
            self.answer(&prompt, given)
        })
    }

    fn logits<'py>(&self, py: Python<'py>, ids: Vec<u32>) -> Result<Bound<'py, PyArray1<f32>>> {
        Ok(PyArray1::from_vec(py, released(py, || self.0.logits(&ids))?))
    }

    fn generate(&self, py: Python<'_>, ids: Vec<u32>, options: Options) -> Result<Generation> {
        released(py, || self.answer(&ids.into(), options))
    }
}

impl Generator {
    fn answer(&self, prompt: &zmlc_text::Prompt, options: Options) -> Result<Generation> {
        let options = options.parsed(|schema| self.0.json_schema(schema))?;
        Ok(Generation((Process::current(), Mutex::new(self.0.answer(prompt, &options)?))))
    }
}

/// Has `work` use what only one thread may at a time, without the GIL.
pub(crate) fn alone<S: Send, T: Send, E: Into<Failure>>(
    py: Python<'_>,
    (process, state): &(Process, Mutex<S>),
    work: impl Send + FnOnce(&mut S) -> std::result::Result<T, E>,
) -> Result<T> {
    process.check()?;
    released(py, || {
        let mut state = state.lock().map_err(|_| wrong("it cannot go on after a panic"))?;
        work(&mut state).map_err(Into::into)
    })
}

#[pyclass(frozen, module = "zmlc._native")]
pub(crate) struct Generation((Process, Mutex<zmlc_text::Generation>));

/// A token, its log-probability, and the likeliest tokens in its place with theirs.
pub(crate) type LogProbs = (u32, f32, Vec<(u32, f32)>);

pub(crate) fn flattened(it: &zmlc_text::LogProbs) -> LogProbs {
    (it.id, it.log_prob, it.top.clone())
}

#[pymethods]
impl Generation {
    /// One call of the model, after which Python can see a signal. The text may be empty.
    fn advance(&self, py: Python<'_>) -> Result<Option<String>> {
        alone(py, &self.0, |it| it.advance().transpose())
    }

    fn ids(&self, py: Python<'_>) -> Result<Vec<u32>> {
        alone(py, &self.0, |it| Result::Ok(it.ids().to_vec()))
    }

    fn log_probs(&self, py: Python<'_>) -> Result<Vec<LogProbs>> {
        alone(py, &self.0, |it| Result::Ok(it.log_probs().iter().map(flattened).collect()))
    }

    /// Its cached, drafted and accepted tokens.
    fn counts(&self, py: Python<'_>) -> Result<(usize, usize, usize)> {
        alone(py, &self.0, |it| {
            Result::Ok((it.cached_tokens(), it.drafted_tokens(), it.accepted_tokens()))
        })
    }

    fn finish(&self, py: Python<'_>) -> Result<Option<String>> {
        alone(py, &self.0, |it| {
            Result::Ok(it.finish().map(|it| finish_name(it).to_string_lossy().into()))
        })
    }
}

#[pyclass(frozen, module = "zmlc._native")]
pub(crate) struct Embedder(zmlc_text::Embedder);

#[pymethods]
impl Embedder {
    #[new]
    fn new(py: Python<'_>, model: &Model) -> Result<Embedder> {
        released(py, || zmlc_text::Embedder::new(&model.0).map(Embedder))
    }

    fn dimension(&self) -> usize {
        self.0.dimension()
    }

    fn embed<'py>(
        &self,
        py: Python<'py>,
        texts: Part<String>,
        prompt: Option<&str>,
    ) -> Result<Bound<'py, PyArray2<f32>>> {
        let embed = || {
            let embedder = self.0.with_prompt(prompt.or(self.0.prompt_name()))?;
            embedder.embed_ids(&encoded(&texts, |text| embedder.tokenize(text))?)
        };
        matrix(py, released(py, embed)?, self.0.dimension())
    }
}

#[pyclass(frozen, module = "zmlc._native")]
pub(crate) struct Classifier(zmlc_text::Classifier);

/// A text, or two.
type Text = (String, Option<String>);

/// The places of its first character and of the one after it, a label and a score.
type Span = (usize, usize, String, f32);

#[pymethods]
impl Classifier {
    #[new]
    fn new(py: Python<'_>, model: &Model) -> Result<Classifier> {
        released(py, || zmlc_text::Classifier::new(&model.0).map(Classifier))
    }

    fn classify(&self, py: Python<'_>, texts: Part<Text>) -> Result<Vec<Vec<Label>>> {
        released(py, || self.0.classify(&self.encoded(&texts)?).map(labels))
    }

    fn zero_shot(&self, py: Python<'_>, text: &str, candidates: Candidates) -> Result<Vec<Label>> {
        released(py, || {
            self.0.zero_shot(text, &candidates.parsed()).map(|it| labels(vec![it]).concat())
        })
    }

    fn relevance(&self, py: Python<'_>, query: &str, texts: Part<String>) -> Result<Vec<f32>> {
        released(py, || {
            let pair = self.0.pairs_with(query)?;
            self.0.relevance(&encoded(&texts, |text| pair(text))?)
        })
    }

    fn tag(&self, py: Python<'_>, texts: Part<Text>, entities: bool) -> Result<Vec<Vec<Span>>> {
        let tagged = released(py, || self.0.tag(&self.encoded(&texts)?))?;
        let spans = |(tokens, (text, _)): (Vec<Tagged>, &Text)| {
            let tokens = if entities { Tagged::entities(&tokens) } else { tokens };
            let end = tokens.iter().map(|it| it.span.end).max().unwrap_or(0);
            let starts =
                Vec::from_iter(text.char_indices().map(|it| it.0).take_while(|&at| at < end));
            let place = |byte: usize| starts.partition_point(|&start| start < byte);
            tokens
                .into_iter()
                .map(|it| (place(it.span.start), place(it.span.end), it.label, it.score))
                .collect()
        };
        Ok(tagged.into_iter().zip(&texts.1).map(spans).collect())
    }
}

impl Classifier {
    fn encoded(&self, texts: &Part<Text>) -> zmlc_text::Result<Vec<Encoded>> {
        encoded(texts, |(first, second)| match second {
            Some(second) => self.0.encode_pair(first, second),
            None => self.0.encode(first),
        })
    }
}
