//! `/tokenize` and `/detokenize`, in the form that vLLM has.

use std::sync::Arc;

use axum::{Extension, body::Body, extract::State};
use serde_json::{Value, json};
use zmlc_text::Tokenizer;

use super::{Job, ServedGenerator, chat, choices::spelled, chosen, fields::Fields};
use crate::{
    app::{App, blocking, blocking_for},
    failure::{Answer, Failure, json_response},
    models::Kind,
    options::Tenant,
};

/// The most bytes of a prompt, and the most tokens to decode.
const LONGEST: usize = 1 << 20;

/// A model's tokenizer and its context, and the model if it generates.
type Found = (Tokenizer, usize, Option<Arc<ServedGenerator>>);

fn found(kind: &Kind) -> Option<Found> {
    match kind {
        Kind::Generator(it) => Some((
            it.engine.generator().tokenizer().clone(),
            it.engine.capacity(),
            Some(it.clone()),
        )),
        Kind::Embedder(it) => Some((it.tokenizer.clone(), it.embedder.max_length(), None)),
        _ => None,
    }
}

pub(crate) async fn tokenize(
    State(app): State<Arc<App>>,
    Extension(tenant): Extension<Tenant>,
    body: Body,
) -> Answer {
    let body = app.receive(body).await?;
    blocking_for(move |client| {
        let mut fields = Fields::parse(&body)?;
        let (_, (tokenizer, context, generator)) = chosen(&app, &mut fields, found)?;
        let spells = fields.take("return_token_strs")?.unwrap_or(false);
        let ids = match generator.filter(|_| fields.peek("messages").is_some()) {
            Some(model) => {
                fields.only("add_generation_prompt", true)?;
                let job = Job { app: &app, tenant, model: &model, engine: model.engine.clone(), client };
                chat::render(&job, fields)?.0.ids
            }
            None => {
                let (text, is_framed): (String, _) = (fields.required("prompt")?, fields.take("add_special_tokens")?.unwrap_or(true));
                fields.finish()?;
                if text.len() > LONGEST {
                    return Err(Fields::wrong("prompt", format!("may have {LONGEST} bytes")));
                }
                if is_framed { tokenizer.encode(&text) } else { tokenizer.encode_bare(&text) }?
            }
        };
        let names = spells.then(|| ids.iter().map(|&id| spelled(&tokenizer, id).0).collect::<Value>());
        json_response(&json!({ "count": ids.len(), "max_model_len": context, "tokens": ids, "token_strs": names }))
    })
    .await
}

pub(crate) async fn detokenize(State(app): State<Arc<App>>, body: Body) -> Answer {
    let body = app.receive(body).await?;
    blocking(move || {
        let mut fields = Fields::parse(&body)?;
        let (_, (tokenizer, ..)) = chosen(&app, &mut fields, found)?;
        let ids: Vec<u32> = fields.required("tokens")?;
        fields.finish()?;
        if ids.len() > LONGEST {
            return Err(Fields::wrong("tokens", format!("may have {LONGEST} items")));
        } else if let Some(id) = ids.iter().find(|&&id| tokenizer.bytes_of(id).is_none()) {
            return Err(Fields::wrong(
                "tokens",
                format!("has {id}, which is not in the vocabulary"),
            ));
        }
        let text =
            tokenizer.decode_with(&ids, true).map_err(|it| Failure::from(it).param("tokens"))?;
        json_response(&json!({ "prompt": text }))
    })
    .await
}
