//! Packaging any language model for `zmlc-text`.

use zmlc_compiler::{
    ArtifactBuilder, Error, Result, Sharding,
    nn::{KvCache, Step},
    prelude::*,
    runtime::Signature,
};

use crate::{
    ModelOptions, TextAssets,
    cache::Rows,
    files::unused,
    options::{bucket_sizes, context_within, not_for},
    sampling,
};

const DEFAULT_CONTEXT: usize = 2048;
/// The positions in a page of the batched entry's cache.
const PAGE: usize = 32;

/// A language model that continues text. [`add_decoder`] gives one its entries, and with them batching
/// and prefix reuse.
pub trait Decoder: Module {
    /// The longest context that it was trained for.
    fn max_context(&self) -> usize;

    /// For each layer that has a cache, its number of key heads and the features of each.
    fn cache_sizes(&self) -> Vec<[usize; 2]>;

    /// Reads `ids`, which lie along `s`. Gives the updated caches, and `f32` logits for the tokens that
    /// [`Step::last`] picks, with the vocabulary as their last axis.
    ///
    /// The tokens may be those of several sequences, so they must meet only in [`Step::attend`]. [`add_decoder`] checks that.
    fn forward(&self, ids: Tensor, step: &Step, caches: Vec<KvCache>) -> (Tensor, Vec<KvCache>);

    /// How to split one of its programs for [`ModelOptions::tensor_parallel`]. By default that is refused.
    fn sharding(&self, signature: &Signature, devices: usize) -> Result<Sharding> {
        let _ = (signature, devices);
        Err(Error::Invalid("tensor parallelism does not apply to this model".into()))
    }
}

/// Adds a language model: the entries `generate`, `generate_batch` and `sample`, its weights and its assets.
///
/// `weights` are those that `model` was loaded from, after [`ModelOptions::store`].
pub fn add_decoder<D: Decoder>(
    builder: &mut ArtifactBuilder,
    model: &D,
    weights: &Weights,
    text: &TextAssets,
    options: &ModelOptions,
) -> Result<()> {
    check_tokens_stay_apart(model)?;
    let dtype = options.cache_dtype_for(weights, &[])?;
    add_entries(builder, (model, dtype), weights, text, options).map(drop)
}

/// Otherwise a text would depend on how its prompt is cut, and on the other sequences of its batch.
fn check_tokens_stay_apart<D: Decoder>(model: &D) -> Result<()> {
    const TOKENS: usize = 7;
    let forward = |model: &D, (ids, start, len, caches)| {
        model.forward(ids, &Step::single(TOKENS, start, len), caches)
    };
    let caches = placeholders(&model.cache_sizes(), PAGE, DType::F32);
    let inputs = (shape![s = TOKENS; i32], shape![; i32], shape![; i32], donated(caches));
    match trace(model, forward, inputs)?.where_tokens_meet(0, 2) {
        None => Ok(()),
        Some(place) => Err(Error::Invalid(format!(
            "a decoder's tokens must meet only in `Step::attend`, since a call may hold a part of a text, or several texts, but they meet at {place}"
        ))),
    }
}

/// A cache of `cells` for each of a [`Decoder`]'s `sizes`.
fn placeholders(sizes: &[[usize; 2]], cells: usize, dtype: DType) -> Vec<KvCache> {
    let of = |&[heads, width]: &[usize; 2]| shape![h = heads, s = cells, hd = width; dtype];
    sizes.iter().map(of).map(KvCache::placeholder).collect()
}

/// Likewise for a built-in family, whose attention takes `rows`, and which must account for its checkpoint's tensors.
pub(crate) fn add_built_in<D: Decoder>(
    builder: &mut ArtifactBuilder,
    (model, rows): (&D, &[Rows]),
    weights: &Weights,
    text: &TextAssets,
    options: &ModelOptions,
) -> Result<()> {
    let dtype = options.cache_dtype_for(weights, rows)?;
    unused::refuse(weights, &add_entries(builder, (model, dtype), weights, text, options)?)
}

