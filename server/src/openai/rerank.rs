//! `/v1/rerank` and `/v2/rerank`, in the form that Cohere's and Jina's clients send.

use std::sync::Arc;

use axum::{body::Body, extract::State};
use prometheus::Histogram;
use serde::Deserialize;
use serde_json::{Value, json};
use zmlc_text::{Classifier, Encoded};

use super::{chosen, fields::Fields, random_name, truncation};
use crate::{
    ServerOptions,
    app::{App, blocking, blocking_for},
    batcher::{Batch, Batcher},
    failure::{Answer, Failure, json_response},
    models::{Kind, Reason},
};

/// The most documents in a request.
const DOCUMENTS: usize = 2048;
/// A request takes its turn with this many at a time, so that it holds no other up for long.
const TURN: usize = 32;

pub(crate) struct ServedReranker {
    classifier: Classifier,
    pub batcher: Batcher<Classifier>,
}

impl ServedReranker {
    pub fn new(
        classifier: Classifier,
        options: &ServerOptions,
        sizes: Histogram,
    ) -> Result<Self, Reason> {
        classifier.warm_up()?;
        Ok(ServedReranker {
            batcher: Batcher::start(classifier.clone(), options.batching(), sizes)?,
            classifier,
        })
    }
}

impl Batch for Classifier {
    type Input = Vec<Encoded>;
    type Output = Vec<f32>;

    fn joins(&self, batch: &[Self::Input], next: &Self::Input) -> bool {
        batch.iter().map(Vec::len).sum::<usize>() + next.len() <= 2 * TURN
    }

    fn run(&self, batch: &[Self::Input]) -> Answer<Vec<Self::Output>> {
        let mut all = self.relevance(&batch.concat())?.into_iter();
        Ok(batch.iter().map(|pairs| all.by_ref().take(pairs.len()).collect()).collect())
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or an object with only `text`")]
enum Document {
    Text(String),
    Object(Text),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Text {
    text: String,
}

pub(crate) async fn rerank<const VERSION: u8>(State(app): State<Arc<App>>, body: Body) -> Answer {
    let body = app.receive(body).await?;
    let (id, model, place, pairs, echoed, most, warning) = blocking_for(move |client| {
        let mut fields = Fields::parse(&body)?;
        let (id, model) = chosen(&app, &mut fields, |kind| {
            if let Kind::Reranker(it) = kind { Some(it.clone()) } else { None }
        })?;
        let query: String = fields.required("query")?;
        let texts = fields.list("documents", DOCUMENTS)?.into_iter();
        let texts = Vec::from_iter(
            texts.map(|(Document::Text(text) | Document::Object(Text { text }))| text),
        );
        let most = fields.within("top_n", 1, usize::MAX)?.unwrap_or(usize::MAX);
        let echoes = fields.take("return_documents")?.unwrap_or(VERSION == 1);
        let longest = model.classifier.max_length();
        if fields.take::<usize>("max_tokens_per_doc")?.is_some_and(|it| it < longest) {
            return Err(Fields::unsupported(
                "max_tokens_per_doc",
                format!(" below the model's own {longest}"),
            ));
        }
        fields.finish()?;
        let place = model.batcher.places.admit()?;
        let pair =
            model.classifier.pairs_with(&query).map_err(|it| Failure::from(it).param("query"))?;
        let pairs = texts.iter().map(|text| {
            client.check()?;
            pair(text).map_err(|it| Failure::from(it).param("documents"))
        });
        let pairs: Vec<Encoded> = pairs.collect::<Answer<_>>()?;
        let cut = Vec::from_iter((0..pairs.len()).filter(|&index| pairs[index].is_cut()));
        let warning = truncation::report(&app, &id, "the query and documents", &cut, longest);
        Ok((id, model.clone(), place, pairs, echoes.then_some(texts), most, warning))
    })
    .await?;

    let (mut order, mut ranked) = (Vec::from_iter(0..pairs.len()), Vec::new());
    order.sort_by_key(|&index| pairs[index].ids().len());
    for turn in order.chunks(TURN) {
        let scores =
            model.batcher.run(&place, turn.iter().map(|&it| pairs[it].clone()).collect()).await?;
        ranked.extend(turn.iter().copied().zip(scores));
    }
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    blocking(move || {
        let result = |&(index, score): &(usize, f32)| {
            let mut result = json!({ "index": index, "relevance_score": score });
            echoed.iter().for_each(|texts| result["document"] = json!({ "text": texts[index] }));
            if pairs[index].is_cut() {
                result["truncated"] = true.into();
            }
            result
        };
        let tokens: usize = pairs.iter().map(|pair| pair.ids().len()).sum();
        let mut body = json!({
            "id": format!("rerank-{}", random_name(24)),
            "model": id,
            "results": ranked.iter().take(most).map(result).collect::<Value>(),
            "usage": { "total_tokens": tokens },
            "meta": { "api_version": { "version": VERSION.to_string() }, "tokens": { "input_tokens": tokens } },
        });
        warning.into_iter().for_each(|warning| body["warning"] = warning.into());
        json_response(&body)
    })
    .await
}
