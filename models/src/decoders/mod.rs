//! Language models, and the packaging of any one for `zmlc-text`.

mod caches;
pub(crate) mod gemma;
pub(crate) mod gguf;
pub(crate) mod gpt2;
pub(crate) mod llama;
mod sampling;
pub(crate) mod t5;

use std::collections::{BTreeSet, HashSet};

use zmlc_compiler::{
    ArtifactBuilder, Error, Result, Sharding,
    nn::{KvCache, Step},
    prelude::*,
    runtime::{CompileOptions, MeantFor, Mesh, Signature},
};
use zmlc_text::internal::SAMPLING_ENTRIES;

pub use self::caches::CacheSpec;
use self::caches::{Caches, PAGE};
use crate::{
    ModelOptions, TextAssets,
    cache::Rows,
    files::unused,
    options::{bucket_sizes, context_within, not_for},
};

/// A language model that continues text. [`add_decoder`] gives one its entries, and with them batching,
/// prefix reuse and speculation.
pub trait Decoder: Module {
    /// The longest context that it was trained for.
    fn max_context(&self) -> usize;

    /// For each layer that has a cache, its number of key heads and the features of each. A model whose layers
    /// do not all attend to the whole text implements [`caches`](Self::caches) instead.
    fn cache_sizes(&self) -> Vec<[usize; 2]> {
        Vec::new()
    }

    /// What each layer that has a cache remembers.
    fn caches(&self) -> Vec<CacheSpec> {
        self.cache_sizes()
            .into_iter()
            .map(|[heads, features]| CacheSpec::attention(heads, features))
            .collect()
    }

    /// Reads `ids`, which lie along `s`. Gives the updated caches, and `f32` logits for the tokens that
    /// [`Step::last`] picks, with the vocabulary as their last axis.
    ///
    /// The tokens may be those of several sequences, so they must meet only in [`Step::attend`] and [`Step::recur`]. [`add_decoder`] checks that.
    fn forward(&self, ids: Tensor, step: &Step, caches: Vec<KvCache>) -> (Tensor, Vec<KvCache>);

    /// How to split one of its programs for [`ModelOptions::tensor_parallel`]. By default, each device has some of the cache's heads, and
    /// its part of each weight whose field [declares a split](zmlc_compiler::Tree::split_along).
    fn sharding(&self, signature: &Signature, devices: usize) -> Result<Sharding> {
        let mut sharding = Sharding::new(Mesh::new([("model", devices)])?).split_declared("model");
        if signature.weights().all(|it| it.source().is_none_or(|it| it.split.is_none())) {
            return Err(Error::Invalid("tensor parallelism does not apply to this model, since none of its weights declares a split".into()));
        }
        for (name, heads) in
            signature.inputs().filter_map(|it| Some((&it.name, it.shape.dim("h").ok()?)))
        {
            if !heads.is_multiple_of(devices) {
                let counts = (1..=heads)
                    .filter(|&count| heads.is_multiple_of(count))
                    .map(|count| count.to_string());
                return Err(Error::Invalid(format!(
                    "the model's {heads} key heads cannot be split over {devices} devices\n  help: choose from {}",
                    Vec::from_iter(counts).join(", ")
                )));
            }
            sharding = sharding.split_in(name, "h", "model");
        }
        Ok(sharding)
    }
}