/// `dtype` is the cache's. Gives the programs of `generate`.
fn add_entries<D: Decoder>(
    builder: &mut ArtifactBuilder,
    (model, dtype): (&D, DType),
    weights: &Weights,
    text: &TextAssets,
    options: &ModelOptions,
) -> Result<Vec<Program>> {
    not_for(&options.shapes.embeds.then_some(()), "embedding", "a decoder")?;
    let context = context_within(options.shapes.context, DEFAULT_CONTEXT, model.max_context())?;
    let mut chunks =
        bucket_sizes("lengths", options.shapes.lengths.as_deref(), &[16, 128], context)?;
    chunks.extend((!chunks.contains(&1)).then_some(1));
    let batches =
        bucket_sizes("batch sizes", options.shapes.batches.as_deref(), &[1, 2, 4, 8, 16], 256)?;
    let (sizes, mut text) = (model.cache_sizes(), text.clone());
    text.settings.original_context.take_if(|&mut original| context <= original);
    let has_long = text.settings.original_context.is_some();
    text.settings.rereads &= has_long;
    if sizes.is_empty() {
        return Err(Error::Invalid("a decoder needs a cache for at least one layer".into()));
    }
    let caches = |cells: usize| placeholders(&sizes, cells, dtype);
    let finish = |program: Program, inputs: &[&str], rows: &[usize]| {
        let program = program
            .with_input_names(inputs.iter().copied().chain(has_long.then_some("long")))?
            .with_output_names(["logits", "cache"])?;
        let logits = &program.signature().outputs()[0].shape;
        if logits.dtype() != DType::F32 || !logits.sizes().rev().skip(1).eq(rows.iter().copied()) {
            return Err(Error::Invalid(format!(
                "a decoder's logits must be f32, for the tokens that `Step::last` picks, but are {logits}"
            )));
        }
        match options.shapes.tensor_parallel {
            None | Some(1) => Ok(program),
            Some(devices) => program.sharded(&model.sharding(program.signature(), devices)?),
        }
    };

    let single = |&chunk: &usize| {
        let forward = |model: &D, (ids, start, len, caches, long): (_, _, _, _, Option<Tensor>)| {
            model.forward(
                ids,
                &long.into_iter().fold(Step::single(chunk, start, len), Step::long),
                caches,
            )
        };
        let one = || shape![; i32];
        let inputs =
            (shape![s = chunk; i32], one(), one(), donated(caches(context)), has_long.then(one));
        finish(trace(model, forward, inputs)?, &["ids", "start", "len", "cache"], &[])
    };
    let singles: Vec<Program> = chunks.iter().map(single).collect::<Result<_>>()?;

    let most = batches[batches.len() - 1];
    let per_token: usize =
        sizes.iter().map(|[heads, width]| 2 * heads * width * dtype.size()).sum();
    let cells = cache_tokens(options, [context, most], per_token)?;
    let batched = |(tokens, b): (usize, usize)| {
        let forward = |model: &D,
                       (ids, starts, counts, pages, caches, long): (
            _,
            _,
            _,
            _,
            _,
            Option<Tensor>,
        )| {
            let step = Step::paged(tokens, starts, counts, pages, PAGE);
            model.forward(ids, &long.into_iter().fold(step, Step::long), caches)
        };
        let (each, pages) =
            (|| shape![b = b; i32], shape![b = b, page = context.div_ceil(PAGE); i32]);
        let inputs = (
            shape![s = tokens; i32],
            each(),
            each(),
            pages,
            donated(caches(cells)),
            has_long.then(each),
        );
        finish(trace(model, forward, inputs)?, &["ids", "starts", "counts", "pages", "cache"], &[b])
    };
    // With twice the largest batch, a short prompt is read while all the others go on.
    let mut longer: Vec<usize> =
        chunks.into_iter().chain([2 * most]).filter(|&it| it > most).collect();
    longer.sort_unstable();
    longer.dedup();
    let buckets = batches.iter().map(|&b| (b, b)).chain(longer.into_iter().map(|it| (it, most)));
    let programs: Vec<Program> =
        buckets.filter(|_| most > 1).map(batched).collect::<Result<_>>()?;

    builder.buckets("generate", &singles).weights(weights);
    if most > 1 {
        builder.buckets("generate_batch", &programs);
    }
    // A sharded program's logits lie on all its devices.
    if options.shapes.tensor_parallel.is_none_or(|devices| devices == 1) {
        let mut logits = Vec::from_iter(
            singles[..1].iter().chain(&programs).map(|it| &it.signature().outputs()[0].shape),
        );
        logits.dedup();
        let samplers: Vec<Program> =
            logits.into_iter().map(sampling::program).collect::<Result<_>>()?;
        builder.buckets("sample", &samplers);
    }
    (text.settings.context, text.settings.page_len) = (context, (most > 1).then_some(PAGE));
    text.add_to(builder);
    Ok(singles)
}

/// The cells of the batched entry's cache.
fn cache_tokens(
    options: &ModelOptions,
    [context, batch]: [usize; 2],
    bytes: usize,
) -> Result<usize> {
    const MOST: usize = 1 << 24;
    let default = (batch * context).min(16384).min((1 << 30) / bytes.max(1)).max(context);
    match options.shapes.cache_tokens {
        Some(_) if batch == 1 => {
            Err(Error::Invalid("a shared cache's size does not apply without batches".into()))
        }
        Some(tokens) if !(context..=MOST).contains(&tokens) => Err(Error::Invalid(format!(
            "the shared cache is to hold {tokens} tokens, but must hold from {context}, the context, to {MOST}"
        ))),
        tokens => Ok(tokens.unwrap_or(default).next_multiple_of(PAGE)),
    }
}
