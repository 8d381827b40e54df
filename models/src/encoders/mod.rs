//! Text encoders, and what their entries have in common.

pub(crate) mod bert;
pub(crate) mod sentence;

use std::collections::BTreeSet;

use serde_json::{Value, json};
use zmlc_compiler::{Result, prelude::*};

use crate::{
    Folder, Json, ModelOptions,
    options::{bucket_sizes, context_within},
};

/// Where a text is cut, for a model with this many `positions`.
pub(crate) fn longest(files: &Folder, options: &ModelOptions, positions: usize) -> Result<usize> {
    // A tokenizer with no limit states a huge float.
    let tokenizer_limit =
        files.json("tokenizer_config.json")?.or("model_max_length", f64::MAX)? as usize;
    let stated = files.json("sentence_bert_config.json")?.or("max_seq_length", tokenizer_limit)?;
    context_within(options.shapes.context, stated, positions)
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
    let mut buckets: BTreeSet<[usize; 2]> = pairs.collect();
    if options.shapes.lengths.is_none() && options.shapes.batches.is_none() {
        // Four lengths to each doubling keep padding under a tenth. Short texts come in larger batches.
        let steps = (0..6).flat_map(|doubling| [16, 20, 24, 28].map(|length| length << doubling));
        let full =
            [8, 12].into_iter().chain(steps).map(|length: usize| [(512 / length).max(8), length]);
        buckets.extend(full.chain([[1, 32], [1, 128]]).filter(|&[_, length]| length < longest));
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
