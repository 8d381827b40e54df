//! Text encoders, and what their entries have in common.

pub(crate) mod bert;
pub(crate) mod modernbert;
pub(crate) mod sentence;

use std::collections::BTreeSet;

use serde_json::{Value, json};
use zmlc_compiler::{ArtifactBuilder, Result, prelude::*};

use self::sentence::Sentence;
use crate::{
    Folder, Json, ModelOptions,
    files::{TOKENIZER, unused},
    options::{bucket_sizes, context_within},
};

/// The most tokens of texts that come in batches by default.
const LONG: usize = 1024;

/// Where a text is cut, for a model with this many `positions`.
pub(crate) fn longest(files: &Folder, options: &ModelOptions, positions: usize) -> Result<usize> {
    // A tokenizer with no limit states a huge float.
    let tokenizer_limit =
        files.json("tokenizer_config.json")?.or("model_max_length", f64::MAX)? as usize;
    let stated = files.json("sentence_bert_config.json")?.or("max_seq_length", tokenizer_limit)?;
    context_within(options.shapes.context, stated, positions)
}

/// What an encoder labels.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Head {
    None,
    Text,
    Tokens,
}

impl Head {
    pub fn of(config: &Json, options: &ModelOptions, sentence: &Sentence) -> Result<Head> {
        let classes = [
            "Model",
            "ForMaskedLM",
            "ForPreTraining",
            "ForSequenceClassification",
            "ForTokenClassification",
        ];
        Ok(match options.shapes.embeds || sentence.pools() {
            true => Head::None,
            false => [Head::None, Head::None, Head::None, Head::Text, Head::Tokens]
                [config.expect_architecture(&classes)?],
        })
    }
}

/// Adds the entry `classify` for a model of this `vocabulary` and so many `positions`. `classify` gives the logits along `d`, and with `in_parts` knows where a pair's second text starts.
pub(crate) fn add_classifier<M: Tree>(
    builder: &mut ArtifactBuilder,
    (files, options): (&Folder, &ModelOptions),
    model: (&M, &Weights, [usize; 2]),
    in_parts: bool,
    classify: impl Fn(&M, Texts) -> Tensor,
) -> Result<()> {
    files.json("config_sentence_transformers.json")?.forbid("default_prompt_name")?;
    add_scorer(builder, (files, options), model, (in_parts, Value::Null), classify)
}

/// Likewise, where `conversation` may say how a pair is put into a chat template.
pub(crate) fn add_scorer<M: Tree>(
    builder: &mut ArtifactBuilder,
    (files, options): (&Folder, &ModelOptions),
    (model, weights, [vocabulary, positions]): (&M, &Weights, [usize; 2]),
    (in_parts, conversation): (bool, Value),
    classify: impl Fn(&M, Texts) -> Tensor,
) -> Result<()> {
    let shapes = (options, longest(files, options, positions)?);
    let programs = programs(model, shapes, ("logits", in_parts), |model, texts| {
        classify(model, texts).rename("d", "class")
    })?;
    unused::refuse(weights, &programs)?;
    let (config, logits) = (files.config()?, &programs[0].signature().outputs()[0].shape);
    let mut settings = labels(&config, logits.dim(-1)?)?;
    if logits.rank() == 3 {
        settings["scores"] = "softmax".into();
    }
    (settings["vocabulary"], settings["relevance"]) =
        (vocabulary.into(), relevance(files, &config)?.into());
    if !conversation.is_null() {
        settings["conversation"] = conversation;
    }
    builder
        .buckets("classify", &programs)
        .weights(weights)
        .asset(TOKENIZER, files.tokenizer()?)
        .asset("classify.json", settings.to_string());
    Ok(())
}

