//! `/v1/embeddings`.

use std::sync::Arc;

use axum::{body::Body, extract::State};
use base64::prelude::*;
use prometheus::Histogram;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use zmlc_runtime::LoadedArtifact;
use zmlc_text::{Embedder, Tokenizer};

use super::{
    chosen,
    fields::{Fields, Inputs},
    truncation,
};
use crate::{
    ServerOptions,
    app::{App, Client, blocking, blocking_for},
    batcher::{Batch, Batcher},
    failure::{Answer, Failure, json_response},
    models::{Kind, Reason},
};

/// The most texts in a request.
const TEXTS: usize = 2048;
/// A request takes its turn with this many at a time, so that it holds no other up for long.
const TURN: usize = 64;

pub(crate) struct ServedEmbedder {
    pub(super) embedder: Embedder,
    /// It cuts no text.
    pub(super) tokenizer: Tokenizer,
    /// The tokens before and after each text.
    frame: [Vec<u32>; 2],
    pub batcher: Batcher<Embedder>,
}

impl ServedEmbedder {
    pub fn new(
        model: &LoadedArtifact,
        options: &ServerOptions,
        sizes: Histogram,
    ) -> Result<Self, Reason> {
        let embedder = Embedder::new(model)?;
        embedder.warm_up()?;
        Ok(ServedEmbedder {
            batcher: Batcher::start(embedder.clone(), options.batching(), sizes)?,
            frame: embedder.frame()?,
            tokenizer: Tokenizer::from_artifact(model.artifact())?,
            embedder,
        })
    }

    /// Refuses tokens that the model's own tokenizer cannot have made.
    fn check_ids(&self, ids: &[u32]) -> Answer<()> {
        let [before, after] = &self.frame;
        let is_framed = ids.strip_prefix(&before[..]).is_some_and(|rest| rest.ends_with(after));
        let problem = match self.embedder.check_ids(ids) {
            _ if ids.is_empty() => return Err(zmlc_text::Error::EmptyPrompt.into()),
            Ok(()) if is_framed => return Ok(()),
            Err(long @ zmlc_text::Error::PromptTooLong { .. }) if is_framed => {
                return Err(long.into());
            }
            Err(error) => Failure::from(error).message,
            Ok(()) => format!(
                "the tokens lack the model's frame, which is {before:?} before a text and {after:?} after it"
            ),
        };
        Err(Failure::invalid(format!(
            "{problem}. They are probably another tokenizer's, such as tiktoken's, so send text instead. \
             With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
        )))
    }
}

impl Batch for Embedder {
    /// With the prompt that the texts have.
    type Input = (Embedder, Vec<Vec<u32>>);
    type Output = Vec<Vec<f32>>;

    fn joins(&self, batch: &[Self::Input], (prompted, next): &Self::Input) -> bool {
        let count = batch.iter().map(|it| it.1.len()).sum::<usize>() + next.len();
        count <= 2 * TURN && batch[0].0.prompt_name() == prompted.prompt_name()
    }