/// Adds a language model: the entries `generate` and `generate_batch`, those that choose tokens, its weights and its assets.
/// An accelerator among the builder's targets so far gets batches and a cache of its own size.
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
    let caches = Caches::new(model.caches(), DType::F32, PAGE)?.whole(PAGE);
    let inputs = (shape![s = TOKENS; i32], shape![; i32], shape![; i32], donated(caches));
    match trace(model, forward, inputs)?.where_tokens_meet(0, 2) {
        None => Ok(()),
        Some(place) => Err(Error::Invalid(format!(
            "a decoder's tokens must meet only in `Step::attend` and `Step::recur`, since a call may hold a part of a text, or several texts, but they meet at {place}"
        ))),
    }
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
    let specs = model.caches();
    let context =
        context_within(options.shapes.context, Caches::most_cells(&specs), model.max_context())?;
    let mut chunks =
        bucket_sizes("lengths", options.shapes.lengths.as_deref(), &[16, 128], context)?;
    chunks.extend((!chunks.contains(&1)).then_some(1));
    let batches =
        |default| bucket_sizes("batch sizes", options.shapes.batches.as_deref(), default, 256);
    let usual = Buckets::new(batches(&[1, 2, 4, 8, 16])?, &chunks);
    let card_chunks = if options.shapes.lengths.is_some() { &chunks[..] } else { &[2048] };
    let on_a_card = Buckets::new(batches(&[1, 2, 4, 8, 16, 32, 64, 128, 256])?, card_chunks);
    let most = usual.largest()[0];
    let (caches, mut text) = (Caches::new(specs, dtype, context)?, text.clone());
    text.settings.original_context.take_if(|&mut original| context <= original);
    let has_long = text.settings.original_context.is_some();
    text.settings.rereads &= has_long;
    let devices = options.shapes.tensor_parallel.unwrap_or(1);
    let finish = |program: Program, (inputs, has_tables): (&[&str], bool), rows: &[usize]| {
        let more = has_long.then_some("long").into_iter().chain(has_tables.then_some("tables"));
        let program = program
            .with_input_names(inputs.iter().copied().chain(more))?
            .with_output_names(["logits", "cache"])?;
        let logits = &program.signature().outputs()[0].shape;
        if logits.dtype() != DType::F32 || !logits.sizes().rev().skip(1).eq(rows.iter().copied()) {
            return Err(Error::Invalid(format!(
                "a decoder's logits must be f32, for the tokens that `Step::last` picks, but are {logits}"
            )));
        }
        match devices {
            1 => Ok(program),
            _ => program.sharded(&model.sharding(program.signature(), devices)?),
        }
    };

    let single = |&chunk: &usize| {
        let forward = |model: &D, (ids, start, len, arrays, long): (_, _, _, _, Option<Tensor>)| {
            let step = long.into_iter().fold(Step::single(chunk, start, len), Step::long);
            model.forward(ids, &step, caches.described(arrays, &[]))
        };
        let one = || shape![; i32];
        let inputs = (
            shape![s = chunk; i32],
            one(),
            one(),
            donated(caches.whole(context)),
            has_long.then(one),
        );
        finish(trace(model, forward, inputs)?, (&["ids", "start", "len", "cache"], false), &[])
    };
    let singles: Vec<Program> = chunks.iter().map(single).collect::<Result<_>>()?;

    let batched = |[tokens, b]: [usize; 2], largest, (size, meant_for): (usize, MeantFor)| {
        let forward = |model: &D, (ids, starts, counts, pages, arrays, long, tables): Batch| {
            let step =
                long.into_iter().fold(Step::paged(tokens, starts, counts, pages, PAGE), Step::long);
            model.forward(ids, &step, caches.described(arrays, &tables))
        };
        let cells = |kind| Caches::count(kind, size, largest);
        let (each, row) = (|| shape![b = b; i32], context.min(caches.longest(size)).div_ceil(PAGE));
        let (pages, tables) = (shape![b = b, page = row; i32], caches.tables(b, row));
        let names = (&["ids", "starts", "counts", "pages", "cache"][..], !tables.is_empty());
        let inputs = (
            shape![s = tokens; i32],
            each(),
            each(),
            pages,
            donated(caches.placeholders(cells)),
            has_long.then(each),
            tables,
        );
        let program = trace(model, forward, inputs)?
            .with_options(CompileOptions::default().meant_for(meant_for));
        finish(program, names, &[b])
    };
    let limits = |buckets: &Buckets| [context, buckets.largest()[0], buckets.largest()[1]];
    let (sizes, mut card_sizes) = match options.shapes.cache_tokens {
        Some(tokens) => (vec![(caches.given_size(tokens, most)?, MeantFor::All)], Vec::new()),
        None => (caches.sizes(limits(&usual), devices == 1 && dtype.bits() > 8), Vec::new()),
    };
    let held = singles[0].signature().weights().map(|it| it.shape.byte_size() as u64).sum::<u64>();
    for memory in builder.device_memories() {
        // A plugin takes three quarters of a card, and a loader gives the cache a little more than this of what the weights leave.
        let free = (memory / 4 * 3 * devices as u64).saturating_sub(held) / 4 * 3;
        card_sizes.extend(match options.shapes.cache_tokens {
            Some(_) => vec![sizes[0].0],
            None => caches.card_sizes(limits(&on_a_card), free),
        });
    }
    let card_sizes =
        card_sizes.into_iter().map(|size| (&on_a_card, (size, MeantFor::Accelerators)));
    let (mut programs, mut known) = (Vec::new(), HashSet::new());
    for (buckets, size) in
        sizes.into_iter().map(|it| (&usual, it)).chain(card_sizes).filter(|_| most > 1)
    {
        for &bucket in &buckets.0 {
            let program = batched(bucket, buckets.largest(), size)?;
            let inputs = Vec::from_iter(program.signature().inputs().map(|it| it.shape.clone()));
            programs.extend(known.insert(inputs).then_some(program));
        }
    }

    builder.buckets("generate", &singles).weights(weights);
    if most > 1 {
        builder.buckets("generate_batch", &programs);
    }
    let (mut samplers, mut known) = ([const { Vec::new() }; 3], HashSet::new());
    for (signature, meant_for) in
        singles.iter().chain(&programs).map(|it| (it.signature(), it.options().devices()))
    {
        let logits = &signature.outputs()[0].shape;
        if !known.insert(logits.unnamed()) {
            continue;
        }
        // The CPU's kernels leave the scores where the host can read them.
        let meant_for =
            if meant_for == MeantFor::Accelerators { meant_for } else { MeantFor::Others };
        for (all, program) in samplers.iter_mut().zip(sampling::programs(logits)?) {
            let program = program.with_options(CompileOptions::default().meant_for(meant_for));
            all.push(signature.mesh().map_or(Ok(program.clone()), |mesh| {
                program.sharded(&Sharding::new(mesh.clone()))
            })?);
        }
    }
    for (name, programs) in SAMPLING_ENTRIES.into_iter().zip(&samplers) {
        builder.buckets(name, programs);
    }
    (text.settings.context, text.settings.page_len) = (context, (most > 1).then_some(PAGE));
    text.settings.caches = caches.groups();
    text.add_to(builder);
    Ok(singles)
}

/// The inputs of the entry `generate_batch`.
type Batch = (Tensor, Tensor, Tensor, Tensor, Vec<KvCache>, Option<Tensor>, Vec<Tensor>);

/// The tokens and the sequences of each of that entry's programs for one cache, ascending.
struct Buckets(Vec<[usize; 2]>);

impl Buckets {
    fn new(batches: Vec<usize>, chunks: &[usize]) -> Buckets {
        // With twice the largest batch, a short prompt is read while all the others go on.
        let most = batches[batches.len() - 1];
        let longer =
            BTreeSet::from_iter(chunks.iter().copied().chain([2 * most]).filter(|&it| it > most));
        Buckets(
            batches.into_iter().chain(longer).map(|tokens| [tokens, tokens.min(most)]).collect(),
        )
    }

    /// The most sequences, and the most tokens.
    fn largest(&self) -> [usize; 2] {
        let [tokens, sequences] = self.0[self.0.len() - 1];
        [sequences, tokens]
    }
}