/// What sentence-transformers makes of a cross-encoder's logit.
fn relevance(files: &Folder, config: &Json) -> Result<&'static str> {
    let (overall, older) =
        (files.json("config_sentence_transformers.json")?, config.object("sentence_transformers")?);
    let places = [
        (&overall, "activation_fn"),
        (&older, "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ];
    let Some((json, key)) = places.into_iter().find(|(json, key)| json.value(key).is_some()) else {
        return Ok("sigmoid");
    };
    match json.get::<String>(key)?.rsplit('.').next() {
        Some("Sigmoid") => Ok("sigmoid"),
        Some("Identity") => Ok("logits"),
        _ => Err(json.unsupported(key, "Sigmoid and Identity")),
    }
}

/// A batch of padded texts.
#[derive(Clone, Copy)]
pub(crate) struct Texts {
    pub ids: Tensor,
    pub lengths: Tensor,
    /// Whether each position is more than padding.
    pub real: Tensor,
    /// Whether it lies past the first part of its text: the first of a pair, or a prompt.
    pub later: Option<Tensor>,
}

/// The buckets of an entry that gives `output`. With `in_parts`, it also takes the length of each text's first part.
pub(crate) fn programs<M: Tree>(
    model: &M,
    (options, longest): (&ModelOptions, usize),
    (output, in_parts): (&str, bool),
    forward: impl Fn(&M, Texts) -> Tensor,
) -> Result<Vec<Program>> {
    let program = |[batch, length]: [usize; 2]| {
        let forward = |model: &M, (ids, lengths, firsts): (Tensor, Tensor, Option<Tensor>)| {
            let before = |ends: Tensor| ends.length_mask(("s", length));
            forward(
                model,
                Texts { ids, lengths, real: before(lengths), later: firsts.map(|it| !before(it)) },
            )
        };
        let each = shape![b = batch; i32];
        let inputs = (shape![b = batch, s = length; i32], each.clone(), in_parts.then_some(each));
        let names = ["ids", "lengths"].into_iter().chain(in_parts.then_some("firsts"));
        trace(model, forward, inputs)?.with_input_names(names)?.with_output_names([output])
    };
    buckets(options, longest)?.into_iter().map(program).collect()
}

/// The batch size and the length of each bucket.
fn buckets(options: &ModelOptions, longest: usize) -> Result<BTreeSet<[usize; 2]>> {
    let mut lengths =
        bucket_sizes("lengths", options.shapes.lengths.as_deref(), &[16, 64], longest)?;
    // Whatever buckets were chosen, a text is cut where the model says.
    lengths.push(longest);
    let batches = bucket_sizes("batch sizes", options.shapes.batches.as_deref(), &[1, 8], 4096)?;
    let pairs =
        batches.iter().flat_map(|&batch| lengths.iter().map(move |&length| [batch, length]));
    // A long text fills the cores alone.
    let is_wanted = |&[batch, length]: &[usize; 2]| {
        batch == 1 || length <= LONG || options.shapes.batches.is_some()
    };
    let mut buckets: BTreeSet<[usize; 2]> = pairs.filter(is_wanted).collect();
    if options.shapes.lengths.is_none() && options.shapes.batches.is_none() {
        // Four lengths to each doubling keep padding under a tenth. Short texts come in larger batches.
        let steps = (0..6).flat_map(|doubling| [16, 20, 24, 28].map(|length| length << doubling));
        let full =
            [8, 12].into_iter().chain(steps).map(|length: usize| [(512 / length).max(8), length]);
        let long = (0..10).flat_map(|doubling| [4, 6].map(|it| [1, (it * LONG / 4) << doubling]));
        let middle = [256, 512].map(|it| [1, it]).into_iter().filter(|_| longest > LONG);
        buckets.extend(
            full.chain(long)
                .chain(middle)
                .chain([[1, 32], [1, 128]])
                .filter(|&[_, length]| length < longest),
        );
    }
    Ok(buckets)
}

/// The keys of `classify.json` that say what the logits of `classes` classes mean, as transformers' pipelines take them.
pub(crate) fn labels(config: &Json, classes: usize) -> Result<Value> {
    let scores = match config.or("problem_type", String::new())?.as_str() {
        "regression" => "logits",
        "multi_label_classification" => "sigmoid",
        _ if classes == 1 => "sigmoid",
        _ => "softmax",
    };
    let labels = config.find::<std::collections::BTreeMap<String, String>>("id2label")?;
    Ok(json!({ "labels": labels, "scores": scores }))
}