    fn run(&self, batch: &[Self::Input]) -> Answer<Vec<Self::Output>> {
        let mut all =
            batch[0].0.embed_ids(&Vec::from_iter(batch.iter().flat_map(|it| &it.1)))?.into_iter();
        Ok(batch.iter().map(|(_, texts)| all.by_ref().take(texts.len()).collect()).collect())
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    truncated: bool,
}

#[derive(Serialize)]
struct List {
    object: &'static str,
    data: Vec<Item>,
    model: String,
    usage: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<String>,
}

/// The tokens of each input, and the places of those that are cut.
fn tokens(
    model: &ServedEmbedder,
    prompted: &Embedder,
    inputs: Inputs,
    client: &Client,
) -> Answer<(Vec<Vec<u32>>, Vec<usize>)> {
    let (mut all, mut cut) = (Vec::new(), Vec::new());
    match inputs {
        Inputs::Texts(texts) => {
            for (index, text) in texts.iter().enumerate() {
                client.check()?;
                let encoded = prompted.tokenize(text)?;
                cut.extend(encoded.is_cut().then_some(index));
                all.push(encoded.ids().to_vec());
            }
        }
        Inputs::Ids(given) => {
            given.iter().try_for_each(|ids| model.check_ids(ids))?;
            all = given;
        }
    }
    Ok((all, cut))
}

/// Keeps a vector's first numbers. One of unit length gets that length again.
fn shorten(vector: &mut Vec<f32>, width: usize) {
    let length = |all: &[f32]| all.iter().map(|it| it * it).sum::<f32>().sqrt();
    let is_scaled = width < vector.len() && (length(vector) - 1.0).abs() < 1e-2;
    vector.truncate(width);
    if let Some(left) = Some(length(vector)).filter(|&it| is_scaled && it > 0.0) {
        vector.iter_mut().for_each(|it| *it /= left);
    }
}

pub(crate) async fn embed(State(app): State<Arc<App>>, body: Body) -> Answer {
    let body = app.receive(body).await?;
    let (id, model, place, (embedder, texts), (encoding, width), (cut, warning)) =
        blocking_for(move |client| {
            let mut fields = Fields::parse(&body)?;
            let (id, model) = chosen(&app, &mut fields, |kind| {
                if let Kind::Embedder(it) = kind { Some(it.clone()) } else { None }
            })?;
            let inputs = fields.inputs("input", TEXTS)?;
            let encoding = fields.take("encoding_format")?.unwrap_or(Encoding::Float);
            let width = fields.within("dimensions", 1, model.embedder.dimension())?;
            let embedder = match (fields.take::<String>("prompt_name")?, &inputs) {
                (None, Inputs::Texts(_)) => Ok(model.embedder.clone()),
                (Some(_), Inputs::Ids(_)) => {
                    return Err(Fields::unsupported("prompt_name", " with tokens"));
                }
                (name, _) => {
                    model.embedder.with_prompt(name.as_deref().filter(|it| !it.is_empty()))
                }
            };
            let embedder = embedder.map_err(|it| Failure::from(it).param("prompt_name"))?;
            fields.finish()?;
            let place = model.batcher.places.admit()?;
            let (texts, cut) =
                tokens(&model, &embedder, inputs, client).map_err(|it| it.param("input"))?;
            let warning = truncation::report(&app, &id, "input", &cut, embedder.max_length());
            Ok((id, model, place, (embedder, texts), (encoding, width), (cut, warning)))
        })
        .await?;

    let (mut order, mut vectors) = (Vec::from_iter(0..texts.len()), vec![Vec::new(); texts.len()]);
    order.sort_by_key(|&index| texts[index].len());
    for turn in order.chunks(TURN) {
        let done = model
            .batcher
            .run(&place, (embedder.clone(), turn.iter().map(|&it| texts[it].clone()).collect()))
            .await?;
        turn.iter().zip(done).for_each(|(&index, vector)| vectors[index] = vector);
    }
    let item = move |(index, mut vector): (usize, Vec<f32>)| {
        width.into_iter().for_each(|width| shorten(&mut vector, width));
        let embedding = match encoding {
            Encoding::Float => Vector::Floats(vector),
            Encoding::Base64 => Vector::Base64(
                BASE64_STANDARD
                    .encode(Vec::from_iter(vector.iter().flat_map(|it| it.to_le_bytes()))),
            ),
        };
        Item { object: "embedding", index, embedding, truncated: cut.contains(&index) }
    };
    let count: usize = texts.iter().map(Vec::len).sum();
    let usage = json!({ "prompt_tokens": count, "total_tokens": count });
    blocking(move || {
        json_response(&List {
            object: "list",
            data: vectors.into_iter().enumerate().map(item).collect(),
            model: id,
            usage,
            warning,
        })
    })
    .await
}
